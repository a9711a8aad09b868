"""The metrics file, alone and combined with logs."""

import json

import pytest
from support.run_directories import (
    format_log_line,
    format_result_lines,
    format_step_line,
    write_pointcept_run,
    write_standalone_run,
)

from retrofpn_plugin import InputError
from retrofpn_plugin.host import metrics_events as events
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.scores import BEST_CHECKPOINT, LAST_CHECKPOINT, CheckpointId, CheckpointKind, Stage
from retrofpn_plugin.workflows.report import write_report

CLASS_NAMES = ["a", "b", "absent"]
OTHER_HOOKS = [dict(type="IterationTimer")]
VALIDATION, TEST = (Stage.VALIDATION, LAST_CHECKPOINT), (Stage.TEST, LAST_CHECKPOINT)
VALIDATION_IOUS, TEST_IOUS = [0.5, 0.4, None], [1.0, 0.75, None]
EVENTS = [
    events.StartEvent(1, seed=7, weight="start.pth", parameter_count=1000),
    events.StepEvent(1, 2, epoch=1, seconds=0.25, losses=dict(loss=3.0)),
    events.MemoryEvent(500),
    events.ValidationEvent([[1, 0, 0], [1, 0, 0], [0, 0, 0]]),
    events.StepEvent(2, 2, epoch=2, seconds=0.75, losses=dict(loss=2.0)),
    events.ValidationEvent([[3, 1, 0], [2, 2, 0], [0, 0, 0]]),
    events.TestStartEvent(),
    events.TestResultEvent(True, [[4, 0, 0], [0, 3, 1], [0, 0, 0]], scene_seconds=1.5),
]
# Other scores than in EVENTS, to show which source was read.
LOG_LINES = [
    format_step_line(1, 9.0),
    format_step_line(2, 9.0),
    *format_result_lines("evaluator", 0.1, 0.2, 0),
    format_log_line("misc", "=> Testing on model_last ..."),
    *format_result_lines("test", 0.3, 0.4, 0),
]


def write_recorded_run(directory, run_events=EVENTS, log_lines=(), **variables):
    variables.setdefault("hooks", [*OTHER_HOOKS, dict(type="MetricsRecorder")])
    write_pointcept_run(directory, log_lines, class_names=CLASS_NAMES, **variables)
    for event in run_events:
        events.append_event(directory / "metrics.jsonl", event)
    return directory / "metrics.jsonl"


def read_ious(directory):
    return {(key.stage, key.checkpoint): score.per_class for key, score in open_run(directory).metrics.scores.items()}


def test_metrics_file_takes_precedence_over_the_log(tmp_path):
    write_recorded_run(tmp_path, log_lines=LOG_LINES, seed=99)
    run = open_run(tmp_path)
    assert read_ious(tmp_path) == {VALIDATION: VALIDATION_IOUS, TEST: TEST_IOUS}
    assert (run.metrics.costs, run.metrics.losses) == ((1000, 0.5, 1.5, 500), dict(loss=[3.0, 2.0]))
    assert (run.settings.seed, run.settings.initial_checkpoint.name) == (7, "start.pth")


def test_partial_line_is_ignored_and_removed_on_resumption(tmp_path):
    path = write_recorded_run(tmp_path, EVENTS[:5])
    path.write_bytes(path.read_bytes()[:-9])
    assert list(read_ious(tmp_path)) == [(Stage.VALIDATION, CheckpointId(CheckpointKind.UNFINISHED, epoch=1))]
    events.prepare_metrics_file(path, resume=True)
    write_recorded_run(tmp_path, [events.StartEvent(1, 7, "model/model_last.pth", 1000), *EVENTS[4:]])
    assert read_ious(tmp_path) == {VALIDATION: VALIDATION_IOUS, TEST: TEST_IOUS}
    assert open_run(tmp_path).metrics.losses == dict(loss=[3.0, 2.0])
    assert open_run(tmp_path).settings.initial_checkpoint.name == "start.pth"


