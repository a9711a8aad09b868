"""Hashes the data, weights and code of a run, so that it is reused only if they are unchanged."""

import hashlib
import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.atomic import get_file_signature
from ...utils.errors import InputError
from ..pointcept.layout import SETTINGS_FILE, TRAIN_LOG_FILE
from ..records import RECORD_FILE

DATA_SUFFIXES = (".npy", ".npz", ".bin", ".label", ".pkl", ".pth", ".h5", ".hdf5")
MAX_CONTENT_BYTES = 2**31  # a few seconds of hashing; larger inputs are identified by sizes and modification times
_CHUNK_BYTES = 2**20
_RUN_MARKERS = {TRAIN_LOG_FILE, SETTINGS_FILE, RECORD_FILE}
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def compute_data_fingerprint(checkout: Path, data_config: Any) -> str:
    """Hash the files that a config's data sets read.

    Args:
        checkout: Pointcept's root, against which relative paths are resolved.
        data_config: The config's `data`. Each data set in it, at any depth, contributes the data files below its
            `data_root`, and the files that its other arguments name, such as a `split` list or `la_file`.

    Returns:
        16 hexadecimal digits.

    Raises:
        InputError: If a `data_root` does not exist.
    """
    paths = set()
    for dataset in _find_datasets(data_config):
        paths.add(root := _resolve_input(checkout, dataset["data_root"]))
        names = [name for value in dataset.values() for name in (value if isinstance(value, list | tuple) else [value])]
        candidates = (base / name for name in names if isinstance(name, str) for base in (root, checkout))
        paths.update(filter(os.path.isfile, candidates))
    return _hash_files(sorted(paths), DATA_SUFFIXES)


def compute_weight_fingerprint(checkout: Path, weight: str | None) -> str | None:
    """Hash the initial checkpoint `weight`, or return None if there is none. Raises `InputError` if it is missing."""
    return _hash_files([_resolve_input(checkout, weight)], ()) if weight else None


def compute_code_fingerprint(checkout: Path, imports: Sequence[str]) -> str:
    """Hash the Python source of this package, of Pointcept in `checkout`, and of the modules named in `imports`.

    A version number does not identify the code of an editable install or of a git checkout.
    """
    paths = [_PACKAGE_DIRECTORY, checkout / "pointcept", checkout / "tools" / "train.py"]
    for name in imports:
        if name.partition(".")[0] != "retrofpn_plugin":
            module = importlib.import_module(name)
            paths += map(Path, getattr(module, "__path__", [module.__file__]))
    return _hash_files(paths, (".py",))


def _resolve_input(checkout: Path, name: str) -> Path:
    if not (path := checkout / name).exists():
        raise InputError(f"The config reads {path}, which does not exist. Relative paths start at the checkout.")
    return path


def _hash_files(paths: Iterable[Path], suffixes: tuple[str, ...]) -> str:
    """Hash each file in `paths`, and the files with `suffixes` below each directory, with their relative names."""
    files = [
        (file, file.relative_to(path).as_posix(), get_file_signature(file))
        for path in paths
        for file in ([path] if path.is_file() else sorted(_find_files(path, suffixes)))
    ]
    reads_content = sum(size for _, _, (size, _) in files) <= MAX_CONTENT_BYTES
    digest = hashlib.sha256()
    for file, name, (size, modification_time) in files:
        digest.update(ascii((name, size, None if reads_content else modification_time)).encode())
        if reads_content:
            with file.open("rb") as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    digest.update(chunk)
    return digest.hexdigest()[:16]


def _find_files(root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files with `suffixes`, except hidden ones. A search for data also skips the runs below `root`."""
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        is_run = suffixes == DATA_SUFFIXES and Path(directory) != root and not _RUN_MARKERS.isdisjoint(names)
        subdirectories[:] = [name for name in subdirectories if not (is_run or name.startswith("."))]
        if not is_run:
            yield from (Path(directory, name) for name in names if name.endswith(suffixes) and name[0] != ".")


def _find_datasets(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        if "data_root" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_datasets(item)
