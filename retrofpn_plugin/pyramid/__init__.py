"""Reading levels from a running backbone, their labels, and subsampling."""

from .family import Family, Tap, register_family
from .level import Level
from .links import by_cluster, by_sample, by_voxel
from .readers import read_list, read_point, read_sparse

__all__ = [
    "Family",
    "Level",
    "Tap",
    "by_cluster",
    "by_sample",
    "by_voxel",
    "read_list",
    "read_point",
    "read_sparse",
    "register_family",
]
