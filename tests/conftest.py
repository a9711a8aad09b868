import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from retrofpn_plugin.layers import checkpointing

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already occupy the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_and_lower_checkpoint_threshold(monkeypatch):
    # The tests' small levels then run both with and without activation checkpointing.
    monkeypatch.setattr(checkpointing, "MIN_CHECKPOINT_ROWS", 40)
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "numba", "triton"])
def device(request, monkeypatch):
    """Force each backend in turn, and return its device. Without a GPU, Triton runs in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("RETROFPN_BACKEND", request.param)
    return torch.device("cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu")
