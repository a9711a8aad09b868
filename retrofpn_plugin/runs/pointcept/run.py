"""A run of Pointcept's trainer."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...host.metrics_events import METRICS_FILE, RECORDER_HOOK
from ...utils.errors import InputError
from ..base import ModelKind, Run, RunMetrics, RunSettings, SceneView, Task, flatten_options
from ..scores import CheckpointKind, Stage
from ..segmenter import Segmenter
from . import layout
from .config import read_config
from .history import EvaluationSetup, RunHistory
from .log_parser import parse_logs
from .metrics_reader import read_metrics_file

_MODEL_KINDS = {"RetroFPNSegmentor": ModelKind.RETRO_FPN, "UFONetClassifier": ModelKind.UFO_NET}
_SPLIT_KEYS = {Stage.VALIDATION: "val", Stage.TEST: "test"}
_PER_RUN_KEYS = ("seed", "save_path", "resume", "weight")


class _ParsedConfig(NamedTuple):
    variables: dict[str, Any]  # without the recorder hook, which does not affect the results
    has_recorder: bool
    model_kind: ModelKind
    class_names: list[str]
    evaluation: EvaluationSetup


class PointceptRun(Run):
    """A `save_path` of tools/train.py or tools/test.py. Loading its model needs Pointcept and executes `config.py`."""

    @cached_property
    def settings(self) -> RunSettings:
        config, history = self._config, self._history
        options = {key: value for key, value in config.variables.items() if key not in _PER_RUN_KEYS}
        # tools/test.py overwrites config.py with its own weight and seed, so the history takes precedence.
        options["weight"] = history.initial_checkpoint
        return RunSettings(
            task=config.evaluation.task,
            model_kind=config.model_kind,
            class_names=config.class_names,
            seed=config.variables.get("seed") if history.seed is None else history.seed,
            options=flatten_options(options),
            initial_checkpoint=Path(history.initial_checkpoint) if history.initial_checkpoint else None,
        )

    @cached_property
    def metrics(self) -> RunMetrics:
        return self._history.compute_metrics()

    @property
    def checkpoint(self) -> Path:
        return self.directory / layout.LAST_CHECKPOINT_FILE

    @property
    def is_finished(self) -> bool:
        if self._is_from_compare() and not (self.directory / layout.FINISHED_FILE).exists():
            return False
        return any(key.checkpoint.kind is not CheckpointKind.UNFINISHED for key in self.metrics.scores)

    @property
    def has_unique_name(self) -> bool:
        return self._is_from_compare()

    def load_model(self) -> Segmenter:
        from .segmenter import load_segmenter  # imports torch

        return load_segmenter(self.directory, self.checkpoint)

    def load_scene_view(self, checkpoint_kind: CheckpointKind) -> SceneView:
        from ...host.checkout import use_host
        from ...host.inference import HostInference
        from ...host.shims.cuda import redirect_cuda_to_cpu
        from ..standalone_model import compute_scene_view
        from .dataset_check import check_dataset_unchanged

        check_dataset_unchanged(use_host(), self._config.variables)
        is_best = checkpoint_kind is CheckpointKind.BEST
        checkpoint = self.directory / layout.BEST_CHECKPOINT_FILE if is_best else self.checkpoint
        inference = HostInference(self.directory / layout.CONFIG_FILE, checkpoint)
        with redirect_cuda_to_cpu():
            return SceneView(**compute_scene_view(inference.model, inference.load_validation_batch()))

    def _is_from_compare(self) -> bool:
        return (self.directory / layout.SETTINGS_FILE).exists()

    @cached_property
    def _config(self) -> _ParsedConfig:
        path = self.directory / layout.CONFIG_FILE
        variables = read_config(path)
        try:
            model_type, data = str(variables["model"]["type"]), variables["data"]
            class_names = list(map(str, data["names"]))
            splits = {
                stage: f"split {data[key]['split']} of {data[key]['data_root']}"
                for stage, key in _SPLIT_KEYS.items()
                if key in data
            }
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is not a segmentation or classification config: no {error}.") from error
        hooks, recorder = variables.get("hooks"), dict(type=RECORDER_HOOK)
        has_recorder = isinstance(hooks, list) and recorder in hooks
        if has_recorder:
            variables["hooks"].remove(recorder)
        task = Task.CLASSIFICATION if "Classifier" in model_type else Task.SEGMENTATION
        model_kind = _MODEL_KINDS.get(model_type, ModelKind.BASELINE)
        evaluation = EvaluationSetup(task, len(class_names), splits)
        return _ParsedConfig(variables, has_recorder, model_kind, class_names, evaluation)

    @cached_property
    def _history(self) -> RunHistory:
        """Read the metrics file, and the logs only for what it lacks."""
        setup, metrics_path = self._config.evaluation, self.directory / METRICS_FILE
        # Without the hook in the config, a metrics file is left over from an earlier run in this directory.
        if not (self._config.has_recorder and metrics_path.is_file()):
            return parse_logs(self.directory, setup)[0]
        recorded = read_metrics_file(metrics_path, setup)
        has_every_stage = {key.stage for key in recorded.scores} == set(Stage)
        # NaN logits give one class to every point. Only the log can tell that from a poor model.
        predicts_one_class = any(sum(map(bool, score.per_class)) < 2 for score in recorded.scores.values())
        may_have_diverged = predicts_one_class or recorded.find_divergence_step() is not None
        if has_every_stage and not may_have_diverged and not (self.directory / layout.TEST_LOG_FILE).exists():
            return recorded
        logged, test_script_scores = parse_logs(self.directory, setup)
        if len(logged.steps) > len(recorded.steps):  # training was resumed without the hook
            return logged
        # The logs supply the scores of an evaluator or tester that the hook cannot observe, and of tools/test.py.
        recorded.scores = logged.scores | recorded.scores | test_script_scores
        recorded.validation_losses, recorded.stop_step = logged.validation_losses, logged.stop_step
        if test_script_scores or recorded.inference_seconds is None:
            recorded.inference_seconds = logged.inference_seconds
        return recorded
