"""A diverged run has no score, whichever file records its losses."""

import json
import math

import pytest
from support.run_directories import (
    format_log_line,
    format_result_lines,
    write_pointcept_run,
    write_standalone_run,
)

from retrofpn_plugin import InputError
from retrofpn_plugin.host import metrics_events as events
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.workflows.report import write_report

NAN, INF = math.nan, math.inf


def write_host_run(directory, losses, validation_losses, is_recorded, final_lines=()):
    count = len(losses)
    steps = [f"Train: [1/1][{index + 1}/{count}] loss: {loss:.4f} Lr: 0.1" for index, loss in enumerate(losses)]
    log_lines = [format_log_line("misc", message) for message in steps]
    log_lines += [format_log_line("evaluator", f"Test: [1/2] Loss {loss:.4f} ") for loss in validation_losses]
    log_lines += [*format_result_lines("evaluator", 0.5, 0.0), *final_lines]
    write_pointcept_run(directory, log_lines, class_names="ab", hooks=[dict(type="MetricsRecorder")] * is_recorded)
    confusion = [[1, 0], [1, 0]]
    run_events = [events.StepEvent(index + 1, count, 1, 0.1, dict(loss=loss)) for index, loss in enumerate(losses)]
    for event in [*run_events, events.ValidationEvent(confusion), events.TestResultEvent(True, confusion, 0.1)]:
        events.append_event(directory / events.METRICS_FILE, event)
    return directory


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    ("losses", "validation_losses", "expected_step"),
    [
        ([2, 1e38, NAN, NAN], [NAN, NAN], 3),
        ([2, INF], [], 2),
        ([2, 1, 1], [NAN, INF], 3),  # the last update, or the running statistics
        ([2, *[NAN] * 10], [1], 2),  # the loss scaler skipped every step
        ([2, *[NAN] * 9], [1], None),
        ([2, NAN, INF, 1], [], None),
        ([2, 1], [NAN, 1], None),  # a validation scene without labels
    ],
)
def test_divergence_step_of_a_pointcept_run(tmp_path, losses, validation_losses, expected_step, is_recorded):
    run = open_run(write_host_run(tmp_path, losses, validation_losses, is_recorded))
    assert run.metrics.divergence_step == expected_step


@pytest.mark.parametrize("is_recorded", [False, True])
def test_run_that_the_trainer_stopped_is_refused(tmp_path, is_recorded):
    stop_line = format_log_line("safeguards", "Training diverged at step 2: norm.running_var is non-finite")
    with pytest.raises(InputError, match="diverged at step 2"):
        write_report([write_host_run(tmp_path, [2, 1], [1], is_recorded, [stop_line])], None, None)


def test_diverged_demo_run_is_refused_by_name_and_skipped_in_a_directory(runs_directory, tmp_path):
    write_standalone_run(runs_directory / "nan", 3, 0.0, None, losses=dict(loss=[3.0, NAN, NAN]))
    with pytest.raises(InputError, match="nan diverged at step 2"):
        write_report([runs_directory / "nan", runs_directory / "head0"], None, None)
    for suffix in ("json", "md", "html"):
        summary = write_report([runs_directory], tmp_path / f"report.{suffix}", None)
        assert "nan, which diverged at step 2" in (tmp_path / f"report.{suffix}").read_text()
    assert summary.sections[0].class_rows[0].values[0] == pytest.approx((40, 10, 3))
    assert len(json.loads((tmp_path / "report.json").read_text())["runs"]["Baseline"]) == 3
