"""Folds a linear layer on 3D offsets and its batch norm into one affine map, for L such pairs at once.

The batch statistics of a linear layer's output follow from the moments of its input, so the output is never stored.
"""

from typing import Protocol

import torch
from torch import Tensor

from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_values
from . import reference


def fold_batch_norms(layers: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Compute the affine maps that equal `norm(linear(offset))`.

    Args:
        layers: [L, 8, 3]: the three rows of each linear layer's weight and its bias, then its norm's weight, bias,
            running mean and running variance.
        moments: [L, 4, 4] sums of r rᵀ over the batch, with r = (offset, 1). The arithmetic uses their dtype.
            With fewer than two offsets, as in all-zero moments, the running statistics normalise.
        eps: The norms' epsilon.

    Returns:
        affine: [L, 3, 4] matrices whose last column is the bias, differentiable with respect to the parameters.
        statistics: [L, 2, 3] mean and unbiased variance, for the update of the running statistics. No gradient.
    """
    if not NORM_FOLD.prefers_eager_kernel(layers.device, layers.dtype):
        return reference.compute_affine(layers, moments, eps)
    return NORM_FOLD.select_backend(layers.device, layers.dtype).compute_affine(layers, moments, eps)


class NormFoldBackend(Protocol):
    def compute_affine(self, layers: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """As `fold_batch_norms`, for contiguous tensors."""


def _load_triton_kernel() -> NormFoldBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(backend: NormFoldBackend, device: torch.device) -> tuple[Tensor, ...]:
    layers, offsets, grad_affine = make_probe_values([(2, 8, 3), (2, 9, 4), (2, 3, 4)], device)
    layers[:, 7].abs_()
    offsets[..., 3] = 1
    offsets[1, 1:] = 0  # a single offset
    affine, statistics = backend.compute_affine(layers.requires_grad_(), offsets.double().mT @ offsets.double(), 1e-5)
    (grad_layers,) = torch.autograd.grad(affine, layers, grad_affine)
    return affine.detach(), statistics, grad_layers


NORM_FOLD = BackendTable[NormFoldBackend](
    "norm fold", reference, {Backend.TRITON: _load_triton_kernel}, _run_probe, tolerance=1e-5
)
