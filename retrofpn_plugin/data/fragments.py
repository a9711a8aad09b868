"""Fragments: the model inputs, with one point per voxel each, whose predictions are averaged for a scene."""

from typing import Any, NamedTuple

import numpy as np

from .features import voxelise_points

TYPICAL_COUNT_QUANTILE = 0.99  # of the point counts of the occupied voxels
MAX_COUNT_RATIO = 4  # a voxel with more than this multiple of the typical count is dense
MIN_DENSE_COUNT = 9  # stock test pipelines sample at half the voxel size first, which leaves up to 8 points per voxel
MAX_FRAGMENTS = 128


class Fragments(NamedTuple):
    """A scene of N points, preprocessed to R rows."""

    batches: list[dict[str, Any]]  # one scene each, in the host's format, with `index` [M] in the range 0 to R - 1
    inverse: np.ndarray  # [N] the row that represents each point


def downsample_dense_voxels(coord: np.ndarray, grid_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Reduce each dense voxel, as duplicate points cause, to the point count of the fullest other voxel.

    Args:
        coord: [N, 3] coordinates in metres.
        grid_size: The voxel size in metres.

    Returns:
        [R] the ascending indices of the points to keep, and [N] the row among them that represents each point: its
        own, or else that of the first point of its voxel.
    """
    first_index, voxel_index = voxelise_points(coord, grid_size)
    counts = np.bincount(voxel_index)
    typical_count = int(np.quantile(counts, TYPICAL_COUNT_QUANTILE, method="lower"))
    is_dense = counts > np.clip(MAX_COUNT_RATIO * typical_count, MIN_DENSE_COUNT - 1, MAX_FRAGMENTS)
    if not is_dense.any():
        return np.arange(len(coord)), np.arange(len(coord))
    rank_in_voxel = np.empty_like(voxel_index)
    voxel_starts = counts.cumsum() - counts
    rank_in_voxel[voxel_index.argsort(kind="stable")] = np.arange(len(coord)) - voxel_starts.repeat(counts)
    is_kept = rank_in_voxel < counts[~is_dense].max(initial=1)
    row_index = is_kept.cumsum() - 1
    return np.flatnonzero(is_kept), np.where(is_kept, row_index, row_index[first_index[voxel_index]])
