"""Tiling of large scans, and local origins for georeferenced coordinates."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .features import GROUND_COLUMN_VOXELS, POOLING_PERIOD_VOXELS

MAX_LOCAL_DISTANCE = 1000.0  # metres from the origin within which float32 resolves 0.1 mm
MARGIN_VOXELS = 64  # of context around a tile: four voxels of the coarsest level
BOUNDARY_TOLERANCE = 1e-6  # voxels; a point this close below a voxel boundary is on it, but for float64 rounding


class Tile(NamedTuple):
    """The T points in a rectangle and in the margin around it."""

    rows: np.ndarray  # [T] ascending point indices
    inside: np.ndarray  # [T] boolean mask, false for points in the margin


def split_into_tiles(
    coord: np.ndarray,
    max_points: int,
    margin: float = 0.0,
    is_target: np.ndarray | None = None,
    max_extent: float = 2 * MAX_LOCAL_DISTANCE,
) -> Iterator[Tile]:
    """Bisect a scan recursively in x and y into rectangles.

    Args:
        coord: [N, 2 or more] coordinates in metres.
        max_points: The limit on the points inside a rectangle. A rectangle no larger than `margin` may exceed it,
            because its halves would process almost the same points.
        margin: The width in metres of the context around each rectangle.
        is_target: [N] boolean mask that is false for points that are only context. By default, all true.
        max_extent: The limit in metres on a rectangle's sides.

    Yields:
        Tiles such that each target point is inside exactly one.
    """
    root = Tile(np.arange(len(coord)), np.ones(len(coord), bool) if is_target is None else is_target)
    stack = [root] if root.inside.any() else []
    while stack:
        rows, inside = tile = stack.pop()
        inside_rows = rows[inside]
        extent = [np.ptp(coord[inside_rows, axis]) for axis in range(2)]
        is_too_wide = max(extent) > max_extent
        if (len(inside_rows) <= max_points and not is_too_wide) or max(extent) <= margin:
            yield tile
            continue
        positions = coord[rows, np.argmax(extent)]
        minimum = positions[inside].min()
        threshold = minimum + max(extent) / 2 if is_too_wide else np.median(positions[inside])
        threshold = max(threshold, np.nextafter(minimum, np.inf))  # keeps the lower half non-empty
        for in_half, in_half_or_margin in (
            (positions >= threshold, positions >= threshold - margin),
            (positions < threshold, positions < threshold + margin),
        ):
            stack.append(Tile(rows[in_half_or_margin], (inside & in_half)[in_half_or_margin]))


def compute_bounds(coord: np.ndarray) -> np.ndarray:
    """Return the [2, D] minimum and maximum of [N, D] `coord`, by column: NumPy is slow when the last axis is short."""
    return np.array([(column.min(), column.max()) for column in coord.T]).T


def compute_local_origin(coord: np.ndarray, grid_size: float) -> np.ndarray:
    """Return the [3] offset to subtract from [N, 3] coordinates before casting them to float32.

    It is zero for coordinates near the origin, such as a sensor frame, and otherwise near their centre.
    """
    centre = compute_bounds(coord).mean(0)
    return np.zeros(3) if np.abs(centre).max() < MAX_LOCAL_DISTANCE else round_to_grid_period(centre, grid_size)


def round_to_grid_period(position: np.ndarray, grid_size: float) -> np.ndarray:
    """Round a [3] position so that subtracting it moves no boundary of a voxel, pooling cell or ground column."""
    period = math.lcm(GROUND_COLUMN_VOXELS, POOLING_PERIOD_VOXELS) * grid_size
    return np.round(position / period) * period


def localise_coordinates(coord: np.ndarray, origin: np.ndarray, grid_size: float) -> np.ndarray:
    """Return `coord - origin` in float32, with each point in the same voxel for every `origin`.

    The quantised coordinates of a LAS file often lie exactly on a voxel boundary, where rounding would select the
    voxel. Such a point is moved into the upper voxel, by a few units of float32 precision.

    Args:
        coord: [N, 3] float64 coordinates in metres.
        origin: [3] the result of `round_to_grid_period`, or zero.
        grid_size: The voxel size in metres.
    """
    local_coord = coord - origin
    voxel_start = np.floor(local_coord / grid_size + BOUNDARY_TOLERANCE) * grid_size
    clearance = np.abs(local_coord) * (2 * float(np.finfo(np.float32).eps)) + 4 * BOUNDARY_TOLERANCE * grid_size
    clearance = clearance.clip(max=grid_size / 2)
    return local_coord.clip(voxel_start + clearance, voxel_start + grid_size - clearance).astype(np.float32)
