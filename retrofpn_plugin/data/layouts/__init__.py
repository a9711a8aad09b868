"""Directory layouts of segmentation data sets, one module each."""

from pathlib import Path

from ...utils.errors import InputError
from ..scenes import Dataset
from .default import open_default_dataset
from .semantic_kitti import open_semantic_kitti_dataset


def open_dataset(root: Path) -> Dataset:
    """Open the data set in the directory `root`, in whichever supported layout it has."""

    for sequences_directory in (root / "dataset" / "sequences", root / "sequences"):
        if sequences_directory.is_dir():
            return open_semantic_kitti_dataset(sequences_directory)
    if (root / "train").is_dir():
        return open_default_dataset(root)
    raise InputError(
        f"{root} is not a data set. Pass a directory with dataset/sequences/NN/velodyne (SemanticKITTI), "
        "or with train/SCENE/coord.npy and segment.npy, and the same under val."
    )
