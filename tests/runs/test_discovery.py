import pytest
from support.formats import FORMAT_1
from support.run_directories import format_result_lines, format_step_line, write_pointcept_run

from retrofpn_plugin import InputError
from retrofpn_plugin.runs.base import ModelKind, Task
from retrofpn_plugin.runs.discovery import open_run, open_runs


@pytest.mark.parametrize(
    ("name", "task", "model_kind", "checkpoint"),
    [
        ("demo/baseline", Task.SEGMENTATION, ModelKind.BASELINE, "model.pth"),
        ("classifier", Task.CLASSIFICATION, ModelKind.UFO_NET, "model.pth"),
        ("host", Task.SEGMENTATION, ModelKind.RETRO_FPN, "model/model_last.pth"),
    ],
)
def test_open_run_selects_the_implementation(name, task, model_kind, checkpoint):
    run = open_run(FORMAT_1 / name)
    assert (run.settings.task, run.settings.model_kind) == (task, model_kind)
    assert run.checkpoint == FORMAT_1 / name / checkpoint


@pytest.mark.parametrize(("name", "message"), [("demo", "directory of runs.*retrofpn"), ("set", "is not a run")])
def test_open_run_rejects_other_directories(name, message):
    with pytest.raises(InputError, match=message):
        open_run(FORMAT_1 / name)


def test_unfinished_runs_are_skipped_unless_named(tmp_path):
    for name, epoch in dict(finished=2, first_epoch=1, unmarked=2).items():
        write_pointcept_run(tmp_path / name, [format_step_line(epoch, 1.0), *format_result_lines("evaluator", 0.5)])
    (tmp_path / "unmarked/settings.py").touch()  # started by compare, which has not marked it finished
    runs, skipped_directories = open_runs([tmp_path, tmp_path / "finished"])
    assert [run.directory.name for run in runs] == ["finished"]
    assert [directory.name for directory in skipped_directories] == ["first_epoch", "unmarked"]
    assert [run.directory for run in open_runs(skipped_directories)[0]] == list(skipped_directories)
