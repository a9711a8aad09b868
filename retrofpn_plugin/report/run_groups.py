"""Groups the runs that differ only by seed, names the groups, and selects each group's reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..runs.base import ModelKind
from ..utils.errors import InputError
from .entries import RunEntry
from .parent_runs import FINGERPRINT_KEY

# Prefixes of option keys.
HEAD_SWITCH_KEYS = ("model.type", "custom_imports")  # these differ between any head and its baseline
HEAD_OPTION_KEYS = ("model.retro.", "model.level_weights", "model.freeze_backbone")
ENVIRONMENT_KEYS = "trained_with."  # only `compare` records these
MAX_OPTION_LABEL_LENGTH = 40


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Runs with equal options. Groups compare and hash by identity."""

    name: str
    entries: list[RunEntry]


class Reference(NamedTuple):
    """The group that another is compared with."""

    group: RunGroup
    differing_keys: list[str]  # the options that differ, other than those that add the head


def group_runs(entries: Sequence[RunEntry]) -> list[RunGroup]:
    """Return the groups with baselines first, then by schedule length. Raises `InputError` for a duplicate run."""
    entries_by_key: dict[str, list[RunEntry]] = {}
    for entry in sorted(entries, key=lambda entry: (not _is_baseline(entry), _get_schedule_length(entry))):
        members = entries_by_key.setdefault(entry.group_key, [])
        if duplicate := next((other for other in members if _get_seeds(other) == _get_seeds(entry)), None):
            raise InputError(
                f"{duplicate.run.directory} and {entry.run.directory} have the same settings and seed. "
                "Give one of them."
            )
        members.append(entry)
    names = _name_groups([members[0] for members in entries_by_key.values()])
    return [RunGroup(names[members[0]], members) for members in entries_by_key.values()]


def _is_baseline(entry: RunEntry) -> bool:
    return entry.run.settings.model_kind is ModelKind.BASELINE


def _get_seeds(entry: RunEntry) -> tuple[int | None, int | None]:
    return entry.run.settings.seed, entry.pairing_seed


def _get_schedule_length(entry: RunEntry) -> int:
    length = entry.options.get("epoch", entry.options.get("steps"))
    return length if isinstance(length, int) else 0


def _name_groups(representatives: Sequence[RunEntry]) -> dict[RunEntry, str]:
    """Name each group, given as one entry, by its model and by what distinguishes it from that model's other groups."""
    names = {}
    for model_kind in ModelKind:
        same_model_entries = [entry for entry in representatives if entry.run.settings.model_kind is model_kind]
        labels = _label_by_options(same_model_entries) or _label_by_directory(same_model_entries)
        for entry, label in zip(same_model_entries, labels, strict=True):
            names[entry] = f"{model_kind.value} ({label})" if label else model_kind.value
    return names


def _label_by_directory(entries: Sequence[RunEntry]) -> list[str]:
    directories = [entry.run.directory for entry in entries]
    names = [directory.name for directory in directories]
    return [directory.name if names.count(directory.name) == 1 else str(directory) for directory in directories]


def _label_by_options(entries: Sequence[RunEntry]) -> list[str] | None:
    """Return a distinct label for each entry, made of a few short options, or None if there are no such options."""
    labels: list[tuple[str, ...]] = [()] * len(entries)
    keys = {key for entry in entries for key in entry.options if not key.startswith((ENVIRONMENT_KEYS, "weight"))}
    for key in sorted(keys, key=_get_label_priority):
        values = (entry.options.get(key) for entry in entries)
        suffixes = [() if value is None else (f"{key.rpartition('.')[2]}={value}",) for value in values]
        extended_labels = [label + suffix for label, suffix in zip(labels, suffixes, strict=True)]
        if key.startswith(HEAD_OPTION_KEYS):
            # Include every head option that varies: omitting one could give an ablation the name of another.
            is_informative = len(set(suffixes)) > 1
        else:
            is_informative = len(set(extended_labels)) > len(set(labels))
        if is_informative and all(len("".join(suffix)) <= MAX_OPTION_LABEL_LENGTH for suffix in suffixes):
            labels = extended_labels
    joined_labels = [", ".join(label) for label in labels]
    return joined_labels if len(set(joined_labels)) == len(entries) else None


def _get_label_priority(key: str) -> tuple[bool, bool, int, str]:
    """Sort an option before those that follow from it: a type before its arguments, `epoch` before data.train.loop."""
    return not key.startswith(HEAD_OPTION_KEYS), not key.endswith(".type"), key.count("."), key


def select_references(groups: Sequence[RunGroup]) -> dict[RunGroup, Reference]:
    """Return the reference of each group after the first.

    It is the group of the parent run, or else the most similar earlier baseline, or else the first group.
    """
    references = {}
    for index, group in enumerate(groups[1:], start=1):
        parent = group.entries[0].parent
        parent_groups = [other for other in groups if any(entry.run is parent for entry in other.entries)]
        baselines = [other for other in reversed(groups[:index]) if _is_baseline(other.entries[0])]
        candidates = [
            Reference(other, _find_differing_keys(group, other)) for other in parent_groups or baselines or groups[:1]
        ]
        references[group] = min(candidates, key=lambda reference: len(reference.differing_keys))
    return references


def _find_differing_keys(group: RunGroup, other_group: RunGroup) -> list[str]:
    options, other_options = group.entries[0].options, other_group.entries[0].options
    keys = {key for key in options | other_options if options.get(key) != other_options.get(key)}
    keys -= {key for key in keys if key.startswith(HEAD_SWITCH_KEYS)}
    keys -= {key for key in options.keys() ^ other_options.keys() if key.startswith(ENVIRONMENT_KEYS)}
    if "weight" in keys:
        keys.discard(FINGERPRINT_KEY)
    return sorted(keys)
