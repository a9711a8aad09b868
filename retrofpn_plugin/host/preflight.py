"""Stops a training run, before its first step, that would give a misleading result."""

from pathlib import Path
from typing import Any

from ..utils.errors import InputError


def check_run(trainer: Any, num_classes: int) -> None:
    """Validate the host `trainer`'s `weight`, and that its data has `num_classes` classes."""
    cfg = trainer.cfg
    if cfg.weight and not Path(cfg.weight).is_file():
        raise InputError(f"weight={cfg.weight!r} is not a file, so training would start from scratch. Correct it.")
    if cfg.data.num_classes != num_classes:
        raise InputError(
            f"The model predicts {num_classes} classes, and data.num_classes is {cfg.data.num_classes}. "
            "Make them agree."
        )
