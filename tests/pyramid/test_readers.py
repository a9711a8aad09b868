import pytest
import torch

from retrofpn_plugin import InputError
from retrofpn_plugin.host.shims.spconv.pytorch import SparseConvTensor
from retrofpn_plugin.pyramid import Tap, read_sparse


def read_single_voxel(x):
    indices = torch.tensor([[0, x, 0, 0]], dtype=torch.int32)
    return read_sparse(SparseConvTensor(torch.ones(1, 1), indices, [2**24, 1, 1], 1), Tap("stage", 1, stride=2))


def test_voxel_centres_are_exact_up_to_the_limit_and_refused_above_it():
    assert read_single_voxel(2**23 - 1).coord.tolist() == [[2**24 - 1, 1, 1]]
    with pytest.raises(InputError, match="voxel index 8,388,608, over the limit"):
        read_single_voxel(2**23)
