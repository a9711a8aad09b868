"""Extracts the feature pyramid from a backbone's forward pass with forward hooks."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..utils.errors import InputError
from .family import Family, Tap
from .level import Level


class Pyramid(NamedTuple):
    """The tapped outputs of one forward pass, finest first.

    Attributes:
        levels: One level per tap.
        clusters: For each tap, the parent index of the next finer level's points, or None without a `pooling` module.
    """

    levels: list[Level]
    clusters: list[Tensor | None]


class PyramidHooks:
    """Context manager that owns the forward hooks on a backbone and the outputs that they collect.

    Each output is converted inside its hook, because some backbones later modify it in place. The hooks are
    removed on exit, so the backbone can be copied and pickled between forward passes. They ignore calls from
    other threads, which may be running the same backbone on another batch.

    Args:
        backbone: Module to register the hooks on.
        family: Provides the conversion functions `read` and `cluster`.
        taps: Submodules to hook, finest first.
    """

    def __init__(self, backbone: nn.Module, family: Family, taps: Sequence[Tap]) -> None:
        self._backbone = backbone
        self._family = family
        self._taps = taps
        self._is_copy = False
        self._thread_id = _get_thread_id()
        self._handles: list[RemovableHandle] = []
        self._levels: dict[Tap, Level] = {}
        self._clusters: dict[Tap, Tensor] = {}

    def __enter__(self) -> "PyramidHooks":
        try:
            for tap in self._taps:
                self._register_hook(tap.module, functools.partial(self._store_level, tap))
                if tap.pooling is not None:
                    self._register_hook(tap.pooling, functools.partial(self._store_cluster, tap))
        except BaseException:
            self._remove_hooks()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._remove_hooks()

    def __getstate__(self) -> dict[str, Any]:
        # A backbone that is copied during a forward pass gets inactive hooks, without the collected outputs.
        return {"_is_copy": True}

    def get_pyramid(self) -> Pyramid:
        """Return the collected outputs, or raise `InputError` if a tapped module was not called."""
        for depth, tap in enumerate(self._taps):
            if tap not in self._levels:
                raise InputError(
                    f"The backbone never called taps[{depth}].module={tap.module!r}. "
                    "Tap a submodule that its forward method calls."
                )
        return Pyramid([self._levels[tap] for tap in self._taps], [self._clusters.get(tap) for tap in self._taps])

    def _register_hook(self, module_name: str, hook: Callable[..., None]) -> None:
        self._handles.append(self._backbone.get_submodule(module_name).register_forward_hook(hook))

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _owns_call(self) -> bool:
        """Return whether the current hook call belongs to the forward pass that these hooks were registered for."""
        if self._is_copy:
            return False
        thread_id = _get_thread_id()
        return thread_id is None or self._thread_id is None or thread_id == self._thread_id

    def _store_level(self, tap: Tap, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._owns_call():
            self._levels[tap] = Level(*self._family.read(output, tap))

    def _store_cluster(self, tap: Tap, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._owns_call():
            self._clusters[tap] = self._family.cluster(output)


def _get_thread_id() -> int | None:
    """Return the current thread's id, or None under `torch.compile`, where reading it would break the graph."""
    return None if torch.compiler.is_compiling() else threading.get_ident()


def read_pyramid(backbone: nn.Module, family: Family, taps: Sequence[Tap], input_dict: Any) -> Pyramid:
    """Call `backbone(input_dict)` once and return the outputs of `taps`."""
    with PyramidHooks(backbone, family, taps) as hooks:
        backbone(input_dict)
    return hooks.get_pyramid()
