"""Offset moments, without storing the offsets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_kernel
from ..numba_utils.pairs import compute_outer_product, is_valid_row, to_homogeneous
from ..numba_utils.simd import load, splat, store

BLOCK_QUERIES = 64  # summed in float32; the blocks are summed in float64


def sum_moments(query_coords: Sequence[Tensor], support_coords: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Return the [L, 4, 4] moments. See `compute_offset_moments` for the arguments."""
    return torch.from_numpy(np.stack([*map(_sum_level_moments, query_coords, support_coords, indices)]))


def _sum_level_moments(query_coord: Tensor, support_coord: Tensor, index: Tensor) -> np.ndarray:
    block_sums = np.empty((-(-len(index) // BLOCK_QUERIES), 4, 4), np.float32)
    coordinates = to_homogeneous(query_coord, support_coord)
    threads.run_over_range(_moments_kernel, len(block_sums), len(index) // 8, *coordinates, index.numpy(), block_sums)
    return block_sums.sum(0, dtype=np.float64)


@jit_kernel
def _moments_kernel(
    begin: int, end: int, query_coord: np.ndarray, support_coord: np.ndarray, index: np.ndarray, block_sums: np.ndarray
) -> None:
    for block in range(begin, end):
        total = splat(np.float32(0), 16)
        for i in range(block * BLOCK_QUERIES, min((block + 1) * BLOCK_QUERIES, len(index))):
            query_point = load(query_coord, 4 * i, 4)
            for slot in range(index.shape[1]):
                if is_valid_row(index[i, slot], len(support_coord)):
                    offset = load(support_coord, 4 * index[i, slot], 4) - query_point
                    total = total + compute_outer_product(offset, offset)
        store(block_sums, 16 * block, total)
