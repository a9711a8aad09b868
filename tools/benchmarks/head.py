"""The head's forward and backward pass, including neighbour search, on the pyramid of a stock SpUNet."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from retrofpn_plugin import Level, RetroFPN
from retrofpn_plugin.ops import plain_path

from .clouds import LEVEL_CHANNELS, Scenes, build_voxel_pyramid
from .measure import get_peak_bytes, measure_best_times, reset_memory_baseline, run_in_subprocess
from .peers import import_peer, make_offset, search_brute_force
from .table import Row, format_megabytes, make_improvement_row, make_overhead_row

CLASS_COUNT = 19


@contextlib.contextmanager
def use_reference_head() -> Iterator[None]:
    """Run the head on the reference operators, with a peer library's neighbour search.

    The peer is faster than the reference search, because it does not break ties deterministically.
    """
    search = torch.compiler.disable(_search_pyramid_with_peer)
    with plain_path(), mock.patch("retrofpn_plugin.retro.head.find_pyramid_neighbours", search):
        yield


def _search_pyramid_with_peer(coords: list[Tensor], batches: list[Tensor], neighbour_counts: list[int]) -> list[Tensor]:
    """Replace `find_pyramid_neighbours` for a single scene."""
    return [
        index.int().contiguous()
        for index in map(_search_with_peer, coords, [*coords[1:], coords[-1]], neighbour_counts)
    ]


def _search_with_peer(query: Tensor, support: Tensor, k: int) -> Tensor:
    k = min(k, len(support))
    if query.is_cuda and importlib.util.find_spec("pointops"):
        from pointops import knn_query

        return knn_query(k, support, make_offset(len(support)), query, make_offset(len(query)))[0]
    if query.is_cuda:
        return search_brute_force(query, support, k)
    from pykdtree.kdtree import KDTree

    _, index = KDTree(support.numpy()).query(query.numpy(), k, sqr_dists=True)
    return torch.from_numpy(index.view(np.int32))


def make_step(levels: list[Level], use_reference: bool = False, use_compile: bool = False) -> Callable[[], None]:
    """Return a function that runs a new head's forward and backward pass.

    Args:
        levels: The result of `build_voxel_pyramid`.
        use_reference: Whether to run under `use_reference_head`.
        use_compile: Whether to wrap the head in `torch.compile`.
    """
    head = RetroFPN(LEVEL_CHANNELS, CLASS_COUNT).to(levels[0].feat.device)
    forward = torch.compile(head) if use_compile else head
    inputs = [*head.parameters(), *(level.feat for level in levels)]
    grad_outputs = [level.feat.new_empty(len(level.feat), CLASS_COUNT).normal_() for level in levels]

    def run_step() -> None:
        with use_reference_head() if use_reference else contextlib.nullcontext():
            torch.autograd.grad(forward(levels), inputs, grad_outputs)

    return run_step


def measure_head(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield the head's step time and activation memory on each scene, relative to the reference head."""
    if device == "cpu" and not import_peer("pykdtree"):
        return
    search_name = "pykdtree" if device == "cpu" else "pointops" if import_peer("pointops") else "brute force"
    reference_name = f"reference head, {search_name}"
    for name, coord in scenes.items():
        for voxel_count, min_speedup in [(10_000, 2 if device == "cpu" else 1.5), (100_000, 5), (300_000, 5)]:
            levels = build_voxel_pyramid(coord, voxel_count, device)
            workload = f"Step, {name}, {voxel_count:,} voxels"
            seconds = measure_best_times(
                {"ours": make_step(levels), reference_name: make_step(levels, use_reference=True)},
                5 if voxel_count < 50_000 else 2,
            )
            yield make_improvement_row(workload, seconds, min_speedup)
            if device == "cuda" and voxel_count == 100_000:
                compiled_step = make_step(levels, use_reference=True, use_compile=True)
                seconds = measure_best_times({"ours": make_step(levels), "torch.compile": compiled_step})
                yield make_improvement_row(workload, seconds, 2)
        activation_bytes = {
            "ours": run_in_subprocess(measure_activation_memory, coord, device, False),
            "reference head": run_in_subprocess(measure_activation_memory, coord, device, True),
        }
        yield make_improvement_row(f"Kept for backward, {name}, 100,000 voxels", activation_bytes, 4, format_megabytes)


def measure_activation_memory(coord: np.ndarray, device: str, use_reference: bool) -> int:
    """Return the bytes that remain allocated after a forward pass on 100,000 voxels, including the logits."""
    head = RetroFPN(LEVEL_CHANNELS, CLASS_COUNT).to(device)
    levels = build_voxel_pyramid(coord, 100_000, device)
    with use_reference_head() if use_reference else contextlib.nullcontext():
        head(levels)
        baseline_bytes = reset_memory_baseline(device)
        logits = head(levels)
        activation_bytes = reset_memory_baseline(device) - baseline_bytes
    del logits
    return activation_bytes


def measure_scaling(scenes: Scenes, device: str) -> Iterator[Row]:
    """Yield the growth in step time and peak memory for each tenfold increase in the last scene's voxel count."""
    name, coord = list(scenes.items())[-1]
    voxel_counts = (20_000, 200_000, 2_000_000)
    seconds = [
        measure_best_times({"ours": make_step(build_voxel_pyramid(coord, voxel_count, device))}, 2)["ours"]
        for voxel_count in voxel_counts
    ]
    peak_bytes = [run_in_subprocess(measure_step_memory, coord, voxel_count, device) for voxel_count in voxel_counts]
    for index in (1, 2):
        workload, baseline_name = f"{name}, {voxel_counts[index]:,} voxels", f"ours on {voxel_counts[index - 1]:,}"
        yield make_overhead_row(f"Step, {workload}", seconds[index], baseline_name, seconds[index - 1], 12)
        yield make_overhead_row(
            f"Peak memory, {workload}", peak_bytes[index], baseline_name, peak_bytes[index - 1], 12, format_megabytes
        )


def measure_step_memory(coord: np.ndarray, voxel_count: int, device: str) -> int:
    """Return the peak bytes that one step on `voxel_count` voxels allocates, excluding its inputs."""
    make_step(build_voxel_pyramid(coord, 5000, device))()  # load the kernels
    run_step = make_step(build_voxel_pyramid(coord, voxel_count, device))
    baseline_bytes = reset_memory_baseline(device)
    run_step()
    return get_peak_bytes(device) - baseline_bytes
