"""A resumable classification run: UFO-Net with the paper's hyperparameters, from initialisation to its record."""

import dataclasses
import hashlib
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from ...data.shapes import Shapes
from ...ufo import UFONet
from ...utils.device import get_default_device
from ...utils.memory import get_peak_memory
from ..records import ClassificationRecord
from .batches import count_steps_per_epoch, generate_shape_batches
from .loop import Batch, History, add_progress_task, count_parameters, train_model
from .losses import compute_classification_loss
from .resume import ResumeCheckpoint
from .schedules import build_classification_scheduler
from .voting import evaluate_with_voting

# Generated shapes have a quarter of the paper's points, so the network samples fewer centres and neighbours.
GENERATED_NETWORK_OPTIONS = dict(centres=[128, 64], neighbours=16)
CHECKPOINT_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    """The options of a classification run. The field names are keys of the resume checkpoint.

    Attributes:
        data: A directory in one of ModelNet40's layouts, or None for generated shapes.
        classes: The class names to keep, in label order, or None for all.
        steps: The number of optimiser steps.
        epochs: The number of epochs. Overrides `steps` unless None.
        votes: The number of forward passes per test shape.
        seed: Determines the initial weights, the batches and the voting scales.
        bfloat16: Whether the network runs under bfloat16 autocast.
    """

    data: str | None
    classes: Sequence[str] | None
    steps: int
    epochs: int | None
    votes: int
    seed: int
    bfloat16: bool


class Classifier(nn.Module):
    """Wraps `network` with the state dict keys and output names of the registered `UFONetClassifier`."""

    def __init__(self, network: UFONet) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Classify a batch of shapes.

        Args:
            batch: `points` [B, N, 3] and, in training mode, `category` [B].

        Returns:
            A scalar `loss` in training mode, and `cls_logits` [B, num_classes] in evaluation mode.
        """
        logits = self.network(batch["points"])
        if self.training:
            return dict(loss=compute_classification_loss(logits, batch["category"]))
        return dict(cls_logits=logits)


def train_classifier(
    settings: Settings,
    train_shapes: Shapes,
    test_shapes: Shapes,
    checkpoint_path: Path,
    deadline: float,
    progress: Progress,
) -> tuple[ClassificationRecord, Classifier] | None:
    """Train UFO-Net and evaluate it with voting. A resumed run has the same result as an uninterrupted one.

    Args:
        settings: The run's options.
        train_shapes: The training split.
        test_shapes: The test split.
        checkpoint_path: Restored if it exists, and saved every `CHECKPOINT_INTERVAL_SECONDS` and when training stops.
        deadline: A `time.monotonic()` value. Training stops after the first step that ends later.
        progress: Receives the progress bars.

    Returns:
        The record and the trained model, or None if `deadline` passed during training.

    Raises:
        InputError: If the checkpoint cannot be restored, or training diverges, which leaves the checkpoint unchanged.
    """
    steps_per_epoch = count_steps_per_epoch(train_shapes)
    step_count = settings.steps if settings.epochs is None else settings.epochs * steps_per_epoch
    network_options = _get_network_options(settings, len(train_shapes.names))
    torch.manual_seed(settings.seed)
    model = Classifier(UFONet(**network_options)).to(get_default_device())
    checkpoint = ResumeCheckpoint(checkpoint_path, dataclasses.asdict(settings), _hash_shapes(train_shapes))
    history = _train_with_checkpoints(model, train_shapes, step_count, settings.seed, checkpoint, deadline, progress)
    if history is None:
        return None
    peak_memory = get_peak_memory()

    evaluation = evaluate_with_voting(model, test_shapes, settings.votes, settings.seed, progress)
    record = ClassificationRecord(
        data=settings.data or "generated shapes, not real data",
        seed=settings.seed,
        network=network_options,
        points=train_shapes.points.shape[1],
        class_names=train_shapes.names,
        test_shapes=evaluation.confusion.sum(1).tolist(),
        correct=evaluation.confusion.diagonal().tolist(),
        correct_with_voting=evaluation.confusion_with_voting.diagonal().tolist(),
        votes=settings.votes,
        epochs=step_count / steps_per_epoch,
        parameters=count_parameters(model),
        step_seconds=statistics.median(history.step_seconds),
        inference_seconds=evaluation.inference_seconds,
        peak_memory=peak_memory,
        losses=history.losses,
    )
    return record, model


def _hash_shapes(shapes: Shapes) -> str:
    digest = hashlib.sha256(ascii(shapes.names).encode())
    for array in (shapes.points, shapes.category):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _get_network_options(settings: Settings, class_count: int) -> dict[str, Any]:
    """Return the arguments of `UFONet` that the run sets."""
    options: dict[str, Any] = dict(num_classes=class_count)
    if settings.data is None:
        options.update(GENERATED_NETWORK_OPTIONS)
    if settings.bfloat16:
        options["bfloat16"] = True
    return options


def _train_with_checkpoints(
    model: Classifier,
    shapes: Shapes,
    step_count: int,
    seed: int,
    checkpoint: ResumeCheckpoint,
    deadline: float,
    progress: Progress,
) -> History | None:
    """Train from the checkpoint's step to `step_count`. Return the full history, or None if `deadline` passed."""
    scheduler = build_classification_scheduler(model, step_count)
    history = checkpoint.restore(model, scheduler)
    on_step = add_progress_task(progress, "UFO-Net", step_count, history.step_count)
    batches = itertools.islice(
        generate_shape_batches(shapes, seed, history.step_count), step_count - history.step_count
    )
    while history.step_count < step_count:
        next_save_time = min(deadline, time.monotonic() + CHECKPOINT_INTERVAL_SECONDS)
        train_model(model, batches, scheduler, history, on_step, next_save_time)
        checkpoint.save(model, scheduler, history)
        if time.monotonic() > deadline:
            return None
    return history
