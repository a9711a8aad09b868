"""Retro-FPN: refines per-point semantic features from the coarsest level to the finest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.checkpointing import run_with_checkpointing
from ..layers.normalisation import BATCH_NORM_TYPES, BatchNorm, count_batch, needs_batch_count
from ..ops.checks import MAX_NEIGHBOURS, check_cloud_shapes, check_clouds
from ..ops.neighbours import find_pyramid_neighbours
from ..pyramid.level import Level, centre_coordinates
from ..pyramid.subsample import HASH_MASK, compute_subsample_index
from ..utils.errors import InputError, check_format
from ..utils.settings import accept_numpy_settings
from ..utils.tracing import check_not_tracing
from .position import compute_positions
from .transformer import Classifier, Neighbourhood, Projection, RetroTransformer

FORMAT_VERSION = 1  # Version of the head's state dict.
_SEED_MULTIPLIER = 0x9E3779B1  # 2**32 divided by the golden ratio: spreads consecutive integers over all bits.


class LevelGraph(NamedTuple):
    """The points that the head works on and their neighbours, with one entry per stage, finest first."""

    levels: list[Level]  # after subsampling
    row_indices: list[Tensor | None]  # the rows that subsampling selected, or None for all
    neighbour_indices: list[Tensor]  # [M_l, K_l] rows of the next level; an empty list without attention

    def get_nearest_index(self, depth: int) -> Tensor | None:
        """Return the row in level `depth + 1` nearest to each point of level `depth`, if both levels are whole."""
        is_whole = self.row_indices[depth] is None and self.row_indices[depth + 1] is None
        return self.neighbour_indices[depth][:, 0] if is_whole and self.neighbour_indices else None


class RetroFPN(nn.Module):
    """The Retro-FPN head. Levels are ordered finest first, in the input and in every per-level option.

    Args:
        in_channels: Number of feature channels of each level.
        num_classes: Number of classes.
        channels: C, the number of channels inside the head.
        heads: G, the number of attention heads. Must divide `channels`.
        neighbours: K, the number of coarser points that each point attends to, at most 256. One integer, or one
            per level.
        norm_classifier: Apply batch norm before each classifier, as the authors do on Point Transformer V1.
        subsample: Subsampling factor of each level: a scene of n points keeps ceil(n / factor). The first must
            be 1, and all are by default. In evaluation the selection depends only on the coordinates. In training
            it also depends on the state dict, so it changes at each step and a resumed run reproduces it.
        attention: Use local cross-attention. False also disables `position` and `gate`. This and the next three
            options are the ablations of the paper's Table 5.
        position: Add the position terms δ and θ to the attention.
        gate: Merge the attention output and the level's features with the semantic gate. False adds them.
        hierarchical: Predict every level. False predicts only the finest.

    Raises:
        InputError: An option is out of range, or does not have one entry per level.
    """

    format_version: Tensor

    @accept_numpy_settings
    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        channels: int = 32,
        heads: int = 4,
        neighbours: int | Sequence[int] = 12,
        norm_classifier: bool = False,
        subsample: Sequence[int] | None = None,
        attention: bool = True,
        position: bool = True,
        gate: bool = True,
        hierarchical: bool = True,
    ) -> None:
        super().__init__()
        level_count = len(in_channels)
        if not isinstance(neighbours, Sequence):
            neighbours = [neighbours] * level_count
        self.in_channels = tuple(in_channels)
        self.num_classes = num_classes
        self.neighbours = tuple(neighbours) if attention else ()
        self.subsample = (1,) * level_count if subsample is None else subsample
        _check_integer_options(self.in_channels, num_classes, channels, heads, neighbours, self.subsample)
        _check_boolean_options(
            norm_classifier=norm_classifier,
            attention=attention,
            position=position,
            gate=gate,
            hierarchical=hierarchical,
        )
        # With both disabled, no coarse level contributes to the loss, and DDP fails on unused parameters.
        stage_count = level_count if attention or hierarchical else 1
        # No parameter name may contain "block": Pointcept's PTv3 configs give those a tenth of the learning rate.
        self.stages = nn.ModuleList(
            RetroTransformer(width, channels, heads, position, gate) if attention else Projection(width, channels)
            for width in in_channels[:stage_count]
        )
        self.classifiers = nn.ModuleList(
            Classifier(channels, num_classes, norm_classifier) for _ in range(level_count if hierarchical else 1)
        )
        # A buffer, because Pointcept's checkpoint loaders drop a state dict's version metadata.
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))

    def forward(
        self, levels: Sequence[Level] | LevelGraph, return_rows: bool = False, finest_only: bool = False
    ) -> Any:
        """Predict the supervised levels: all of them, or only the finest if not `hierarchical`.

        Args:
            levels: One level per entry of `in_channels`, with `coord` [N_l, 3], `feat` [N_l, in_channels[l]] and
                `batch` [N_l]. Coordinates receive no gradient. Or the result of `build_graph`.
            return_rows: Also return the row indices that subsampling selected.
            finest_only: Skip the classifiers of the coarser levels.

        Returns:
            A list of [M_l, num_classes] logits, finest first. M_l is N_l, or the number of selected points on a
            subsampled level. With `return_rows`, a tuple of that list and a list of the [M_l] row indices, which
            holds None for each level that is not subsampled.

        Raises:
            InputError: The level count or a shape is wrong, a level is empty, or a coordinate is not finite.
        """
        graph = levels if isinstance(levels, LevelGraph) else self.build_graph(levels)
        classifiers = list(self.classifiers)[: 1 if finest_only else None]
        self._count_batch(graph, classifiers)
        neighbourhoods = self._compute_neighbourhoods(graph)
        logits = []
        coarser = None
        for depth in reversed(range(len(self.stages))):
            level = graph.levels[depth]
            coarser = Level(level.coord, self.stages[depth](level, coarser, neighbourhoods[depth]), level.batch)
            if depth < len(classifiers):
                logits.append(run_with_checkpointing(classifiers[depth], coarser.feat))
        logits.reverse()
        return (logits, graph.row_indices[: len(logits)]) if return_rows else logits

    def build_graph(self, levels: Sequence[Level], check: bool = True) -> LevelGraph:
        """Subsample the levels and find their neighbours.

        Args:
            levels: As for `forward`.
            check: False skips the validation of coordinate and scene id values, and its GPU synchronisation.

        Returns:
            The input of `forward`, for one training step or in evaluation.
        """
        check_not_tracing("RetroFPN")
        levels = self._prepare_levels(levels, check)
        row_indices = self._compute_subsample_indices(levels)
        levels = [
            level if row_index is None else level.select_rows(row_index)
            for level, row_index in zip(levels, row_indices, strict=False)
        ]
        coords, batches = [level.coord for level in levels], [level.batch for level in levels]
        return LevelGraph(levels, row_indices, find_pyramid_neighbours(coords, batches, self.neighbours))

    def _list_transformers(self) -> list[RetroTransformer]:
        return [stage for stage in self.stages if isinstance(stage, RetroTransformer)]

    def _count_batch(self, graph: LevelGraph, classifiers: Sequence[Any]) -> None:
        """Increment the batch counts of all norms that this pass uses, in one launch."""
        transformers = self._list_transformers()
        norms: list[BatchNorm] = [stage.attention.position.norm for stage in transformers if stage.attention.position]
        for depth, level in enumerate(graph.levels):
            point_norms = transformers[depth].list_point_norms() if transformers else []
            if depth < len(classifiers) and classifiers[depth].norm is not None:
                point_norms.append(classifiers[depth].norm)
            norms += [norm for norm in point_norms if needs_batch_count(norm, level.coord.shape[0])]
        count_batch(norms)

    def _compute_neighbourhoods(self, graph: LevelGraph) -> Sequence[Neighbourhood | None]:
        """Return each stage's neighbourhood, or None without attention."""
        if not graph.neighbour_indices:
            return [None] * len(self.stages)
        modules = [stage.attention.position for stage in self._list_transformers() if stage.attention.position]
        if not modules:
            return [Neighbourhood(index, None) for index in graph.neighbour_indices]
        positions = compute_positions(modules, [level.coord for level in graph.levels], graph.neighbour_indices)
        return [Neighbourhood(*fields) for fields in zip(graph.neighbour_indices, positions, strict=True)]

    def _compute_subsample_indices(self, levels: Sequence[Level]) -> list[Tensor | None]:
        """Return the selected row indices of each stage's level, or None where the factor is 1."""
        return [
            None if factor == 1 else compute_subsample_index(levels[depth], factor, self._compute_seed(depth))
            for depth, factor in enumerate(self.subsample[: len(self.stages)])
        ]

    def _compute_seed(self, depth: int) -> Tensor | int:
        """Return the subsampling seed of a level: 0 in evaluation, and a scalar on the device in training."""
        if not self.training:
            return 0
        # Levels can share coordinates, so each needs a different seed for independent selections.
        return ((self._compute_step_id() * len(self.stages) + depth + 1) & HASH_MASK) * _SEED_MULTIPLIER

    def _compute_step_id(self) -> Tensor:
        """Return an int64 scalar that differs between training steps and is a function of the state dict.

        It is a batch norm's count of forward passes, which rounding errors cannot change. If no batch norm is
        counting (`attention=False`, or frozen norms), it is a checksum of weights that each optimiser step updates.
        """
        for module in self.modules():
            if isinstance(module, BATCH_NORM_TYPES) and module.training and module.num_batches_tracked is not None:
                return module.num_batches_tracked
        weight = self.get_parameter("classifiers.0.linear.weight")
        return weight.detach().float().view(torch.int32).sum()

    def _prepare_levels(self, levels: Sequence[Level], check: bool) -> list[Level]:
        """Validate `levels`, and convert their coordinates to float32 unless the features are float64 too."""
        if len(levels) != len(self.in_channels):
            raise InputError(f"len(levels)={len(levels)}; expected len(in_channels)={len(self.in_channels)}.")
        levels = [Level(*level) for level in levels]
        for depth, (level, width) in enumerate(zip(levels, self.in_channels, strict=True)):
            if len(level.coord) == 0:
                raise InputError(f"levels[{depth}] is empty. Every level must have at least one point.")
            if level.feat.shape != (len(level.coord), width):
                raise InputError(
                    f"levels[{depth}].feat has shape {list(level.feat.shape)}; expected [{len(level.coord)}, {width}]. "
                    f"Levels are ordered finest first, with in_channels={self.in_channels}."
                )
        clouds = {f"levels[{depth}]": (level.coord, level.batch) for depth, level in enumerate(levels)}
        if check:
            batches = check_clouds(clouds)
            levels = [Level(level.coord, level.feat, batch) for level, batch in zip(levels, batches, strict=True)]
        else:
            check_cloud_shapes(clouds)
        if levels[0].feat.dtype == levels[0].coord.dtype == torch.float64:
            coords = [level.coord.detach().double() for level in levels]
        else:
            coords = [level.coord for level in centre_coordinates(levels)]
        return [Level(coord.contiguous(), level.feat, level.batch) for coord, level in zip(coords, levels, strict=True)]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        version = int(state_dict.get(f"{prefix}format_version", FORMAT_VERSION))
        check_format("The checkpoint's head", version, FORMAT_VERSION)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _check_integer_options(
    in_channels: Sequence[int],
    num_classes: int,
    channels: int,
    heads: int,
    neighbours: Sequence[int],
    subsample: Sequence[int],
) -> None:
    per_level_options = dict(in_channels=in_channels, neighbours=neighbours, subsample=subsample)
    for name, values in per_level_options.items():
        if not isinstance(values, Sequence) or not values or len(values) != len(in_channels):
            raise InputError(
                f"{name}={values!r} must have one entry for each of the {len(in_channels)} levels, finest first."
            )
    for name, values in dict(per_level_options, num_classes=[num_classes], channels=[channels], heads=[heads]).items():
        for value in values:
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} accepts only positive integers; got {value!r}.")
    if channels % heads:
        raise InputError(f"heads={heads} does not divide channels={channels}. Make channels a multiple of heads.")
    if max(neighbours) > MAX_NEIGHBOURS:
        raise InputError(f"neighbours={max(neighbours)} exceeds the limit of {MAX_NEIGHBOURS}.")
    if subsample[0] != 1:
        raise InputError(
            f"subsample={subsample!r} must start with 1, because every point of the finest level needs a prediction."
        )


def _check_boolean_options(**options: bool) -> None:
    for name, value in options.items():
        if value not in (True, False):
            raise InputError(f"{name} must be True or False; got {value!r}.")
