"""The layout of the host's DefaultDataset: SPLIT/SCENE/KEY.npy. `prepare` adds a metadata file."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...utils.atomic import write_buffered
from ...utils.errors import InputError
from ...utils.versioned_json import check_class_columns, read_versioned_json, validate_fields
from ..classes import ClassMapping
from ..conventions import InputConventions, create_conventions
from ..scenes import ASSET_WIDTHS, IGNORE_INDEX, MAX_CLASSES, Dataset, Scene

FORMAT_VERSION = 2  # of the data sets and configs that `prepare` writes
METADATA_FILE = "dataset.json"
MAX_STRENGTH_SCENES = 64  # the training scenes that determine the intensity range of a data set without metadata


@dataclass(frozen=True)
class _Metadata:
    """The fields of METADATA_FILE that are read back."""

    class_names: list[str]
    class_codes: list[int]
    grid_size: float
    conventions: InputConventions = dataclasses.field(default_factory=InputConventions)  # absent in format 1

    def __post_init__(self) -> None:
        check_class_columns(self.class_names, class_codes=self.class_codes)


def open_default_dataset(root: Path) -> Dataset:
    """Open the scenes in root/train and root/val, with the assets that every scene has.

    Without a metadata file, each distinct non-negative label is a class.
    """
    train_directories, val_directories = (_list_scene_directories(root / split) for split in ("train", "val"))
    scene_directories = train_directories + val_directories
    asset_keys = [key for key in ASSET_WIDTHS if all((path / f"{key}.npy").exists() for path in scene_directories)]
    metadata_path = root / METADATA_FILE
    if metadata_path.exists():
        metadata = validate_fields(metadata_path, read_versioned_json(metadata_path, FORMAT_VERSION), _Metadata)
        class_names, class_codes, grid_size = metadata.class_names, metadata.class_codes, metadata.grid_size
        stored_labels, conventions, scale_strength = list(range(len(class_codes))), metadata.conventions, None
    else:
        class_codes = stored_labels = _collect_labels(root, scene_directories)
        class_names, grid_size = [f"class {code}" for code in class_codes], None
        sampled_directories = train_directories[:: len(train_directories) // MAX_STRENGTH_SCENES + 1]
        conventions = create_conventions(
            _read_array(path, "strength", 1) for path in sampled_directories if "strength" in asset_keys
        )
        scale_strength = conventions.scale_strength
    options = (stored_labels, asset_keys, scale_strength)
    return Dataset(
        description=f"scenes in {root}",
        train=[functools.partial(_read_scene, path, *options) for path in train_directories],
        val=[functools.partial(_read_scene, path, *options) for path in val_directories],
        class_names=class_names,
        class_codes=class_codes,
        features=get_feature_names(asset_keys),
        grid_size=grid_size,
        conventions=conventions,
    )


def get_feature_names(asset_keys: Sequence[str]) -> tuple[str, ...]:
    """Return a model's input features, in column order, for a data set with the assets `asset_keys`."""
    return ("relief", *asset_keys, "constant")


def write_scene(root: Path, split: str, scene_index: int, arrays: Mapping[str, np.ndarray]) -> None:
    """Write each of `arrays` as KEY.npy in a new scene directory of root/split."""
    scene_directory = root / split / f"{split}{scene_index:05}"
    scene_directory.mkdir(parents=True)
    for key, values in arrays.items():
        write_buffered(scene_directory / f"{key}.npy", functools.partial(np.save, arr=values))


def write_metadata(
    root: Path, source_paths: Sequence[Path], classes: ClassMapping, grid_size: float, conventions: InputConventions
) -> None:
    """Write the metadata file of the data set in `root`, which was prepared from `source_paths`."""
    metadata = dict(
        format_version=FORMAT_VERSION,
        files=[path.name for path in source_paths],
        grid_size=grid_size,
        class_names=classes.names,
        class_codes=[codes[0] for codes in classes.codes],
        merged_codes=classes.codes,
        conventions=dataclasses.asdict(conventions),
    )
    (root / METADATA_FILE).write_text(json.dumps(metadata, indent=1))


def _list_scene_directories(split_directory: Path) -> list[Path]:
    scene_directories = sorted(path for path in split_directory.glob("[!.]*") if path.is_dir())
    if not scene_directories:
        raise InputError(f"{split_directory} has no scenes. A scene is a directory with coord.npy and segment.npy.")
    return scene_directories


def _collect_labels(root: Path, scene_directories: Sequence[Path]) -> list[int]:
    labels = np.unique(np.concatenate([np.unique(_read_array(path, "segment", 1)) for path in scene_directories]))
    if not np.array_equal(labels, labels.round()) or not 1 <= (labels >= 0).sum() <= MAX_CLASSES:
        raise InputError(
            f"The segment.npy files in {root} must contain 1 to {MAX_CLASSES:,} distinct non-negative integers, "
            "and -1 for unlabelled points."
        )
    return labels[labels >= 0].astype(int).tolist()


def _read_scene(
    scene_directory: Path,
    stored_labels: Sequence[int],
    asset_keys: Sequence[str],
    scale_strength: Callable[[np.ndarray], np.ndarray] | None,
) -> Scene:
    """Read one scene.

    Args:
        scene_directory: The directory of its arrays.
        stored_labels: The value in segment.npy of each class index, in ascending order.
        asset_keys: The assets to read.
        scale_strength: Maps strength.npy to [0, 1]. None if `prepare` has scaled it.
    """
    labels = _read_array(scene_directory, "segment", 1)[:, 0]
    if (labels > stored_labels[-1]).any():
        raise InputError(f"{scene_directory} has the label {labels.max()}; expected at most {stored_labels[-1]}.")
    segment = np.where(labels < 0, IGNORE_INDEX, np.searchsorted(stored_labels, labels))
    assets = {key: _read_array(scene_directory, key, ASSET_WIDTHS[key]) for key in asset_keys}
    if "strength" in assets and scale_strength:
        assets["strength"] = scale_strength(assets["strength"].astype(np.float32))
    return Scene(str(scene_directory), _read_array(scene_directory, "coord", 3).astype(np.float64), segment, assets)


def _read_array(scene_directory: Path, key: str, width: int) -> np.ndarray:
    path = scene_directory / f"{key}.npy"
    try:
        values = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {error}. Write it again with numpy.save.") from error
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] != (width,) or values.dtype.kind not in "iuf":
        raise InputError(f"{path} must be a numeric [N, {width}] array, not {values.dtype} {list(values.shape)}.")
    return values
