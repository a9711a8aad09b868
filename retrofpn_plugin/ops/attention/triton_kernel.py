"""Fused neighbour attention. A program processes Q queries as [Q, G, D] tiles, one neighbour at a time.

Shape letters and pair_sums are defined in the package's docstring. BLOCK_G and BLOCK_D are G and D rounded up to
powers of two.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.geometry import load_pairs
from ..triton_utils.launch import use_device_of
from .inputs import AttentionGradients, AttentionInputs

TILE_ELEMENTS = 1024  # of a [Q, G, D] tile
DETERMINISTIC_CHUNK_ELEMENTS = 2**24  # of the per-pair gradients in memory at once


@triton.jit
def _get_tile_offsets(
    rows: tl.tensor, row_mask: tl.tensor, G: tl.constexpr, D: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask [Q, G, D] of rows [Q] in a feature matrix."""
    heads, head_channels = tl.arange(0, BLOCK_G)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    offsets = rows[:, None, None] * (G * D) + (heads * D + head_channels)
    return offsets, row_mask[:, None, None] & ((heads < G) & (head_channels < D))


@triton.jit
def _load_position_weights(
    hidden_weight_ptr: tl.tensor, term_weight_ptr: tl.tensor, G: tl.constexpr, BLOCK_G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return A, extended to [4, 4] by a unit that is constant 1, and the halves of B for δ and θ, [G, 4] each."""
    units, columns, heads = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :], tl.arange(0, BLOCK_G)[:, None]
    hidden_offsets = units * 4 + columns
    hidden_weight = tl.load(hidden_weight_ptr + hidden_offsets, hidden_offsets < 12, other=0.0)
    delta_weight = tl.load(term_weight_ptr + heads * 4 + columns, heads < G, other=0.0)
    theta_weight = tl.load(term_weight_ptr + (G + heads) * 4 + columns, heads < G, other=0.0)
    return tl.where(hidden_offsets == 15, 1.0, hidden_weight), delta_weight, theta_weight


@triton.jit
def _compute_scores(
    query: tl.tensor,
    key_tile_ptr: tl.tensor,
    tile_mask: tl.tensor,
    offset: tl.tensor,
    hidden_weight: tl.tensor,
    delta_weight: tl.tensor,
    theta_weight: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For one neighbour per query, return hidden [Q, 4], q + δ and k + θ [Q, G, D], and the scores [Q, G]."""
    hidden = tl.maximum(tl.sum(offset[:, None, :] * hidden_weight[None, :, :], 2), 0.0)
    delta = tl.sum(hidden[:, None, :] * delta_weight[None, :, :], 2)
    theta = tl.sum(hidden[:, None, :] * theta_weight[None, :, :], 2)
    key = tl.load(key_tile_ptr, tile_mask, other=0.0).to(tl.float32)
    shifted_query = tl.where(tile_mask, query + delta[:, :, None], 0.0)
    shifted_key = tl.where(tile_mask, key + theta[:, :, None], 0.0)
    return hidden, shifted_query, shifted_key, tl.sum(shifted_query * shifted_key, 2) * SCALE  # Eq. 2


@triton.jit
def _attend_block(
    query: tl.tensor,
    query_rows: tl.tensor,
    query_mask: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    query_coord_ptr: tl.tensor,
    support_coord_ptr: tl.tensor,
    index_ptr: tl.tensor,
    hidden_weight: tl.tensor,
    delta_weight: tl.tensor,
    theta_weight: tl.tensor,
    support_count: int,
    K: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the output [Q, G, D], and the softmax's maximum score and normaliser [Q, G]."""
    # Online softmax: the sums are rescaled whenever the maximum score increases.
    max_score = tl.full([BLOCK_QUERIES, BLOCK_G], -3e38, tl.float32)
    weight_sum = tl.zeros([BLOCK_QUERIES, BLOCK_G], tl.float32)
    weighted_sum = tl.zeros([BLOCK_QUERIES, BLOCK_G, BLOCK_D], tl.float32)
    for slot in range(K):
        support_rows, pair_mask, offset = load_pairs(
            query_coord_ptr, support_coord_ptr, index_ptr, query_rows, query_mask, slot, K, support_count
        )
        tile_offsets, tile_mask = _get_tile_offsets(support_rows, pair_mask, G, D, BLOCK_G, BLOCK_D)
        _hidden, _shifted_query, _shifted_key, score = _compute_scores(
            query, key_ptr + tile_offsets, tile_mask, offset, hidden_weight, delta_weight, theta_weight, SCALE
        )
        new_max_score = tl.where(pair_mask[:, None], tl.maximum(max_score, score), max_score)
        rescale = tl.exp(max_score - new_max_score)
        weight = tl.exp(tl.where(pair_mask[:, None], score - new_max_score, float("-inf")))
        value = tl.load(value_ptr + tile_offsets, tile_mask, other=0.0).to(tl.float32)
        max_score = new_max_score
        weight_sum = weight_sum * rescale + weight
        weighted_sum = weighted_sum * rescale[:, :, None] + weight[:, :, None] * value
    normaliser = 1.0 / tl.maximum(weight_sum, 1e-30)  # finite for a query without neighbours
    return weighted_sum * normaliser[:, :, None], max_score, normaliser  # Eq. 3


@triton.jit(do_not_specialize=["query_count", "support_count"])
def attention_forward_kernel(
    query_ptr: tl.tensor,  # [N, C]
    key_ptr: tl.tensor,  # [M, C]
    value_ptr: tl.tensor,  # [M, C]
    query_coord_ptr: tl.tensor,  # [N, 3]
    support_coord_ptr: tl.tensor,  # [M, 3]
    index_ptr: tl.tensor,  # [N, K]
    hidden_weight_ptr: tl.tensor,  # [3, 4]
    term_weight_ptr: tl.tensor,  # [2G, 4]
    output_ptr: tl.tensor,  # [N, C] output
    query_count: int,
    support_count: int,
    K: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    query_rows = tl.program_id(0).to(tl.int64) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    query_mask = query_rows < query_count
    query_offsets, query_tile_mask = _get_tile_offsets(query_rows, query_mask, G, D, BLOCK_G, BLOCK_D)
    query = tl.load(query_ptr + query_offsets, query_tile_mask, other=0.0).to(tl.float32)
    hidden_weight, delta_weight, theta_weight = _load_position_weights(hidden_weight_ptr, term_weight_ptr, G, BLOCK_G)
    output, _max_score, _normaliser = _attend_block(
        query, query_rows, query_mask, key_ptr, value_ptr, query_coord_ptr, support_coord_ptr, index_ptr,
        hidden_weight, delta_weight, theta_weight, support_count, K, G, D, SCALE, BLOCK_QUERIES, BLOCK_G, BLOCK_D,
    )  # fmt: skip
    tl.store(output_ptr + query_offsets, output.to(output_ptr.dtype.element_ty), query_tile_mask)


@triton.jit(do_not_specialize=["query_count", "support_count"])
def attention_backward_kernel(
    query_ptr: tl.tensor,  # [N, C]
    key_ptr: tl.tensor,  # [M, C]
    value_ptr: tl.tensor,  # [M, C]
    query_coord_ptr: tl.tensor,  # [N, 3]
    support_coord_ptr: tl.tensor,  # [M, 3]
    index_ptr: tl.tensor,  # [N, K]
    hidden_weight_ptr: tl.tensor,  # [3, 4]
    term_weight_ptr: tl.tensor,  # [2G, 4]
    grad_output_ptr: tl.tensor,  # [N, C]
    grad_query_ptr: tl.tensor,  # [N, C] output
    grad_key_ptr: tl.tensor,  # float32 output, initially zero: [M, C] if ATOMIC, else [N x K, C] with a row per pair
    grad_value_ptr: tl.tensor,  # as grad_key_ptr
    grad_hidden_weight_ptr: tl.tensor,  # output, initially zero: [3, 4] if ATOMIC, else [programs, 3, 4]
    grad_term_weight_ptr: tl.tensor,  # output, initially zero: [2G, 4] if ATOMIC, else [programs, 2G, 4]
    query_count: int,
    support_count: int,
    K: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ATOMIC: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    query_rows = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    query_mask = query_rows < query_count
    query_offsets, query_tile_mask = _get_tile_offsets(query_rows, query_mask, G, D, BLOCK_G, BLOCK_D)
    query = tl.load(query_ptr + query_offsets, query_tile_mask, other=0.0).to(tl.float32)
    hidden_weight, delta_weight, theta_weight = _load_position_weights(hidden_weight_ptr, term_weight_ptr, G, BLOCK_G)
    # Recomputed, so that the forward pass saves only its inputs.
    output, max_score, normaliser = _attend_block(
        query, query_rows, query_mask, key_ptr, value_ptr, query_coord_ptr, support_coord_ptr, index_ptr,
        hidden_weight, delta_weight, theta_weight, support_count, K, G, D, SCALE, BLOCK_QUERIES, BLOCK_G, BLOCK_D,
    )  # fmt: skip
    grad_output = tl.load(grad_output_ptr + query_offsets, query_tile_mask, other=0.0).to(tl.float32)
    mean_grad_weight = tl.sum(grad_output * output, 2)

    grad_query = tl.zeros([BLOCK_QUERIES, BLOCK_G, BLOCK_D], tl.float32)
    delta_sums = tl.zeros([BLOCK_QUERIES, BLOCK_G, 16], tl.float32)
    theta_sums = tl.zeros([BLOCK_QUERIES, BLOCK_G, 16], tl.float32)
    for slot in range(K):
        support_rows, pair_mask, offset = load_pairs(
            query_coord_ptr, support_coord_ptr, index_ptr, query_rows, query_mask, slot, K, support_count
        )
        tile_offsets, tile_mask = _get_tile_offsets(support_rows, pair_mask, G, D, BLOCK_G, BLOCK_D)
        hidden, shifted_query, shifted_key, score = _compute_scores(
            query, key_ptr + tile_offsets, tile_mask, offset, hidden_weight, delta_weight, theta_weight, SCALE
        )
        weight = tl.exp(tl.where(pair_mask[:, None], score - max_score, float("-inf"))) * normaliser
        value = tl.load(value_ptr + tile_offsets, tile_mask, other=0.0).to(tl.float32)
        grad_score = weight * (tl.sum(grad_output * value, 2) - mean_grad_weight) * SCALE
        pair_grad_query = grad_score[:, :, None] * shifted_key
        pair_grad_key = grad_score[:, :, None] * shifted_query
        pair_grad_value = weight[:, :, None] * grad_output
        grad_query += pair_grad_query
        if ATOMIC:
            tl.atomic_add(grad_key_ptr + tile_offsets, pair_grad_key, tile_mask, sem="relaxed")
            tl.atomic_add(grad_value_ptr + tile_offsets, pair_grad_value, tile_mask, sem="relaxed")
        else:
            pair_offsets, _pair_tile_mask = _get_tile_offsets(query_rows * K + slot, pair_mask, G, D, BLOCK_G, BLOCK_D)
            tl.store(grad_key_ptr + pair_offsets, pair_grad_key, tile_mask)
            tl.store(grad_value_ptr + pair_offsets, pair_grad_value, tile_mask)
        active_offset = tl.reshape(tl.where(hidden[:, :, None] > 0, offset[:, None, :], 0.0), [BLOCK_QUERIES, 16])
        delta_sums += tl.sum(pair_grad_query, 2)[:, :, None] * active_offset[:, None, :]
        theta_sums += tl.sum(pair_grad_key, 2)[:, :, None] * active_offset[:, None, :]

    delta_pair_sums = tl.reshape(tl.sum(delta_sums, 0), [BLOCK_G, 4, 4])
    theta_pair_sums = tl.reshape(tl.sum(theta_sums, 0), [BLOCK_G, 4, 4])
    units, columns, heads = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :], tl.arange(0, BLOCK_G)[:, None]
    output_block = block * (1 - ATOMIC)
    grad_hidden = tl.sum(delta_pair_sums * delta_weight[:, :, None] + theta_pair_sums * theta_weight[:, :, None], 0)
    hidden_offsets, term_offsets = units * 4 + columns, output_block * (8 * G) + heads * 4 + columns
    tl.atomic_add(
        grad_hidden_weight_ptr + output_block * 12 + hidden_offsets, grad_hidden, hidden_offsets < 12, sem="relaxed"
    )
    term_mask = (heads < G) & (columns < 4)
    grad_delta_weight = tl.sum(delta_pair_sums * hidden_weight[None, :, :], 2)
    grad_theta_weight = tl.sum(theta_pair_sums * hidden_weight[None, :, :], 2)
    tl.atomic_add(grad_term_weight_ptr + term_offsets, grad_delta_weight, term_mask, sem="relaxed")
    tl.atomic_add(grad_term_weight_ptr + term_offsets + 4 * G, grad_theta_weight, term_mask, sem="relaxed")
    tl.store(grad_query_ptr + query_offsets, grad_query.to(grad_query_ptr.dtype.element_ty), query_tile_mask)


def compute_output(inputs: AttentionInputs) -> Tensor:
    """Return the output [N, C] in the dtype of `inputs.query`."""
    output = torch.empty_like(inputs.query)
    block_count, constants = _get_launch_configuration(inputs)
    with use_device_of(output):
        attention_forward_kernel[(block_count,)](*inputs, output, len(inputs.query), len(inputs.key), **constants)
    return output


def compute_gradients(inputs: AttentionInputs, grad_output: Tensor) -> AttentionGradients:
    """Return the gradients: that of query in its dtype, and the others in float32."""
    query, index = inputs.query, inputs.neighbour_index
    summed_inputs = inputs.key, inputs.value, inputs.hidden_weight, inputs.term_weight
    sums = [torch.empty_like(tensor, dtype=torch.float32) for tensor in summed_inputs]
    torch._foreach_zero_(sums)
    gradients = AttentionGradients(torch.empty_like(query), *sums)
    if not torch.are_deterministic_algorithms_enabled():
        _launch_backward(inputs, grad_output, gradients, is_atomic=True)
        return gradients
    # The kernel writes one row per pair or per program, and torch sums those in a fixed order.
    chunk_size = max(1, DETERMINISTIC_CHUNK_ELEMENTS // (index.shape[1] * query.shape[1]))
    for start in range(0, len(query), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = inputs._replace(query=query[rows], query_coord=inputs.query_coord[rows], neighbour_index=index[rows])
        support_rows = index[rows].flatten().long().clamp(0, len(inputs.key) - 1)  # padding adds zeros to a valid row
        block_count, _ = _get_launch_configuration(chunk)
        terms = AttentionGradients(
            gradients.query[rows],
            *(total.new_zeros(len(support_rows), query.shape[1]) for total in sums[:2]),
            *(total.new_zeros(block_count, *total.shape) for total in sums[2:]),
        )
        _launch_backward(chunk, grad_output[rows], terms, is_atomic=False)
        gradients.key.index_add_(0, support_rows, terms.key)
        gradients.value.index_add_(0, support_rows, terms.value)
        gradients.hidden_weight.add_(terms.hidden_weight.sum(0))
        gradients.term_weight.add_(terms.term_weight.sum(0))
    return gradients


def _get_launch_configuration(inputs: AttentionInputs) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the constexpr arguments that both kernels take."""
    block_g, block_d = triton.next_power_of_2(inputs.head_count), max(2, triton.next_power_of_2(inputs.head_width))
    block_queries = min(64, max(2, TILE_ELEMENTS // (block_g * block_d)))
    return triton.cdiv(len(inputs.query), block_queries), dict(
        K=inputs.neighbour_index.shape[1],
        G=inputs.head_count,
        D=inputs.head_width,
        SCALE=inputs.head_width**-0.5,
        BLOCK_QUERIES=block_queries,
        BLOCK_G=block_g,
        BLOCK_D=block_d,
    )


def _launch_backward(
    inputs: AttentionInputs, grad_output: Tensor, outputs: AttentionGradients, is_atomic: bool
) -> None:
    block_count, constants = _get_launch_configuration(inputs)
    with use_device_of(grad_output):
        attention_backward_kernel[(block_count,)](
            *inputs, grad_output, *outputs, len(inputs.query), len(inputs.key), ATOMIC=is_atomic, **constants
        )
