"""Finds the runs that were initialised from another run's checkpoint, such as a head on a trained baseline."""

from collections.abc import Sequence
from pathlib import Path

from ..runs.base import Run
from .entries import RunEntry, make_group_key

FINGERPRINT_KEY = "trained_with.files"  # `compare`'s hash of a run's initial checkpoint; up to 0.2.0, also of its data


def link_parent_runs(runs: Sequence[Run]) -> list[RunEntry]:
    """Return an entry for each run, with its parent if exactly one of `runs` contains its initial checkpoint."""
    return [_create_entry(run, runs) for run in runs]


def _create_entry(run: Run, runs: Sequence[Run]) -> RunEntry:
    checkpoint = run.settings.initial_checkpoint
    parents = [other for other in runs if checkpoint and other is not run and _contains_checkpoint(other, checkpoint)]
    if checkpoint is None or len(parents) != 1:
        return RunEntry(run, run.settings.options)
    # Heads on different seeds of one baseline form one group, so remove what depends on the parent's seed.
    options = {key: value for key, value in run.settings.options.items() if key != FINGERPRINT_KEY}
    options["weight"] = (checkpoint.name, make_group_key(parents[0].settings.options))
    return RunEntry(run, options, parents[0])


def _contains_checkpoint(run: Run, checkpoint: Path) -> bool:
    recorded_directory, directory = checkpoint.parent.parent, run.directory
    if recorded_directory.name == directory.resolve().name and run.has_unique_name and not recorded_directory.exists():
        return True  # the run was moved
    if recorded_directory.is_absolute():
        return recorded_directory.resolve() == directory.resolve()
    # The trainer's working directory is not recorded, so a relative path matches as a suffix.
    suffix = tuple(part for part in recorded_directory.parts if part != "..")
    candidates = (directory.absolute(), directory.resolve())
    return bool(suffix) and any(path.parts[-len(suffix) :] == suffix for path in candidates)
