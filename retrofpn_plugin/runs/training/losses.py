"""The training losses of standalone runs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.hyperparameters import compute_class_weights, count_class_points
from ...data.scenes import IGNORE_INDEX, Dataset
from ...retro import HierarchicalSupervisionLoss
from ...utils.device import get_default_device
from ...utils.errors import InputError
from .datasets import subsample_scenes

MAX_CLASS_WEIGHT_SCENES = 64
LABEL_SMOOTHING = 0.2


def build_segmentation_loss(dataset: Dataset) -> HierarchicalSupervisionLoss:
    """Return cross-entropy weighted by the class frequencies of up to `MAX_CLASS_WEIGHT_SCENES` training scenes.

    Raises:
        InputError: If those scenes have no labelled point.
    """
    loaders = subsample_scenes(dataset.train, MAX_CLASS_WEIGHT_SCENES)
    point_counts = count_class_points((load().segment for load in loaders), len(dataset.class_names)).sum(0)
    if not point_counts.any():
        raise InputError(f"No training point has a label (scenes read: {len(loaders)}). Check the label files.")
    weight = torch.from_numpy(compute_class_weights(point_counts)).float().to(get_default_device())
    return HierarchicalSupervisionLoss([nn.CrossEntropyLoss(weight, ignore_index=IGNORE_INDEX)])


def compute_classification_loss(logits: Tensor, category: Tensor) -> Tensor:
    """Compute cross-entropy with PCT's label smoothing.

    Args:
        logits: [B, num_classes].
        category: [B] class indices.

    Returns:
        The scalar mean over the batch.
    """
    # PCT distributes the smoothing mass over the incorrect classes only, and torch over all classes.
    class_count = logits.shape[1]
    return F.cross_entropy(logits, category, label_smoothing=LABEL_SMOOTHING * class_count / (class_count - 1))
