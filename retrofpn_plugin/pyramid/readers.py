"""Converts the output types of backbone stages to levels."""

from typing import Any

from ..utils.errors import InputError
from .family import Tap
from .level import Level, offset_to_batch

MAX_VOXEL_INDEX = 2**23 - 1  # float32 represents index + 0.5 exactly up to here


def read_sparse(output: Any, tap: Tap) -> Level:
    """Convert a spconv tensor to a level.

    Args:
        output: `SparseConvTensor` with `indices` [N, 4] (scene id, then voxel index) and `features` [N, C].
        tap: Tap that produced `output`, whose `stride` is its voxel size.

    Returns:
        A level whose coordinates are voxel centres, in voxels of the finest level.

    Raises:
        InputError: A voxel index is 2²³ or more.
    """
    # Testing spatial_shape first avoids a device synchronisation.
    if max(output.spatial_shape) > MAX_VOXEL_INDEX and (max_index := int(output.indices.max())) > MAX_VOXEL_INDEX:
        raise InputError(
            f"{tap.module!r} has the voxel index {max_index:,}, over the limit of {MAX_VOXEL_INDEX:,}. "
            "Remove far outliers, or increase grid_size."
        )
    # Averaging the input's coord would be wrong: after scene mixing it is inconsistent with grid_coord.
    coord = (output.indices[:, 1:].float() + 0.5) * tap.stride
    return Level(coord, output.features, output.indices[:, 0].long())


def read_list(output: Any, tap: Tap) -> Level:
    """Convert the `[coord, feat, offset]` list of Point Transformer V1 and V2 to a level.

    Args:
        output: Sequence of `coord` [N, 3], `feat` [N, C] and `offset` [B].
        tap: Unused.

    Returns:
        A level with the same coordinates and features.
    """
    coord, feat, offset = output
    return Level(coord, feat, offset_to_batch(offset, len(coord)))


def read_point(output: Any, tap: Tap) -> Level:
    """Convert Pointcept's `Point` to a level.

    Args:
        output: `Point` with `grid_coord` [N, 3], `feat` [N, C] and `batch` [N].
        tap: Tap that produced `output`, whose `stride` is its voxel size.

    Returns:
        A level whose coordinates are voxel centres, in voxels of the finest level.
    """
    return Level((output.grid_coord.float() + 0.5) * tap.stride, output.feat, output.batch)
