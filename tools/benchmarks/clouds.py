"""The point clouds that the benchmarks run on."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from retrofpn_plugin import Level
from retrofpn_plugin.data.features import voxelise_points
from retrofpn_plugin.data.preprocessing import choose_grid_size
from retrofpn_plugin.data.semantic_kitti import read_scan
from retrofpn_plugin.data.synthetic.scenes import generate_street_scene

Scenes = dict[str, np.ndarray]  # float64 coordinates [N, 3] by display name
LEVEL_CHANNELS = (96, 96, 128, 256, 256)  # of the stock SpUNet, finest first


def load_scenes(sweep_path: Path | None, tile_path: Path | None) -> Scenes:
    """Read a KITTI scan and a LAS or LAZ tile, or generate one scene if both paths are None."""
    scenes = {}
    if sweep_path:
        scenes["sweep"] = read_scan(sweep_path)[:, :3].astype(np.float64)
    if tile_path:
        import laspy

        coord = laspy.read(tile_path).xyz
        scenes["aerial tile"] = coord - coord.mean(0)
    return scenes or {"generated scene": resize_cloud(generate_street_scene(0).coord, 130_000)}


def resize_cloud(coord: np.ndarray, point_count: int) -> np.ndarray:
    """Return [point_count, 3] points at the density of `coord` [N, 3]: tile it in x and y, then crop the centre."""
    copies_per_axis = math.ceil(math.sqrt(point_count / len(coord)))
    extent = np.ptp(coord, axis=0)
    tiled = np.concatenate([coord + extent * (i, j, 0) for i, j in np.ndindex(copies_per_axis, copies_per_axis)])
    squared_distances = np.square(tiled - np.median(tiled, axis=0)).sum(1)
    return tiled[np.sort(np.argsort(squared_distances)[:point_count])]


def sample_voxels(coord: np.ndarray, voxel_count: int) -> np.ndarray:
    """Voxelise `coord` [N, 3], and return [voxel_count, 3] float64 grid coordinates that start at 0 on each axis."""
    voxel_size = choose_grid_size(coord) * 0.6
    occupied = np.floor(coord[voxelise_points(coord, voxel_size)[0]] / voxel_size)
    grid_coord = np.floor(resize_cloud(occupied, voxel_count))
    return grid_coord - grid_coord.min(0)


def build_voxel_pyramid(coord: np.ndarray, voxel_count: int, device: str) -> list[Level]:
    """Return SpUNet's five levels for `coord` [N, 3], with `voxel_count` voxels in the finest and random features."""
    grid_coord, levels = sample_voxels(coord, voxel_count), []
    for depth, channels in enumerate(LEVEL_CHANNELS):
        stride = 2**depth
        centres = (np.floor(grid_coord[voxelise_points(grid_coord, stride)[0]] / stride) + 0.5) * stride
        level_coord, batch = make_single_scene_batch(centres, device)
        levels.append(Level(level_coord, torch.randn(len(batch), channels, device=device, requires_grad=True), batch))
    return levels


def make_single_scene_batch(coord: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    """Return `coord` [N, 3] as float32, and scene indices [N] of zero, both on `device`."""
    return torch.from_numpy(coord).float().to(device), torch.zeros(len(coord), dtype=torch.long, device=device)
