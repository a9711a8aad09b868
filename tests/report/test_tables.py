import pytest
from support.formats import FORMAT_1
from support.processes import run_cli, run_python
from support.run_directories import BASELINE_IOUS, CLASS_NAMES, write_standalone_run

from retrofpn_plugin.cli import TOOLS_EXTRA_MODULES
from retrofpn_plugin.report.estimates import Estimate
from retrofpn_plugin.report.tables import build_terminal_tables, format_change
from retrofpn_plugin.workflows.report import write_report


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (Estimate(5, 1, 3), "+5.0 points over 3 paired seeds, 95% interval +2.5 to +7.5: a gain"),
        (Estimate(-5, 1, 3), "-5.0 points over 3 paired seeds, 95% interval -7.5 to -2.5: a loss"),
        (Estimate(1, 1, 3), "95% interval -1.5 to +3.5: too few seeds to tell this from no change"),
        (Estimate(5, 0.01, 2), "+5.0 points over 2 paired seeds: too few seeds to tell (use 3 or more)"),
    ],
)
def test_format_change(change, expected):
    assert format_change(change).endswith(expected)


def test_command_warns_of_too_few_seeds(runs_directory):
    stdout = run_cli("report", runs_directory / "head2", runs_directory / "z<b>0", COLUMNS="200").stdout
    for expected in ("too few seeds", "Validation", "last checkpoint", "Peak memory", CLASS_NAMES[1]):
        assert expected in stdout


def test_command_prints_one_row_per_group_for_many_groups(runs_directory):
    for seed, iou in enumerate(BASELINE_IOUS):
        write_standalone_run(runs_directory / f"ii{seed}", seed, iou + 0.02, dict(attention=False))
        write_standalone_run(runs_directory / f"vi{seed}", seed, iou - 0.02, dict(hierarchical=False))
    stdout = run_cli("report", runs_directory, "--classes", CLASS_NAMES[0], COLUMNS="100").stdout
    rows = [[cell.strip() for cell in line.split("│")[1:4]] for line in stdout.splitlines() if "│" in line]
    assert rows == [
        ["Baseline, n = 3", "40.0 ± 10.0", ""],
        ["Retro-FPN, n = 3", "45.0 ± 11.0", "+5.0 ± 1.0"],
        ["Retro-FPN (attention=False), n = 3", "42.0 ± 10.0", "+2.0 ± 0.0"],
        ["Retro-FPN (hierarchical=False), n = 3", "38.0 ± 10.0", "-2.0 ± 0.0"],
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("classifier", ["Test (one pass)", "Test (voting)", "Cost"]), ("host", ["Test (the host's tester)", "Cost"])],
)
def test_terminal_shows_every_score_table_only_for_classification(name, expected):
    tables = build_terminal_tables(write_report([FORMAT_1 / name], None, None))
    assert [table.title.partition(" on ")[0] for table in tables] == expected


@pytest.mark.parametrize("name", ["host", "demo"])
def test_command_imports_neither_torch_nor_the_optional_extra(name):
    blocked_modules = ["torch", "pointcept", *TOOLS_EXTRA_MODULES]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import retrofpn_plugin.cli as c; c.main()"
    )
    assert "mIoU" in run_python("-c", code, "report", FORMAT_1 / name).stdout
