"""Nearest neighbours of all clouds in one launch: a warp of nearby queries traverses the tree of `triton_tree`.

Keys are as in `numba_kernel`. Queries are on the last axis of every tile, so that each thread owns one query and
reductions over candidates need no communication.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.geometry import compute_box_distance, load_xyz, make_key, search_sorted
from ..triton_utils.launch import EXACT_ROUNDING_OPTIONS, use_device_of
from ..triton_utils.morton import CLOUD_SHIFT, SCENE_SHIFT, sort_spatially
from .triton_tree import LEAF_SIZE, build_tree

BLOCK_QUERIES = 32
INFINITY_BITS = tl.constexpr(0x7F800000)
PLACEHOLDER_RANK = tl.constexpr(0x7FFFFF00)  # above every rank, with room for 256 distinct placeholders


@triton.jit
def _compute_distances(
    coord_ptr: tl.tensor, point_indices: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor
) -> tl.tensor:
    """Return the squared distances [P, Q] from queries [Q] to the points at point_indices [P, Q] or [P, 1]."""
    px, py, pz = load_xyz(coord_ptr, point_indices, None)
    dx, dy, dz = x[None, :] - px, y[None, :] - py, z[None, :] - pz
    return dx * dx + dy * dy + dz * dz


@triton.jit(do_not_specialize=["query_count", "point_count", "last_cloud", "tree_height"])
def knn_kernel(
    coord_ptr: tl.tensor,  # [T, 3] in Morton order; the first N points are the queries
    codes_ptr: tl.tensor,  # [T]
    ranks_ptr: tl.tensor,  # [T]
    rows_by_rank_ptr: tl.tensor,  # [T]
    sources_ptr: tl.tensor,  # [T]
    boxes_ptr: tl.tensor,  # [nodes, 6]
    min_ranks_ptr: tl.tensor,  # [nodes]
    index_ptr: tl.tensor,  # [N, K] output
    dist2_ptr: tl.tensor,  # [N, K] output
    query_count: int,
    point_count: int,
    last_cloud: int,
    tree_height: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    LEAF_SIZE: tl.constexpr,
) -> None:
    lanes, slots = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_K)[:, None]
    query_indices = tl.minimum(tl.program_id(0) * BLOCK_QUERIES + lanes, query_count - 1)
    x, y, z = load_xyz(coord_ptr, query_indices, None)
    code = tl.load(codes_ptr + query_indices)
    support_code = code + (((code >> CLOUD_SHIFT) < last_cloud).to(tl.int64) << CLOUD_SHIFT)
    scene_start = search_sorted(codes_ptr, point_count, support_code >> SCENE_SHIFT << SCENE_SHIFT)
    scene_end = search_sorted(codes_ptr, point_count, ((support_code >> SCENE_SHIFT) + 1) << SCENE_SHIFT)
    nearby_index = tl.minimum(search_sorted(codes_ptr, point_count, support_code), point_count - 1)

    # Any K points of the scene bound the kth distance, so those around the query's code prune from the start.
    window_start = tl.maximum(tl.minimum(nearby_index - K // 2, scene_end - K), scene_start)
    window_indices = tl.minimum(window_start[None, :] + tl.minimum(slots, K - 1), point_count - 1)
    bound = tl.max(_compute_distances(coord_ptr, window_indices, x, y, z).to(tl.int32, bitcast=True), 0)
    bound = tl.where(scene_end - scene_start >= K, tl.minimum(bound, INFINITY_BITS), INFINITY_BITS)
    # Slots from K on hold -1, so they are never the maximum.
    best_keys = tl.where(slots < K, make_key(bound[None, :], slots + PLACEHOLDER_RANK), -1)
    kth_key = tl.max(best_keys, 0)
    masked_key = tl.full([1, 1], 0x7FFFFFFF, tl.int64) << 32

    # Leaves are visited in the order of (leaf XOR start_leaf): the start leaf, its sibling, then larger subtrees.
    start_leaf = tl.max(tl.where(lanes == BLOCK_QUERIES // 2, nearby_index, 0), 0) // LEAF_SIZE
    traversal_index = tl.program_id(0) * 0 + 1
    node_height = traversal_index * tree_height
    while traversal_index > 0:
        node = traversal_index ^ (start_leaf >> node_height)
        first_leaf = (node << node_height) - (1 << tree_height)
        lower_bound = make_key(compute_box_distance(boxes_ptr + node * 6, x, y, z), tl.load(min_ranks_ptr + node))
        overlaps_scene = (scene_start // LEAF_SIZE < first_leaf + (1 << node_height)) & (scene_start < scene_end)
        overlaps_scene &= first_leaf <= (scene_end - 1) // LEAF_SIZE
        must_visit = tl.max(((lower_bound < kth_key) & overlaps_scene).to(tl.int32), 0) > 0
        if must_visit & (node_height > 0):
            traversal_index, node_height = traversal_index * 2, node_height - 1
        else:
            if must_visit:
                point_indices = first_leaf * LEAF_SIZE + tl.arange(0, LEAF_SIZE)[:, None]
                in_scene = (scene_start[None, :] <= point_indices) & (point_indices < scene_end[None, :])
                point_indices = tl.minimum(point_indices, point_count - 1)
                dist2 = _compute_distances(coord_ptr, point_indices, x, y, z)
                candidate_keys = tl.where(in_scene, make_key(dist2, tl.load(ranks_ptr + point_indices)), masked_key)
                min_key = tl.min(candidate_keys, 0)
                # A variable, as Triton 3.1 rejects a reduction in a loop condition.
                has_improvement = tl.max((min_key < kth_key).to(tl.int32), 0)
                while has_improvement > 0:
                    best_keys = tl.where(
                        best_keys == kth_key[None, :], tl.minimum(min_key, kth_key)[None, :], best_keys
                    )
                    candidate_keys = tl.where(candidate_keys == min_key[None, :], masked_key, candidate_keys)
                    kth_key, min_key = tl.max(best_keys, 0), tl.min(candidate_keys, 0)
                    has_improvement = tl.max((min_key < kth_key).to(tl.int32), 0)
            # Ascend from every completed subtree. Above the root, traversal_index is 0.
            while (traversal_index & 1) == 1:
                traversal_index, node_height = traversal_index >> 1, node_height + 1
            traversal_index += (traversal_index > 0).to(tl.int32)

    output_offsets = tl.load(rows_by_rank_ptr + tl.load(ranks_ptr + query_indices)) * K
    best_keys = tl.where(slots < K, best_keys, masked_key)
    for slot in range(K):
        key = tl.min(best_keys, 0)
        best_keys = tl.where(best_keys == key[None, :], masked_key, best_keys)
        rank = key & 0x7FFFFFFF
        is_found = rank < PLACEHOLDER_RANK
        source = tl.load(sources_ptr + tl.load(rows_by_rank_ptr + rank, is_found, other=0))
        index = tl.where(is_found, source & 0x7FFFFFFF, -1)
        tl.store(index_ptr + output_offsets + slot, index.to(index_ptr.dtype.element_ty))
        tl.store(dist2_ptr + output_offsets + slot, (key >> 32).to(tl.int32).to(tl.float32, bitcast=True))


def find_neighbours(
    coords: Sequence[Tensor], batches: Sequence[Tensor], search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return index and dist2 [N, k]. See `NeighboursBackend` for the arguments."""
    order = sort_spatially(coords, batches)
    tree = build_tree(order)
    query_count = sum(map(len, coords[:search_count]))
    index, dist2 = (tree.coord.new_empty(query_count, k, dtype=dtype) for dtype in (index_dtype, torch.float32))
    with use_device_of(index):
        knn_kernel[(triton.cdiv(query_count, BLOCK_QUERIES),)](
            tree.coord,
            order.codes,
            order.ranks,
            order.rows_by_rank,
            order.sources,
            tree.boxes,
            tree.min_ranks,
            index,
            dist2,
            query_count,
            len(tree.coord),
            len(coords) - 1,
            tree.height,
            K=k,
            BLOCK_K=max(2, triton.next_power_of_2(k)),
            BLOCK_QUERIES=BLOCK_QUERIES,
            LEAF_SIZE=LEAF_SIZE,
            num_warps=1,
            **EXACT_ROUNDING_OPTIONS,
        )
    return index, dist2
