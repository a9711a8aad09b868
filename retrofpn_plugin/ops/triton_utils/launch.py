"""Options and the device context for launching kernels."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# Distances must round as on the other backends, so multiplications and additions are not fused.
EXACT_ROUNDING_OPTIONS = dict(enable_fp_fusion=False)


def use_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context that makes the tensor's GPU current, as Triton launches there. CPU tensors need none."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()
