"""Stock configs log to Weights & Biases, and stop before the first step if the user has not logged in."""

import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import wrapt


def patch_wandb_init(wandb: ModuleType) -> None:
    """Make `wandb.init` log offline when there are no credentials."""

    def init_run(init: Callable[..., Any], _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            # Without a terminal, wandb raises instead of prompting for a key.
            with mock.patch.object(sys, "stdin", io.StringIO()):
                return init(*args, **kwargs)
        except wandb.errors.UsageError as error:
            print(f"retrofpn: logging offline, as wandb reports: {error}", file=sys.stderr)
            return init(*args, **{**kwargs, "mode": "offline"})

    wrapt.wrap_function_wrapper(wandb, "init", init_run)
