import copy
import itertools

import pytest
import torch
from support import data, ranks
from support.processes import run_on_two_ranks
from torch.nn import functional as F

from retrofpn_plugin import HierarchicalSupervisionLoss, InputError, Level, RetroFPN
from retrofpn_plugin.checkpoints import load_authors_head
from retrofpn_plugin.ops import plain_path
from retrofpn_plugin.pyramid.level import offset_to_batch

LEVEL_CHANNELS = (8, 12, 16)
ABLATION_OPTIONS = ("attention", "position", "gate", "hierarchical")


def compute_square_loss(logits):
    return sum(level_logits.float().square().mean() for level_logits in logits)


@pytest.mark.parametrize("name", ["retro_head", "retro_head_norm_classifier"])
def test_outputs_and_gradients_match_authors_release(device, name):
    golden, state = data.read_golden_file(name)
    neighbours = golden["neighbours"].tolist()

    def get_per_level(key):
        return [golden[f"level{depth}/{key}"].to(device) for depth in range(len(neighbours))]

    feats = [feat.float().requires_grad_() for feat in get_per_level("feat")]
    batches = [offset_to_batch(offset, len(feat)) for offset, feat in zip(get_per_level("offset"), feats, strict=True)]
    levels = list(map(Level, get_per_level("coord"), feats, batches))
    head = RetroFPN(
        [feat.shape[1] for feat in feats],
        num_classes=get_per_level("eval_logits")[0].shape[1],
        channels=len(state["rt1.gav.linear_q.bias"]),
        heads=int(golden["heads"]),
        neighbours=neighbours,
        norm_classifier="norm" in name,
    )
    load_authors_head(head, state)
    for mode in ("eval", "train"):
        logits = head.to(device).train(mode == "train")(levels)
        loss = HierarchicalSupervisionLoss()(logits, get_per_level("segment"))
        torch.testing.assert_close(logits, get_per_level(f"{mode}_logits"), atol=1e-4, rtol=1e-4, check_dtype=False)
        assert loss.item() == pytest.approx(golden[f"{mode}_loss"].item(), rel=1e-5)
    for actual, expected in zip(torch.autograd.grad(loss, feats), get_per_level("train_feat_grad"), strict=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        (dict(in_channels=(48, 96, 192, 384, 512), num_classes=20, channels=48), 195_422),
        (dict(in_channels=(32, 64, 128, 256, 512), num_classes=13, heads=1, norm_classifier=True), 98_723),
        (dict(in_channels=(96, 96, 128, 128, 256), num_classes=20), 81_246),
    ],
)
def test_parameter_count_matches_authors_release(options, expected_count):
    assert sum(parameter.numel() for parameter in RetroFPN(**options).parameters()) == expected_count


@pytest.mark.parametrize("values", list(itertools.product([True, False], repeat=4)))
def test_ablation_gradients_are_valid_and_match_reference_backend(values):
    options = dict(zip(ABLATION_OPTIONS, values, strict=True))
    head, levels = RetroFPN(LEVEL_CHANNELS, 5, subsample=(1, 2, 1), **options), data.make_pyramid((200, 90, 50))
    # With a zero bias, a point's offset to itself would be at the ReLU's non-differentiable point.
    for parameter in head.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    reference = copy.deepcopy(head)
    logits = head(levels)
    compute_square_loss(logits).backward()
    with plain_path():
        compute_square_loss(reference(levels)).backward()
    assert [len(level_logits) for level_logits in logits] == ([200, 46, 50] if options["hierarchical"] else [200])
    assert not data.find_invalid_gradients(head)
    gradients = ([parameter.grad for parameter in model.parameters()] for model in (head, reference))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(head.state_dict(), reference.state_dict())
    assert not any("block" in name for name, _ in head.named_parameters())


def test_each_ablation_removes_only_its_component():
    levels, full_head = data.make_pyramid(), RetroFPN(LEVEL_CHANNELS, 5).eval()

    def build_ablated_head(option):
        head = RetroFPN(LEVEL_CHANNELS, 5, **{option: False}).eval()
        assert not head.load_state_dict(full_head.state_dict(), strict=False).missing_keys
        return head

    stage, classifier = full_head.stages[0], full_head.classifiers[0]
    torch.testing.assert_close(build_ablated_head("attention")(levels)[0], classifier(stage.own(levels[0].feat)))
    torch.testing.assert_close(build_ablated_head("hierarchical")(levels), full_head(levels)[:1])
    attention_output, projected_feat = torch.randn(2, 9, 32)
    context = stage.merge.context_norm(stage.merge.context(stage.merge.attended_norm(attention_output).relu()))
    ungated_merge = build_ablated_head("gate").stages[0].merge
    torch.testing.assert_close(ungated_merge(attention_output, projected_feat), context + projected_feat)
    for stage in full_head.stages:
        for parameter in stage.attention.position.terms.parameters():
            parameter.data.zero_()
    torch.testing.assert_close(build_ablated_head("position")(levels), full_head(levels))


