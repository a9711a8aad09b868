"""The base class of the registered models that are also Pointcept hooks."""

from typing import Any

from pointcept.models.modules import HookBase
from torch import nn


class HookModule(nn.Module, HookBase):
    """A model that receives the callbacks of Pointcept's `ModelHook`. Its copies and pickles omit `trainer`."""

    trainer: Any  # Set by ModelHook: a weak proxy of the trainer, which owns the data loaders and the log files.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("trainer", None)
        return state
