"""Gathering the rows of neighbours."""

from torch import Tensor


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Gather neighbour features.

    Args:
        rows: [M, C] features.
        index: [N, K] row indices, clamped to [0, M - 1].

    Returns:
        [N, K, C] features. The caller must mask entries where index is out of range.
    """
    # The backward pass of rows[index] is several times slower on a CPU, and not deterministic.
    return rows.index_select(0, index.flatten().long().clamp(0, len(rows) - 1)).unflatten(0, index.shape)
