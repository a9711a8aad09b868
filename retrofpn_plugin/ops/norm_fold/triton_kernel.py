"""The fold in one launch for each direction. A program holds one layer as a [unit, axis] tile, padded to [4, 4]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..triton_utils.launch import use_device_of


@triton.jit
def _load_vector(layer_ptr: tl.tensor, row: int) -> tl.tensor:
    units = tl.arange(0, 4)
    return tl.load(layer_ptr + row * 3 + units, units < 3, other=0.0).to(tl.float64)


@triton.jit
def _compute_statistics(layer_ptr: tl.tensor, moments_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the weight and its product with the covariance [4, 4], the input mean, mean and variance [4], and the
    number of offsets."""
    units, axes = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    weight = tl.load(layer_ptr + units * 3 + axes, (units < 3) & (axes < 3), other=0.0).to(tl.float64)
    count = tl.maximum(tl.load(moments_ptr + 15), 1.0)
    input_mean = tl.load(moments_ptr + 12 + tl.arange(0, 4)) / count
    covariance = tl.load(moments_ptr + units * 4 + axes) / count - input_mean[:, None] * input_mean[None, :]
    weighted_covariance = tl.sum(weight[:, :, None] * covariance[None, :, :], 1)
    mean = tl.sum(weight * input_mean[None, :], 1) + _load_vector(layer_ptr, 3)
    variance = tl.maximum(tl.sum(weighted_covariance * weight, 1), 0.0)
    mean = tl.where(count > 1, mean, _load_vector(layer_ptr, 6))
    variance = tl.where(count > 1, variance, _load_vector(layer_ptr, 7))
    return weight, weighted_covariance, input_mean, mean, variance, count


@triton.jit
def fold_forward_kernel(
    layers_ptr: tl.tensor,  # [L, 8, 3]
    moments_ptr: tl.tensor,  # [L, 4, 4] float64
    affine_ptr: tl.tensor,  # [L, 3, 4] output
    statistics_ptr: tl.tensor,  # [L, 2, 3] output
    eps: float,
) -> None:
    layer, units, axes = tl.program_id(0), tl.arange(0, 4), tl.arange(0, 4)[None, :]
    layer_ptr = layers_ptr + layer * 24
    weight, _covariance, _input_mean, mean, variance, count = _compute_statistics(layer_ptr, moments_ptr + layer * 16)
    scale = _load_vector(layer_ptr, 4) / tl.sqrt(variance + eps)
    shift = (_load_vector(layer_ptr, 3) - mean) * scale + _load_vector(layer_ptr, 5)
    affine = tl.where(axes < 3, weight * scale[:, None], shift[:, None])
    tl.store(affine_ptr + layer * 12 + units[:, None] * 4 + axes, affine.to(tl.float32), units[:, None] < 3)
    unbiased_variance = variance * count / tl.maximum(count - 1, 1.0)
    tl.store(statistics_ptr + layer * 6 + units, mean.to(tl.float32), units < 3)
    tl.store(statistics_ptr + layer * 6 + 3 + units, unbiased_variance.to(tl.float32), units < 3)


@triton.jit
def fold_backward_kernel(
    layers_ptr: tl.tensor,  # [L, 8, 3]
    moments_ptr: tl.tensor,  # [L, 4, 4] float64
    grad_affine_ptr: tl.tensor,  # [L, 3, 4]
    grad_layers_ptr: tl.tensor,  # [L, 8, 3] output
    eps: float,
) -> None:
    layer, units, axes = tl.program_id(0), tl.arange(0, 4), tl.arange(0, 4)[None, :]
    layer_ptr, grad_ptr = layers_ptr + layer * 24, grad_layers_ptr + layer * 24
    weight, weighted_covariance, input_mean, mean, variance, count = _compute_statistics(
        layer_ptr, moments_ptr + layer * 16
    )
    inverse_deviation = 1.0 / tl.sqrt(variance + eps)
    scale = _load_vector(layer_ptr, 4) * inverse_deviation
    grad_affine = tl.load(grad_affine_ptr + layer * 12 + units[:, None] * 4 + axes, units[:, None] < 3, other=0.0)
    grad_shift = tl.sum(tl.where(axes == 3, grad_affine, 0.0), 1)
    grad_scale = tl.sum(grad_affine * weight, 1) + grad_shift * (_load_vector(layer_ptr, 3) - mean)
    # Batch statistics depend on the weight and the bias; running statistics do not.
    grad_mean = tl.where(count > 1, -grad_shift * scale, 0.0)
    grad_variance = tl.where(count > 1, -0.5 * grad_scale * scale * inverse_deviation * inverse_deviation, 0.0)
    grad_weight = grad_affine * scale[:, None] + grad_mean[:, None] * input_mean[None, :]
    grad_weight += 2.0 * grad_variance[:, None] * weighted_covariance
    tl.store(grad_ptr + units[:, None] * 3 + axes, grad_weight.to(tl.float32), (units[:, None] < 3) & (axes < 3))
    tl.store(grad_ptr + 9 + units, tl.where(count > 1, 0.0, grad_shift * scale).to(tl.float32), units < 3)
    tl.store(grad_ptr + 12 + units, (grad_scale * inverse_deviation).to(tl.float32), units < 3)
    tl.store(grad_ptr + 15 + units, grad_shift, units < 3)
    tl.store(grad_ptr + 18 + tl.arange(0, 8), tl.zeros([8], tl.float32), tl.arange(0, 8) < 6)


def compute_affine(layers: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return affine [L, 3, 4] and statistics [L, 2, 3]. See `fold_batch_norms` for the arguments."""
    return _FoldFunction.apply(layers, moments, eps)


class _FoldFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        affine, statistics = layers.new_empty(len(layers), 3, 4), layers.new_empty(len(layers), 2, 3)
        with use_device_of(layers):
            fold_forward_kernel[(len(layers),)](layers, moments, affine, statistics, eps, num_warps=1)
        ctx.save_for_backward(layers, moments)
        ctx.eps = eps
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return affine, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_affine: Tensor, _: None) -> tuple[Tensor, None, None]:
        layers, moments = ctx.saved_tensors
        grad_layers = torch.empty_like(layers)
        with use_device_of(layers):
            fold_backward_kernel[(len(layers),)](
                layers, moments, grad_affine.contiguous(), grad_layers, ctx.eps, num_warps=1
            )
        return grad_layers, None, None
