"""One KD-tree per scene of a batch, for the neighbour search and for sampling.

A node splits the bounding box of its points at the midpoint of the longest side, so an outlier adds one level and does
not reduce the resolution, as it would in a grid. Identical points are split by id.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import threads
from .jit import jit_inline, jit_kernel
from .simd import load, maximum, minimum, store

# Each split halves one of three float32 extents, or a range of ids.
MAX_DEPTH = 1024
PADDING = 16  # lanes that a kernel may read past the last point
START, END, LEFT_CHILD, MIN_ID = range(4)  # columns of BatchedKDTree.nodes; LEFT_CHILD is 0 in a leaf
ID_AXIS = 3  # a point's id follows its x, y and z, and separates identical points
SPLIT_VALUE, SPLIT_AXIS = 6, 7  # columns of BatchedKDTree.boxes, after the minimum and maximum corners


class BatchedKDTree(NamedTuple):
    """Points are in leaf order, scene by scene. The root of scene s is node 2 * scene_starts[s]."""

    scene_starts: np.ndarray  # [B + 1] the index of each scene's first point
    xyz: np.ndarray  # [3, N + PADDING]
    ids: np.ndarray  # [N + PADDING] tie-breaking ranks: the lowest id is selected
    rows: np.ndarray  # [N] the input row of each id
    nodes: np.ndarray  # [2N, 4]; a node's right child follows its left child
    boxes: np.ndarray  # [2N, 8]


def prepare_kd_trees(
    coord: np.ndarray, batch: np.ndarray, scene_count: int, leaf_size: int, lexicographic: bool
) -> tuple[BatchedKDTree, list[Callable[[], None]]]:
    """Allocate the trees of a batch.

    Args:
        coord: [N, 3] float32 coordinates.
        batch: [N] scene ids below `scene_count`.
        scene_count: B.
        leaf_size: The maximum number of points in a leaf.
        lexicographic: Whether ids follow the order of the coordinates. If False, they follow the rows.

    Returns:
        The unbuilt trees, and the jobs that build them, for `threads.run_jobs`.
    """
    point_count = len(coord)
    scene_starts, rows = _group_by_scene(batch, scene_count)
    tree = BatchedKDTree(
        scene_starts,
        np.zeros((3, point_count + PADDING), np.float32),
        np.zeros(point_count + PADDING, np.int32),
        rows,
        np.empty((2 * point_count, 4), np.int32),
        np.empty((2 * point_count, 8), np.float32),
    )
    return tree, threads.make_range_jobs(
        _build_trees, scene_count, point_count, coord.view(np.int32), leaf_size, lexicographic, *tree
    )


@jit_inline
def compute_box_distance(boxes: np.ndarray, node: int, x: Any, y: Any, z: Any) -> Any:
    """Return the squared distances from vectors of points to a node's box: a lower bound even after rounding."""
    dx = maximum(maximum(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    dy = maximum(maximum(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    dz = maximum(maximum(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return dx * dx + dy * dy + dz * dz


@jit_kernel
def _group_by_scene(batch: np.ndarray, scene_count: int) -> tuple[np.ndarray, np.ndarray]:
    scene_starts = np.zeros(scene_count + 1, np.int64)
    for scene in batch:
        scene_starts[scene + 1] += 1
    for scene in range(scene_count):
        scene_starts[scene + 1] += scene_starts[scene]
    next_index, rows = scene_starts.copy(), np.empty(len(batch), np.int32)
    for row, scene in enumerate(batch):
        rows[next_index[scene]] = row
        next_index[scene] += 1
    return scene_starts, rows


@jit_inline
def _convert_sortable_bits(bits: Any) -> Any:
    """Convert between a float32's bits and an integer with the same order. -0.0 maps to 0.0."""
    return np.int32(bits if bits >= 0 else -(2**31) - bits)


@jit_inline
def _to_float(sortable_bits: Any) -> Any:
    return np.int32(_convert_sortable_bits(sortable_bits)).view(np.float32)


@jit_kernel
def _sort_lexicographically(points: np.ndarray) -> np.ndarray:
    """Return [n, 4] records after a stable radix sort on their first three columns. It overwrites `points`."""
    buffer, offsets = np.empty_like(points), np.zeros((12, 256), np.uint32)
    for i in range(len(points)):
        for digit in range(12):
            offsets[digit, _get_digit(points, i, digit)] += 1
    for digit in range(12):
        if offsets[digit, _get_digit(points, 0, digit)] == len(points):
            continue  # most digits of voxel coordinates are constant
        total = 0
        for bucket in range(256):
            offsets[digit, bucket], total = total, total + offsets[digit, bucket]
        for i in range(len(points)):
            bucket = _get_digit(points, i, digit)
            store(buffer, 4 * offsets[digit, bucket], load(points, 4 * i, 4))
            offsets[digit, bucket] += 1
        points, buffer = buffer, points
    return points


@jit_inline
def _get_digit(points: np.ndarray, i: int, digit: int) -> Any:
    return ((load(points, 4 * i + 2 - (digit >> 2), 1)[0] + 2**31) >> (8 * (digit & 3))) & 255


@jit_kernel
def _build_trees(
    first_scene: int,
    end_scene: int,
    coord_bits: np.ndarray,
    leaf_size: int,
    lexicographic: bool,
    scene_starts: np.ndarray,
    xyz: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
    boxes: np.ndarray,
) -> None:
    for scene in range(first_scene, end_scene):
        scene_start, scene_size = scene_starts[scene], scene_starts[scene + 1] - scene_starts[scene]
        if scene_size == 0:
            continue
        points = np.empty((scene_size, 4), np.int32)
        for i in range(scene_size):
            for axis in range(3):
                points[i, axis] = _convert_sortable_bits(coord_bits[rows[scene_start + i], axis])
            points[i, 3] = rows[scene_start + i]
        if lexicographic:
            points = _sort_lexicographically(points)
        for i in range(scene_size):
            rows[scene_start + i], points[i, 3] = points[i, 3], scene_start + i
        _split_nodes(points, scene_start, leaf_size, nodes, boxes)
        for i in range(scene_size):
            for axis in range(3):
                xyz[axis, scene_start + i] = _to_float(points[i, axis])
            ids[scene_start + i] = points[i, 3]


@jit_kernel
def _split_nodes(points: np.ndarray, scene_start: int, leaf_size: int, nodes: np.ndarray, boxes: np.ndarray) -> None:
    """Build one scene's nodes, reordering its [n, 4] records of sortable x, y, z and id into leaf order."""
    stack, depth, next_node = np.empty(MAX_DEPTH, np.int64), 1, 2 * scene_start + 1
    stack[0] = 2 * scene_start
    nodes[2 * scene_start, START], nodes[2 * scene_start, END] = scene_start, scene_start + len(points)
    while depth:
        depth -= 1
        node = stack[depth]
        start, end = nodes[node, START] - scene_start, nodes[node, END] - scene_start
        min_corner = max_corner = load(points, 4 * start, 4)
        for i in range(start + 1, end):
            point = load(points, 4 * i, 4)
            min_corner, max_corner = minimum(min_corner, point), maximum(max_corner, point)
        axis, max_extent = ID_AXIS, 0.0
        for dimension in range(3):
            boxes[node, dimension], boxes[node, 3 + dimension] = (
                _to_float(min_corner[dimension]),
                _to_float(max_corner[dimension]),
            )
            if boxes[node, 3 + dimension] - boxes[node, dimension] > max_extent:
                axis, max_extent = dimension, boxes[node, 3 + dimension] - boxes[node, dimension]
        nodes[node, LEFT_CHILD], nodes[node, MIN_ID] = 0, min_corner[3]
        if end - start <= leaf_size:
            continue
        if axis == ID_AXIS:
            threshold = (min_corner[3] + max_corner[3]) // 2
            boxes[node, SPLIT_VALUE], boxes[node, SPLIT_AXIS] = np.inf, 0
        else:
            midpoint = np.float32(boxes[node, axis] + max_extent / 2)
            threshold = min(_convert_sortable_bits(np.float32(midpoint).view(np.int32)), max_corner[axis] - 1)
            boxes[node, SPLIT_VALUE], boxes[node, SPLIT_AXIS] = midpoint, axis
        partition_index = start
        for i in range(start, end):  # a branchless partition, as a branch would be mispredicted half the time
            point, is_left = load(points, 4 * i, 4), load(points, 4 * i + axis, 1)[0] <= threshold
            store(points, 4 * i, load(points, 4 * partition_index, 4))
            store(points, 4 * partition_index, point)
            partition_index += is_left
        nodes[node, LEFT_CHILD] = next_node
        nodes[next_node, START], nodes[next_node, END] = scene_start + start, scene_start + partition_index
        nodes[next_node + 1, START], nodes[next_node + 1, END] = scene_start + partition_index, scene_start + end
        stack[depth], stack[depth + 1] = next_node + 1, next_node
        depth, next_node = depth + 2, next_node + 2
