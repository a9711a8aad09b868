import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retrofpn_plugin.data import strays
from retrofpn_plugin.data.strays import find_outlying_strays, find_stray_points

# With a voxel size of 1, so that every distance is in voxels.
GROUND = np.mgrid[:120, :120, :1].reshape(3, -1).T + np.array([500_000.5, 5_000_000.5, 100.5])
CENTRE = GROUND[60 * 120 + 60]


def find_added_strays(surface, added_points):
    is_stray = find_stray_points(np.vstack([surface, added_points]), 1.0)
    assert not is_stray[: len(surface)].any()
    return is_stray[len(surface) :]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(-100, 100), st.floats(-5000, -4)), min_size=1, max_size=12))
def test_any_few_points_below_the_ground_are_stray(offsets):
    assert find_added_strays(GROUND, CENTRE + np.array(offsets)).all()


@pytest.mark.parametrize(
    "offsets",
    [
        np.random.default_rng(0).uniform(0, 3, (200, 3)) - (0, 0, 30),
        np.random.default_rng(0).uniform((-60, -60, -200), (60, 60, -10), (100, 3)),
        [(0, 0, 70)],
        [(130, 0, 0)],
        [-CENTRE],
    ],
    ids=["dense_cluster", "scattered", "high", "beside", "zero_coordinates"],
)
def test_low_or_far_points_are_stray(offsets):
    assert find_added_strays(GROUND, CENTRE + np.array(offsets)).all()


@pytest.mark.parametrize(
    "offsets",
    [
        np.arange(-50, 50, 10)[:, None] * (1, 0, 0) + (0, 0, 40),
        np.arange(1, 12)[:, None] * (0, 0, -1),
        np.mgrid[-48:48:8, -48:48:8, -60:-59].reshape(3, -1).T,
        [(80, 0, 0)],
    ],
    ids=["wire", "shaft", "ground_under_canopy", "beyond_the_edge"],
)
def test_sparse_structures_are_not_stray(offsets):
    assert not find_added_strays(GROUND, CENTRE + np.array(offsets)).any()


def test_point_below_a_slope_is_stray_although_above_the_scan_minimum():
    slope = GROUND + (GROUND[:, :1] - CENTRE[0]) * (0, 0, 0.5)
    assert find_added_strays(slope, [CENTRE - (0, 0, 15)]).all()


@pytest.mark.parametrize("point_count", [1, 2, 50])
def test_scan_without_a_surface_has_no_stray_points(point_count):
    assert not find_stray_points(np.arange(point_count)[:, None] * np.full(3, 200.0), 1.0).any()


def test_tiles_of_the_search_give_the_same_result(monkeypatch):
    monkeypatch.setattr(strays, "MAX_TILE_POINTS", 1000)
    wide_ground = np.vstack([GROUND, GROUND + (120, 0, 0)])
    assert find_added_strays(wide_ground, CENTRE + np.array([(60, 0, -9), (60, 0, 9)])).tolist() == [True, False]


@pytest.mark.parametrize("grid_size", [1.0, 0.02])
def test_only_strays_outside_the_bounds_of_the_other_points_are_outlying(grid_size):
    slope = GROUND + (GROUND[:, :1] - CENTRE[0]) * (0, 0, 0.5)
    coord = np.vstack([CENTRE + np.array([(0, 0, -15), (0, 0, -50), (200, 0, 0)]), slope])
    assert np.flatnonzero(find_outlying_strays(coord, grid_size)).tolist() == [1, 2]
