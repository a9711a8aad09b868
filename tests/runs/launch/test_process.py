"""tests/host/integration/test_own_data.py covers real trainers, including one that outlives `compare`."""

import errno

import pytest
from rich.progress import Progress
from support.processes import run_python

from retrofpn_plugin import InputError
from retrofpn_plugin.host import metrics_events as events
from retrofpn_plugin.runs.launch import process, trainer_main
from retrofpn_plugin.runs.launch.lock import lock_run_directory


def test_locked_run_is_not_modified(tmp_path):
    with lock_run_directory(tmp_path), pytest.raises(InputError, match="Another process is training"):
        process.train_run(tmp_path, "seed = 0", tmp_path, 1, Progress(disable=True))
    assert not list(tmp_path.glob("[!.]*"))


def test_trainer_exits_if_another_took_the_lock_first(tmp_path):
    with lock_run_directory(tmp_path):
        trainer = run_python("-m", trainer_main.__name__, tmp_path, "tools/train.py", check=False)
    assert (trainer.returncode, "Another process is training" in trainer.stderr) == (1, True)


def test_progress_follows_the_metrics_file(tmp_path):
    progress, path = Progress(disable=True), tmp_path / events.METRICS_FILE
    task_id = progress.add_task("run", total=None)

    def poll_progress():
        process._update_progress(progress, task_id, path)
        (task,) = progress.tasks
        return task.completed, task.total, task.fields.get("note")

    assert poll_progress() == (0, None, None)
    for number in range(1, 501):  # longer than the tail that is read
        events.append_event(path, events.StepEvent(number, 500, 1, 0.1, dict(loss=number / 1000)))
    assert poll_progress() == (500, 500, "loss 0.5000")
    events.append_event(path, events.TestStartEvent())
    assert poll_progress() == (500, 500, "testing")


def test_failure_shows_this_packages_error_alone_and_otherwise_the_end_of_the_log(tmp_path):
    log_path, error_line = (
        tmp_path / "console.log",
        "retrofpn_plugin.utils.atomic.WriteError: Cannot write a: No space\n",
    )
    log_path.write_text(error_line + "".join(f"line {number}\n" for number in range(20)))
    assert process._describe_failure(1, log_path, 0) == f"Cannot write a: No space\nIts output is in {log_path}"
    expected_lines = [f"The end of {log_path}:", *(f"line {number}" for number in range(8, 20))]
    assert process._describe_failure(1, log_path, len(error_line)).splitlines() == expected_lines


def test_failure_on_a_disk_that_is_still_full_names_that_cause(tmp_path, monkeypatch):
    def raise_disk_full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_disk_full)
    assert "No space left on device" in process._describe_failure(1, tmp_path / "console.log", 0)
