"""Each backbone family, built from its stock Pointcept config."""

import copy

import pytest
import torch
from support import data

from retrofpn_plugin import InputError
from retrofpn_plugin.host.config_installation import list_bundled_configs
from retrofpn_plugin.pyramid.hooks import read_pyramid
from retrofpn_plugin.pyramid.level import offset_to_batch

STOCK_CONFIGS = [
    "scannet/semseg-spunet-v1m1-0-base",
    "s3dis/semseg-spunet-v1m2-0-base",
    "scannet/semseg-spunet-v1m3-0-pdnorm-base",
    "scannet/semseg-oacnns-v1m1-0-base",
    "s3dis/semseg-pt-v1-0-base",
    "scannet/semseg-pt-v2m1-0-origin",
    "scannet/semseg-pt-v2m2-0-base",
    "scannet/semseg-pt-v3m1-0-base",
    "scannet/semseg-pt-v3m2-0-sonata-scratch",
    "s3dis/semseg-kpfcnn-0-rigid",
    "s3dis/semseg-kpfcnn-1-deform",
]


def build_seeded_model(model_config, **overrides):
    from pointcept.models import build_model

    torch.manual_seed(0)
    return build_model({**model_config, **overrides})


def build_retro_model(cfg, **overrides):
    return build_seeded_model(cfg.model, type="RetroFPNSegmentor", **overrides)


def make_mixed_batch(cfg):
    """Return three scenes with the first two merged, as by mix_prob, so that some voxels are duplicated."""
    in_channels, num_classes = cfg.model.backbone.in_channels, cfg.data.num_classes
    batch = data.make_batch((500, 500, 700), in_channels, num_classes, voxel_size=0.04, grid_extent=71)
    assert len(batch["grid_coord"][:1000].unique(dim=0)) < 1000
    return batch | dict(offset=batch["offset"][1:], condition=["ScanNet"])


def compute_descendant_masks(model, pyramid, batch):
    """Yield each coarser level's [N_l, N] mask of its descendant input points, using only coordinates."""
    scene_ids = offset_to_batch(batch["offset"], len(batch["coord"]))
    backbone, class_name = model.backbone, type(model.backbone).__name__
    ancestor_index, finer = torch.arange(len(scene_ids)), pyramid.levels[0]
    for depth, (tap, level) in enumerate(zip(model.taps[1:], pyramid.levels[1:], strict=True)):
        same_scene = level.batch[:, None] == scene_ids
        if tap.stride > 1:
            yield same_scene & ((batch["grid_coord"] // tap.stride + 0.5) * tap.stride == level.coord[:, None]).all(2)
        elif class_name.startswith("PointTransformerSeg"):
            yield same_scene & (batch["coord"] == level.coord[:, None]).all(2)
        else:  # Grid pooling: each finer point is in the voxel of one pooled point.
            is_kpfcnn = class_name == "KPFCNN"
            voxel_size = backbone.pools[depth].voxel_size if is_kpfcnn else backbone.enc_stages[depth].down.grid_size
            origins = torch.stack([finer.coord[finer.batch == scene_id].amin(0) for scene_id in range(2)])
            finer_voxels, voxels = (((x.coord - origins[x.batch]) / voxel_size).floor() for x in (finer, level))
            mask = same_scene & (finer_voxels[ancestor_index] == voxels[:, None]).all(2)
            yield mask
            ancestor_index, finer = mask.int().argmax(0), level


@pytest.mark.parametrize("name", STOCK_CONFIGS)
def test_wrapping_a_stock_backbone(config, name):
    cfg = config(name)
    baseline, baseline_generator_state = build_seeded_model(cfg.model), torch.get_rng_state()
    model, batch = build_retro_model(cfg), make_mixed_batch(cfg)

    # The same seed gives the same backbone weights and the same generator state for the data loader.
    assert torch.equal(torch.get_rng_state(), baseline_generator_state)
    baseline_state = baseline.state_dict()
    for key, value in model.state_dict().items():
        assert key.startswith("retro.") or torch.equal(value, baseline_state[key])
    assert all(key.startswith("retro.") for key in model.load_state_dict(baseline_state, strict=False).missing_keys)

    outputs = [network(dict(batch)) for network in (baseline, model)]
    for output in outputs:
        output["loss"].backward()
    assert all(value.ndim == 0 and value.isfinite() for value in outputs[1].values())
    invalid_names = data.find_invalid_gradients(model)
    assert invalid_names <= data.find_invalid_gradients(baseline)
    assert "pdnorm" in name or not invalid_names  # PDNorm has unused norms for the other data sets' conditions.
    assert not any("block" in key for key, _ in model.retro.named_parameters())

    # The finest level equals the input of the baseline's classifier.
    model.load_state_dict(baseline.state_dict(), strict=False)
    classifier_name = "seg_head" if model.family.classifier is None else f"backbone.{model.family.classifier}"
    classifier_inputs = []
    baseline.get_submodule(classifier_name).register_forward_pre_hook(lambda _, args: classifier_inputs.append(args[0]))
    with torch.no_grad():
        torch.manual_seed(1)  # PTv3 shuffles its serialisation orders in evaluation too.
        baseline.eval()(dict(batch))
        torch.manual_seed(1)
        pyramid = model.eval().read_pyramid(batch | dict(condition="ScanNet"))
        assert model(batch)["seg_logits"].shape == (1700, cfg.data.num_classes)
    assert torch.equal(pyramid.levels[0].feat, getattr(classifier_inputs[0], "features", classifier_inputs[0]))
    uses_voxels = model.taps[1].stride > 1
    assert torch.equal(pyramid.levels[0].coord, batch["grid_coord"] + 0.5 if uses_voxels else batch["coord"])

    labels = model.compute_labels(pyramid, batch["segment"])
    assert len(labels) == 5
    for actual, descendant_mask in zip(labels[1:], compute_descendant_masks(model, pyramid, batch), strict=True):
        assert descendant_mask.any(1).all()
        assert actual.tolist() == [data.find_majority_label(batch["segment"][row].tolist()) for row in descendant_mask]


@pytest.mark.parametrize("name", [name.removesuffix(".py") for name in list_bundled_configs()])
def test_every_config_builds_and_can_be_dumped(config, name):
    from pointcept.datasets.transform import Compose
    from pointcept.utils.optimizer import build_optimizer

    cfg = config(name)
    model = build_seeded_model(cfg.model)
    assert (type(model).__name__ == "RetroFPNSegmentor") == ("retrofpn" in name)
    assert all(group["params"] for group in build_optimizer(cfg.optimizer, model, cfg.param_dicts).param_groups)
    for split in ("train", "val", "test"):
        Compose(cfg.data[split].transform)
    namespace = {}
    exec(cfg.pretty_text, namespace)  # A resumed run loads the dumped config.
    assert namespace["model"] == cfg.model


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("scannet/semseg-pt-v2m2-0-base", 195_422),
        ("s3dis/semseg-pt-v1-0-base", 98_723),
        ("scannet/semseg-spunet-v1m1-mink18a", 81_246),
    ],
)
def test_default_head_parameter_count_matches_authors_release(config, name, expected_count):
    assert sum(parameter.numel() for parameter in build_retro_model(config(name)).retro.parameters()) == expected_count


