"""The distance and the tie-breaking order that every backend must reproduce bit for bit."""

import torch
from torch import Tensor


def compute_squared_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return [...] for broadcastable [..., 3] points. The order of the sum is fixed, as rounding determines ties."""
    x, y, z = ((first[..., axis] - second[..., axis]).square() for axis in range(3))
    return x + y + z


def argsort_lexicographically(coord: Tensor, batch: Tensor) -> Tensor:
    """Return the rows [N] of coord [N, 3] and batch [N], sorted by scene, then x, y, z and row."""
    coord = coord + 0.0  # a GPU's radix sort would order -0.0 before 0.0
    order = torch.arange(len(coord), device=coord.device)
    for key in (coord[:, 2], coord[:, 1], coord[:, 0], batch):
        order = order[key[order].argsort(stable=True)]
    return order


def group_rows_by_scene(batch: Tensor, scene_count: int) -> tuple[Tensor, ...]:
    """Return the rows of each scene of batch [N], in ascending order."""
    return batch.argsort(stable=True).split(torch.bincount(batch, minlength=scene_count).tolist())
