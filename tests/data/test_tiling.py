import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import data

from retrofpn_plugin.data.tiling import (
    compute_local_origin,
    localise_coordinates,
    round_to_grid_period,
    split_into_tiles,
)


@given(st.sampled_from(data.CLOUD_KINDS), st.integers(1, 3000), st.integers(20, 500), st.sampled_from([0, 0.3]))
def test_tiles_partition_points_and_include_margin(cloud_kind, point_count, max_points, margin):
    coord = data.make_cloud(cloud_kind, point_count)[0].double().numpy()
    tiles = list(split_into_tiles(coord, max_points, margin))
    assert sorted(np.concatenate([rows[inside] for rows, inside in tiles])) == list(range(point_count))
    for rows, inside in tiles:
        xy = coord[rows[inside], :2]
        assert len(xy) <= max_points or np.ptp(xy, axis=0).max() <= margin
        within_margin = ((coord[:, :2] > xy.min(0) - margin) & (coord[:, :2] < xy.max(0) + margin)).all(1)
        assert np.isin(np.flatnonzero(within_margin), rows).all()


def test_local_origin_is_zero_in_sensor_frame_and_column_aligned_on_map():
    coord = np.array([[-50.0, -50, -2], [80, 60, 10]])
    assert compute_local_origin(coord, 0.5).tolist() == [0, 0, 0]
    assert compute_local_origin(coord + (500_000, 0, 20), 0.5).tolist() == [500_016, 8, 24]


def test_context_points_are_inside_no_tile():
    coord = np.arange(100.0)[:, None] * (1, 0)
    tiles = list(split_into_tiles(coord, 10, 2, is_target=coord[:, 0] < 20))
    assert [rows[inside].tolist() for rows, inside in tiles] == [[*range(10)], [*range(10, 20)]]
    assert not list(split_into_tiles(coord, 10, 2, is_target=np.zeros(100, bool)))


@given(st.integers(1, 99), st.integers(-900, 900))
def test_points_on_voxel_boundaries_keep_their_voxel_for_every_origin(grid_centimetres, origin_offset):
    centimetres, grid_size = np.arange(300)[:, None] + np.array([77_050_000, 627_755_000, 0]), grid_centimetres / 100
    coord = centimetres / 100
    origin = round_to_grid_period(coord[0] + origin_offset, grid_size)
    local_coord = localise_coordinates(coord, origin, grid_size)
    voxels = np.floor(local_coord.astype(np.float64) / grid_size) + np.round(origin / grid_size)
    np.testing.assert_array_equal(voxels, centimetres // grid_centimetres)
    np.testing.assert_allclose(local_coord + origin, coord, atol=3e-4, rtol=0)
