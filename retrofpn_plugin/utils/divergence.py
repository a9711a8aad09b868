"""The definition of a diverged training run, which the training loops and the reports share. It imports no torch."""

import math

from .errors import InputError

# A float16 overflow, or a batch without labels, gives an isolated non-finite loss that leaves the weights unchanged.
MAX_NON_FINITE_STEPS = 10
DIVERGENCE_PREFIX = "Training diverged at step "


class LossMonitor:
    """Counts the consecutive steps, up to the latest, whose loss is NaN or infinite.

    Attributes:
        step: The number of the latest step, from 1.
        non_finite_count: The length of that sequence of steps; 0 if the latest loss is finite.
    """

    def __init__(self) -> None:
        self.step = self.non_finite_count = 0

    def add_loss(self, step: int, loss: float) -> None:
        """Record the loss of the step with the number `step`."""
        self.step, self.non_finite_count = step, 0 if math.isfinite(loss) else self.non_finite_count + 1

    @property
    def has_reached_limit(self) -> bool:
        """Whether the latest `MAX_NON_FINITE_STEPS` losses are all non-finite."""
        return self.non_finite_count >= MAX_NON_FINITE_STEPS

    @property
    def onset_step(self) -> int:
        """The first step of the non-finite sequence, or the latest step if its loss is finite."""
        return self.step - max(self.non_finite_count - 1, 0)

    def create_error(self, non_finite_key: str | None = None) -> InputError:
        """Return the error that stops training, for the latest losses or for the state dict entry `non_finite_key`."""
        subject = "the loss" if non_finite_key is None else non_finite_key
        return InputError(
            f"{DIVERGENCE_PREFIX}{self.onset_step}: {subject} is non-finite (NaN or infinity) at step {self.step}. "
            "No checkpoint was replaced. Lower the learning rate, turn off mixed precision, or check the data for NaN."
        )
