"""Printing that the commands share."""

from collections.abc import Iterable, Sequence
from typing import Any


def split_names(names: str | None) -> list[str] | None:
    """Split a comma-separated option value."""
    return None if names is None else [name.strip() for name in names.split(",")]


def create_progress() -> Any:
    """Return a `rich` progress display that also shows each task's `note` field."""
    from rich.progress import Progress, ProgressColumn
    from rich.text import Text

    class NoteColumn(ProgressColumn):
        def render(self, task: Any) -> Text:
            return Text(task.fields.get("note", ""))

    return Progress(*Progress.get_default_columns(), NoteColumn())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], justify: Any) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(headings[0], *(Column(heading, justify=justify, overflow="fold") for heading in headings[1:]))
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)  # users' names stay text
