import numpy as np
import pytest

from retrofpn_plugin.runs import metrics

# Class 2 is predicted once but never occurs.
CONFUSION = np.array([[3, 1, 0], [2, 3, 1], [0, 0, 0]])


def test_confusion_matrix_has_true_classes_as_rows_and_ignores_other_labels():
    confusion = metrics.compute_confusion_matrix(np.array([0, 0, 1, -1, 2]), np.array([0, 1, 1, 0, 0]), 2)
    assert confusion.tolist() == [[1, 1], [0, 1]]


def test_confusion_matrix_does_not_overflow_narrow_label_types():
    labels = np.array([99], np.int8)
    assert metrics.compute_confusion_matrix(labels, labels, 100)[99, 99] == 1


def test_class_metrics_are_none_for_an_absent_class():
    assert metrics.compute_class_iou(CONFUSION) == pytest.approx([3 / 6, 3 / 7, None])
    assert metrics.compute_class_accuracy(CONFUSION) == pytest.approx([3 / 4, 3 / 6, None])


def test_overall_accuracy_weights_every_sample_equally():
    assert metrics.compute_overall_accuracy(CONFUSION) == pytest.approx(0.6)


def test_class_mean_counts_an_absent_class_as_zero():
    assert metrics.compute_class_mean([0.75, 0.0, None]) == 0.25
