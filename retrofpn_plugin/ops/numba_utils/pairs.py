"""Offsets between queries and their neighbours, as four-lane vectors."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from .jit import jit_inline
from .simd import repeat, tile


def to_homogeneous(query_coord: Tensor, support_coord: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Pad [N, 3] and [M, 3] coordinates to four columns, so that support - query is (offset, 1)."""
    return F.pad(query_coord.detach(), (0, 1)).numpy(), F.pad(support_coord.detach(), (0, 1), value=1.0).numpy()


@jit_inline
def is_valid_row(row: int, row_count: int) -> bool:
    """Return False for a padding entry of a neighbour index."""
    return 0 <= row < row_count


@jit_inline
def compute_outer_product(column: Any, row: Any) -> Any:
    """Return the 16 lanes, in row-major order, of the outer product of two four-lane vectors."""
    return repeat(column, 4) * tile(row, 4)
