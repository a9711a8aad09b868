"""A linear layer on every pair of a centre and its neighbour, max-pooled without storing all pairs.

N points, M centres, K neighbours, C input channels, E output channels.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch import Backend, BackendTable
from ..probe_inputs import make_probe_values
from ..registration import define_custom_op
from . import reference

# Elements of [centres, K, C] computed at once, by device type. On a CPU they should fit in the cache.
CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}
KERNEL_CHANNEL_ALIGNMENT = 32  # The CPU kernel takes float32, with C and E multiples of this.


def pool_pairs(points: Tensor, centres: Tensor, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce y[i, j] = weight @ relu(points[index[i, j]] + centres[i]). Differentiable once.

    Args:
        points: [N, C] features.
        centres: [M, C] features.
        index: [M, K] rows of `points`, without padding. They are not bounds-checked. K is at most 256.
        weight: [E, C]. Under autocast, the product with it runs in the autocast dtype.

    Returns:
        maximum: [M, E] maximum of y over j.
        total: [E] sum of y over all pairs, in the device's widest float.
        squared_total: [E] sum of y² over all pairs, in the same dtype.
    """
    device_type = points.device.type
    # The sum inside the ReLU stays in full precision, as its terms nearly cancel.
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    centre_elements = int(index.shape[1] * points.shape[1])
    chunk_size = max(1, CHUNK_ELEMENTS.get(device_type, CHUNK_ELEMENTS["cuda"]) // centre_elements)
    return _pool_op(points, centres, index, weight.to(dtype), chunk_size)[:3]


@define_custom_op("pool_pairs")
def _pool_op(
    points: Tensor, centres: Tensor, index: Tensor, weight: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with torch.autocast(points.device.type, enabled=False):
        return _select_backend(points, weight).compute_outputs(
            points.detach(), centres.detach(), index, weight.detach(), chunk_size
        )


@_pool_op.register_fake
def _make_fake_outputs(
    points: Tensor, centres: Tensor, index: Tensor, weight: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return reference.allocate_outputs(points, index, weight)


@define_custom_op("pool_pairs_backward")
def _pool_backward_op(
    grad_maximum: Tensor,
    grad_total: Tensor,
    grad_squared_total: Tensor,
    points: Tensor,
    centres: Tensor,
    index: Tensor,
    weight: Tensor,
    argmax_index: Tensor,
    chunk_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = grad_maximum, grad_total, grad_squared_total, points, centres, index, weight, argmax_index
    arguments: list[Any] = [*(tensor.detach() for tensor in inputs), chunk_size]
    with torch.autocast(points.device.type, enabled=False):
        return _select_backend(points, weight).compute_gradients(*arguments)


@_pool_backward_op.register_fake
def _make_fake_gradients(
    grad_maximum: Tensor,
    grad_total: Tensor,
    grad_squared_total: Tensor,
    points: Tensor,
    centres: Tensor,
    index: Tensor,
    weight: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(points), torch.empty_like(centres), torch.empty_like(weight, dtype=points.dtype)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.chunk_size = inputs
    ctx.save_for_backward(*tensors, output[3])


@once_differentiable
def _backpropagate(
    ctx: Any, grad_maximum: Tensor, grad_total: Tensor, grad_squared_total: Tensor, _: Tensor
) -> tuple[Tensor | None, ...]:
    grad_points, grad_centres, grad_weight = _pool_backward_op(
        grad_maximum, grad_total, grad_squared_total, *ctx.saved_tensors, ctx.chunk_size
    )
    return grad_points, grad_centres, None, grad_weight, None


_pool_op.register_autograd(_backpropagate, setup_context=_save_inputs)


class PairPoolBackend(Protocol):
    def compute_outputs(
        self, points: Tensor, centres: Tensor, index: Tensor, weight: Tensor, chunk_size: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the outputs of `pool_pairs`, and the uint8 argmax_index [M, E]."""

    def compute_gradients(
        self,
        grad_maximum: Tensor,
        grad_total: Tensor,
        grad_squared_total: Tensor,
        points: Tensor,
        centres: Tensor,
        index: Tensor,
        weight: Tensor,
        argmax_index: Tensor,
        chunk_size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of points [N, C], centres [M, C] and weight [E, C], in the dtype of `points`."""


def _select_backend(points: Tensor, weight: Tensor) -> PairPoolBackend:
    is_aligned = all(size % KERNEL_CHANNEL_ALIGNMENT == 0 for size in weight.shape)
    if is_aligned and points.dtype == weight.dtype == torch.float32:
        return PAIR_POOL.select_backend(points.device, points.dtype)
    return reference


def _load_numba_kernel() -> PairPoolBackend:
    from . import numba_kernel

    return numba_kernel


def _run_probe(backend: PairPoolBackend, device: torch.device) -> tuple[Tensor, ...]:
    shapes = [(7, 96), (5, 96), (32, 96), (5, 32), (32,), (32,)]
    points, centres, weight, grad_maximum, grad_total, grad_squared_total = make_probe_values(shapes, device)
    index = torch.arange(15, device=device).view(5, 3) % 7
    *outputs, argmax_index = backend.compute_outputs(points, centres, index, weight, 3)
    return *outputs, *backend.compute_gradients(
        grad_maximum, grad_total, grad_squared_total, points, centres, index, weight, argmax_index, 3
    )


PAIR_POOL = BackendTable[PairPoolBackend](
    "pair pooling", reference, {Backend.NUMBA: _load_numba_kernel}, _run_probe, tolerance=1e-3
)
