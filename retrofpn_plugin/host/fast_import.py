"""Shortens the import of Pointcept, which loads all of its models, data sets and hooks, for a process that predicts."""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

from .shims.placeholders import PLACEHOLDERS

# The packages that Pointcept imports for visualisation, pretraining, LoRA and logging, and the names that it imports.
DEFERRED_PACKAGES = {name: entry.imported_names for name, entry in PLACEHOLDERS.items()} | {"wandb": ()}


@contextlib.contextmanager
def accelerate_host_import() -> Iterator[None]:
    """Within the block, importing Pointcept defers each installed one of DEFERRED_PACKAGES until its first use."""
    wrapt.register_post_import_hook(_replace_scope_inference, "pointcept.utils.registry")
    deferred_modules = {
        package: _DeferredModule(package, imported_names)
        for package, imported_names in DEFERRED_PACKAGES.items()
        if package not in sys.modules and importlib.util.find_spec(package)
    }
    sys.modules.update(deferred_modules)
    was_collecting = gc.isenabled()
    gc.disable()  # imports create millions of long-lived objects, which each full collection would traverse
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
        for module in deferred_modules.values():
            module.unregister()


class _DeferredModule(ModuleType):
    """Imports the real package when one of its attributes, other than `imported_names`, is read."""

    def __init__(self, package: str, imported_names: Sequence[str]) -> None:
        super().__init__(package)
        self.__spec__ = ModuleSpec(package, None)
        vars(self).update({name: _DeferredAttribute(self, name) for name in imported_names})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` reads __file__ from every module
            raise AttributeError(name)
        return self.import_attribute(name)

    def import_attribute(self, name: str) -> Any:
        self.unregister()
        return getattr(importlib.import_module(self.__name__), name)

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


class _DeferredAttribute:
    """A class or function that can be imported by name, and whose package is imported when it is used."""

    def __init__(self, module: _DeferredModule, name: str) -> None:
        self._module, self._name = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.import_attribute(self._name)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._module.import_attribute(self._name), name)


def _replace_scope_inference(registry_module: ModuleType) -> None:
    """The host finds a registry's package with `inspect.stack`, which searches all modules for each import frame."""
    registry_module.Registry.infer_scope = staticmethod(
        lambda: sys._getframe(2).f_globals["__name__"].partition(".")[0]
    )
