"""Registers operators with torch's dispatcher, as `torch.ops.retrofpn.<name>`.

The registered operators do not validate their arguments: the public functions that call them do.
"""

import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

TensorList = typing.List[Tensor]  # noqa: UP006  (torch 2.5 infers no schema from list[Tensor])
NAMESPACE = "retrofpn"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def define_custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Return a decorator that applies `torch.library.custom_op` to a function that mutates no argument.

    The kernel that `custom_op` registers imports `torch._dynamo` on its first call, which takes about 2 s, only to
    exclude itself from tracing. CPU and CUDA get a kernel that does so only if the process has imported it already.
    """

    def register(function: Callable[..., Any]) -> CustomOpDef:
        custom_op = torch.library.custom_op(f"{NAMESPACE}::{name}", function, mutates_args=())
        get_untraced_function = functools.cache(lambda: torch.compiler.disable(function))

        def run_kernel(*args: Any) -> Any:
            return get_untraced_function()(*args) if "torch._dynamo" in sys.modules else function(*args)

        for dispatch_key in ("CPU", "CUDA"):
            _library.impl(name, run_kernel, dispatch_key)
        return custom_op

    return register


def make_contiguous(tensors: TensorList) -> TensorList:
    """Return contiguous `tensors`. Call it inside an operator: Inductor may change the strides of its arguments."""
    return [tensor.contiguous() for tensor in tensors]


def register_non_differentiable(custom_op: CustomOpDef) -> None:
    """Register the autograd rule of an operator whose outputs never require a gradient."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
        ctx.gradients = tuple([None] * len(value) if isinstance(value, list) else None for value in inputs)
        ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))

    custom_op.register_autograd(lambda ctx, *_: ctx.gradients, setup_context=setup_context)
