"""Checks, before a command's work, that it will be able to write its outputs."""

import os
import tempfile
from pathlib import Path

from .errors import InputError

STAGING_PREFIX = ".partial-"  # of the temporary directories beside an output
PROBE_BYTES = 2**16


def check_writable_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` exists or can be created, and a file can be written in it.

    Nothing is left behind. A full disk, a read-only directory, an invalid name, and a file or dangling link in the
    path all fail.
    """
    for path in dict.fromkeys([directory, resolve_parent_references(directory)]):
        ancestor = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
        missing_names = [name for name in path.relative_to(ancestor).parts if name != ".."]
        try:
            with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=ancestor) as probe_directory:
                (probe_path := Path(probe_directory, *missing_names)).mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=probe_path, buffering=0) as file:
                    file.write(bytes(PROBE_BYTES))
        except OSError as error:
            cause = error.strerror if ancestor.is_dir() else f"{ancestor} is not a directory"
            raise InputError(f"Cannot write to {directory}: {cause}.") from error


def check_writable_file(path: Path) -> None:
    """Raise `InputError` unless the file `path` can be created or replaced, as `check_writable_directory` does."""
    check_writable_directory(path.parent if os.path.exists(resolve_parent_references(path)) else path)


def resolve_parent_references(path: Path) -> Path:
    """Resolve a path with '..', whose parents may be absent. Any other stays as the user typed it, for messages.

    d/new/../a does not exist while d/new is absent, but names d/a once the parent directories are created.
    """
    return Path(os.path.realpath(path)) if ".." in path.parts else path
