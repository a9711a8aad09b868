"""KPConv's influence-weighted sum of neighbour features at each kernel point, for inference.

N queries, M support points, K neighbours, C channels. Kernel points are in units of the support's voxel size.
"""

from typing import Protocol

import torch
from torch import Tensor

from ..dispatch import Backend, BackendTable
from ..probe_inputs import PROBE_QUERY_COUNT, PROBE_SUPPORT_COUNT, make_probe_pairs, make_probe_values
from ..registration import define_custom_op, register_non_differentiable
from . import reference
from .reference import KERNEL_POINT_COUNT


def sum_at_kernel_points(
    feat: Tensor, query_coord: Tensor, support_coord: Tensor, index: Tensor, kernel_points: Tensor, voxel_size: float
) -> Tensor:
    """Sum each query's neighbour features, weighted by their linear influence on each kernel point.

    The kernel stores nothing of size N x K. The result has no gradient: training uses the functions of `reference`.

    Args:
        feat: [M, C] features.
        query_coord: [N, 3] float32 coordinates.
        support_coord: [M, 3] float32 coordinates.
        index: [N, K] int32 rows of the support, padded with -1. They are not bounds-checked.
        kernel_points: [15, 3] float32 positions relative to the query, or [N, 15, 3] for each query.
        voxel_size: The unit of `kernel_points`, in the unit of the coordinates.

    Returns:
        [N, 15, C] sums in the dtype of `feat`.
    """
    return _sum_op(feat, query_coord, support_coord, index, kernel_points, voxel_size)


@define_custom_op("sum_at_kernel_points")
def _sum_op(
    feat: Tensor, query_coord: Tensor, support_coord: Tensor, index: Tensor, kernel_points: Tensor, voxel_size: float
) -> Tensor:
    backend = KERNEL_POINTS.select_backend(feat.device, feat.dtype) if feat.dtype == torch.float32 else reference
    with torch.autocast(feat.device.type, enabled=False):
        return backend.compute_sums(feat, query_coord, support_coord, index, kernel_points, voxel_size)


@_sum_op.register_fake
def _make_fake_output(
    feat: Tensor, query_coord: Tensor, support_coord: Tensor, index: Tensor, kernel_points: Tensor, voxel_size: float
) -> Tensor:
    return feat.new_empty(index.shape[0], KERNEL_POINT_COUNT, feat.shape[1])


register_non_differentiable(_sum_op)


class KernelPointsBackend(Protocol):
    def compute_sums(
        self,
        feat: Tensor,
        query_coord: Tensor,
        support_coord: Tensor,
        index: Tensor,
        kernel_points: Tensor,
        voxel_size: float,
    ) -> Tensor:
        """As `sum_at_kernel_points`."""


def _load_numba_kernel() -> KernelPointsBackend:
    from . import numba_kernel

    return numba_kernel


def _run_probe(backend: KernelPointsBackend, device: torch.device) -> tuple[Tensor]:
    shapes = [(PROBE_SUPPORT_COUNT, 19), (PROBE_QUERY_COUNT, KERNEL_POINT_COUNT, 3)]
    feat, kernel_points = make_probe_values(shapes, device)
    return (backend.compute_sums(feat, *make_probe_pairs(5, device), kernel_points, 1.5),)


KERNEL_POINTS = BackendTable[KernelPointsBackend](
    "kernel point convolution", reference, {Backend.NUMBA: _load_numba_kernel}, _run_probe, tolerance=1e-4
)
