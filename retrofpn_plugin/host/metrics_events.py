"""The format of `metrics.jsonl`, and its writer. This module imports neither Pointcept nor torch.

Each line is a JSON object with the fields of one event, and the event's name under "event". Every start or
resumption of training appends a `StartEvent`, which carries the format version. A kill can leave the last line
unterminated: readers ignore it, and the next resumption removes it.
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
RECORDER_HOOK = "MetricsRecorder"  # the name in Pointcept's HOOKS


@dataclass(frozen=True)
class StartEvent:
    format_version: int
    seed: int | None
    weight: str | None  # the checkpoint that was loaded
    parameter_count: int  # trainable parameters


@dataclass(frozen=True)
class StepEvent:
    """One training step on rank 0."""

    number: int  # from 1, across epochs
    total: int
    epoch: int  # from 1
    seconds: float | None  # without data loading
    losses: dict[str, float]


@dataclass(frozen=True)
class MemoryEvent:
    peak_bytes: int  # on rank 0, before the process's first validation


@dataclass(frozen=True)
class ValidationEvent:
    confusion: list[list[int]]  # [true class, predicted class] point counts, over all ranks


@dataclass(frozen=True)
class TestStartEvent:
    pass


@dataclass(frozen=True)
class TestResultEvent:
    is_last_checkpoint: bool  # otherwise the best
    confusion: list[list[int]]  # as in `ValidationEvent`, with each scene counted once
    scene_seconds: float  # the median on rank 0, with all of the tester's passes


Event = StartEvent | StepEvent | MemoryEvent | ValidationEvent | TestStartEvent | TestResultEvent
EVENT_CLASSES: dict[str, type[Event]] = dict(
    start=StartEvent,
    step=StepEvent,
    memory=MemoryEvent,
    validation=ValidationEvent,
    test_start=TestStartEvent,
    test_result=TestResultEvent,
)
_EVENT_NAMES = {event_class: name for name, event_class in EVENT_CLASSES.items()}


def prepare_metrics_file(path: Path, resume: bool) -> None:
    """Create or empty the file, as Pointcept does its log. With `resume`, keep its complete lines instead."""
    complete_size = path.read_bytes().rfind(b"\n") + 1 if resume and path.exists() else 0
    with path.open("ab") as file:
        file.truncate(complete_size)


def append_event(path: Path, event: Event) -> None:
    """Append one line, and flush it so that it persists if the process is killed."""
    fields = dict(event=_EVENT_NAMES[type(event)], **dataclasses.asdict(event))
    with path.open("ab") as file:
        file.write(json.dumps(fields, separators=(",", ":")).encode() + b"\n")
