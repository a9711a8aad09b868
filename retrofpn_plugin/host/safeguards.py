"""Extends Pointcept's stock hooks, so that a failure leaves no truncated file and no misleading result.

A run that completes with finite losses computes what it would compute without them.
"""

import functools
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
import wrapt
from pointcept.engines.hooks import misc
from pointcept.utils import comm

from ..checkpoints import check_finite_weights, find_non_finite_keys
from ..utils.atomic import rename_to_backup, stage_output, write_buffered
from ..utils.divergence import LossMonitor
from .module_overrides import ModuleOverride


@functools.cache
def install_safeguards() -> None:
    """Wrap the stock hooks. Each wrapper receives the bound method and the hook."""
    wrappers: list[tuple[type, str, Any]] = [
        (misc.CheckpointLoader, "before_train", _load_finite_weights),
        (misc.InformationWriter, "after_step", _log_and_check_loss),
        (misc.CheckpointSaver, "after_epoch", _save_valid_checkpoint),
        (misc.PreciseEvaluator, "before_train", _prepare_final_test),
    ]
    for hook_class, method_name, wrapper in wrappers:
        wrapt.wrap_function_wrapper(hook_class, method_name, wrapper)


def _load_finite_weights(load_checkpoint: Callable[[], None], hook: Any, *_: Any) -> None:
    load_checkpoint()
    if weight := hook.trainer.cfg.weight:
        check_finite_weights(hook.trainer.model.state_dict(), weight)


def _get_loss_monitor(trainer: Any) -> LossMonitor:
    return trainer.comm_info.setdefault("loss_monitor", LossMonitor())


def _log_and_check_loss(log_step: Callable[[], None], hook: Any, *_: Any) -> None:
    """Check the value that `InformationWriter` has already copied from the device."""
    log_step()
    if "loss" in hook.model_output_keys:
        monitor = _get_loss_monitor(hook.trainer)
        monitor.add_loss(hook.curr_iter, hook.trainer.storage.history("loss").val)
        if monitor.has_reached_limit:
            _stop_training(hook.trainer)


def _stop_training(trainer: Any, non_finite_key: str | None = None) -> NoReturn:
    error = _get_loss_monitor(trainer).create_error(non_finite_key)
    trainer.logger.error(error)  # `retrofpn report` reads this line
    raise error


def _save_valid_checkpoint(save_checkpoint: Callable[[], None], hook: Any, *_: Any) -> None:
    trainer = hook.trainer
    if comm.is_main_process() and (keys := find_non_finite_keys(trainer.model.state_dict())):
        # InformationWriter, which counts the steps, may be absent.
        _get_loss_monitor(trainer).step = (trainer.epoch + 1) * len(trainer.train_loader)
        _stop_training(trainer, keys[0])
    if _get_loss_monitor(trainer).non_finite_count and trainer.epoch + 1 < trainer.max_epoch:
        # Only the next steps show whether this loss is isolated.
        trainer.logger.info("Keeping the previous checkpoint, because the loss of the latest step is non-finite.")
        return
    publisher = _CheckpointPublisher()
    with mock.patch.multiple(
        misc,
        torch=ModuleOverride(torch, save=save_object),
        os=ModuleOverride(os, replace=publisher.defer_replace),
        shutil=ModuleOverride(shutil, copyfile=publisher.copy_file),
    ):
        try:
            save_checkpoint()
            publisher.complete_replacements()
        finally:
            publisher.remove_temporary_files()


class _CheckpointPublisher:
    """Makes `CheckpointSaver`'s copies atomic, and completes them before `model_last.pth` is replaced.

    That file records the best score. In the host's order, a run that resumes from it after a kill would keep a
    `model_best.pth` that is truncated, or from an earlier epoch.
    """

    def __init__(self) -> None:
        self._temporary_paths: dict[str, str] = {}  # by final path

    def defer_replace(self, source: str, target: str) -> None:
        self._temporary_paths[target] = source

    def copy_file(self, source: str, target: str) -> None:
        with stage_output(Path(target), overwrite=True) as path:
            shutil.copyfile(self._temporary_paths.get(source, source), path)

    def complete_replacements(self) -> None:
        for target, source in self._temporary_paths.items():
            os.replace(source, target)

    def remove_temporary_files(self) -> None:
        for path in self._temporary_paths.values():
            Path(path).unlink(missing_ok=True)


def save_object(content: Any, path: str) -> None:
    """As `torch.save`, but atomic, and a failed write raises `WriteError` with its cause."""
    with stage_output(Path(path), overwrite=True) as staging_path:
        write_buffered(staging_path, functools.partial(torch.save, content))


def back_up_predictions(result_directory: Path, logger: logging.Logger) -> None:
    """Rename `result_directory` if it has predictions, which the tester would report as the current model's."""
    if any(result_directory.glob("*_pred.npy")):
        logger.info(f"Moved the predictions of an earlier model to {rename_to_backup(result_directory)}")


def _prepare_final_test(before_train: Callable[[], None], hook: Any, *_: Any) -> None:
    before_train()
    trainer = hook.trainer
    if comm.is_main_process() and trainer.start_epoch < trainer.max_epoch:
        back_up_predictions(Path(trainer.cfg.save_path, "result"), trainer.logger)
