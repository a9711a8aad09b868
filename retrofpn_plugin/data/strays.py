"""Detection of stray points: small clusters below the ground, or far from every surface.

A stray point would lower the ground height of `relief` for all points near it, so a model never receives one.
"""

import itertools

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .features import compute_voxel_keys, voxelise_points
from .neighbours import build_kd_tree, estimate_point_spacing
from .tiling import MARGIN_VOXELS, compute_bounds, split_into_tiles

CELL_VOXELS = np.array([4, 4, 2])  # the shape of the cells whose adjacency defines a cluster
MAX_CLUSTER_CELLS = 12  # a larger cluster is a surface
LAYER_RADIUS_CELLS = np.array([6.5, 6.5, 1.5])  # small clusters this close to each other can form a sparse surface
SURFACE_COLUMN_COUNT = 64  # the number of nearest surface columns with which a cluster is compared
MAX_STRAY_FRACTION = 0.25  # above it, the scan is sparse for this voxel size, and isolation does not indicate noise
MAX_TILE_POINTS = 4_000_000  # bounds the memory of the search


def find_stray_points(coord: np.ndarray, grid_size: float) -> np.ndarray:
    """Find the points of small clusters that are below all nearby surfaces, or far from all surfaces.

    A cluster that is 4 voxels below is always low enough, and far means over MARGIN_VOXELS sideways or upwards.
    Sparse objects above the ground, such as wires, and sparse ground under a canopy are not stray.

    Args:
        coord: [N, 3] finite coordinates in metres.
        grid_size: The model's voxel size in metres.

    Returns:
        [N] boolean mask, true for at most MAX_STRAY_FRACTION of the points.
    """
    is_stray = np.zeros(len(coord), bool)
    for rows, inside in split_into_tiles(coord, MAX_TILE_POINTS, 2 * MARGIN_VOXELS * grid_size):
        cell_coord = np.floor(coord[rows] / (CELL_VOXELS * grid_size))
        point_index, cell_index = voxelise_points(cell_coord, 1)
        is_stray[rows[inside]] = _find_stray_cells(cell_coord[point_index])[cell_index[inside]]
    return is_stray if is_stray.mean() <= MAX_STRAY_FRACTION else np.zeros_like(is_stray)


def find_outlying_strays(coord: np.ndarray, grid_size: float) -> np.ndarray:
    """Find the stray points that enlarge the bounding box, which positions a scene for the host's CenterShift.

    A stock config's voxel size is not chosen for the scan, so the search uses the point spacing if that is larger.

    Args:
        coord: [N, 3] finite coordinates in metres.
        grid_size: The model's voxel size in metres.

    Returns:
        [N] boolean mask.
    """
    is_stray = find_stray_points(coord, max(grid_size, estimate_point_spacing(coord) or 0))
    minimum, maximum = compute_bounds(coord[~is_stray])
    return ((coord < minimum) | (coord > maximum)).any(1)


def _find_stray_cells(cells: np.ndarray) -> np.ndarray:
    """Return the [M] stray mask of [M, 3] distinct integer-valued cell coordinates, in lexicographic order."""
    cluster_index = _label_clusters(cells)
    is_surface = np.bincount(cluster_index)[cluster_index] > MAX_CLUSTER_CELLS

    candidate_index = np.flatnonzero(~is_surface)
    scaled_cells = cells[candidate_index] / LAYER_RADIUS_CELLS
    layer_sizes = build_kd_tree(scaled_cells).query_ball_point(scaled_cells, 1, p=np.inf, return_length=True)
    is_surface[candidate_index[layer_sizes > MAX_CLUSTER_CELLS]] = True

    is_stray = ~is_surface
    if is_stray.any() and is_surface.any():
        lowest, highest = _compute_surface_height_range(cells[is_stray, :2], cells[is_surface])
        height = cells[is_stray, 2]
        is_stray[~is_surface] = (height < lowest - 1) | (height > highest + MARGIN_VOXELS / CELL_VOXELS[2])
    return is_stray


def _label_clusters(cells: np.ndarray) -> np.ndarray:
    """Return the [M] connected component of each of the sorted [M, 3] cells, with 26-connectivity."""
    keys, (_, size_y, size_z) = compute_voxel_keys(cells, 1, padding=1)
    key_offsets = np.array(list(itertools.product((-1, 0, 1), repeat=3))) @ (size_y * size_z, size_z, 1)
    edges = []
    for key_offset in key_offsets[key_offsets > 0]:
        neighbour_index = np.searchsorted(keys, keys + key_offset).clip(max=len(keys) - 1)
        cell_index = np.flatnonzero(keys[neighbour_index] == keys + key_offset)
        edges.append(np.stack([cell_index, neighbour_index[cell_index]]))
    edge_index = np.hstack(edges)
    graph = coo_array((np.ones(edge_index.shape[1], bool), edge_index), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)[1]


def _compute_surface_height_range(xy: np.ndarray, surface_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [Q] lowest and highest z of the sorted `surface_cells` near [Q, 2] positions, or (inf, -inf)."""
    column_starts = np.flatnonzero(np.diff(surface_cells[:, :2], axis=0, prepend=np.inf).any(1))
    column_ends = np.append(column_starts[1:], len(surface_cells)) - 1
    _, column_index = build_kd_tree(surface_cells[column_starts, :2]).query(
        xy, SURFACE_COLUMN_COUNT, distance_upper_bound=MARGIN_VOXELS / CELL_VOXELS[0]
    )
    # The index of a missing neighbour is the number of columns.
    lowest = np.append(surface_cells[column_starts, 2], np.inf)[column_index].min(1)
    highest = np.append(surface_cells[column_ends, 2], -np.inf)[column_index].max(1)
    return lowest, highest
