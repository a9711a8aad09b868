"""Augmented sampling and grouping (ASG), and effective feature learning (EFL) on each group.

Shapes: B clouds, N points in total, M centres per cloud, K neighbours, C input channels, E output channels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.normalisation import compute_scale_and_shift
from ..ops import farthest_point_sample, knn
from ..ops.pair_pool import pool_pairs
from ..ops.registration import define_custom_op
from ..pyramid import Level
from ..utils.device import get_widest_float_dtype

EPSILON = 1e-5  # Added to σ in Eq. 3.


@define_custom_op("find_groups")
def find_groups(
    coord: Tensor, batch: Tensor, cloud_count: int, centre_count: int, neighbour_count: int, radius: float | None
) -> tuple[Tensor, Tensor]:
    """Select group centres by farthest point sampling, and find their nearest neighbours.

    It is a registered operator, so that `torch.jit.trace` does not record the example's sizes inside it.

    Args:
        coord: [N, 3] float32 coordinates.
        batch: [N] cloud ids.
        cloud_count: B.
        centre_count: M. The centres of a cloud with fewer points are repeated cyclically.
        neighbour_count: K. Missing neighbours are replaced with the nearest one.
        radius: If not None, neighbours beyond this distance are also replaced with the nearest one.

    Returns:
        [B, M] row indices of the centres, and [B * M, K] row indices of their neighbours.
    """
    sample_counts = torch.bincount(batch, minlength=cloud_count).clamp(max=centre_count)
    sample_index = farthest_point_sample(coord, batch, sample_counts)
    sample_starts = sample_counts.cumsum(0) - sample_counts
    cyclic_index = torch.arange(centre_count, device=sample_counts.device) % sample_counts[:, None]
    centre_index = sample_index[sample_starts[:, None] + cyclic_index]
    flat_index = centre_index.flatten()
    neighbour_index, squared_distances = knn(
        coord[flat_index], batch[flat_index], coord, batch, neighbour_count, check=False
    )
    invalid_mask = neighbour_index < 0 if radius is None else squared_distances > radius**2
    return centre_index, torch.where(invalid_mask, neighbour_index[:, :1], neighbour_index)


@find_groups.register_fake
def _make_fake_groups(
    coord: Tensor, batch: Tensor, cloud_count: int, centre_count: int, neighbour_count: int, radius: float | None
) -> tuple[Tensor, Tensor]:
    return batch.new_empty(cloud_count, centre_count), batch.new_empty(cloud_count * centre_count, neighbour_count)


class GroupedFeatures(nn.Module):
    """Eq. 1 to 5, without materialising a full [B, M, K, channels] tensor.

    Up to its first ReLU, EFL is linear in a neighbour's features and in its centre's. Its output is therefore
    a per-point term plus a per-centre term, and σ and the first batch norm's statistics follow from their sums.

    Args:
        channels: C.
        out_channels: E.
        centres: M.
        neighbours: K.
        radius: Radius of the ball query, or None for the K nearest neighbours at any distance.
    """

    def __init__(self, channels: int, out_channels: int, centres: int, neighbours: int, radius: float | None) -> None:
        super().__init__()
        self.centres = centres
        self.neighbours = neighbours
        self.radius = radius
        self.alpha = nn.Parameter(torch.ones(channels + 3))
        self.beta = nn.Parameter(torch.zeros(channels + 3))
        self.first = nn.Linear(2 * channels + 3, out_channels, bias=False)
        self.first_norm = nn.BatchNorm1d(out_channels)
        self.second = nn.Linear(out_channels, out_channels, bias=False)
        self.second_norm = nn.BatchNorm1d(out_channels)

    def forward(self, level: Level, cloud_count: int) -> Level:
        """Map a level with [N, C] features to its B * M centres, ordered by cloud, with [B * M, E] features."""
        centre_index, neighbour_index = find_groups(
            level.coord, level.batch, cloud_count, self.centres, self.neighbours, self.radius
        )
        with torch.autocast(neighbour_index.device.type, enabled=False):
            level = level._replace(feat=level.feat.to(self.alpha.dtype))
            point_terms, centre_terms = self._compute_first_layer(level, centre_index, neighbour_index)
        # Batch norm and ReLU are monotonic, so they can be applied after pooling. A channel with a negative
        # batch norm weight requires the minimum, which is the maximum of its negation.
        sign = torch.where(self.second_norm.weight < 0, -1, 1)
        signed_weight = self.second.weight * sign[:, None]
        pooled, total, total_squares = pool_pairs(point_terms, centre_terms, neighbour_index, signed_weight)
        pair_count = neighbour_index.numel()
        scale, shift = compute_scale_and_shift(self.second_norm, lambda: (pair_count, total * sign, total_squares))
        feat = torch.addcmul(shift.to(pooled.dtype), pooled, (scale * sign).to(pooled.dtype)).relu_()  # Eq. 5
        flat_index = centre_index.flatten()
        return Level(level.coord[flat_index], feat, level.batch[flat_index])

    def _compute_first_layer(
        self, level: Level, centre_index: Tensor, neighbour_index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return [N, E] point terms and [B * M, E] centre terms, whose sum for a pair is `first_norm`'s output."""
        flat_index = centre_index.flatten()
        occurrence_counts = torch.bincount(neighbour_index.flatten(), minlength=level.feat.shape[0])[:, None]
        augmented = torch.cat([level.feat, level.coord.to(level.feat.dtype)], dim=1)  # Eq. 1 and 2
        # Only differences within a cloud are used, so centre each cloud to limit cancellation in the sums of squares.
        wide_dtype = get_widest_float_dtype(augmented.device)
        cloud_means = augmented.detach()[centre_index].mean(1, dtype=wide_dtype).to(augmented.dtype)
        augmented = augmented - cloud_means[level.batch]
        augmented_sums = F.embedding_bag(neighbour_index, augmented, mode="sum")
        sigma = self._compute_sigma(augmented, augmented_sums, level.batch, centre_index, occurrence_counts)
        divisor = sigma[level.batch, None] + EPSILON
        offset_weight, centre_weight = self.first.weight.split([augmented.shape[1], level.feat.shape[1]], 1)  # Eq. 4
        point_weight = offset_weight * self.alpha
        point_terms = F.linear(augmented / divisor, point_weight)  # Eq. 3
        centre_terms = F.linear(level.feat.index_select(0, flat_index), centre_weight, offset_weight @ self.beta)
        centre_terms = centre_terms - point_terms.index_select(0, flat_index)

        def compute_sums() -> tuple[int, Tensor, Tensor]:
            neighbour_sums = F.linear(augmented_sums / divisor[flat_index], point_weight)
            group_sums = neighbour_sums + self.neighbours * centre_terms
            total_squares = (point_terms.square() * occurrence_counts).sum(0).to(wide_dtype)
            total_squares = total_squares + (centre_terms * (neighbour_sums + group_sums)).sum(0)
            return neighbour_index.numel(), group_sums.sum(0), total_squares

        scale, shift = compute_scale_and_shift(self.first_norm, compute_sums)
        scale, shift = scale.to(point_terms.dtype), shift.to(point_terms.dtype)
        return point_terms * scale, torch.addcmul(shift, centre_terms, scale)

    def _compute_sigma(
        self, augmented: Tensor, neighbour_sums: Tensor, batch: Tensor, centre_index: Tensor, occurrence_counts: Tensor
    ) -> Tensor:
        """Return the [B] root mean square difference between the [N, C + 3] features of neighbours and centres.

        σ is computed per cloud instead of per batch, so a prediction is independent of the other clouds.
        `neighbour_sums` [B * M, C + 3] is the sum of each group's features.
        """
        cloud_count = centre_index.shape[0]
        centre_feat = augmented.index_select(0, centre_index.flatten())
        # Expand sum((x - c)²) as sum(x²) + c * (K * c - 2 * sum(x)).
        point_squares = (augmented.square() * occurrence_counts).sum(1)
        total_squares = augmented.new_zeros(cloud_count).index_add(0, batch, point_squares)
        cross_terms = centre_feat * (self.neighbours * centre_feat - 2 * neighbour_sums)
        total_squares = total_squares + cross_terms.view(cloud_count, -1).sum(1)
        return (total_squares / (self.centres * self.neighbours * augmented.shape[1])).clamp(min=1e-12).sqrt()
