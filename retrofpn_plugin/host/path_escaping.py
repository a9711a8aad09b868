"""Makes Pointcept treat paths as text. It inserts them unescaped into Python source and into glob patterns."""

import functools
import glob
import os
import re
import sys
from pathlib import Path
from typing import Any

from pointcept.utils.config import Config

from ..utils.atomic import stage_output
from .module_overrides import ModuleOverride

_format_unescaped_config = Config.pretty_text.fget


@functools.cache
def install_config_escaping() -> None:
    """Make `Config` escape the strings that it substitutes and saves, and make `Config.dump` atomic."""
    Config.pretty_text = property(_format_config)
    Config._substitute_predefined_vars = staticmethod(_substitute_file_variables)
    dump = Config.dump

    @functools.wraps(dump)
    def dump_atomically(config: Config, file: str | None = None) -> str | None:
        if file is None:
            return dump(config)
        with stage_output(Path(file), overwrite=True) as path:
            return dump(config, str(path))

    Config.dump = dump_atomically


def install_glob_escaping() -> None:
    """Make the imported modules of `pointcept.datasets` list a `data_root` that contains [, * or ?."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pointcept.datasets.") and getattr(module, "glob", None) is glob:
            vars(module)["glob"] = ModuleOverride(glob, glob=_glob_below_existing_directory)


def _glob_below_existing_directory(pattern: str, **options: Any) -> list[str]:
    """As `glob.glob`, but the longest prefix of `pattern` that is an existing directory matches literally."""
    directory = os.path.dirname(pattern)
    while not os.path.isdir(directory) and directory != os.path.dirname(directory):
        directory = os.path.dirname(directory)
    return glob.glob(glob.escape(directory) + pattern[len(directory) :], **options)


def _escape_string(text: str) -> str:
    """Return `text` as the content of a Python string literal, valid between either kind of quote."""
    return repr(f'"{text}')[2:-1].replace('"', r"\"")  # the leading double quote makes repr escape single quotes


def _escape_dict_values(value: Any) -> Any:
    """Escape the strings that `Config.pretty_text` only puts in quotes. It formats other lists with `repr`."""
    if isinstance(value, dict):
        return {key: _escape_dict_values(item) for key, item in value.items()}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [_escape_dict_values(item) for item in value]
    return _escape_string(value) if isinstance(value, str) else value


def _format_config(config: Config) -> str:
    return _format_unescaped_config(Config(_escape_dict_values(config._cfg_dict.to_dict())))


def _substitute_file_variables(filename: str, temp_config_name: str) -> None:
    """Copy the config `filename` to `temp_config_name`, with `{{ fileDirname }}` and its kin replaced."""
    path = Path(filename)
    values = dict(
        fileDirname=path.parent.as_posix(),
        fileBasename=path.name,
        fileBasenameNoExtension=path.stem,
        fileExtname=path.suffix,
    )
    pattern = r"\{\{\s*(" + "|".join(values) + r")\s*\}\}"
    source = re.sub(pattern, lambda match: _escape_string(values[match[1]]), path.read_text(encoding="utf-8"))
    Path(temp_config_name).write_text(source, encoding="utf-8")
