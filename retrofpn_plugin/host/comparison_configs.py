"""Builds the baseline and Retro-FPN configs of a comparison with Pointcept's config system."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import InputError, check_options
from .checkout import use_host
from .metrics_events import RECORDER_HOOK
from .shims.cuda import redirect_cuda_to_cpu

_RESERVED_KEYS = ("seed", "save_path", "resume")
_REPLACED_HOOKS = ("EpochSeeder", "ModelHook", "PeakMemoryLogger", "PreciseEvaluator", RECORDER_HOOK)


def resolve_comparison_config(config_path: Path, add_head: bool, seed: int, options: Sequence[str]) -> Any:
    """Load a baseline config and adapt it for one run of a comparison.

    Args:
        config_path: A semantic segmentation config without Retro-FPN.
        add_head: Whether to change the model to `RetroFPNSegmentor`.
        seed: The run's seed.
        options: KEY=VALUE overrides, in the syntax of Pointcept's --options.

    Returns:
        Pointcept's `Config`, with an empty `save_path`.
    """
    use_host()
    from pointcept.utils.config import Config, DictAction

    from .path_escaping import install_config_escaping

    install_config_escaping()
    cfg = Config.fromfile(str(config_path))
    if cfg.model.type == "RetroFPNSegmentor":
        raise InputError(
            f"{config_path} has the head already. Give the baseline config that it extends, "
            "and the head's settings as --retro-options model.retro.KEY=VALUE."
        )
    if "Segmentor" not in cfg.model.type:
        raise InputError(f"{config_path} trains a {cfg.model.type}. Retro-FPN is for semantic segmentation configs.")
    cfg.enable_wandb = False
    if add_head:
        cfg.model.type = "RetroFPNSegmentor"
    for option in options:
        key, separator, _ = option.partition("=")
        if not separator or key in _RESERVED_KEYS:
            raise InputError(
                f"Invalid option {option!r}. Options are KEY=VALUE; compare sets seed, save_path and resume."
            )
        parsed = argparse.Namespace()
        DictAction([], "options")(None, parsed, [option])
        check_options([key.partition(".")[0]], cfg.keys(), str(config_path))  # Pointcept would ignore an unknown key
        cfg.merge_from_dict(parsed.options)
    imports = cfg.get("custom_imports", {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=list(dict.fromkeys(["retrofpn_plugin", *imports])))
    cfg.seed, cfg.resume, cfg.save_path = seed, False, ""
    cfg.hooks = _build_hook_configs(cfg.hooks)
    return cfg


def check_model_builds(cfg: Any) -> None:
    """Raise `InputError` if `cfg.model` cannot be built, so that the error precedes the baseline's training."""
    from pointcept.models import build_model

    try:
        with redirect_cuda_to_cpu():
            build_model(cfg.model)
    except InputError:
        raise
    except Exception as error:  # Pointcept re-raises any exception type from a constructor
        raise InputError(f"The model cannot be built: {error}") from error


def _build_hook_configs(configured_hooks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    hooks = [hook for hook in configured_hooks if hook["type"] not in _REPLACED_HOOKS]
    recorder_index = next((index + 1 for index, hook in enumerate(hooks) if hook["type"] == "IterationTimer"), 0)
    hooks.insert(recorder_index, dict(type=RECORDER_HOOK))
    # Pointcept's default tests the best checkpoint, which was selected on the same scenes.
    tester = dict(type="PreciseEvaluator", test_last=True)
    return [dict(type="EpochSeeder"), dict(type="PeakMemoryLogger"), *hooks, dict(type="ModelHook"), tester]
