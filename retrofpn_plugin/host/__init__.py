"""Everything that imports Pointcept."""

import functools
import importlib
from types import ModuleType

import wrapt

# Each Pointcept module, and the module of this package to import after it.
_POST_IMPORT_MODULES = [
    ("pointcept.utils.config", "pickling"),
    ("pointcept.models", "models"),
    ("pointcept.models", "classifier"),
    ("pointcept.datasets", "transforms"),
    ("pointcept.datasets", "datasets"),
    ("pointcept.engines.hooks", "hooks"),
    ("pointcept.engines.test", "tester_safeguards"),
]


def register_on_import() -> None:
    """Add this package's classes to Pointcept's registries: now if it is imported, or else when it is."""
    for host_module_name, plugin_module_name in _POST_IMPORT_MODULES:
        wrapt.register_post_import_hook(functools.partial(_import_plugin_module, plugin_module_name), host_module_name)


def _import_plugin_module(name: str, host_module: ModuleType) -> None:
    importlib.import_module(f".{name}", __name__)
