"""Runs a model on a tile of a scene with the pooling grids that it would use for the whole scene.

Backbones start their grids at the minimum of their input. The host's are recognised by class name, without an import.
"""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..kpconv.geometry import GridPool
from ..pyramid.level import Level
from ..utils.device import get_default_device

MIN_GRID_PERIOD = 64  # voxels; a multiple of the total stride of up to six pooling stages
MIN_FARTHEST_SAMPLING_POINTS = 4**4  # Point Transformer V1 keeps a quarter of the points, four times


class TilePredictor:
    """Predicts the tiles of one scene. The model is unchanged outside `predict_logits`.

    Args:
        model: A segmentor on the default device, in evaluation mode.
        batch: One scene of M voxels in the host's format, on the CPU.
    """

    def __init__(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        self._model, self._batch = model, batch
        self._voxel_count = len(batch["coord"])
        self._oacnn_stages = _find_modules(model, "DonwBlock")  # as the host spells it
        cluster_sizes = (
            size * 2**depth for depth, stage in enumerate(self._oacnn_stages, 1) for size in stage.point_grid_size
        )
        self._grid_period = math.lcm(MIN_GRID_PERIOD, *cluster_sizes)

    @torch.no_grad()
    def predict_logits(self, rows: np.ndarray) -> Tensor:
        """Return the [T, class_count] logits of the tile with the [T] ascending voxel indices `rows`."""
        row_index = torch.from_numpy(rows)
        if len(rows) < MIN_FARTHEST_SAMPLING_POINTS and _find_modules(self._model, "PointTransformerSeg"):
            row_index = row_index.repeat(math.ceil(MIN_FARTHEST_SAMPLING_POINTS / len(rows)))
        tile = self._select_rows(row_index)
        with contextlib.ExitStack() as hooks:
            if "grid_coord" in tile:
                # Keeps the indices small: spconv's keys and PTv3's serialisation have a limited range.
                shift = tile["grid_coord"].amin(0) // self._grid_period * self._grid_period
                self._hook_sparse_grid(hooks, tile["grid_coord"], shift)
                tile["grid_coord"] = tile["grid_coord"] - shift
            if len(rows) < self._voxel_count:
                for pool, start in self._pool_starts:
                    hooks.enter_context(
                        pool.register_forward_pre_hook(functools.partial(_pass_start, start), with_kwargs=True)
                    )
            device = get_default_device()
            tile = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in tile.items()}
            return self._model(tile)["seg_logits"][: len(rows)]

    def _select_rows(self, row_index: Tensor) -> dict[str, Any]:
        tile = {
            key: value[row_index] if isinstance(value, Tensor) and value.shape[:1] == (self._voxel_count,) else value
            for key, value in self._batch.items()
        }
        return tile | dict(offset=torch.tensor([len(row_index)]))

    @functools.cached_property
    def _pool_starts(self) -> list[tuple[nn.Module, Tensor]]:
        """Each barycentre pooling of KPFCNN or Point Transformer V2, with the [1, 3] minimum of its whole input."""
        coord = self._batch["coord"]
        level, starts = Level(coord, coord[:, :0], torch.zeros(len(coord), dtype=torch.long)), []
        for pool in _find_modules(self._model, "GridPool"):
            is_own_pool = isinstance(pool, GridPool)
            if not (is_own_pool and pool.fixed_grid):
                starts.append((pool, level.coord.amin(0, keepdim=True).to(get_default_device())))
                level, _ = (pool if is_own_pool else GridPool(pool.grid_size)).forward(level)
        return starts

    @functools.cached_property
    def _grid_bounds(self) -> tuple[Tensor, Tensor]:
        """The [3] minimum and maximum of the whole scene's `grid_coord`."""
        return self._batch["grid_coord"].amin(0), self._batch["grid_coord"].amax(0)

    def _hook_sparse_grid(self, hooks: contextlib.ExitStack, grid_coord: Tensor, shift: Tensor) -> None:
        """Give a tile the spatial shape and OA-CNNs' clusters of the whole scene, translated by `-shift` [3]."""
        scene_minimum, scene_maximum = self._grid_bounds
        padding = (scene_maximum - grid_coord.amax(0)).clamp(max=MIN_GRID_PERIOD).tolist()
        for backbone in _find_modules(self._model, "OACNNs", "SpUNetBase"):
            stem = backbone.stem if hasattr(backbone, "stem") else backbone.conv_input
            pad = functools.partial(_pad_spatial_shape, padding, 2**backbone.num_stages)
            hooks.enter_context(stem.register_forward_pre_hook(pad))
        if len(grid_coord) < self._voxel_count:
            for depth, stage in enumerate(self._oacnn_stages, 1):
                start = (scene_minimum - shift) // 2**depth
                for block in stage.blocks:
                    hooks.enter_context(block.register_forward_pre_hook(functools.partial(_replace_clusters, start)))


def _find_modules(model: nn.Module, *class_names: str) -> list[Any]:
    """Return the submodules that are instances of a class with one of `class_names`, in registration order."""
    return [module for module in model.modules() if any(cls.__name__ in class_names for cls in type(module).__mro__)]


def _pass_start(start: Tensor, pool: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return args, kwargs | dict(start=start)


def _pad_spatial_shape(padding: list[int], min_size: int, stem: nn.Module, args: tuple) -> None:
    """A strided convolution drops the last voxels of an odd-sized axis, and fails on one shorter than its stride."""
    voxels = args[0][0] if isinstance(args[0], list | tuple) else args[0]  # SpUNet-v1m3 adds its condition
    voxels.spatial_shape = [
        max(size + extra, min_size) for size, extra in zip(voxels.spatial_shape, padding, strict=True)
    ]


def _replace_clusters(start: Tensor, block: Any, args: tuple) -> tuple:
    """Replace the clusters of an OA-CNNs block with those of grids that begin at the voxel `start` [3]."""
    voxels = args[0]
    grid_coord = voxels.indices[:, 1:] - start.to(voxels.indices.device)
    size_y, size_z = (grid_coord.amax(0)[1:] + 1).tolist()
    strides = grid_coord.new_tensor([size_y * size_z, size_z, 1])
    return voxels, [(grid_coord // size * strides).sum(1).unique(return_inverse=True)[1] for size in block.grid_size]
