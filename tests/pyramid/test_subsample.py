import torch
from hypothesis import given
from hypothesis import strategies as st
from support import data

from retrofpn_plugin import Level
from retrofpn_plugin.pyramid.subsample import compute_subsample_index


@given(st.integers(1, 300), st.integers(1, 5), st.integers(2, 9))
def test_each_scene_keeps_ceiling_of_point_count_over_factor(point_count, scene_count, factor):
    coord, batch = data.make_cloud("duplicates", point_count, scene_count, seed=point_count)
    index = compute_subsample_index(Level(coord, coord, batch), factor, seed=point_count)
    assert torch.equal(index, index.unique())
    assert torch.equal(torch.bincount(batch[index]), -(-torch.bincount(batch) // factor))


def test_lattice_subsample_is_uniform_and_independent_between_seeds():
    coord = torch.cartesian_prod(*[torch.arange(16) + 0.5] * 3)
    level = Level(coord, coord, torch.zeros(4096, dtype=torch.long))
    first, second = (compute_subsample_index(level, 4, seed) for seed in (0, 1))
    for axis in range(3):
        assert torch.bincount(coord[first, axis].long()).sub(64).abs().max() < 28
    assert 200 < torch.isin(first, second).sum() < 312


def test_tensor_seed_matches_integer_seed():
    (level, *_), seed = data.make_pyramid(), 2**40 + 7
    assert torch.equal(compute_subsample_index(level, 3, torch.tensor(seed)), compute_subsample_index(level, 3, seed))
