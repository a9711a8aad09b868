"""From a labelled file through prepare, compare, report and predict."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support.files import generate_scan, write_las
from support.formats import FORMAT_1, assert_predicts_as_released
from support.processes import run_cli, run_cli_with_file_size_limit, run_python
from support.run_directories import assert_recorded_metrics_match_log

from retrofpn_plugin import InputError, Predictor
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.scores import LAST_CHECKPOINT, Stage
from retrofpn_plugin.workflows.report import write_report

SMALL_CROPS = "data.train.transform.6.point_max=1000"
COMPARE_ARGUMENTS = ["compare", "set/baseline.py", "--seeds", "1", "--options", "epoch=6", SMALL_CROPS]


def start_comparison(workspace):
    command = [sys.executable, "-m", "retrofpn_plugin", *COMPARE_ARGUMENTS]
    return subprocess.Popen(command, cwd=workspace, stdout=subprocess.DEVNULL, start_new_session=True)


def wait_for_checkpoint(process, workspace, run_prefix):
    while process.poll() is None and not list(workspace.glob(f"runs/{run_prefix}-*/model/model_last.pth")):
        time.sleep(0.02)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, host):
    """A comparison that failed to save, was terminated, was killed in its second run, and was then repeated."""
    workspace = tmp_path_factory.mktemp("données, [1]")
    scan_path = write_las(workspace / "a.laz", *generate_scan(stride=1))
    run_cli("prepare", scan_path, "-o", workspace / "set", "--class", "it's <é>=6")
    failed = run_cli_with_file_size_limit(10**6, *COMPARE_ARGUMENTS, cwd=workspace)
    assert (failed.returncode, "model_last.pth.tmp: File too large" in failed.stderr) == (1, True), failed.stderr
    assert not [*workspace.glob("runs/*/finished"), *workspace.glob("runs/*/model/*.pth")]

    with start_comparison(workspace) as process:
        wait_for_checkpoint(process, workspace, "baseline")
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(workspace.glob("runs/baseline-*/finished"))

    with start_comparison(workspace) as process:
        wait_for_checkpoint(process, workspace, "retrofpn")
        process.kill()  # its trainer survives
    assert process.returncode == -signal.SIGKILL
    try:
        os.killpg(process.pid, signal.SIGSTOP)  # so that the trainer cannot finish during the next command
        blocked = run_cli(*COMPARE_ARGUMENTS, cwd=workspace, check=False)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    assert (blocked.returncode, "Another process is training" in blocked.stderr) == (1, True), blocked.stderr
    assert not list(workspace.glob("runs/retrofpn-*/finished"))

    assert "paired seed: too few seeds" in run_cli(*COMPARE_ARGUMENTS, cwd=workspace).stdout
    return workspace


@pytest.fixture(scope="module")
def run_directories(workspace):
    """The baseline's and Retro-FPN's."""
    return sorted(path.parent for path in workspace.glob("runs/*/finished"))


def test_interrupted_comparison_resumes_and_reports_the_last_checkpoint(workspace, run_directories):
    assert all("Resuming train at eval epoch" in (run / "train.log").read_text() for run in run_directories)
    summary = write_report(run_directories, None, None)
    assert [(section.key.stage, section.key.checkpoint) for section in summary.sections] == [
        (Stage.TEST, LAST_CHECKPOINT),
        (Stage.VALIDATION, LAST_CHECKPOINT),
    ]
    assert all(value.mean > 0 for row in summary.costs for value in row.values)
    assert "it's <é>" in [row.name for row in summary.sections[0].class_rows]
    page = next(workspace.glob("runs/report-*.html")).read_text()
    assert "Retro-FPN: level 4, coarsest" in page


@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU reductions are not deterministic")
def test_interrupted_comparison_equals_an_uninterrupted_one_whose_path_needs_escaping(workspace, run_directories):
    output_directory = workspace / 'it\'s "C:\\Users"'
    run_cli(*COMPARE_ARGUMENTS, "--out", output_directory, cwd=workspace)
    for run_directory in run_directories:
        resumed, uninterrupted = open_run(run_directory), open_run(output_directory / run_directory.name)
        assert resumed.metrics.losses == uninterrupted.metrics.losses
        assert resumed.metrics.scores == uninterrupted.metrics.scores
    assert "Retro-FPN: level 4, coarsest" in next(output_directory.glob("report-*.html")).read_text()


def test_diverging_comparison_stops_and_names_the_step(workspace):
    options = ["scheduler.max_lr=1e30", "--out", "diverged"]
    process = run_cli(*COMPARE_ARGUMENTS, *options, cwd=workspace, check=False)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    step = re.search(r"Training diverged at step (\d+)", process.stderr)[1]
    with pytest.raises(InputError, match=f"diverged at step {step} "):
        write_report([workspace / "diverged"], None, None)


def test_recorded_metrics_match_the_log_after_interruptions(run_directories, tmp_path):
    assert len(run_directories) == 2
    for run_directory in run_directories:
        assert_recorded_metrics_match_log(run_directory, tmp_path / run_directory.name)


def test_later_test_script_adds_its_score(run_directories, script, tmp_path):
    run_directory = shutil.copytree(run_directories[0], tmp_path / "run", ignore=shutil.ignore_patterns("result"))
    shutil.copy(run_directory / "model/model_last.pth", weight := tmp_path / "other.pth")
    script("test", run_directory / "config.py", weight=weight, save_path=run_directory)
    sections = write_report([run_directory], None, None).sections
    assert [section.key.checkpoint.path for section in sections] == [None, None, str(weight)]
    recorded, _, logged = (section.metric_rows[0].values[0].mean for section in sections)
    assert logged == pytest.approx(recorded, abs=0.5)


def test_predictor_agrees_with_the_hosts_tester(workspace, run_directories):
    run_directory = run_directories[1]
    class_codes = np.array(json.loads((workspace / "set/dataset.json").read_text())["class_codes"])
    predictor = Predictor(run_directory)
    for scene in (workspace / "set/val").iterdir():
        coord, color, strength = (np.load(scene / f"{key}.npy") for key in ("coord", "color", "strength"))
        expected = class_codes[np.load(run_directory / "result" / f"{scene.name}_pred.npy")]
        assert np.array_equal(predictor(coord, color=color, strength=strength).labels, expected)
        georeferenced = predictor(coord + np.load(scene / "origin.npy"), color=color, strength=strength)
        assert (georeferenced.labels == expected).mean() > 0.99


def test_predictor_leaves_torch_unpatched():
    """Runs in a new process, because this directory's fixtures patch torch."""
    code = f"""
import numpy as np, pytest, torch
from retrofpn_plugin import Predictor

def get_patchable_attributes():
    owners = (torch.Tensor, torch.nn.Module, torch.UntypedStorage)
    functions = (torch.histc, torch.cuda.IntTensor, torch.serialization.default_restore_location)
    return [*(owner.cuda for owner in owners), *functions]

def raise_error(*args):
    raise ZeroDivisionError

expected = get_patchable_attributes()
predictor = Predictor({str(FORMAT_1 / "host")!r})
assert get_patchable_attributes() == expected
points = np.load({str(FORMAT_1 / "predictions.npz")!r})
arguments = {{key: points[key] for key in ("coord", "color", "strength")}}
predictor(**arguments)
assert get_patchable_attributes() == expected
with torch.nn.modules.module.register_module_forward_pre_hook(raise_error), pytest.raises(ZeroDivisionError):
    predictor(**arguments)
assert get_patchable_attributes() == expected
"""
    run_python("-c", code)


