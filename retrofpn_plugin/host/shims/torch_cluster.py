"""The one `torch_cluster` function that Pointcept calls."""

import torch
from torch import Tensor

from ... import ops
from .unsupported import make_module_getattr

__getattr__ = make_module_getattr("torch_cluster", "pip install --no-build-isolation torch-cluster")


def knn(x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """Find the `k` nearest points of `x` [M, 3] for each point of `y` [N, 3], within its scene.

    Returns:
        [2, E] pairs of a row of `y` and a row of `x`, nearest first. E < N * k if a scene has fewer than k points.
    """
    if batch_x is None or batch_y is None:
        batch_x, batch_y = (points.new_zeros(len(points), dtype=torch.long) for points in (x, y))
    index, _ = ops.knn(y, batch_y, x, batch_x, k)
    query_row, slot = (index >= 0).nonzero().unbind(1)
    return torch.stack([query_row, index[query_row, slot]])
