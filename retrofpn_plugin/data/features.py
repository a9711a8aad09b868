"""Voxelisation and input features, shared by the host's transforms and the standalone models."""

import numpy as np

from ..utils.errors import InputError

DERIVED_FEATURES = ("constant", "height", "range", "relief")
RANGE_UNIT = 20.0  # metres; scales a LiDAR scan's ranges to the magnitude of the other features
GROUND_COLUMN_VOXELS = 16  # the width, in voxels, of the vertical columns in which `relief` finds the ground
POOLING_PERIOD_VOXELS = 16  # the voxel size of the coarsest level of a backbone with four pooling stages


def derive_feature(name: str, coord: np.ndarray, grid_size: float) -> np.ndarray:
    """Compute one input feature from the coordinates of a whole scene.

    Unlike raw x and y, these features do not let a network memorise object positions in a small training set.

    Args:
        name: "constant" is 1. "height" is z. "range" is the distance from a sensor at the origin. "relief" is the
            logarithm of the height above the local minimum of z, for scans with sloping ground.
        coord: [N, 3] coordinates in metres.
        grid_size: The voxel size in metres.

    Returns:
        [N, 1] float32 values.
    """
    match name:
        case "constant":
            values = np.ones(len(coord))
        case "height":
            values = coord[:, 2]
        case "range":
            values = np.linalg.norm(coord, axis=1) / RANGE_UNIT
        case "relief":
            ground_height = _compute_ground_height(coord, GROUND_COLUMN_VOXELS * grid_size)
            values = np.log1p((coord[:, 2] - ground_height) / grid_size) / 2
        case _:
            raise InputError(f"Unknown derived feature {name!r}. Use one of {', '.join(DERIVED_FEATURES)}.")
    return values.astype(np.float32)[:, None]


def voxelise_points(coord: np.ndarray, grid_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Group [N, 3] coordinates into the M occupied voxels of size `grid_size`.

    Returns:
        [M] the index of the first point in each voxel, and [N] the voxel index of each point.
    """
    keys, _ = compute_voxel_keys(coord, grid_size)
    order = keys.argsort()  # np.unique would use a stable sort, which is several times slower
    is_voxel_start = np.diff(keys[order], prepend=-1) != 0
    inverse = np.empty_like(order)
    inverse[order] = is_voxel_start.cumsum() - 1
    return np.minimum.reduceat(order, np.flatnonzero(is_voxel_start)), inverse


def align_grid_coord(grid_coord: np.ndarray) -> np.ndarray:
    """Translate [N, 3] integer voxel coordinates by whole pooling cells, to the smallest non-negative values."""
    return grid_coord - grid_coord.min(0) // POOLING_PERIOD_VOXELS * POOLING_PERIOD_VOXELS


def normalise_strength(values: np.ndarray) -> np.ndarray:
    """Rescale one scan's intensity, of any shape and scale, to [0, 1].

    Values that are all in [0, 1] are returned unchanged. Otherwise the 99th percentile maps to 1, the lower of zero
    and the 1st percentile maps to 0, and the result is clipped.
    """
    return values if is_in_unit_range(values) else rescale_strength(values, *compute_strength_range(values))


def is_in_unit_range(values: np.ndarray) -> bool:
    """Return whether all of `values` are in [0, 1]."""
    return bool(values.size == 0 or 0 <= values.min() <= values.max() <= 1)


def compute_strength_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lower of zero and the 1st percentile of non-empty `values`, and their 99th percentile."""
    low, high = np.quantile(values, [0.01, 0.99]).tolist()
    return min(low, 0.0), high


def rescale_strength(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 1 linearly, and clip the result to [0, 1]."""
    return ((values - low) / (high - low or 1)).clip(0, 1)


def compute_voxel_keys(coord: np.ndarray, voxel_size: float, padding: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return [N] int64 linear voxel indices, and the grid's shape, with `padding` empty voxels after each axis."""
    # Transposed to [D, N], because NumPy reduces slowly when the last axis is short.
    grid_coord = np.floor(coord.T.astype(np.float64, order="C") / voxel_size)
    grid_coord -= grid_coord.min(1, keepdims=True)
    extent = grid_coord.max(1) + 1 + padding
    if not extent.prod() < 2**62:
        raise InputError(
            f"A scene spans {extent.prod():.3g} voxels. Remove its far outliers and any NaN, or raise the voxel size."
        )
    grid_shape = extent.astype(np.int64)
    return np.ravel_multi_index(tuple(grid_coord.astype(np.int64)), tuple(grid_shape)), grid_shape


def _compute_ground_height(coord: np.ndarray, column_size: float) -> np.ndarray:
    """Return [N] the minimum z in the 5 x 5 vertical columns centred on each point's column."""
    keys, (_, row_stride) = compute_voxel_keys(coord[:, :2], column_size, padding=4)
    column_keys, inverse = np.unique(keys, return_inverse=True)
    column_minimum = np.full(len(column_keys), np.inf)
    np.minimum.at(column_minimum, inverse, coord[:, 2].astype(np.float64))
    window_minimum = column_minimum.copy()
    for key_offset in (dx * row_stride + dy for dx in range(-2, 3) for dy in range(-2, 3)):
        neighbour_keys = column_keys + key_offset
        neighbour_index = np.searchsorted(column_keys, neighbour_keys).clip(max=len(column_keys) - 1)
        is_occupied = column_keys[neighbour_index] == neighbour_keys
        window_minimum = np.minimum(window_minimum, np.where(is_occupied, column_minimum[neighbour_index], np.inf))
    return window_minimum[inverse]
