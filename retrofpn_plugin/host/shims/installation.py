"""Makes the selected shims importable under the names of the real packages."""

import functools
import importlib
import sys
from types import ModuleType

import torch
import wrapt

from . import torch_geometric
from .placeholders import PLACEHOLDERS, create_placeholder
from .selection import find_package_error, select_shims
from .spconv.cpu_patch import patch_spconv_for_cpu


@functools.cache
def install_shims() -> None:
    """Install the shims that `select_shims` returns, once. Call it before importing Pointcept."""
    names = set(select_shims())
    if "torchscript" in names:
        # Removed in torch 2.16. Pointcept decorates two loss functions with it, which run unchanged in eager mode.
        vars(torch.jit)["script"] = lambda function: function
        wrapt.register_post_import_hook(lambda _: vars(torch.jit).pop("script", None), "pointcept.models")
    # These detect optional packages on import, and would take a shim for the whole package. Probing imports them first.
    for name in ("torch_geometric", "transformers", "peft"):
        if name not in names:
            find_package_error(name)
    if "torch_geometric" in names:
        sys.modules.update(dict.fromkeys(torch_geometric.MODULE_NAMES, torch_geometric))
    elif "voxel_grid" in names:
        for module_name in ("torch_geometric.nn", "torch_geometric.nn.pool"):
            vars(importlib.import_module(module_name))["voxel_grid"] = torch_geometric.voxel_grid
    if "spconv_triton" in names:
        _alias_package("spconv", importlib.import_module("spconv_triton.pytorch"))
    elif "spconv" in names:
        _alias_package("spconv", importlib.import_module(".spconv.pytorch", __package__))
    elif not torch.cuda.is_available():
        wrapt.register_post_import_hook(patch_spconv_for_cpu, "spconv.pytorch")
    for name in names & {"torch_scatter", "torch_cluster", "flash_attn", "pointops"}:
        sys.modules[name] = importlib.import_module(f".{name}", __package__)
    for name in names & set(PLACEHOLDERS):
        sys.modules[name] = create_placeholder(name)


def _alias_package(alias: str, submodule: ModuleType) -> None:
    """Register the package that contains `submodule`, and all its imported modules, under the name `alias`."""
    package = submodule.__name__.rpartition(".")[0]
    for name, module in list(sys.modules.items()):
        if name == package or name.startswith(f"{package}."):
            sys.modules[alias + name.removeprefix(package)] = module
