"""Corrects the real `spconv` on a CPU: its arithmetic, and its pairs on a large grid."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from ....utils.errors import InputError
from .arithmetic import indice_conv, indice_conv_backward
from .pairs import find_strided_pairs, find_submanifold_pairs

# spconv 2.3.8 hashes a voxel's linear index as int32 on a CPU. Its CUDA kernels and spconv-triton switch to int64.
MAX_NATIVE_CELLS = 2**31 - 1
PairFinder = Callable[..., tuple[Tensor, Tensor, Tensor]]


def patch_spconv_for_cpu(_: ModuleType) -> None:
    """Make the imported real package call our arithmetic, and our pair finders where its keys would overflow."""
    from spconv.pytorch import conv, ops

    conv.CPU_ONLY_BUILD = True  # otherwise a CUDA build selects algorithms that have no CPU implementation
    ops.indice_conv, ops.indice_conv_backward = indice_conv, indice_conv_backward
    find_native_pairs = inspect.unwrap(ops.get_indice_pairs)
    ops.get_indice_pairs = functools.wraps(find_native_pairs)(functools.partial(_find_pairs, find_native_pairs))


def _find_pairs(
    find_native_pairs: PairFinder,
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: Any,
    ksize: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_padding: Sequence[int],
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `spconv.pytorch.ops.get_indice_pairs`: return the output's indices [M, 4], pairs [2, T, N] and counts [T]."""
    from spconv.pytorch import ops

    geometry = ([int(size) for size in spatial_shape], ksize, stride, padding, dilation)
    if subm:
        output_shape = geometry[0]
    elif transpose:
        output_shape = ops.get_deconv_output_size(*geometry, out_padding)
    else:
        output_shape = ops.get_conv_output_size(*geometry)
    cell_count = int(batch_size) * math.prod(output_shape)
    if cell_count <= MAX_NATIVE_CELLS:
        return find_native_pairs(
            indices, batch_size, geometry[0], algo, *geometry[1:], out_padding, subm, transpose, num_out_act_bound
        )
    if list(dilation) == [1, 1, 1] and not transpose:
        if subm:
            return indices, *find_submanifold_pairs(indices, output_shape, ksize)
        if list(ksize) == list(stride) and not any(padding):
            index_pairs, output_indices = find_strided_pairs(indices, output_shape, stride)
            return output_indices, *index_pairs
    raise InputError(
        f"batch_size={batch_size} grids of shape {output_shape} have {cell_count:,} cells, which overflows the 32-bit "
        f"voxel keys of spconv on a CPU for kernel_size={ksize}, stride={stride}, padding={padding} and "
        f"dilation={dilation}. Use a GPU, a smaller batch or a larger voxel size."
    )
