"""Kernel point sums from differentiable torch operators. See `sum_at_kernel_points` for the shapes."""

import torch
from torch import Tensor

from ..gather import gather_rows

KERNEL_POINT_COUNT = 15
INFLUENCE_RADIUS = 1.2  # The paper's σ: the distance at which a kernel point's influence reaches zero.
MIN_SQUARED_DISTANCE = 1e-8  # Keeps the gradient of the square root finite.
_PADDING_OFFSET = 1e3  # Outside the influence radius of every kernel point.


def compute_sums(
    feat: Tensor, query_coord: Tensor, support_coord: Tensor, index: Tensor, kernel_points: Tensor, voxel_size: float
) -> Tensor:
    """Return the [N, 15, C] result of `sum_at_kernel_points`."""
    offset = compute_offsets(query_coord, support_coord, index, voxel_size)
    influence = compute_linear_influence(compute_squared_distances(offset, kernel_points))
    return apply_influence(influence, gather_rows(feat, index))


def compute_offsets(query_coord: Tensor, support_coord: Tensor, index: Tensor, voxel_size: float) -> Tensor:
    """Return the [N, K, 3] neighbour positions relative to the query, in voxels. Padding has zero influence."""
    offset = (gather_rows(support_coord, index) - query_coord[:, None]) / voxel_size
    return offset.masked_fill_(index[..., None] < 0, _PADDING_OFFSET)


def compute_squared_distances(offset: Tensor, kernel_points: Tensor) -> Tensor:
    """Return the [N, 15, K] squared distances from [15, 3] or [N, 15, 3] kernel points to `offset` [N, K, 3]."""
    differences = (offset[:, None, :, axis].contiguous() - kernel_points[..., axis, None] for axis in range(3))
    squared_distances = next(differences).square()
    for difference in differences:
        squared_distances.addcmul_(difference, difference)
    return squared_distances


def compute_linear_influence(squared_distances: Tensor) -> Tensor:
    """Return max(0, 1 - distance / σ), elementwise."""
    distances = squared_distances.clamp(min=MIN_SQUARED_DISTANCE).sqrt_()
    return torch.rsub(distances, 1, alpha=1 / INFLUENCE_RADIUS).relu_()


def apply_influence(influence: Tensor, neighbour_feat: Tensor) -> Tensor:
    """Return the [N, 15, C] sums of `neighbour_feat` [N, K, C], weighted by `influence` [N, 15, K]."""
    return torch.bmm(influence.to(neighbour_feat.dtype), neighbour_feat)
