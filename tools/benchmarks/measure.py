"""Time and memory measurement."""

import ctypes
import gc
import math
import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from retrofpn_plugin.utils.memory import get_peak_memory, reset_peak_memory

# Short calls repeat for this long, so that the previous implementation's spinning threads do not affect them all.
MIN_ROUND_SECONDS = 0.25
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def measure_best_times(implementations: Mapping[str, Callable[[], Any]], round_count: int = 5) -> dict[str, float]:
    """Time the implementations in interleaved rounds, so that drift affects them equally.

    Args:
        implementations: Functions without arguments, by name.
        round_count: The number of measured rounds, which follow one warm-up round.

    Returns:
        The minimum duration of one call in seconds, by name.
    """
    best_seconds = dict.fromkeys(implementations, math.inf)
    for round_index in range(round_count + 1):
        for name, function in implementations.items():
            elapsed_seconds = 0.0
            while elapsed_seconds < MIN_ROUND_SECONDS:
                start_time = time.perf_counter()
                function()
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                seconds = time.perf_counter() - start_time
                elapsed_seconds += seconds
                if round_index > 0:
                    best_seconds[name] = min(best_seconds[name], seconds)
    return best_seconds


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)` from a new process whose allocator unmaps freed blocks, so that its RSS is accurate.

    Requires Linux with glibc.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _lower_mmap_threshold) as executor:
        return executor.submit(function, *args).result()


def _lower_mmap_threshold() -> None:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * 1024)


def reset_memory_baseline(device: str) -> int:
    """Release unused memory, reset the peak that `get_peak_bytes` reads, and return the bytes in use on `device`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak_memory()
    return get_peak_bytes(device)


def get_peak_bytes(device: str) -> int:
    """Return the peak memory on `device` since the last reset, or 0 if the platform does not report it."""
    return get_peak_memory(device) or 0
