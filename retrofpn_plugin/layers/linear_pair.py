"""Two linear layers that share an input, with a fused backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def apply_linear_pair(x: Tensor, first: nn.Linear, second: nn.Linear) -> tuple[Tensor, Tensor]:
    """Apply two linear layers to the same input.

    The backward pass allocates one [N, C] input gradient, where autograd would allocate two and add them.

    Args:
        x: [N, C] features.
        first: Linear layer with C input channels.
        second: Linear layer with C input channels.

    Returns:
        `first(x)` and `second(x)`.
    """
    inputs = [x, first.weight, first.bias, second.weight, second.bias]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        inputs = [tensor if tensor is None else tensor.to(dtype) for tensor in inputs]
    return _LinearPair.apply(*inputs)


class _LinearPair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight_a: Tensor, bias_a: Tensor | None, weight_b: Tensor, bias_b: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight_a, weight_b)
        return F.linear(x, weight_a, bias_a), F.linear(x, weight_b, bias_b)

    @staticmethod
    def backward(ctx: Any, grad_a: Tensor, grad_b: Tensor) -> tuple[Tensor | None, ...]:
        x, weight_a, weight_b = ctx.saved_tensors
        gradient_functions = (
            lambda: (grad_a @ weight_a).addmm_(grad_b, weight_b),
            lambda: grad_a.T @ x,
            lambda: grad_a.sum(0),
            lambda: grad_b.T @ x,
            lambda: grad_b.sum(0),
        )
        return tuple(
            compute_gradient() if needs_grad else None
            for compute_gradient, needs_grad in zip(gradient_functions, ctx.needs_input_grad, strict=True)
        )
