"""Activation checkpointing for modules that contain batch norms."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..ops.dispatch import are_kernels_enabled
from .normalisation import BatchNorm, get_buffers, is_synchronised

MIN_CHECKPOINT_ROWS = 2**14  # Below this row count, the memory saved does not justify the recomputation.


def run_with_checkpointing(module: nn.Module, *inputs: Any) -> Any:
    """Call a module with activation checkpointing, updating its running statistics only once.

    The module is called directly if gradients are disabled, on the reference backend, if the input has fewer than
    `MIN_CHECKPOINT_ROWS` rows, or under `torch.compile`, which decides itself what to recompute.

    Args:
        module: Module whose forward pass uses no random numbers. Its direct children are its only batch norms, and
            it applies them with `apply_batch_norm(..., is_counted=True)`.
        *inputs: Its positional arguments. The first is an [N, C] tensor.

    Returns:
        `module(*inputs)`.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return module(*inputs)
    norms = [child for child in module.children() if isinstance(child, BatchNorm)]
    # A synchronised norm runs a collective when recomputed, so all ranks must take the same branch for any row count.
    should_checkpoint = len(inputs[0]) >= MIN_CHECKPOINT_ROWS or any(map(is_synchronised, norms))
    if not (should_checkpoint and are_kernels_enabled()):
        return module(*inputs)
    return checkpoint(
        module,
        *inputs,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (contextlib.nullcontext(), _FrozenStatistics(norms)),
    )


class _FrozenStatistics(contextlib.ExitStack):
    """Keeps a recomputation from updating the buffers of batch norms.

    Unlike a generator-based context manager it is reusable: each backward pass enters it again.
    """

    def __init__(self, norms: list[BatchNorm]) -> None:
        super().__init__()
        self.norms = norms

    def __enter__(self) -> "_FrozenStatistics":
        for norm in self.norms:
            self.callback(setattr, norm, "momentum", norm.momentum)
            norm.momentum = 0.0
            if is_synchronised(norm):  # it counts the batch itself
                batch_count = get_buffers(norm)[2]
                self.callback(setattr, norm, "num_batches_tracked", batch_count)
                norm.num_batches_tracked = batch_count.clone()
        return super().__enter__()
