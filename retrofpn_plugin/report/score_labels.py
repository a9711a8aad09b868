"""Display text for score keys."""

from ..runs.scores import CheckpointId, CheckpointKind, ScoreKey


def format_checkpoint(checkpoint: CheckpointId) -> str:
    """Return the text that titles show, and that CSV and JSON reports store as `checkpoint`."""
    return {
        CheckpointKind.LAST: "last",
        CheckpointKind.BEST: "best",
        CheckpointKind.UNFINISHED: f"unfinished run's epoch {checkpoint.epoch}",
        CheckpointKind.EXTERNAL: str(checkpoint.path),
    }[checkpoint.kind]


def format_score_key(key: ScoreKey) -> str:
    """Return the title of a table of scores."""
    title = f"{key.stage.value.capitalize()} ({key.protocol.value}) on {key.data}"
    title += f"; {format_checkpoint(key.checkpoint)} checkpoint"
    if key.checkpoint.kind is CheckpointKind.BEST:
        title += " (chosen by validation, so optimistic on that data)"
    return title
