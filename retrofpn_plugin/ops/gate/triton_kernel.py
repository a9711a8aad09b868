"""Gated interpolation over flattened tensors, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..triton_utils.launch import use_device_of

BLOCK_ELEMENTS = 1024


@triton.jit
def gate_forward_kernel(
    start_ptr: tl.tensor,
    end_ptr: tl.tensor,
    gate_logits_ptr: tl.tensor,
    output_ptr: tl.tensor,
    element_count: tl.int64,  # recent Triton passes an `int` as int32
    BLOCK_ELEMENTS: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_ELEMENTS + tl.arange(0, BLOCK_ELEMENTS)
    mask = offsets < element_count
    start, end = tl.load(start_ptr + offsets, mask).to(tl.float32), tl.load(end_ptr + offsets, mask).to(tl.float32)
    gate = tl.sigmoid(tl.load(gate_logits_ptr + offsets, mask).to(tl.float32))
    tl.store(output_ptr + offsets, start + gate * (end - start), mask)


@triton.jit
def gate_backward_kernel(
    start_ptr: tl.tensor,
    end_ptr: tl.tensor,
    gate_logits_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_start_ptr: tl.tensor,
    grad_end_ptr: tl.tensor,
    grad_gate_logits_ptr: tl.tensor,
    element_count: tl.int64,  # recent Triton passes an `int` as int32
    BLOCK_ELEMENTS: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_ELEMENTS + tl.arange(0, BLOCK_ELEMENTS)
    mask = offsets < element_count
    start, end = tl.load(start_ptr + offsets, mask).to(tl.float32), tl.load(end_ptr + offsets, mask).to(tl.float32)
    gate = tl.sigmoid(tl.load(gate_logits_ptr + offsets, mask).to(tl.float32))
    grad_output = tl.load(grad_output_ptr + offsets, mask).to(tl.float32)
    grad_start = grad_output * (1.0 - gate)
    tl.store(grad_start_ptr + offsets, grad_start, mask)
    tl.store(grad_end_ptr + offsets, grad_output * gate, mask)
    tl.store(grad_gate_logits_ptr + offsets, grad_start * gate * (end - start), mask)


def compute_output(start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
    """Return the output [N, C]."""
    output = torch.empty_like(start)
    with use_device_of(start):
        gate_forward_kernel[(triton.cdiv(start.numel(), BLOCK_ELEMENTS),)](
            start, end, gate_logits, output, start.numel(), BLOCK_ELEMENTS=BLOCK_ELEMENTS
        )
    return output


def compute_gradients(
    start: Tensor, end: Tensor, gate_logits: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of start, end and gate_logits."""
    gradients = torch.empty_like(start), torch.empty_like(start), torch.empty_like(start)
    with use_device_of(start):
        gate_backward_kernel[(triton.cdiv(start.numel(), BLOCK_ELEMENTS),)](
            start, end, gate_logits, grad_output, *gradients, start.numel(), BLOCK_ELEMENTS=BLOCK_ELEMENTS
        )
    return gradients
