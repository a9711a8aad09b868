"""Batch norm variants: for a single row, and from precomputed sums.

They are functions of a stock `BatchNorm1d`, because `sync_bn=True` replaces every subclass with `SyncBatchNorm`.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from ..utils.device import get_widest_float_dtype

BatchNorm = nn.BatchNorm1d | nn.SyncBatchNorm
BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.SyncBatchNorm)  # torch 2.5 cannot compile isinstance with a union


def is_synchronised(norm: nn.Module) -> bool:
    """Return whether `norm` currently reduces its batch statistics over more than one rank."""
    return (
        isinstance(norm, nn.SyncBatchNorm)
        and norm.training
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size(norm.process_group) > 1
    )


def get_buffers(norm: BatchNorm) -> tuple[Tensor, Tensor, Tensor]:
    """Return the running mean, running variance and batch count of a norm that tracks them."""
    return cast(tuple[Tensor, Tensor, Tensor], (norm.running_mean, norm.running_var, norm.num_batches_tracked))


def get_momentum(norm: BatchNorm) -> float:
    """Return the weight of the current batch, which has been counted, in the running statistics."""
    return norm.momentum if norm.momentum is not None else 1 / max(1, int(get_buffers(norm)[2]))


def count_batch(norms: Iterable[BatchNorm]) -> None:
    """Increment the batch count of those `norms` that are in training mode, in one launch."""
    counts = [get_buffers(norm)[2] for norm in norms if norm.training]
    if counts:
        torch._foreach_add_(counts, 1)


def needs_batch_count(norm: BatchNorm, row_count: int) -> bool:
    """Return whether `apply_batch_norm` with `is_counted=True` relies on its caller for `count_batch`."""
    # getattr, as a user may have replaced the norm with another module.
    return row_count > 1 and getattr(norm, "track_running_stats", False) and not is_synchronised(norm)


def apply_batch_norm(norm: BatchNorm, x: Tensor, is_counted: bool = False) -> Tensor:
    """Apply batch norm, using the running statistics for a single row, which has no batch variance.

    Args:
        norm: Batch norm layer that tracks running statistics.
        x: [N, C] features.
        is_counted: The caller has called `count_batch` if `needs_batch_count`, for several norms at once.

    Returns:
        [N, C] normalised features.
    """
    if is_counted and needs_batch_count(norm, x.shape[0]):
        mean, variance, _ = get_buffers(norm)
        return F.batch_norm(x, mean, variance, norm.weight, norm.bias, norm.training, get_momentum(norm), norm.eps)
    if x.shape[0] > 1 or is_synchronised(norm):
        return norm(x)
    mean, variance, _ = get_buffers(norm)
    # Clone the buffers: a later forward pass may update them in place before this backward pass.
    return F.batch_norm(x, mean.clone(), variance.clone(), norm.weight, norm.bias, eps=norm.eps)


def compute_scale_and_shift(
    norm: BatchNorm, compute_sums: Callable[[], tuple[Tensor | int, Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Compute `scale` and `shift` such that `norm(x) == x * scale + shift`, from sums over the rows of x.

    Args:
        norm: Batch norm layer. In training mode its running statistics are updated, as by `norm(x)`.
        compute_sums: Returns the row count of x, the [C] sum of its rows and the [C] sum of their squares.
            Called only in training mode.

    Returns:
        [C] scale and [C] shift, in the device's widest float.
    """
    running_mean, running_variance, _ = get_buffers(norm)
    dtype = get_widest_float_dtype(running_mean.device)
    mean, variance = running_mean.to(dtype, copy=True), running_variance.to(dtype, copy=True)
    if norm.training:
        row_count, total, total_squares = compute_sums()
        sums = torch.stack([torch.zeros_like(mean) + row_count, total.to(dtype), total_squares.to(dtype)])
        if is_synchronised(norm):
            sums = _AllReduceSum.apply(sums, norm.process_group)
        count, total, total_squares = sums
        count = count.detach().clamp(min=1)
        # The single-row rule of apply_batch_norm. Branching on count in Python would synchronise with the device.
        mean = torch.where(count > 1, total / count, mean)
        variance = torch.where(count > 1, (total_squares / count - mean.square()).clamp(min=0), variance)
        with torch.no_grad():
            count_batch([norm])
            unbiased_variance = variance * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.to(running_mean.dtype), get_momentum(norm))
            running_variance.lerp_(unbiased_variance.to(running_variance.dtype), get_momentum(norm))
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


class _AllReduceSum(torch.autograd.Function):
    """Differentiable sum over the ranks of a process group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(grad, ctx.group), None
