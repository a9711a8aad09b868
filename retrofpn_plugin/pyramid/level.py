"""One level of a feature pyramid, and its conversion from Pointcept's batch format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import knn
from ..ops.checks import MAX_SCENES, ValueCheck, check_cloud_shapes, make_cloud_check, run_value_checks
from ..utils.errors import InputError


class Level(NamedTuple):
    """The N points of one pyramid level, for all scenes of a batch.

    Attributes:
        coord: [N, 3] floating-point coordinates.
        feat: [N, C] features.
        batch: [N] integer scene ids. The rows of a scene need not be contiguous.
    """

    coord: Tensor
    feat: Tensor
    batch: Tensor

    def select_rows(self, index: Tensor) -> "Level":
        """Select points by row index.

        Args:
            index: [M] row indices.

        Returns:
            A level of those M points, in the order of `index`.
        """
        return Level(*(tensor.index_select(0, index) for tensor in self))


def find_nearest_index(query: Level, support: Level) -> Tensor:
    """Return the [N] row index of each query's nearest support point in the same scene, or -1 if there is none."""
    index, _ = knn(query.coord, query.batch, support.coord, support.batch, 1, check=False)
    return index[:, 0]


def offset_to_batch(offset: Tensor, points: int) -> Tensor:
    """Convert Pointcept's `offset` to scene ids, without synchronising with the device.

    Args:
        offset: [B] cumulative point counts: the exclusive end row of each scene.
        points: N, the total number of points.

    Returns:
        [N] int64 scene ids in ascending order, on the device of `offset`.
    """
    return torch.bucketize(torch.arange(points, device=offset.device), offset.long(), right=True)


def read_input(input_dict: Mapping[str, Any], extra_checks: Sequence[ValueCheck] = ()) -> Level:
    """Validate a batch in Pointcept's format, with one device synchronisation, and convert it to a level.

    Args:
        input_dict: Contains `coord` [N, 3] (or else `grid_coord`), `feat` [N, C] and `offset` [B].
        extra_checks: Checks of other keys, which share the synchronisation.

    Returns:
        The input points, with floating-point coordinates.

    Raises:
        InputError: A key is missing, the shapes disagree, a scene is empty, or a coordinate is not finite.
    """
    coord_key = "coord" if "coord" in input_dict else "grid_coord"
    for key in (coord_key, "feat", "offset"):
        if key not in input_dict:
            raise InputError(f"The batch has no key {key!r}. In Pointcept, add it to the Collect transform's keys.")
    coord, feat = input_dict[coord_key], input_dict["feat"]
    if len(coord) == 0:
        raise InputError("The batch is empty. Check the data files, and any transform that drops points.")

    def check_offsets(*offsets: int) -> None:
        if len(feat) != len(coord) or offsets[-1:] != (len(coord),):
            raise InputError(
                f"The batch has len({coord_key})={len(coord)}, len(feat)={len(feat)} and offset={list(offsets)}; "
                f"expected len({coord_key}) == len(feat) == offset[-1]. offset holds cumulative point counts."
            )
        for scene_id, (start, end) in enumerate(zip([0, *offsets], offsets, strict=False)):
            if end <= start:
                raise InputError(
                    f"Scene {scene_id} of the batch is empty. Check its file, and any transform that drops points."
                )

    if not coord.is_floating_point():
        coord = coord.float()
    offset = input_dict["offset"]
    batch = offset_to_batch(offset, len(coord))
    check_cloud_shapes({"The batch": (coord, batch)})
    run_value_checks([ValueCheck([offset], check_offsets), make_cloud_check("The batch", coord, batch), *extra_checks])
    return Level(coord, feat, batch)


def compute_scene_minima(level: Level, scene_count: int) -> Tensor:
    """Return the [scene_count, 3] minimum coordinates of each scene, or zeros for a scene without points."""
    index = level.batch.long()[:, None].expand(-1, 3)
    minima = level.coord.new_zeros(scene_count, 3)
    return minima.scatter_reduce_(0, index, level.coord.detach(), "amin", include_self=False)


def centre_coordinates(levels: list[Level]) -> list[Level]:
    """Convert coordinates to detached float32 without losing the precision of georeferenced input.

    Args:
        levels: Levels, finest first.

    Returns:
        The levels with float32 coordinates. If the finest level is float64, each scene is first translated so
        that its minimum in that level is the origin.
    """
    finest = levels[0]
    if finest.coord.dtype == torch.float64:
        origins = compute_scene_minima(finest, MAX_SCENES)  # reading the scene count would synchronise
        levels = [Level(coord - origins[batch.long()], feat, batch) for coord, feat, batch in levels]
    return [Level(coord.detach().float(), feat, batch) for coord, feat, batch in levels]
