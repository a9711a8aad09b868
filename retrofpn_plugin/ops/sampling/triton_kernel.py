"""Farthest point sampling, one program per scene, updating only the leaves whose distances a sample can reduce.

A scene's points are split into LEAF_COUNT equal ranges in Morton order. Distances and keys are as in `numba_kernel`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.geometry import compute_box_distance, load_xyz, make_key
from ..triton_utils.launch import EXACT_ROUNDING_OPTIONS, use_device_of
from ..triton_utils.morton import sort_spatially

BLOCK_POINTS, MAX_LEAF_COUNT = 512, 1024


@triton.jit
def sample_kernel(
    coord_ptr: tl.tensor,  # [N, 3]
    sorted_coord_ptr: tl.tensor,  # [N, 3] in Morton order
    sorted_rows_ptr: tl.tensor,  # [N] rows in Morton order
    boxes_ptr: tl.tensor,  # [B, LEAF_COUNT, 6]
    min_squared_distances_ptr: tl.tensor,  # [N] in Morton order, initially infinite
    leaf_by_row_ptr: tl.tensor,  # [N]
    scenes_ptr: tl.tensor,  # [B, 6]: start, end, leaf size, output start, output end, first row
    sampled_rows_ptr: tl.tensor,  # [sum(counts)] output
    LEAF_COUNT: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    scene_ptr = scenes_ptr + tl.program_id(0) * 6
    scene_start, scene_end, leaf_size = tl.load(scene_ptr), tl.load(scene_ptr + 1), tl.load(scene_ptr + 2)
    output_index, output_end, row = tl.load(scene_ptr + 3), tl.load(scene_ptr + 4), tl.load(scene_ptr + 5)
    leaves = tl.arange(0, LEAF_COUNT)
    leaf_boxes_ptr = boxes_ptr + (tl.program_id(0) * LEAF_COUNT + leaves) * 6
    masked_key = tl.full([], -(2**30), tl.int64) << 32
    infinite_keys = make_key(tl.full([LEAF_COUNT], float("inf"), tl.float32), leaves)
    leaf_keys = tl.where(scene_start + leaves * leaf_size < scene_end, infinite_keys, masked_key)
    while output_index < output_end:
        tl.store(sampled_rows_ptr + output_index, row)
        x, y, z = tl.load(coord_ptr + row * 3), tl.load(coord_ptr + row * 3 + 1), tl.load(coord_ptr + row * 3 + 2)
        box_distance_bits = compute_box_distance(leaf_boxes_ptr, x, y, z).to(tl.int32, bitcast=True)
        is_stale = (box_distance_bits < (leaf_keys >> 32)) | (leaves == tl.load(leaf_by_row_ptr + row))
        leaf = tl.min(tl.where(is_stale, leaves, LEAF_COUNT), 0)
        while leaf < LEAF_COUNT:
            block_start, max_key = scene_start + leaf * leaf_size, masked_key
            leaf_end = tl.minimum(block_start + leaf_size, scene_end)
            while block_start < leaf_end:
                point_indices = block_start + tl.arange(0, BLOCK_POINTS)
                mask = point_indices < leaf_end
                px, py, pz = load_xyz(sorted_coord_ptr, point_indices, mask)
                dx, dy, dz = px - x, py - y, pz - z
                point_rows = tl.load(sorted_rows_ptr + point_indices, mask, other=0)
                previous = tl.load(min_squared_distances_ptr + point_indices, mask, other=0.0)
                updated = tl.where(point_rows == row, -1.0, tl.minimum(previous, dx * dx + dy * dy + dz * dz))
                tl.store(min_squared_distances_ptr + point_indices, updated, mask)
                point_keys = tl.where(mask, make_key(updated, 0x7FFFFFFF - point_rows), masked_key)
                max_key = tl.maximum(max_key, tl.max(point_keys, 0))
                block_start += BLOCK_POINTS
            leaf_keys = tl.where(leaves == leaf, max_key, leaf_keys)
            leaf = tl.min(tl.where(is_stale & (leaves > leaf), leaves, LEAF_COUNT), 0)
        tl.debug_barrier()  # the next iteration reads the distances that this one stored
        row = 0x7FFFFFFF - (tl.max(leaf_keys, 0) & 0x7FFFFFFF)
        output_index += 1


def sample_points(coord: Tensor, batch: Tensor, counts: Tensor) -> Tensor:
    """Return [sum(counts)] rows of coord [N, 3]. See `farthest_point_sample` for the arguments."""
    point_count, scene_count = len(coord), len(counts)
    sorted_batch, rows_by_scene = batch.sort(stable=True)
    scene_sizes = torch.bincount(batch, minlength=scene_count)
    scene_starts = scene_sizes.cumsum(0) - scene_sizes
    order = sort_spatially([coord], [batch])
    sorted_rows = order.rows_by_rank[order.ranks]
    sorted_coord = coord[sorted_rows]

    leaf_count = min(MAX_LEAF_COUNT, max(2, triton.next_power_of_2(triton.cdiv(int(scene_sizes.max()), BLOCK_POINTS))))
    leaf_sizes = (scene_sizes + leaf_count - 1) // leaf_count
    leaves = (torch.arange(point_count, device=coord.device) - scene_starts[sorted_batch]) // leaf_sizes[sorted_batch]
    leaf_by_row = torch.empty_like(leaves).index_copy_(0, sorted_rows, leaves)
    box_index = (sorted_batch * leaf_count + leaves)[:, None].expand(-1, 6)
    boxes = coord.new_full((scene_count * leaf_count, 6), torch.inf)
    boxes.scatter_reduce_(0, box_index, torch.cat([sorted_coord, -sorted_coord], dim=1), "amin")

    sampled_rows = sorted_rows.new_empty(int(counts.sum()))
    counts = counts.to(coord.device)
    output_ends, first_rows = counts.cumsum(0), rows_by_scene[scene_starts.clamp(max=point_count - 1)]
    scenes = torch.stack(
        [scene_starts, scene_starts + scene_sizes, leaf_sizes, output_ends - counts, output_ends, first_rows], dim=1
    )
    min_squared_distances = coord.new_full((point_count,), torch.inf)
    with use_device_of(coord):
        sample_kernel[(scene_count,)](
            coord,
            sorted_coord,
            sorted_rows,
            boxes,
            min_squared_distances,
            leaf_by_row,
            scenes,
            sampled_rows,
            LEAF_COUNT=leaf_count,
            BLOCK_POINTS=BLOCK_POINTS,
            **EXACT_ROUNDING_OPTIONS,
        )
    return sampled_rows
