"""Each command refuses its output before it reads an input. Here every input is missing."""

import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.cli import app


@pytest.mark.parametrize(
    "command",
    [
        "demo --data missing --out file/runs",
        "demo --task classify --data missing --out file",
        "compare missing.py --out file",
        "report missing --out file/report.md",
        "convert missing.pth --out file/model.pth",
        "compare missing.py --out new/../file/runs",
        "report missing --out new/../file/report.md",
    ],
)
def test_output_below_a_file_is_refused_first(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a directory"):
        app(command.split(), standalone_mode=False)


@pytest.mark.parametrize("name", ["directory.md", "new/../notes.md"])
def test_report_refuses_a_directory_or_a_users_file_first(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory.md").mkdir()
    (tmp_path / "notes.md").write_text("notes")
    with pytest.raises(InputError, match="is not a report"):
        app(["report", "missing", "--out", name], standalone_mode=False)
