import numpy as np

from retrofpn_plugin.data.fragments import MAX_FRAGMENTS, downsample_dense_voxels

ONE_POINT_PER_VOXEL = np.mgrid[:20, :20, :1].reshape(3, -1).T + 0.5


def test_dense_voxel_keeps_as_many_points_as_the_fullest_other_voxel():
    crowd = ONE_POINT_PER_VOXEL[5] + np.random.default_rng(0).uniform(0, 0.4, (100, 3))
    coord = np.vstack([ONE_POINT_PER_VOXEL, crowd, ONE_POINT_PER_VOXEL[[9, 9]]])
    point_index, inverse = downsample_dense_voxels(coord, 1.0)
    assert point_index.tolist() == [*range(402), 500, 501]
    assert inverse.tolist() == [*range(402), *[5] * 98, 402, 403]


def test_uniformly_dense_scene_is_thinned_only_above_the_fragment_limit():
    for repeat_count, expected_count in [(MAX_FRAGMENTS, 3 * MAX_FRAGMENTS), (MAX_FRAGMENTS + 1, 3)]:
        point_index, _ = downsample_dense_voxels(ONE_POINT_PER_VOXEL[:3].repeat(repeat_count, 0), 1.0)
        assert len(point_index) == expected_count
