"""Sorts several clouds in one pass, lexicographically and in Morton order. Nothing here synchronises with the device.

Morton order makes ranges of points spatially compact. It affects only speed: the kernels are exact for any order
within a scene. T is the total number of points, and a global row is a row of the concatenated clouds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .geometry import load_xyz, search_sorted, store_xyz
from .launch import use_device_of

# From its highest bits, a code holds the cloud, the scene id and the interleaved voxel index.
HALF_GRID_SIZE = tl.constexpr(2**13 - 1)
SCENE_SHIFT = tl.constexpr(42)
CLOUD_SHIFT = tl.constexpr(58)
GRID_MARGIN = tl.constexpr(16)  # the grid's half extent, as a multiple of the typical distance from its centre
SAMPLE_COUNT = tl.constexpr(32)  # points per scene from which that distance is estimated
BLOCK_POINTS = 128


class SpatialOrder(NamedTuple):
    """A point's rank is its position when sorted by scene, x, y, z and global row."""

    coord: Tensor  # [T, 3] by global row
    sources: Tensor  # [T] by global row: the cloud << CLOUD_SHIFT | the row in that cloud
    rows_by_rank: Tensor  # [T] global rows
    codes: Tensor  # [T] ascending
    ranks: Tensor  # [T] the rank of the point that has each code


@triton.jit
def _to_ordered_integer(value: tl.tensor) -> tl.tensor:
    """Map float32 to a non-negative int64 below 2**32 that has the same order. -0.0 equals 0.0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 0x7FFFFFFF


@triton.jit(do_not_specialize=["point_count", "first_row", "cloud"])
def pack_kernel(
    cloud_coord_ptr: tl.tensor,  # [N, 3]
    batch_ptr: tl.tensor,  # [N]
    coord_ptr: tl.tensor,  # [T, 3] output
    sources_ptr: tl.tensor,  # [T] output
    major_keys_ptr: tl.tensor,  # [T] output: scene id, then x
    minor_keys_ptr: tl.tensor,  # [T] output: y, then z
    point_count: int,
    first_row: int,
    cloud: int,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    cloud_rows = tl.program_id(0) * BLOCK_POINTS + tl.arange(0, BLOCK_POINTS)
    mask, rows = cloud_rows < point_count, first_row + cloud_rows
    x, y, z = load_xyz(cloud_coord_ptr, cloud_rows, mask)
    scene = tl.load(batch_ptr + cloud_rows, mask, other=0) & 0xFFFF
    store_xyz(coord_ptr, rows, x, y, z, mask)
    tl.store(sources_ptr + rows, (cloud.to(tl.int64) << CLOUD_SHIFT) | cloud_rows.to(tl.int64), mask)
    tl.store(major_keys_ptr + rows, (scene << 32) | _to_ordered_integer(x), mask)
    tl.store(minor_keys_ptr + rows, ((_to_ordered_integer(y) - 0x7FFFFFFF) << 32) | _to_ordered_integer(z), mask)


@triton.jit
def _encode_axis(offset: tl.tensor, half_extent: tl.tensor) -> tl.tensor:
    """Return the voxel index of an offset from the grid's centre, with bit i moved to bit 3i."""
    normalised = tl.minimum(tl.maximum(offset / half_extent, -1.0), 1.0)
    code = ((normalised + 1.0) * HALF_GRID_SIZE).to(tl.int32).to(tl.int64)
    code = (code | (code << 16)) & 0x1F0000FF0000FF
    code = (code | (code << 8)) & 0x100F00F00F00F00F
    code = (code | (code << 4)) & 0x10C30C30C30C30C3
    code = (code | (code << 2)) & 0x1249249249249249
    return code & 0xFFFFFFFFFF  # 14 bits, also for a NaN offset


@triton.jit(do_not_specialize=["point_count"])
def encode_kernel(
    coord_ptr: tl.tensor,  # [T, 3]
    sources_ptr: tl.tensor,  # [T]
    rows_by_rank_ptr: tl.tensor,  # [T]
    major_keys_ptr: tl.tensor,  # [T] by rank
    codes_ptr: tl.tensor,  # [T] output, by rank
    point_count: int,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    """The clouds share one grid per scene. It is centred on the median in x, and outliers barely change its size."""
    ranks = tl.minimum(tl.program_id(0) * BLOCK_POINTS + tl.arange(0, BLOCK_POINTS), point_count - 1)
    scene = tl.load(major_keys_ptr + ranks) >> 32
    scene_start = search_sorted(major_keys_ptr, point_count, scene << 32).to(tl.int64)
    scene_size = search_sorted(major_keys_ptr, point_count, (scene + 1) << 32) - scene_start
    centre_x, centre_y, centre_z = load_xyz(coord_ptr, tl.load(rows_by_rank_ptr + scene_start + scene_size // 2), None)

    quantiles = 2 * tl.arange(0, SAMPLE_COUNT)[:, None] + 1
    sample_ranks = scene_start[None, :] + scene_size[None, :] * quantiles // SAMPLE_COUNT // 2
    x, y, z = load_xyz(coord_ptr, tl.load(rows_by_rank_ptr + sample_ranks), None)
    distance = tl.maximum(tl.abs(x - centre_x[None, :]), tl.abs(y - centre_y[None, :]))
    distance = tl.maximum(distance, tl.abs(z - centre_z[None, :]))
    # The geometric mean over the samples that are not duplicates of the centre.
    log_sum = tl.sum(tl.log2(tl.where(distance > 0, distance, 1.0)), 0)
    half_extent = tl.exp2(log_sum / tl.maximum(tl.sum((distance > 0).to(tl.float32), 0), 1.0)) * GRID_MARGIN

    rows = tl.load(rows_by_rank_ptr + ranks)
    x, y, z = load_xyz(coord_ptr, rows, None)
    code = (tl.load(sources_ptr + rows) >> CLOUD_SHIFT << CLOUD_SHIFT) | (scene << SCENE_SHIFT)
    code |= _encode_axis(x - centre_x, half_extent) << 2
    code |= _encode_axis(y - centre_y, half_extent) << 1
    tl.store(codes_ptr + ranks, code | _encode_axis(z - centre_z, half_extent))


def sort_spatially(coords: Sequence[Tensor], batches: Sequence[Tensor]) -> SpatialOrder:
    """Sort at most 31 clouds, each of contiguous float32 coordinates [N, 3] and int64 scene ids [N], with N > 0."""
    point_count = sum(map(len, coords))
    coord = coords[0].new_empty(point_count, 3)
    sources, major_keys, minor_keys, codes = (batches[0].new_empty(point_count) for _ in range(4))
    with use_device_of(coord):
        first_row = 0
        for cloud, (cloud_coord, batch) in enumerate(zip(coords, batches, strict=True)):
            pack_kernel[(triton.cdiv(len(batch), BLOCK_POINTS),)](
                cloud_coord, batch, coord, sources, major_keys, minor_keys, len(batch), first_row, cloud,
                BLOCK_POINTS=BLOCK_POINTS,
            )  # fmt: skip
            first_row += len(batch)
        minor_order = minor_keys.argsort(stable=True)
        major_keys, major_order = major_keys.index_select(0, minor_order).sort(stable=True)
        rows_by_rank = minor_order.index_select(0, major_order)
        encode_kernel[(triton.cdiv(point_count, BLOCK_POINTS),)](
            coord, sources, rows_by_rank, major_keys, codes, point_count, BLOCK_POINTS=BLOCK_POINTS
        )
    return SpatialOrder(coord, sources, rows_by_rank, *codes.sort(stable=True))
