"""The table from file suffix to file format."""

from collections.abc import Iterable
from pathlib import Path

from ...utils.errors import InputError
from .base import PointCloudFile
from .kitti import KittiFile
from .las import LasFile
from .ply import PlyFile

MAX_POINTS = 200_000_000  # a whole file is loaded into memory
FILE_FORMATS: dict[str, type[PointCloudFile]] = {".las": LasFile, ".laz": LasFile, ".ply": PlyFile, ".bin": KittiFile}


def get_file_format(path: Path) -> type[PointCloudFile]:
    """Return the class that reads `path`, selected by its case-insensitive suffix, without reading the file.

    Raises:
        InputError: `path` is not a file, has an unsupported suffix, or is empty.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.suffix.lower() not in FILE_FORMATS:
        raise InputError(f"{path} has an unsupported suffix. Export it as one of {', '.join(FILE_FORMATS)}.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    return FILE_FORMATS[path.suffix.lower()]


def check_point_counts(paths: Iterable[Path], limit_total: bool = False) -> None:
    """Read only the headers of `paths`, and raise InputError if one is invalid or declares over MAX_POINTS.

    Args:
        paths: Point cloud files.
        limit_total: Also apply the limit to the sum, for a caller that keeps all files in memory.
    """
    total_count = 0
    for path in paths:
        point_count = get_file_format(path).read_point_count(path)
        if point_count > MAX_POINTS:
            raise InputError(
                f"The header of {path} declares {point_count:,} points, over the limit of {MAX_POINTS:,}. "
                "Split the file. If it has fewer points, its header is corrupt."
            )
        total_count += point_count
    if limit_total and total_count > MAX_POINTS:
        raise InputError(
            f"The files have {total_count:,} points in total, over the limit of {MAX_POINTS:,}. Pass fewer files."
        )


def read_header(path: Path) -> PointCloudFile:
    """Read `path` without its points, for the checks that precede the work. Raises InputError if it is invalid."""
    check_point_counts([path])
    return get_file_format(path)(path)


def open_point_cloud(path: Path) -> PointCloudFile:
    """Read `path` in the format that its suffix names. Raises InputError if the file is invalid."""
    file = read_header(path)
    try:
        file.load_points()
    except MemoryError as error:
        point_count = file.read_point_count(path)
        raise InputError(
            f"Out of memory while reading the {point_count:,} points of {path}. Split the file, or free some memory."
        ) from error
    return file
