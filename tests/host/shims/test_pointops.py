import pytest
import torch

from retrofpn_plugin.host.shims import pointops

XYZ = torch.tensor([[0.0, 0, 0], [3, 4, 0], [1, 0, 0], [0, 0, 9]])
OFFSET = torch.tensor([3, 4], dtype=torch.int32)


def test_knn_query_gives_distances_and_pads_as_the_extension_does():
    index, distance = pointops.knn_query(2, XYZ, OFFSET, XYZ[[1, 3]], torch.tensor([1, 2]))
    assert index.dtype == torch.int32
    assert index.tolist() == [[1, 2], [3, -1]]
    torch.testing.assert_close(distance, torch.tensor([[0, 20**0.5], [0, 1e5]]))


def test_grouping_puts_offsets_first_and_zeros_in_padding():
    feat = torch.tensor([[10.0], [11], [12], [13]], dtype=torch.float16, requires_grad=True)
    grouped, _ = pointops.knn_query_and_group(feat, XYZ, OFFSET, nsample=2, with_xyz=True)
    assert grouped.dtype == torch.float32
    assert grouped[[1, 3]].tolist() == [[[0, 0, 0, 11], [-2, -4, 0, 12]], [[0, 0, 0, 13], [0, 0, 0, 0]]]
    grouped.sum().backward()
    assert feat.grad.flatten().tolist() == [2, 1, 3, 1]


def test_interpolation_weights_by_inverse_distance_within_a_scene():
    feat = torch.tensor([[1.0], [100], [5], [7]])
    actual = pointops.interpolation(
        XYZ, torch.tensor([[0.25, 0, 0], [0, 0, 0]]), feat, OFFSET, torch.tensor([1, 2]), k=2
    )
    torch.testing.assert_close(actual, torch.tensor([[2.0], [7.0]]))


def test_sampling_takes_offsets():
    assert pointops.farthest_point_sampling(XYZ, OFFSET, torch.tensor([2, 3])).tolist() == [0, 1, 3]


def test_error_for_a_missing_function_names_the_extension():
    with pytest.raises(AttributeError, match="libs/pointops"):
        pointops.aggregation  # noqa: B018


def test_every_function_equals_the_real_package(import_real_package, torch_device):
    real = import_real_package("pointops")
    xyz, feat = torch.rand(3000, 3, device=torch_device), torch.randn(3000, 8, device=torch_device, requires_grad=True)
    offset, new_offset = torch.tensor([[2990, 3000], [500, 504]], dtype=torch.int32, device=torch_device)

    def call_all(package):
        rows = package.farthest_point_sampling(xyz, offset, new_offset)
        new_xyz = xyz[rows.long()]
        neighbours = package.knn_query(16, xyz, offset, new_xyz, new_offset)
        grouped, _ = package.knn_query_and_group(feat, xyz, offset, new_xyz, new_offset, nsample=16, with_xyz=True)
        interpolated = package.interpolation(new_xyz, xyz, feat[rows.long()], new_offset, offset)
        gradients = [torch.autograd.grad(y.sin().sum(), feat) for y in (grouped, interpolated)]
        return rows, neighbours, grouped, interpolated, gradients

    torch.testing.assert_close(call_all(pointops), call_all(real), rtol=1e-4, atol=1e-4)


def test_interpolation_from_an_empty_level_gives_zeros():
    offset, new_offset = torch.tensor([0]), torch.tensor([2])
    output = pointops.interpolation(torch.empty(0, 3), torch.rand(2, 3), torch.empty(0, 4), offset, new_offset)
    assert torch.equal(output, torch.zeros(2, 4))
