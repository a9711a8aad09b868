"""Families on small backbones: their hooks, readers and links."""

from types import SimpleNamespace

import pytest
import torch
from support import data
from torch import nn

from retrofpn_plugin import InputError, Level, RetroSegmentor
from retrofpn_plugin.pyramid import Family, Tap, by_sample, by_voxel, read_list, read_sparse
from retrofpn_plugin.pyramid.hooks import read_pyramid
from retrofpn_plugin.pyramid.level import offset_to_batch


class SparseUNet(nn.Module):
    """Uses real spconv layers. As in SpUNet-v1m2, the spatial shape is unpadded, so strides drop border voxels."""

    def __init__(self, spconv):
        super().__init__()
        self.tensor_class = spconv.SparseConvTensor
        self.down = nn.ModuleList(spconv.SparseConv3d(4, 4, 2, 2, indice_key=key, bias=False) for key in "ab")
        self.up = nn.ModuleList(spconv.SparseInverseConv3d(4, 4, 2, indice_key=key, bias=False) for key in "ab")
        self.final = spconv.SubMConv3d(4, 5, 1)

    def forward(self, batch):
        scene_ids, grid_coord = offset_to_batch(batch["offset"], len(batch["feat"])), batch["grid_coord"]
        indices = torch.column_stack([scene_ids, grid_coord]).int()
        x = self.tensor_class(batch["feat"], indices, (grid_coord.amax(0) + 1).tolist(), 2)
        return self.final(self.up[0](self.up[1](self.down[1](self.down[0](x))))).features


class StridedLinear(nn.Linear):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__(in_channels, out_channels)
        self.stride = stride

    def forward(self, points):
        coord, feat, offset = points
        return [coord[:: self.stride], super().forward(feat[:: self.stride]), offset // self.stride]


class SamplingNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(StridedLinear(4, 6, stride=1), StridedLinear(6, 7, stride=4))

    def forward(self, batch):
        return super().forward([batch["coord"], batch["feat"], batch["offset"]])


def make_sampling_family(*taps):
    return Family(lambda _: taps, read_list, by_sample)


def test_sparse_backbone_with_duplicate_and_dropped_voxels(monkeypatch):
    spconv = pytest.importorskip("spconv.pytorch")
    # spconv's backward pass queries the CUDA stream even for CPU tensors.
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    taps = [Tap("up.0", 4), Tap("up.1", 4, stride=2), Tap("down.1", 4, stride=4)]
    model = RetroSegmentor(SparseUNet(spconv), Family(lambda _: taps, read_sparse, by_voxel, classifier="final"))
    batch = data.make_batch((60, 60, 60), grid_extent=11)
    batch["offset"] = batch["offset"][1:]  # Merge the first two scenes, as scene mixing does.
    grid_coord, scene_ids = batch["grid_coord"], offset_to_batch(batch["offset"], 180)
    pyramid = model.read_pyramid(batch)
    assert torch.equal(pyramid.levels[0].coord, grid_coord + 0.5)
    labels = model.compute_labels(pyramid, batch["segment"])
    for level, actual, stride in zip(pyramid.levels[1:], labels[1:], (2, 4), strict=True):
        voxel_centres = (grid_coord // stride + 0.5) * stride
        descendant_mask = (voxel_centres == level.coord[:, None]).all(2) & (scene_ids == level.batch[:, None])
        assert descendant_mask.any(1).all()
        assert not descendant_mask.any(0).all()  # Some points have no parent.
        assert actual.tolist() == [data.find_majority_label(batch["segment"][row].tolist()) for row in descendant_mask]
    graph = model.retro.build_graph(pyramid.levels)
    torch.testing.assert_close(model.compute_labels(pyramid, batch["segment"], graph), labels)
    model(batch)["loss"].backward()
    assert not data.find_invalid_gradients(model)


def test_by_voxel_finds_parents_in_any_row_order():
    finer = Level(torch.tensor([[1.5, 0.5, 0.5], [2.5, 0.5, 0.5], [1.5, 0.5, 0.5]]), None, torch.tensor([0, 0, 1]))
    coarser = Level(torch.tensor([[3.0, 1, 1], [1, 1, 1], [1, 1, 1]]), None, torch.tensor([0, 1, 0]))
    assert by_voxel(finer, coarser, Tap("", 0, stride=2), None).index_map.tolist() == [2, 0, 1]


def test_by_sample_preserves_labels():
    model = RetroSegmentor(SamplingNetwork(), make_sampling_family(Tap("0", 6), Tap("1", 7)), num_classes=5)
    batch = data.make_batch()
    assert torch.equal(model.compute_labels(model.read_pyramid(batch), batch["segment"])[1], batch["segment"][::4])


def test_per_level_defaults_are_resized_to_level_count():
    family = Family(list, read_list, by_sample, head=dict(channels=48, neighbours=(8, 16, 12)))
    assert family.get_head_defaults(2) == dict(channels=48, neighbours=(8, 16))
    assert family.get_head_defaults(5)["neighbours"] == (8, 16, 12, 12, 12)


@pytest.mark.parametrize(
    ("tap", "message"),
    [
        (Tap("0.unused", 6), r"never called taps\[0\].module='0.unused'"),
        (Tap("1", 7), r"taps\[0\].module='1' returned 125 rows; expected len\(coord\)=500"),
    ],
)
def test_invalid_first_tap_is_rejected(tap, message):
    network = SamplingNetwork()
    network[0].unused = nn.Identity()
    model = RetroSegmentor(network, make_sampling_family(tap), num_classes=5)
    with pytest.raises(InputError, match=message):
        model(data.make_batch())


def test_hooks_are_removed_after_success_and_after_errors():
    network, taps = SamplingNetwork(), [Tap("0", 6), Tap("1", 7, pooling="1")]
    family = make_sampling_family(*taps)
    read_pyramid(network, family, taps, data.make_batch())
    with pytest.raises(KeyError, match="coord"):  # Raised by the forward pass.
        read_pyramid(network, family, taps, {})
    with pytest.raises(AttributeError, match="missing"):  # Raised while the hooks are being registered.
        read_pyramid(network, family, [*taps, Tap("missing", 1)], data.make_batch())
    assert not any(module._forward_hooks for module in network.modules())
