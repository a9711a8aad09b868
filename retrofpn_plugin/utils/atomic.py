"""Atomic writes: an output appears under its final name complete, or not at all."""

import contextlib
import hashlib
import io
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from .errors import InputError
from .outputs import STAGING_PREFIX, check_writable_directory, resolve_parent_references

LOCK_FILE = ".lock"
PENDING_DIRECTORY = ".retrofpn-results"


class WriteError(OSError):
    """A failed write. `filename` is the final path, not the staging path."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}"


class OutputExistsError(InputError):
    """A complete output was not published, because its final path exists."""


def refuse_existing(*paths: Path) -> None:
    """Raise InputError if any of `paths` exists, even as a dangling symbolic link."""
    for path in paths:
        if os.path.lexists(path) or os.path.lexists(resolve_parent_references(path.parent) / path.name):
            raise InputError(f"{path} already exists. Pass a different --out, or move it.")


def check_output_directory(directory: Path) -> None:
    """Raise InputError unless `stage_directory` could write `directory`. An interrupted save is completed first."""
    target = resolve_parent_references(directory)
    if not os.path.isdir(target):
        refuse_existing(target)
    elif publish_pending_outputs(target):
        raise InputError(f"An earlier command was interrupted while saving to {directory}. Its output is now complete.")
    elif any(not path.name.startswith(STAGING_PREFIX) for path in target.iterdir()):
        raise InputError(f"{directory} already exists, and is not empty. Pass a different --out, or move it.")
    check_writable_directory(target)


@contextlib.contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Write the contents of a new or empty directory, which appear only if the block succeeds.

    An existing directory is filled, not replaced: it may be a mount point, a link's target or a working directory.

    Yields:
        An empty directory in which the caller creates the contents.
    """
    target = resolve_parent_references(directory)
    with stage_outputs(target) if target.is_dir() else stage_output(target) as staging_path:
        staging_path.mkdir(exist_ok=True)
        yield staging_path


@contextlib.contextmanager
def stage_output(target: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Write a file or directory in a hidden staging directory, and move it to `target` if the block succeeds.

    Args:
        target: The final path. Missing parent directories are created.
        overwrite: Whether to replace a file at `target`. If false, only an empty directory can be replaced, and only
            by a directory.

    Yields:
        The path at which the caller creates the file or directory. It has the name of `target`.

    Raises:
        OutputExistsError: `overwrite` is false, and `target` exists when the block ends.
        WriteError: The block or the move raised an OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{STAGING_PREFIX}{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}-"
    _remove_stale_staging_directories(target.parent, prefix)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as staging_directory,
            FileLock(Path(staging_directory, LOCK_FILE)),
        ):
            staging_path = Path(staging_directory, target.name)
            yield staging_path
            if overwrite:
                os.replace(staging_path, target)
            elif not _move_if_absent(staging_path, target):
                raise OutputExistsError(
                    f"{target} was created while this command ran, and is unchanged. The command's own output was "
                    "not saved. Repeat it with a different --out, or move that path."
                )
    except OSError as error:  # its filename is the staging path, or None
        if isinstance(error, WriteError) and prefix not in error.filename:
            raise  # from a nested stage_output with an unrelated target
        raise WriteError(error.errno, error.strerror or str(error), str(target)) from error


@contextlib.contextmanager
def stage_outputs(directory: Path) -> Iterator[Path]:
    """Write several outputs, and move them into `directory` only when all are complete. No file is replaced.

    If the process is killed between the moves, `publish_pending_outputs` completes them.

    Yields:
        An empty directory in which the caller creates the outputs.
    """
    with stage_output(directory / PENDING_DIRECTORY) as staging_path:
        staging_path.mkdir()
        yield staging_path
    publish_pending_outputs(directory)


def publish_pending_outputs(directory: Path) -> bool:
    """Move the complete outputs that `stage_outputs` left pending into `directory`.

    Returns:
        Whether any outputs were pending.

    Raises:
        OutputExistsError: An output's final path exists. That output and the remaining ones stay pending.
    """
    pending_directory = directory / PENDING_DIRECTORY
    if not pending_directory.is_dir():
        return False
    for source in sorted(pending_directory.iterdir()):
        target = directory / source.name
        if not _move_if_absent(source, target):
            raise OutputExistsError(
                f"Cannot move the complete output {source} to {target}, which exists. Move one of them."
            )
    pending_directory.rmdir()
    return True


def write_buffered(path: Path, save: Callable[[io.BytesIO], object]) -> None:
    """Call `save` on an in-memory buffer, then write the buffer to `path`.

    On a full disk torch.save raises no OSError, and numpy.save ignores a failure to flush the last bytes.
    """
    buffer = io.BytesIO()
    save(buffer)
    path.write_bytes(buffer.getbuffer())


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return (size, modification time in ns), which a write changes and a rename does not."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def rename_to_backup(path: Path) -> Path:
    """Rename `path` to the first unused name of NAME-1, NAME-2, ..., and return the new path."""
    candidates = (path.with_name(f"{path.name}-{index}") for index in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def _move_if_absent(source: Path, target: Path) -> bool:
    """Move `source` to `target` on the same file system, or return False if `target` exists.

    The file system makes the existence check, so a file that another process has just created is not replaced.
    """
    move = _move_directory_exclusively if source.is_dir() else _move_file_exclusively
    try:
        move(source, target)
    except FileExistsError:
        return False
    return True


def _move_file_exclusively(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        # Both are the same file if an earlier process was killed between link and unlink.
        if target.is_symlink() or not source.samefile(target):
            raise
    except OSError:  # no hard links, as on FAT, exFAT and many network file systems
        _rename_file_exclusively(source, target)
        return
    source.unlink()


def _rename_file_exclusively(source: Path, target: Path) -> None:
    if sys.platform == "win32":
        os.rename(source, target)  # raises FileExistsError on Windows
        return
    # POSIX rename replaces its target, so reserve the name with O_EXCL, and replace only that empty placeholder.
    target.touch(exist_ok=False)
    try:
        os.replace(source, target)
    except OSError:
        target.unlink()
        raise


def _move_directory_exclusively(source: Path, target: Path) -> None:
    """Renaming a directory replaces at most an empty directory, which Windows requires to be removed first."""
    if not target.is_symlink():
        with contextlib.suppress(OSError):
            target.rmdir()
    try:
        os.rename(source, target)
    except OSError as error:  # EEXIST, ENOTEMPTY or ENOTDIR, depending on the platform and on the target's type
        if os.path.lexists(target):
            raise FileExistsError(target) from error
        raise


def _remove_stale_staging_directories(parent: Path, prefix: str) -> None:
    """Remove the staging directories of killed processes. A running writer holds its directory's lock."""
    for lock_path in parent.glob(f"{prefix}*/{LOCK_FILE}"):
        # OSError: the lock is held, or the directory belongs to another user.
        with contextlib.suppress(OSError), FileLock(lock_path, timeout=0):
            shutil.rmtree(lock_path.parent)
