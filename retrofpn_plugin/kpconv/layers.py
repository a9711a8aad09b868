"""Kernel point convolution and its blocks.

Shapes: N queries, M support points, K neighbours. Each `forward` maps the support points' [M, in_channels]
features and a `Neighbourhood` to the queries' [N, out_channels] features.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.linear_norm import LinearNorm
from ..layers.normalisation import apply_batch_norm
from ..ops.gather import gather_rows
from ..ops.kernel_points.reference import (
    INFLUENCE_RADIUS,
    KERNEL_POINT_COUNT,
    apply_influence,
    compute_linear_influence,
    compute_squared_distances,
)
from .chunking import apply_in_chunks, is_inference
from .geometry import Neighbourhood, get_kernel_points

NEGATIVE_SLOPE = 0.1  # Of every leaky ReLU.
REPULSION_RADIUS = 1.2  # In units of INFLUENCE_RADIUS.


class KPConv(nn.Module):
    """Rigid KPConv: an influence-weighted sum of neighbour features per kernel point, then a linear layer."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__()
        self.mix = nn.Linear(KERNEL_POINT_COUNT * in_channels, out_channels, bias=bias)

    def forward(self, feat: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        if is_inference(self, feat):
            return self.mix(neighbourhood.sum_features(feat, get_kernel_points(feat.device)).flatten(1))
        return self.apply_kernel(gather_rows(feat, neighbourhood.index), neighbourhood.rigid_influence)

    def apply_kernel(self, neighbour_feat: Tensor, influence: Tensor) -> Tensor:
        """Map [N, K, in_channels] features with [N, 15, K] influence weights to [N, out_channels]."""
        return self.mix(apply_influence(influence, neighbour_feat).flatten(1))


class DeformableKPConv(KPConv):
    """Deformable KPConv: a rigid convolution predicts a shift of the kernel points for each query.

    Attributes:
        losses: The [2] fitting and repulsion losses of the last training forward pass, or None.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels)
        self.shift = KPConv(in_channels, KERNEL_POINT_COUNT * 3, bias=True)
        # With zero shifts, the layer is initially equal to a rigid convolution.
        nn.init.zeros_(self.shift.mix.weight)
        nn.init.zeros_(self.shift.mix.bias)
        self.losses: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The losses belong to the original's autograd graph, which cannot be copied or pickled.
        return {**super().__getstate__(), "losses": None}

    def forward(self, feat: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        if is_inference(self, feat):
            kernel_points = _shift_kernel_points(self.shift(feat, neighbourhood))
            return self.mix(neighbourhood.sum_features(feat, kernel_points).flatten(1))
        neighbour_feat = gather_rows(feat, neighbourhood.index)
        kernel_points = _shift_kernel_points(self.shift.apply_kernel(neighbour_feat, neighbourhood.rigid_influence))
        squared_distances = compute_squared_distances(neighbourhood.offset, kernel_points)
        if self.training and kernel_points.requires_grad:
            # Attracts each kernel point to its nearest neighbour.
            fitting_loss = squared_distances.amin(2).mean() / INFLUENCE_RADIUS**2
            self.losses = torch.stack([fitting_loss, _compute_repulsion_loss(kernel_points)])
        return self.apply_kernel(neighbour_feat, compute_linear_influence(squared_distances))


def _shift_kernel_points(shift: Tensor) -> Tensor:
    """Return the [N, 15, 3] kernel points for the predicted `shift` [N, 45], in units of INFLUENCE_RADIUS."""
    return get_kernel_points(shift.device) + shift.float().unflatten(1, (-1, 3)) * INFLUENCE_RADIUS


def _compute_repulsion_loss(kernel_points: Tensor) -> Tensor:
    """Return the scalar penalty on pairs of the [N, 15, 3] kernel points that are closer than REPULSION_RADIUS."""
    differences = kernel_points[:, :, None] - kernel_points[:, None].detach()
    distances = differences.square().sum(3).clamp(min=1e-8).sqrt() / INFLUENCE_RADIUS
    off_diagonal_mask = 1 - torch.eye(KERNEL_POINT_COUNT, device=kernel_points.device)
    return ((REPULSION_RADIUS - distances).clamp(min=0).square() * off_diagonal_mask).sum(2).mean()


def build_unary_block(in_channels: int, out_channels: int, use_activation: bool = True) -> LinearNorm:
    """Build the paper's unary block: a linear layer, batch norm and an optional leaky ReLU."""
    activation = nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True) if use_activation else nn.Identity()
    return LinearNorm(in_channels, out_channels, activation)


