"""The state that both the metrics file and the logs of a Pointcept run are read into."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from ...host.metrics_events import StepEvent
from ...utils.divergence import LossMonitor
from ..base import Costs, RunMetrics, Task
from ..scores import LAST_CHECKPOINT, CheckpointId, CheckpointKind, Protocol, Score, ScoreKey, Stage


class EvaluationSetup(NamedTuple):
    """The parts of a run's config that are needed to interpret its scores."""

    task: Task
    class_count: int
    splits: dict[Stage, str]  # a description of each configured split

    def make_score_key(self, stage: Stage, protocol: Protocol, checkpoint: CheckpointId) -> ScoreKey:
        return ScoreKey(stage, protocol, self.splits.get(stage, ""), checkpoint)


@dataclass
class RunHistory:
    """What a run has reported, over all its resumptions."""

    seed: int | None = None
    initial_checkpoint: str | None = None
    parameter_count: int | None = None
    peak_memory: int | None = None
    inference_seconds: float | None = None  # the median for one scene, with all of the tester's passes
    steps: dict[int, StepEvent] = field(default_factory=dict)  # by number, because a resumed run repeats some
    latest_step: StepEvent | None = None
    scores: dict[ScoreKey, Score] = field(default_factory=dict)
    # Evidence about the weights after the latest step, which only the log has.
    validation_losses: list[float] = field(default_factory=list)
    stop_step: int | None = None  # where the trainer itself reported divergence

    def add_step(self, step: StepEvent) -> None:
        """Record a training step, which invalidates the scores of the earlier weights."""
        self.steps[step.number] = self.latest_step = step
        self.scores.clear()
        self.validation_losses, self.stop_step = [], None

    def add_peak_memory(self, byte_count: int) -> None:
        self.peak_memory = max(self.peak_memory or 0, byte_count)

    def get_latest_checkpoint(self) -> CheckpointId:
        """Identify the weights after the latest step."""
        if self.latest_step and self.latest_step.number < self.latest_step.total:
            return CheckpointId(CheckpointKind.UNFINISHED, epoch=self.latest_step.epoch)
        return LAST_CHECKPOINT

    def find_divergence_step(self) -> int | None:
        """Return the step at which training diverged, or None if it did not.

        A non-finite loss in the last few steps is isolated only if a finite validation loss follows it.
        """
        if self.stop_step is not None or self.latest_step is None:
            return self.stop_step
        monitor = LossMonitor()
        for number in sorted(self.steps):
            if number <= self.latest_step.number:  # later ones precede a resumption
                monitor.add_loss(number, self.steps[number].losses.get("loss", 0.0))
        if self.validation_losses:
            has_diverged = not any(map(math.isfinite, self.validation_losses))
        else:
            has_diverged = monitor.non_finite_count > 0
        return monitor.onset_step if has_diverged or monitor.has_reached_limit else None

    def compute_metrics(self) -> RunMetrics:
        steps = [self.steps[number] for number in sorted(self.steps)]
        losses: dict[str, list[float]] = {}
        for step in steps:
            for name, value in step.losses.items():
                losses.setdefault(name, []).append(value)
        durations = [step.seconds for step in steps if step.seconds is not None]
        step_seconds = statistics.median(durations) if durations else None
        costs = Costs(self.parameter_count, step_seconds, self.inference_seconds, self.peak_memory)
        return RunMetrics(self.scores, costs, losses, self.find_divergence_step())
