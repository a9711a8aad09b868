"""Nearest neighbours by packet traversal: nearby queries traverse the support's KD-tree together, one per lane.

A candidate is one int64 key, with its squared distance's bits above its lexicographic id, so comparing keys applies
the tie-breaking rule. A node's lower bound is such a key too, which prunes among duplicate points.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_kernel
from ..numba_utils.kd_tree import (
    END,
    LEFT_CHILD,
    MAX_DEPTH,
    MIN_ID,
    SPLIT_AXIS,
    SPLIT_VALUE,
    START,
    BatchedKDTree,
    compute_box_distance,
    prepare_kd_trees,
)
from ..numba_utils.simd import bitcast, load, maximum, minimum, reduce_any, sign_extend, splat, store

LANES = 16
LEAF_SIZE = 16
INFINITE_KEY = 0x7F800000 << 32  # the key of an infinite distance


def find_neighbours(
    coords: Sequence[Tensor], batches: Sequence[Tensor], search_count: int, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return index and dist2 [N, k]. See `NeighboursBackend` for the arguments."""
    scene_ids = [batch.numpy() for batch in batches]
    scene_count = int(max(ids.max() for ids in scene_ids)) + 1
    trees, jobs = [], []
    for cloud, (coord, ids) in enumerate(zip(coords, scene_ids, strict=True)):
        is_support = cloud > 0 or len(coords) == 1
        tree, tree_jobs = prepare_kd_trees(coord.numpy(), ids, scene_count, LEAF_SIZE, lexicographic=is_support)
        trees.append(tree)
        jobs += tree_jobs
    threads.run_jobs(jobs, sum(map(len, scene_ids)))

    query_count = sum(map(len, scene_ids[:search_count]))
    # NumPy requests huge pages, which are faster to fill than torch.empty's.
    index = np.empty((query_count, k), np.int32 if index_dtype == torch.int32 else np.int64)
    dist2_bits = np.empty((query_count, k), np.int32)
    jobs, first_row = [], 0
    for cloud, row_count in enumerate(map(len, scene_ids[:search_count])):
        rows, support_tree = slice(first_row, first_row + row_count), trees[min(cloud + 1, len(trees) - 1)]
        jobs += threads.make_range_jobs(
            _search_kernel, row_count, row_count, trees[cloud], support_tree, index[rows], dist2_bits[rows]
        )
        first_row += row_count
    threads.run_jobs(jobs, query_count)
    return torch.from_numpy(index), torch.from_numpy(dist2_bits.view(np.float32))


@jit_inline
def _make_key(dist2: Any, point_id: int) -> Any:
    return (sign_extend(bitcast(dist2, np.int32), np.int64) << 32) | point_id


@jit_kernel
def _search_kernel(
    begin: int, end: int, query: BatchedKDTree, support: BatchedKDTree, index: np.ndarray, dist2_bits: np.ndarray
) -> None:
    """Write the rows of index and dist2_bits [N, k] for the queries from `begin` to `end` in leaf order."""
    k = index.shape[1]
    best_keys, stack = np.empty((k, LANES), np.int64), np.empty(MAX_DEPTH, np.int64)
    packet, candidate_keys = np.empty((3, LANES), np.float32), np.empty((LEAF_SIZE + 1, LANES), np.int64)
    scene = 0
    while begin < end:
        while query.scene_starts[scene + 1] <= begin:
            scene += 1
        packet_size = min(LANES, end - begin, query.scene_starts[scene + 1] - begin)
        for axis in range(3):
            for lane in range(LANES):
                packet[axis, lane] = query.xyz[axis, begin + min(lane, packet_size - 1)]
        for slot in range(k):
            store(best_keys, slot * LANES, splat(INFINITE_KEY, LANES))
        if support.scene_starts[scene] < support.scene_starts[scene + 1]:
            stack[0] = 2 * support.scene_starts[scene]
            _traverse_tree(
                packet, support.xyz, support.ids, support.nodes, support.boxes, best_keys, candidate_keys, stack
            )
        for lane in range(packet_size):
            row = np.uint64(query.rows[query.ids[begin + lane]])
            for slot in range(k):
                key = best_keys[slot, lane]
                index[row, slot] = support.rows[np.uint32(key)] if key < INFINITE_KEY else -1
                dist2_bits[row, slot] = key >> 32
        begin += packet_size


@jit_inline
def _traverse_tree(
    packet: np.ndarray,
    xyz: np.ndarray,
    ids: np.ndarray,
    nodes: np.ndarray,
    boxes: np.ndarray,
    best_keys: np.ndarray,
    candidate_keys: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Write each lane's k lowest keys to best_keys [k, LANES], in ascending order. stack[0] is the root."""
    x, y, z = load(packet, 0, LANES), load(packet, LANES, LANES), load(packet, 2 * LANES, LANES)
    kth_key, depth = splat(INFINITE_KEY, LANES), 1
    while depth:
        depth -= 1
        node = np.uint64(stack[depth])
        if not reduce_any(_make_key(compute_box_distance(boxes, node, x, y, z), nodes[node, MIN_ID]) < kth_key):
            continue
        left_child = nodes[node, LEFT_CHILD]
        if left_child:
            is_right_nearer = packet[int(boxes[node, SPLIT_AXIS]), LANES // 2] > boxes[node, SPLIT_VALUE]
            stack[depth], stack[depth + 1] = left_child + 1 - is_right_nearer, left_child + is_right_nearer
            depth += 2
            continue
        candidate_count = 0
        for point_index in range(np.uint64(nodes[node, START]), np.uint64(nodes[node, END])):
            dx, dy, dz = x - xyz[0, point_index], y - xyz[1, point_index], z - xyz[2, point_index]
            key = _make_key(dx * dx + dy * dy + dz * dz, ids[point_index])
            store(candidate_keys, candidate_count * LANES, key)
            candidate_count += reduce_any(key < kth_key)
        store(candidate_keys, candidate_count * LANES, splat(INFINITE_KEY, LANES))
        for i in range(0, candidate_count, 2):  # inserting two at a time halves the loads and stores
            first, second = load(candidate_keys, i * LANES, LANES), load(candidate_keys, (i + 1) * LANES, LANES)
            for slot in range(len(best_keys)):
                slot_key = load(best_keys, slot * LANES, LANES)
                slot_key, first = minimum(slot_key, first), maximum(slot_key, first)
                kth_key, second = minimum(slot_key, second), maximum(slot_key, second)
                store(best_keys, slot * LANES, kth_key)
