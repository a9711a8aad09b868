"""Marker files that let a repeated command tell the outputs of an interrupted call from the user's files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from .atomic import get_file_signature


class ResumeMarkers:
    """One hidden file beside each output, with a hash of the settings and of the input's and output's signatures.

    Args:
        settings: Every value, other than the input file, that determines an output.
    """

    def __init__(self, *settings: object) -> None:
        self.settings = settings

    def write_marker(self, source: Path, target: Path, staging_path: Path) -> None:
        """Record that `target` is made from `source`. Call it before `staging_path` moves, so no output lacks one."""
        _get_marker_path(target).write_text(self._compute_fingerprint(source, staging_path))

    @staticmethod
    def has_marker(target: Path) -> bool:
        """Return whether `target` has a marker, written with any settings."""
        return _get_marker_path(target).is_file()

    def is_up_to_date(self, source: Path, target: Path) -> bool:
        """Return whether `target` was written from `source` with these settings, and neither has changed since."""
        if not (target.is_file() and self.has_marker(target)):
            return False
        return _get_marker_path(target).read_text() == self._compute_fingerprint(source, target)

    @staticmethod
    def remove_markers(targets: Iterable[Path]) -> None:
        """Delete the markers of `targets`, which then count as the user's files."""
        for target in targets:
            _get_marker_path(target).unlink(missing_ok=True)

    def _compute_fingerprint(self, source: Path, output: Path) -> str:
        return _hash_values(
            self.settings, str(source.resolve()), get_file_signature(source), get_file_signature(output)
        )


def _get_marker_path(target: Path) -> Path:
    return target.with_name(f".written-{_hash_values(target.name)}")


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
