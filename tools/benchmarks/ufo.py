"""A UFO-Net training step on clouds of 1,024 points, compared with a direct transcription of the paper."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional as F

from retrofpn_plugin import UFONet
from retrofpn_plugin.data.synthetic.shapes import generate_shapes

from . import ufo_direct
from .clouds import Scenes
from .measure import get_peak_bytes, measure_best_times, reset_memory_baseline, run_in_subprocess
from .table import Row, format_megabytes, make_improvement_row

VARIANTS = ("ours", "direct transcription")


def make_step(variant: str, batch_size: int, device: str) -> Callable[[], None]:
    """Return a function that runs one SGD step of a new UFONet on generated shapes. `variant` is one of `VARIANTS`."""
    network = UFONet().to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    shapes = generate_shapes(batch_size, 1024, seed=0)
    points, category = torch.from_numpy(shapes.points).to(device), torch.from_numpy(shapes.category).to(device)

    def run_step() -> None:
        logits = network(points) if variant == "ours" else ufo_direct.forward(network, points)
        F.cross_entropy(logits, category).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_step_memory(variant: str, batch_size: int, device: str) -> int:
    """Return the peak bytes that one step allocates, excluding the weights and the optimiser state."""
    run_step = make_step(variant, batch_size, device)
    run_step()
    baseline_bytes = reset_memory_baseline(device)
    run_step()
    return get_peak_bytes(device) - baseline_bytes


def measure_ufonet(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield the step time and peak memory for batches of 32 and 1. `scenes` is unused."""
    for batch_size in (32, 1):
        seconds = measure_best_times({variant: make_step(variant, batch_size, device) for variant in VARIANTS}, 3)
        yield make_improvement_row(f"Step, batch of {batch_size}", seconds, 2)
        peak_bytes = {
            variant: run_in_subprocess(measure_step_memory, variant, batch_size, device) for variant in VARIANTS
        }
        yield make_improvement_row(f"Peak memory, batch of {batch_size}", peak_bytes, 2, format_megabytes)
