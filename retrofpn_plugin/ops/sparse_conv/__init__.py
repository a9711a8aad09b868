"""Sparse convolution over precomputed pairs of input and output rows.

N input rows of A channels, M output rows of B channels, T kernel taps, at most P pairs per tap.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_values
from ..registration import define_custom_op
from . import reference


def convolve_sparse(
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: Tensor,
    output_row_count: int,
    is_submanifold: bool,
) -> Tensor:
    """Add features[sources[t, p]] @ weight[t] to output row targets[t, p], for each tap t and p < counts[t].

    Rows may repeat, as after scene mixing. They are not bounds-checked. Autocast has no effect.

    Args:
        features: [N, A] float32 or float64.
        weight: [T, A, B] in the dtype of `features`.
        sources: [T, P] input rows.
        targets: [T, P] output rows.
        counts: [T] numbers of pairs.
        output_row_count: M.
        is_submanifold: If True, M = N and the centre tap pairs every row with itself. Its count must be 0.

    Returns:
        [M, B] features, differentiable once with respect to `features` and `weight`.
    """
    return _convolve_op(features, weight, sources, targets, counts, output_row_count, is_submanifold)


def compute_sparse_conv_gradients(
    grad_output: Tensor,
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: Tensor,
    is_submanifold: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of features [N, A] and weight [T, A, B], given grad_output [M, B] of `convolve_sparse`."""
    grad_weight = _weight_gradient_op(features, grad_output, sources, targets, counts, is_submanifold)
    return _convolve_op(
        grad_output, weight.mT, targets, sources, counts, features.shape[0], is_submanifold
    ), grad_weight


@define_custom_op("sparse_conv")
def _convolve_op(
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: Tensor,
    output_row_count: int,
    is_submanifold: bool,
) -> Tensor:
    backend = SPARSE_CONV.select_backend(features.device, features.dtype, features.dtype)
    features, weight = features.detach(), weight.detach()
    with torch.autocast(features.device.type, enabled=False):
        if is_submanifold:
            output = features @ weight[len(weight) // 2]
        else:
            output = features.new_zeros(output_row_count, weight.shape[2])
        return backend.add_convolution(features, weight, sources, targets, counts, output)


@_convolve_op.register_fake
def _make_fake_output(
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: Tensor,
    output_row_count: int,
    is_submanifold: bool,
) -> Tensor:
    return features.new_empty(output_row_count, weight.shape[2])


@define_custom_op("sparse_conv_weight_gradient")
def _weight_gradient_op(
    features: Tensor, grad_output: Tensor, sources: Tensor, targets: Tensor, counts: Tensor, is_submanifold: bool
) -> Tensor:
    backend = SPARSE_CONV.select_backend(features.device, features.dtype, features.dtype)
    features, grad_output = features.detach(), grad_output.detach()
    with torch.autocast(features.device.type, enabled=False):
        grad_weight = backend.compute_weight_gradient(features, grad_output, sources, targets, counts)
        if is_submanifold:
            grad_weight[len(counts) // 2] = features.T @ grad_output
    return grad_weight


@_weight_gradient_op.register_fake
def _make_fake_weight_gradient(
    features: Tensor, grad_output: Tensor, sources: Tensor, targets: Tensor, counts: Tensor, is_submanifold: bool
) -> Tensor:
    return features.new_empty(counts.shape[0], features.shape[1], grad_output.shape[1])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.is_submanifold = inputs
    ctx.save_for_backward(*tensors)


@once_differentiable
def _backpropagate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, sources, targets, counts = ctx.saved_tensors
    gradients = compute_sparse_conv_gradients(
        grad_output, features, weight, sources, targets, counts, ctx.is_submanifold
    )
    return *gradients, None, None, None, None, None


_convolve_op.register_autograd(_backpropagate, setup_context=_save_inputs)


class SparseConvBackend(Protocol):
    def add_convolution(
        self, features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor, counts: Tensor, output: Tensor
    ) -> Tensor:
        """Return output [M, B] plus the products of all pairs. It may overwrite `output`."""

    def compute_weight_gradient(
        self, features: Tensor, grad_output: Tensor, sources: Tensor, targets: Tensor, counts: Tensor
    ) -> Tensor:
        """Return [T, A, B]: each tap's sum of the outer products of features[source] and grad_output[target]."""


def _load_numba_kernel() -> SparseConvBackend:
    from . import numba_kernel

    return numba_kernel


def _run_probe(backend: SparseConvBackend, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    features, weight, rows = (tensor.to(dtype) for tensor in make_probe_values([(7, 5), (3, 5, 18), (4, 18)], device))
    pair_numbers = torch.arange(18, dtype=torch.int32, device=device).view(3, 6)
    pairs = pair_numbers % 7, pair_numbers % 4, torch.tensor([6, 0, 3], dtype=torch.int32, device="cpu")
    return backend.add_convolution(features, weight, *pairs, rows.clone()), backend.compute_weight_gradient(
        features, rows, *pairs
    )


SPARSE_CONV = BackendTable[SparseConvBackend](
    "sparse convolution",
    reference,
    {Backend.NUMBA: _load_numba_kernel},
    _run_probe,
    tolerance=1e-3,
    has_float64_kernel=True,
)
