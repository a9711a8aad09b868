"""Attention from each point to its neighbours, with position terms (Retro-FPN, Eq. 2 and 3).

N queries, M support points, K neighbours, G heads of D channels, C = G x D.

With r = (offset, 1), the position encoding is hidden = (relu(A r), 1) and (δ, θ) = B hidden. ReLU is linear where it
is active, so a backend does not backpropagate through A and B for each pair. One sum determines both gradients:

    pair_sums[t, a, b] = Σ over pairs of dL/d(δ, θ)[t] x (hidden[a] > 0) x r[b].
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...utils.device import get_accumulation_dtype
from ...utils.errors import InputError
from ...utils.settings import convert_to_builtin
from ...utils.tracing import check_not_tracing
from ..checks import prepare_coordinates, prepare_neighbour_index
from ..dispatch import Backend, BackendTable
from ..probe_inputs import PROBE_QUERY_COUNT, PROBE_SUPPORT_COUNT, make_probe_pairs, make_probe_values
from ..registration import define_custom_op
from . import reference
from .inputs import AttentionGradients, AttentionInputs, Position


def neighbour_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_coord: Tensor,
    support_coord: Tensor,
    index: Tensor,
    heads: int,
    position: Position | None = None,
) -> Tensor:
    """For each head, weight the neighbours' values by softmax(<q + δ, k + θ> / sqrt(D)).

    Sums accumulate in at least float32. The kernels store no tensor of size N x K x C, and are differentiable once.
    The reference implementation has gradients of every order.

    Args:
        query: [N, C] features.
        key: [M, C] features.
        value: [M, C] features.
        query_coord: [N, 3] coordinates, which get no gradient.
        support_coord: [M, 3] coordinates, which get no gradient.
        index: [N, K] rows of the support, as from `knn`. Any entry outside 0 to M - 1 is padding.
        heads: G, which must divide C.
        position: The position encoding, or None for δ = θ = 0.

    Returns:
        [N, C] features in the dtype of `query`. A query without neighbours gets zeros.
    """
    check_not_tracing("neighbour_attention")
    heads = convert_to_builtin(heads)
    index = prepare_neighbour_index(query_coord, support_coord, index)
    channels = query.shape[-1]
    if query.shape != (len(index), channels) or not key.shape == value.shape == (len(support_coord), channels):
        raise InputError(
            f"query must be [{len(index)}, C] and key and value [{len(support_coord)}, C], to match the "
            f"coordinates, not {list(query.shape)}, {list(key.shape)} and {list(value.shape)}."
        )
    if heads < 1 or channels % heads:
        raise InputError(f"{heads} heads do not divide {channels} channels. Set heads to a divisor of {channels}.")
    if position is not None:
        if position.hidden.shape != (3, 4) or position.terms.shape != (2 * heads, 4):
            raise InputError(
                f"position.hidden must be [3, 4] and position.terms [{2 * heads}, 4], "
                f"not {list(position.hidden.shape)} and {list(position.terms.shape)}."
            )
        accumulation_dtype = get_accumulation_dtype(query.dtype)
        position = Position(position.hidden.to(accumulation_dtype), position.terms.to(accumulation_dtype))
    query_coord, support_coord = prepare_coordinates(query_coord), prepare_coordinates(support_coord)
    widest_dtype = get_accumulation_dtype(query.dtype, query_coord.dtype)
    if ATTENTION.get_preferred_backend(query_coord.device, widest_dtype) is Backend.REFERENCE:
        # Outside the custom operator, so that autograd records it and can differentiate it repeatedly.
        return reference.compute_attention(query, key, value, query_coord, support_coord, index, heads, position)
    if position is None:
        position = Position(query_coord.new_zeros(3, 4), query_coord.new_zeros(2 * heads, 4))
    # Copy before the operator saves its inputs, so that the backward pass does not copy again.
    return _attention_op(*_make_contiguous(query, key, value, query_coord, support_coord, index, *position))


@define_custom_op("neighbour_attention")
def _attention_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_coord: Tensor,
    support_coord: Tensor,
    index: Tensor,
    hidden_weight: Tensor,
    term_weight: Tensor,
) -> Tensor:
    inputs = _make_contiguous(query, key, value, query_coord, support_coord, index, hidden_weight, term_weight)
    return _select_backend(inputs).compute_output(inputs).to(query.dtype)


@_attention_op.register_fake
def _make_fake_output(query: Tensor, *_: Tensor) -> Tensor:
    return query.new_empty(query.shape)


@define_custom_op("neighbour_attention_backward")
def _attention_backward_op(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_coord: Tensor,
    support_coord: Tensor,
    index: Tensor,
    hidden_weight: Tensor,
    term_weight: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of query, key, value, hidden_weight and term_weight."""
    inputs = _make_contiguous(query, key, value, query_coord, support_coord, index, hidden_weight, term_weight)
    gradients = _select_backend(inputs).compute_gradients(inputs, grad_output.contiguous())
    grad_query, grad_key, grad_value, grad_hidden_weight, grad_term_weight = gradients
    return (
        grad_query.to(query.dtype),
        grad_key.to(key.dtype),
        grad_value.to(value.dtype),
        grad_hidden_weight.to(hidden_weight.dtype),
        grad_term_weight.to(term_weight.dtype),
    )


