"""Selecting and validating the scenes and shapes that a standalone run uses."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ...data.scenes import IGNORE_INDEX, Dataset, Scene
from ...data.shapes import Shapes, check_point_count, read_modelnet_hdf5, read_modelnet_text
from ...data.synthetic.shapes import generate_shapes
from ...utils.errors import InputError

SceneLoaders = Sequence[Callable[[], Scene]]

MAX_VALIDATION_SCENES = 50
MODELNET_POINT_COUNT = 1024
GENERATED_POINT_COUNT = 256


def subsample_scenes(loaders: SceneLoaders, max_count: int) -> SceneLoaders:
    """Return at most `max_count` of `loaders`, at a constant stride from the first."""
    return loaders[:: math.ceil(len(loaders) / max_count)]


def select_validation_scenes(dataset: Dataset) -> SceneLoaders:
    """Return the loaders of the validation scenes that are evaluated: at most `MAX_VALIDATION_SCENES`."""
    return subsample_scenes(dataset.val, MAX_VALIDATION_SCENES)


def check_validation_scenes(dataset: Dataset) -> None:
    """Read every scene that will be evaluated, and raise InputError if one is invalid or none has a label."""
    labelled_counts = [(load().segment != IGNORE_INDEX).sum() for load in select_validation_scenes(dataset)]
    if not any(labelled_counts):
        raise InputError("No validation point has a label, so mIoU is undefined. Check the label files.")


def load_shapes(root: Path | None, split: str, class_names: Sequence[str] | None) -> Shapes:
    """Load one split of a classification data set.

    Args:
        root: A directory in ModelNet40's text or HDF5 layout, or None for generated shapes.
        split: "train" or "test".
        class_names: The classes to keep, in label order, or None for all.

    Returns:
        Shapes whose points [S, N, 3] are centred and scaled to the unit ball. N is `MODELNET_POINT_COUNT`,
        or `GENERATED_POINT_COUNT` if `root` is None.

    Raises:
        InputError: If the split has fewer than two classes, too few points per shape, or non-finite coordinates.
    """
    shapes = (_generate_split(split) if root is None else _read_split(root, split)).select_classes(class_names)
    if (class_count := len(np.unique(shapes.category))) < 2:
        raise InputError(f"The {split} split must contain at least 2 classes; it contains {class_count}.")
    if not np.isfinite(shapes.points).all():
        raise InputError(f"The {split} split has NaN or infinite coordinates. Remove those shapes.")
    points = shapes.points[:, :MODELNET_POINT_COUNT]
    points = points - points.mean(1, keepdims=True)
    radii = np.linalg.norm(points, axis=2).max(1).clip(min=1e-12)
    return shapes._replace(points=points / radii[:, None, None])


def _generate_split(split: str) -> Shapes:
    shape_count, seed = (600, 0) if split == "train" else (120, 1)
    return generate_shapes(shape_count, GENERATED_POINT_COUNT, seed)


def _read_split(root: Path, split: str) -> Shapes:
    if (root / "modelnet40_train.txt").exists():
        shapes = read_modelnet_text(root, split, MODELNET_POINT_COUNT)
    else:
        shapes = read_modelnet_hdf5(root, split)
    check_point_count(f"Each shape in {root}", shapes.points.shape[1], MODELNET_POINT_COUNT)
    return shapes
