"""The retro-transformer of one level, as in the authors' release.

Shapes: N points in this level, M in the coarser one, C channels, G heads, K neighbours.
"""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.checkpointing import run_with_checkpointing
from ..layers.linear_pair import apply_linear_pair
from ..layers.normalisation import BatchNorm, apply_batch_norm
from ..ops import Position, neighbour_attention
from ..ops.gate import interpolate_with_gate
from ..pyramid import Level
from .position import PositionTerms


class Neighbourhood(NamedTuple):
    """What a level's attention needs besides features. The head computes it for all levels at once."""

    neighbour_index: Tensor  # [N, K] rows of the coarser level, padded with -1
    position: Position | None


class Bottleneck(nn.Module):
    """The layers of Eq. 1's MLP that follow the reduction to C channels. Their output is the paper's b."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        self.mix = nn.Linear(channels, channels, bias=False)

    def forward(self, reduced_feat: Tensor, *projections: nn.Linear) -> list[Tensor]:
        """Apply linear projections to b. Each is fused with `mix`, so b is not materialised.

        Args:
            reduced_feat: [N, C] features.
            *projections: Linear layers from C to C channels.

        Returns:
            One [N, C] tensor per projection.
        """
        hidden = apply_batch_norm(self.norm, reduced_feat, is_counted=True).relu_()
        return [F.linear(hidden, projection.weight @ self.mix.weight, projection.bias) for projection in projections]


class LocalCrossAttention(nn.Module):
    """Attention from each point to its K nearest neighbours in the coarser level (Eq. 2 and 3)."""

    def __init__(self, channels: int, heads: int, position: bool) -> None:
        super().__init__()
        self.heads = heads
        self.bottleneck = Bottleneck(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)
        self.position = PositionTerms(heads) if position else None

    def forward(self, level: Level, coarser: Level | None, neighbourhood: Neighbourhood) -> Tensor:
        """Compute the attention output.

        Args:
            level: This level, with [N, C] reduced features.
            coarser: The coarser level, with its [M, C] semantic features h. None for the coarsest level,
                which uses self-attention.
            neighbourhood: The neighbours in that level, and the position encoding.

        Returns:
            [N, C] features.
        """
        if coarser is None:
            support = level
            query, key, value = run_with_checkpointing(self.bottleneck, level.feat, self.query, self.key, self.value)
        else:
            support = coarser
            (query,) = run_with_checkpointing(self.bottleneck, level.feat, self.query)
            key, value = apply_linear_pair(coarser.feat, self.key, self.value)
        index, position = neighbourhood
        return neighbour_attention(query, key, value, level.coord, support.coord, index, self.heads, position)


class SemanticGate(nn.Module):
    """Merges the context ĥ from the attention with the level's projected features o (Eq. 4 and 5)."""

    def __init__(self, channels: int, use_gate: bool) -> None:
        super().__init__()
        self.attended_norm = nn.BatchNorm1d(channels)
        self.context = nn.Linear(channels, channels, bias=False)
        self.context_norm = nn.BatchNorm1d(channels)
        self.gate_norm = nn.BatchNorm1d(channels) if use_gate else None
        self.gate = nn.Linear(channels, channels, bias=False) if use_gate else None

    def forward(self, attention_output: Tensor, projected_feat: Tensor) -> Tensor:
        """Merge two [N, C] tensors into the [N, C] semantic features h."""
        context = apply_batch_norm(self.attended_norm, attention_output, is_counted=True).relu_()
        context = apply_batch_norm(self.context_norm, self.context(context), is_counted=True)
        if self.gate is None or self.gate_norm is None:
            return context + projected_feat
        gate_logits = self.gate(apply_batch_norm(self.gate_norm, context + projected_feat, is_counted=True))
        # Eq. 4 and 5, with z and 1 - z swapped as in the release.
        return interpolate_with_gate(context, projected_feat, gate_logits)


class RetroTransformer(nn.Module):
    """Computes a level's point-level semantic features h from its backbone features and the coarser level's h."""

    def __init__(self, in_channels: int, channels: int, heads: int, position: bool, gate: bool) -> None:
        super().__init__()
        self.reduce = nn.Linear(in_channels, channels, bias=False)
        self.own = nn.Linear(in_channels, channels)
        self.attention = LocalCrossAttention(channels, heads, position)
        self.merge = SemanticGate(channels, gate)

    def forward(self, level: Level, coarser: Level | None, neighbourhood: Neighbourhood) -> Tensor:
        """Compute h.

        Args:
            level: This level, with [N, in_channels] backbone features.
            coarser: The coarser level, with its [M, C] semantic features, or None for the coarsest level.
            neighbourhood: The neighbours in that level, and the position encoding.

        Returns:
            [N, C] semantic features.
        """
        reduced_feat, projected_feat = apply_linear_pair(level.feat, self.reduce, self.own)
        attention_output = self.attention(Level(level.coord, reduced_feat, level.batch), coarser, neighbourhood)
        return run_with_checkpointing(self.merge, attention_output, projected_feat)

    def list_point_norms(self) -> list[BatchNorm]:
        """Return the norms over the level's points, whose batch counts the head increments."""
        norms = self.attention.bottleneck.norm, self.merge.attended_norm, self.merge.context_norm, self.merge.gate_norm
        return [norm for norm in norms if norm is not None]


class Projection(nn.Module):
    """Replaces `RetroTransformer` when attention is disabled: h = o (Table 5, row II)."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.own = nn.Linear(in_channels, channels)

    def forward(self, level: Level, coarser: Level | None, neighbourhood: None) -> Tensor:
        """Project the level's [N, in_channels] features to [N, C]. The other arguments are unused."""
        return self.own(level.feat)


class Classifier(nn.Module):
    """An optional batch norm, a ReLU and a linear layer."""

    def __init__(self, channels: int, num_classes: int, use_norm: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels) if use_norm else None
        self.linear = nn.Linear(channels, num_classes)

    def forward(self, feat: Tensor) -> Tensor:
        """Map [N, C] semantic features to [N, num_classes] logits."""
        if self.norm is not None:
            feat = apply_batch_norm(self.norm, feat, is_counted=True)
        return self.linear(feat.relu())
