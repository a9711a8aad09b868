"""Writes small run directories of both kinds, and checks recorded metrics."""

import dataclasses
import shutil

import numpy as np
import pytest

from retrofpn_plugin.host.metrics_events import METRICS_FILE
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.records import VIEW_FILE, SegmentationRecord, write_run_record

CLASS_NAMES = ["=1+1", "</script><img src=x onerror=document.title='hit'>", "a|b"]  # each needs escaping somewhere
BASELINE_IOUS, IOU_GAINS = [0.3, 0.5, 0.4], [0.04, 0.06, 0.05]  # of the first class, by seed


def write_standalone_run(directory, seed, iou, retro, **overrides):
    """The classes' IoUs are `iou`, 0.8 and None. There is no checkpoint."""
    level_losses = {} if retro is None else dict(loss_level0=[2.0, 1.0], loss_level1=[1.0, 1.0])
    record = SegmentationRecord(
        data="scenes",
        seed=seed,
        backbone={},
        retro=retro,
        preprocessing={},
        class_names=CLASS_NAMES,
        class_codes=[0, 1, 2],
        iou=[iou, 0.8, None],
        parameters=1000,
        step_seconds=0.1,
        inference_seconds=0.2,
        peak_memory=10**8,
        losses=dict(loss=[3.0, 2.0], **level_losses),
    )
    directory.mkdir(parents=True)
    write_run_record(directory, dataclasses.replace(record, **overrides))
    labels, coord = np.arange(90) % 3, np.random.default_rng(0).random((90, 3))
    np.savez(directory / VIEW_FILE, coord=coord, truth=labels, levels=[labels // 2] * (1 if retro is None else 2))


def format_log_line(source, message):
    return f"[2027-01-01 00:00:00,000 INFO {source}.py line 1 2] {message}"


def format_step_line(epoch, loss):
    """The only step of one of two epochs. It takes 0.4 seconds."""
    times = "Data 0.100 (0.1) Batch 0.500 (0.5) Remain 00:00:00"
    return format_log_line("misc", f"Train: [{epoch}/2][1/1] {times} loss: {loss:.4f} Lr: 0.1")


def format_result_lines(source, *ious):
    """`source` is "evaluator" for validation, or "test"."""
    separator = "-" if source == "evaluator" else " - "
    messages = [f"Class_{index}{separator}a Result: iou/accuracy {iou:.4f}/0.9000" for index, iou in enumerate(ious)]
    return [format_log_line(source, text) for text in ["Val result: mIoU/mAcc/allAcc 0.5000/0.6000/0.7000", *messages]]


def write_pointcept_run(directory, log_lines, model_type="DefaultSegmentor", class_names=("a",), **variables):
    """Write config.py, with `variables` at its top level, and train.log."""
    split = dict(split="val", data_root="d")
    variables |= dict(model=dict(type=model_type), data=dict(names=list(class_names), val=split, test=split))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in variables.items()))
    (directory / "train.log").write_text("\n".join(log_lines), errors="replace")
    return directory


def assert_recorded_metrics_match_log(run_directory, scratch_directory):
    """Read a run once from its metrics file alone and once from its log alone. The log rounds its values."""
    runs = []
    for source_name in (METRICS_FILE, "train.log"):
        (directory := scratch_directory / source_name).mkdir(parents=True)
        for name in ("config.py", source_name):
            shutil.copy(run_directory / name, directory)
        runs.append(open_run(directory))
    assert runs[0].settings == runs[1].settings
    recorded, logged = (run.metrics for run in runs)
    assert len(recorded.scores) == 2
    assert recorded.scores.keys() == logged.scores.keys()
    for key, score in recorded.scores.items():
        assert any(score.per_class)
        assert [iou or 0 for iou in score.per_class] == pytest.approx(logged.scores[key].per_class, abs=5.1e-5)
    assert recorded.losses == {name: pytest.approx(values, abs=5.1e-5) for name, values in logged.losses.items()}
    assert recorded.costs.parameter_count == logged.costs.parameter_count
    assert recorded.costs == pytest.approx(logged.costs, rel=0.1, abs=0.02)