@_attention_backward_op.register_fake
def _make_fake_gradients(grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    query, key, value, *_, hidden_weight, term_weight = inputs
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value, hidden_weight, term_weight))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@once_differentiable
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *feature_gradients, grad_hidden_weight, grad_term_weight = _attention_backward_op(grad_output, *ctx.saved_tensors)
    return *feature_gradients, None, None, None, grad_hidden_weight, grad_term_weight


_attention_op.register_autograd(_backpropagate, setup_context=_save_inputs)


class AttentionBackend(Protocol):
    def compute_output(self, inputs: AttentionInputs) -> Tensor:
        """Return the output [N, C], in the dtype of `inputs.query` or a wider one."""

    def compute_gradients(self, inputs: AttentionInputs, grad_output: Tensor) -> AttentionGradients:
        """Return the gradients, each in the dtype of its input or a wider one."""


def _make_contiguous(*tensors: Tensor) -> AttentionInputs:
    return AttentionInputs(*(tensor.contiguous() for tensor in tensors))


def _select_backend(inputs: AttentionInputs) -> AttentionBackend:
    query, coord = inputs.query, inputs.query_coord
    shape = inputs.head_count, inputs.head_width, inputs.neighbour_index.shape[1]
    variant = *shape, query.dtype, torch.are_deterministic_algorithms_enabled()
    return ATTENTION.select_backend(coord.device, get_accumulation_dtype(query.dtype, coord.dtype), *variant)


def _load_numba_kernel() -> AttentionBackend:
    from . import numba_kernel

    return numba_kernel


def _load_triton_kernel() -> AttentionBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(
    backend: AttentionBackend,
    device: torch.device,
    head_count: int,
    head_width: int,
    k: int,
    dtype: torch.dtype,
    is_deterministic: bool,
) -> tuple[Tensor, ...]:
    """`is_deterministic` only distinguishes variants: the backends read torch's global setting."""
    query_shape, support_shape = (
        (count, head_count * head_width) for count in (PROBE_QUERY_COUNT, PROBE_SUPPORT_COUNT)
    )
    shapes: list[tuple[int, ...]] = [
        query_shape,
        query_shape,
        support_shape,
        support_shape,
        (3, 4),
        (2 * head_count, 4),
    ]
    *features, hidden_weight, term_weight = make_probe_values(shapes, device)
    grad_output, query, key, value = (tensor.to(dtype) for tensor in features)
    inputs = AttentionInputs(query, key, value, *make_probe_pairs(k, device), hidden_weight, term_weight)
    gradients = backend.compute_gradients(inputs, grad_output)
    return *(tensor.to(dtype) for tensor in (backend.compute_output(inputs), *gradients[:3])), *gradients[3:]


ATTENTION = BackendTable[AttentionBackend](
    "attention",
    reference,
    {Backend.NUMBA: _load_numba_kernel, Backend.TRITON: _load_triton_kernel},
    _run_probe,
    tolerance=1e-3,
)
