"""Guards against `torch.jit.trace`, which records the example's sizes and branches as constants."""

import torch

from .errors import InputError


def is_tracing() -> bool:
    """Return whether `torch.jit.trace` is recording. Recent torch releases remove TorchScript."""
    return hasattr(torch.jit, "is_tracing") and torch.jit.is_tracing()


def check_not_tracing(name: str) -> None:
    """Raise `InputError` if `torch.jit.trace` is recording `name`, whose control flow depends on its input."""
    if is_tracing():
        raise InputError(
            f"{name} does not support torch.jit.trace: the trace would apply the example's sizes to every input. "
            "Call it directly, or use torch.compile."
        )
