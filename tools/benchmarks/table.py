"""Formatting measurements as table rows."""

import sys
from collections.abc import Callable, Mapping

Row = tuple[str, ...]  # workload, our value, peer name, peer value, ratio, target
Formatter = Callable[[float], str]


def format_milliseconds(seconds: float) -> str:
    """Format a duration, with two decimal places below 10 ms."""
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 0}f} ms"


def format_megabytes(byte_count: float) -> str:
    """Format a size in units of 10**6 bytes."""
    return f"{byte_count / 1e6:,.0f} MB"


def make_improvement_row(
    workload: str, values: Mapping[str, float], min_ratio: float, format_value: Formatter = format_milliseconds
) -> Row:
    """Compare our measurement with the best peer's.

    Args:
        workload: The row's label.
        values: The time or memory of each implementation. Every key except "ours" is a peer.
        min_ratio: The target for the lowest peer value divided by ours.
        format_value: Formats a measurement with its unit.
    """
    peer_values = {name: value for name, value in values.items() if name != "ours"}
    if not peer_values:
        return workload, format_value(values["ours"]), "none installed", "", "", ""
    peer_name = min(peer_values, key=peer_values.__getitem__)
    ratio = peer_values[peer_name] / values["ours"]
    target = _format_target(f"{min_ratio:g}x", ratio >= min_ratio)
    return workload, format_value(values["ours"]), peer_name, format_value(values[peer_name]), f"{ratio:.1f}x", target


def make_overhead_row(
    workload: str,
    value: float,
    baseline_name: str,
    baseline_value: float,
    max_ratio: float,
    format_value: Formatter = format_milliseconds,
) -> Row:
    """Compare a measurement with a cheaper baseline.

    Args:
        workload: The row's label.
        value: Our time or memory.
        baseline_name: The baseline's label.
        baseline_value: The baseline's time or memory.
        max_ratio: The exclusive limit on `value / baseline_value`. Below 2, ratios are formatted as percentages.
        format_value: Formats a measurement with its unit.
    """
    ratio = value / baseline_value
    result, limit = (f"{factor - 1:+.0%}" if max_ratio < 2 else f"{factor:.1f}x" for factor in (ratio, max_ratio))
    target = _format_target(f"under {limit}", ratio < max_ratio)
    return workload, format_value(value), baseline_name, format_value(baseline_value), result, target


def report_skipped(name: str, reason: str) -> None:
    """Print to stderr why the table omits `name`."""
    print(f"Skipped {name}: {reason}.", file=sys.stderr)


def _format_target(target: str, is_met: bool) -> str:
    return target if is_met else f"{target}: **missed**"
