"""The interface through which reports and prediction read a run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .scores import CheckpointKind, Score, ScoreKey
from .segmenter import Segmenter


class Task(Enum):
    SEGMENTATION = auto()
    CLASSIFICATION = auto()


class ModelKind(Enum):
    """The values are display names."""

    BASELINE = "Baseline"
    RETRO_FPN = "Retro-FPN"
    UFO_NET = "UFO-Net"


@dataclass(frozen=True)
class RunSettings:
    """How a run was configured."""

    task: Task
    model_kind: ModelKind
    class_names: list[str]
    seed: int | None
    options: dict[str, Any]  # by dotted key; equal for runs that differ only by seed
    initial_checkpoint: Path | None = None  # as configured, so possibly relative to an unknown directory


class Costs(NamedTuple):
    """Each is None if the run did not record it."""

    parameter_count: int | None  # trainable parameters
    step_seconds: float | None  # the median, without data loading
    inference_seconds: float | None  # the median for one scene or shape
    peak_memory: int | None  # bytes, in training


@dataclass(frozen=True)
class RunMetrics:
    """What a run measured."""

    scores: dict[ScoreKey, Score]
    costs: Costs
    losses: dict[str, list[float]]  # by loss name, one value per step
    divergence_step: int | None = None  # if training diverged, the step from 1 at which it did; `scores` are then void


class SceneView(NamedTuple):
    """A sample of one validation scene, with a model's predictions."""

    coord: np.ndarray  # [N, 3]
    truth: np.ndarray  # [N] class indices; any value outside the classes is unlabelled
    levels: np.ndarray  # [level_count, N] predicted class indices, finest level first


class Run(ABC):
    """A directory that training wrote. Open one with `discovery.open_run`.

    The properties read files lazily, raise `InputError` for a corrupt file, and neither import torch nor execute
    the run's code. The `load_` methods may do both.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @property
    @abstractmethod
    def settings(self) -> RunSettings:
        """The task, model, classes, seed and options."""

    @property
    @abstractmethod
    def metrics(self) -> RunMetrics:
        """The scores, costs and training losses."""

    @property
    @abstractmethod
    def checkpoint(self) -> Path:
        """The path of the latest checkpoint."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether training and evaluation have ended."""

    @property
    @abstractmethod
    def has_unique_name(self) -> bool:
        """Whether the directory's name identifies the run even after a move, because it hashes the run's inputs."""

    @abstractmethod
    def load_model(self) -> Segmenter:
        """Load `checkpoint` with its preprocessing. Raises `InputError` unless the task is segmentation."""

    @abstractmethod
    def load_scene_view(self, checkpoint_kind: CheckpointKind) -> SceneView:
        """Return one validation scene, predicted by the best checkpoint for BEST and by the latest otherwise."""


def describe_divergence(run: Run) -> str | None:
    """Return a verb phrase that says where `run` diverged, or None if it did not."""
    step = run.metrics.divergence_step
    return None if step is None else f"diverged at step {step} (non-finite loss or weights)"


def flatten_options(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested dicts to dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flattened: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, dict):
            flattened |= flatten_options(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened
