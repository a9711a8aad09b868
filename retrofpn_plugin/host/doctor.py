"""Reports which implementation of each dependency runs, and whether each backbone family trains."""

import importlib
import importlib.metadata
import os
import platform
import warnings
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from ..ops.attention import ATTENTION
from ..ops.dispatch import BACKEND_VARIABLE, DEFAULT_BACKENDS, PLAIN_VARIABLE, Backend, BackendTable, get_forced_backend
from ..ops.gate import GATE
from ..ops.moments import MOMENTS
from ..ops.neighbours import NEIGHBOURS
from ..ops.norm_fold import NORM_FOLD
from ..ops.sampling import SAMPLING
from ..ops.sparse_conv import SPARSE_CONV
from ..utils.errors import InputError
from .checkout import find_checkout, prepare_host_import, use_host
from .shims.placeholders import PLACEHOLDERS
from .shims.probes import describe_error
from .shims.selection import DEPENDENCIES, NOT_INSTALLED, SHIMS_VARIABLE, find_package_error, select_shims
from .smoke_test import BACKBONES, run_smoke_test

HOST_EXTRA_FIX = 'pip install "path/to/clone[host]"'
TRITON_FIX = "apt install gcc python3-dev, or your system's equivalent: Triton needs a C compiler and Python's headers"
# What Pointcept's trainer imports and no shim supplies, each after the modules that it imports itself.
REQUIRED_MODULES = ("torchvision", "timm", "wandb", "tensorboardX", "addict", "einops", "yapf", "termcolor")
# The kernel variants that the default settings use. Any other variant is checked on first use.
DEFAULT_VARIANTS: list[tuple[BackendTable, tuple[Hashable, ...]]] = [
    (NEIGHBOURS, (12, torch.int32)),
    (SAMPLING, (1024,)),
    (ATTENTION, (4, 8, 12, torch.float32, False)),
    (MOMENTS, ()),
    (NORM_FOLD, ()),
    (GATE, (torch.float32,)),
    (SPARSE_CONV, (torch.float32,)),
]


class Finding(NamedTuple):
    """One row of the report: a component, its state, and the command or action that fixes it, if any."""

    subject: str
    state: str
    fix: str = ""
    is_failure: bool = False  # training under `retrofpn run` would fail


def diagnose() -> Iterator[Finding]:
    """Yield findings for the platform, the kernels, Pointcept's dependencies and one training step per backbone."""
    has_gpu = torch.cuda.is_available()
    yield Finding("Python", platform.python_version())
    yield Finding("torch", f"{torch.__version__}, {torch.get_num_threads()} CPU threads")
    yield Finding("GPU", torch.cuda.get_device_name() if has_gpu else "none: everything runs on the CPU")
    for device in ["cpu", "cuda:0"] if has_gpu else ["cpu"]:
        yield from _diagnose_kernels(torch.device(device))
    prepare_host_import()
    yield from map(_diagnose_compiled_dependency, DEPENDENCIES)
    root = find_checkout()
    modules = [_diagnose_module(name, is_required=root is not None) for name in REQUIRED_MODULES]
    yield from modules
    if root is None:
        fix = "clone https://github.com/Pointcept/Pointcept at v1.7.0, and work in it or set POINTCEPT_ROOT to it"
        yield Finding("Pointcept", "not found; the demo and the modules need none", fix)
    elif any(finding.is_failure for finding in modules):
        yield Finding("Pointcept", f"{root}; no step was run, as a module above fails")
    else:
        yield from _diagnose_training()


def _diagnose_compiled_dependency(name: str) -> Finding:
    shims = select_shims()
    if name == "spconv" and "spconv_triton" in shims:
        version = importlib.metadata.version("spconv-triton")
        return Finding(name, f"spconv-triton {version} (real package: {shims['spconv_triton']})")
    if name not in shims:
        is_patched = name == "spconv" and not torch.cuda.is_available()
        return Finding(name, "real package" + (", with our CPU arithmetic" if is_patched else ""))
    state = f"{'placeholder, unused in training' if name in PLACEHOLDERS else 'shim'} (real package: {shims[name]})"
    if name == "spconv" and torch.cuda.is_available() and (error := find_package_error("spconv_triton")):
        fix = "pip install spconv-triton" if error == NOT_INSTALLED else TRITON_FIX
        return Finding(name, f"{state}, which is slow on a GPU (spconv-triton: {error})", fix)
    return Finding(name, state)


