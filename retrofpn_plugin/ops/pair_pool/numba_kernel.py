"""Pair pooling with the passes around each matrix product fused. See `pool_pairs` for the shapes and for y.

With H the [pairs, C] output of the ReLU, the gradient of y is `slope * y + intercept`, plus one entry for each maximum.
As y = H Wᵀ, the backward pass needs no y:

    dL/dH = H (Wᵀ diag(slope) W) + intercept W + the maxima's rows of W,
    dL/dW = diag(slope) W (HᵀH) + intercept ⊗ ΣH + the maxima's rows of H.

HᵀH is symmetric, so only its lower block triangle is computed. No sum's order depends on how jobs are scheduled.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_kernel
from ..numba_utils.simd import fma, load, maximum, splat, store, where
from .reference import allocate_outputs

LANES = 32  # must divide C and E
CACHE_LINE_BYTES = 64
PANEL_CHANNELS = 64  # rows of HᵀH per matrix product


def compute_outputs(
    points: Tensor, centres: Tensor, index: Tensor, weight: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `reference.compute_outputs`, for float32."""
    maxima, total, squared_total, argmax_index = allocate_outputs(points, index, weight)
    for rows, hidden, y in _iterate_chunks(points, centres, index, chunk_size, len(weight)):
        torch.mm(hidden, weight.T, out=y)
        chunk_maxima = maxima[rows]
        sums = y.new_empty(2, *chunk_maxima.shape)
        arrays = (tensor.numpy() for tensor in (y, chunk_maxima, argmax_index[rows], *sums))
        threads.run_over_range(_reduce_kernel, len(chunk_maxima), len(y), *arrays)
        total += sums[0].sum(0)
        squared_total += sums[1].sum(0)
    return maxima, total, squared_total, argmax_index


