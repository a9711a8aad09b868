"""The optimisation loop that segmentation and classification share."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rich.progress import Progress
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ...checkpoints import find_non_finite_keys
from ...utils.divergence import LossMonitor

Batch = dict[str, Tensor]


@dataclass
class History:
    """Per-step measurements. The field names are keys of the resume checkpoint.

    Attributes:
        losses: For each scalar that the model returns, its value at every step.
        step_seconds: The duration of every step, excluding batch loading.
    """

    losses: dict[str, list[float]] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)

    @property
    def step_count(self) -> int:
        """The number of completed steps."""
        return len(self.step_seconds)


def add_progress_task(
    progress: Progress, description: str, step_count: int, completed_steps: int = 0
) -> Callable[[float], None]:
    """Add a progress bar of `step_count` steps, and return an `on_step` callback for `train_model` that advances it."""
    task_id = progress.add_task(description, total=step_count, completed=completed_steps)
    return lambda loss: progress.update(task_id, advance=1, note=f"loss {loss:.3f}")


def train_model(
    model: nn.Module,
    batches: Iterable[Batch],
    scheduler: LRScheduler,
    history: History,
    on_step: Callable[[float], None],
    deadline: float = math.inf,
) -> None:
    """Run one optimiser step per batch. On return, the weights and the latest loss are finite.

    Args:
        model: Maps a batch to a dict of scalar tensors that includes "loss", as Pointcept's models do.
        batches: Batches on the model's device.
        scheduler: Stepped after every batch, as is its optimiser. The gradients of a non-finite loss are discarded.
        history: Extended in place after every step.
        on_step: Called with the loss of every step.
        deadline: A `time.monotonic()` value. Training stops after the first step with a finite loss that ends later.

    Raises:
        InputError: If training diverges. The message names the step.
    """
    model.train()
    monitor = LossMonitor()
    for batch in batches:
        start_time = time.perf_counter()
        scheduler.optimizer.zero_grad()
        output = model(batch)
        output["loss"].backward()
        for name, loss in output.items():
            history.losses.setdefault(name, []).append(loss.item())
        monitor.add_loss(history.step_count + 1, history.losses["loss"][-1])
        if monitor.non_finite_count:
            scheduler.optimizer.zero_grad()  # the optimiser skips parameters without a gradient
        scheduler.optimizer.step()
        scheduler.step()
        history.step_seconds.append(time.perf_counter() - start_time)
        on_step(history.losses["loss"][-1])
        if monitor.has_reached_limit or (time.monotonic() > deadline and not monitor.non_finite_count):
            break
    if monitor.non_finite_count:
        raise monitor.create_error()
    if keys := find_non_finite_keys(model.state_dict()):
        raise monitor.create_error(keys[0])


def count_parameters(model: nn.Module) -> int:
    """Return the total number of elements in the model's parameters."""
    return sum(parameter.numel() for parameter in model.parameters())
