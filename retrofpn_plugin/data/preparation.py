"""Conversion of labelled scans to the training and validation scenes of a data set."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..utils.errors import InputError
from .classes import ClassMapping
from .conventions import InputConventions
from .hyperparameters import count_class_points
from .layouts.default import write_scene
from .preprocessing import choose_grid_size
from .scans import LabelledScan
from .scenes import ASSET_WIDTHS, IGNORE_INDEX
from .splits import SceneGroup, group_scenes, select_validation_groups
from .strays import find_stray_points
from .tiling import compute_local_origin, localise_coordinates


@dataclass(frozen=True)
class PartitionedScans:
    """The N points of all scans, concatenated and assigned to scenes and splits.

    Attributes:
        coord: [N, 3] float64 coordinates in metres.
        segment: [N] class indices, or IGNORE_INDEX.
        assets: The [N, width] assets that every scan has.
        groups: The split, "train" or "val", and the scenes of each group.
        class_counts: For each split, the number of points of each class.
    """

    coord: np.ndarray
    segment: np.ndarray
    assets: dict[str, np.ndarray]
    groups: list[tuple[str, SceneGroup]]
    class_counts: dict[str, list[int]]


def remove_flagged_points(scans: list[LabelledScan], kept_codes: Sequence[int]) -> int:
    """Remove, in place, the points that are flagged as noise unless their label is in `kept_codes`, and empty scans.

    Returns:
        The number of points removed.
    """
    point_count = sum(len(scan.coord) for scan in scans)
    for index, scan in enumerate(scans):
        scans[index] = _remove_points(scan, scan.noise & ~np.isin(scan.labels, kept_codes))
    scans[:] = [scan for scan in scans if len(scan.coord)]
    if not scans:
        raise InputError("Every point is withheld, or has the noise class 7 or 18. Check the files' classification.")
    return point_count - sum(len(scan.coord) for scan in scans)


def remove_stray_points(scans: list[LabelledScan], grid_size: float) -> int:
    """Remove, in place, the points that `find_stray_points` finds in each scan, and return their number."""
    stray_count = 0
    for index, scan in enumerate(scans):
        is_stray = find_stray_points(scan.coord, grid_size)
        scans[index], stray_count = _remove_points(scan, is_stray), stray_count + int(is_stray.sum())
    return stray_count


def estimate_grid_size(scans: Sequence[LabelledScan]) -> float:
    """Return the voxel size that `choose_grid_size` gives for the largest scan."""
    return choose_grid_size(max((scan.coord for scan in scans), key=len))


def partition_scans(
    scans: Sequence[LabelledScan],
    classes: ClassMapping,
    conventions: InputConventions,
    split_by: str | None,
    validation_fraction: float,
) -> PartitionedScans:
    """Encode the labels of `scans`, scale their intensity, and assign their points to scenes and splits.

    See `group_scenes` for `split_by`, and `select_validation_groups` for `validation_fraction`.
    """
    groups = group_scenes([scan.coord for scan in scans], split_by)
    segment = np.concatenate([classes.encode_labels(scan.labels) for scan in scans])
    class_counts = count_class_points((segment[np.concatenate(group)] for group in groups), len(classes.names))
    is_validation = select_validation_groups(class_counts, validation_fraction)
    asset_keys = [key for key in ASSET_WIDTHS if all(key in scan.assets for scan in scans)]
    assets = {
        key: np.concatenate(
            [conventions.scale_strength(scan.assets[key]) if key == "strength" else scan.assets[key] for scan in scans]
        )
        for key in asset_keys
    }
    return PartitionedScans(
        coord=np.concatenate([scan.coord for scan in scans]),
        segment=segment,
        assets=assets,
        groups=[("val" if is_validation[index] else "train", group) for index, group in enumerate(groups)],
        class_counts=dict(
            train=class_counts[~is_validation].sum(0).tolist(), val=class_counts[is_validation].sum(0).tolist()
        ),
    )


def write_scenes(
    root: Path, scans: PartitionedScans, groups: Iterable[tuple[str, SceneGroup]], grid_size: float
) -> dict[str, int]:
    """Write scenes in the default layout, each relative to a local origin. Scenes without labels are skipped.

    Args:
        root: The data set's directory.
        scans: The points.
        groups: `scans.groups`, which the caller may wrap to report progress.
        grid_size: The voxel size in metres, to which the origins are aligned.

    Returns:
        The number of scenes written to each split.
    """
    scene_counts = dict(train=0, val=0)
    for split, group in groups:
        for point_index in group:
            segment = scans.segment[point_index]
            if (segment == IGNORE_INDEX).all():
                continue
            coord = scans.coord[point_index]
            origin = compute_local_origin(coord, grid_size)
            arrays = {key: values[point_index] for key, values in scans.assets.items()}
            arrays.update(segment=segment, coord=localise_coordinates(coord, origin, grid_size), origin=origin)
            write_scene(root, split, scene_counts[split], arrays)
            scene_counts[split] += 1
    return scene_counts


def _remove_points(scan: LabelledScan, mask: np.ndarray) -> LabelledScan:
    if not mask.any():
        return scan
    is_kept = ~mask
    assets = {key: values[is_kept] for key, values in scan.assets.items()}
    return dataclasses.replace(
        scan, coord=scan.coord[is_kept], labels=scan.labels[is_kept], assets=assets, noise=scan.noise[is_kept]
    )
