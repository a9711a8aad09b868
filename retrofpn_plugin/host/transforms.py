"""The transforms that this package registers in the host's TRANSFORMS."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pointcept.datasets.transform import TRANSFORMS, index_operator

from ..data.features import POOLING_PERIOD_VOXELS, align_grid_coord, derive_feature, voxelise_points
from ..data.shapes import check_point_count, sample_dropout_rows


@TRANSFORMS.register_module(force=True)
class DerivedFeatures:
    """Add [N, 1] features computed from `coord`, for Collect's `feat_keys`. It must precede any crop or shift.

    Args:
        keys: Feature names that `data.features.derive_feature` accepts.
        grid_size: The voxel size in metres, which scales `relief`.
    """

    def __init__(self, keys: Sequence[str], grid_size: float = 1.0) -> None:
        self.keys, self.grid_size = list(keys), grid_size

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        data = index_operator(data, slice(None))  # makes the host initialise index_valid_keys
        data["index_valid_keys"] = list(dict.fromkeys([*data["index_valid_keys"], *self.keys]))
        data.update({key: derive_feature(key, data["coord"], self.grid_size) for key in self.keys})
        return data


@TRANSFORMS.register_module(force=True)
class SignedColor:
    """Rescale `color` from [0, 255] to [-1, 1], the range that the authors' checkpoint was trained on."""

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        data["color"] = data["color"] / 127.5 - 1
        return data


@TRANSFORMS.register_module(force=True)
class FirstPoints:
    """Keep the first `count` points. A shape with fewer raises InputError."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        check_point_count(data.get("name", "A shape"), len(data["coord"]), self.count)
        return index_operator(data, slice(self.count))


@TRANSFORMS.register_module(force=True)
class OverwriteDropout:
    """Overwrite a random fraction of the points, drawn from [0, `max_ratio`), with the first point."""

    def __init__(self, max_ratio: float = 0.875) -> None:
        self.max_ratio = max_ratio

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        generator = np.random.default_rng(np.random.randint(2**31))  # the host seeds NumPy's global generator
        return index_operator(data, sample_dropout_rows(len(data["coord"]), self.max_ratio, generator))


@TRANSFORMS.register_module(force=True)
class FirstInCell:
    """Downsample N points to the first point of each of the M occupied voxels: a deterministic GridSample.

    Adds `grid_coord` [M, 3], the non-negative voxel coordinates, and `inverse` [N], each input point's voxel index.

    Args:
        grid_size: The voxel size in metres.
    """

    def __init__(self, grid_size: float) -> None:
        self.grid_size = grid_size

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        point_index, inverse = voxelise_points(data["coord"], self.grid_size)
        data = index_operator(data, point_index)
        grid_coord = np.floor(data["coord"].astype(np.float64) / self.grid_size).astype(np.int64)
        return data | dict(grid_coord=grid_coord - grid_coord.min(0), inverse=inverse)


@TRANSFORMS.register_module(force=True)
class AlignGrid:
    """Set `grid_coord` [N, 3] so that a sparse backbone's pooling cells start at the origin of `coord`.

    GridSample starts them at the scene's minimum, so there the extent of a scene affects all of its labels.

    Args:
        grid_size: The voxel size in metres.
        random_offset: Start the cells at a random voxel instead, so that training sees every alignment.
    """

    def __init__(self, grid_size: float, random_offset: bool = False) -> None:
        self.grid_size, self.random_offset = grid_size, random_offset

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        grid_coord = data["grid_coord"]
        if self.random_offset:
            offset = np.random.randint(POOLING_PERIOD_VOXELS, size=3)
        else:
            offset = np.floor(data["coord"][0].astype(np.float64) / self.grid_size).astype(np.int64) - grid_coord[0]
        return data | dict(grid_coord=align_grid_coord(grid_coord + offset))
