"""Gated interpolation from torch operators."""

import torch
from torch import Tensor


def compute_output(start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
    """Return the output [N, C]. It is differentiable."""
    return torch.lerp(start, end, gate_logits.sigmoid())


def compute_gradients(
    start: Tensor, end: Tensor, gate_logits: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of start, end and gate_logits."""
    grad_end = grad_output * gate_logits.sigmoid()
    complement = (-gate_logits).sigmoid()
    return grad_output * complement, grad_end, grad_end * complement * (end - start)
