"""Each run group's scores and costs over its seeds, and their changes from its reference group."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..runs.base import Run, Task, describe_divergence
from ..runs.metrics import compute_class_mean
from ..runs.scores import CheckpointKind, ScoreKey, Stage
from ..utils.errors import InputError, check_options
from .estimates import Estimate, ValuesBySeed, estimate_change, estimate_mean
from .parent_runs import link_parent_runs
from .run_groups import Reference, RunGroup, group_runs, select_references
from .score_labels import format_score_key

PERCENT = 100


class Row(NamedTuple):
    """One quantity for every run group. None means that a group did not record it."""

    name: str
    values: list[Estimate | None]  # one per group
    changes: list[Estimate | None]  # one per group after the first, from its reference
    decimals: int  # to display


class CostRows(NamedTuple):
    parameter_count: Row
    step_time: Row
    inference_time: Row
    peak_memory: Row


@dataclass(frozen=True)
class Section:
    """The scores of one evaluation, in percent."""

    key: ScoreKey
    metric_rows: list[Row]  # the primary metric first
    class_rows: list[Row]
    absent_classes: list[str]  # those of `class_rows` that are known to have no true sample, and so score 0


@dataclass(frozen=True)
class Summary:
    """Everything that a report shows."""

    task: Task
    class_names: list[str]
    run_groups: list[RunGroup]  # baselines first
    references: dict[RunGroup, Reference]  # for each group after the first, in order
    sections: list[Section]  # the last checkpoint first, and test before validation
    costs: CostRows
    skipped_directories: dict[Path, str]  # unfinished and diverged runs, with the reasons of `open_runs`


def summarise_runs(runs: Sequence[Run], skipped_directories: dict[Path, str], classes: Sequence[str] | None) -> Summary:
    """Group and compare runs.

    Args:
        runs: At least one run. All must have the same classes, and a score key in common.
        skipped_directories: The omitted runs to mention, with their reasons.
        classes: The class names to show and average over, or None for all.

    Raises:
        InputError: If a run diverged, the runs are not comparable, or `classes` has an unknown name.
    """
    _check_runs(runs)
    class_names = runs[0].settings.class_names
    check_options(classes or [], class_names, "--classes")
    score_keys = _find_common_score_keys(runs)
    is_classification = all(run.settings.task is Task.CLASSIFICATION for run in runs)
    task = Task.CLASSIFICATION if is_classification else Task.SEGMENTATION
    run_groups = group_runs(link_parent_runs(runs))
    builder = _RowBuilder(run_groups, select_references(run_groups))
    sections = [_build_section(builder, runs, key, task, classes) for key in score_keys]
    costs = _build_cost_rows(builder, runs)
    return Summary(task, class_names, run_groups, builder.references, sections, costs, skipped_directories)


def _check_runs(runs: Sequence[Run]) -> None:
    for run in runs:
        if run.settings.class_names != runs[0].settings.class_names:
            raise InputError(f"{runs[0].directory} and {run.directory} have different classes. Report them separately.")
        if divergence := describe_divergence(run):
            raise InputError(f"{run.directory} {divergence}, so it has no valid score. Omit it, or train it again.")
        if not run.metrics.scores:
            raise InputError(f"{run.directory} has no score yet. Let it finish, or omit it.")


def _find_common_score_keys(runs: Sequence[Run]) -> list[ScoreKey]:
    keys = [key for key in runs[0].metrics.scores if all(key in run.metrics.scores for run in runs)]
    if not keys:
        listing = "".join(f"\n  {run.directory}: {format_score_key(key)}" for run in runs for key in run.metrics.scores)
        raise InputError(f"These runs have no kind of score in common. Report them separately.{listing}")
    return sorted(keys, key=lambda key: (key.checkpoint.kind is not CheckpointKind.LAST, key.stage is not Stage.TEST))


@dataclass(frozen=True)
class _RowBuilder:
    run_groups: list[RunGroup]
    references: dict[RunGroup, Reference]

    def build_row(self, name: str, values: Mapping[Run, float | None], scale: float, decimals: int = 1) -> Row:
        """Aggregate one value per run, multiplied by `scale`."""
        by_group = {group: _average_by_pairing_seed(group, values, scale) for group in self.run_groups}
        means = [estimate_mean(list(by_seed.values())) for by_seed in by_group.values()]
        changes = [
            estimate_change(by_group[group], by_group[reference.group]) for group, reference in self.references.items()
        ]
        has_large_value = any(mean and abs(mean.mean) > 100 for mean in means)
        return Row(name, means, changes, 0 if has_large_value else decimals)


def _average_by_pairing_seed(group: RunGroup, values: Mapping[Run, float | None], scale: float) -> ValuesBySeed:
    """Heads on the same trained baseline are not independent samples, so they count as one."""
    samples: dict[int | None, list[float]] = {}
    for entry in group.entries:
        if (value := values[entry.run]) is not None:
            samples.setdefault(entry.pairing_seed, []).append(value * scale)
    return {seed: statistics.fmean(seed_samples) for seed, seed_samples in samples.items()}


def _build_section(
    builder: _RowBuilder, runs: Sequence[Run], key: ScoreKey, task: Task, classes: Sequence[str] | None
) -> Section:
    scores = {run: run.metrics.scores[key] for run in runs}
    class_rows, class_indices, absent_classes = [], [], []
    for index, name in enumerate(runs[0].settings.class_names):
        if classes is None or name in classes:
            values = {run: score.per_class[index] for run, score in scores.items()}
            class_rows.append(builder.build_row(name, {run: value or 0.0 for run, value in values.items()}, PERCENT))
            class_indices.append(index)
            if None in values.values():
                absent_classes.append(name)
    if len(absent_classes) == len(class_indices):
        raise InputError("None of --classes occurs in the scored data.")
    means = {
        run: compute_class_mean([score.per_class[index] for index in class_indices]) for run, score in scores.items()
    }
    if task is Task.CLASSIFICATION:
        metric_rows = [
            builder.build_row(
                "Overall accuracy", {run: score.overall_accuracy for run, score in scores.items()}, PERCENT
            ),
            builder.build_row(f"Mean accuracy of {len(class_indices)} classes", means, PERCENT),
        ]
    else:
        metric_rows = [builder.build_row(f"mIoU of {len(class_indices)} classes", means, PERCENT)]
    return Section(key, metric_rows, class_rows, absent_classes)


def _build_cost_rows(builder: _RowBuilder, runs: Sequence[Run]) -> CostRows:
    costs = [(run, run.metrics.costs) for run in runs]
    return CostRows(
        builder.build_row(
            "Parameters trained (M)", {run: cost.parameter_count for run, cost in costs}, 1e-6, decimals=2
        ),
        builder.build_row("Step time (ms)", {run: cost.step_seconds for run, cost in costs}, 1e3),
        builder.build_row("Inference time (ms)", {run: cost.inference_seconds for run, cost in costs}, 1e3),
        builder.build_row("Peak memory (MB)", {run: cost.peak_memory for run, cost in costs}, 1e-6),
    )
