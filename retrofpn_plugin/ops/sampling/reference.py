"""Farthest point sampling without pruning."""

import torch
from torch import Tensor

from ..geometry import compute_squared_distance, group_rows_by_scene


def sample_points(coord: Tensor, batch: Tensor, counts: Tensor) -> Tensor:
    """Return [sum(counts)] rows of coord [N, 3]. See `farthest_point_sample` for the arguments."""
    sampled_rows = []
    for rows, count in zip(group_rows_by_scene(batch, len(counts)), counts.tolist(), strict=True):
        points = coord[rows]
        min_squared_distances = torch.full_like(points[:, 0], torch.inf)
        for _ in range(count):
            farthest_index = min_squared_distances.argmax(0, keepdim=True)
            sampled_rows.append(rows[farthest_index])
            squared_distances = compute_squared_distance(points, points[farthest_index])
            min_squared_distances = torch.minimum(min_squared_distances, squared_distances)
            min_squared_distances.index_fill_(0, farthest_index, -1)  # excludes it even among duplicate points
    return torch.cat(sampled_rows)
