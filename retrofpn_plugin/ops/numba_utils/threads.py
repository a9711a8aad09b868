"""Runs kernels on torch's OpenMP threads.

Those busy-wait for some milliseconds after each torch operation, so a second pool would contend with them for the
cores. Numba's `parallel=True` also aborts a forked data loader worker, and has a separate thread count.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

MIN_PARALLEL_WORK = 2048  # in points; below it, waking a thread costs more time than it saves
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Resolved through torch's own libraries, so it is torch's OpenMP runtime. Linux builds have it.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_jobs(jobs: Sequence[Callable[[], Any]], work: int) -> None:
    """Call every job, and re-raise the first exception. Threads share one queue, so jobs may differ in duration.

    Args:
        jobs: Functions that release the GIL.
        work: Their total cost in points. Below MIN_PARALLEL_WORK they run on the calling thread.
    """
    queue, errors = iter(jobs), []

    def drain_queue(_: Any = None) -> None:
        try:
            for job in queue:
                job()
        except BaseException as error:  # a ctypes callback would print and discard it
            errors.append(error)

    thread_count = torch.get_num_threads()
    if thread_count == 1 or len(jobs) == 1 or work < MIN_PARALLEL_WORK:
        drain_queue()
    elif _gomp_parallel is not None:
        _gomp_parallel(_Callback(drain_queue), None, thread_count, 0)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            pool.map(drain_queue, range(thread_count))
    if errors:
        raise errors[0]


def split_range(item_count: int, part_count: int) -> list[tuple[int, int]]:
    """Return (begin, end) of `part_count` consecutive, nearly equal parts of range(item_count)."""
    return [(item_count * part // part_count, item_count * (part + 1) // part_count) for part in range(part_count)]


def make_range_jobs(
    kernel: Callable[..., None], item_count: int, work: int, *args: Any, jobs_per_thread: int = 4
) -> list[Callable[[], None]]:
    """Return jobs that call `kernel(begin, end, *args)` on the parts of range(item_count). `work` is in points."""
    job_count = max(1, min(item_count, jobs_per_thread * torch.get_num_threads(), 2 * work // MIN_PARALLEL_WORK))
    return [functools.partial(kernel, begin, end, *args) for begin, end in split_range(item_count, job_count)]


def run_over_range(kernel: Callable[..., None], item_count: int, work: int, *args: Any) -> None:
    """Run the jobs of `make_range_jobs`."""
    run_jobs(make_range_jobs(kernel, item_count, work, *args), work)
