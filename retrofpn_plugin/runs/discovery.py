"""Finds run directories and opens them. Only this module distinguishes the implementations of `Run`."""

from collections.abc import Sequence
from pathlib import Path

from ..utils.errors import InputError
from .base import Run, describe_divergence
from .pointcept.layout import CONFIG_FILE
from .pointcept.run import PointceptRun
from .records import RECORD_FILE
from .standalone_run import StandaloneRun

_RUN_CLASSES: dict[str, type[Run]] = {RECORD_FILE: StandaloneRun, CONFIG_FILE: PointceptRun}


def open_run(directory: Path) -> Run:
    """Return the run in `directory`, without reading its files. Raises `InputError` if it is not a run."""
    if run_class := _find_run_class(directory):
        return run_class(directory)
    if run_directories := _find_run_directories(directory):
        raise InputError(f"{directory} is a directory of runs. Give one of them, such as {run_directories[-1]}.")
    raise InputError(
        f"{directory} is not a run: it has neither Pointcept's {CONFIG_FILE} nor the demo's {RECORD_FILE}."
    )


def open_runs(paths: Sequence[Path]) -> tuple[list[Run], dict[Path, str]]:
    """Open several runs.

    Args:
        paths: Each is a run, which is included even if unfinished, or a directory of runs.

    Returns:
        The distinct runs, at least one, and the unfinished or diverged runs that were skipped in directories of
        runs, each with its reason as a verb phrase.
    """
    runs: dict[Path, Run] = {}
    skipped_directories = {}
    for path in paths:
        if _find_run_class(path) or not (run_directories := _find_run_directories(path)):
            runs[path.resolve()] = open_run(path)
            continue
        for run in map(open_run, run_directories):
            if divergence := describe_divergence(run):
                skipped_directories[run.directory] = divergence
            elif run.is_finished:
                runs[run.directory.resolve()] = run
            else:
                skipped_directories[run.directory] = "has not finished"
    if not runs:
        listing = "".join(f"\n  {directory} {reason}" for directory, reason in skipped_directories.items())
        raise InputError(f"None of the runs has finished with a score:{listing}")
    return list(runs.values()), skipped_directories


def _find_run_class(directory: Path) -> type[Run] | None:
    return next((run_class for name, run_class in _RUN_CLASSES.items() if (directory / name).is_file()), None)


def _find_run_directories(directory: Path) -> list[Path]:
    """Return the runs one level below `directory`, or else two levels below, as with one demo per seed."""
    children = sorted(filter(_find_run_class, directory.glob("[!.]*")))
    return children or sorted(filter(_find_run_class, directory.glob("[!.]*/[!.]*")))
