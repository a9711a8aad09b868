"""Conversion of a scene to a standalone model's input, identical in training and inference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import InputError
from .conventions import InputConventions
from .features import DERIVED_FEATURES, derive_feature, voxelise_points
from .neighbours import estimate_point_spacing, find_nearest_rows
from .scenes import ASSET_WIDTHS, Scene
from .strays import find_stray_points
from .tiling import localise_coordinates, round_to_grid_period

ASSET_DIVISORS = {"color": 255}


class Sample(NamedTuple):
    """A downsampled scene of M points."""

    coord: np.ndarray  # [M, 3] float32, centred on or near the mean
    feat: np.ndarray  # [M, C] float32
    segment: np.ndarray  # [M] class indices, or IGNORE_INDEX


@dataclass(frozen=True)
class Preprocessing:
    """Downsampling and feature assembly. Runs store these fields by name.

    Attributes:
        grid_size: The voxel size in metres.
        features: Names from DERIVED_FEATURES and ASSET_WIDTHS, in the column order of `Sample.feat`.
        conventions: Those of the data set.
    """

    grid_size: float
    features: Sequence[str]
    conventions: InputConventions = field(default_factory=InputConventions)

    def __post_init__(self) -> None:
        if isinstance(self.conventions, dict):  # as a run stores it
            object.__setattr__(self, "conventions", InputConventions(**self.conventions))

    @property
    def channels(self) -> int:
        """The number of columns of `Sample.feat`."""
        return _count_channels(self.features)

    def get_feature_columns(self, name: str) -> slice:
        """Return the columns of `Sample.feat` that hold the feature `name`."""
        start = _count_channels(self.features[: self.features.index(name)])
        return slice(start, start + _count_channels([name]))

    def __call__(self, scene: Scene) -> tuple[Sample, np.ndarray]:
        """As `downsample_scene`, without any stray points that `conventions` excludes.

        The sample row of a stray point is that of the nearest other point.
        """
        if not self.conventions.excludes_strays:
            return self.downsample_scene(scene)
        is_kept = ~find_stray_points(scene.coord, self.grid_size)
        kept_scene = scene.select_points(is_kept)
        sample, kept_inverse = self.downsample_scene(kept_scene)
        inverse = np.empty(len(is_kept), kept_inverse.dtype)
        inverse[is_kept] = kept_inverse
        inverse[~is_kept] = kept_inverse[find_nearest_rows(scene.coord[~is_kept], kept_scene.coord)]
        return sample, inverse

    def downsample_scene(self, scene: Scene) -> tuple[Sample, np.ndarray]:
        """Downsample a scene of N points to the first point of each voxel, and compute its features.

        Returns:
            The sample, and [N] the sample row that represents each point of the scene.
        """
        point_index, inverse = voxelise_points(scene.coord, self.grid_size)
        coord = scene.coord[point_index]
        columns = [
            derive_feature(name, coord, self.grid_size)
            if name in DERIVED_FEATURES
            else scene.assets[name][point_index] / ASSET_DIVISORS.get(name, 1)
            for name in self.features
        ]
        # Centre in float64, because float32 cannot resolve georeferenced coordinates.
        if self.conventions.has_fixed_grid:
            centre = round_to_grid_period(coord.mean(0), self.grid_size)
            centred_coord = localise_coordinates(coord, centre, self.grid_size)
        else:
            centred_coord = (coord - coord.mean(0)).astype(np.float32)
        return Sample(centred_coord, np.hstack(columns).astype(np.float32), scene.segment[point_index]), inverse


def choose_grid_size(coord: np.ndarray) -> float:
    """Return a voxel size for [N, 3] coordinates that puts about three points of a surface in each voxel."""
    spacing = estimate_point_spacing(coord)
    if spacing is None:
        raise InputError("There are too few distinct points to estimate a voxel size. Pass --grid-size.")
    return spacing


def collate_samples(samples: Sequence[Sample], device: torch.device) -> dict[str, Tensor]:
    """Concatenate B samples into a batch on `device`, in the host's format.

    Returns:
        `coord` [N, 3], `feat` [N, C], `segment` [N], and `offset` [B], the cumulative point counts.
    """
    arrays = dict(zip(Sample._fields, map(np.concatenate, zip(*samples, strict=True)), strict=True))
    arrays["offset"] = np.cumsum([len(sample.coord) for sample in samples])
    return {key: torch.from_numpy(values).to(device) for key, values in arrays.items()}


def _count_channels(feature_names: Sequence[str]) -> int:
    return sum(ASSET_WIDTHS.get(name, 1) for name in feature_names)
