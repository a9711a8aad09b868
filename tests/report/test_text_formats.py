import csv
import json

import pytest
from support.run_directories import CLASS_NAMES

from retrofpn_plugin import InputError
from retrofpn_plugin.workflows.report import write_report

EXPECTED_FIGURE = dict(
    group="score",
    name="mIoU of 1 classes",
    arm="Retro-FPN",
    mean=45,
    spread=11,
    seeds=3,
    change=5,
    change_low=2.515862,
    change_high=7.484138,
    paired_seeds=3,
    stage="validation",
    protocol="one pass",
    data="scenes",
    checkpoint="last",
    reference="Baseline",
)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_json_and_csv_have_the_documented_fields_and_the_same_values(runs_directory, tmp_path):
    for suffix in ("json", "csv"):
        write_report([runs_directory], tmp_path / f"report.{suffix}", CLASS_NAMES[:1])
    report, rows = json.loads((tmp_path / "report.json").read_text()), read_csv(tmp_path / "report.csv")
    assert list(report) == ["runs", "findings", "figures"]
    assert report["runs"]["Retro-FPN"][0] == dict(folder=str(runs_directory / "head0"), seed=2)
    assert report["figures"][1] == pytest.approx(EXPECTED_FIGURE)
    costs = [figure["mean"] for figure in report["figures"] if (figure["group"], figure["arm"]) == ("cost", "Baseline")]
    assert costs == pytest.approx([0.001, 100, 200, 100])
    assert list(rows[1].items()) == [(key, str(report["figures"][1][key])) for key in EXPECTED_FIGURE]
    assert len(rows) == len(report["figures"]) == 12


def test_class_names_are_escaped_in_each_format(runs_directory, tmp_path):
    for suffix in ("csv", "md", "json", "html"):
        write_report([runs_directory], tmp_path / f"report.{suffix}", None)
    assert "'=1+1" in {row["name"] for row in read_csv(tmp_path / "report.csv")}
    assert "<img" not in (tmp_path / "report.md").read_text().replace("\\<", "")
    figures = json.loads((tmp_path / "report.json").read_text())["figures"]
    assert CLASS_NAMES[1] in {figure["name"] for figure in figures}
    assert "<img src=x" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "user_text"), [("r.html", "<!doctype html>"), ("r.md", "\n# Notes"), ("r.csv", "a,b"), ("r.json", "{}")]
)
def test_report_overwrites_only_a_report(runs_directory, tmp_path, name, user_text):
    for classes in (None, CLASS_NAMES[:1]):
        write_report([runs_directory], tmp_path / name, classes)
    assert "of 1 classes" in (tmp_path / name).read_text()
    (tmp_path / name).write_text(user_text)
    with pytest.raises(InputError, match="is not a report"):
        write_report([runs_directory], tmp_path / name, None)
    assert (tmp_path / name).read_text() == user_text
