"""Exact k nearest neighbours on ragged batches."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...utils.device import get_accumulation_dtype
from ...utils.errors import InputError
from ...utils.settings import convert_to_builtin
from ...utils.tracing import check_not_tracing
from ..checks import MAX_NEIGHBOURS, check_clouds
from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_cloud
from ..registration import TensorList, define_custom_op, make_contiguous, register_non_differentiable
from . import reference

MAX_SEARCHES_PER_PASS = 16  # a Morton code has five bits for the cloud


def knn(
    query: Tensor,
    query_batch: Tensor,
    support: Tensor,
    support_batch: Tensor,
    k: int,
    *,
    index_dtype: torch.dtype = torch.int64,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Find each query's k nearest support points in its own scene.

    Points at equal distance are ordered by x, then y, then z, then row, on every backend.

    Args:
        query: [N, 3] coordinates. Half precision is searched in float32, and float64 in float64.
        query_batch: [N] scene ids, in any row order.
        support: [M, 3] coordinates.
        support_batch: [M] scene ids, in any row order.
        k: The number of neighbours, 1 to 256.
        index_dtype: int64 or int32.
        check: False skips `check_clouds` and its GPU synchronisation. Use it only on input that has passed it.

    Returns:
        index: [N, k] rows of `support`, nearest first, padded with -1 where a scene has fewer than k points.
        dist2: [N, k] squared distances, padded with infinity. They have no gradient.
    """
    check_not_tracing("knn")
    k = convert_to_builtin(k)
    if not isinstance(k, int) or not 1 <= k <= MAX_NEIGHBOURS:
        raise InputError(f"The number of neighbours must be an integer from 1 to {MAX_NEIGHBOURS}, not k={k!r}.")
    if index_dtype not in (torch.int32, torch.int64):
        raise InputError(f"index_dtype must be torch.int32 or torch.int64, not {index_dtype}.")
    clouds = {"query": (query, query_batch)}
    if support is not query or support_batch is not query_batch:
        clouds["support"] = support, support_batch
    batches = check_clouds(clouds) if check else [batch for _, batch in clouds.values()]
    if query.shape[0] == 0 or support.shape[0] == 0:
        dtype = get_accumulation_dtype(query.dtype, support.dtype)
        dist2 = query.new_full((query.shape[0], k), torch.inf, dtype=dtype)
        return torch.full_like(dist2, -1, dtype=index_dtype), dist2
    return _search_clouds([coord for coord, _ in clouds.values()], batches, 1, k, index_dtype)


def find_pyramid_neighbours(
    coords: Sequence[Tensor], batches: Sequence[Tensor], neighbour_counts: Sequence[int]
) -> list[Tensor]:
    """Run `knn` from each level to the next, and from the last to itself, sorting each level only once.

    Args:
        coords: The [N_l, 3] coordinates of each level, in one dtype, with N_l > 0. They are not validated.
        batches: The [N_l] scene ids of each level.
        neighbour_counts: k for each level. Consecutive levels with equal k are searched in one pass.

    Returns:
        One int32 [N_l, k] index per level.
    """
    indices: list[Tensor] = []
    for end, k in enumerate(neighbour_counts, 1):
        start = len(indices)
        if end == len(coords) or neighbour_counts[end] != k or end - start == MAX_SEARCHES_PER_PASS:
            index, _ = _search_clouds(coords[start : end + 1], batches[start : end + 1], end - start, k, torch.int32)
            indices += index.split([coord.shape[0] for coord in coords[start:end]])
    return indices


def _search_clouds(
    coords: Sequence[Tensor], batches: Sequence[Tensor], search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    dtype = get_accumulation_dtype(*(coord.dtype for coord in coords))
    coords, batches = [coord.detach().to(dtype) for coord in coords], [batch.long() for batch in batches]
    return _knn_op(coords, batches, search_count, k, index_dtype)


@define_custom_op("knn")
def _knn_op(
    coords: TensorList, batches: TensorList, search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    backend = NEIGHBOURS.select_backend(coords[0].device, coords[0].dtype, k, index_dtype)
    return backend.find_neighbours(make_contiguous(coords), make_contiguous(batches), search_count, k, index_dtype)


@_knn_op.register_fake
def _make_fake_outputs(
    coords: TensorList, batches: TensorList, search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    query_count = sum(coord.shape[0] for coord in coords[:search_count])
    return coords[0].new_empty(query_count, k, dtype=index_dtype), coords[0].new_empty(query_count, k)


register_non_differentiable(_knn_op)


class NeighboursBackend(Protocol):
    def find_neighbours(
        self, coords: Sequence[Tensor], batches: Sequence[Tensor], search_count: int, k: int, index_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Search from each of the first `search_count` clouds in the next cloud, or from the last one in itself.

        The clouds are contiguous and not empty, with int64 scene ids. Returns the concatenated results of `knn`.
        """


def _load_numba_kernel() -> NeighboursBackend:
    from . import numba_kernel

    return numba_kernel


def _load_triton_kernel() -> NeighboursBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(
    backend: NeighboursBackend, device: torch.device, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    coords, batches = zip(make_probe_cloud(40, 0, device), make_probe_cloud(150, 1, device), strict=True)
    return backend.find_neighbours(coords, batches, 2, k, index_dtype)


NEIGHBOURS = BackendTable[NeighboursBackend](
    "neighbours", reference, {Backend.NUMBA: _load_numba_kernel, Backend.TRITON: _load_triton_kernel}, _run_probe
)