def test_released_run_predicts_as_released_and_released_data_set_trains(script, tmp_path):
    assert_predicts_as_released(FORMAT_1 / "host", "host")
    script("train", FORMAT_1 / "set/retrofpn.py", epoch=1, eval_epoch=1, save_path=tmp_path)
    assert write_report([tmp_path], None, None).sections[0].key.stage is Stage.TEST


def test_each_frozen_head_starts_from_the_baseline_of_its_seed(workspace):
    options = ["--seeds", "2", "--options", "epoch=1", "eval_epoch=1", SMALL_CROPS, "-o", "frozen"]
    options += ["--retro-options", "weight={baseline}", "model.freeze_backbone=True"]
    stdout = run_cli("compare", "set/baseline.py", *options, cwd=workspace).stdout
    assert "over 2 paired seeds" in " ".join(stdout.split())
    for seed in range(2):
        paths = sorted(workspace.glob(f"frozen/*-seed{seed}-*/model/model_last.pth"))
        baseline, head = (torch.load(path, weights_only=False)["state_dict"] for path in paths)
        shared_keys = [key for key in baseline if key in head]
        assert shared_keys
        assert all(torch.equal(baseline[key], head[key]) for key in shared_keys)


def test_baseline_is_reused_and_a_failure_shows_its_cause_and_log(workspace):
    modification_times = {path: path.stat().st_mtime_ns for path in workspace.glob("runs/*/train.log")}
    process = run_cli(*COMPARE_ARGUMENTS, "--retro-options", "optimizer.type=Adamm", cwd=workspace, check=False)
    assert process.returncode == 1
    assert "Reusing" in process.stdout
    assert "Adamm is not in the optimizers registry" in process.stderr
    assert "console.log" in process.stderr
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert len(write_report([workspace / "runs"], None, None).skipped_directories) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set/baseline.py", "--num-gpus", "2"], "batch_size=3"),
        (["set/baseline.py", "--retro-options", "epoch=100"], "multiple of eval_epoch=3"),
        (["set/baseline.py", "--options", "weight={baseline}"], "cannot start from itself"),
        (["set/retrofpn.py"], "has the head already"),
        (["set/baseline.py", "--options", "epochs=3"], "Did you mean 'epoch'"),
        (["set/baseline.py", "--baseline-options", "weight=none.pth"], "none.pth, which does not exist"),
    ],
)
def test_invalid_options_are_rejected_before_training(workspace, arguments, message):
    assert message in run_cli("compare", *arguments, "-o", "unused", cwd=workspace, check=False).stderr
    assert not (workspace / "unused").exists()
