"""Renders a summary as Markdown, CSV or JSON. The field names are a stored format, in which `arm` is a run group."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..runs.scores import ScoreKey
from .score_labels import format_checkpoint
from .summary import Row, Summary
from .tables import build_tables


def render_markdown(summary: Summary) -> str:
    """Return every table with its findings."""
    blocks = ["Mean ± standard deviation over seeds. Changes are paired by seed."]
    for table in build_tables(summary):
        delimiter_row = "|---" + "|--:" * (len(table.headings) - 1) + "|"
        lines = [_format_markdown_row(table.headings), delimiter_row, *map(_format_markdown_row, table.rows)]
        blocks += [f"## {_escape_markdown(table.title)}", *map(_escape_markdown, table.findings), "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def render_csv(summary: Summary) -> str:
    """Return a header and one line per quantity and run group."""
    records, buffer = list(_generate_records(summary)), io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(records[0])
    writer.writerows(map(_escape_formula, record.values()) for record in records)
    return "\ufeff" + buffer.getvalue()  # the byte order mark makes Excel read UTF-8


def render_json(summary: Summary) -> str:
    """Return an object with `runs` by group, `findings`, and the CSV's records as `figures`."""
    runs = {
        group.name: [dict(folder=str(entry.run.directory), seed=entry.run.settings.seed) for entry in group.entries]
        for group in summary.run_groups
    }
    findings = [f"{table.title}. {finding}" for table in build_tables(summary) for finding in table.findings]
    return json.dumps(dict(runs=runs, findings=findings, figures=list(_generate_records(summary))), indent=1)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.splitlines()))


def _format_markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(map(_escape_markdown, cells)) + " |"


def _escape_formula(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def _generate_records(summary: Summary) -> Iterator[dict[str, Any]]:
    for section in summary.sections:
        yield from _generate_row_records(summary, "score", section.key, section.metric_rows)
        yield from _generate_row_records(summary, "class", section.key, section.class_rows)
    yield from _generate_row_records(summary, "cost", None, summary.costs)


def _generate_row_records(
    summary: Summary, category: str, key: ScoreKey | None, rows: Iterable[Row]
) -> Iterator[dict[str, Any]]:
    for row in rows:
        for group, value, change in zip(summary.run_groups, row.values, [None, *row.changes], strict=True):
            change_low, change_high = (change and change.compute_confidence_interval()) or (None, None)
            reference = summary.references.get(group)
            yield dict(
                group=category,
                name=row.name,
                arm=group.name,
                mean=value and value.mean,
                spread=value and value.standard_deviation,
                seeds=value and value.seed_count,
                change=change and change.mean,
                change_low=change_low,
                change_high=change_high,
                paired_seeds=change and change.seed_count,
                stage=key and key.stage.value,
                protocol=key and key.protocol.value,
                data=key and key.data,
                checkpoint=key and format_checkpoint(key.checkpoint),
                reference=reference and reference.group.name,
            )
