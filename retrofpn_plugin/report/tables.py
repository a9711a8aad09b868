"""Formats a summary as tables of text, which the terminal, Markdown and HTML reports share."""

from typing import NamedTuple

from ..runs.base import Task
from .estimates import Estimate
from .run_groups import Reference, RunGroup
from .score_labels import format_score_key
from .summary import Row, Section, Summary

MIN_SEED_COUNT = 3  # for a confidence interval
MAX_TERMINAL_GROUP_COUNT = 3  # with a column for each


class Table(NamedTuple):
    title: str
    findings: list[str]  # one sentence per compared group on the primary metric, then what the scores omit
    headings: list[str]
    rows: list[list[str]]


def build_tables(summary: Summary) -> list[Table]:
    """Return a table for each section, then the cost table. Each has a column per run group and per change."""
    change_headings = [f"Change, {group.name}" for group in summary.references]
    headings = [*_format_group_headings(summary), *(["Change"] if len(change_headings) == 1 else change_headings)]
    tables = [
        Table(
            format_score_key(section.key),
            _format_findings(section, summary),
            ["%", *headings],
            [_format_row(row) for row in section.metric_rows + section.class_rows],
        )
        for section in summary.sections
    ]
    return [*tables, Table("Cost", [], ["", *headings], [_format_row(row) for row in summary.costs])]


def exceeds_terminal_width(summary: Summary) -> bool:
    """Whether `build_terminal_tables` returns only an overview."""
    return len(summary.run_groups) > MAX_TERMINAL_GROUP_COUNT


def build_terminal_tables(summary: Summary) -> list[Table]:
    """Return the primary score table and the cost table, or one overview if there are too many run groups."""
    if exceeds_terminal_width(summary):
        return [_build_overview_table(summary)]
    tables = build_tables(summary)
    # A classifier's scores are shown both with and without voting.
    return tables if summary.task is Task.CLASSIFICATION else [tables[0], tables[-1]]


def format_change(change: Estimate | None) -> str:
    """Describe a change in percentage points, and whether it is statistically significant."""
    if change is None:
        return "no difference can be given"
    if not change.seed_count:
        return f"{change.mean:+.1f} points, with no seed in common: train with the baseline's seeds to get an interval"
    amount = f"{change.mean:+.1f} points over {change.seed_count} paired seed{'s' * (change.seed_count > 1)}"
    interval = change.compute_confidence_interval()
    if interval is None or change.seed_count < MIN_SEED_COUNT:
        return f"{amount}: too few seeds to tell (use {MIN_SEED_COUNT} or more)"
    low, high = interval
    conclusion = "a gain" if low > 0 else "a loss" if high < 0 else "too few seeds to tell this from no change"
    return f"{amount}, 95% interval {low:+.1f} to {high:+.1f}: {conclusion}"


def _build_overview_table(summary: Summary) -> Table:
    """Return a row for each run group, with its primary metric and step time."""
    section, step_time = summary.sections[0], summary.costs.step_time
    metric = section.metric_rows[0]
    columns = [
        _format_group_headings(summary),
        _format_values(metric),
        ["", *_format_changes(metric)],
        _format_values(step_time),
    ]
    rows = [list(row) for row in zip(*columns, strict=True)]
    headings = ["", f"{metric.name} (%)", "Change", step_time.name]
    return Table(format_score_key(section.key), _format_findings(section, summary), headings, rows)


def _format_group_headings(summary: Summary) -> list[str]:
    return [f"{group.name}, n = {len({entry.pairing_seed for entry in group.entries})}" for group in summary.run_groups]


def _format_findings(section: Section, summary: Summary) -> list[str]:
    metric = section.metric_rows[0]
    findings = [
        f"{metric.name}, {_format_comparison(group, reference)}: {format_change(change)}."
        for (group, reference), change in zip(summary.references.items(), metric.changes, strict=True)
    ]
    if section.absent_classes:
        findings.append(f"Absent from the scored data, and counted as 0: {', '.join(section.absent_classes)}.")
    if section is summary.sections[0]:
        findings += [f"Skipped {path}, which {reason}." for path, reason in summary.skipped_directories.items()]
    return findings


def _format_comparison(group: RunGroup, reference: Reference) -> str:
    text = f"{group.name} against {reference.group.name}"
    if reference.differing_keys:
        text += f", which differs also in {', '.join(reference.differing_keys)}"
    return text


def _format_row(row: Row) -> list[str]:
    return [row.name, *_format_values(row), *_format_changes(row)]


def _format_values(row: Row) -> list[str]:
    return [_format_estimate(value, row.decimals) for value in row.values]


def _format_changes(row: Row) -> list[str]:
    return [_format_estimate(change, row.decimals, sign="+") for change in row.changes]


def _format_estimate(estimate: Estimate | None, decimals: int, sign: str = "") -> str:
    if estimate is None:
        return "n/a"
    text = f"{estimate.mean:{sign}.{decimals}f}"
    if estimate.standard_deviation is not None:
        text += f" ± {estimate.standard_deviation:.{decimals}f}"
    return text
