"""Access to the third-party implementations that the benchmarks compare against."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from .table import report_skipped


def import_peer(module_name: str) -> ModuleType | None:
    """Import an optional library. If it is not installed, report that and return None."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        report_skipped(module_name, "it is not installed")
        return None


def search_brute_force(query: Tensor, support: Tensor, k: int) -> Tensor:
    """Return the indices [N, k] of the points of `support` [M, 3] nearest to each point of `query` [N, 3]."""
    chunks = query.split(2**28 // len(support))
    return torch.cat([torch.cdist(chunk, support).topk(k, largest=False).indices for chunk in chunks])


def make_offset(point_count: int, scene_count: int = 1) -> Tensor:
    """Return the CUDA `offset` [scene_count] that pointops takes for scenes of `point_count` points each."""
    return torch.arange(1, scene_count + 1, dtype=torch.int32, device="cuda") * point_count
