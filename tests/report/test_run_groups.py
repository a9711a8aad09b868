import json

from support.run_directories import CLASS_NAMES, write_standalone_run

from retrofpn_plugin.report.tables import build_tables
from retrofpn_plugin.workflows.report import write_report


def get_group_names(directory):
    return [group.name for group in write_report([directory], None, None).run_groups]


def get_findings(paths, classes=None):
    return build_tables(write_report(paths, None, classes))[0].findings


def test_ablation_is_named_by_all_its_options(runs_directory):
    write_standalone_run(runs_directory / "iii", 0, 0.5, dict(position=False, gate=False))
    assert "Retro-FPN (gate=False, position=False)" in get_group_names(runs_directory)
    finding = get_findings([runs_directory / "z<b>0", runs_directory / "iii"])[0]
    assert "differs also in model.retro.gate, model.retro.position" in finding


def test_backbones_are_named_by_type(tmp_path):
    for backbone in (dict(type="A", base=16), dict(type="B")):
        write_standalone_run(tmp_path / backbone["type"], 0, 0.5, None, backbone=backbone)
    assert get_group_names(tmp_path) == ["Baseline (type=A)", "Baseline (type=B)"]


def test_groups_without_a_short_distinguishing_option_are_named_by_directory(runs_directory):
    write_standalone_run(runs_directory / "wide", 0, 0.5, dict(neighbours=list(range(30))))
    assert get_group_names(runs_directory) == ["Baseline", "Retro-FPN (head0)", "Retro-FPN (wide)"]


def test_reference_of_a_baseline_is_the_next_shorter_schedule(tmp_path):
    for name, step_count, retro in [("a", 4, None), ("b", 2, {}), ("c", 1, None), ("d", 2, None)]:
        write_standalone_run(tmp_path / name, 0, step_count / 10, retro, losses=dict(loss=[1.0] * step_count))
    write_report([tmp_path], tmp_path / "report.json", None)
    figures = json.loads((tmp_path / "report.json").read_text())["figures"]
    assert {figure["arm"]: figure["reference"] for figure in figures} == {
        "Baseline (steps=1)": None,
        "Baseline (steps=2)": "Baseline (steps=1)",
        "Baseline (steps=4)": "Baseline (steps=2)",
        "Retro-FPN": "Baseline (steps=2)",
    }


def test_reference_of_a_head_is_the_baseline_with_its_schedule(runs_directory):
    losses = dict(loss=[1.0] * 9)
    write_standalone_run(runs_directory / "long head", 0, 0.91, {}, losses=losses)
    assert "which differs also in steps" in " ".join(get_findings([runs_directory]))
    write_standalone_run(runs_directory / "long baseline", 0, 0.9, None, losses=losses)
    findings = get_findings([runs_directory], CLASS_NAMES[:1])
    assert any("(steps=9) against Baseline (steps=9): +1.0 points" in finding for finding in findings)
    assert any("+5.0 points over 3" in finding for finding in findings)


def test_nested_runs_without_a_common_seed_give_the_difference_of_means(tmp_path):
    write_standalone_run(tmp_path / "a/baseline", 0, 0.3, None)
    write_standalone_run(tmp_path / "b/retrofpn", 1, 0.5, {})
    assert "+20.0 points, with no seed in common" in get_findings([tmp_path], CLASS_NAMES[:1])[0]
