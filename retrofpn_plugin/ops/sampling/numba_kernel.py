"""Farthest point sampling that updates only the KD-tree leaves whose distances a new sample can reduce.

`min_squared_distances` holds each point's squared distance to the nearest sample, or -1 for a sample. Each node stores
its maximum as an int64 key, with the complement of the point's id in the low bits so that ties go to the lowest row.
"""

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_kernel
from ..numba_utils.kd_tree import (
    END,
    LEFT_CHILD,
    MAX_DEPTH,
    PADDING,
    START,
    BatchedKDTree,
    compute_box_distance,
    prepare_kd_trees,
)
from ..numba_utils.simd import bitcast, load, maximum, minimum, reduce_max, sign_extend, splat, store, where

LANES = PADDING
LEAF_SIZE = 256
ID_MASK = 2**32 - 1
INFINITE_KEY = 0x7F800000 << 32  # the key of an infinite distance


def sample_points(coord: Tensor, batch: Tensor, counts: Tensor) -> Tensor:
    """Return [sum(counts)] rows of coord [N, 3]. See `farthest_point_sample` for the arguments."""
    tree, jobs = prepare_kd_trees(coord.numpy(), batch.numpy(), len(counts), LEAF_SIZE, lexicographic=False)
    threads.run_jobs(jobs, len(coord))
    output_ends = counts.numpy().cumsum()
    sampled_rows = np.empty(output_ends[-1], np.int64)
    threads.run_over_range(_sample_kernel, len(counts), len(coord), tree, counts.numpy(), output_ends, sampled_rows)
    return torch.from_numpy(sampled_rows)


@jit_kernel
def _sample_kernel(
    begin: int, end: int, tree: BatchedKDTree, counts: np.ndarray, output_ends: np.ndarray, sampled_rows: np.ndarray
) -> None:
    """Write the part of `sampled_rows` that belongs to the scenes from `begin` to `end`."""
    stack = np.empty(2 * MAX_DEPTH, np.int64)
    lanes = np.arange(LANES).astype(np.int32)
    for scene in range(begin, end):
        scene_start = tree.scene_starts[scene]
        scene_size = tree.scene_starts[scene + 1] - scene_start
        # Allocated per scene, as whole vectors are stored past the scene's last point.
        min_squared_distances = np.full(scene_size + LANES, np.inf, np.float32)
        node_keys = np.full(2 * scene_size, INFINITE_KEY, np.int64)
        point_index_by_id = np.empty(scene_size, np.int32)
        for point_index in range(scene_start, scene_start + scene_size):
            point_index_by_id[tree.ids[point_index] - scene_start] = point_index
        farthest_id = scene_start
        for output_index in range(output_ends[scene] - counts[scene], output_ends[scene]):
            sampled_rows[output_index] = tree.rows[farthest_id]
            sample_index = point_index_by_id[farthest_id - scene_start]
            _update_distances(sample_index, scene_start, tree, min_squared_distances, node_keys, stack, lanes)
            farthest_id = ID_MASK - (node_keys[0] & ID_MASK)


@jit_inline
def _update_distances(
    sample_index: int,
    scene_start: int,
    tree: BatchedKDTree,
    min_squared_distances: np.ndarray,
    node_keys: np.ndarray,
    stack: np.ndarray,
    lanes: np.ndarray,
) -> None:
    """Update `min_squared_distances` and `node_keys` for a new sample, at `sample_index` in leaf order."""
    xyz, nodes, root = tree.xyz, tree.nodes, 2 * scene_start
    x, y, z, stride = xyz[0, sample_index], xyz[1, sample_index], xyz[2, sample_index], xyz.shape[1]
    min_squared_distances[sample_index - scene_start] = -1
    stack[0], depth = root, 1
    while depth:
        depth -= 1
        node = stack[depth]
        if node < 0:  # the complement marks the post-order visit, after both children
            left_child = nodes[~node, LEFT_CHILD] - root
            node_keys[~node - root] = max(node_keys[left_child], node_keys[left_child + 1])
            continue
        start, end, left_child = nodes[node, START], nodes[node, END], nodes[node, LEFT_CHILD]
        box_distance = compute_box_distance(tree.boxes, node, splat(x, 1), splat(y, 1), splat(z, 1))
        if bitcast(box_distance, np.int32)[0] >= node_keys[node - root] >> 32 and not start <= sample_index < end:
            continue
        if left_child:
            stack[depth], stack[depth + 1], stack[depth + 2] = ~node, left_child, left_child + 1
            depth += 3
            continue
        max_key = splat(-(2**62), LANES)
        for i in range(start, end, LANES):
            dx, dy = load(xyz, i, LANES) - x, load(xyz, stride + i, LANES) - y
            dz = load(xyz, 2 * stride + i, LANES) - z
            mask, previous = load(lanes, 0, LANES) < end - i, load(min_squared_distances, i - scene_start, LANES)
            updated = where(mask, minimum(dx * dx + dy * dy + dz * dz, previous), previous)
            store(min_squared_distances, i - scene_start, updated)
            id_complement = ID_MASK - sign_extend(load(tree.ids, i, LANES), np.int64)
            key = (sign_extend(bitcast(updated, np.int32), np.int64) << 32) | id_complement
            max_key = where(mask, maximum(key, max_key), max_key)
        node_keys[node - root] = reduce_max(max_key)
