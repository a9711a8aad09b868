"""Files written by earlier releases still open, and give the same results.

training/test_resume.py covers the unfinished classifier checkpoint.
"""

import json
import shutil

import pytest
from support.formats import FORMAT_1, FORMAT_2, FORMAT_3, assert_predicts_as_released

from retrofpn_plugin import InputError, Predictor
from retrofpn_plugin.data.layouts import open_dataset
from retrofpn_plugin.runs.discovery import open_run
from retrofpn_plugin.runs.metrics import compute_class_iou, compute_confusion_matrix
from retrofpn_plugin.runs.records import read_run_record
from retrofpn_plugin.workflows.report import write_report


@pytest.mark.parametrize("name", ["baseline", "retrofpn"])
def test_standalone_run_reproduces_its_predictions(name):
    assert_predicts_as_released(FORMAT_1 / "demo" / name, name)


@pytest.mark.parametrize("run_directory", [FORMAT_1 / "demo/baseline", FORMAT_1 / "demo/retrofpn", FORMAT_2 / "demo"])
def test_standalone_run_reproduces_its_scores_on_its_data_set(run_directory):
    dataset, segmenter = open_dataset(FORMAT_1 / "set"), open_run(run_directory).load_model()
    assert dataset.class_names == segmenter.class_names
    assert (dataset.class_codes, dataset.grid_size) == ([2, 5, 6, 20, 21], 0.97)
    confusion = 0
    for read_scene in dataset.val:
        scene = read_scene()
        prediction = segmenter.predict_probabilities(scene.coord, scene.assets).argmax(1)
        confusion += compute_confusion_matrix(scene.segment, prediction, 5)
    assert compute_class_iou(confusion) == pytest.approx(read_run_record(run_directory).iou, abs=0.02)


def test_format_3_run_reproduces_its_predictions_and_has_its_data_sets_conventions():
    assert_predicts_as_released(FORMAT_3 / "demo", "demo", FORMAT_3)
    conventions = open_dataset(FORMAT_3 / "set").conventions
    assert (conventions.version, open_run(FORMAT_3 / "demo").load_model().conventions) == (2, conventions)


def test_standalone_runs_are_reported_with_their_scene(tmp_path):
    write_report([FORMAT_1 / "demo"], tmp_path / "report.html", None)
    assert "level 1, coarsest" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "expected_row"), [("host", "| mIoU of 5 classes | 19.5 |"), ("classifier", "| Overall accuracy | 50.0 |")]
)
def test_run_is_reported_with_its_score(tmp_path, name, expected_row):
    write_report([FORMAT_1 / name], tmp_path / "report.md", None)
    assert (tmp_path / "report.md").read_text().splitlines().count(expected_row) == 2


def test_recorded_metrics_give_the_released_scores_and_costs():
    summary = write_report([FORMAT_2 / "recorded"], None, None)
    assert [section.key.stage.value for section in summary.sections] == ["test", "validation"]
    for section in summary.sections:
        means = [row.values[0].mean for row in section.metric_rows + section.class_rows]
        assert means == pytest.approx([23.586207, 80, 37.931034, 0, 0, 0])
    assert [row.values[0].mean for row in summary.costs] == pytest.approx([2.179219, 202.766625, 85.271314, 910.995456])
    losses = open_run(FORMAT_2 / "recorded").metrics.losses
    assert (len(losses), len(losses["loss"]), losses["loss_level4"][0]) == (6, 32, pytest.approx(1.562783))


def test_runs_with_and_without_stored_hyperparameters_form_separate_groups(tmp_path):
    shutil.copytree(FORMAT_2 / "demo", tmp_path / "new")
    old_path = shutil.copytree(FORMAT_2 / "demo", tmp_path / "old") / "run.json"
    record = json.loads(old_path.read_text()) | dict(format_version=1, seed=1)
    del record["recipe"]
    old_path.write_text(json.dumps(record))
    names = [group.name for group in write_report([tmp_path], None, None).run_groups]
    assert names == ["Retro-FPN", "Retro-FPN (recipe=unrecorded)"]


@pytest.mark.parametrize(
    ("name", "open_directory", "overrides", "message"),
    [
        ("set/dataset.json", open_dataset, dict(format_version=3), "newer release"),
        ("demo/retrofpn/run.json", Predictor, dict(format_version=4), "newer release"),
        ("demo/retrofpn/run.json", Predictor, dict(task="other"), "corrupt"),
        ("demo/retrofpn/run.json", Predictor, dict(step_seconds="slow"), "corrupt. step_seconds: "),
        ("demo/retrofpn/run.json", Predictor, dict(class_codes=[1]), "class_codes has 1 entries"),
        ("demo/retrofpn/run.json", Predictor, dict(backbone={}), "does not describe the model"),
        ("demo/retrofpn/run.json", Predictor, dict(retro=None), "does not describe the model"),
        ("set/dataset.json", open_dataset, dict(grid_size=None), "corrupt. grid_size: "),
    ],
)
def test_newer_or_corrupt_record_is_rejected(tmp_path, name, open_directory, overrides, message):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(InputError, match=message):
        open_directory(path.parent)
