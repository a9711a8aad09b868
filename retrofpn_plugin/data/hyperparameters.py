"""Training hyperparameters of the demo and of `prepare`'s configs, based on the slim configs. See docs/results.md."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .scenes import IGNORE_INDEX

TRAINING_STEPS = 600


@dataclass(frozen=True)
class Hyperparameters:
    """The arguments of AdamW and OneCycleLR, and a batch's size: `batch_size` crops of at most `crop_points`.

    Runs store these fields by name.
    """

    lr: float = 0.016
    weight_decay: float = 0.005
    pct_start: float = 0.04
    div_factor: float = 10.0
    final_div_factor: float = 100.0
    batch_size: int = 3
    crop_points: int = 6000


DEMO_HYPERPARAMETERS = Hyperparameters()
# On aerial scans, the default learning rate lowers a SpUNet baseline's mIoU by several points.
PREPARED_HYPERPARAMETERS = Hyperparameters(lr=0.004)


def count_class_points(segments: Iterable[np.ndarray], num_classes: int) -> np.ndarray:
    """Return [S, num_classes] point counts from the [N] class indices of S scenes, without IGNORE_INDEX."""
    return np.array([np.bincount(segment[segment != IGNORE_INDEX], minlength=num_classes) for segment in segments])


def compute_class_weights(counts: np.ndarray) -> np.ndarray:
    """Return [C] cross-entropy weights with mean 1 from [C] point counts.

    Rare classes get higher weights, as in the host's LiDAR configs.
    """
    weights = 1 / np.sqrt(counts / counts.sum() + 0.01)
    return weights / weights.mean()
