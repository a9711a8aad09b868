"""Evaluating a shape classifier with and without test-time voting."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from rich.progress import Progress
from torch import nn

from ...data.shapes import Shapes
from ...utils.device import get_default_device
from ..metrics import compute_confusion_matrix
from .batches import SHAPE_BATCH_SIZE, VOTING_STREAM


@dataclass(frozen=True)
class VotingEvaluation:
    """The result of `evaluate_with_voting`.

    Attributes:
        confusion: [num_classes, num_classes] counts for the unscaled shapes; rows are true classes.
        confusion_with_voting: The same for the class probabilities summed over all votes.
        inference_seconds: The mean time per shape and vote.
    """

    confusion: np.ndarray
    confusion_with_voting: np.ndarray
    inference_seconds: float


@torch.no_grad()
def evaluate_with_voting(
    model: nn.Module, shapes: Shapes, vote_count: int, seed: int, progress: Progress
) -> VotingEvaluation:
    """Classify each shape once unscaled, and `vote_count - 1` times with a random anisotropic scale.

    Args:
        model: Maps `points` [B, N, 3] to `cls_logits` [B, num_classes]. It is left in evaluation mode.
        shapes: The test split.
        vote_count: The number of forward passes per shape, at least 1.
        seed: Determines the scales.
        progress: Receives a progress bar.

    Returns:
        The confusion matrices without and with voting, and the inference time.
    """
    model.eval()
    rng, start_time = np.random.default_rng([seed, VOTING_STREAM]), time.perf_counter()
    shape_count, class_count = len(shapes.points), len(shapes.names)
    task_id = progress.add_task("Voting", total=vote_count * shape_count)
    vote_probabilities = []
    for vote_index in range(vote_count):
        scale = rng.uniform(0.85, 1.15, (shape_count, 1, 3)) if vote_index else 1
        batch_probabilities = []
        for points in torch.from_numpy(shapes.points * scale).to(get_default_device()).float().split(SHAPE_BATCH_SIZE):
            batch_probabilities.append(model(dict(points=points))["cls_logits"].softmax(1).cpu())
            progress.advance(task_id, len(points))
        vote_probabilities.append(torch.cat(batch_probabilities).numpy())
    summed_probabilities = np.sum(vote_probabilities, axis=0)
    return VotingEvaluation(
        confusion=compute_confusion_matrix(shapes.category, vote_probabilities[0].argmax(1), class_count),
        confusion_with_voting=compute_confusion_matrix(shapes.category, summed_probabilities.argmax(1), class_count),
        inference_seconds=(time.perf_counter() - start_time) / (vote_count * shape_count),
    )
