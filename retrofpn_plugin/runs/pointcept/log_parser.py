"""Parses train.log and test.log, for the runs and evaluations that the metrics file does not cover.

Validation and test both log "Val result", so they are distinguished by the source file in the log record.
"""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from ...host.metrics_events import StepEvent
from ...utils.divergence import DIVERGENCE_PREFIX
from ..base import Task
from ..scores import BEST_CHECKPOINT, CheckpointId, CheckpointKind, Protocol, Score, ScoreKey, Stage
from .history import EvaluationSetup, RunHistory
from .layout import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, TEST_LOG_FILE, TRAIN_LOG_FILE

_TESTER_SOURCE = "test.py"
_NUMBER = r"(?:-?\d{1,40}\.\d+|nan|-?inf)"
_FRACTION = r"(?:0\.\d{4}|1\.0000)"  # Pointcept's format for scores, so that a truncated one does not match
_RECORD = re.compile(r"\[(?P<time>[\d-]+ [\d:,]+) \w+ (?P<source>\S+) line \d+ \d+\] (?P<message>.*)")
_STEP = re.compile(r"Train: \[(\d{1,9})/(\d{1,9})\]\[(\d{1,9})/(\d{1,9})\] (.*)Lr: ")
_STEP_TIMES = re.compile(rf"Data (?P<data>{_NUMBER}) \S+ Batch (?P<batch>{_NUMBER}) ")
_LOSS = re.compile(rf"\b(\w+): ({_NUMBER}) ")
_RESULT = re.compile(rf"Val result: (?P<has_iou>mIoU/)?mAcc/allAcc (?:{_NUMBER}/)+(?P<accuracy>{_FRACTION})\.?$")
_CLASS_RESULT = re.compile(rf"Class_(\d{{1,9}}) ?-.* Result: iou/accuracy ({_FRACTION})(?:/({_FRACTION}))?$")
_VALIDATION_BATCH = re.compile(rf"(?:Interp\. )?Test: \[\d+/\d+\] Loss ({_NUMBER}) ")
_DIVERGENCE = re.compile(rf"{DIVERGENCE_PREFIX}(\d{{1,30}}):")
_TESTED_SCENE = re.compile(rf"Test: .* Batch ({_NUMBER}) \(")


def parse_logs(run_directory: Path, setup: EvaluationSetup) -> tuple[RunHistory, dict[ScoreKey, Score]]:
    """Parse whichever logs exist, skipping unrecognised lines.

    Returns:
        The history from both logs, and the subset of its scores that tools/test.py logged.
    """
    parser = _LogParser(run_directory, setup)
    parser.parse_file(TRAIN_LOG_FILE)
    test_script_scores = parser.parse_file(TEST_LOG_FILE)
    return parser.history, test_script_scores


def _parse_step(message: str) -> StepEvent | None:
    if not (match := _STEP.search(message)):
        return None
    epoch, epoch_count, iteration, steps_per_epoch = map(int, match.groups()[:4])
    times = _STEP_TIMES.match(match[5])
    return StepEvent(
        number=(epoch - 1) * steps_per_epoch + iteration,
        total=epoch_count * steps_per_epoch,
        epoch=epoch,
        seconds=float(times["batch"]) - float(times["data"]) if times else None,
        losses={name: float(value) for name, value in _LOSS.findall(match[5])},
    )


@dataclass
class _PendingScore:
    """A "Val result" whose per-class lines are still being read."""

    key: ScoreKey
    overall_accuracy: float | None
    per_class: list[float] = field(default_factory=list)


