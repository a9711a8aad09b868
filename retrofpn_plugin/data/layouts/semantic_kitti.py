"""The SemanticKITTI layout: sequences/NN/velodyne/X.bin, with labels in sequences/NN/labels/X.label."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...utils.errors import InputError
from ..scenes import IGNORE_INDEX, Dataset, Scene
from ..semantic_kitti import CLASSES, CODES, SPLITS, read_classes, read_scan


def open_semantic_kitti_dataset(sequences_directory: Path) -> Dataset:
    """Open the scans in `sequences_directory`, with the benchmark's split and classes."""
    return Dataset(
        description=f"SemanticKITTI sweeps in {sequences_directory}",  # runs store it, and reports compare it
        train=_create_scene_loaders(sequences_directory, "training"),
        val=_create_scene_loaders(sequences_directory, "validation"),
        class_names=list(CLASSES),
        class_codes=CODES,
        features=("height", "strength", "range", "constant"),
        grid_size=0.2,
    )


def _create_scene_loaders(sequences_directory: Path, split: str) -> list[Callable[[], Scene]]:
    scan_paths = [
        path
        for sequence in SPLITS[split]
        for path in sorted(sequences_directory.glob(f"{sequence:02}/velodyne/[!.]*.bin"))
    ]
    if not scan_paths:
        raise InputError(
            f"{sequences_directory} has no {split} scans. Expected NN/velodyne/*.bin, for NN in {SPLITS[split]}."
        )
    return [functools.partial(_read_scene, path) for path in scan_paths]


def _read_scene(scan_path: Path) -> Scene:
    points = read_scan(scan_path)
    segment = read_classes(scan_path.parent.parent / "labels" / f"{scan_path.stem}.label", IGNORE_INDEX)
    return Scene(str(scan_path), points[:, :3].astype(np.float64), segment, {"strength": points[:, 3:]})
