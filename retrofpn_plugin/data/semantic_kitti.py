"""The file formats, splits and classes of SemanticKITTI (Behley et al., ICCV 2019)."""

from pathlib import Path

import numpy as np

from ..utils.errors import InputError

# The sequence numbers of each split.
SPLITS = {"training": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10), "validation": (8,)}
# The raw ids of each benchmark class. Predictions are written with the first.
CLASSES = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
CODES = [codes[0] for codes in CLASSES.values()]
IGNORED_CODES = (0, 1, 52, 99)
SCAN_DTYPE = np.dtype(("<f4", 4))
_UNKNOWN_CLASS = -(2**31)


def read_scan(path: Path) -> np.ndarray:
    """Read a .bin file as [N, 4] float32: x, y, z and remission."""
    return _read_records(path, SCAN_DTYPE)


def read_classes(path: Path, ignore_index: int) -> np.ndarray:
    """Read a .label file as [N] indices into CLASSES, with `ignore_index` for the ids in IGNORED_CODES."""
    raw_ids = _read_records(path, np.dtype("<u4")) & 0xFFFF  # the upper 16 bits are the instance id
    lookup_table = np.full(2**16, _UNKNOWN_CLASS)
    lookup_table[list(IGNORED_CODES)] = ignore_index
    for class_index, codes in enumerate(CLASSES.values()):
        lookup_table[list(codes)] = class_index
    class_indices = lookup_table[raw_ids]
    unknown_ids = raw_ids[class_indices == _UNKNOWN_CLASS]
    if len(unknown_ids):
        raise InputError(f"{path} has labels that are not SemanticKITTI ids, such as {unknown_ids[0]}.")
    return class_indices


def _read_records(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path} is missing. Each velodyne/X.bin needs a labels/X.label.")
    if path.stat().st_size % dtype.itemsize:
        raise InputError(f"{path} is truncated: its size is not a multiple of {dtype.itemsize} bytes per point.")
    return np.fromfile(path, dtype)
