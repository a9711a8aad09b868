"""Offset moments, without storing the offsets."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.geometry import load_pairs
from ..triton_utils.launch import use_device_of

BLOCK_QUERIES = 128
MAX_PROGRAMS = 1024  # each sums in float32; the programs are summed in float64


@triton.jit(do_not_specialize=["query_count", "support_count", "k"])
def moments_kernel(
    query_coord_ptr: tl.tensor,  # [N, 3]
    support_coord_ptr: tl.tensor,  # [M, 3]
    index_ptr: tl.tensor,  # [N, k]
    partial_sums_ptr: tl.tensor,  # [programs, 4, 4] float64 output
    query_count: int,
    support_count: int,
    k: int,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    total = tl.zeros([BLOCK_QUERIES, 4, 4], tl.float32)
    block_start = tl.program_id(0).to(tl.int64) * BLOCK_QUERIES
    while block_start < query_count:
        query_rows = block_start + tl.arange(0, BLOCK_QUERIES)
        slot = k * 0
        while slot < k:
            _support_rows, _pair_mask, offset = load_pairs(
                query_coord_ptr, support_coord_ptr, index_ptr, query_rows, query_rows < query_count, slot, k,
                support_count,
            )  # fmt: skip
            total += offset[:, :, None] * offset[:, None, :]
            slot += 1
        block_start += tl.num_programs(0) * BLOCK_QUERIES
    axes = tl.arange(0, 4)
    tl.store(partial_sums_ptr + tl.program_id(0) * 16 + axes[:, None] * 4 + axes[None, :], tl.sum(total, 0))


def sum_moments(query_coords: Sequence[Tensor], support_coords: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Return the [L, 4, 4] moments. See `compute_offset_moments` for the arguments."""
    program_count = min(MAX_PROGRAMS, triton.cdiv(max(map(len, indices)), BLOCK_QUERIES))
    partial_sums = indices[0].new_empty(len(indices), program_count, 4, 4, dtype=torch.float64)
    with use_device_of(partial_sums):
        for query, support, index, output in zip(query_coords, support_coords, indices, partial_sums, strict=True):
            moments_kernel[(program_count,)](
                query, support, index, output, len(query), len(support), index.shape[1], BLOCK_QUERIES=BLOCK_QUERIES
            )
    return partial_sums.sum(1)
