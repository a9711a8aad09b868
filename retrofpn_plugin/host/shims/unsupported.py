"""The error for a name that a shim does not implement."""

from collections.abc import Callable
from typing import NoReturn


def make_module_getattr(package: str, fix: str) -> Callable[[str], NoReturn]:
    """Return a module-level `__getattr__` whose error names the real `package` and the `fix` that installs it."""

    def raise_unsupported(name: str) -> NoReturn:
        raise AttributeError(f"retrofpn's {package} shim does not implement {name!r}. Use the real package: {fix}.")

    return raise_unsupported
