"""Sizes and values at the limits of 32-bit integers, and beyond the documented limits."""

import numpy as np
import pytest
import torch

from retrofpn_plugin import KPFCNN, InputError
from retrofpn_plugin.data.features import derive_feature, voxelise_points
from retrofpn_plugin.ops import farthest_point_sample, knn, neighbour_attention
from retrofpn_plugin.ops.checks import MAX_COORD, MAX_POINTS, MAX_SCENES


def test_attention_reads_features_past_element_2_to_the_31(device, tmp_path):
    rows, channels = 2**24 + 2, 128
    if device.type == "cuda":
        features = torch.empty(rows, channels, device=device)
    else:  # a sparse file, of which two rows are written
        features = torch.from_numpy(np.memmap(tmp_path / "features", np.float32, "w+", shape=(rows, channels)))
    features[-2:] = last_rows = torch.randn(2, channels).to(device)
    coord, index = torch.zeros(rows, 3, device=device), torch.tensor([[rows - 2], [rows - 1]], device=device)
    output = neighbour_attention(last_rows, features, features, coord[:2], coord, index, heads=4)
    torch.testing.assert_close(output, last_rows)


def test_int64_padding_does_not_wrap_to_a_valid_row(device):
    coord, feat = torch.rand(3, 3).to(device), torch.randn(3, 8).to(device)
    index = torch.tensor([[row, 2**32 + 1, -(2**32)] for row in range(3)], device=device)
    torch.testing.assert_close(neighbour_attention(feat, feat, feat, coord, coord, index, heads=2), feat)


def test_the_largest_coordinates_and_scene_id(device):
    coord = (torch.tensor([[-1.0], [1.0], [0.5]]) * MAX_COORD * 0.999).expand(3, 3).to(device)
    batch = torch.full((3,), MAX_SCENES - 1, device=device)
    index, dist2 = knn(coord, batch, coord, batch, 3)
    assert index.tolist() == [[0, 2, 1], [1, 2, 0], [2, 1, 0]]
    torch.testing.assert_close(
        dist2.double(), (coord.double()[index] - coord[:, None]).square().sum(2), rtol=1e-6, atol=0
    )
    assert farthest_point_sample(coord, batch * 0, [3]).tolist() == [0, 1, 2]


def test_too_many_points_are_rejected_before_they_are_read():
    small_cloud, large_cloud = torch.zeros(1, 3), torch.zeros(1, 3).expand(MAX_POINTS + 1, 3)
    batch = torch.zeros(1, dtype=torch.long)
    for call in (
        lambda: knn(small_cloud, batch, large_cloud, batch.expand(len(large_cloud)), 1),
        lambda: farthest_point_sample(large_cloud, batch.expand(len(large_cloud)), [1]),
        lambda: neighbour_attention(small_cloud, large_cloud, large_cloud, small_cloud, large_cloud, batch[None], 1),
    ):
        with pytest.raises(InputError, match="over the limit"):
            call()


def test_voxel_keys_that_are_equal_in_32_bits_do_not_collide():
    max_cell = 2**16 - 1
    coord = np.array([[0, 0, 0], [1, 0, 0], [0, max_cell, max_cell], [2**20, 0, 5]]) + 0.5
    assert sorted(voxelise_points(coord, 1.0)[1]) == [0, 1, 2, 3]
    columns = np.array([[0, 0, 0], [2**32, 0, 5], [0, 2**32, 7]]) * (16, 16 / 2**8, 1)
    assert not derive_feature("relief", columns, 1.0).any()


def test_a_scene_of_too_many_voxels_is_rejected():
    coord = np.array([[0, 0, 0], [1e12, 1e12, 1e12]])
    batch = dict(coord=torch.tensor(coord), feat=torch.ones(2, 1), offset=torch.tensor([2]))
    for call in (
        lambda: voxelise_points(coord, 0.1),
        lambda: derive_feature("relief", coord, 0.1),
        lambda: KPFCNN(1, 2, 0.1, channels=4)(batch),
    ):
        with pytest.raises(InputError, match="far outliers"):
            call()
