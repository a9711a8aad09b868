"""Peak memory measurement."""

import contextlib
import re
from pathlib import Path

import torch


def get_peak_memory(device: str | None = None) -> int | None:
    """Return the peak memory in bytes since the process started or `reset_peak_memory` was called.

    Args:
        device: "cpu" measures the process even if a GPU is available.

    Returns:
        The peak of allocated tensors on a GPU, or the peak resident set size on a CPU. None if /proc is absent.
    """
    if torch.cuda.is_available() and device != "cpu":
        return torch.cuda.max_memory_allocated()
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return None
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status_path.read_text())[0])


def reset_peak_memory() -> None:
    """Reset the GPU's peak and, on Linux, the process's peak resident set size."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
