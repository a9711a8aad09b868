"""Converts and validates the settings of public classes and functions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def convert_to_builtin(value: Any) -> Any:
    """Convert NumPy scalars to Python scalars and arrays to tuples, also inside a list or a tuple.

    Unlike NumPy's, Python's integers do not overflow, and its scalars are accepted by every torch operator.

    Args:
        value: A setting. Any other type is returned unchanged.

    Returns:
        The converted setting.
    """
    if isinstance(value, (np.generic, np.ndarray)):
        return tuple(value.tolist()) if value.ndim else value.item()
    if type(value) in (list, tuple):
        return type(value)([convert_to_builtin(entry) for entry in value])
    return value


def accept_numpy_settings(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` so that each argument passes through `convert_to_builtin`."""

    @functools.wraps(function)
    def call_with_builtins(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        keywords: Any = {name: convert_to_builtin(value) for name, value in kwargs.items()}
        return function(*convert_to_builtin(args), **keywords)

    return call_with_builtins


def check_positive_integers(**settings: Any) -> None:
    """Raise `InputError` for the first setting that is not a positive integer."""
    for name, value in settings.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{name}={value!r} must be an integer of at least 1.")
