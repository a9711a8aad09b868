"""Moments of the offsets between neighbours, which give the batch norm statistics of the position encoding."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...utils.device import get_widest_float_dtype
from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_pairs
from ..registration import TensorList, define_custom_op, make_contiguous, register_non_differentiable
from . import reference


@define_custom_op("offset_moments")
def compute_offset_moments(query_coords: TensorList, support_coords: TensorList, indices: TensorList) -> Tensor:
    """Sum r rᵀ over the pairs of each of L searches, where r = (support - query, 1). The arguments are not validated.

    Args:
        query_coords: [N_l, 3] coordinates, in float32 or float64.
        support_coords: [M_l, 3] coordinates.
        indices: int32 [N_l, K_l] rows of `support_coords[l]`. Any entry outside 0 to M_l - 1 is padding.

    Returns:
        [L, 4, 4] second moments in the device's widest float, with the first moments and the pair count in the last
        row. No gradient.
    """
    backend = MOMENTS.select_backend(query_coords[0].device, query_coords[0].dtype)
    return backend.sum_moments(*map(make_contiguous, (query_coords, support_coords, indices)))


@compute_offset_moments.register_fake
def _make_fake_output(query_coords: TensorList, support_coords: TensorList, indices: TensorList) -> Tensor:
    return query_coords[0].new_empty(len(indices), 4, 4, dtype=get_widest_float_dtype(query_coords[0].device))


register_non_differentiable(compute_offset_moments)


class MomentsBackend(Protocol):
    def sum_moments(
        self, query_coords: Sequence[Tensor], support_coords: Sequence[Tensor], indices: Sequence[Tensor]
    ) -> Tensor:
        """As `compute_offset_moments`, for contiguous tensors."""


def _load_numba_kernel() -> MomentsBackend:
    from . import numba_kernel

    return numba_kernel


def _load_triton_kernel() -> MomentsBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(backend: MomentsBackend, device: torch.device) -> tuple[Tensor]:
    return (backend.sum_moments(*zip(make_probe_pairs(12, device), make_probe_pairs(3, device), strict=True)),)


MOMENTS = BackendTable[MomentsBackend](
    "moments",
    reference,
    {Backend.NUMBA: _load_numba_kernel, Backend.TRITON: _load_triton_kernel},
    _run_probe,
    tolerance=1e-5,
)
