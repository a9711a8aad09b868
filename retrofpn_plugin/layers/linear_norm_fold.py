"""Replaces linear layers on 3D offsets, each followed by a batch norm, with affine maps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..ops.norm_fold import fold_batch_norms
from ..utils.device import get_accumulation_dtype, get_widest_float_dtype
from .normalisation import BatchNorm, get_buffers, get_momentum, is_synchronised


def fold_linear_norms(
    linears: Sequence[nn.Linear], norms: Sequence[BatchNorm], compute_moments: Callable[[list[int]], Tensor]
) -> list[Tensor]:
    """Compute the affine map that equals `norm(linear(offset))`, for each pair of layers.

    Pairs whose norms have the same mode and settings are folded together.

    Args:
        linears: Linear layers from 3 to 3 channels, with a bias.
        norms: Batch norm layers. In training mode their running statistics are updated; the caller first counts the
            batch with `count_batch`.
        compute_moments: Given the indices of P pairs, returns the [P, 4, 4] sums of r rᵀ over their inputs, with
            r = (offset, 1). Called only for norms in training mode.

    Returns:
        One [3, 4] matrix per pair, in at least float32, whose last column is the bias.
    """
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, norm in enumerate(norms):
        groups.setdefault((norm.training, norm.eps, get_momentum(norm), is_synchronised(norm)), []).append(index)
    affine_by_index: dict[int, Tensor] = {}
    for indices in groups.values():
        norm = norms[indices[0]]
        tensors = [tensor.flatten() for index in indices for tensor in _list_tensors(linears[index], norms[index])]
        with torch.autocast(tensors[0].device.type, enabled=False):
            layers = torch.cat(tensors).view(-1, 8, 3)
        layers = layers.to(get_accumulation_dtype(layers.dtype))
        if norm.training:
            moments = compute_moments(indices)
        else:
            moments = layers.new_zeros(len(indices), 4, 4, dtype=get_widest_float_dtype(layers.device))
        if is_synchronised(norm):
            dist.all_reduce(moments, group=norm.process_group)
        affine, statistics = fold_batch_norms(layers, moments, norm.eps)
        if norm.training:
            buffers = [buffer for index in indices for buffer in get_buffers(norms[index])[:2]]
            torch._foreach_lerp_(buffers, statistics.view(-1, 3).to(buffers[0].dtype).unbind(), get_momentum(norm))
        affine_by_index.update(zip(indices, affine.unbind(), strict=True))
    return [affine_by_index[index] for index in range(len(norms))]


def _list_tensors(linear: nn.Linear, norm: BatchNorm) -> tuple[Tensor, ...]:
    """Return the tensors of one pair, in the order of `fold_batch_norms`."""
    return linear.weight, linear.bias, norm.weight, norm.bias, *get_buffers(norm)[:2]
