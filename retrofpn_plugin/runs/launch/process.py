"""Runs Pointcept's tools/train.py in a subprocess, and shows its progress."""

import contextlib
import os
import re
import subprocess
import sys
from collections import deque
from pathlib import Path

from rich.progress import Progress, TaskID

from ...host.metrics_events import METRICS_FILE, StepEvent, TestStartEvent
from ...utils.atomic import rename_to_backup, stage_output
from ...utils.errors import InputError
from ...utils.outputs import check_writable_directory
from ..pointcept import layout
from ..pointcept.metrics_reader import read_recent_events
from .lock import lock_run_directory

POLL_INTERVAL_SECONDS = 0.25
ERROR_LINE_COUNT = 12
SIGKILL_RETURN_CODE = -9
# The last line of a traceback, for the exceptions whose message is a complete explanation.
_EXPLAINED_ERROR = re.compile(r"retrofpn_plugin\.[\w.]+\.(?:InputError|WriteError): (.*)")


def train_run(checkout: Path, config_text: str, run_directory: Path, num_gpus: int, progress: Progress) -> None:
    """Train and test a config, resuming from the run's last checkpoint if it has one, then mark the run finished.

    Args:
        checkout: Pointcept's root, which is the trainer's working directory.
        config_text: The resolved config, as Python source.
        run_directory: An absolute path, which becomes `save_path`.
        num_gpus: Passed to tools/train.py.
        progress: The display to add this run's task to.

    Raises:
        InputError: If another process is training this run, or the trainer fails.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    with lock_run_directory(run_directory):
        _prepare_run_directory(run_directory, config_text)
    # The trainer takes the lock again. If two commands reach this line together, one trainer exits without writing.
    command = [sys.executable, "-u", "-m", f"{__package__}.trainer_main", str(run_directory), "tools/train.py"]
    command += ["--num-gpus", str(num_gpus), "--config-file", str(run_directory / layout.LAUNCH_CONFIG_FILE)]
    _run_training_process(command, checkout, run_directory, progress)
    (run_directory / layout.FINISHED_FILE).touch()


def _prepare_run_directory(run_directory: Path, config_text: str) -> None:
    with stage_output(run_directory / layout.SETTINGS_FILE, overwrite=True) as path:
        path.write_text(config_text, encoding="utf-8")
    # These go in a file, because Pointcept's --options splits a path at its commas and drops its spaces.
    launch_config = f'_base_ = ["./{layout.SETTINGS_FILE}"]\nsave_path = {str(run_directory)!a}\n'
    if (checkpoint := run_directory / layout.LAST_CHECKPOINT_FILE).exists():
        launch_config += f"resume = True\nweight = {str(checkpoint)!a}\n"
    with stage_output(run_directory / layout.LAUNCH_CONFIG_FILE, overwrite=True) as path:
        path.write_text(launch_config)
    if (predictions := run_directory / layout.PREDICTIONS_DIRECTORY).exists():
        rename_to_backup(predictions)  # from an interrupted test, whose last file may be partial


def _run_training_process(command: list[str], checkout: Path, run_directory: Path, progress: Progress) -> None:
    task = progress.add_task(run_directory.name, total=None)
    log_path = run_directory / layout.CONSOLE_LOG_FILE
    with log_path.open("ab") as log:
        log_offset = log.tell()
        environment = os.environ | dict(PYTHONUTF8="1")  # Pointcept writes its logs in the locale's encoding
        with subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=subprocess.STDOUT) as trainer:
            try:
                while trainer.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        trainer.wait(POLL_INTERVAL_SECONDS)
                    _update_progress(progress, task, run_directory / METRICS_FILE)
            except BaseException:
                trainer.terminate()
                raise
    if trainer.returncode:
        raise InputError(f"{run_directory.name} failed. {_describe_failure(trainer.returncode, log_path, log_offset)}")
    progress.update(task, completed=1, total=1, note="done")


def _update_progress(progress: Progress, task: TaskID, metrics_path: Path) -> None:
    step, is_testing = None, False
    for event in read_recent_events(metrics_path):
        if isinstance(event, StepEvent):
            step, is_testing = event, False
        elif isinstance(event, TestStartEvent):
            is_testing = True
    if step:
        progress.update(task, completed=step.number, total=step.total, note=f"loss {step.losses['loss']:.4f}")
    if is_testing:
        progress.update(task, note="testing")


def _describe_failure(return_code: int, log_path: Path, offset: int) -> str:
    """Explain a trainer's exit from its log after the byte `offset`, which excludes the output of earlier attempts."""
    try:
        check_writable_directory(log_path.parent)
    except InputError as error:  # the log then lacks the cause
        return f"{error} Repeat the command to resume."
    last_lines: deque[str] = deque(maxlen=ERROR_LINE_COUNT)
    with log_path.open("rb") as log:
        log.seek(offset)
        for line in log:
            last_lines.append(line.decode(errors="replace").rstrip())
            if match := _EXPLAINED_ERROR.match(last_lines[-1]):
                return f"{match[1]}\nIts output is in {log_path}"
    hint = "It was killed, perhaps for lack of memory. " if return_code == SIGKILL_RETURN_CODE else ""
    return "\n".join([f"{hint}The end of {log_path}:", *last_lines])
