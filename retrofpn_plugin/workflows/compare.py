"""Trains a config with and without Retro-FPN, through Pointcept's own script.

A run directory's name contains a hash of everything that determines its result. An identical run is therefore
reused or resumed, and a run with other settings is never modified.
"""

import hashlib
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from ..host.checkout import use_host
from ..host.comparison_configs import check_model_builds, resolve_comparison_config
from ..runs.launch.fingerprint import compute_code_fingerprint, compute_data_fingerprint, compute_weight_fingerprint
from ..runs.launch.process import train_run
from ..runs.pointcept.layout import FINISHED_FILE, LAST_CHECKPOINT_FILE
from ..utils.errors import InputError, check_options
from ..utils.outputs import check_writable_directory

BASELINE_PLACEHOLDER = "{baseline}"  # as `weight`: the last checkpoint of the baseline with the same seed
Fingerprints = dict[str, str | None]  # by key in the config's `trained_with`


def run_comparison(
    config_path: Path,
    seed_count: int,
    baseline_options: Sequence[str],
    retro_options: Sequence[str],
    num_gpus: int,
    output_directory: Path,
    classes: Sequence[str] | None,
    progress: Progress,
) -> list[Path]:
    """Validate the options, then train, resume or reuse each run.

    Args:
        config_path: A baseline config. If it is not a file, it is resolved against the checkout.
        seed_count: Seeds 0 to `seed_count - 1` are trained.
        baseline_options: KEY=VALUE overrides for the baseline.
        retro_options: KEY=VALUE overrides for Retro-FPN.
        num_gpus: Passed to tools/train.py.
        output_directory: The parent of the run directories.
        classes: The class names for the later report. They are only validated here.
        progress: The display for training progress.

    Returns:
        The run directories: for each seed, the baseline's and then Retro-FPN's.
    """
    check_writable_directory(output_directory)
    checkout, output_directory = use_host(), output_directory.resolve()
    config_path = config_path if config_path.is_file() else checkout / config_path
    if not config_path.is_file():
        raise InputError(
            f"{config_path} is not a file. Give a config, such as configs/scannet/semseg-pt-v2m2-0-base.py."
        )
    config_pairs = [
        (
            resolve_comparison_config(config_path, add_head=False, seed=seed, options=baseline_options),
            resolve_comparison_config(config_path, add_head=True, seed=seed, options=retro_options),
        )
        for seed in range(seed_count)
    ]
    baseline_cfg, retro_cfg = config_pairs[0]
    _check_schedule(baseline_cfg, num_gpus)
    _check_schedule(retro_cfg, num_gpus)
    if baseline_cfg.weight == BASELINE_PLACEHOLDER:
        raise InputError(f"A baseline cannot start from itself. Give weight={BASELINE_PLACEHOLDER} in --retro-options.")
    if num_gpus > max(1, torch.cuda.device_count()):
        raise InputError(f"--num-gpus is {num_gpus}, but torch.cuda.device_count() is {torch.cuda.device_count()}.")
    baseline_fingerprints, retro_fingerprints = (_compute_fingerprints(cfg, checkout) for cfg in config_pairs[0])
    check_options(classes or [], baseline_cfg.data.names, "--classes")
    check_model_builds(retro_cfg)

    environment = dict(
        gpu=torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        num_gpus=num_gpus,
        retrofpn=importlib.metadata.version("retrofpn-plugin"),
        torch=str(torch.__version__),
    )

    def train_or_reuse(prefix: str, cfg: Any, fingerprints: Fingerprints) -> Path:
        cfg.trained_with = environment | fingerprints
        digest = hashlib.sha256(cfg.pretty_text.encode()).hexdigest()[:10]
        run_directory = output_directory / f"{prefix}-seed{cfg.seed}-{digest}"
        if (run_directory / FINISHED_FILE).exists():
            progress.console.print(f"Reusing {run_directory}", markup=False, soft_wrap=True)
        else:
            _check_fingerprints(cfg, checkout, fingerprints)
            train_run(checkout, cfg.pretty_text, run_directory, num_gpus, progress)
        return run_directory

    run_directories = []
    for baseline_cfg, retro_cfg in config_pairs:
        baseline_directory = train_or_reuse("baseline", baseline_cfg, baseline_fingerprints)
        if retro_cfg.weight == BASELINE_PLACEHOLDER:
            retro_cfg.weight = str(baseline_directory / LAST_CHECKPOINT_FILE)
            retro_fingerprints["files"] = compute_weight_fingerprint(checkout, retro_cfg.weight)
        run_directories += [baseline_directory, train_or_reuse("retrofpn", retro_cfg, retro_fingerprints)]
    return run_directories


def _check_schedule(cfg: Any, num_gpus: int) -> None:
    if cfg.batch_size % num_gpus or (cfg.num_worker or num_gpus) < num_gpus:
        raise InputError(
            f"With --num-gpus {num_gpus}, batch_size={cfg.batch_size} must be a multiple of {num_gpus} and "
            f"num_worker={cfg.num_worker} at least {num_gpus}. "
            f"Give e.g. --options batch_size={4 * num_gpus} num_worker={2 * num_gpus}."
        )
    are_positive = all(isinstance(count, int) and count > 0 for count in (cfg.epoch, cfg.eval_epoch))
    if not are_positive or cfg.epoch % cfg.eval_epoch:
        raise InputError(
            f"Pointcept needs epoch={cfg.epoch} to be a positive integer multiple of eval_epoch={cfg.eval_epoch}, "
            "the number of evaluations. Change either."
        )


def _compute_fingerprints(cfg: Any, checkout: Path) -> Fingerprints:
    return dict(
        data=compute_data_fingerprint(checkout, cfg.data),
        code=compute_code_fingerprint(checkout, cfg.custom_imports.imports),
        files=compute_weight_fingerprint(checkout, None if cfg.weight == BASELINE_PLACEHOLDER else cfg.weight),
    )


def _check_fingerprints(cfg: Any, checkout: Path, expected: Fingerprints) -> None:
    """Each trainer reads its inputs anew, possibly days after the run was named."""
    if changed_keys := [key for key, value in _compute_fingerprints(cfg, checkout).items() if value != expected[key]]:
        raise InputError(
            f"The {' and '.join(changed_keys)} changed while compare was running, so the remaining runs would not be "
            "comparable with the finished ones. Undo the change, or repeat the command to train all of them again."
        )