class ConvBlock(nn.Module):
    """A rigid or deformable KPConv, batch norm and a leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, deformable: bool = False) -> None:
        super().__init__()
        self.conv = (DeformableKPConv if deformable else KPConv)(in_channels, out_channels)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, feat: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        if not is_inference(self, feat):
            return self._apply_layers(feat, neighbourhood)
        feat = feat.contiguous()  # or each chunk would copy it

        def convolve_queries(index: Tensor, query_coord: Tensor) -> Tensor:
            return self._apply_layers(feat, dataclasses.replace(neighbourhood, index=index, query_coord=query_coord))

        width = max(KERNEL_POINT_COUNT * feat.shape[1], self.norm.num_features)
        return apply_in_chunks(convolve_queries, neighbourhood.index, neighbourhood.query_coord, width=width)

    def _apply_layers(self, feat: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        return F.leaky_relu_(apply_batch_norm(self.norm, self.conv(feat, neighbourhood)), NEGATIVE_SLOPE)


class ResidualBlock(nn.Module):
    """A residual bottleneck block. If `strided`, the queries are a coarser level and the shortcut is max-pooled."""

    def __init__(self, in_channels: int, out_channels: int, deformable: bool, strided: bool = False) -> None:
        super().__init__()
        hidden_channels = out_channels // 4
        self.strided = strided
        self.reduce = build_unary_block(in_channels, hidden_channels)
        self.conv = ConvBlock(hidden_channels, hidden_channels, deformable)
        self.expand = build_unary_block(hidden_channels, out_channels, use_activation=False)
        self.shortcut = (
            nn.Identity()
            if in_channels == out_channels
            else build_unary_block(in_channels, out_channels, use_activation=False)
        )

    def forward(self, feat: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        hidden = self.conv(self.reduce(feat), neighbourhood)
        is_chunked, width = is_inference(self, feat), 4 * hidden.shape[1]
        if self.strided:
            pool_neighbours = functools.partial(_max_pool_neighbours, feat)
            feat = apply_in_chunks(pool_neighbours, neighbourhood.index, width=4 * feat.shape[1], enabled=is_chunked)
        return apply_in_chunks(self._add_shortcut, hidden, feat, width=width, enabled=is_chunked)

    def _add_shortcut(self, hidden: Tensor, feat: Tensor) -> Tensor:
        return F.leaky_relu_(self.expand(hidden) + self.shortcut(feat), NEGATIVE_SLOPE)


def _max_pool_neighbours(feat: Tensor, index: Tensor) -> Tensor:
    """Return the [N, C] maximum of `feat` [M, C] over `index` [N, K], without materialising [N, K, C]."""
    # Replacing padding with the nearest neighbour does not change the maximum.
    index = torch.where(index < 0, index[:, :1], index)
    if feat.requires_grad and torch.is_grad_enabled():
        return F.embedding_bag(index, feat.float(), mode="max").to(feat.dtype)
    # embedding_bag is not vectorised on a CPU, because it also finds the indices for its backward pass.
    first_column, *other_columns = index.T.contiguous()
    maximum = feat.index_select(0, first_column)
    for column in other_columns:
        maximum.clamp_min_(feat.index_select(0, column))
    return maximum
