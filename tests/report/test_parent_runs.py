import pytest
from support.run_directories import (
    BASELINE_IOUS,
    IOU_GAINS,
    format_log_line,
    format_result_lines,
    format_step_line,
    write_pointcept_run,
)

from retrofpn_plugin.workflows.report import write_report


def write_run(directory, seed, iou, parent=None, **variables):
    """Write a baseline, or a head that was initialised from the run `parent`."""
    log_lines = [format_step_line(2, 1.0), *format_result_lines("evaluator", iou)]
    if parent:
        log_lines.insert(0, format_log_line("misc", f"Loading weight at: {parent}/model/model_last.pth"))
    model_type = "RetroFPNSegmentor" if parent else "DefaultSegmentor"
    return write_pointcept_run(directory, log_lines, model_type, seed=seed, **variables)


def get_changes(directory):
    return write_report([directory], None, None).sections[0].metric_rows[0].changes


@pytest.mark.parametrize(("parent_seeds", "expected"), [((0, 1, 2), (5, 1, 3)), ((0, 0, 0), (15, None, 1))])
def test_head_is_paired_with_its_parent(tmp_path, parent_seeds, expected):
    for seed, (iou, gain, parent_seed) in enumerate(zip(BASELINE_IOUS, IOU_GAINS, parent_seeds, strict=True)):
        write_run(tmp_path / f"exp/base{seed}", seed, iou)
        parent = f"exp/base{parent_seed}"  # relative, except for seed 0
        write_run(tmp_path / f"exp/head{seed}", 70 + seed, iou + gain, parent if seed else tmp_path / parent)
    assert get_changes(tmp_path / "exp") == [pytest.approx(expected)]


def test_heads_from_compare_form_one_group_after_a_move(tmp_path):
    for seed, (iou, gain) in enumerate(zip(BASELINE_IOUS, IOU_GAINS, strict=True)):
        baseline = write_run(tmp_path / f"exp/base{seed}", seed, iou, trained_with=dict(files="data"))
        trained_with = dict(files=f"data and weights {seed}")
        head = write_run(tmp_path / f"exp/head{seed}", seed, iou + gain, baseline, trained_with=trained_with)
        for directory in (baseline, head):
            (directory / "settings.py").touch()
            (directory / "finished").touch()
    assert get_changes((tmp_path / "exp").rename(tmp_path / "moved")) == [pytest.approx((5, 1, 3))]
