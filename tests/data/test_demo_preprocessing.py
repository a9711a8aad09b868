"""The voxel size and derived features that the demo chooses for a data set."""

import numpy as np

from retrofpn_plugin.data.conventions import InputConventions
from retrofpn_plugin.data.features import derive_feature
from retrofpn_plugin.data.preprocessing import Preprocessing, choose_grid_size
from retrofpn_plugin.data.scenes import Scene


def test_grid_size_equals_the_point_spacing_and_ignores_duplicates():
    lattice = np.mgrid[:30, :30, :1].reshape(3, -1).T * 0.3 + 6.5e6
    assert choose_grid_size(lattice) == 0.3
    assert choose_grid_size(np.repeat(lattice, 2, axis=0)) == 0.3


def test_relief_is_log_height_above_the_local_minimum():
    coord = np.array([[0, 0, 100], [20, 0, 107], [500, 0, 300], [500, -20, 307.0]])
    np.testing.assert_allclose(derive_feature("relief", coord, 1.0)[:, 0], np.log1p([0, 7, 0, 7]) / 2, rtol=1e-6)


def test_stray_point_changes_no_input_and_gets_the_row_of_its_nearest_point():
    lattice = np.mgrid[:40, :40, :1].reshape(3, -1).T + 0.5
    preprocess = Preprocessing(1.0, ["relief"], InputConventions(version=2))
    (expected, _), (sample, inverse) = (
        preprocess(Scene("scene", coord, np.zeros(len(coord), int)))
        for coord in (lattice, np.vstack([lattice[77] - (0, 0, 30), lattice]))
    )
    assert all(map(np.array_equal, sample, expected))
    assert inverse.tolist() == [77, *range(1600)]
