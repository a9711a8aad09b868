"""Finds the user's Pointcept checkout, and makes it importable."""

import importlib.util
import os
import sys
from pathlib import Path

import torch

from ..utils.errors import InputError
from .shims.installation import install_shims


def is_checkout(directory: Path) -> bool:
    return (directory / "pointcept" / "engines").is_dir()


def find_checkout() -> Path | None:
    """Return Pointcept's root: at POINTCEPT_ROOT, on the import path, or in the working directory."""
    if configured := os.environ.get("POINTCEPT_ROOT"):
        if not is_checkout(Path(configured)):
            raise InputError(f"POINTCEPT_ROOT={configured} is not a Pointcept checkout. Correct or unset it.")
        return Path(configured).resolve()
    spec = importlib.util.find_spec("pointcept")
    candidates = [Path(path).parent for path in (spec and spec.submodule_search_locations) or []]
    return next((directory.resolve() for directory in [*candidates, Path.cwd()] if is_checkout(directory)), None)


def prepare_host_import() -> None:
    """Do what must precede `import pointcept`."""
    # Fix the count now, before the host's SemanticKITTI module sets OMP_NUM_THREADS=1.
    torch.set_num_threads(torch.get_num_threads())
    install_shims()


def use_host() -> Path:
    """Make Pointcept importable in this process, and return its checkout."""
    root = find_checkout()
    if root is None:
        raise InputError(
            "This needs Pointcept. Set POINTCEPT_ROOT to a checkout, or work in one; see retrofpn doctor. "
            "Without it, retrofpn demo --data trains on a prepared set."
        )
    if str(root) not in sys.path:
        sys.path.append(str(root))
    prepare_host_import()
    return root
