"""Reads the metrics file that the `MetricsRecorder` hook writes."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydantic

from ...host.metrics_events import (
    EVENT_CLASSES,
    FORMAT_VERSION,
    Event,
    MemoryEvent,
    StartEvent,
    StepEvent,
    TestResultEvent,
    ValidationEvent,
)
from ...utils.errors import InputError, check_format
from ..metrics import compute_class_iou
from ..scores import BEST_CHECKPOINT, Protocol, Score, Stage
from .history import EvaluationSetup, RunHistory

_TAIL_BYTES = 2**14
_ADAPTERS: dict[str, pydantic.TypeAdapter] = {
    name: pydantic.TypeAdapter(event_class) for name, event_class in EVENT_CLASSES.items()
}
_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, OverflowError)


def read_metrics_file(path: Path, setup: EvaluationSetup) -> RunHistory:
    """Replay the events in `path`. Raises `InputError` if a complete line is invalid or has a newer format."""
    history = RunHistory()
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):  # the trainer is writing it, or was killed
                break
            try:
                _apply_event(history, _parse_event(path, line), setup)
            except InputError:
                raise
            except _PARSE_ERRORS as error:
                raise InputError(
                    f"{path} is corrupt at line {line_number}. Delete it to report from the run's logs. {error!r}"
                ) from error
    return history


def read_recent_events(path: Path) -> Iterator[Event]:
    """Yield the complete events near the end of a file that may be absent or growing, oldest first."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.readlines()
    except FileNotFoundError:
        return
    for line in lines:
        with contextlib.suppress(*_PARSE_ERRORS):  # the first and last lines may be partial
            yield _parse_event(path, line)


def _parse_event(path: Path, line: bytes) -> Event:
    fields = json.loads(line)
    check_format(path, fields.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return _ADAPTERS[fields.pop("event")].validate_python(fields)


def _apply_event(history: RunHistory, event: Event, setup: EvaluationSetup) -> None:
    match event:
        case StepEvent():
            history.add_step(event)
        case StartEvent():
            history.parameter_count = event.parameter_count
            if not history.steps:  # otherwise this is a resumption, whose weight is the run's own checkpoint
                history.seed, history.initial_checkpoint = event.seed, event.weight
        case MemoryEvent():
            history.add_peak_memory(event.peak_bytes)
        case ValidationEvent():
            key = setup.make_score_key(Stage.VALIDATION, Protocol.SINGLE_PASS, history.get_latest_checkpoint())
            history.scores[key] = _compute_score(event.confusion, setup.class_count)
        case TestResultEvent():
            checkpoint = history.get_latest_checkpoint() if event.is_last_checkpoint else BEST_CHECKPOINT
            key = setup.make_score_key(Stage.TEST, Protocol.HOST_TESTER, checkpoint)
            history.scores[key] = _compute_score(event.confusion, setup.class_count)
            history.inference_seconds = event.scene_seconds


def _compute_score(rows: list[list[int]], class_count: int) -> Score:
    confusion = np.array(rows, np.int64)
    if confusion.shape != (class_count, class_count) or (confusion < 0).any():
        raise ValueError(f"confusion must be a {class_count} x {class_count} matrix of non-negative counts")
    return Score(compute_class_iou(confusion))
