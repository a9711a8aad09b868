"""Deterministic pseudo-random subsampling, which widens the receptive field of k neighbours on a dense level."""

import torch
from torch import Tensor

from ..ops.checks import MAX_POINTS
from .level import Level

HASH_BITS = 31
HASH_MASK = 2**HASH_BITS - 1


def compute_subsample_index(level: Level, factor: int, seed: Tensor | int) -> Tensor:
    """Select ceil(n / factor) of the n points of each scene.

    Points are ranked by a hash of their coordinates and `seed`. A scene's selection is therefore independent of
    its row order and of the other scenes in the batch, and torch's generators are not used.

    Args:
        level: Points to select from.
        factor: Subsampling factor, at least 1.
        seed: An integer, or an int64 scalar tensor on the level's device. Only its low `HASH_BITS` bits are used.

    Returns:
        [M] row indices in ascending order.
    """
    hashes = _hash_coordinates(level.coord, seed)
    sorted_keys, order = (level.batch.long() << HASH_BITS | hashes).sort(stable=True)
    scene_ids = sorted_keys >> HASH_BITS
    scene_start = torch.searchsorted(scene_ids, scene_ids)
    scene_end = torch.searchsorted(scene_ids, scene_ids, right=True)
    rank_in_scene = torch.arange(len(scene_ids), device=scene_ids.device) - scene_start
    keep_mask = rank_in_scene * factor < scene_end - scene_start
    row_index = torch.zeros_like(keep_mask).scatter_(0, order, keep_mask).nonzero()[:, 0]
    if torch.compiler.is_compiling():
        # A graph cannot branch on this data-dependent size, so it omits the batch norms' rule for a single row.
        torch._check(row_index.shape[0] > 1)
        torch._check(row_index.shape[0] <= MAX_POINTS)  # torch 2.5 does not infer this from the level's size
    return row_index


def _hash_coordinates(coord: Tensor, seed: Tensor | int) -> Tensor:
    """Return [N] int64 hashes in [0, HASH_MASK] of the float32 bit patterns of `coord` [N, 3]."""
    hashes = seed & HASH_MASK
    for bits in coord.float().contiguous().view(torch.int32).long().unbind(1):
        for word in (bits >> 16, bits & 0xFFFF):
            hashes = (word ^ hashes) * 0x45D9F3B & HASH_MASK
            hashes ^= hashes >> 15
    assert isinstance(hashes, Tensor)
    return hashes
