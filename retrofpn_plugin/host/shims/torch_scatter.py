"""The `torch_scatter` functions that Pointcept calls, with that package's arguments and results.

An empty group reduces to 0. The gradient of a minimum or maximum goes to the first element that attains it;
`torch.scatter_reduce` and `torch.segment_reduce` would divide it among ties.
"""

from typing import Any

import torch
from torch import Tensor

from .unsupported import make_module_getattr

__getattr__ = make_module_getattr("torch_scatter", "pip install --no-build-isolation torch-scatter")


def scatter(src: Tensor, index: Tensor, dim: int = -1, *, dim_size: int | None = None, reduce: str = "sum") -> Tensor:
    """Reduce the elements of `src` that share an `index` along `dim`.

    Args:
        src: Values of any shape.
        index: Group indices: [src.shape[dim]], or the leading dimensions of `src`.
        dim: The dimension to reduce.
        dim_size: The number of groups. By default, `index.max() + 1`.
        reduce: "sum", "add", "mean", "min" or "max". The mean of integers is rounded down.

    Returns:
        The shape of `src`, with `dim_size` elements along `dim`.
    """
    dim, index, output = _prepare_scatter(src, index, dim, dim_size)
    if reduce in ("min", "max"):
        if src.requires_grad and torch.is_grad_enabled():
            return _ScatterExtreme.apply(src, index, dim, output.shape[dim], reduce)[0]
        return output.scatter_reduce_(dim, index.expand_as(src), src, f"a{reduce}", include_self=False)
    if reduce not in ("sum", "add", "mean"):
        raise ValueError(f"reduce={reduce!r} is not one of 'sum', 'add', 'mean', 'min' and 'max'.")
    total = output.scatter_add_(dim, index.expand_as(src), src)
    if reduce != "mean":
        return total
    count = scatter(torch.ones_like(index), index, dim, dim_size=total.shape[dim]).clamp(min=1)
    return total.div(count, rounding_mode=None if total.is_floating_point() else "floor")


def scatter_mean(src: Tensor, index: Tensor, dim: int = -1, *, dim_size: int | None = None) -> Tensor:
    """`scatter` with `reduce="mean"`."""
    return scatter(src, index, dim, dim_size=dim_size, reduce="mean")


def scatter_min(src: Tensor, index: Tensor, dim: int = -1, *, dim_size: int | None = None) -> tuple[Tensor, Tensor]:
    """Return each group's minimum and its position along `dim`, which is `src.shape[dim]` for an empty group."""
    dim, index, output = _prepare_scatter(src, index, dim, dim_size)
    return _ScatterExtreme.apply(src, index, dim, output.shape[dim], "min")


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, *, dim_size: int | None = None) -> Tensor:
    """Return the softmax of `src` within each group, in the shape of `src`."""
    dim, index, output = _prepare_scatter(src, index, dim, dim_size)
    maximum = scatter(src.detach(), index, dim, dim_size=output.shape[dim], reduce="max")
    index = index.expand_as(src)
    exponential = (src - maximum.gather(dim, index)).exp()
    return exponential / scatter(exponential, index, dim, dim_size=output.shape[dim]).gather(dim, index)


def segment_coo(src: Tensor, index: Tensor, *, dim_size: int | None = None, reduce: str = "sum") -> Tensor:
    """`scatter` along the last dimension of the sorted `index`."""
    return scatter(src, index, index.ndim - 1, dim_size=dim_size, reduce=reduce)


def segment_csr(src: Tensor, indptr: Tensor, *, reduce: str = "sum") -> Tensor:
    """Reduce the rows `indptr[i]:indptr[i + 1]` of `src` [N, ...] for each i, giving [len(indptr) - 1, ...]."""
    if reduce in ("sum", "mean") and src.is_floating_point():
        # Unlike the atomic additions of a scatter, this is deterministic on a GPU.
        return torch.segment_reduce(src, reduce, offsets=indptr, initial=0, unsafe=True)
    # The first and last groups collect the rows before indptr[0] and from indptr[-1] on.
    index = torch.bucketize(torch.arange(len(src), device=src.device), indptr, right=True)
    return scatter(src, index, 0, dim_size=len(indptr) + 1, reduce=reduce)[1:-1]


def _prepare_scatter(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> tuple[int, Tensor, Tensor]:
    """Return a non-negative `dim`, `index` with the rank of `src`, and a zero-filled output."""
    dim %= src.ndim
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    leading_shape = [1] * dim + [len(index)] if index.ndim == 1 else list(index.shape)
    index = index.reshape(leading_shape + [1] * (src.ndim - len(leading_shape)))
    return dim, index, src.new_zeros(*src.shape[:dim], dim_size, *src.shape[dim + 1 :])


class _ScatterExtreme(torch.autograd.Function):
    """The minimum or maximum of each group, and the first position that attains it."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str) -> tuple[Tensor, Tensor]:
        size = src.shape[dim]
        extreme = scatter(src, index, dim, dim_size=dim_size, reduce=reduce)
        index = index.expand_as(src)
        position = torch.arange(size, dtype=torch.int32, device=src.device).view(size, *[1] * (src.ndim - dim - 1))
        candidate = torch.where(src == extreme.gather(dim, index), position, size)
        argument = (
            torch.full_like(extreme, size, dtype=torch.int32).scatter_reduce_(dim, index, candidate, "amin").long()
        )
        ctx.dim, ctx.size = dim, size
        ctx.save_for_backward(argument)
        return extreme, argument

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (argument,) = ctx.saved_tensors
        # The additional position receives the gradients of empty groups.
        grad_src = grad.new_zeros(*grad.shape[: ctx.dim], ctx.size + 1, *grad.shape[ctx.dim + 1 :])
        return grad_src.scatter_(ctx.dim, argument, grad).narrow(ctx.dim, 0, ctx.size), None, None, None, None
