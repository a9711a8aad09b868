import copy
import io

import pytest
import torch
from benchmarks import ufo_direct
from hypothesis import given
from hypothesis import strategies as st
from support import data
from torch import nn

from retrofpn_plugin import InputError, Level, UFONet

SMALL_OPTIONS = dict(num_classes=5, centres=(24, 12), neighbours=6)


def collate_clouds(clouds):
    feat = torch.cat(clouds)
    return dict(coord=feat[:, :3], feat=feat, offset=torch.tensor([len(cloud) for cloud in clouds]).cumsum(0))


def test_parameter_count_matches_paper():
    assert sum(parameter.numel() for parameter in UFONet().parameters()) == 3_464_196


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(heads=2, head_channels=64, in_channels=6),
        dict(radii=(1.0, 2.0)),
        # pool_pairs splits both stages into chunks.
        dict(centres=(96, 24), neighbours=48),
    ],
)
def test_outputs_and_gradients_match_paper_equations(options):
    network = UFONet(**SMALL_OPTIONS | options).double()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):  # Include negative weights, for which pooling takes the minimum.
            nn.init.normal_(module.weight)
            nn.init.normal_(module.bias)
    for stage in network.groups:
        nn.init.normal_(stage.alpha)
        nn.init.normal_(stage.beta)
    reference, clouds = copy.deepcopy(network), torch.randn(4, 120, network.in_channels).double()
    for training in (True, False):
        results = []
        for model, forward in ((network, UFONet.__call__), (reference, ufo_direct.forward)):
            torch.manual_seed(1)  # Use the same dropout masks.
            logits = forward(model.train(training), clouds)
            results.append([logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))])
        torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)
        torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_float32_gradients_of_the_kernel_match_paper_equations():
    network, clouds = UFONet(**SMALL_OPTIONS), torch.randn(2, 60, 3)
    reference = copy.deepcopy(network.groups[0]).double()
    feat = torch.randn(2, 60, 64)
    level = Level(clouds.flatten(0, 1), feat.flatten(0, 1), torch.arange(120) // 60)
    outputs = network.groups[0](level, 2).feat, ufo_direct.group_features(reference, clouds, feat.double())[1]
    results = [
        [output.flatten(), *torch.autograd.grad(output.sin().sum(), list(stage.parameters()))]
        for output, stage in zip(outputs, (network.groups[0], reference), strict=True)
    ]
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3, check_dtype=False)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_saved_trace_is_correct_for_other_sizes_and_validates_its_input(is_ragged):
    def make_clouds(cloud_count, point_count):
        clouds = torch.randn(cloud_count, point_count, 3)
        return collate_clouds([cloud[index:] for index, cloud in enumerate(clouds)]) if is_ragged else clouds

    network, file = UFONet(**SMALL_OPTIONS), io.BytesIO()
    with pytest.raises(InputError, match="only in evaluation mode"):
        torch.jit.trace(network, (make_clouds(1, 40),))
    torch.optim.swa_utils.update_bn([make_clouds(8, 40)], network)  # Makes the logits depend on the input.
    torch.jit.save(torch.jit.trace(network.eval(), (make_clouds(1, 40),), check_trace=False), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    with torch.no_grad():
        for shape in [(1, 40), (3, 70), (2, 5)]:
            clouds = make_clouds(*shape)
            torch.testing.assert_close(traced(clouds), network(clouds), atol=1e-4, rtol=1e-4)
        (clouds["coord"] if is_ragged else clouds)[0] = torch.nan
        with pytest.raises(RuntimeError, match="coordinates are NaN"):
            traced(clouds)


def test_bfloat16_is_close_to_float32_and_equals_external_autocast():
    float32_network = UFONet(**SMALL_OPTIONS).eval()
    bfloat16_network = UFONet(**SMALL_OPTIONS, bfloat16=True).eval()
    bfloat16_network.load_state_dict(float32_network.state_dict())
    clouds = torch.randn(4, 60, 3)
    assert not torch.equal(bfloat16_network(clouds), float32_network(clouds))
    torch.testing.assert_close(bfloat16_network(clouds), float32_network(clouds), atol=0.01, rtol=0)
    with torch.autocast("cpu"):
        assert torch.equal(float32_network(clouds).float(), bfloat16_network(clouds))


def test_float32_grouping_is_close_to_float64_on_dense_clouds():
    float32_network, clouds = UFONet(**SMALL_OPTIONS), torch.rand(3, 20_000, 3) * torch.tensor([1, 1, 0.01])
    float64_network = copy.deepcopy(float32_network).double()
    group_feats = []
    for network in (float32_network, float64_network):
        network.groups[1].register_forward_hook(lambda _, __, level: group_feats.append(level.feat.double()))
        network(clouds)
    torch.testing.assert_close(*group_feats, atol=5e-3, rtol=0)


@given(st.lists(st.integers(1, 200), min_size=2, max_size=4))
def test_evaluation_is_deterministic_and_independent_of_other_clouds(point_counts):
    torch.manual_seed(sum(point_counts))
    network = UFONet(**SMALL_OPTIONS).eval()
    clouds = [torch.randn(point_count, 3) * scale for scale, point_count in enumerate(point_counts, start=1)]
    batch_logits = network(collate_clouds(clouds))
    assert torch.equal(network(collate_clouds(clouds)), batch_logits)
    individual_logits = torch.cat([network(cloud[None]) for cloud in clouds])
    torch.testing.assert_close(individual_logits, batch_logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["uniform", "duplicates", "identical"])
@pytest.mark.parametrize("point_counts", [(1,), (128,), (3, 128, 100_000)])
def test_degenerate_clouds_have_finite_logits_and_valid_gradients(kind, point_counts):
    network = UFONet()
    logits = network(collate_clouds([data.make_cloud(kind, point_count)[0] for point_count in point_counts]))
    logits.square().sum().backward()
    assert logits.shape == (len(point_counts), 40)
    assert logits.isfinite().all()
    # If all points are equal, a batch norm has zero variance and outputs its zero bias. In exact arithmetic only
    # the last bias then has a gradient; the others must still be finite.
    has_zero_variance = kind == "identical" or point_counts == (1,)
    allow_zero = ["embedding.*", "groups.*", "layers.*", "fuse.*", "head.[02].*", "head.4.weight"]
    assert not data.find_invalid_gradients(network, allow_zero if has_zero_variance else [])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_returns_half_logits_and_valid_gradients(dtype):
    network = UFONet(**SMALL_OPTIONS)
    with torch.autocast("cpu", dtype):
        logits = network(torch.randn(3, 50, 3))
    logits.float().square().mean().backward()
    assert logits.dtype == dtype
    assert not data.find_invalid_gradients(network)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(centres=(8,)), r"centres=\(8,\) must be two positive numbers"),
        (dict(radii=(0.2, 0)), r"radii=\(0.2, 0\) must be two positive numbers"),
        (dict(neighbours=257), "neighbours=257 exceeds the limit of 256"),
        (dict(heads=0), "heads=0 must be an integer of at least 1"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        UFONet(**options)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (torch.zeros(2, 0, 3), "empty"),
        (collate_clouds([torch.ones(5, 3), torch.ones(0, 3)]), "Scene 1 of the batch is empty"),
        (torch.full((1, 9, 3), torch.nan), "NaN"),
        (collate_clouds([torch.ones(5, 3)]) | dict(feat=torch.full((5, 3), torch.nan)), "feat contains NaN"),
        (torch.zeros(2, 9, 6), "6 channels; expected in_channels=3"),
        (torch.zeros(9, 3), r"\[B, N, channels\]"),
    ],
)
def test_invalid_clouds_are_rejected(clouds, message):
    with pytest.raises(InputError, match=message):
        UFONet(**SMALL_OPTIONS)(clouds)
