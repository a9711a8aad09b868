"""Sparse convolution with the gather and scatter fused into the matrix product.

See `convolve_sparse` for the arguments. The order of each sum is independent of the number of threads.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_kernel
from ..numba_utils.simd import fma, load, splat, store

LANES = 16
BLOCK_PAIRS = 128  # processed together, so that their rows stay in the cache
MULTIPLICATIONS_PER_WORK_UNIT = 4096


def add_convolution(
    features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor, counts: Tensor, output: Tensor
) -> Tensor:
    """Return output [M, B] plus the products of all pairs. It may overwrite `output`."""
    padded_output = _pad_to_lanes(output).contiguous()
    # [T, B / LANES, A, LANES]. Unpacked, the rows of a wide layer's weight evict each other from the cache.
    packed_weight = _pad_to_lanes(weight).unflatten(2, (-1, LANES)).transpose(1, 2)
    arrays = (tensor.contiguous().numpy() for tensor in (features, packed_weight, sources, targets, counts))
    work = _estimate_work(counts, features, output)
    # One job per thread, as every job scans all pairs for its own output rows.
    jobs = threads.make_range_jobs(
        _convolve_kernel, len(output), work, *arrays, padded_output.numpy(), jobs_per_thread=1
    )
    threads.run_jobs(jobs, work)
    # A copy and not a view, as autograd would reject spconv's in-place addition of the bias to a view.
    return padded_output if padded_output.shape == output.shape else padded_output.narrow_copy(1, 0, output.shape[1])


def compute_weight_gradient(
    features: Tensor, grad_output: Tensor, sources: Tensor, targets: Tensor, counts: Tensor
) -> Tensor:
    """Return [T, A, B]: each tap's sum of the outer products of features[source] and grad_output[target]."""
    padded_grad = _pad_to_lanes(grad_output)
    grad_weight = torch.zeros(len(counts), features.shape[1], padded_grad.shape[1], dtype=features.dtype)
    arrays = (tensor.contiguous().numpy() for tensor in (features, padded_grad, sources, targets, counts))
    work = _estimate_work(counts, features, grad_output)
    threads.run_over_range(_weight_gradient_kernel, len(counts), work, *arrays, grad_weight.numpy())
    return grad_weight[..., : grad_output.shape[1]].contiguous()


def _estimate_work(counts: Tensor, inputs: Tensor, outputs: Tensor) -> int:
    """Return the cost in the unit of `threads.MIN_PARALLEL_WORK`."""
    return int(counts.numpy().sum()) * inputs.shape[1] * outputs.shape[1] // MULTIPLICATIONS_PER_WORK_UNIT


def _pad_to_lanes(values: Tensor) -> Tensor:
    padding = -values.shape[-1] % LANES
    return F.pad(values, (0, padding)) if padding else values


@jit_kernel
def _convolve_kernel(
    begin: int,
    end: int,
    features: np.ndarray,
    packed_weight: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    counts: np.ndarray,
    output: np.ndarray,
) -> None:
    """Add the products of the pairs whose target is from `begin` to `end`."""
    in_channels, out_channels = features.shape[1], output.shape[1]
    channels = np.arange(in_channels)
    source_offsets, target_offsets = np.empty(BLOCK_PAIRS, np.int64), np.empty(BLOCK_PAIRS, np.int64)
    for tap in range(len(packed_weight)):
        weight_offsets, block_size = tap * in_channels * out_channels + channels * LANES, 0
        for pair in range(counts[tap]):
            target = targets[tap, pair]
            source_offsets[block_size] = sources[tap, pair] * in_channels
            target_offsets[block_size] = target * out_channels
            block_size += (begin <= target) & (target < end)  # branchless, as a branch would be mispredicted
            if block_size == BLOCK_PAIRS or pair == counts[tap] - 1:
                _add_product(
                    output,
                    target_offsets[:block_size],
                    features.ravel(),
                    source_offsets,
                    channels,
                    packed_weight.ravel(),
                    weight_offsets,
                    in_channels,
                )
                block_size = 0


@jit_kernel
def _weight_gradient_kernel(
    begin: int,
    end: int,
    features: np.ndarray,
    grad_output: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    counts: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    """Add to grad_weight[begin:end]."""
    _, in_channels, out_channels = grad_weight.shape
    channels = np.arange(in_channels)
    for tap in range(begin, end):
        weight_offsets = (tap * in_channels + channels) * out_channels
        for block_start in range(0, counts[tap], BLOCK_PAIRS):
            block = slice(block_start, min(block_start + BLOCK_PAIRS, counts[tap]))
            source_offsets = sources[tap, block] * np.int64(in_channels)
            target_offsets = targets[tap, block] * np.int64(out_channels)
            _add_product(
                grad_weight,
                weight_offsets,
                features.ravel(),
                channels,
                source_offsets,
                grad_output.ravel(),
                target_offsets,
                1,
            )


@jit_kernel
def _add_product(
    output: np.ndarray,
    output_rows: np.ndarray,
    left: np.ndarray,
    left_rows: np.ndarray,
    left_columns: np.ndarray,
    right: np.ndarray,
    right_rows: np.ndarray,
    right_stride: int,
) -> None:
    """Compute output += left @ right, for matrices given by the flat offsets of their rows and columns.

    The vector of `right` that starts at a column is at the row's offset plus `right_stride` times that column.
    """
    last_row = len(output_rows) - 1
    for i0 in range(0, len(output_rows), 4):
        # Unrolled over four rows. Past the end the last row repeats, and its sum is discarded.
        i1, i2, i3 = min(i0 + 1, last_row), min(i0 + 2, last_row), min(i0 + 3, last_row)
        row0, row1, row2, row3 = left_rows[i0], left_rows[i1], left_rows[i2], left_rows[i3]
        for output_column in range(0, output.shape[-1], LANES):
            sum0 = sum1 = sum2 = sum3 = splat(output.dtype.type(0), LANES)
            for inner in range(len(right_rows)):
                factors = load(right, right_rows[inner] + output_column * right_stride, LANES)
                column = left_columns[inner]
                sum0 = fma(factors, load(left, row0 + column, 1)[0], sum0)
                sum1 = fma(factors, load(left, row1 + column, 1)[0], sum1)
                sum2 = fma(factors, load(left, row2 + column, 1)[0], sum2)
                sum3 = fma(factors, load(left, row3 + column, 1)[0], sum3)
            # Sequential, as two of the four may be the same output row.
            _accumulate_vector(output, output_rows[i0] + output_column, sum0)
            if i1 > i0:
                _accumulate_vector(output, output_rows[i1] + output_column, sum1)
            if i2 > i1:
                _accumulate_vector(output, output_rows[i2] + output_column, sum2)
            if i3 > i2:
                _accumulate_vector(output, output_rows[i3] + output_column, sum3)


@jit_inline
def _accumulate_vector(output: np.ndarray, offset: int, vector: Any) -> None:
    store(output, offset, load(output, offset, LANES) + vector)
