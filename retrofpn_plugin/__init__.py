"""Retro-FPN for Pointcept.

Importing this registers the models in Pointcept, now or whenever Pointcept is imported. It imports
neither torch nor Pointcept itself, which keeps the command line's start-up fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import host

if TYPE_CHECKING:
    from .kpconv import KPFCNN as KPFCNN
    from .pyramid import Level as Level
    from .retro import HierarchicalSupervisionLoss as HierarchicalSupervisionLoss
    from .retro import RetroFPN as RetroFPN
    from .retro import RetroSegmentor as RetroSegmentor
    from .runs.predictor import Predictor as Predictor
    from .ufo import UFONet as UFONet
    from .utils.errors import InputError as InputError

_MODULES = {
    "HierarchicalSupervisionLoss": "retro",
    "InputError": "utils.errors",
    "KPFCNN": "kpconv",
    "Level": "pyramid",
    "Predictor": "runs.predictor",
    "RetroFPN": "retro",
    "RetroSegmentor": "retro",
    "UFONet": "ufo",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


host.register_on_import()
