"""Bounds the inference memory of Point Transformer V3 with `enable_flash=False`.

Its attention stores the [heads, K, K] scores of all patches of K points at once: 16 kB per point for each copy, with
4 heads and K = 1024. Patches are independent, so the host's own layer can run on a few at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

MAX_SCORE_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}  # computed at once, by device type


def bound_attention_memory(model: nn.Module) -> None:
    """Make each `SerializedAttention` of `model` that has `enable_flash=False` process its patches in chunks."""
    for module in model.modules():
        if type(module).__name__ == "SerializedAttention" and not module.enable_flash:
            module.forward = functools.partial(_attend_in_chunks, module, module.forward)


def _attend_in_chunks(attention: Any, original_forward: Callable[[Any], Any], point: Any) -> Any:
    """Return `original_forward(point)`, computed by `attention` on a few patches of the `Point` at a time."""
    scene_sizes = point.offset.diff(prepend=point.offset.new_zeros(1))
    patch_size = attention.patch_size = min(int(scene_sizes.min()), attention.patch_size_max)
    pad, unpad, _ = attention.get_padding_and_inverse(point)
    order = point.serialized_order[attention.order_index][pad]
    patch_count = 1  # The layer derives a patch size below the maximum from its input's size.
    if patch_size == attention.patch_size_max:
        max_elements = MAX_SCORE_ELEMENTS["cpu" if order.is_cpu else "cuda"]
        patch_count = max(1, max_elements // (attention.num_heads * patch_size**2))
    outputs = []
    for rows in order.split(patch_count * patch_size):
        identity = torch.arange(len(rows), device=rows.device).expand(len(point.serialized_order), -1)
        chunk = type(point)(
            {key: point[key][rows] for key in ("feat", "coord", "grid_coord") if key in point},
            offset=rows.new_tensor([len(rows)]),
            serialized_order=identity,
            serialized_inverse=identity,
        )
        outputs.append(original_forward(chunk).feat)
    point.feat = torch.cat(outputs)[unpad[point.serialized_inverse[attention.order_index]]]
    return point
