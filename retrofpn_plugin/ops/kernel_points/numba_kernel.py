"""Kernel point sums with the offsets, influences and gather fused. See `sum_at_kernel_points` for the arguments."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional as F

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline_borrowing, jit_kernel
from ..numba_utils.simd import fma, load, maximum, splat, store
from .reference import INFLUENCE_RADIUS, KERNEL_POINT_COUNT, MIN_SQUARED_DISTANCE

LANES = 16  # holds all kernel points, or that many channels


def compute_sums(
    feat: Tensor, query_coord: Tensor, support_coord: Tensor, index: Tensor, kernel_points: Tensor, voxel_size: float
) -> Tensor:
    """Return the [N, 15, C] result of `sum_at_kernel_points`, for float32 features."""
    kernel_axes = F.pad(kernel_points.reshape(-1, KERNEL_POINT_COUNT, 3).mT, (0, LANES - KERNEL_POINT_COUNT))
    arrays = (tensor.detach().contiguous().numpy() for tensor in (feat, query_coord, support_coord, index, kernel_axes))
    sums = torch.empty(len(index), KERNEL_POINT_COUNT, feat.shape[1], dtype=feat.dtype, device=feat.device)
    work = len(index) * -(-feat.shape[1] // LANES)
    threads.run_over_range(_sum_kernel, len(index), work, *arrays, np.float32(voxel_size), sums.numpy())
    return sums


@intrinsic
def _sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each float32 lane."""

    def codegen(_: Any, builder: Any, __: Any, args: Any) -> Any:
        lanes = args[0].type
        signature = ir.FunctionType(lanes, [lanes])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, f"llvm.sqrt.v{lanes.count}f32"), args
        )

    return vector(vector), codegen


@jit_kernel
def _sum_kernel(
    begin: int,
    end: int,
    feat: np.ndarray,
    query_coord: np.ndarray,
    support_coord: np.ndarray,
    index: np.ndarray,
    kernel_axes: np.ndarray,
    voxel_size: np.float32,
    sums: np.ndarray,
) -> None:
    """Write sums[begin:end]. `kernel_axes` is [1, 3, LANES] or [N, 3, LANES]."""
    k, channels = index.shape[1], feat.shape[1]
    influence = np.empty((k, LANES), np.float32)
    # Both have a spare vector at the end, so that whole vectors can be read and written for any channel count.
    neighbour_feat = np.zeros(k * channels + LANES, np.float32)
    query_sums = np.empty(KERNEL_POINT_COUNT * channels + LANES, np.float32)
    for query in range(begin, end):
        kernel_offset = 3 * LANES * min(query, len(kernel_axes) - 1)
        neighbour_count = 0
        for slot in range(k):
            row = index[query, slot]
            if row < 0:
                continue
            squared_distances = splat(np.float32(0), LANES)
            for axis in range(3):
                offset = (support_coord[np.uint64(row), axis] - query_coord[query, axis]) / voxel_size
                difference = load(kernel_axes, kernel_offset + axis * LANES, LANES) - offset
                squared_distances = fma(difference, difference, squared_distances)
            distances = _sqrt(maximum(squared_distances, MIN_SQUARED_DISTANCE))
            store(influence, neighbour_count * LANES, maximum(fma(distances, -1 / INFLUENCE_RADIUS, 1.0), 0.0))
            _copy_values(feat, np.int64(row) * channels, neighbour_feat, neighbour_count * channels, channels)
            neighbour_count += 1
        _multiply_matrices(influence, neighbour_feat, neighbour_count, channels, query_sums)
        size = KERNEL_POINT_COUNT * channels
        _copy_values(query_sums, 0, sums, query * size, size)


@jit_inline_borrowing
def _copy_values(source: np.ndarray, source_offset: int, target: np.ndarray, target_offset: int, count: int) -> None:
    vector_end, quad_end = count - count % LANES, count - count % 4
    for i in range(0, vector_end, LANES):
        store(target, target_offset + i, load(source, source_offset + i, LANES))
    for i in range(vector_end, quad_end, 4):
        store(target, target_offset + i, load(source, source_offset + i, 4))
    for i in range(quad_end, count):
        store(target, target_offset + i, load(source, source_offset + i, 1))


@jit_inline_borrowing
def _multiply_matrices(
    influence: np.ndarray, neighbour_feat: np.ndarray, neighbour_count: int, channels: int, query_sums: np.ndarray
) -> None:
    """Write query_sums [15, C] = influence[:neighbour_count, :15].T @ neighbour_feat [neighbour_count, C]."""
    for point in range(0, KERNEL_POINT_COUNT, 5):
        # The last vector of a row may extend into later rows, so it is stored before they are.
        for channel in range((channels - 1) // LANES * LANES, -1, -LANES):
            sum0 = sum1 = sum2 = sum3 = sum4 = splat(np.float32(0), LANES)
            for neighbour in range(neighbour_count):
                values = load(neighbour_feat, neighbour * channels + channel, LANES)
                weight_offset = neighbour * LANES + point
                sum0 = fma(values, load(influence, weight_offset, 1)[0], sum0)
                sum1 = fma(values, load(influence, weight_offset + 1, 1)[0], sum1)
                sum2 = fma(values, load(influence, weight_offset + 2, 1)[0], sum2)
                sum3 = fma(values, load(influence, weight_offset + 3, 1)[0], sum3)
                sum4 = fma(values, load(influence, weight_offset + 4, 1)[0], sum4)
            offset = point * channels + channel
            store(query_sums, offset, sum0)
            store(query_sums, offset + channels, sum1)
            store(query_sums, offset + 2 * channels, sum2)
            store(query_sums, offset + 3 * channels, sum3)
            store(query_sums, offset + 4 * channels, sum4)
