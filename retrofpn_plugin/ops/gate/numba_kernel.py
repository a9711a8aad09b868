"""Gated interpolation over flattened tensors, in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numba_utils import threads
from ..numba_utils.jit import jit_inline, jit_kernel
from ..numba_utils.simd import exp_non_positive, load, minimum, splat, store, where

LANES = 16
ELEMENTS_PER_POINT = 128  # that cost as much as one point of `threads.run_jobs`


def compute_output(start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
    """Return the output [N, C]."""
    (output,) = _run_kernel(_forward_kernel, (start, end, gate_logits), 1)
    return output


def compute_gradients(
    start: Tensor, end: Tensor, gate_logits: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of start, end and gate_logits."""
    grad_start, grad_end, grad_gate_logits = _run_kernel(_backward_kernel, (start, end, gate_logits, grad_output), 3)
    return grad_start, grad_end, grad_gate_logits


def _run_kernel(kernel: Callable[..., None], inputs: Sequence[Tensor], output_count: int) -> list[Tensor]:
    """Call `kernel(begin, end, *inputs, *outputs)` on all vectors of LANES elements, and return the outputs."""
    size, arrays = inputs[0].numel(), [tensor.detach().float().numpy().ravel() for tensor in inputs]
    if size % LANES:
        arrays = [np.pad(array, (0, -size % LANES)) for array in arrays]
    outputs = [np.empty_like(arrays[0]) for _ in range(output_count)]
    threads.run_over_range(kernel, len(arrays[0]) // LANES, size // ELEMENTS_PER_POINT, *arrays, *outputs)
    return [torch.from_numpy(output[:size].reshape(inputs[0].shape)).to(inputs[0].dtype) for output in outputs]


@jit_inline
def _compute_sigmoid(x: Any) -> Any:
    one = splat(np.float32(1), LANES)
    exponential = exp_non_positive(minimum(x, x * np.float32(-1)))
    return where(x < np.float32(0), exponential, one) / (one + exponential)


@jit_kernel
def _forward_kernel(
    begin: int, end: int, starts: np.ndarray, ends: np.ndarray, gate_logits: np.ndarray, output: np.ndarray
) -> None:
    for offset in range(begin * LANES, end * LANES, LANES):
        start, gate = load(starts, offset, LANES), _compute_sigmoid(load(gate_logits, offset, LANES))
        store(output, offset, start + gate * (load(ends, offset, LANES) - start))


@jit_kernel
def _backward_kernel(
    begin: int,
    end: int,
    starts: np.ndarray,
    ends: np.ndarray,
    gate_logits: np.ndarray,
    grad_output: np.ndarray,
    grad_starts: np.ndarray,
    grad_ends: np.ndarray,
    grad_gate_logits: np.ndarray,
) -> None:
    for offset in range(begin * LANES, end * LANES, LANES):
        grad, gate = load(grad_output, offset, LANES), _compute_sigmoid(load(gate_logits, offset, LANES))
        grad_start = grad - grad * gate
        store(grad_starts, offset, grad_start)
        store(grad_ends, offset, grad * gate)
        store(grad_gate_logits, offset, grad_start * gate * (load(ends, offset, LANES) - load(starts, offset, LANES)))
