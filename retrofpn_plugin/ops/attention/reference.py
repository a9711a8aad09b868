"""Neighbour attention as the paper's equations define it. Shape letters are those of `neighbour_attention`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.device import get_accumulation_dtype
from ..gather import gather_rows
from .inputs import AttentionGradients, AttentionInputs, Position, compute_position_gradients


class _PairTensors(NamedTuple):
    shifted_query: Tensor  # [N, K, G, D] q + δ, or [N, 1, G, D] without a position encoding
    shifted_key: Tensor  # [N, K, G, D] k + θ
    value: Tensor  # [N, K, G, D]
    weight: Tensor  # [N, K, G] attention weights, 0 for padding


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_coord: Tensor,
    support_coord: Tensor,
    index: Tensor,
    head_count: int,
    position: Position | None,
) -> Tensor:
    """Return the output [N, C] from differentiable torch operators. See `neighbour_attention` for the arguments."""
    with torch.autocast(query.device.type, enabled=False):
        terms = None if position is None else _encode_positions(query_coord, support_coord, index, position)[2]
        pairs = _compute_pair_tensors(query, key, value, index, head_count, terms)
        return (pairs.weight[..., None] * pairs.value).sum(1).flatten(1).to(query.dtype)  # Eq. 3


def compute_output(inputs: AttentionInputs) -> Tensor:
    """Return the output [N, C]."""
    query, key, value, query_coord, support_coord, index, *position = inputs
    return compute_attention(
        query, key, value, query_coord, support_coord, index, inputs.head_count, Position(*position)
    )


def compute_gradients(inputs: AttentionInputs, grad_output: Tensor) -> AttentionGradients:
    """Return the gradients. They are explicit, as autograd is disabled inside a custom operator."""
    query, key, value, query_coord, support_coord, index, *position = inputs
    with torch.autocast(query.device.type, enabled=False):
        offset, hidden, terms = _encode_positions(query_coord, support_coord, index, Position(*position))
        pairs = _compute_pair_tensors(query, key, value, index, inputs.head_count, terms)
        grad_heads = grad_output.to(pairs.weight.dtype).unflatten(1, (inputs.head_count, -1))[:, None]
        grad_weight = (grad_heads * pairs.value).sum(3)
        mean_grad_weight = (pairs.weight * grad_weight).sum(1, keepdim=True)
        grad_score = (pairs.weight * (grad_weight - mean_grad_weight) * inputs.head_width**-0.5)[..., None]
        pair_grad_query, pair_grad_key = grad_score * pairs.shifted_key, grad_score * pairs.shifted_query
        support_rows = index.flatten().long().clamp(0, len(key) - 1)  # padding adds zeros to a valid row
        grad_key, grad_value = (
            pair_grad.new_zeros(key.shape).index_add_(0, support_rows, pair_grad.flatten(2).flatten(0, 1))
            for pair_grad in (pair_grad_key, pairs.weight[..., None] * grad_heads)
        )
        grad_terms = torch.cat([pair_grad_query.sum(3), pair_grad_key.sum(3)], dim=2)
        is_active, offset = (F.pad(tensor, (0, 1), value=1.0) for tensor in (hidden.sign(), offset))
        pair_sums = (grad_terms[..., None, None] * (is_active[..., None] * offset[:, :, None])[:, :, None]).sum((0, 1))
    grad_query = pair_grad_query.sum(1).flatten(1)
    return AttentionGradients(grad_query, grad_key, grad_value, *compute_position_gradients(inputs, pair_sums))


def _encode_positions(
    query_coord: Tensor, support_coord: Tensor, index: Tensor, position: Position
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the offsets [N, K, 3], the hidden units [N, K, 3] and (δ, θ) [N, K, 2G]."""
    offset = (gather_rows(support_coord, index) - query_coord[:, None]).to(position.hidden.dtype)
    hidden = F.linear(offset, position.hidden[:, :3], position.hidden[:, 3]).relu()
    return offset, hidden, F.linear(hidden, position.terms[:, :3], position.terms[:, 3])


def _compute_pair_tensors(
    query: Tensor, key: Tensor, value: Tensor, index: Tensor, head_count: int, terms: Tensor | None
) -> _PairTensors:
    dtype = get_accumulation_dtype(query.dtype)
    pair_query = query.to(dtype).unflatten(1, (head_count, -1))[:, None]
    pair_key = gather_rows(key.to(dtype), index).unflatten(2, (head_count, -1))
    pair_value = gather_rows(value.to(dtype), index).unflatten(2, (head_count, -1))
    if terms is not None:
        delta, theta = terms.chunk(2, dim=2)
        pair_query, pair_key = pair_query + delta[..., None], pair_key + theta[..., None]
    # Eq. 2, scaled by the head's width as in the authors' code.
    score = (pair_query * pair_key).sum(3) * pair_query.shape[3] ** -0.5
    pair_mask = ((index >= 0) & (index < len(key)))[..., None]
    # A finite fill value, so that a query without neighbours gives zeros and not NaN.
    weight = score.masked_fill(~pair_mask, torch.finfo(dtype).min).softmax(1) * pair_mask
    return _PairTensors(pair_query, pair_key, pair_value, weight)
