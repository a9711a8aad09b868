"""A segmentation run: KPFCNN, with or without Retro-FPN, from initialisation to its record."""

import dataclasses
import itertools
import statistics
from dataclasses import dataclass

import numpy as np
import torch
from rich.progress import Progress
from torch import nn

from ...data.hyperparameters import DEMO_HYPERPARAMETERS
from ...data.preprocessing import Preprocessing
from ...data.scenes import Dataset
from ...retro import HierarchicalSupervisionLoss
from ...utils.device import get_default_device
from ...utils.memory import get_peak_memory, reset_peak_memory
from ..records import SegmentationRecord
from ..standalone_model import build_model
from .batches import generate_crop_batches
from .datasets import select_validation_scenes
from .evaluation import evaluate_segmentation
from .loop import History, add_progress_task, count_parameters, train_model
from .schedules import build_segmentation_scheduler

BACKBONE_OPTIONS = dict(channels=32, depths=[1, 1, 1, 1, 1], neighbours=16)
# The options of RetroFPN for each variant, or None for no head. The keys name the run directories.
VARIANTS: dict[str, dict | None] = {"baseline": None, "retrofpn": {}}


@dataclass(frozen=True)
class TrainedSegmentor:
    """The result of `train_segmentor`.

    Attributes:
        model: The trained model, on the default device and in evaluation mode.
        record: The contents of the run's `run.json`.
        first_prediction: [N] predicted class indices for the points of the first validation scene.
    """

    model: nn.Module
    record: SegmentationRecord
    first_prediction: np.ndarray


def train_segmentor(
    variant: str,
    dataset: Dataset,
    preprocessing: Preprocessing,
    loss: HierarchicalSupervisionLoss,
    step_count: int,
    seed: int,
    progress: Progress,
) -> TrainedSegmentor:
    """Train one variant and evaluate it on the validation scenes.

    Args:
        variant: A key of `VARIANTS`.
        dataset: The training and validation scenes.
        preprocessing: The voxel size and input features.
        loss: The training loss.
        step_count: The number of optimiser steps.
        seed: Determines the initial backbone weights and the batches, which are the same for every variant.
        progress: Receives a progress bar.

    Returns:
        The model, its record and its prediction for the first validation scene.
    """
    class_count = len(dataset.class_names)
    backbone_options = dict(
        in_channels=preprocessing.channels,
        num_classes=class_count,
        grid_size=preprocessing.grid_size,
        fixed_grid=preprocessing.conventions.has_fixed_grid,
        **BACKBONE_OPTIONS,
    )
    torch.manual_seed(seed)
    reset_peak_memory()
    model = build_model(backbone_options, VARIANTS[variant], loss).to(get_default_device())
    batches = itertools.islice(generate_crop_batches(dataset, preprocessing, seed), step_count)
    scheduler, history = build_segmentation_scheduler(model, step_count), History()
    train_model(model, batches, scheduler, history, add_progress_task(progress, variant, step_count))
    peak_memory = get_peak_memory()

    evaluation = evaluate_segmentation(model, select_validation_scenes(dataset), preprocessing, class_count)
    record = SegmentationRecord(
        data=dataset.description,
        seed=seed,
        backbone=backbone_options,
        retro=VARIANTS[variant],
        preprocessing=dataclasses.asdict(preprocessing),
        class_names=dataset.class_names,
        class_codes=dataset.class_codes,
        iou=evaluation.class_iou,
        parameters=count_parameters(model),
        step_seconds=statistics.median(history.step_seconds),
        inference_seconds=evaluation.inference_seconds,
        peak_memory=peak_memory,
        losses=history.losses,
        recipe=dataclasses.asdict(DEMO_HYPERPARAMETERS),
    )
    return TrainedSegmentor(model, record, evaluation.first_prediction)
