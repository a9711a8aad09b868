"""The shims for `torch_cluster.knn` and PyG's `voxel_grid`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.data import CLOUD_KINDS, make_cloud

from retrofpn_plugin.host.shims import torch_cluster, torch_geometric


def test_knn_returns_pairs_and_omits_padding():
    x, y = torch.tensor([[0.0, 0, 0], [3, 0, 0], [9, 0, 0]]), torch.tensor([[2.0, 0, 0], [0, 0, 0]])
    pairs = torch_cluster.knn(x, y, 2, torch.tensor([0, 0, 1]), torch.tensor([0, 1]))
    assert pairs.tolist() == [[0, 0, 1], [1, 0, 2]]
    assert torch_cluster.knn(x=x, y=y, k=1).tolist() == [[0, 1], [1, 0]]


def test_knn_equals_the_real_package(import_real_package, torch_device):
    real = import_real_package("torch_cluster")
    x, y = torch.rand(300, 3, device=torch_device), torch.rand(90, 3, device=torch_device)
    batches = [(torch.arange(len(points), device=torch_device) >= len(points) - 3).long() for points in (x, y)]
    assert torch.equal(torch_cluster.knn(x, y, 5, *batches), real.knn(x, y, 5, *batches))


@given(st.sampled_from(sorted(set(CLOUD_KINDS) - {"outliers"})), st.integers(1, 500), st.sampled_from([0.1, 0.15, 2]))
def test_voxel_grid_orders_voxels_by_scene_then_z_y_x(shape, point_count, size):
    pos, batch = make_cloud(shape, point_count, scene_count=3)
    voxels = torch.column_stack([batch, ((pos - pos.amin(0)) / torch.tensor([size])).long().flip(1)])
    actual = torch_geometric.voxel_grid(pos, size, batch).unique(return_inverse=True)[1]
    assert torch.equal(actual, voxels.unique(dim=0, return_inverse=True)[1])


def test_voxel_grid_refuses_an_index_that_overflows_int64():
    pos = torch.tensor([[0.0, 0, 0], [2**20 - 1] * 3])
    assert torch_geometric.voxel_grid(pos, 1, torch.tensor([0, 6], dtype=torch.int32)).tolist() == [0, 7 * 2**60 - 1]
    with pytest.raises(ValueError, match="overflows the int64 voxel index"):
        torch_geometric.voxel_grid(pos, 1, torch.tensor([0, 8]))


@pytest.mark.parametrize("shape", ["lattice", "lidar", "flat"])
@pytest.mark.parametrize(
    "options", [dict(size=0.1), dict(size=0.15, start=0), dict(size=[1, 2, 0.3], start=0, end=999)]
)
def test_voxel_grid_equals_the_real_package(import_real_package, torch_device, shape, options):
    real = import_real_package("voxel_grid", "torch_geometric.nn.pool")
    pos, batch = (x.to(torch_device) for x in make_cloud(shape, 5000, scene_count=3))
    for scenes in (batch, batch + 1, None):
        arguments = dict(pos=pos - pos.amin(0), batch=scenes, **options)
        assert torch.equal(torch_geometric.voxel_grid(**arguments), real.voxel_grid(**arguments))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_scatter_equals_the_real_package(import_real_package, torch_device, reduce):
    real = import_real_package("torch_geometric", "torch_geometric.utils")
    src = torch.randn(200, 4, device=torch_device, requires_grad=True)
    index = torch.randint(90, (200,), device=torch_device)
    outputs = [package.scatter(src, index, reduce=reduce) for package in (torch_geometric, real)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), src)) for y in outputs))
