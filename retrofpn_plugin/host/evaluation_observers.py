"""Obtains confusion matrices from Pointcept's `SemSegEvaluator` and `SemSegTester`, which keep only their marginals.

Both pass each batch's predictions and labels to one scoring function. An observer wraps that function for the
duration of one evaluation, and changes none of its results.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import wrapt
from pointcept.utils import comm
from scipy.sparse import csr_array


class ConfusionObserver:
    """Collects one rank's confusion matrices, by batch or by scene."""

    def __init__(self) -> None:
        self._matrices: dict[object, csr_array | None] = {}  # sparse, as there may be thousands of scenes
        self._scene_name: str | None = None
        self._scene_start_time = 0.0
        self._scene_seconds: list[float] = []

    @contextlib.contextmanager
    def observe_validation(self) -> Iterator[None]:
        """Collect every batch. Like Pointcept's evaluator, this counts scenes that a distributed sampler repeats."""
        from pointcept.engines.hooks import evaluator

        def add_batch(confusion: csr_array | None) -> None:
            self._matrices[comm.get_rank(), len(self._matrices)] = confusion

        with _observe_scoring(evaluator, "intersection_and_union_gpu", add_batch):
            yield

    @contextlib.contextmanager
    def observe_test(self) -> Iterator[None]:
        """Collect every scene of a tester that is built in the block. Like the tester, this counts each name once."""
        from pointcept.engines import test

        build_test_loader = test.TesterBase.build_test_loader

        def build_observed_loader(tester: Any) -> _ObservedLoader:
            return _ObservedLoader(build_test_loader(tester), self._start_scene)

        with (
            mock.patch.object(test.TesterBase, "build_test_loader", build_observed_loader),
            _observe_scoring(test, "intersection_and_union", self._finish_scene),
        ):
            yield

    def gather_confusion(self) -> list[list[int]] | None:
        """Sum the matrices of all ranks. Every rank must call this.

        Returns:
            On rank 0, [class_count, class_count] counts, or None if there are none or they disagree with
            Pointcept's own. None on other ranks.
        """
        matrices: dict[object, Any] = {}
        for rank_matrices in reversed(comm.gather(self._matrices)):  # the lowest rank has priority, as in the tester
            matrices |= rank_matrices
        if not matrices or any(matrix is None for matrix in matrices.values()):
            return None
        first, *others = matrices.values()
        return sum(others, first).toarray().tolist()

    def compute_median_scene_seconds(self) -> float:
        return statistics.median(self._scene_seconds)

    def _start_scene(self, batch: list[dict[str, Any]]) -> None:
        self._scene_name, self._scene_start_time = batch[0]["name"], time.perf_counter()

    def _finish_scene(self, confusion: csr_array | None) -> None:
        self._matrices[self._scene_name] = confusion
        self._scene_seconds.append(time.perf_counter() - self._scene_start_time)


class _ObservedLoader(wrapt.ObjectProxy):
    """A data loader that passes each batch to a callback before yielding it."""

    def __init__(self, loader: Any, on_batch: Callable[[Any], None]) -> None:
        super().__init__(loader)
        self._self_on_batch = on_batch  # wrapt stores attributes with this prefix on the proxy

    def __iter__(self) -> Iterator[Any]:
        for batch in self.__wrapped__:
            self._self_on_batch(batch)
            yield batch


def _observe_scoring(
    module: Any, function_name: str, on_confusion: Callable[[csr_array | None], None]
) -> contextlib.AbstractContextManager:
    """Patch a scoring function to report each call's confusion matrix.

    It reports None if the matrix does not reproduce the function's own counts, as when labels are out of range.
    """
    compute_counts = getattr(module, function_name)

    def compute_and_observe(prediction: Any, truth: Any, class_count: int, ignore_index: int = -1) -> Any:
        confusion = _count_label_pairs(prediction, truth, class_count, ignore_index)
        counts = compute_counts(prediction, truth, class_count, ignore_index)
        intersection, target = confusion.diagonal(), confusion.sum(1)
        marginals = (intersection, confusion.sum(0) + target - intersection, target)
        is_consistent = [values.tolist() for values in marginals] == [values.tolist() for values in counts]
        on_confusion(csr_array(confusion) if is_consistent else None)
        return counts

    return mock.patch.object(module, function_name, compute_and_observe)


def _count_label_pairs(prediction: Any, truth: Any, class_count: int, ignore_index: int) -> np.ndarray:
    """Return [class_count, class_count] counts of two label arrays or tensors, computed on their device."""
    prediction, truth = (torch.as_tensor(labels).flatten().long() for labels in (prediction, truth))
    is_labelled = (truth != ignore_index) & (truth >= 0) & (truth < class_count)
    pair_index = (truth * class_count + prediction)[is_labelled]
    counts = torch.bincount(pair_index, minlength=class_count**2)[: class_count**2]
    return counts.view(class_count, class_count).cpu().numpy()
