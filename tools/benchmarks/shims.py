"""Full training steps of the stock SpUNet, PTv2 and PTv3, on shims and on the compiled packages."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch

from retrofpn_plugin.host.checkout import find_checkout
from retrofpn_plugin.host.shims.selection import SHIMS_VARIABLE, find_package_error, select_shims

from .clouds import Scenes, sample_voxels
from .measure import measure_best_times
from .stock_models import CPU_VOXEL_COUNT, build_workloads, make_batch
from .table import Row, make_overhead_row, report_skipped

# The compiled packages that each model calls.
COMPILED_PACKAGES = {
    "SpUNet": ["spconv"],
    "PTv2": ["torch_scatter", "voxel_grid", "pointops"],
    "PTv3": ["spconv", "torch_scatter", "flash_attn"],
}
_worker_state: dict[str, Callable] = {}


def measure_shim_cost(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield each model's step time with shims, relative to the compiled packages.

    Each variant runs in its own process, because a process imports either a package or its shim.
    """
    if find_checkout() is None or (device == "cuda") != torch.cuda.is_available():
        report_skipped("the shims section", "it requires Pointcept, and runs only on the default device")
        return
    for name, packages in COMPILED_PACKAGES.items():
        installed = [
            package for package in packages if package not in select_shims() and not find_package_error(package)
        ]
        if not installed:
            report_skipped(name, f"none of {', '.join(packages)} is usable on this machine")
            continue
        shims = ["spconv_triton" if (package, device) == ("spconv", "cuda") else package for package in installed]
        coord = next(iter(scenes.values()))
        batch = make_batch(scenes, name, 3) if device == "cuda" else [sample_voxels(coord, CPU_VOXEL_COUNT)]
        with (
            _start_worker([*select_shims(), *shims], name, batch, device) as shim_worker,
            _start_worker([*select_shims()], name, batch, device) as compiled_worker,
        ):
            workers = dict(shims=shim_worker, compiled=compiled_worker)
            # Start both workers and compile their kernels concurrently.
            for future in [worker.submit(_run_worker_step) for worker in workers.values()]:
                future.result()
            steps = {variant: partial(_run_step_in_worker, worker) for variant, worker in workers.items()}
            seconds = measure_best_times(steps, 8)
        workload = f"{name}, {sum(map(len, batch)):,} voxels, step"
        yield make_overhead_row(workload, seconds["shims"], f"real {', '.join(installed)}", seconds["compiled"], 1.05)


def _start_worker(*arguments: object) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialise_worker, arguments)


def _initialise_worker(shims: list[str], name: str, batch: list[np.ndarray], device: str) -> None:
    os.environ[SHIMS_VARIABLE] = ",".join(shims)
    _worker_state["step"], _ = build_workloads(name, "whole", batch, device)


def _run_step_in_worker(worker: ProcessPoolExecutor) -> None:
    worker.submit(_run_worker_step).result()


def _run_worker_step() -> None:
    _worker_state["step"]()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
