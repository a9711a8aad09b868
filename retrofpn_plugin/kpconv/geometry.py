"""Kernel points, neighbourhoods and grid pooling.

Shapes: N queries, K neighbours. Kernel points and offsets are in units of the support level's voxel size.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ops import knn
from ..ops.kernel_points import sum_at_kernel_points
from ..ops.kernel_points.reference import compute_linear_influence, compute_offsets, compute_squared_distances
from ..pyramid.level import Level, compute_scene_minima
from ..utils.device import get_widest_float_dtype
from ..utils.errors import InputError

KERNEL_RADIUS = 1.5  # Distance of the outer kernel points from the centre.


@functools.cache
def get_kernel_points(device: torch.device) -> Tensor:
    """Return the [15, 3] rigid kernel points: the centre, two poles, and two staggered rings of six.

    The outer points are the minimum-energy configuration of 14 mutually repelling points on a sphere.
    """
    ring_height = 0.45
    ring_radius = math.sqrt(1 - ring_height**2)
    points: list[tuple[float, float, float]] = [(0, 0, 0), (0, 0, 1), (0, 0, -1)]
    for index in range(12):
        angle = index * math.pi / 6
        points.append((ring_radius * math.cos(angle), ring_radius * math.sin(angle), ring_height * (-1) ** index))
    with torch.inference_mode(False):  # A cached inference tensor could not be used in training later.
        return torch.tensor(points, dtype=torch.float32, device=device) * KERNEL_RADIUS


@dataclass
class Neighbourhood:
    """The support points within a radius of each query.

    Attributes:
        index: [N, K] int32 support row indices, nearest first, padded with -1.
        query_coord: [N, 3] coordinates.
        support_coord: [M, 3] coordinates.
        voxel_size: Voxel size of the support, in the unit of the coordinates.
    """

    index: Tensor
    query_coord: Tensor
    support_coord: Tensor
    voxel_size: float

    @functools.cached_property
    def offset(self) -> Tensor:
        """The [N, K, 3] neighbour positions relative to the query. Padded entries have zero influence."""
        return compute_offsets(self.query_coord, self.support_coord, self.index, self.voxel_size)

    @functools.cached_property
    def rigid_influence(self) -> Tensor:
        """The [N, 15, K] influence of the rigid kernel, cached for all convolutions on this neighbourhood."""
        return compute_linear_influence(compute_squared_distances(self.offset, get_kernel_points(self.index.device)))

    def sum_features(self, feat: Tensor, kernel_points: Tensor) -> Tensor:
        """Return the [N, 15, C] result of `sum_at_kernel_points` for the support's `feat` [M, C], without gradient."""
        return sum_at_kernel_points(
            feat, self.query_coord, self.support_coord, self.index, kernel_points, self.voxel_size
        )


def find_neighbourhood(
    query: Level, support: Level, voxel_size: float, radius: float, max_neighbours: int
) -> Neighbourhood:
    """Find the nearest support points within a radius of each query, in the same scene.

    Args:
        query: N query points.
        support: Support points.
        voxel_size: Voxel size of `support`, in the unit of the coordinates.
        radius: Search radius, in voxels.
        max_neighbours: K.

    Returns:
        The neighbourhood. It includes each query's nearest support point even if that is beyond `radius`.
    """
    index, squared_distances = knn(
        query.coord, query.batch, support.coord, support.batch, max_neighbours, index_dtype=torch.int32, check=False
    )
    padding_mask = squared_distances > (radius * voxel_size) ** 2
    padding_mask[:, 0] = False  # Max pooling requires at least one neighbour per query.
    return Neighbourhood(
        index.masked_fill_(padding_mask, -1), query.coord.contiguous(), support.coord.contiguous(), voxel_size
    )


class GridPool(nn.Module):
    """Downsamples each scene to the barycentres of its occupied voxels.

    Args:
        voxel_size: Edge length of a voxel, in the unit of the coordinates.
        fixed_grid: Start the grid at the origin, instead of at each scene's minimum.
    """

    def __init__(self, voxel_size: float, fixed_grid: bool = False) -> None:
        super().__init__()
        self.voxel_size, self.fixed_grid = voxel_size, fixed_grid

    def forward(self, level: Level, start: Tensor | None = None) -> tuple[Level, Tensor]:
        """Pool the coordinates of a level.

        Args:
            level: N points.
            start: [B, 3] a lower bound of each scene that replaces its minimum. Unused with `fixed_grid`.

        Returns:
            The level of M barycentres, with empty [M, 0] features, and the [N] row index of each point's barycentre.

        Raises:
            InputError: The voxel keys would overflow int64.
        """
        coord, _, batch = level
        scene_count = int(batch.max()) + 1
        if self.fixed_grid:
            grid_coord = (coord / self.voxel_size).floor()
            grid_coord = grid_coord - grid_coord.amin(0)
        else:
            start = compute_scene_minima(level, scene_count) if start is None else start
            grid_coord = ((coord - start[batch]) / self.voxel_size).floor().clamp(min=0)  # start may be rounded up
        size_x, size_y, size_z = (int(maximum) + 1 for maximum in grid_coord.amax(0).tolist())
        voxels_per_scene = size_x * size_y * size_z
        if scene_count * voxels_per_scene >= 2**63:
            raise InputError(
                f"A scene spans {size_x} x {size_y} x {size_z} voxels of size {self.voxel_size:g}, which overflows "
                "the int64 voxel keys. Remove far outliers, or increase grid_size."
            )
        x, y, z = grid_coord.long().unbind(1)
        point_keys = ((batch * size_x + x) * size_y + y) * size_z + z
        voxel_keys, cluster, counts = point_keys.unique(return_inverse=True, return_counts=True)
        wide_coord = coord.to(get_widest_float_dtype(coord.device))
        sums = wide_coord.new_zeros(len(voxel_keys), 3).index_add_(0, cluster, wide_coord)
        barycentres = (sums / counts[:, None]).to(coord.dtype)
        return Level(barycentres, barycentres[:, :0], voxel_keys // voxels_per_scene), cluster
