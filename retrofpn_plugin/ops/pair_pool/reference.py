"""Pair pooling from torch operators, `chunk_size` centres at a time. See `pool_pairs` for the shapes and for y."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.device import get_widest_float_dtype
from ..gather import gather_rows


def allocate_outputs(points: Tensor, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the outputs of `compute_outputs`, with the sums at zero and the others uninitialised."""
    maximum = points.new_empty(index.shape[0], weight.shape[0])
    total, squared_total = (
        points.new_zeros(weight.shape[0], dtype=get_widest_float_dtype(points.device)) for _ in range(2)
    )
    return maximum, total, squared_total, torch.empty_like(maximum, dtype=torch.uint8)


def compute_outputs(
    points: Tensor, centres: Tensor, index: Tensor, weight: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the outputs of `pool_pairs`, and the uint8 argmax_index [M, E]."""
    maximum, total, squared_total, argmax_index = allocate_outputs(points, index, weight)
    for start in range(0, len(index), chunk_size):
        rows = slice(start, start + chunk_size)
        y = F.linear(_compute_hidden(points, centres[rows], index[rows], weight.dtype), weight).to(points.dtype)
        # Channels-last pooling is vectorised on a CPU, and y.max(1) is not.
        pooled = F.max_pool2d(y[:, :, None].permute(0, 3, 1, 2), (y.shape[1], 1), return_indices=True)
        maximum[rows], argmax_index[rows] = (tensor.flatten(1) for tensor in pooled)
        total += y.sum((0, 1))
        squared_total += y.square_().sum((0, 1))
    return maximum, total, squared_total, argmax_index


def compute_gradients(
    grad_maximum: Tensor,
    grad_total: Tensor,
    grad_squared_total: Tensor,
    points: Tensor,
    centres: Tensor,
    index: Tensor,
    weight: Tensor,
    argmax_index: Tensor,
    chunk_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of points [N, C], centres [M, C] and weight [E, C], in the dtype of `points`."""
    grad_points, grad_centres = torch.zeros_like(points), torch.empty_like(centres)
    grad_weight = torch.zeros_like(weight, dtype=points.dtype)
    slope, intercept = 2 * grad_squared_total.to(points.dtype), grad_total.to(points.dtype)
    for start in range(0, len(index), chunk_size):
        rows = slice(start, start + chunk_size)
        hidden = _compute_hidden(points, centres[rows], index[rows], weight.dtype)
        y = F.linear(hidden, weight).to(points.dtype)
        grad_y = torch.addcmul(intercept, y, slope, out=y)
        grad_y = grad_y.scatter_add_(1, argmax_index[rows, None].long(), grad_maximum[rows, None]).to(weight.dtype)
        grad_weight += grad_y.flatten(0, 1).T @ hidden.flatten(0, 1)
        grad_hidden = torch.ops.aten.threshold_backward(grad_y @ weight, hidden, 0).to(points.dtype)
        grad_centres[rows] = grad_hidden.sum(1)
        grad_points.index_add_(0, index[rows].flatten(), grad_hidden.flatten(0, 1))
    return grad_points, grad_centres, grad_weight


def _compute_hidden(points: Tensor, centres: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    return gather_rows(points, index).add_(centres[:, None]).to(dtype).relu_()
