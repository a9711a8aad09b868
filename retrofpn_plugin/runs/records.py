"""The stored format of a standalone run. This module does not import torch, so that a report starts quickly."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from ..utils.errors import InputError
from ..utils.versioned_json import check_class_columns, read_versioned_json, validate_fields
from .metrics import compute_class_accuracy_from_counts, compute_class_mean, compute_overall_accuracy_from_counts

FORMAT_VERSION = 3
RECORD_FILE = "run.json"
WEIGHTS_FILE = "model.pth"
VIEW_FILE = "view.npz"  # the arrays that `standalone_model.compute_scene_view` returns
_FORBID_EXTRA_KEYS = pydantic.with_config(pydantic.ConfigDict(extra="forbid"))  # detects a misspelt optional key


@_FORBID_EXTRA_KEYS
@dataclass(frozen=True)
class SegmentationRecord:
    """The fields of `run.json` for a segmentation run."""

    data: str
    seed: int
    backbone: dict[str, Any]  # arguments of KPFCNN
    retro: dict[str, Any] | None  # options of RetroFPN; None in a baseline
    preprocessing: dict[str, Any]  # fields of Preprocessing; `conventions` is absent before format 3
    class_names: list[str]
    class_codes: list[int]
    iou: list[float | None]  # on validation scenes, after the last step; None for an absent class
    parameters: int
    step_seconds: float
    inference_seconds: float  # for one scene
    peak_memory: int | None  # bytes, in training
    losses: dict[str, list[float]]
    recipe: dict[str, Any] | None = None  # the training hyperparameters; absent in format 1

    def __post_init__(self) -> None:
        check_class_columns(self.class_names, class_codes=self.class_codes, iou=self.iou)
        if all(iou is None for iou in self.iou):
            raise ValueError("iou is None for every class")
        if not all(iou is None or 0 <= iou <= 1 for iou in self.iou):
            raise ValueError("iou has a value that is not a number from 0 to 1")

    @property
    def mean_iou(self) -> float:
        """The mean IoU over all classes, as `compute_class_mean` defines it."""
        return compute_class_mean(self.iou)


@_FORBID_EXTRA_KEYS
@dataclass(frozen=True)
class ClassificationRecord:
    """The fields of `run.json` for a classification run."""

    data: str
    seed: int
    network: dict[str, Any]  # arguments of UFONet
    points: int  # per shape: its first points, centred and scaled to the unit ball
    class_names: list[str]
    test_shapes: list[int]  # the number of test shapes per class
    correct: list[int]  # the number classified correctly per class, after the last step
    correct_with_voting: list[int]
    votes: int
    epochs: float
    parameters: int
    step_seconds: float
    inference_seconds: float  # for one shape of a batch
    peak_memory: int | None  # bytes, in training
    losses: dict[str, list[float]]

    def __post_init__(self) -> None:
        check_class_columns(
            self.class_names,
            test_shapes=self.test_shapes,
            correct=self.correct,
            correct_with_voting=self.correct_with_voting,
        )
        if not any(self.test_shapes):
            raise ValueError("test_shapes is 0 for every class")

    def compute_accuracy(self, voting: bool) -> tuple[float, float]:
        """Return the overall accuracy and the mean class accuracy, with or without voting."""
        correct_counts = self.correct_with_voting if voting else self.correct
        class_accuracy = compute_class_accuracy_from_counts(correct_counts, self.test_shapes)
        overall_accuracy = compute_overall_accuracy_from_counts(correct_counts, self.test_shapes)
        return overall_accuracy, compute_class_mean(class_accuracy)


def write_run_record(run_directory: Path, record: SegmentationRecord | ClassificationRecord) -> None:
    """Write `record` to `run.json` in the current format."""
    task = "segment" if isinstance(record, SegmentationRecord) else "classify"
    fields = dict(format_version=FORMAT_VERSION, task=task, **dataclasses.asdict(record))
    (run_directory / RECORD_FILE).write_text(json.dumps(fields, indent=1))


def read_run_record(run_directory: Path) -> SegmentationRecord | ClassificationRecord:
    """Read and validate `run.json`. Raises `InputError` if it is corrupt or has a newer format."""
    path = run_directory / RECORD_FILE
    fields = read_versioned_json(path, FORMAT_VERSION)
    match fields.pop("task", None):
        case "segment":
            return validate_fields(path, fields, SegmentationRecord)
        case "classify":
            return validate_fields(path, fields, ClassificationRecord)
    raise InputError(f"{path} is corrupt. Its task is neither 'segment' nor 'classify'.")
