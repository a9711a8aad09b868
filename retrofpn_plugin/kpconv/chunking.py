"""Runs pointwise layers on a few rows at a time during inference, so that temporaries stay in the cache."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}  # of the widest temporary, by device type
MIN_CHUNK_ROWS = 1024  # With fewer, a wide layer's matrix product is limited by reading its weight.


def is_inference(module: nn.Module, *inputs: Tensor) -> bool:
    """Return whether `module` needs neither batch statistics nor gradients on `inputs`."""
    if any(submodule.training for submodule in module.modules()):
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *module.parameters())))


def apply_in_chunks(function: Callable[..., Tensor], *inputs: Tensor, width: int, enabled: bool = True) -> Tensor:
    """Compute `function(*inputs)`, where each output row depends only on the same row of each input.

    Args:
        function: Maps tensors of R rows to [R, C] features.
        *inputs: Tensors of N rows.
        width: The number of elements per row of the function's widest temporary.
        enabled: False calls the function once, as batch statistics and autograd require.

    Returns:
        [N, C] features.
    """
    row_count, device_type = len(inputs[0]), inputs[0].device.type
    chunk_size = max(MIN_CHUNK_ROWS, CHUNK_ELEMENTS.get(device_type, CHUNK_ELEMENTS["cuda"]) // width)
    # torch.compile would unroll the loop, and compile again for each chunk count.
    if not enabled or torch.compiler.is_compiling() or row_count <= chunk_size:
        return function(*inputs)
    output = None
    for start in range(0, row_count, chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = function(*(tensor[rows] for tensor in inputs))
        if output is None:
            output = chunk.new_empty(row_count, chunk.shape[1])
        output[rows] = chunk
    assert output is not None
    return output
