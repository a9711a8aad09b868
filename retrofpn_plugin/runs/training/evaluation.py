"""Evaluating a segmentation model on whole scenes."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...data.preprocessing import Preprocessing, collate_samples
from ...utils.device import get_default_device
from ...utils.errors import InputError
from ..metrics import compute_class_iou, compute_confusion_matrix
from .datasets import SceneLoaders


@dataclass(frozen=True)
class SegmentationEvaluation:
    """The result of `evaluate_segmentation`.

    Attributes:
        confusion: [num_classes, num_classes] counts over the labelled points of all scenes; rows are true classes.
        inference_seconds: The median time per scene, excluding loading and preprocessing.
        first_prediction: [N] predicted class indices for the points of the first scene.
    """

    confusion: np.ndarray
    inference_seconds: float
    first_prediction: np.ndarray

    @property
    def class_iou(self) -> list[float | None]:
        """The IoU of each class, or None for a class that no scene contains."""
        return compute_class_iou(self.confusion)


@torch.no_grad()
def evaluate_segmentation(
    model: nn.Module, loaders: SceneLoaders, preprocessing: Preprocessing, class_count: int
) -> SegmentationEvaluation:
    """Evaluate at full resolution: every point receives the prediction for its voxel.

    Args:
        model: Returns `seg_logits` [N, class_count]. It must be on the default device, and is left in evaluation mode.
        loaders: At least one function that returns a scene.
        preprocessing: The preprocessing that the model was trained with.
        class_count: The number of classes.

    Returns:
        The confusion matrix, the inference time and the prediction for the first scene.

    Raises:
        InputError: If a logit is non-finite.
    """
    model.eval()
    confusion, durations, first_prediction = np.zeros((class_count, class_count), np.int64), [], np.empty(0)
    for scene_index, load in enumerate(loaders):
        scene = load()
        sample, voxel_index = preprocessing(scene)
        start_time = time.perf_counter()
        logits = model(collate_samples([sample], get_default_device()))["seg_logits"]
        prediction = logits.argmax(1).cpu().numpy()[voxel_index]
        durations.append(time.perf_counter() - start_time)
        if not logits.isfinite().all():
            raise InputError(
                f"The logits for validation scene {scene_index} are non-finite (NaN or infinity): training diverged."
            )
        confusion += compute_confusion_matrix(scene.segment, prediction, class_count)
        if scene_index == 0:
            first_prediction = prediction
    return SegmentationEvaluation(confusion, statistics.median(durations), first_prediction)
