"""Empty modules for packages that Pointcept always imports, and that supervised training never calls."""

from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from .unsupported import make_module_getattr


class Placeholder(NamedTuple):
    imported_names: tuple[str, ...]  # what Pointcept's `from ... import` statements need
    fix: str


_TRANSFORMERS_FIX = "pip install peft transformers; with torch 2.5, 'transformers<5'"
PLACEHOLDERS = {
    "open3d": Placeholder((), "pip install open3d; on a headless Debian, also apt install libgl1 libegl1 libusb-1.0-0"),
    "transformers": Placeholder(
        ("AutoConfig", "AutoModel", "AutoProcessor", "ViTConfig", "ViTModel"), _TRANSFORMERS_FIX
    ),
    "peft": Placeholder(("LoraConfig", "get_peft_model"), _TRANSFORMERS_FIX),
}


class _UnavailableObject:
    """Can be imported, and raises when it is used."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(self._message)

    from_pretrained = from_config = __call__


def create_placeholder(package: str) -> ModuleType:
    """Return a module in place of `package`, any use of which names the command that installs the real one."""
    imported_names, fix = PLACEHOLDERS[package]
    module = ModuleType(package)
    vars(module).update(
        {name: _UnavailableObject(f"{package}.{name} needs the real package: {fix}.") for name in imported_names},
        __spec__=ModuleSpec(package, None),
        __getattr__=make_module_getattr(package, fix),
    )
    return module
