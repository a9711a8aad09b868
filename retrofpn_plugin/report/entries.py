"""A run as a report groups and pairs it."""

from dataclasses import dataclass
from typing import Any

from ..runs.base import Run


@dataclass(frozen=True, eq=False)
class RunEntry:
    """A run and its relation to the other runs of one report. Entries compare and hash by identity.

    Attributes:
        run: The run.
        options: The run's options, with `weight` made independent of the seed if it has a parent.
        parent: The run in the same report whose checkpoint it was initialised from.
    """

    run: Run
    options: dict[str, Any]
    parent: Run | None = None

    @property
    def group_key(self) -> str:
        """Equal for runs that differ only by seed."""
        return make_group_key(self.options)

    @property
    def pairing_seed(self) -> int | None:
        """The seed of the baseline run to compare it with."""
        return (self.parent or self.run).settings.seed


def make_group_key(options: dict[str, Any]) -> str:
    return repr(sorted(options.items()))
