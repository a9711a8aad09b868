"""A run of the standalone training loop, which `retrofpn demo` writes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.divergence import LossMonitor
from .base import Costs, ModelKind, Run, RunMetrics, RunSettings, SceneView, Task, flatten_options
from .metrics import compute_class_accuracy_from_counts, compute_overall_accuracy_from_counts
from .records import VIEW_FILE, WEIGHTS_FILE, ClassificationRecord, SegmentationRecord, read_run_record
from .scores import LAST_CHECKPOINT, CheckpointKind, Protocol, Score, ScoreKey, Stage
from .segmenter import Segmenter


class StandaloneRun(Run):
    """A directory with `run.json`, one checkpoint and, in segmentation, a stored scene view."""

    @cached_property
    def _record(self) -> SegmentationRecord | ClassificationRecord:
        return read_run_record(self.directory)

    @cached_property
    def settings(self) -> RunSettings:
        record = self._record
        options: dict[str, Any] = dict(steps=len(record.losses.get("loss", [])))
        if isinstance(record, ClassificationRecord):
            task, model_kind = Task.CLASSIFICATION, ModelKind.UFO_NET
            options["model"] = record.network
        else:
            task, model_kind = Task.SEGMENTATION, ModelKind.BASELINE if record.retro is None else ModelKind.RETRO_FPN
            options["model"] = dict(type=model_kind.value, backbone=record.backbone, retro=record.retro)
            options["data"] = record.preprocessing
            options["recipe"] = record.recipe or "unrecorded"
        return RunSettings(task, model_kind, record.class_names, record.seed, flatten_options(options))

    @cached_property
    def metrics(self) -> RunMetrics:
        record, scores = self._record, {}
        if isinstance(record, ClassificationRecord):
            counts_by_protocol = {Protocol.SINGLE_PASS: record.correct, Protocol.VOTING: record.correct_with_voting}
            for protocol, correct_counts in counts_by_protocol.items():
                scores[ScoreKey(Stage.TEST, protocol, record.data, LAST_CHECKPOINT)] = Score(
                    compute_class_accuracy_from_counts(correct_counts, record.test_shapes),
                    compute_overall_accuracy_from_counts(correct_counts, record.test_shapes),
                )
        else:
            scores[ScoreKey(Stage.VALIDATION, Protocol.SINGLE_PASS, record.data, LAST_CHECKPOINT)] = Score(record.iou)
        costs = Costs(record.parameters, record.step_seconds, record.inference_seconds, record.peak_memory)
        monitor = LossMonitor()
        for step, loss in enumerate(record.losses.get("loss", []), start=1):
            monitor.add_loss(step, loss)
        return RunMetrics(scores, costs, record.losses, monitor.onset_step if monitor.non_finite_count else None)

    @property
    def checkpoint(self) -> Path:
        return self.directory / WEIGHTS_FILE

    @property
    def is_finished(self) -> bool:
        return True  # the directory is written only after evaluation

    @property
    def has_unique_name(self) -> bool:
        return False

    def load_model(self) -> Segmenter:
        from .standalone_model import load_segmenter  # imports torch

        return load_segmenter(self.directory)

    def load_scene_view(self, checkpoint_kind: CheckpointKind) -> SceneView:
        with np.load(self.directory / VIEW_FILE) as arrays:
            return SceneView(arrays["coord"], arrays["truth"], arrays["levels"])
