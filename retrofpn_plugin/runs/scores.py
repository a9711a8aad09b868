"""A score, and the key that identifies what was evaluated. Enum values are stored in CSV and JSON reports."""

from enum import Enum, auto
from typing import NamedTuple

from .metrics import PerClass


class Stage(Enum):
    VALIDATION = "validation"  # during training
    TEST = "test"  # after training


class Protocol(Enum):
    SINGLE_PASS = "one pass"
    VOTING = "voting"
    HOST_TESTER = "the host's tester"


class CheckpointKind(Enum):
    LAST = auto()  # after the final training step
    BEST = auto()  # with the highest validation score
    UNFINISHED = auto()  # the latest of a run that has steps left
    EXTERNAL = auto()  # any other file given to tools/test.py


class CheckpointId(NamedTuple):
    """Identifies the evaluated weights in a form that is comparable between runs."""

    kind: CheckpointKind
    epoch: int | None = None  # for UNFINISHED
    path: str | None = None  # for EXTERNAL


LAST_CHECKPOINT, BEST_CHECKPOINT = CheckpointId(CheckpointKind.LAST), CheckpointId(CheckpointKind.BEST)


class ScoreKey(NamedTuple):
    """Two scores are comparable only if their keys are equal."""

    stage: Stage
    protocol: Protocol
    data: str  # a description of the evaluated split
    checkpoint: CheckpointId


class Score(NamedTuple):
    """Fractions in [0, 1]."""

    per_class: PerClass  # IoU in segmentation, accuracy in classification
    overall_accuracy: float | None = None  # in classification only
