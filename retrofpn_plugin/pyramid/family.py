"""Backbone families: which submodules output the pyramid levels, and how to read and link them."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..utils.errors import InputError
from ..utils.settings import convert_to_builtin
from .level import Level


@dataclass(frozen=True)
class Tap:
    """The backbone submodule whose output is one pyramid level.

    Attributes:
        module: Qualified name of the submodule, as in `backbone.named_modules()`.
        channels: Number of feature channels in its output.
        stride: Voxel size of the level, in voxels of the finest level. Used by `by_voxel`, `read_sparse`
            and `read_point`.
        pooling: Qualified name of the submodule that pools the next finer level into this one. Required by
            `by_cluster` for every level but the finest.
    """

    module: str
    channels: int
    stride: int = 1
    pooling: str | None = None

    def __post_init__(self) -> None:
        for name in ("channels", "stride"):
            object.__setattr__(self, name, convert_to_builtin(getattr(self, name)))


class Link(NamedTuple):
    """The mapping between a level of M points and the next finer level of N points.

    Attributes:
        index_map: If `is_pooled`, the [N] row index of each finer point's parent, or -1 if it has none.
            Otherwise, the [M] row index of each point in the finer level.
        is_pooled: Whether the level pools the finer points, as opposed to sampling a subset of them.
    """

    index_map: Tensor
    is_pooled: bool


# The defaults of Family are module-level functions, because a model that references a lambda cannot be pickled.
def _return_output(output: Any) -> Any:
    return output


def _get_no_losses(backbone: Any) -> dict[str, Tensor]:
    return {}


@dataclass(frozen=True)
class Family:
    """Describes how to extract the feature pyramid from one backbone architecture.

    Attributes:
        taps: `taps(backbone)` returns one `Tap` per level, finest first, or none if the backbone has no decoder.
            The first tap must output one row per input point, in input order.
        read: `read(output, tap)` converts a tapped module's output to a `Level`: `read_sparse`, `read_list`,
            `read_point` or a custom function.
        link: Maps each level to the next finer one: `by_voxel`, `by_cluster` or `by_sample`.
        cluster: `cluster(output)` extracts the [N] parent index of the finer points from the output of a tap's
            `pooling` module. By default, the output is that index.
        classifier: Qualified name of the backbone's classifier, which `RetroSegmentor` replaces with
            `nn.Identity`, or None if the backbone has none.
        head: Default options of `RetroFPN`. A per-level tuple is truncated to the level count, or extended by
            repeating its last entry.
        losses: `losses(backbone)` returns the backbone's auxiliary losses by name after a training forward pass.
            They are added to the head's loss. By default there are none.
    """

    taps: Callable[[Any], Sequence[Tap]]
    read: Callable[[Any, Tap], Level]
    link: Callable[[Level, Level, Tap, Tensor | None], Link]
    cluster: Callable[[Any], Tensor] = _return_output
    classifier: str | None = None
    head: Mapping[str, Any] = field(default_factory=dict)
    losses: Callable[[Any], Mapping[str, Tensor]] = _get_no_losses

    def get_head_defaults(self, level_count: int) -> dict[str, Any]:
        """Get the default head options for a backbone of a given depth.

        Args:
            level_count: Number of pyramid levels.

        Returns:
            The options in `head`, with every tuple resized to `level_count` entries.
        """
        options = {name: convert_to_builtin(value) for name, value in self.head.items()}
        return {
            name: (value + value[-1:] * level_count)[:level_count] if isinstance(value, tuple) else value
            for name, value in options.items()
        }


FAMILIES: dict[str, Family] = {}


def register_family(family: Family, *backbone_types: str) -> None:
    """Register a family, so that `RetroFPNSegmentor` can wrap its backbones in Pointcept.

    Args:
        family: Description of the backbones.
        *backbone_types: Their names in Pointcept's `MODELS` registry. An earlier registration is replaced.
    """
    FAMILIES.update(dict.fromkeys(backbone_types, family))


def find_family(backbone_type: str) -> Family:
    """Return the family registered for `backbone_type`, or raise `InputError`."""
    if backbone_type not in FAMILIES:
        raise InputError(
            f"No Retro-FPN family is registered for backbone.type={backbone_type!r}. Use one of "
            f"{', '.join(sorted(FAMILIES))}, or register a family with retrofpn_plugin.pyramid.register_family."
        )
    return FAMILIES[backbone_type]


def check_modules(backbone: nn.Module, family: Family, taps: Sequence[Tap]) -> None:
    """Raise `InputError` if `family.classifier` or a tap names a submodule that `backbone` does not have."""
    modules = dict(backbone.named_modules(remove_duplicate=False))
    for name in [family.classifier, *(name for tap in taps for name in (tap.module, tap.pooling))]:
        if name is not None and name not in modules:
            close_matches = ", ".join(difflib.get_close_matches(name, modules, cutoff=0))
            raise InputError(
                f"The family refers to {name!r}, which is not a submodule of the backbone. "
                f"The closest names are {close_matches}."
            )