@pytest.mark.parametrize("stage_count", [1, 2, 5])
@pytest.mark.parametrize("backbone_type", ["SpUNet-v1m1", "SpUNet-v1m2", "PT-v2m1", "PT-v2m2"])
def test_custom_stage_count_and_channels(config, backbone_type, stage_count):
    channels = [8 * (index + 1) for index in range(2 * stage_count)]
    options = dict(channels=channels, layers=[1] * 2 * stage_count)
    if backbone_type.startswith("PT"):
        options = {
            f"{prefix}_{key}": [2] * stage_count
            for prefix in ("enc", "dec")
            for key in ("depths", "groups", "neighbours")
        }
        options |= dict(
            enc_channels=channels[:stage_count], dec_channels=channels[stage_count:], grid_sizes=[0.2] * stage_count
        )
    model = build_retro_model(
        config(STOCK_CONFIGS[0]), backbone=dict(type=backbone_type, in_channels=4, num_classes=5, **options)
    )
    output = model(data.make_batch(grid_extent=70))
    output["loss"].backward()
    assert len(output) == stage_count + 2
    assert not data.find_invalid_gradients(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["spunet-v1m1", "pt-v2m2"])
def test_autocast_uses_half_logits_and_float32_coordinates(config, name, dtype):
    model = build_retro_model(config(f"semantic_kitti/semseg-{name}-0-slim"))
    # Each scene must span several of the coarsest voxels, or the attention scores there have no gradient.
    batch, captured = data.make_batch(voxel_size=0.5), []
    model.retro.register_forward_hook(lambda _, args, output: captured.extend([args[0].levels, output]))
    with torch.autocast("cpu", dtype):
        loss = model(batch)["loss"]
    loss.backward()
    levels, logits = captured
    assert {level.coord.dtype for level in levels} == {loss.dtype} == {torch.float32}
    assert {level_logits.dtype for level_logits in logits} == {dtype}
    assert not data.find_invalid_gradients(model)


def test_levels_are_read_before_in_place_modification(config):
    model = build_retro_model(config("semantic_kitti/semseg-pt-v3m1-0-slim"))
    levels = read_pyramid(model.backbone, model.family, model.taps, data.make_batch()).levels
    assert [level.feat.shape[1] for level in levels] == [32, 32, 48, 64, 96]


def test_sync_batch_norm_conversion_preserves_single_device_output(config):
    model, batch = build_retro_model(config("semantic_kitti/semseg-oacnns-v1m1-0-slim")), data.make_batch()
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    torch.testing.assert_close(converted(batch), model(batch))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model.backbone.type": "OctFormer-v1m1"},
            r"family is registered for backbone.type='OctFormer-v1m1'.*PT-v2m2.*SpUNet-v1m1",
        ),
        ({"model.backbone.enc_mode": True}, "encoder-only"),
        ({"model.backbone.num_classes": 0}, "Set num_classes"),
        ({"model.retro.neighbours": (4, 4)}, "each of the 5 levels"),
        ({"model.retro.chanels": 8}, "Did you mean 'channels'"),
        ({"model.freeze_backbon": True}, "Did you mean 'freeze_backbone'"),
        ({"model.level_weights": (1, 1)}, "each of the 5 supervised levels"),
    ],
)
def test_invalid_config_is_rejected(config, overrides, message):
    with pytest.raises(InputError, match=message):
        build_seeded_model(config("semantic_kitti/semseg-spunet-v1m1-0-slim-retrofpn", **overrides).model)


@pytest.mark.parametrize("name", ["spunet-v1m1", "oacnns-v1m1", "pt-v1", "pt-v2m2", "pt-v3m1"])
def test_single_point_batch_raises_input_error(config, name):
    with pytest.raises(InputError, match="fewer than two points"):
        build_retro_model(config(f"semantic_kitti/semseg-{name}-0-slim"))(data.make_batch(point_counts=(1,)))