class _LogParser:
    def __init__(self, run_directory: Path, setup: EvaluationSetup) -> None:
        self.run_directory, self.setup = run_directory, setup
        self.history = RunHistory()
        self.file_scores: dict[ScoreKey, Score] = {}  # those of the current file
        self.latest_step_time = ""
        self.tested_checkpoint: CheckpointId | None = None  # None if unknown
        self.scene_seconds: list[float] = []
        self.pending_score: _PendingScore | None = None

    def parse_file(self, name: str) -> dict[ScoreKey, Score]:
        """Update `history` from one log, and return the scores in it."""
        self.file_scores = {}
        if (path := self.run_directory / name).is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                for line in file:
                    self._parse_line(line.rstrip("\n"), is_training=name == TRAIN_LOG_FILE)
        return self.file_scores

    def _parse_line(self, line: str, is_training: bool) -> None:
        history = self.history
        if not (record := _RECORD.match(line)):  # a line of the logged config
            if is_training and history.seed is None and (match := re.fullmatch(r"seed = (\d{1,30})", line)):
                history.seed = int(match[1])
            return
        message, is_tester = record["message"], record["source"] == _TESTER_SOURCE
        if step := _parse_step(message):
            history.add_step(step)
            self.latest_step_time = record["time"]
        elif match := _VALIDATION_BATCH.match(message):
            history.validation_losses.append(float(match[1]))
        elif match := _DIVERGENCE.match(message):
            history.stop_step = int(match[1])
        elif match := re.fullmatch(r"Num params: (\d{1,30})", message):
            history.parameter_count = int(match[1])
        elif match := re.fullmatch(r"Peak memory: (\d{1,30}) bytes", message):
            history.add_peak_memory(int(match[1]))
        elif match := re.match(r"=> Testing on model_(last|best)", message):
            self._start_test(history.get_latest_checkpoint() if match[1] == "last" else BEST_CHECKPOINT)
        elif match := re.match(r"Loading weight at: (.*)", message):
            if not is_training:
                self._start_test(self._identify_checkpoint(PurePath(match[1]), record["time"]))
            elif not history.steps:
                history.initial_checkpoint = match[1]
        elif message.endswith("loaded pred and label."):
            self.tested_checkpoint = None  # cached predictions may come from any checkpoint
        elif is_tester and (match := _TESTED_SCENE.match(message)):
            self.scene_seconds.append(float(match[1]))
        elif match := _RESULT.match(message):
            self._start_score(is_tester, is_voting=not match["has_iou"], overall_accuracy=float(match["accuracy"]))
        elif match := _CLASS_RESULT.match(message):
            # The values are IoU and accuracy, or accuracy alone from the voting tester.
            value = match[3] if self.setup.task is Task.CLASSIFICATION and match[3] else match[2]
            self._add_class_score(int(match[1]), float(value))

    def _identify_checkpoint(self, path: PurePath, load_time: str) -> CheckpointId:
        """A file counts as this run's last or best checkpoint only if it was loaded after the latest step."""
        is_current = path.parent.parent.name == self.run_directory.resolve().name and load_time >= self.latest_step_time
        if is_current or not self.history.steps:
            if path.name == LAST_CHECKPOINT_FILE.name:
                return self.history.get_latest_checkpoint()
            if path.name == BEST_CHECKPOINT_FILE.name:
                return BEST_CHECKPOINT
        return CheckpointId(CheckpointKind.EXTERNAL, path=str(path))

    def _start_test(self, checkpoint: CheckpointId) -> None:
        self.tested_checkpoint, self.scene_seconds = checkpoint, []

    def _start_score(self, is_test: bool, is_voting: bool, overall_accuracy: float) -> None:
        self.pending_score = None
        if not is_test:
            checkpoint = self.history.get_latest_checkpoint()
            key = self.setup.make_score_key(Stage.VALIDATION, Protocol.SINGLE_PASS, checkpoint)
        elif self.tested_checkpoint is not None:
            protocol = Protocol.VOTING if is_voting else Protocol.HOST_TESTER
            key = self.setup.make_score_key(Stage.TEST, protocol, self.tested_checkpoint)
            self.history.inference_seconds = statistics.median(self.scene_seconds) if self.scene_seconds else None
        else:
            return
        self.pending_score = _PendingScore(key, overall_accuracy if self.setup.task is Task.CLASSIFICATION else None)

    def _add_class_score(self, class_index: int, value: float) -> None:
        if (pending := self.pending_score) is None:
            return
        if class_index == len(pending.per_class):
            pending.per_class.append(value)
        if len(pending.per_class) == self.setup.class_count:
            score = Score(pending.per_class, pending.overall_accuracy)
            self.history.scores[pending.key] = self.file_scores[pending.key] = score
            self.pending_score = None
