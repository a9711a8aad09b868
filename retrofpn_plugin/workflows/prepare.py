"""The `prepare` command: converts labelled files to a data set, with configs that train on it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from ..data.classes import ClassMapping, build_class_mapping, parse_class_options
from ..data.conventions import InputConventions, create_conventions
from ..data.io import check_point_counts
from ..data.io.las import NOISE_CODES
from ..data.layouts.default import write_metadata
from ..data.preparation import (
    estimate_grid_size,
    partition_scans,
    remove_flagged_points,
    remove_stray_points,
    write_scenes,
)
from ..data.scans import LabelledScan, collect_class_codes, has_asprs_labels, read_labelled_scans
from ..data.training_configs import check_data_root, write_training_configs
from ..utils.atomic import check_output_directory, stage_directory
from ..utils.errors import InputError


@dataclass(frozen=True)
class DatasetSummary:
    """What `prepare_dataset` wrote. The dictionaries have the keys "train" and "val"."""

    grid_size: float
    asset_keys: list[str]
    classes: ClassMapping
    class_counts: dict[str, list[int]]  # the number of points of each class
    scene_counts: dict[str, int]
    flagged_count: int  # of the points that were excluded as withheld, or for their noise class
    stray_count: int  # of the points that were excluded as stray
    warnings: list[str]


def prepare_dataset(
    input_paths: Sequence[Path],
    output_directory: Path,
    progress: Progress,
    label_field: str | None = None,
    class_options: Sequence[str] = (),
    ignore_options: Sequence[str] = (),
    grid_size: float | None = None,
    validation_fraction: float = 0.2,
    units: str | None = None,
    split_by: str | None = None,
) -> DatasetSummary:
    """Write a data set in the host's default layout.

    Args:
        input_paths: Labelled point cloud files. A file that is listed twice is read once.
        output_directory: A directory that is absent or empty, or a symbolic link to an empty one.
        progress: Displays the progress of reading and writing.
        label_field: The field with the class codes, or None for each format's default.
        class_options: The values of --class, each NAME=CODE,CODE.
        ignore_options: The values of --ignore, each CODE,CODE.
        grid_size: The voxel size in metres, or None to estimate it from the largest file.
        validation_fraction: The fraction of the areas or files for validation.
        units: The value of --units, or None for the units that each file declares.
        split_by: "area", "file" or None; see `data.splits.group_scenes`.
    """
    if grid_size is not None and not 0 < grid_size < math.inf:
        raise InputError(f"--grid-size {grid_size} must be positive and finite.")
    check_output_directory(output_directory)
    data_root = Path(os.path.realpath(output_directory))
    check_data_root(data_root)
    use_asprs_names = has_asprs_labels(input_paths, label_field)

    unique_paths = list(dict.fromkeys(path.resolve() for path in input_paths))
    check_point_counts(unique_paths, limit_total=True)
    scans = read_labelled_scans(progress.track(unique_paths, description="Reading"), label_field, units)
    noise_class_codes = _find_noise_class_codes(scans, class_options) if use_asprs_names else []
    flagged_count = remove_flagged_points(scans, noise_class_codes)
    initial_grid_size = grid_size or estimate_grid_size(scans)
    stray_count = 0 if noise_class_codes else remove_stray_points(scans, initial_grid_size)
    grid_size = grid_size or (estimate_grid_size(scans) if stray_count else initial_grid_size)

    classes = build_class_mapping(collect_class_codes(scans), class_options, ignore_options, use_asprs_names)
    has_strength = all("strength" in scan.assets for scan in scans)
    conventions = create_conventions(
        (scan.assets["strength"] for scan in scans if has_strength), has_noise_class=bool(noise_class_codes)
    )
    warnings = _describe_strength_mismatches(scans, conventions) if has_strength else []
    partition = partition_scans(scans, classes, conventions, split_by, validation_fraction)
    del scans  # `partition` has a copy of every array

    asset_keys, class_counts = list(partition.assets), partition.class_counts
    with stage_directory(output_directory) as root:
        scene_counts = write_scenes(root, partition, progress.track(partition.groups, description="Writing"), grid_size)
        write_metadata(root, input_paths, classes, grid_size, conventions)
        write_training_configs(
            root, data_root, classes, asset_keys, grid_size, conventions, class_counts["train"], scene_counts["train"]
        )
    return DatasetSummary(
        grid_size, asset_keys, classes, class_counts, scene_counts, flagged_count, stray_count, warnings
    )


def _find_noise_class_codes(scans: Sequence[LabelledScan], class_options: Sequence[str]) -> list[int]:
    """Return the codes of NOISE_CODES that occur in `scans` and that --class names."""
    named_codes = {code for codes in parse_class_options(class_options).values() for code in codes}
    return [code for code in NOISE_CODES if code in named_codes and any(code in scan.labels for scan in scans)]


def _describe_strength_mismatches(scans: Sequence[LabelledScan], conventions: InputConventions) -> list[str]:
    return [
        f"Check {scan.path}: {mismatch} All files get one scale, so rescale those of a scanner with another range."
        for scan in scans
        if (mismatch := conventions.describe_strength_mismatch(scan.assets["strength"]))
    ]
