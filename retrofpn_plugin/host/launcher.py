"""Runs an unedited script of the host with the shims installed, in this process and in every worker that it spawns."""

import contextlib
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import wrapt

from ..utils.errors import InputError
from .checkout import find_checkout, is_checkout, prepare_host_import
from .shims.cuda import redirect_cuda_to_cpu
from .shims.selection import NO_CPU_SUPPORT, NOT_INSTALLED, SHIMS_VARIABLE, select_shims
from .shims.wandb import patch_wandb_init

SCRIPT_VARIABLE = "RETROFPN_SCRIPT"
LOADER_NICENESS = 5
_process_patches = contextlib.ExitStack()  # never closed: a worker calls into the script after executing it


def run_script(script: Path, args: Sequence[str]) -> None:
    """As `python script args`, with the script's own checkout importable."""
    if not script.is_file() or script.suffix != ".py":
        raise InputError(f"{script} is not a Python script. From a Pointcept checkout, give e.g. tools/train.py.")
    directory = script.resolve().parent
    root = directory.parent if is_checkout(directory.parent) else find_checkout()
    sys.path[:0] = [str(path) for path in (directory, root) if path]
    shims = select_shims()
    _print_shims(shims)
    os.environ.update({SCRIPT_VARIABLE: str(script.absolute()), SHIMS_VARIABLE: ",".join(shims)})
    sys.argv = [str(script), *args]
    runpy.run_module(f"{__package__}.script_main", run_name="__main__", alter_sys=True)


def execute_script(namespace: dict[str, Any]) -> None:
    """Prepare this process, then execute the script that `run_script` recorded, with `namespace` as its globals."""
    prepare_host_import()
    _process_patches.enter_context(redirect_cuda_to_cpu())
    wrapt.register_post_import_hook(patch_wandb_init, "wandb")
    if not torch.cuda.is_available() and hasattr(os, "register_at_fork"):
        # A loader worker that preempts one of torch's threads stalls them all, at every operation.
        os.register_at_fork(after_in_child=lambda: os.nice(LOADER_NICENESS))
    script = namespace["__file__"] = sys.argv[0] = os.environ[SCRIPT_VARIABLE]
    exec(compile(Path(script).read_bytes(), script, "exec"), namespace)


def _print_shims(shims: dict[str, str]) -> None:
    if shims:
        print(f"retrofpn: using shims: {', '.join(shims)}. See retrofpn doctor.", file=sys.stderr)
    for name, reason in shims.items():
        if reason not in (NOT_INSTALLED, NO_CPU_SUPPORT) and SHIMS_VARIABLE not in reason:
            print(f"retrofpn: {name} replaces an installed package that fails: {reason}", file=sys.stderr)
