"""The lock that admits one trainer to a run directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ...utils.errors import InputError
from ..pointcept.layout import LOCK_FILE


@contextlib.contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Hold the lock until the block or the process ends. Raises `InputError` at once if it is held already."""
    lock = FileLock(run_directory / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another process is training {run_directory}. Wait for it, or stop it.") from error
    try:
        yield
    finally:
        lock.release()
