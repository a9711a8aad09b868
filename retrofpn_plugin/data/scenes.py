"""The types of a labelled scene and of a segmentation data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..ops import check_clouds
from ..utils.errors import InputError
from .conventions import InputConventions

IGNORE_INDEX = -1
MAX_CLASSES = 1000
# The optional per-point arrays, which the host calls assets, and the number of columns of each.
ASSET_WIDTHS = {"strength": 1, "color": 3, "normal": 3}


@dataclass(frozen=True)
class Scene:
    """A labelled point cloud. Empty, non-finite or inconsistent arrays raise InputError.

    Attributes:
        name: Identifies the scene in error messages.
        coord: [N, 3] float64 coordinates in metres.
        segment: [N] class indices, or IGNORE_INDEX.
        assets: [N, width] arrays under keys of ASSET_WIDTHS.
    """

    name: str
    coord: np.ndarray
    segment: np.ndarray
    assets: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.coord) == 0:
            raise InputError(f"{self.name} has no points. Remove it.")
        check_clouds({self.name: (torch.from_numpy(self.coord), torch.zeros(len(self.coord), dtype=torch.uint8))})
        for key, values in {"segment": self.segment, **self.assets}.items():
            if len(values) != len(self.coord):
                raise InputError(f"{self.name} has {len(self.coord)} points but {len(values)} rows of {key}.")
            if not np.isfinite(values).all():
                raise InputError(f"{self.name} has NaN or infinite {key}. Remove those points.")

    def select_points(self, mask: np.ndarray) -> "Scene":
        """Return the scene of the points for which the [N] boolean `mask` is true, without a copy if all are."""
        if mask.all():
            return self
        assets = {key: values[mask] for key, values in self.assets.items()}
        return Scene(self.name, self.coord[mask], self.segment[mask], assets)


@dataclass(frozen=True)
class Dataset:
    """A segmentation data set. Scenes are loaded lazily, because a real data set does not fit in memory.

    Attributes:
        description: Names the data in reports.
        train: One function per training scene, which loads it.
        val: One function per validation scene, which loads it.
        class_names: The name of each class index.
        class_codes: The label of each class index in the user's files.
        features: The model's input features; see `Preprocessing`.
        grid_size: The voxel size in metres, or None to estimate it from the point density.
        conventions: How its runs read a scan. The loaded scenes' intensity is already scaled.
    """

    description: str
    train: Sequence[Callable[[], Scene]]
    val: Sequence[Callable[[], Scene]]
    class_names: list[str]
    class_codes: list[int]
    features: tuple[str, ...]
    grid_size: float | None = None
    conventions: InputConventions = field(default_factory=InputConventions)
