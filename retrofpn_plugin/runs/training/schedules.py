"""Optimisers and their learning rate schedules. A scheduler holds its optimiser as `scheduler.optimizer`."""

from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR

from ...data.hyperparameters import DEMO_HYPERPARAMETERS

MIN_PHASE_STEPS = 2  # OneCycleLR needs this many for warm-up, and as many for annealing


def build_segmentation_scheduler(model: nn.Module, step_count: int) -> LRScheduler:
    """Return a one-cycle schedule of `step_count` steps, with AdamW on the model's parameters."""
    step_count = max(step_count, 2 * MIN_PHASE_STEPS)
    optimizer = AdamW(model.parameters(), DEMO_HYPERPARAMETERS.lr, weight_decay=DEMO_HYPERPARAMETERS.weight_decay)
    return OneCycleLR(
        optimizer,
        max_lr=DEMO_HYPERPARAMETERS.lr,
        total_steps=step_count,
        pct_start=max(DEMO_HYPERPARAMETERS.pct_start, MIN_PHASE_STEPS / step_count),
        div_factor=DEMO_HYPERPARAMETERS.div_factor,
        final_div_factor=DEMO_HYPERPARAMETERS.final_div_factor,
    )


def build_classification_scheduler(model: nn.Module, step_count: int) -> LRScheduler:
    """Return the UFO-Net paper's cosine schedule over `step_count` steps, with SGD on the model's parameters."""
    return CosineAnnealingLR(SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4), step_count)
