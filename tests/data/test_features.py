import numpy as np

from retrofpn_plugin.data.features import normalise_strength, voxelise_points


def test_voxelisation_selects_first_point_of_each_voxel():
    coord = np.random.default_rng(0).normal(size=(2000, 3))
    _, expected_index, expected_inverse = np.unique(np.floor(coord / 0.5), True, True, axis=0)
    point_index, inverse = voxelise_points(coord, 0.5)
    np.testing.assert_array_equal(point_index, expected_index)
    np.testing.assert_array_equal(inverse, expected_inverse.ravel())


def test_strength_is_divided_by_99th_percentile_unless_in_unit_range():
    np.testing.assert_allclose(normalise_strength(np.arange(101.0)), np.minimum(np.arange(101) / 99, 1))
    assert normalise_strength(np.array([0.1, 0.4])).tolist() == [0.1, 0.4]
