import copy
import itertools

import pytest
import torch
from support import data

from retrofpn_plugin import KPFCNN, InputError, Level, RetroSegmentor
from retrofpn_plugin.kpconv import FAMILY, chunking
from retrofpn_plugin.kpconv.geometry import GridPool, find_neighbourhood, get_kernel_points
from retrofpn_plugin.kpconv.layers import DeformableKPConv, KPConv
from retrofpn_plugin.kpconv.network import DecoderStage

CPU = torch.device("cpu")


def make_level_and_neighbourhood():
    level = Level(torch.rand(40, 3), torch.randn(40, 3), torch.arange(40) % 2)
    return level, find_neighbourhood(level, level, voxel_size=0.2, radius=2.5, max_neighbours=30)


def compute_reference_convolution(conv, level, kernel_points):
    """Evaluate the paper's definition for each pair of points."""
    weights = conv.mix.weight.unflatten(1, (15, -1))
    output = torch.zeros(40, len(weights))
    for query, support in itertools.product(range(40), repeat=2):
        offset = (level.coord[support] - level.coord[query]) / 0.2
        if level.batch[query] == level.batch[support] and offset.norm() <= 2.5:
            influence = (1 - (offset - kernel_points).norm(dim=1) / 1.2).clamp(min=0)
            output[query] += torch.einsum("p,opc,c->o", influence, weights, level.feat[support])
    return output


def test_rigid_convolution_matches_reference():
    (level, neighbourhood), conv = make_level_and_neighbourhood(), KPConv(3, 2)
    expected = compute_reference_convolution(conv, level, get_kernel_points(CPU))
    torch.testing.assert_close(conv(level.feat, neighbourhood), expected, atol=1e-3, rtol=0)


def test_deformable_convolution_and_losses_match_reference():
    (level, neighbourhood), conv = make_level_and_neighbourhood(), DeformableKPConv(3, 2)
    shift = torch.nn.init.normal_(conv.shift.mix.bias, std=0.3).detach().view(15, 3)
    kernel_points = get_kernel_points(CPU) + shift * 1.2
    expected = compute_reference_convolution(conv, level, kernel_points)
    torch.testing.assert_close(conv(level.feat, neighbourhood), expected, atol=1e-3, rtol=0)
    nearest_distances = [
        torch.cdist(kernel_points, offset[index >= 0]).amin(1)
        for offset, index in zip(neighbourhood.offset, neighbourhood.index, strict=True)
    ]
    fitting_loss = (torch.stack(nearest_distances) / 1.2).square().mean()
    repulsion_loss = 2 * (1.2 - torch.pdist(kernel_points) / 1.2).clamp(min=0).square().sum() / 15
    torch.testing.assert_close(conv.losses, torch.stack([fitting_loss, repulsion_loss]), atol=1e-4, rtol=0)


def test_kernel_points_are_centre_and_evenly_spaced_sphere():
    kernel_points = get_kernel_points(CPU)
    torch.testing.assert_close(kernel_points.norm(dim=1), torch.tensor([0] + [1.5] * 14))
    assert torch.pdist(kernel_points).min() > 1.3


def test_grid_pool_returns_voxel_barycentres_per_scene():
    level, _ = make_level_and_neighbourhood()
    pooled, cluster = GridPool(0.5)(level)
    assert torch.equal(pooled.batch[cluster], level.batch)
    assert 8 < len(pooled.coord) <= 16
    for row, barycentre in enumerate(pooled.coord):
        member_coord = level.coord[cluster == row]
        torch.testing.assert_close(barycentre, member_coord.mean(0))
        assert (member_coord.amax(0) - member_coord.amin(0)).max() < 0.5