def test_restart_without_resume_empties_the_file(tmp_path):
    events.prepare_metrics_file(path := write_recorded_run(tmp_path), resume=False)
    assert path.read_bytes() == b""


def test_log_supplies_a_stage_that_was_not_recorded(tmp_path):
    write_recorded_run(tmp_path, EVENTS[:-2], LOG_LINES)
    assert read_ious(tmp_path) == {VALIDATION: VALIDATION_IOUS, TEST: [0.3, 0.4, 0]}


@pytest.mark.parametrize(("name", "checkpoint"), [("last", LAST_CHECKPOINT), ("best", BEST_CHECKPOINT)])
def test_later_test_script_adds_or_replaces_a_score(tmp_path, name, checkpoint):
    write_recorded_run(tmp_path, log_lines=LOG_LINES)
    load_line = format_log_line("test", f"Loading weight at: {tmp_path}/model/model_{name}.pth")
    (tmp_path / "test.log").write_text("\n".join([load_line, *format_result_lines("test", 0.7, 0.8, 0)]))
    recorded = {VALIDATION: VALIDATION_IOUS, TEST: TEST_IOUS}
    assert read_ious(tmp_path) == recorded | {(Stage.TEST, checkpoint): [0.7, 0.8, 0]}


@pytest.mark.parametrize("arguments", [dict(hooks=OTHER_HOOKS), dict(run_events=EVENTS[:4])])
def test_stale_file_is_ignored_after_training_without_the_hook(tmp_path, arguments):
    write_recorded_run(tmp_path, log_lines=LOG_LINES, **arguments)
    assert read_ious(tmp_path) == {VALIDATION: [0.1, 0.2, 0], TEST: [0.3, 0.4, 0]}


def test_recorded_and_logged_runs_are_paired_and_scored_alike(tmp_path):
    write_pointcept_run(tmp_path / "baseline", LOG_LINES, class_names=CLASS_NAMES, seed=7, hooks=OTHER_HOOKS)
    head_events = [events.StartEvent(1, 7, None, 1000), *EVENTS[1:]]
    write_recorded_run(tmp_path / "head", head_events, model_type="RetroFPNSegmentor")
    summary = write_report([tmp_path], None, None)
    assert [reference.differing_keys for reference in summary.references.values()] == [[]]
    test_change, validation_change = (section.metric_rows[0].changes[0] for section in summary.sections)
    assert test_change == pytest.approx((35, None, 1))  # over three classes, with the absent one as 0
    assert validation_change == pytest.approx((20, None, 1))


def test_absent_class_counts_as_zero_in_every_kind_of_run(tmp_path):
    write_recorded_run(tmp_path / "recorded", EVENTS[:-2])
    log_lines = [format_step_line(2, 1.0), *format_result_lines("evaluator", 0.5, 0.4, 0)]
    write_pointcept_run(tmp_path / "logged", log_lines, class_names=CLASS_NAMES)
    write_standalone_run(tmp_path / "demo", 0, None, None, class_names=CLASS_NAMES)
    record_path = tmp_path / "demo/run.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | dict(iou=VALIDATION_IOUS)))
    for name in ("recorded", "logged", "demo"):
        (section,) = write_report([tmp_path / name], None, None).sections
        means = {row.name: row.values[0].mean for row in section.metric_rows + section.class_rows}
        assert means == pytest.approx({"mIoU of 3 classes": 30, "a": 50, "b": 40, "absent": 0})
    assert open_run(tmp_path / "demo")._record.mean_iou == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"event": "start", "format_version": 2}', "newer release"),
        ('{"event": "validation", "confusion": [[1]]}', r"metrics\.jsonl is corrupt at line 9.*3 x 3"),
        ('{"event": "step", "number": "x"}', "corrupt at line 9"),
        ("[]", "corrupt at line 9"),
        ("\0\0", "corrupt at line 9"),
    ],
)
def test_invalid_line_is_rejected(tmp_path, line, message):
    path = write_recorded_run(tmp_path)
    path.write_text(f"{path.read_text()}{line}\n")
    with pytest.raises(InputError, match=message):
        read_ious(tmp_path)
