"""Decides which shims are needed. A real package that passes its probe is always used."""

import functools
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from ...utils.errors import check_options
from . import probes
from .placeholders import PLACEHOLDERS

SHIMS_VARIABLE = "RETROFPN_SHIMS"
DEPENDENCIES = (
    *("spconv", "torch_scatter", "torch_cluster", "torch_geometric", "voxel_grid", "flash_attn", "pointops"),
    "torchscript",
    *PLACEHOLDERS,
)
NOT_INSTALLED = "not installed"
NO_CPU_SUPPORT = "needs a GPU"
PROBE_TIMEOUT_SECONDS = 600  # spconv compiles kernels at run time for a GPU that its build lacks
_GPU_ONLY = ("flash_attn", "pointops", "spconv_triton")
# These probes launch no kernel.
_IN_PROCESS = ("spconv_triton", "torch_geometric", "torchscript", *PLACEHOLDERS)
_PARENT_PACKAGES = {"voxel_grid": "torch_geometric", "torchscript": "torch"}


@functools.cache
def select_shims() -> dict[str, str]:
    """Return the shims to install, each with the reason why the real package is not used.

    The names are those of `DEPENDENCIES`, and "spconv_triton" in place of "spconv" where that package runs.
    `RETROFPN_SHIMS`, a comma-separated list of names, overrides the probes.
    """
    if (requested := os.environ.get(SHIMS_VARIABLE)) is not None:
        names = [name.strip() for name in requested.split(",") if name.strip()]
        check_options(names, probes.PROBES, SHIMS_VARIABLE)
        return dict.fromkeys(names, f"overridden by {SHIMS_VARIABLE}")
    with ThreadPoolExecutor() as pool:
        pending = {name: pool.submit(find_package_error, name) for name in DEPENDENCIES if _needs_subprocess(name)}
        errors = {
            name: pending[name].result() if name in pending else find_package_error(name) for name in DEPENDENCIES
        }
    if errors["spconv"] and not find_package_error("spconv_triton"):
        errors = {"spconv_triton": errors.pop("spconv"), **errors}
    return {name: error for name, error in errors.items() if error}


@functools.cache
def find_package_error(name: str) -> str | None:
    """Return why the real package `name` cannot run on this machine's device, or None if it can."""
    if name in _GPU_ONLY and not torch.cuda.is_available():
        return NO_CPU_SUPPORT
    if not _is_installed(_PARENT_PACKAGES.get(name, name)):
        return NOT_INSTALLED
    if not _needs_subprocess(name):
        return probes.run_probe(name, "cpu")
    process = subprocess.run(
        [sys.executable, "-m", probes.__name__, name],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PROBE_TIMEOUT_SECONDS,
    )
    if process.returncode == 1:
        return process.stderr.strip().rpartition("\n")[2] or "its probe failed"
    return f"its probe crashed with exit code {process.returncode}" if process.returncode else None


def _needs_subprocess(name: str) -> bool:
    """A kernel built for another GPU can abort the process, and a multi-GPU launcher should hold no CUDA context."""
    if name == "voxel_grid" and not (_is_installed("torch_cluster") or _is_installed("pyg_lib")):
        return False  # it has no kernel, so it fails on any device
    return torch.cuda.is_available() and name not in _IN_PROCESS


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
