"""Exact farthest point sampling on ragged batches."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...utils.errors import InputError
from ...utils.settings import convert_to_builtin
from ...utils.tracing import check_not_tracing
from ..checks import check_clouds, prepare_coordinates
from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_cloud
from ..registration import define_custom_op, register_non_differentiable
from . import reference

# The Triton kernel is specialised on the largest scene's size, rounded up to a power of two in this range.
MIN_PROBE_SCENE_SIZE, MAX_PROBE_SCENE_SIZE = 2**10, 2**19


def farthest_point_sample(coord: Tensor, batch: Tensor, counts: Tensor | Sequence[int]) -> Tensor:
    """Sample points from each scene, each at the largest distance from the points sampled before it.

    A scene starts at its first row. Ties go to the lowest row, and no row is sampled twice.

    Args:
        coord: [N, 3] coordinates. Half precision is sampled in float32, and float64 in float64.
        batch: [N] scene ids from 0 to B - 1, in any row order.
        counts: [B] numbers of points to sample, each at most its scene's size.

    Returns:
        [sum(counts)] int64 rows of `coord`, scene by scene, in sampling order.
    """
    check_not_tracing("farthest_point_sample")
    check_clouds({"coord": (coord, batch)})
    counts = torch.as_tensor(convert_to_builtin(counts)).cpu()
    batch = batch.long().contiguous()
    scene_sizes = torch.bincount(batch, minlength=counts.numel()).tolist()
    if counts.shape != (len(scene_sizes),) or counts.is_floating_point():
        raise InputError(
            f"counts must hold one integer for each of the {len(scene_sizes)} scenes, "
            f"not {counts.dtype} {list(counts.shape)}."
        )
    sample_count = 0
    for scene, (count, size) in enumerate(zip(counts.tolist(), scene_sizes, strict=True)):
        if not 0 <= count <= size:
            raise InputError(f"Cannot sample {count} points from scene {scene}; counts[{scene}] must be 0 to {size}.")
        sample_count += count
    if sample_count == 0:
        return batch.new_empty(0)
    return _sample_op(prepare_coordinates(coord), batch, counts.long().contiguous(), sample_count, max(scene_sizes))


@define_custom_op("farthest_point_sample")
def _sample_op(coord: Tensor, batch: Tensor, counts: Tensor, sample_count: int, max_scene_size: int) -> Tensor:
    """`sample_count` is sum(counts). As an argument, it makes the output's shape independent of tensor values."""
    probe_size = MIN_PROBE_SCENE_SIZE
    if coord.is_cuda:
        probe_size = min(max(2 ** (max_scene_size - 1).bit_length(), MIN_PROBE_SCENE_SIZE), MAX_PROBE_SCENE_SIZE)
    return SAMPLING.select_backend(coord.device, coord.dtype, probe_size).sample_points(coord, batch, counts)


@_sample_op.register_fake
def _make_fake_output(coord: Tensor, batch: Tensor, counts: Tensor, sample_count: int, max_scene_size: int) -> Tensor:
    return batch.new_empty(sample_count)


register_non_differentiable(_sample_op)


class SamplingBackend(Protocol):
    def sample_points(self, coord: Tensor, batch: Tensor, counts: Tensor) -> Tensor:
        """As `farthest_point_sample`, for contiguous tensors, int64 `batch`, and int64 CPU `counts` with sum > 0."""


def _load_numba_kernel() -> SamplingBackend:
    from . import numba_kernel

    return numba_kernel


def _load_triton_kernel() -> SamplingBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(backend: SamplingBackend, device: torch.device, scene_size: int) -> tuple[Tensor]:
    counts = torch.tensor([12, 5, 1], device="cpu")
    return (backend.sample_points(*make_probe_cloud(2 * scene_size, 0, device), counts),)


SAMPLING = BackendTable[SamplingBackend](
    "sampling", reference, {Backend.NUMBA: _load_numba_kernel, Backend.TRITON: _load_triton_kernel}, _run_probe
)
