"""The functions of Pointcept's `pointops` extension that the supported backbones call, with its arguments."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import ops
from ...ops.gather import gather_rows
from ...pyramid.level import offset_to_batch
from ...utils.device import get_accumulation_dtype
from .unsupported import make_module_getattr

__all__ = ["farthest_point_sampling", "grouping", "interpolation", "knn_query", "knn_query_and_group"]
__getattr__ = make_module_getattr("pointops", "pip install --no-build-isolation ./libs/pointops, in the checkout")

PADDING_DISTANCE = 1e5  # the extension's


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return int32 rows [M, nsample] of `xyz`, padded with -1, and their distances (not squared)."""
    support = query = (xyz, offset_to_batch(offset, len(xyz)))
    if new_xyz is not None and new_offset is not None:
        query = (new_xyz, offset_to_batch(new_offset, len(new_xyz)))
    index, dist2 = ops.knn(*query, *support, nsample, index_dtype=torch.int32)
    return index, dist2.sqrt_().nan_to_num_(posinf=PADDING_DISTANCE)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Return int32 rows [new_offset[-1]] of `xyz`, where `new_offset` holds the cumulative sample counts."""
    counts = new_offset.diff(prepend=new_offset.new_zeros(1))
    return ops.farthest_point_sample(xyz, offset_to_batch(offset, len(xyz)), counts).int()


def grouping(idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False) -> Tensor:
    """Gather [M, K, C] features in at least float32, preceded by relative positions if `with_xyz`. Padding is 0."""
    feat = feat.to(get_accumulation_dtype(feat.dtype))
    if with_xyz:
        feat = torch.cat([xyz, feat], dim=1)
    grouped = gather_rows(F.pad(feat, (0, 0, 1, 0)), idx + 1)
    if with_xyz:
        with torch.no_grad():  # a constant shift; autograd would copy the whole gradient for it
            grouped[..., :3] -= (xyz if new_xyz is None else new_xyz)[:, None] * (idx >= 0)[..., None]
    return grouped


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `grouping` over `idx`, which defaults to the result of `knn_query`, and `idx`."""
    if idx is None:
        if nsample is None or offset is None:
            raise TypeError("knn_query_and_group needs idx, or else nsample and offset.")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3) -> Tensor:
    """Inverse-distance weighting. Padding has no weight, where the extension reads another scene's point."""
    index, distance = knn_query(k, xyz, offset, new_xyz, new_offset)
    weight = F.normalize((index >= 0) / (distance + 1e-8), p=1, dim=1)
    # Padding reads the zero row, also if `feat` is empty, as on PTv1's coarsest level for fewer than 256 points.
    return (gather_rows(F.pad(feat, (0, 0, 1, 0)), index + 1) * weight[..., None]).sum(1)
