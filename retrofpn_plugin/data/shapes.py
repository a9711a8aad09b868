"""Shape classification data: ModelNet's files and PCT's point dropout, shared by the host and the demo."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..utils.errors import InputError


class Shapes(NamedTuple):
    """S labelled shapes of N points each."""

    points: np.ndarray  # [S, N, 3] float32
    category: np.ndarray  # [S] int64 indices into `names`
    names: list[str]

    def select_classes(self, class_names: Sequence[str] | None) -> "Shapes":
        """Return the shapes of `class_names`, with `category` indexing that list. None selects all classes."""
        if class_names is None:
            return self
        if unknown_names := [name for name in class_names if name not in self.names]:
            raise InputError(f"The data has no class {unknown_names[0]!r}. Its classes are {', '.join(self.names)}.")
        new_index = np.array([class_names.index(name) if name in class_names else -1 for name in self.names])
        category = new_index[self.category]
        return Shapes(self.points[category >= 0], category[category >= 0], list(class_names))


def read_modelnet_hdf5(root: Path, split: str) -> Shapes:
    """Read the "train" or "test" `split` from the directory `root`, in the modelnet40_ply_hdf5_2048 layout."""
    import h5py

    paths = sorted(root.glob(f"ply_data_{split}*.h5"))
    if not paths:
        raise InputError(f"{root} has no ply_data_{split}*.h5. Pass the directory modelnet40_ply_hdf5_2048.")
    class_names = _read_name_list(root / "shape_names.txt")
    points, categories = [], []
    for path in paths:
        try:
            with h5py.File(path) as file:
                points.append(file["data"][..., :3].astype(np.float32))
                categories.append(file["label"][:].astype(np.int64).ravel())
        except (OSError, KeyError) as error:
            raise InputError(f"Cannot read {path}: {error}. Download it again.") from error
        if not np.isin(categories[-1], range(len(class_names))).all():
            raise InputError(f"{path} has labels outside the {len(class_names)} classes of shape_names.txt.")
    return Shapes(np.concatenate(points), np.concatenate(categories), class_names)


def read_modelnet_text(root: Path, split: str, point_count: int) -> Shapes:
    """Read the first `point_count` points of each shape of `split`, in the modelnet40_normal_resampled layout."""
    shape_ids = {name: _read_name_list(root / f"modelnet40_{name}.txt") for name in ("train", "test")}
    class_by_id = {shape_id: shape_id.rpartition("_")[0] for ids in shape_ids.values() for shape_id in ids}
    class_names = sorted(set(class_by_id.values()))
    points = []
    for shape_id in shape_ids[split]:
        path = root / class_by_id[shape_id] / f"{shape_id}.txt"
        try:
            coord = np.loadtxt(path, np.float32, delimiter=",", usecols=(0, 1, 2), max_rows=point_count, ndmin=2)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        check_point_count(str(path), len(coord), point_count)
        points.append(coord)
    category = np.array([class_names.index(class_by_id[shape_id]) for shape_id in shape_ids[split]])
    return Shapes(np.stack(points), category, class_names)


def check_point_count(name: str, point_count: int, required_count: int) -> None:
    """Raise InputError if the shape `name` has fewer than `required_count` points."""
    if point_count < required_count:
        raise InputError(f"{name} has {point_count} points, and {required_count} are required. Is its file truncated?")


def sample_dropout_rows(point_count: int, max_ratio: float, generator: np.random.Generator) -> np.ndarray:
    """Return [point_count] row indices: the identity, with a fraction drawn from [0, `max_ratio`) set to 0."""
    is_dropped = generator.random(point_count) < generator.uniform(0, max_ratio)
    return np.where(is_dropped, 0, np.arange(point_count))


def _read_name_list(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"{path} is missing. It is distributed with the data set.")
    return path.read_text(encoding="utf-8-sig").split()