def _diagnose_module(name: str, is_required: bool) -> Finding:
    try:
        return Finding(name, str(getattr(importlib.import_module(name), "__version__", "installed")))
    except Exception as error:  # a binary built for another torch can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return Finding(name, "missing; Pointcept needs it", HOST_EXTRA_FIX, is_required)
        # Naming torch keeps it, and makes pip select the release that matches it.
        fix = f"pip uninstall -y {name} && pip install {name} torch=={torch.__version__.partition('+')[0]}"
        return Finding(name, f"fails to import: {describe_error(error)}", fix, is_required)


def _diagnose_training() -> Iterator[Finding]:
    root = use_host()
    try:
        importlib.import_module("pointcept.engines.train")
    except Exception as error:
        fix = _suggest_fix(error, f"git -C {root} checkout v1.7.0, the supported release")
        yield Finding("Pointcept", f"{root} fails to import: {describe_error(error)}", fix, is_failure=True)
        return
    needs_launcher = bool(select_shims()) or not torch.cuda.is_available()
    fix = "start its scripts with the shims: retrofpn run tools/train.py ..." if needs_launcher else ""
    yield Finding("Pointcept", f"{root}; {'needs' if needs_launcher else 'runs without'} retrofpn run", fix)
    for family in BACKBONES:
        try:
            yield Finding(f"{family} step", f"passed, loss {run_smoke_test(family):.2f}")
        except Exception as error:
            fix = _suggest_fix(
                error, f"replace every compiled package: export {SHIMS_VARIABLE}={','.join(DEPENDENCIES)}"
            )
            yield Finding(f"{family} step", f"failed: {describe_error(error)}", fix, is_failure=True)


def _suggest_fix(error: Exception, default: str) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "free the GPU's memory, or select another GPU with CUDA_VISIBLE_DEVICES"
    if SHIMS_VARIABLE in os.environ:
        return f"unset {SHIMS_VARIABLE}"
    if isinstance(error, ModuleNotFoundError):
        return f"pip install {str(error.name).partition('.')[0]}"
    return default


def _diagnose_kernels(device: torch.device) -> Iterator[Finding]:
    for table, variant in DEFAULT_VARIANTS:
        if DEFAULT_BACKENDS[device.type] in table.kernel_loaders:
            yield _diagnose_kernel(table, variant, device)


def _diagnose_kernel(table: BackendTable, variant: tuple[Hashable, ...], device: torch.device) -> Finding:
    subject, backend = f"{table.name} on {device.type}", DEFAULT_BACKENDS[device.type]
    variable = PLAIN_VARIABLE if os.environ.get(PLAIN_VARIABLE) == "1" else BACKEND_VARIABLE
    try:
        if get_forced_backend() is not None:
            table.select_backend(device, torch.float32, *variant)
            backend = table.get_preferred_backend(device, torch.float32)
            state = (
                "reference implementation"
                if backend is Backend.REFERENCE
                else f"{backend.value.title()} kernel, unchecked"
            )
            cause = f"{variable}={os.environ[variable]}" if os.environ.get(variable) else "plain_path()"
            return Finding(subject, f"{state}, because of {cause}", f"unset {variable}")
    except (InputError, ImportError) as error:
        return Finding(subject, f"fails: {describe_error(error)}", f"unset {variable}", is_failure=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the finding reports the same error
        kernel_error = table.get_kernel_error(backend, device, *variant)
    compiler = backend.value.title()
    if kernel_error:
        fix = "pip install --upgrade numba" if backend is Backend.NUMBA else TRITON_FIX
        return Finding(subject, f"reference implementation, as the {compiler} kernel failed: {kernel_error}", fix)
    return Finding(subject, f"{compiler} kernel, checked against the reference implementation")
