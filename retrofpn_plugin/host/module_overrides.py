"""Replaces functions of a library for one module of Pointcept, and for no other importer."""

from types import ModuleType
from typing import Any


class ModuleOverride:
    """A proxy for `module` in which the attributes `overrides` take precedence."""

    def __init__(self, module: ModuleType, **overrides: Any) -> None:
        self._module = module
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