def test_evaluation_is_independent_of_other_scenes_and_translation():
    network, batch = data.make_tiny_kpfcnn().eval(), data.make_batch()
    scene = dict(coord=batch["coord"][300:].double() + 6.5e6, feat=batch["feat"][300:], offset=torch.tensor([200]))
    torch.testing.assert_close(network(scene), network(batch)[300:], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("deformable_levels", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chunked_inference_matches_the_differentiable_forward_pass(monkeypatch, deformable_levels, dtype):
    monkeypatch.setattr(chunking, "MIN_CHUNK_ROWS", 83)  # The 499 rows leave a last chunk of one row.
    monkeypatch.setitem(chunking.CHUNK_ELEMENTS, "cpu", 1)
    network, batch = data.make_tiny_kpfcnn(deformable_levels=deformable_levels).to(dtype), data.make_batch((299, 200))
    batch["feat"] = batch["feat"].to(dtype)
    for module in network.modules():
        if isinstance(module, DeformableKPConv):
            torch.nn.init.normal_(module.shift.mix.weight, std=0.1)
    torch.optim.swa_utils.update_bn([batch], network)  # Makes the logits depend on every layer.
    expected, row_counts = network.eval()(batch), []
    network.encoder[0].entry.conv.register_forward_hook(lambda _, __, output: row_counts.append(len(output)))
    with torch.no_grad():
        torch.testing.assert_close(network(batch), expected, atol=1e-4, rtol=1e-4)
    assert row_counts == [83] * 6 + [1]


def test_decoder_equals_a_unary_block_on_the_concatenation():
    coarser, skip = data.make_pyramid((12, 40), (6, 4), scene_count=1)
    stage = DecoderStage(6, 4)
    reference = copy.deepcopy(stage.fuse)
    nearest_index = torch.cdist(skip.coord, coarser.coord).argmin(1)
    results = [
        (feat, torch.autograd.grad(feat.sin().sum(), list(block.parameters())), block.state_dict())
        for block, feat in (
            (stage.fuse, stage(coarser, skip).feat),
            (reference, reference(torch.cat([coarser.feat[nearest_index], skip.feat], dim=1))),
        )
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_copy_between_forward_pass_and_take_losses_leaves_the_losses_with_the_original():
    network = data.make_tiny_kpfcnn(deformable_levels=1)
    network(data.make_batch((60,)))
    assert copy.deepcopy(network).take_losses() == {}
    assert list(network.take_losses()) == ["loss_fitting", "loss_repulsion"]


@pytest.mark.parametrize(("deformable_levels", "expected_count"), [(0, 24.38e6), (2, 25.59e6)])
def test_default_parameter_count_is_close_to_paper(deformable_levels, expected_count):
    with torch.device("meta"):
        network = KPFCNN(5, 13, 0.04, deformable_levels=deformable_levels)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(expected_count, rel=0.02)


def test_segmentor_adds_deformation_losses():
    model = RetroSegmentor(data.make_tiny_kpfcnn(deformable_levels=2), FAMILY)
    for _ in range(2):
        output = model(data.make_batch())
        output["loss"].backward()
    assert output["loss_fitting"] > 0
    torch.testing.assert_close(output.pop("loss"), sum(output.values()))
    assert not data.find_invalid_gradients(model)


def test_forward_without_take_losses_is_rejected():
    network = data.make_tiny_kpfcnn(deformable_levels=1)
    network(data.make_batch())
    with pytest.raises(InputError, match="take_losses"):
        network(data.make_batch())


def test_voxel_key_overflow_is_rejected():
    batch = data.make_batch()
    batch["coord"][0] = 1e12
    with pytest.raises(InputError, match="overflows the int64 voxel keys"):
        data.make_tiny_kpfcnn()(batch)


@pytest.mark.parametrize(
    ("name", "value"), [("channels", 6), ("grid_size", 0), ("depths", [1]), ("deformable_levels", 3)]
)
def test_invalid_options_are_rejected(name, value):
    with pytest.raises(InputError, match=f"^{name}=.* must"):
        data.make_tiny_kpfcnn(**{name: value})
