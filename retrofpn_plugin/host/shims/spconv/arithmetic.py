"""The arithmetic of a sparse convolution, with the signatures of `spconv.pytorch.ops`.

Our layers call it, and on a CPU so do those of the real package: the gather and scatter of spconv 2.3.8 give wrong
rows on more than one thread, its backward pass requests a CUDA stream, and it rejects a bias in evaluation mode.
"""

from typing import Any

import torch
from torch import Tensor

from ....ops.sparse_conv import compute_sparse_conv_gradients, convolve_sparse
from ....utils.device import get_accumulation_dtype


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Compute a sparse convolution in at least float32, without recording a gradient.

    Args:
        features: [N, A] input rows.
        filters: [B, *kernel, A] weight, with T taps.
        indice_pairs: [2, T, P] input rows, then output rows.
        indice_pair_num: [T] numbers of pairs. With `subm`, only the taps before the centre are read.
        num_activate_out: M, the number of output rows.
        inverse: Whether to swap the input and output rows of `indice_pairs`.
        subm: Whether the convolution is submanifold.
        bias: [B], or None.

    Returns:
        [M, B] features, in the autocast dtype if autocast is enabled, and otherwise in that of `features`.
    """
    device_type = features.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else features.dtype
    pairs = _unpack_pairs(indice_pairs, indice_pair_num, inverse, subm)
    output = convolve_sparse(_promote_to_float32(features), _convert_filters(filters), *pairs, num_activate_out, subm)
    return (output if bias is None else output.add_(bias)).to(dtype)


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: bool = False,
    subm: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `features` and `filters`, given the gradient out_bp [M, B] of `indice_conv`'s output."""
    pairs = _unpack_pairs(indice_pairs, indice_pair_num, inverse, subm)
    grad_features, grad_weight = compute_sparse_conv_gradients(
        _promote_to_float32(out_bp), _promote_to_float32(features), _convert_filters(filters), *pairs, subm
    )
    return grad_features, grad_weight.permute(2, 0, 1).reshape(filters.shape)


def _promote_to_float32(values: Tensor) -> Tensor:
    """Return `values` detached and in at least float32, as the kernels require."""
    return values.detach().to(get_accumulation_dtype(values.dtype))


def _convert_filters(filters: Tensor) -> Tensor:
    """Return filters [B, *kernel, A] as a weight [T, A, B]."""
    return _promote_to_float32(filters).flatten(1, -2).permute(1, 2, 0)


def _unpack_pairs(pairs: Tensor, counts: Tensor, inverse: bool, subm: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sources [T, P], targets [T, P] and counts [T] that `convolve_sparse` takes."""
    if subm:  # only the first half is counted, as the second mirrors it; the centre pairs each row with itself
        half = counts[: len(counts) // 2]
        counts = torch.cat([half, half.new_zeros(1), half.flip(0)])
    return pairs[int(inverse)], pairs[1 - inverse], counts
