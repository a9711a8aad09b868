"""Interpolation between two tensors with a sigmoid gate, in one pass over memory in each direction."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_values
from . import reference


def interpolate_with_gate(start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
    """Compute `torch.lerp(start, end, gate_logits.sigmoid())` for three [N, C] tensors of one dtype."""
    if not GATE.prefers_eager_kernel(start.device, start.dtype):
        return reference.compute_output(start, end, gate_logits)
    return _GateFunction.apply(start.contiguous(), end.contiguous(), gate_logits.contiguous())


class _GateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
        ctx.save_for_backward(start, end, gate_logits)
        ctx.backend = GATE.select_backend(start.device, start.dtype, start.dtype)
        return ctx.backend.compute_output(start, end, gate_logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ctx.backend.compute_gradients(*ctx.saved_tensors, grad_output.contiguous())


class GateBackend(Protocol):
    def compute_output(self, start: Tensor, end: Tensor, gate_logits: Tensor) -> Tensor:
        """As `interpolate_with_gate`, for contiguous tensors."""

    def compute_gradients(
        self, start: Tensor, end: Tensor, gate_logits: Tensor, grad_output: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of start, end and gate_logits."""


def _load_numba_kernel() -> GateBackend:
    from . import numba_kernel

    return numba_kernel


def _load_triton_kernel() -> GateBackend:
    from . import triton_kernel

    return triton_kernel


def _run_probe(backend: GateBackend, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    start, end, gate_logits, grad_output = (tensor.to(dtype) for tensor in make_probe_values([(7, 5)] * 4, device))
    output = backend.compute_output(start, end, gate_logits)
    return output, *backend.compute_gradients(start, end, gate_logits, grad_output)


GATE = BackendTable[GateBackend](
    "gate",
    reference,
    {Backend.NUMBA: _load_numba_kernel, Backend.TRITON: _load_triton_kernel},
    _run_probe,
    tolerance=1e-5,
)
