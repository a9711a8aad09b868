"""A bounding volume hierarchy over points in Morton order.

Node 1 is the root, and node n has the children 2n and 2n + 1. A leaf holds LEAF_SIZE consecutive points.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.geometry import load_xyz, store_xyz
from ..triton_utils.launch import use_device_of
from ..triton_utils.morton import SpatialOrder

LEAF_SIZE = 32
BLOCK_LEAVES = 8
BLOCK_HEIGHT = 8  # the number of tree layers that one launch builds


class Tree(NamedTuple):
    coord: Tensor  # [T, 3] in Morton order
    boxes: Tensor  # [nodes, 6] the minimum corner, then the negated maximum corner
    min_ranks: Tensor  # [nodes] int32
    height: int


@triton.jit
def _store_axis_bounds(box_ptr: tl.tensor, values: tl.tensor, mask: tl.tensor, leaf_mask: tl.tensor) -> None:
    tl.store(box_ptr, tl.min(tl.where(mask, values, float("inf")), 1), leaf_mask)
    tl.store(box_ptr + 3, tl.min(tl.where(mask, -values, float("inf")), 1), leaf_mask)


@triton.jit(do_not_specialize=["point_count", "leaf_count"])
def build_leaves_kernel(
    coord_ptr: tl.tensor,  # [T, 3] by global row
    rows_by_rank_ptr: tl.tensor,  # [T]
    ranks_ptr: tl.tensor,  # [T] in Morton order
    sorted_coord_ptr: tl.tensor,  # [T, 3] output
    boxes_ptr: tl.tensor,  # [nodes, 6] output
    min_ranks_ptr: tl.tensor,  # [nodes] output
    point_count: int,
    leaf_count: int,
    LEAF_SIZE: tl.constexpr,
    BLOCK_LEAVES: tl.constexpr,
) -> None:
    leaves = tl.program_id(0).to(tl.int64) * BLOCK_LEAVES + tl.arange(0, BLOCK_LEAVES)
    point_indices = leaves[:, None] * LEAF_SIZE + tl.arange(0, LEAF_SIZE)[None, :]
    mask, leaf_mask, nodes = point_indices < point_count, leaves < leaf_count, leaf_count + leaves
    ranks = tl.load(ranks_ptr + point_indices, mask, other=0x7FFFFFFF)
    x, y, z = load_xyz(coord_ptr, tl.load(rows_by_rank_ptr + ranks, mask, other=0), None)
    store_xyz(sorted_coord_ptr, point_indices, x, y, z, mask)
    _store_axis_bounds(boxes_ptr + nodes * 6, x, mask, leaf_mask)
    _store_axis_bounds(boxes_ptr + nodes * 6 + 1, y, mask, leaf_mask)
    _store_axis_bounds(boxes_ptr + nodes * 6 + 2, z, mask, leaf_mask)
    tl.store(min_ranks_ptr + nodes, tl.min(ranks.to(tl.int32), 1), leaf_mask)


@triton.jit(do_not_specialize=["layer_size"])
def build_ancestors_kernel(
    boxes_ptr: tl.tensor,  # [nodes, 6], updated
    min_ranks_ptr: tl.tensor,  # [nodes], updated
    layer_size: int,  # the number of nodes in the highest finished layer, which is also its first node
    BLOCK_HEIGHT: tl.constexpr,
) -> None:
    """Each program builds the subtree above 2**BLOCK_HEIGHT nodes, one layer at a time."""
    offsets, columns = tl.arange(0, 1 << (BLOCK_HEIGHT - 1)), tl.arange(0, 8)[None, :]
    for height in range(1, BLOCK_HEIGHT + 1):
        block_size = tl.minimum(layer_size, 1 << BLOCK_HEIGHT) >> height
        nodes = (layer_size >> height) + tl.program_id(0) * block_size + offsets
        mask = offsets < block_size
        box_mask, left_box_ptr = mask[:, None] & (columns < 6), boxes_ptr + nodes[:, None] * 12 + columns
        box = tl.minimum(tl.load(left_box_ptr, box_mask), tl.load(left_box_ptr + 6, box_mask))
        tl.store(boxes_ptr + nodes[:, None] * 6 + columns, box, box_mask)
        min_rank = tl.minimum(tl.load(min_ranks_ptr + 2 * nodes, mask), tl.load(min_ranks_ptr + 2 * nodes + 1, mask))
        tl.store(min_ranks_ptr + nodes, min_rank, mask)
        tl.debug_barrier()  # the next iteration reads the nodes that this one stored


def build_tree(order: SpatialOrder) -> Tree:
    """Build one tree over all clouds and scenes of `order`."""
    point_count = len(order.coord)
    height = ((point_count - 1) // LEAF_SIZE).bit_length()
    leaf_count = 2**height
    sorted_coord, boxes = torch.empty_like(order.coord), order.coord.new_empty(2 * leaf_count, 6)
    min_ranks = boxes.new_empty(2 * leaf_count, dtype=torch.int32)
    with use_device_of(boxes):
        build_leaves_kernel[(triton.cdiv(leaf_count, BLOCK_LEAVES),)](
            order.coord, order.rows_by_rank, order.ranks, sorted_coord, boxes, min_ranks, point_count, leaf_count,
            LEAF_SIZE=LEAF_SIZE, BLOCK_LEAVES=BLOCK_LEAVES,
        )  # fmt: skip
        for depth in range(height, 0, -BLOCK_HEIGHT):
            program_count = triton.cdiv(2**depth, 2**BLOCK_HEIGHT)
            build_ancestors_kernel[(program_count,)](boxes, min_ranks, 2**depth, BLOCK_HEIGHT=BLOCK_HEIGHT)
    return Tree(sorted_coord, boxes, min_ranks, height)