def compute_gradients(
    grad_maximum: Tensor,
    grad_total: Tensor,
    grad_squared_total: Tensor,
    points: Tensor,
    centres: Tensor,
    index: Tensor,
    weight: Tensor,
    argmax_index: Tensor,
    chunk_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `reference.compute_gradients`, for float32."""
    channels = points.shape[1]
    scaled_weight, intercept = weight * (2 * grad_squared_total[:, None]).float(), grad_total.float()
    hidden_map, hidden_bias = weight.T @ scaled_weight, intercept @ weight
    # [C / LANES, E, LANES]: each job reads and writes its own contiguous blocks.
    packed_weight = weight.unflatten(1, (-1, LANES)).transpose(0, 1).contiguous()
    packed_grad_weight = torch.zeros_like(packed_weight)
    gram, hidden_total = points.new_zeros(channels, channels), points.new_zeros(channels, dtype=torch.float64)
    grad_points, grad_centres = points.new_zeros(points.shape), centres.new_empty(centres.shape)
    for rows, hidden, grad_hidden in _iterate_chunks(points, centres, index, chunk_size, channels):
        torch.mm(hidden, hidden_map, out=grad_hidden)
        for start in range(0, channels, PANEL_CHANNELS):
            end = start + PANEL_CHANNELS
            gram[start:end, :end].addmm_(hidden[:, start:end].T, hidden[:, :end])
        inputs = hidden, grad_hidden, hidden_bias, index[rows], packed_weight, argmax_index[rows], grad_maximum[rows]
        outputs = grad_points, grad_centres[rows], packed_grad_weight, hidden_total
        arrays = (tensor.contiguous().numpy() for tensor in (*inputs, *outputs))
        threads.run_over_range(_gradient_kernel, channels // LANES, len(hidden), *arrays)
    gram = gram.tril() + gram.tril(-1).T
    grad_weight = torch.addmm(packed_grad_weight.transpose(0, 1).flatten(1), scaled_weight, gram)
    return grad_points, grad_centres, grad_weight.addr_(intercept, hidden_total.float())


def _iterate_chunks(
    points: Tensor, centres: Tensor, index: Tensor, chunk_size: int, buffer_channels: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each slice of centres, its H [P, C], and an uninitialised [P, buffer_channels]. Chunks share storage."""
    points = points.contiguous()
    max_pair_count = index[:chunk_size].numel()
    hidden, buffer = (points.new_empty(max_pair_count, width) for width in (points.shape[1], buffer_channels))
    for start in range(0, len(index), chunk_size):
        rows = slice(start, start + chunk_size)
        pair_count = index[rows].numel()
        arrays = (tensor.contiguous().numpy() for tensor in (points, centres[rows], index[rows], hidden))
        threads.run_over_range(_hidden_kernel, len(index[rows]), pair_count, *arrays)
        yield rows, hidden[:pair_count], buffer[:pair_count]


@jit_kernel
def _hidden_kernel(
    begin: int, end: int, points: np.ndarray, centres: np.ndarray, index: np.ndarray, hidden: np.ndarray
) -> None:
    """Write the rows of H for the centres from `begin` to `end`."""
    k, channels = index.shape[1], points.shape[1]
    for centre in range(begin, end):
        for slot in range(k):
            point_offset, pair_offset = index[centre, slot] * channels, (centre * k + slot) * channels
            for channel in range(0, channels, LANES):
                values = load(points, point_offset + channel, LANES) + load(centres, centre * channels + channel, LANES)
                store(hidden, pair_offset + channel, where(values < 0.0, splat(np.float32(0), LANES), values))


@jit_kernel
def _reduce_kernel(
    begin: int,
    end: int,
    y: np.ndarray,
    maxima: np.ndarray,
    argmax_index: np.ndarray,
    totals: np.ndarray,
    squared_totals: np.ndarray,
) -> None:
    """Reduce y [M * K, E] over K into the four [M, E] outputs. Ties go to the first neighbour, and NaN propagates."""
    k, channels = len(y) // len(maxima), y.shape[1]
    best_slots = np.empty(LANES, np.int32)
    for centre in range(begin, end):
        for channel in range(0, channels, LANES):
            best, best_slot = splat(np.float32(-np.inf), LANES), splat(np.int32(0), LANES)
            total = squared_total = splat(np.float32(0), LANES)
            for slot in range(k):
                values = load(y, (centre * k + slot) * channels + channel, LANES)
                best_slot = where(best < values, splat(np.int32(slot), LANES), best_slot)
                best, total, squared_total = maximum(values, best), total + values, fma(values, values, squared_total)
            offset = centre * channels + channel
            store(maxima, offset, where(squared_total == squared_total, best, squared_total))
            store(totals, offset, total)
            store(squared_totals, offset, squared_total)
            store(best_slots, 0, best_slot)
            for lane in range(LANES):
                argmax_index[centre, np.uint64(channel + lane)] = best_slots[lane]


@jit_inline
def _allocate_aligned(size: int) -> np.ndarray:
    """Return `size` uninitialised float32 values at the start of a cache line, which Numba does not guarantee."""
    values = np.empty(size + CACHE_LINE_BYTES // 4, np.float32)
    start = -np.int64(values.ctypes.data) % CACHE_LINE_BYTES // 4
    return values[start : start + size]


@jit_kernel
def _gradient_kernel(
    begin: int,
    end: int,
    hidden: np.ndarray,
    grad_hidden: np.ndarray,
    hidden_bias: np.ndarray,
    index: np.ndarray,
    packed_weight: np.ndarray,
    argmax_index: np.ndarray,
    grad_maximum: np.ndarray,
    grad_points: np.ndarray,
    grad_centres: np.ndarray,
    packed_grad_weight: np.ndarray,
    hidden_total: np.ndarray,
) -> None:
    """Add the bias and the maxima's terms to `grad_hidden`, and backpropagate it through the ReLU and the gather.

    It handles the blocks of LANES channels from `begin` to `end`, so no two jobs write the same element.
    """
    (centre_count, k), channels, out_channels = index.shape, hidden.shape[1], argmax_index.shape[1]
    # One centre's block is copied, because rows at a stride of C evict each other from the cache.
    hidden_tile, grad_tile = _allocate_aligned(k * LANES), _allocate_aligned(k * LANES)
    zeros = splat(np.float32(0), LANES)
    for block in range(begin, end):
        channel, block_total = block * LANES, zeros
        bias = load(hidden_bias, channel, LANES)
        for centre in range(centre_count):
            centre_total = grad_centre = zeros
            for slot in range(k):
                offset = (centre * k + slot) * channels + channel
                values = load(hidden, offset, LANES)
                centre_total = centre_total + values
                store(hidden_tile, slot * LANES, values)
                store(grad_tile, slot * LANES, load(grad_hidden, offset, LANES) + bias)
            block_total = block_total + centre_total
            for out_channel in range(out_channels):
                grad, tile_offset = grad_maximum[centre, out_channel], argmax_index[centre, out_channel] * LANES
                offset = (block * out_channels + out_channel) * LANES
                weights, values = load(packed_weight, offset, LANES), load(hidden_tile, tile_offset, LANES)
                store(grad_tile, tile_offset, fma(weights, grad, load(grad_tile, tile_offset, LANES)))
                store(packed_grad_weight, offset, fma(values, grad, load(packed_grad_weight, offset, LANES)))
            for slot in range(k):
                is_active = zeros < load(hidden_tile, slot * LANES, LANES)
                grad_pair = where(is_active, load(grad_tile, slot * LANES, LANES), zeros)
                grad_centre = grad_centre + grad_pair
                offset = index[centre, slot] * channels + channel
                store(grad_points, offset, load(grad_points, offset, LANES) + grad_pair)
            store(grad_centres, centre * channels + channel, grad_centre)
        for lane in range(LANES):
            hidden_total[channel + lane] += block_total[lane]
