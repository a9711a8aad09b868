import numpy as np
import pytest

from retrofpn_plugin.data.neighbours import estimate_point_spacing, find_nearest_rows

LATTICE = np.mgrid[:30, :30, :1].reshape(3, -1).T * 0.3 + 6.5e6


def test_nearest_rows():
    assert find_nearest_rows(LATTICE[[7, 300]] - (0, 0, 9), LATTICE).tolist() == [7, 300]
    assert find_nearest_rows(LATTICE[:0], LATTICE).tolist() == []


@pytest.mark.parametrize("point_index", [[0], [0, 1, 2, 3], [0] * 100])
def test_fewer_than_five_distinct_points_have_no_spacing(point_index):
    assert estimate_point_spacing(LATTICE[point_index]) is None


@pytest.mark.parametrize("zero_count", [1, 5000])
def test_points_at_the_origin_do_not_change_the_spacing(zero_count):
    assert estimate_point_spacing(np.vstack([LATTICE, np.zeros((zero_count, 3))])) == 0.3
