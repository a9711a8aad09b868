"""Compares runs, and writes the report file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..report.summary import Summary, summarise_runs
from ..report.text_formats import render_csv, render_json, render_markdown
from ..runs.discovery import open_runs
from ..runs.records import RECORD_FILE
from ..utils.atomic import stage_output
from ..utils.errors import InputError
from ..utils.outputs import check_writable_file, resolve_parent_references


def _render_html(summary: Summary) -> str:
    from ..report.page import render_html  # needs the optional extra

    return render_html(summary)


RENDERERS = {
    ".html": _render_html,
    ".htm": _render_html,
    ".md": render_markdown,
    ".csv": render_csv,
    ".json": render_json,
}
RESERVED_NAMES = (RECORD_FILE, "dataset.json")
# Matches the start of a report in any format, or an empty file. Only such a file may be overwritten.
REPORT_SIGNATURE = re.compile(
    r'<!doctype html>.*\n  \.finding \{|Mean ± standard deviation over seeds\.|group,name,arm,|\{\n "runs": \{|\Z',
    re.DOTALL,
)


def write_report(paths: Sequence[Path], out: Path | None, classes: Sequence[str] | None) -> Summary:
    """Summarise runs, and optionally write the report.

    Args:
        paths: Runs, or directories of runs.
        out: The file to write, in the format of its suffix, or None. It may replace only an earlier report.
        classes: The class names to show and average over, or None for all.

    Returns:
        The summary.
    """
    if out:
        _check_output_path(out)
    runs, skipped_directories = open_runs(paths)
    summary = summarise_runs(runs, skipped_directories, classes)
    if out:
        text = RENDERERS[out.suffix.lower()](summary)
        with stage_output(out, overwrite=True) as path:
            path.write_text(text, encoding="utf-8", newline="")
    return summary


def _check_output_path(path: Path) -> None:
    if path.suffix.lower() not in RENDERERS:
        raise InputError(f"{path} must end in one of {', '.join(RENDERERS)}.")
    if path.name in RESERVED_NAMES:
        raise InputError(f"The name {path.name} is reserved for runs and data sets. Give another --out.")
    if os.path.exists(target := resolve_parent_references(path)) and not (target.is_file() and _is_report(target)):
        raise InputError(f"{path} already exists, and is not a report. Give another --out, or move it away.")
    check_writable_file(path)


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return REPORT_SIGNATURE.match(file.read(2**16)) is not None
