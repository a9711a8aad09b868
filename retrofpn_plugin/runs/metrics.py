"""The one definition of each metric.

A confusion matrix is [class_count, class_count], with a row for each true class and a column for each predicted class.
"""

from collections.abc import Sequence

import numpy as np

PerClass = Sequence[float | None]  # None for a class that has no true sample
Counts = Sequence[int] | np.ndarray  # [class_count]


def compute_confusion_matrix(truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return int64 counts [class_count, class_count] for labels [N]. A `truth` outside the classes is ignored."""
    is_labelled = (truth >= 0) & (truth < class_count)
    index = truth[is_labelled].astype(np.int64) * class_count + prediction[is_labelled]
    return np.bincount(index, minlength=class_count**2).reshape(class_count, class_count)


def compute_class_iou(confusion: np.ndarray) -> list[float | None]:
    """Return each class's intersection over union, or None if it has no true sample."""
    intersections, true_counts = confusion.diagonal(), confusion.sum(1)
    unions = confusion.sum(0) + true_counts - intersections
    columns = zip(intersections, unions, true_counts, strict=True)
    return [float(intersection / union) if true_count else None for intersection, union, true_count in columns]


def compute_class_accuracy(confusion: np.ndarray) -> list[float | None]:
    """Return each class's recall, or None if it has no true sample."""
    return compute_class_accuracy_from_counts(confusion.diagonal(), confusion.sum(1))


def compute_overall_accuracy(confusion: np.ndarray) -> float:
    """Return the fraction of all samples that are predicted correctly."""
    return compute_overall_accuracy_from_counts(confusion.diagonal(), confusion.sum(1))


def compute_class_accuracy_from_counts(correct_counts: Counts, true_counts: Counts) -> list[float | None]:
    """Return `compute_class_accuracy` for a run that stores only its confusion matrix's diagonal and row sums."""
    columns = zip(correct_counts, true_counts, strict=True)
    return [float(correct_count / true_count) if true_count else None for correct_count, true_count in columns]


def compute_overall_accuracy_from_counts(correct_counts: Counts, true_counts: Counts) -> float:
    """Return `compute_overall_accuracy` for a run that stores only its confusion matrix's diagonal and row sums."""
    return float(np.sum(correct_counts) / np.sum(true_counts))


def compute_class_mean(values: PerClass) -> float:
    """Return the mean over all classes, with 0 for a class without a true sample: mIoU for IoU, mAcc for accuracy.

    This is Pointcept's definition. It is also the only one that applies to every run, because Pointcept's logs
    do not distinguish an absent class from one that is never predicted correctly.
    """
    return sum(value or 0.0 for value in values) / len(values)
