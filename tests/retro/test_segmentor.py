import copy
import dataclasses
import io

import pytest
import torch
from support import data, ranks
from support.processes import run_on_two_ranks
from torch.nn import functional as F

from retrofpn_plugin import HierarchicalSupervisionLoss, InputError, RetroSegmentor
from retrofpn_plugin.kpconv import FAMILY
from retrofpn_plugin.pyramid import by_voxel


def build_segmentor(**options):
    return RetroSegmentor(data.make_tiny_kpfcnn(), FAMILY, **options)


def make_baseline_state_dict():
    return data.make_tiny_kpfcnn().state_dict(prefix="backbone.")


def save_and_load(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def train_model(model, optimizer, batch, step_count):
    for _ in range(step_count):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()


def test_outputs_in_training_validation_and_test():
    model, batch = build_segmentor(loss=HierarchicalSupervisionLoss(level_weights=(3, 2, 1))), data.make_batch()
    output = model(batch)
    assert list(output) == ["loss", "loss_level0", "loss_level1", "loss_level2"]
    assert [name for name, value in output.items() if value.requires_grad] == ["loss"]
    torch.testing.assert_close(
        output["loss"], 3 * output["loss_level0"] + 2 * output["loss_level1"] + output["loss_level2"]
    )
    output = model.eval()(batch)
    expected_loss = F.cross_entropy(output["seg_logits"], batch.pop("segment"), ignore_index=-1)
    torch.testing.assert_close(output["loss"], expected_loss)
    torch.testing.assert_close(model(batch), dict(seg_logits=output["seg_logits"]))


def test_model_overfits_one_batch():
    model, batch = build_segmentor(retro=dict(subsample=(1, 2, 1))), data.make_batch()
    batch["segment"] = batch["feat"].argmax(1)
    train_model(model, torch.optim.Adam(model.parameters(), 0.02), batch, 100)
    assert (model.eval()(batch)["seg_logits"].argmax(1) == batch["segment"]).float().mean() > 0.9


def test_resumed_training_matches_uninterrupted_training():
    uninterrupted, resumed = (build_segmentor(retro=dict(subsample=(1, 2, 2))) for _ in range(2))
    optimizer, resumed_optimizer = (torch.optim.SGD(m.parameters(), 0.05, 0.9) for m in (uninterrupted, resumed))
    batch = data.make_batch()
    train_model(uninterrupted, optimizer, batch, 2)
    model_state, optimizer_state = save_and_load([uninterrupted.state_dict(), optimizer.state_dict()])
    train_model(uninterrupted, optimizer, batch, 2)

    resumed.load_state_dict(model_state)
    resumed_optimizer.load_state_dict(optimizer_state)
    train_model(resumed, resumed_optimizer, batch, 2)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


def test_predict_levels_upsamples_from_nearest_selected_point():
    model, batch = build_segmentor(retro=dict(subsample=(1, 2, 1))), data.make_batch((300,))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    model(batch)  # With the initial running statistics, all points would get the same class.
    levels = model.eval().read_pyramid(batch).levels
    logits, row_indices = model.retro(levels, return_rows=True)
    coords = [levels[0].coord, levels[1].coord[row_indices[1]], levels[2].coord]
    for actual, level_logits, coord in zip(model.predict_levels(batch), logits, coords, strict=True):
        distances = torch.cdist(batch["coord"].double(), coord.double())
        is_nearest = distances <= distances.amin(1, keepdim=True) + 1e-6  # A voxel's two points tie for its barycentre.
        assert len(actual.unique()) > 1
        assert (is_nearest & (level_logits.argmax(1) == actual[:, None])).any(1).all()


def test_deep_copy_is_independent_of_original():
    model, batch = build_segmentor().eval(), data.make_batch()
    expected, model_copy = model(batch), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(model_copy(batch), expected)


def test_state_dict_round_trip_preserves_predictions():
    source, target, batch = build_segmentor(), build_segmentor(), data.make_batch()
    source(batch)  # Updates the running statistics.
    target.load_state_dict(save_and_load(source.state_dict()))
    torch.testing.assert_close(target.eval()(batch), source.eval()(batch))


def test_building_head_does_not_advance_global_generator():
    torch.manual_seed(0)
    data.make_tiny_kpfcnn()
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    build_segmentor()
    assert torch.equal(torch.get_rng_state(), expected)


def test_frozen_backbone_is_not_updated():
    model, state = build_segmentor(freeze_backbone=True), make_baseline_state_dict()
    model.load_state_dict(state, strict=False)
    model.train()(data.make_batch())["loss"].backward()
    assert not data.find_invalid_gradients(model)
    assert all(parameter.grad is None for parameter in model.backbone.parameters())
    assert all(torch.equal(value, state[f"backbone.{key}"]) for key, value in model.backbone.state_dict().items())


def test_frozen_backbone_requires_all_parameters_to_be_loaded():
    model, state = build_segmentor(freeze_backbone=True), make_baseline_state_dict()
    model.mark_backbone_unloaded()
    del state["backbone.decoder.0.fuse.linear.weight"]
    model.load_state_dict(state, strict=False)
    with pytest.raises(InputError, match=r"1 backbone parameters were never loaded, such as 'decoder.0.fuse.linear.we"):
        model(data.make_batch())


def test_model_with_frozen_pretrained_backbone_trains_and_pickles():
    model, batch = build_segmentor(freeze_backbone=True), data.make_batch()
    model(batch)["loss"].backward()
    assert not data.find_invalid_gradients(model)
    torch.testing.assert_close(save_and_load(model.eval(), weights_only=False)(batch), model(batch))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(classifier="clasifier"), "closest names are classifier"),
        (dict(cluster=tuple), r"Check Tap.pooling and Family.cluster"),
        (
            dict(link=by_voxel, read=lambda level, tap: (100 * level.coord, level.feat, level.batch)),
            "requires Family.read to return voxel centres",
        ),
    ],
)
def test_invalid_family_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        RetroSegmentor(data.make_tiny_kpfcnn(), dataclasses.replace(FAMILY, **overrides))(data.make_batch())


