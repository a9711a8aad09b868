"""The one `flash_attn` function that Pointcept calls. No path stores an attention matrix for the backward pass."""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...utils.device import get_accumulation_dtype
from .unsupported import make_module_getattr

__getattr__ = make_module_getattr("flash_attn", "pip install --no-build-isolation flash-attn")

HEAD_DIM_ALIGNMENT = 8  # of torch's fused CUDA kernels
MAX_FLASH_HEAD_DIM = 192


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, softmax_scale: float | None = None
) -> Tensor:
    """Compute self-attention within each of several sequences.

    Args:
        qkv: [N, 3, heads, head_dim] queries, keys and values of all sequences, concatenated.
        cu_seqlens: [sequences + 1] int32 row offsets, from 0 to N.
        max_seqlen: An upper bound of the sequence lengths.
        dropout_p: The dropout probability of the attention weights.
        softmax_scale: The factor on the scores. By default, head_dim ** -0.5.

    Returns:
        [N, heads, head_dim], in the dtype of `qkv`.
    """
    head_dim = qkv.shape[-1]
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    if padding := -head_dim % HEAD_DIM_ALIGNMENT:
        qkv = F.pad(qkv, (0, padding))
    with torch.autocast(qkv.device.type, enabled=False):
        if _supports_varlen_kernel(qkv):
            # The public wrapper, torch.nn.attention.varlen, is missing in torch 2.5 and has no dropout.
            output = torch.ops.aten._flash_attention_forward(
                *qkv.unbind(1), cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, False, False, scale=scale
            )[0]
        else:
            output = _attend_in_batches(qkv, cu_seqlens.diff().tolist(), dropout_p, scale)
    return output[..., :head_dim]


def _supports_varlen_kernel(qkv: Tensor) -> bool:
    return (
        qkv.is_cuda
        and qkv.dtype in (torch.float16, torch.bfloat16)
        and qkv.shape[-1] <= MAX_FLASH_HEAD_DIM
        and torch.version.cuda is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(qkv.device) >= (8, 0)
    )


def _attend_in_batches(qkv: Tensor, lengths: list[int], dropout_p: float, scale: float) -> Tensor:
    """Run each group of consecutive sequences of equal length as one dense batch."""
    attend = functools.partial(_attend_dense, dropout_p=dropout_p, scale=scale)
    groups = [(length, len(list(equal))) for length, equal in itertools.groupby(lengths) if length]
    if dropout_p and qkv.is_cpu:
        # With dropout, the CPU operator materialises the weights. Keep one sequence's at a time.
        attend = functools.partial(checkpoint, attend, use_reentrant=False)
        groups = [(length, 1) for length in lengths if length]
    batches = qkv.split([length * count for length, count in groups])
    return torch.cat(
        [attend(batch.unflatten(0, (count, length))) for batch, (length, count) in zip(batches, groups, strict=True)]
    )


def _attend_dense(qkv: Tensor, dropout_p: float, scale: float) -> Tensor:
    """[sequences, length, 3, heads, head_dim] to [sequences * length, heads, head_dim]."""
    # Most CPUs, and GPUs before Ampere, have no bfloat16 arithmetic.
    query, key, value = qkv.to(get_accumulation_dtype(qkv.dtype)).permute(2, 0, 3, 1, 4)
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p, scale=scale)
    return output.transpose(1, 2).flatten(0, 1).to(qkv.dtype)
