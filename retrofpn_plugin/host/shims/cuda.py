"""Lets Pointcept's CUDA calls run on a machine that has no GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextlib.contextmanager
def redirect_cuda_to_cpu() -> Iterator[None]:
    """Patch torch for the duration of the block. With a GPU, it changes nothing."""
    if torch.cuda.is_available():
        yield
        return
    float_histc, restore_location = torch.histc, torch.serialization.default_restore_location

    def return_self(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self

    def compute_histogram(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Only CUDA accepts integers."""
        if values.is_floating_point():
            return float_histc(values, *args, **kwargs)
        return float_histc(values.double(), *args, **kwargs).to(values.dtype)

    def restore_on_cpu(storage: Any, location: str) -> Any:
        """The tester loads checkpoints with no `map_location`."""
        return restore_location(storage, "cpu" if location.startswith("cuda") else location)

    replacements = [
        *((owner, "cuda", return_self) for owner in (Tensor, torch.nn.Module, torch.UntypedStorage)),
        (torch, "histc", compute_histogram),
        (torch.cuda, "IntTensor", torch.IntTensor),
        (torch.serialization, "default_restore_location", restore_on_cpu),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield
