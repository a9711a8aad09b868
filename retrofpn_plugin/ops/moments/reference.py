"""Offset moments as one matrix product over all pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.device import get_widest_float_dtype
from ..gather import gather_rows


def sum_moments(query_coords: Sequence[Tensor], support_coords: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Return the [L, 4, 4] moments. See `compute_offset_moments` for the arguments."""
    with torch.autocast(indices[0].device.type, enabled=False):
        return torch.stack([*map(_sum_level_moments, query_coords, support_coords, indices)])


def _sum_level_moments(query_coord: Tensor, support_coord: Tensor, index: Tensor) -> Tensor:
    offset = F.pad(gather_rows(support_coord, index) - query_coord[:, None], (0, 1), value=1.0)
    pair_mask = (index >= 0) & (index < len(support_coord))
    offset = (offset * pair_mask[..., None]).flatten(0, 1).to(get_widest_float_dtype(offset.device))
    return offset.T @ offset
