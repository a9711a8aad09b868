"""The two PyTorch Geometric functions that Pointcept calls.

The real `voxel_grid` needs `torch_cluster` up to PyG 2.7, and `pyg-lib` from 2.8.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...utils.errors import InputError
from . import torch_scatter
from .unsupported import make_module_getattr

__getattr__ = make_module_getattr("torch_geometric", "pip install torch-geometric")

MODULE_NAMES = ("torch_geometric", "torch_geometric.nn", "torch_geometric.nn.pool", "torch_geometric.utils")
PerAxis = float | Sequence[float] | Tensor


def scatter(src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum") -> Tensor:
    """`torch_scatter.scatter`, with PyG's argument order and default `dim`."""
    return torch_scatter.scatter(src, index, dim, dim_size=dim_size, reduce=reduce)


def voxel_grid(
    pos: Tensor, size: PerAxis, batch: Tensor | None = None, start: PerAxis | None = None, end: PerAxis | None = None
) -> Tensor:
    """Return the linear index [N] of each point's voxel. The first axis varies fastest, and the scene slowest.

    Args:
        pos: [N, D] coordinates.
        size: The voxel's edge length.
        batch: [N] scene ids.
        start, end: The corners of the grid. By default, the minimum and maximum of `pos`.

    Raises:
        InputError: The index would overflow int64.
    """

    def expand_per_axis(value: PerAxis) -> Tensor:
        # On the device: CUDA divides by a host scalar through its reciprocal, which moves points on a boundary.
        return torch.as_tensor(value, dtype=pos.dtype, device=pos.device).expand(pos.shape[1])

    pos = pos.detach()[:, None] if pos.ndim == 1 else pos.detach()
    edge = expand_per_axis(size)
    lower = pos.amin(0) if start is None else expand_per_axis(start)
    upper = pos.amax(0) if end is None else expand_per_axis(end)
    if batch is not None and start is None:
        batch = batch - batch.min()
    extents = (upper - lower) / edge
    scene_count = 1 if batch is None else int(batch.max()) + 1
    if not scene_count * math.prod(extent + 1 for extent in extents.tolist()) < 2**63:
        raise InputError(
            f"The points span {extents.tolist()} voxels of size={size}, which overflows the int64 voxel index. "
            "Remove far outliers."
        )
    voxel_counts = extents.long() + 1
    strides = voxel_counts.cumprod(0)
    voxel_index = (((pos - lower) / edge).long() * (strides // voxel_counts)).sum(1)
    return voxel_index if batch is None else voxel_index + batch.long() * strides[-1]
