"""Small fixed inputs for the first-use checks. None of them advances the global random number generator."""

import torch
from torch import Tensor

PROBE_QUERY_COUNT, PROBE_SUPPORT_COUNT = 21, 11


def make_probe_cloud(point_count: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return coord [N, 3] and batch [N]: two interleaved lattice scenes, so distances tie, and a one-point scene."""
    generator = torch.Generator().manual_seed(seed)
    coord = torch.randint(9, (point_count, 3), generator=generator, dtype=torch.float32, device="cpu") * 0.3
    batch = torch.arange(point_count, device="cpu") % 2
    batch[-1] = 2
    return coord.to(device), batch.to(device)


def make_probe_pairs(k: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return query_coord, support_coord and an int32 index [PROBE_QUERY_COUNT, k] that includes padding."""
    pair_numbers = torch.arange(PROBE_QUERY_COUNT * k, dtype=torch.int32, device=device).view(-1, k)
    query_coord, _ = make_probe_cloud(PROBE_QUERY_COUNT, 0, device)
    support_coord, _ = make_probe_cloud(PROBE_SUPPORT_COUNT, 1, device)
    return query_coord, support_coord, pair_numbers * 7 % (PROBE_SUPPORT_COUNT + 1) - 1


def make_probe_values(shapes: list[tuple[int, ...]], device: torch.device) -> list[Tensor]:
    """Return one float32 tensor of normal values for each shape."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").div(2).to(device) for shape in shapes
    ]
