"""Fused neighbour attention. A point's C channels are one SIMD vector, and its G heads another.

Shape letters and pair_sums are defined in the package's docstring.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_inline_borrowing, jit_kernel
from ..numba_utils.pairs import compute_outer_product, is_valid_row, to_homogeneous
from ..numba_utils.simd import exp_non_positive, fma, load, maximum, repeat, splat, store, sum_groups, tile, where
from .inputs import AttentionGradients, AttentionInputs, compute_position_gradients

MAX_BACKWARD_JOBS = 8  # each allocates its own gradients of key and value
BLOCK_QUERIES = 64  # summed in float32; the blocks are summed in float64
REGISTER_LANES = 16


class _InputArrays(NamedTuple):
    """`AttentionInputs` in float32, in the layouts that the kernels load vectors from."""

    query: np.ndarray  # [N, C]
    key: np.ndarray  # [M, C]
    value: np.ndarray  # [M, C]
    query_coord: np.ndarray  # [N, 4] homogeneous
    support_coord: np.ndarray  # [M, 4] homogeneous
    neighbour_index: np.ndarray  # [N, K]
    hidden_columns: np.ndarray  # [4, 4] the transpose of A, extended by a unit that is constant 1
    delta_columns: np.ndarray  # [4, G] the transpose of the upper half of B
    theta_columns: np.ndarray  # [4, G] the transpose of the lower half of B


class _PairBuffers(NamedTuple):
    """Values for the valid neighbours of the current query."""

    rows: np.ndarray  # [K]
    hidden: np.ndarray  # [K, 4]
    delta: np.ndarray  # [K, G]
    theta: np.ndarray  # [K, G]
    weights: np.ndarray  # [K + REGISTER_LANES, G] unnormalised; padded, as whole registers are stored


def compute_output(inputs: AttentionInputs) -> Tensor:
    """Return the float32 output [N, C]."""
    output = np.empty(inputs.query.shape, np.float32)
    kernel = _make_forward_kernel(inputs.head_count, inputs.head_width)
    threads.run_over_range(kernel, len(output), len(output), _convert_inputs(inputs), output)
    return torch.from_numpy(output)


def compute_gradients(inputs: AttentionInputs, grad_output: Tensor) -> AttentionGradients:
    """Return the float32 gradients."""
    kernel = _make_backward_kernel(inputs.head_count, inputs.head_width)
    arrays, grad_array = _convert_inputs(inputs), grad_output.detach().float().numpy()
    grad_query = np.empty(inputs.query.shape, np.float32)
    query_count = len(grad_query)
    # Fixed ranges with private accumulators and no atomics, so that the sums are deterministic.
    job_count = min(torch.get_num_threads(), MAX_BACKWARD_JOBS, 1 + query_count // threads.MIN_PARALLEL_WORK)
    accumulators = [np.zeros((2, *inputs.key.shape), np.float32) for _ in range(job_count)]
    pair_sums = np.zeros((job_count, 2 * inputs.head_count, 16))
    jobs = [
        functools.partial(kernel, begin, end, arrays, grad_array, grad_query, *accumulators[job], pair_sums[job])
        for job, (begin, end) in enumerate(threads.split_range(query_count, job_count))
    ]
    threads.run_jobs(jobs, query_count)
    grad_key, grad_value = functools.reduce(Tensor.add_, map(torch.from_numpy, accumulators)).numpy()
    # Converted separately, as the outputs of a custom operator must not share a storage.
    return AttentionGradients(
        torch.from_numpy(grad_query),
        torch.from_numpy(grad_key),
        torch.from_numpy(grad_value),
        *compute_position_gradients(inputs, torch.from_numpy(pair_sums.sum(0).reshape(-1, 4, 4).astype(np.float32))),
    )


def _convert_inputs(inputs: AttentionInputs) -> _InputArrays:
    query, key, value = (features.detach().float().numpy() for features in inputs[:3])
    hidden_columns = np.eye(4, dtype=np.float32)
    hidden_columns[:, :3] = inputs.hidden_weight.detach().numpy().T
    delta_columns, theta_columns = inputs.term_weight.detach().numpy().reshape(2, -1, 4).transpose(0, 2, 1).copy()
    query_coord, support_coord = to_homogeneous(inputs.query_coord, inputs.support_coord)
    index = inputs.neighbour_index.numpy()
    return _InputArrays(
        query, key, value, query_coord, support_coord, index, hidden_columns, delta_columns, theta_columns
    )


def _get_softmax_packing(head_count: int) -> tuple[int, int]:
    """Return how many neighbours' scores fit in one register, and how many lanes they occupy."""
    pack_size = max(1, REGISTER_LANES // head_count)
    return pack_size, pack_size * head_count


@jit_inline
def _allocate_buffers(k: int, head_count: int) -> _PairBuffers:
    return _PairBuffers(
        np.empty(k, np.int64),
        np.empty((k, 4), np.float32),
        np.empty((k, head_count), np.float32),
        np.empty((k, head_count), np.float32),
        np.zeros((k + REGISTER_LANES, head_count), np.float32),
    )


@jit_inline
def _load_columns(columns: np.ndarray, width: int) -> tuple[Any, Any, Any, Any]:
    return (
        load(columns, 0, width),
        load(columns, width, width),
        load(columns, 2 * width, width),
        load(columns, 3 * width, width),
    )


@jit_inline
def _apply_affine(columns: tuple[Any, Any, Any, Any], x: Any) -> Any:
    """Return the product of a matrix and (x[0], x[1], x[2], 1)."""
    return fma(columns[0], x[0], fma(columns[1], x[1], fma(columns[2], x[2], columns[3])))


@jit_inline_borrowing
def _compute_weights(
    i: int,
    arrays: _InputArrays,
    buffers: _PairBuffers,
    head_count: int,
    head_width: int,
    channels: int,
    scale: float,
    pack_size: int,
    pack_lanes: int,
) -> tuple[int, Any]:
    """Fill `buffers` for query `i`, and return its number of valid neighbours and 1 / (sum of weights) [G].

    The arguments from `head_count` on must be compile-time constants.
    """
    rows, hidden, delta, theta, weights = buffers
    key, support_coord, index = arrays.key, arrays.support_coord, arrays.neighbour_index
    query, query_point = load(arrays.query, i * channels, channels), load(arrays.query_coord, 4 * i, 4)
    # Several short loops, as one long chain of dependent instructions stalls the processor.
    hidden_columns = _load_columns(arrays.hidden_columns, 4)
    count = 0
    for slot in range(index.shape[1]):
        row = index[i, slot]
        if is_valid_row(row, len(key)):
            offset = load(support_coord, 4 * row, 4) - query_point
            store(hidden, count * 4, maximum(_apply_affine(hidden_columns, offset), np.float32(0)))
            rows[np.uint64(count)] = row
            count += 1
    delta_columns = _load_columns(arrays.delta_columns, head_count)
    theta_columns = _load_columns(arrays.theta_columns, head_count)
    for j in range(count):
        store(delta, j * head_count, _apply_affine(delta_columns, hidden[j]))
        store(theta, j * head_count, _apply_affine(theta_columns, hidden[j]))
    max_score = splat(np.float32(-np.inf), head_count)
    for j in range(count):
        shifted_query = query + repeat(load(delta, j * head_count, head_count), head_width)
        shifted_key = load(key, rows[j] * channels, channels) + repeat(
            load(theta, j * head_count, head_count), head_width
        )
        score = sum_groups(shifted_query * shifted_key, head_count) * scale  # Eq. 2
        max_score = maximum(score, max_score)
        store(weights, j * head_count, score)
    for j in range(0, count, pack_size):
        scores = load(weights, j * head_count, pack_lanes)
        store(weights, j * head_count, exp_non_positive(scores - tile(max_score, pack_size)))
    weight_sum = splat(np.float32(1e-30), head_count)  # not 0, for a query without neighbours
    for j in range(count):
        weight_sum = weight_sum + load(weights, j * head_count, head_count)
    return count, 1.0 / weight_sum


# The factories close over numbers only: Numba's disk cache misses on a closure that holds another compiled function.
@functools.cache
def _make_forward_kernel(head_count: int, head_width: int) -> Any:
    channels, scale = head_count * head_width, head_width**-0.5
    pack_size, pack_lanes = _get_softmax_packing(head_count)

    @jit_kernel
    def forward_kernel(begin: int, end: int, arrays: _InputArrays, output: np.ndarray) -> None:
        buffers = _allocate_buffers(arrays.neighbour_index.shape[1], head_count)
        rows, weights, value = buffers.rows, buffers.weights, arrays.value
        for i in range(begin, end):
            count, normaliser = _compute_weights(
                i, arrays, buffers, head_count, head_width, channels, scale, pack_size, pack_lanes
            )
            weighted_sum = splat(np.float32(0), channels)
            for j in range(count):  # Eq. 3
                weight = repeat(load(weights, j * head_count, head_count), head_width)
                weighted_sum = fma(weight, load(value, rows[j] * channels, channels), weighted_sum)
            store(output, i * channels, weighted_sum * repeat(normaliser, head_width))

    return forward_kernel


@functools.cache
def _make_backward_kernel(head_count: int, head_width: int) -> Any:
    channels, scale = head_count * head_width, head_width**-0.5
    pack_size, pack_lanes = _get_softmax_packing(head_count)

    @jit_kernel
    def backward_kernel(
        begin: int,
        end: int,
        arrays: _InputArrays,
        grad_output: np.ndarray,
        grad_query: np.ndarray,
        grad_key: np.ndarray,
        grad_value: np.ndarray,
        pair_sums: np.ndarray,
    ) -> None:
        """Write rows `begin` to `end` of grad_query, and add to grad_key, grad_value and pair_sums [2G, 16]."""
        k = arrays.neighbour_index.shape[1]
        buffers = _allocate_buffers(k, head_count)
        rows, hidden, deltas, thetas, weights = buffers
        key, value, support_coord = arrays.key, arrays.value, arrays.support_coord
        grad_weights, block_sums = np.empty((k, head_count), np.float32), np.zeros((2 * head_count, 16), np.float32)
        zero = np.float32(0)
        for i in range(begin, end):
            count, normaliser = _compute_weights(
                i, arrays, buffers, head_count, head_width, channels, scale, pack_size, pack_lanes
            )
            grad_row, mean_grad_weight = load(grad_output, i * channels, channels), splat(zero, head_count)
            for j in range(count):
                weight, row_start = load(weights, j * head_count, head_count) * normaliser, rows[j] * channels
                grad_weight = sum_groups(grad_row * load(value, row_start, channels), head_count)
                mean_grad_weight = fma(weight, grad_weight, mean_grad_weight)
                store(grad_weights, j * head_count, grad_weight)
                store(
                    grad_value,
                    row_start,
                    fma(repeat(weight, head_width), grad_row, load(grad_value, row_start, channels)),
                )

            query, query_point = load(arrays.query, i * channels, channels), load(arrays.query_coord, 4 * i, 4)
            query_sum, grad_query_row = sum_groups(query, head_count), splat(zero, channels)
            for j in range(count):
                weight, row_start = load(weights, j * head_count, head_count) * normaliser, rows[j] * channels
                grad_score = weight * (load(grad_weights, j * head_count, head_count) - mean_grad_weight) * scale
                channel_grad_score = repeat(grad_score, head_width)
                delta, theta = load(deltas, j * head_count, head_count), load(thetas, j * head_count, head_count)
                shifted_query = query + repeat(delta, head_width)
                shifted_key = load(key, row_start, channels) + repeat(theta, head_width)
                grad_query_row = fma(channel_grad_score, shifted_key, grad_query_row)
                store(grad_key, row_start, fma(channel_grad_score, shifted_query, load(grad_key, row_start, channels)))
                grad_delta = grad_score * sum_groups(shifted_key, head_count)
                grad_theta = grad_score * fma(delta, head_width, query_sum)
                is_active = where(zero < load(hidden, j * 4, 4), splat(np.float32(1), 4), zero)
                active_offset = compute_outer_product(is_active, load(support_coord, 4 * rows[j], 4) - query_point)
                for head in range(head_count):
                    delta_start, theta_start = 16 * head, 16 * (head_count + head)
                    store(
                        block_sums, delta_start, fma(active_offset, grad_delta[head], load(block_sums, delta_start, 16))
                    )
                    store(
                        block_sums, theta_start, fma(active_offset, grad_theta[head], load(block_sums, theta_start, 16))
                    )
            store(grad_query, i * channels, grad_query_row)

            if i % BLOCK_QUERIES == 0 or i == end - 1:
                for term in range(2 * head_count):
                    for element in range(16):
                        pair_sums[term, element] += block_sums[term, element]
                        block_sums[term, element] = 0

    return backward_kernel