def test_evaluation_is_deterministic_and_independent_of_other_scenes_and_row_order():
    head = RetroFPN(LEVEL_CHANNELS, 5, subsample=(1, 4, 3)).eval()
    # A lattice produces distance ties. The coarsest level has fewer points than neighbours.
    lattice = torch.cartesian_prod(*[torch.arange(5.0)] * 3)
    levels = [level._replace(coord=lattice[torch.randperm(125)[: len(level.coord)]]) for level in data.make_pyramid()]
    batch_logits = head(levels)[0]
    assert torch.equal(head(levels)[0], batch_logits)
    row_indices = [(level.batch == 1).nonzero()[:, 0].flip(0) for level in levels]
    scene_levels = [level.select_rows(index) for level, index in zip(levels, row_indices, strict=True)]
    torch.testing.assert_close(head(scene_levels)[0], batch_logits[row_indices[0]])


def test_padding_is_excluded_from_position_statistics():
    levels = data.make_pyramid((20, 6, 4))
    unpadded, padded = (RetroFPN(LEVEL_CHANNELS, 5, neighbours=k) for k in ((3, 2, 2), 12))
    padded.load_state_dict(unpadded.state_dict())
    torch.testing.assert_close(padded(levels), unpadded(levels), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(padded.state_dict(), unpadded.state_dict())


@pytest.mark.parametrize(
    ("point_counts", "single_support_stages"),
    [((1, 1, 1), ["stages.0", "stages.1", "stages.2"]), ((9, 3, 1), ["stages.1", "stages.2"])],
)
@pytest.mark.parametrize("identical_coordinates", [False, True])
def test_degenerate_levels_have_valid_gradients(device, point_counts, single_support_stages, identical_coordinates):
    head = RetroFPN(LEVEL_CHANNELS, 5, norm_classifier=True, neighbours=3).to(device)
    levels = data.make_pyramid(point_counts, scene_count=1)
    allow_zero = data.list_attention_score_parameters(*single_support_stages)
    if point_counts == (9, 3, 1):
        # Stage 1's rows all attend to one point, so batch norm cancels them. Any gradient there is rounding error.
        cancelled = ["attention.value.*", "merge.attended_norm.*", "merge.context.weight", "merge.context_norm.weight"]
        allow_zero += [f"stages.1.{name}" for name in cancelled]
    if identical_coordinates:
        allow_zero.append("*.position.*")  # All offsets are zero.
        levels = [level._replace(coord=torch.zeros_like(level.coord)) for level in levels]
    compute_square_loss(head([Level(*(tensor.to(device) for tensor in level)) for level in levels])).backward()
    assert not data.find_invalid_gradients(head, allow_zero)
    assert all(buffer.isfinite().all() for buffer in head.buffers())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_uses_half_activations_and_float32_coordinates(dtype):
    head = RetroFPN(LEVEL_CHANNELS, 5)
    # At this distance from the origin, half precision would round all points to the same coordinates.
    levels = [level._replace(coord=level.coord + 3000) for level in data.make_pyramid()]
    expected, attention_dtypes = head(levels), []
    head.stages[0].attention.register_forward_hook(lambda _, __, output: attention_dtypes.append(output.dtype))
    with torch.autocast("cpu", dtype):
        logits = head(levels)
    compute_square_loss(logits).backward()
    assert attention_dtypes == [dtype]
    assert {level_logits.dtype for level_logits in logits} == {dtype}
    assert not data.find_invalid_gradients(head)
    assert F.mse_loss(logits[0].float(), expected[0]) < 1e-3 * expected[0].var()


@pytest.mark.parametrize("scale", [8, 1024])
def test_training_output_is_invariant_to_coordinate_scale(scale):
    head, levels = RetroFPN(LEVEL_CHANNELS, 5), data.make_pyramid()
    unscaled, scaled = ([level._replace(coord=level.coord * 64 * factor) for level in levels] for factor in (1, scale))
    torch.testing.assert_close(head(scaled), head(unscaled), atol=1e-3, rtol=1e-3)


def test_georeferenced_float64_coordinates_keep_their_precision():
    head, levels = RetroFPN(LEVEL_CHANNELS, 5).eval(), data.make_pyramid()
    translated = [level._replace(coord=level.coord.double() + 6.5e6) for level in levels]
    torch.testing.assert_close(head(translated), head(levels), atol=1e-4, rtol=1e-4)


def test_kernels_save_no_per_neighbour_features_for_backward():
    def measure_largest_saved_tensor():
        element_counts = []

        def record_size(tensor):
            element_counts.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            RetroFPN(LEVEL_CHANNELS, 5)(data.make_pyramid())
        return max(element_counts)

    assert measure_largest_saved_tensor() == 90 * 32
    with plain_path():
        assert measure_largest_saved_tensor() == 90 * 12 * 32


def test_synchronised_position_statistics_match_single_process(tmp_path):
    expected_statistics, expected_gradients = ranks.run_attention(None)
    statistics, gradients = zip(*run_on_two_ranks(ranks.run_attention, tmp_path), strict=True)
    torch.testing.assert_close(statistics, (expected_statistics, expected_statistics))
    summed_gradients = {name: gradients[0][name] + gradients[1][name] for name in expected_gradients}
    torch.testing.assert_close(summed_gradients, expected_gradients)


def test_newer_state_dict_format_is_rejected():
    head = RetroFPN(LEVEL_CHANNELS, 5)
    with pytest.raises(InputError, match="Upgrade"):
        head.load_state_dict(head.state_dict() | dict(format_version=torch.tensor(99)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(neighbours=(12, 12)), "neighbours=.* each of the 3 levels"),
        (dict(subsample=4), "subsample=4 must have one entry"),
        (dict(subsample=(2, 1, 1)), "must start with 1"),
        (dict(channels=30), "heads=4 does not divide channels=30"),
        (dict(heads=0), "heads accepts only positive integers; got 0"),
        (dict(neighbours=1000), "neighbours=1000 exceeds the limit of 256"),
        (dict(gate="no"), "gate must be True or False"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        RetroFPN(LEVEL_CHANNELS, 5, **options)


@pytest.mark.parametrize(
    ("corrupt_levels", "message"),
    [
        (lambda levels: levels[:2], r"len\(levels\)=2; expected len\(in_channels\)=3"),
        (lambda levels: levels[::-1], r"levels\[0\].feat has shape \[12, 16\]; expected \[12, 8\].*finest first"),
        (lambda levels: [level.select_rows(torch.arange(0)) for level in levels], r"levels\[0\] is empty"),
        (
            lambda levels: [*levels[:2], levels[2]._replace(coord=levels[2].coord / 0)],
            r"levels\[2\]: coordinates are NaN",
        ),
    ],
)
def test_invalid_levels_are_rejected(corrupt_levels, message):
    with pytest.raises(InputError, match=message):
        RetroFPN(LEVEL_CHANNELS, 5)(corrupt_levels(data.make_pyramid()))


@pytest.mark.parametrize("gradient", [None, torch.zeros(5), torch.tensor([1, 1, 1, 1, torch.nan])])
def test_gradient_check_flags_missing_zero_and_non_finite_gradients(gradient):
    head, name = RetroFPN(LEVEL_CHANNELS, 5), "classifiers.1.linear.bias"
    compute_square_loss(head(data.make_pyramid())).backward()
    head.get_parameter(name).grad = gradient
    assert data.find_invalid_gradients(head) == {name}
    is_zero = gradient is not None and not gradient.any()
    assert data.find_invalid_gradients(head, allow_zero=["classifiers.*"]) == (set() if is_zero else {name})


def test_norms_that_track_no_statistics_run_their_own_forward():
    head = RetroFPN(LEVEL_CHANNELS, 5)
    merge, called_norms = head.stages[0].merge, []
    merge.attended_norm.track_running_stats = False
    merge.context_norm = torch.nn.LayerNorm(32)
    merge.context_norm.register_forward_hook(lambda norm, *_: called_norms.append(norm))
    expected_buffers = copy.deepcopy(list(merge.attended_norm.buffers()))
    logits = head(data.make_pyramid())
    assert called_norms == [merge.context_norm]
    compute_square_loss(logits).backward()
    torch.testing.assert_close(list(merge.attended_norm.buffers()), expected_buffers)
    assert merge.gate_norm.num_batches_tracked == 1