def test_training_without_labels_is_rejected():
    with pytest.raises(InputError, match=r"call eval\(\)"):
        build_segmentor()({key: value for key, value in data.make_batch().items() if key != "segment"})


def test_checkpoint_without_matching_keys_is_rejected():
    with pytest.raises(InputError, match="No checkpoint key matches this model"):
        build_segmentor().load_state_dict(data.make_tiny_kpfcnn().state_dict(), strict=False)


@pytest.mark.parametrize("ignore_index", [-1, 255])
@pytest.mark.parametrize(
    ("point_counts", "coordinate_scale", "has_single_support"),
    [
        pytest.param((1,), 1, True, id="single point"),
        pytest.param((50, 1), 1, False, id="single-point scene"),
        pytest.param((50, 40), 0, True, id="identical coordinates"),  # Pooling leaves one point per scene.
    ],
)
def test_degenerate_batch_has_valid_gradients(point_counts, coordinate_scale, has_single_support, ignore_index):
    batch = data.make_batch(point_counts)
    batch["coord"] *= coordinate_scale
    batch["segment"][batch["segment"] < 0] = ignore_index
    batch["segment"][0] = 0  # The single point must be labelled to produce gradients.
    loss = HierarchicalSupervisionLoss(ignore_index=ignore_index)
    model = build_segmentor(loss=loss, retro=dict(subsample=(1, 4, 1)))
    output = model(batch)
    output["loss"].backward()
    assert all(value.isfinite() for value in output.values())
    stage_names = [f"retro.stages.{depth}" for depth in range(3)]
    allow_zero = data.list_attention_score_parameters(*stage_names) if has_single_support else []
    assert not data.find_invalid_gradients(model, allow_zero)


@pytest.mark.parametrize("ignore_index", [-1, 255])
def test_unlabelled_batch_has_zero_loss_and_zero_gradients(ignore_index):
    batch = data.make_batch((50, 40))
    batch["segment"][:] = ignore_index
    loss = HierarchicalSupervisionLoss(ignore_index=ignore_index)
    model = build_segmentor(loss=loss, retro=dict(subsample=(1, 4, 1)))
    output = model(batch)
    output["loss"].backward()
    assert all(value == 0 for value in output.values())
    assert all(torch.equal(parameter.grad, torch.zeros_like(parameter)) for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_uses_half_features_and_float32_coordinates(dtype):
    model, batch = build_segmentor(), data.make_batch()
    with torch.autocast("cpu", dtype):
        levels = model.read_pyramid(batch).levels
        loss = model(batch)["loss"]
    loss.backward()
    assert {(level.coord.dtype, level.feat.dtype) for level in levels} == {(torch.float32, dtype)}
    assert not data.find_invalid_gradients(model)


def test_distributed_training_keeps_ranks_identical(tmp_path):
    ranks.assert_ranks_trained_identically(*run_on_two_ranks(ranks.train_kpfcnn, tmp_path))


def test_unknown_option_error_suggests_closest_name():
    with pytest.raises(InputError, match=r"no option 'neighbors'. Did you mean 'neighbours'"):
        build_segmentor(retro=dict(neighbors=8))


def test_constructor_validates_level_weight_count():
    with pytest.raises(InputError, match="each of the 3 supervised levels"):
        build_segmentor(loss=HierarchicalSupervisionLoss(level_weights=(1, 1)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(segment=torch.full((500,), 5)), r"Labels \[5\] are neither"),
        (dict(segment=torch.zeros(499)), r"segment has shape \[499\]; expected \[500\]"),
        (dict(coord=torch.full((500, 3), torch.nan)), "NaN"),
        (dict(coord=torch.zeros(0, 3)), "batch is empty"),
        (dict(offset=torch.tensor([0, 500])), "Scene 0 of the batch is empty"),
        (dict(offset=torch.tensor([300, 400])), r"offset=\[300, 400\]; expected len\(coord\) == len\(feat\)"),
        (dict(feat=torch.zeros(500, 3)), "in_channels=4"),
    ],
)
def test_invalid_batch_is_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        build_segmentor()(data.make_batch() | overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(retro=dict(heads=5)), "heads=5"),
        (dict(retro=dict(neighbors=8)), "no option 'neighbors'"),
        (dict(num_classes=-1), "num_classes"),
        (dict(loss=HierarchicalSupervisionLoss(level_weights=(1, 1))), "level_weights"),
    ],
)
def test_invalid_setting_leaves_backbone_unchanged(options, message):
    backbone = data.make_tiny_kpfcnn()
    modules = list(backbone.modules())
    with pytest.raises(InputError, match=message):
        RetroSegmentor(backbone, FAMILY, freeze_backbone=True, **options)
    assert list(backbone.modules()) == modules
    assert all(module.training for module in modules)
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert RetroSegmentor(backbone, FAMILY).retro.num_classes == 5


def test_predict_levels_ignores_labels():
    model, batch = build_segmentor().eval(), data.make_batch()
    actual = model.predict_levels(batch | dict(segment=torch.full((7,), 99)))
    torch.testing.assert_close(actual, model.predict_levels(batch))
