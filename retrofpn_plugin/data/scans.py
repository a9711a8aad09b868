"""Reading of a user's labelled files into memory. Importing this module needs the `tools` extra."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .io import get_file_format, open_point_cloud
from .scenes import ASSET_WIDTHS


@dataclass(frozen=True)
class LabelledScan:
    """The N points of one file."""

    coord: np.ndarray  # [N, 3] float64 metres
    labels: np.ndarray  # [N] int32 class codes
    assets: dict[str, np.ndarray]  # [N, width] float32, as `PointCloudFile.read_asset` returns them
    noise: np.ndarray  # [N] bool; see `PointCloudFile.noise`
    path: Path


def read_labelled_scans(paths: Iterable[Path], label_field: str | None, units: str | None) -> list[LabelledScan]:
    """Read each of `paths`. Call `io.check_point_counts(paths, limit_total=True)` first.

    Args:
        paths: Point cloud files.
        label_field: The field with the class codes, or None for each format's default.
        units: The value of --units, or None for the units that each file declares.
    """
    scans: list[LabelledScan] = []
    utm_zones: set[int] = set()
    for path in paths:
        file = open_point_cloud(path)
        coord = file.read_coordinates(units, utm_zones)
        assets = {key: values for key in ASSET_WIDTHS if (values := file.read_asset(key)) is not None}
        scans.append(LabelledScan(coord, file.read_labels(label_field).astype(np.int32), assets, file.noise, path))
    return scans


def has_asprs_labels(paths: Sequence[Path], label_field: str | None) -> bool:
    """Return whether `label_field` selects the format's standard classification field in all of `paths`."""
    standard_fields = (get_file_format(path).classification_field for path in paths)
    return all(field is not None and (label_field or field).lower() == field for field in standard_fields)


def collect_class_codes(scans: Sequence[LabelledScan]) -> list[int]:
    """Return the distinct class codes of `scans`, in ascending order."""
    return np.unique(np.concatenate([np.unique(scan.labels) for scan in scans])).tolist()
