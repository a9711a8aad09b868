"""Partitioning of scans into scenes, and of scenes into training and validation splits."""

from collections.abc import Sequence

import numpy as np

from ..utils.errors import InputError
from .tiling import MAX_LOCAL_DISTANCE, compute_bounds, split_into_tiles

MIN_AREA_COUNT = 6
MAX_SCENE_POINTS = 250_000
CANDIDATE_SPLIT_COUNT = 500
# Scenes that must be in the same split, each as point indices into the concatenated scans.
SceneGroup = list[np.ndarray]


def group_scenes(coords: Sequence[np.ndarray], split_by: str | None) -> list[SceneGroup]:
    """Partition scans into scenes of at most MAX_SCENE_POINTS.

    Args:
        coords: The [N, 3] coordinates of each scan, in metres.
        split_by: "area" tiles all scans in one coordinate frame, and each tile is a group. "file" tiles each scan
            separately, and each scan is a group. None means "area", but raises InputError if the scans appear to
            have separate coordinate frames.
    """
    if split_by not in (None, "area", "file"):
        raise InputError(f"--split takes area or file, not {split_by!r}.")
    if split_by is None and _overlap_near_origin(coords):
        raise InputError(
            "The files overlap near the origin. If each has its own coordinate frame, as rooms often do, "
            "pass --split file. If they are scans of one site, pass --split area."
        )
    if split_by == "file":
        offsets = np.cumsum([0, *map(len, coords)])[:-1]
        return [
            [offset + tile.rows for tile in split_into_tiles(coord, MAX_SCENE_POINTS)]
            for offset, coord in zip(offsets, coords, strict=True)
        ]
    xy = np.concatenate([coord[:, :2] for coord in coords])
    max_points = min(MAX_SCENE_POINTS, len(xy) // MIN_AREA_COUNT + 1)
    return [[tile.rows] for tile in split_into_tiles(xy, max_points)]


def select_validation_groups(class_counts: np.ndarray, validation_fraction: float) -> np.ndarray:
    """Select the groups for validation: the seeded random candidate that is best stratified by class.

    Args:
        class_counts: [G, C] the number of points of each class in each group.
        validation_fraction: The target fraction of the labelled groups, and of each class's points.

    Returns:
        [G] boolean mask, true for validation. Each split gets at least one labelled group.
    """
    labelled_groups = np.flatnonzero(class_counts.any(1))
    if len(labelled_groups) < 2:
        raise InputError(
            "Training and validation need labelled points in two areas, or with --split file in two files."
        )
    group_count = int(np.clip(round(validation_fraction * len(labelled_groups)), 1, len(labelled_groups) - 1))

    def compute_split_cost(group_index: np.ndarray) -> float:
        fractions = class_counts[group_index].sum(0) / class_counts.sum(0)
        # A class that is absent from validation costs 1, and one that is absent from training costs 10.
        return np.square(fractions - validation_fraction).sum() + (fractions == 0).sum() + 10 * (fractions == 1).sum()

    generator = np.random.default_rng(0)
    candidates = (generator.choice(labelled_groups, group_count, replace=False) for _ in range(CANDIDATE_SPLIT_COUNT))
    return np.isin(np.arange(len(class_counts)), min(candidates, key=compute_split_cost))


def _overlap_near_origin(coords: Sequence[np.ndarray]) -> bool:
    boxes = np.array([compute_bounds(coord[:, :2]) for coord in coords])
    summed_area = np.ptp(boxes, axis=1).prod(1).sum()
    enclosing_area = np.ptp(boxes, axis=(0, 1)).prod()
    return np.abs(boxes.mean(1)).max() < MAX_LOCAL_DISTANCE and summed_area > 1.2 * enclosing_area
