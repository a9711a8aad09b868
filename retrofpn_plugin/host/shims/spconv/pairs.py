"""The pairs of input and output rows that each kernel tap of a sparse convolution connects."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class IndexPairs(NamedTuple):
    """In spconv's layout. T is the number of taps, in row-major order of the kernel."""

    pairs: Tensor  # [2, T, N] int32: input rows, then output rows. Entries past a tap's count are undefined
    counts: Tensor  # [T] int32. A submanifold convolution counts only the taps before the centre


def find_submanifold_pairs(indices: Tensor, shape: Sequence[int], kernel_size: Sequence[int]) -> IndexPairs:
    """Pair each voxel of `indices` [N, 4] with its occupied neighbours.

    As in spconv, a neighbour that occurs in several rows, as after scene mixing, resolves to the first of them.
    """
    radii = [size // 2 for size in kernel_size]
    # The margin keeps an offset from wrapping around to the next row of the grid.
    keys, strides = _linearise_indices(indices, [int(size) + radius for size, radius in zip(shape, radii, strict=True)])
    keys, rows = keys.sort(stable=True)
    rows = rows.int()
    taps = list(itertools.product(*(range(radius, -radius - 1, -1) for radius in radii)))
    pairs, counts = rows.new_empty(2, len(taps), len(rows)), [0] * len(taps)
    for tap, offset in enumerate(taps[: len(taps) // 2]):
        neighbour_keys = keys + sum(step * stride for step, stride in zip(offset, strides, strict=True))
        position = torch.searchsorted(keys, neighbour_keys).clamp_(max=len(keys) - 1)
        matched = (keys.index_select(0, position) == neighbour_keys).nonzero()[:, 0]
        count = counts[tap] = len(matched)
        pairs[0, tap, :count] = pairs[1, -1 - tap, :count] = rows.index_select(0, matched)
        pairs[1, tap, :count] = pairs[0, -1 - tap, :count] = rows.index_select(0, position.index_select(0, matched))
    return IndexPairs(pairs, torch.tensor(counts, dtype=torch.int32))


def find_strided_pairs(
    indices: Tensor, output_shape: Sequence[int], stride: Sequence[int]
) -> tuple[IndexPairs, Tensor]:
    """Pair each voxel of `indices` [N, 4] with its parent, for a kernel whose size equals its `stride`.

    Returns:
        The pairs, and the parents' indices [M, 4]. Voxels outside `output_shape` have no parent.
    """
    divisor = indices.new_tensor([1, *stride])
    parents, remainder = indices // divisor, indices % divisor
    input_rows = (parents[:, 1:] < indices.new_tensor(output_shape)).all(1).nonzero()[:, 0]
    if len(input_rows) == 0:
        raise ValueError(f"All points vanished in a convolution with stride={stride}, output shape {output_shape}.")
    parents = parents[input_rows]
    keys, output_rows = _linearise_indices(parents, output_shape)[0].unique(return_inverse=True)
    output_indices = parents.new_empty(len(keys), 4).index_copy_(0, output_rows, parents)
    taps, order = _linearise_indices(remainder[input_rows], stride)[0].sort(stable=True)
    counts = taps.bincount(minlength=math.prod(stride))
    slots = torch.arange(len(taps), device=taps.device) - (counts.cumsum(0) - counts)[taps]
    pairs = indices.new_empty(2, len(counts), len(indices))
    pairs[:, taps, slots] = torch.stack([input_rows[order], output_rows[order]]).int()
    return IndexPairs(pairs, counts.int().cpu()), output_indices


def _linearise_indices(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Return the row-major int64 keys [N] of (scene, x, y, z), and the strides of x, y and z."""
    strides = [math.prod(map(int, shape[axis:])) for axis in range(4)]
    if strides[0] * (int(indices[:, 0].max()) + 2) >= 2**63:
        raise ValueError(f"A grid of shape {list(shape)} overflows 64-bit keys. Remove far outliers.")
    return (indices * torch.tensor(strides, device=indices.device)).sum(1), strides[1:]
