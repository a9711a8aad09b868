"""Carries `custom_imports` into spawned workers.

The host runs them only where it reads a config file. With several GPUs each worker gets a pickled
config, and would find none of our classes registered.
"""

import copyreg
from typing import Any

from pointcept.utils.config import Config
from pointcept.utils.misc import import_modules_from_strings


def _reduce_config(config: Config) -> tuple[Any, ...]:
    return _restore_config, (dict(config.get("custom_imports") or {}),), config.__getstate__()


def _restore_config(custom_imports: dict[str, Any]) -> Config:
    if custom_imports:
        import_modules_from_strings(**custom_imports)
    return Config.__new__(Config)


copyreg.pickle(Config, _reduce_config)
