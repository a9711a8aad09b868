"""Whole training steps and inference of the stock configs, with and without the head. Requires Pointcept."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.profiler import DeviceType, profile

from retrofpn_plugin.host.checkout import find_checkout, use_host
from retrofpn_plugin.host.shims import pointops as pointops_shim
from retrofpn_plugin.host.shims.selection import select_shims

from .clouds import Scenes, sample_voxels
from .measure import get_peak_bytes, measure_best_times, reset_memory_baseline, run_in_subprocess
from .stock_models import CPU_VOXEL_COUNT, STOCK_MODELS, build_workloads, make_batch
from .table import Row, format_megabytes, make_improvement_row, make_overhead_row, report_skipped

GPU_SWEEP_COUNTS = {"SpUNet": (1, 3, 8), "PTv2": (1, 3), "PTv3": (1, 3, 8), "PTv1": (1,)}
WARM_UP_VOXEL_COUNT = 1500
VARIANTS = ("whole", "baseline")
BASELINE_NAME = "without the head"


def measure_backbones(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield each backbone's training time, inference time and peak memory, with and without the head."""
    if find_checkout() is None or (device == "cuda") != torch.cuda.is_available():
        report_skipped("the backbones section", "it requires Pointcept, and runs only on the default device")
        return
    root = use_host()
    for name, (config_path, _) in STOCK_MODELS.items():
        if not (root / "configs" / config_path).exists():
            report_skipped(name, f"{config_path} is not installed. Run retrofpn install-configs")
        elif device == "cuda":
            for sweep_count in GPU_SWEEP_COUNTS.get(name, ()):
                yield from _measure_model(name, make_batch(scenes, name, sweep_count), device)
        elif name.startswith("Slim"):
            yield from _measure_model(name, make_batch(scenes, name, 1), device, max_ratio=1.2)
        else:
            yield from _measure_model(name, [sample_voxels(next(iter(scenes.values())), CPU_VOXEL_COUNT)], device)


def _measure_model(name: str, batch: list[np.ndarray], device: str, max_ratio: float = 1.1) -> Iterator[Row]:
    workload = f"{name}, {sum(map(len, batch)):,} voxels"

    def make_row(label: str, values: dict[str, float], *formatter: Callable[[float], str]) -> Row:
        ours, baseline = values["whole"], values["baseline"]
        return make_overhead_row(f"{workload}, {label}", ours, BASELINE_NAME, baseline, max_ratio, *formatter)

    measure_memory = (
        measure_training_memory if device == "cuda" else partial(run_in_subprocess, measure_training_memory)
    )
    peak_bytes = {variant: measure_memory(name, variant, batch, device) for variant in VARIANTS}
    workloads = {variant: build_workloads(name, variant, batch, device) for variant in VARIANTS}
    steps = {variant: run_step for variant, (run_step, _) in workloads.items()}
    yield make_row("training step", measure_best_times(steps, 4))
    yield make_row("inference", measure_best_times({variant: infer for variant, (_, infer) in workloads.items()}, 4))
    yield make_row("peak memory in training", peak_bytes, format_megabytes)
    if device != "cuda":
        return
    head_profile, baseline_profile = (profile_step(step) for step in steps.values())
    for key, value in head_profile.items():
        yield f"{workload}, {key}", value, BASELINE_NAME, baseline_profile[key], "", ""
    if name in ("PTv1", "PTv2") and "pointops" not in select_shims():
        use_our_search = mock.patch.multiple(
            "pointops", **{key: getattr(pointops_shim, key) for key in pointops_shim.__all__}
        )
        seconds = measure_best_times({"ours": use_our_search(steps["whole"]), "stock": steps["baseline"]}, 4)
        yield make_improvement_row(f"{workload}, training step with the head and our search", seconds, 1)


def measure_training_memory(name: str, variant: str, batch: list[np.ndarray], device: str) -> int:
    """Return the peak bytes of two steps, including weights and optimiser state but not imports or compiled code.

    The arguments are those of `build_workloads`.
    """
    # On a GPU, the warm-up has the full size, because autotuning for that size also allocates memory.
    warm_up_batch = batch if device == "cuda" else [batch[0][:: len(batch[0]) // WARM_UP_VOXEL_COUNT]]
    build_workloads(name, variant, warm_up_batch, device)[0]()
    baseline_bytes = reset_memory_baseline(device)
    run_step, _ = build_workloads(name, variant, batch, device)
    run_step()
    run_step()
    return get_peak_bytes(device) - baseline_bytes


def profile_step(step: Callable[[], None]) -> dict[str, str]:
    """Profile one call of `step`, and return its formatted CUDA launch count, kernel time and synchronisation count."""
    with profile() as profiler:
        step()
        torch.cuda.synchronize()
    events = profiler.events()
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    return {
        "kernels and copies": f"{len(kernels):,}",
        "kernel time": f"{sum(event.device_time for event in kernels) / 1e3:.0f} ms",
        "synchronisations": str(sum(event.name == "cudaStreamSynchronize" for event in events)),
    }
