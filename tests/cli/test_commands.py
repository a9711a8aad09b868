import sys

import numpy as np
import pytest
import torch
from support.formats import FORMAT_1
from support.processes import run_cli, run_cli_after, run_python

from retrofpn_plugin.cli import TOOLS_EXTRA_MODULES, main
from retrofpn_plugin.host import config_installation

CONFIG = "scannet/semseg-pt-v2m2-0-base-retrofpn.py"


@pytest.fixture
def checkout(tmp_path):
    """Enough of a checkout to copy files into."""
    (tmp_path / "configs/_base_").mkdir(parents=True)
    (tmp_path / "configs/_base_/default_runtime.py").touch()
    return tmp_path


def test_help_and_the_package_import_no_numerical_library():
    run_python("-c", "import sys, retrofpn_plugin.cli; assert not {'torch', 'numpy', 'numba'} & set(sys.modules)")
    assert "install-configs" in run_cli("--help").stdout


def test_a_report_of_demo_runs_needs_no_torch():
    imports = "import sys, retrofpn_plugin.report.page, retrofpn_plugin.workflows.report"
    run_python("-c", f"{imports}; assert 'torch' not in sys.modules")


def test_install_configs_adds_updates_and_keeps(checkout, monkeypatch):
    assert set(config_installation.install_configs(checkout).values()) == {"added"}
    assert set(config_installation.install_configs(checkout).values()) == {"current"}
    updated_config = checkout / "updated_config.py"
    updated_config.write_text("epoch = 1\n")
    monkeypatch.setattr(config_installation, "list_bundled_configs", lambda: {CONFIG: updated_config})
    assert config_installation.install_configs(checkout) == {CONFIG: "updated"}
    (checkout / "configs" / CONFIG).write_text("user edit")
    for _ in range(2):
        assert "you changed it" in run_cli("install-configs", checkout).stdout
    assert (checkout / "configs" / CONFIG).read_text() == "user edit"


def test_install_configs_keeps_a_file_that_it_did_not_write(checkout):
    (checkout / "configs/scannet").mkdir()
    (checkout / "configs" / CONFIG).write_text("user edit")
    assert config_installation.install_configs(checkout)[CONFIG] == "kept"


def test_an_error_is_one_line(tmp_path):
    process = run_cli("install-configs", tmp_path, check=False)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "not a Pointcept checkout" in process.stderr


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**60, dtype=torch.uint8)],
    ids=["numpy", "torch"],
)
def test_failed_allocation_is_one_line(monkeypatch, allocate):
    monkeypatch.setattr("retrofpn_plugin.workflows.predict.predict_files", lambda *_, **__: allocate())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["retrofpn", "predict", "run", "a.las", "-o", "out"])
    with pytest.raises(SystemExit, match=r"^retrofpn: predict ran out of memory\. .*--tile-points.* allocate [^\n]*$"):
        main()


@pytest.mark.parametrize(
    ("arguments", "package"),
    [
        (["demo"], "matplotlib"),
        (["prepare", "a.las", "-o", "set"], "laspy"),
        (["predict", "run", "a.ply", "-o", "out"], "plyfile"),
        (["compare", "config.py"], "plotly"),
        (["report", FORMAT_1 / "demo", "-o", "report.html"], "plotly"),
    ],
)
def test_a_command_names_its_missing_extra_before_any_work(tmp_path, arguments, package):
    process = run_cli_after(f"import sys; sys.modules[{package!r}] = None", *arguments, cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr.splitlines() == [
        f'retrofpn: {arguments[0]} needs {package}, from the extra [tools]: pip install "path/to/clone[tools]"'
    ]
    assert not list(tmp_path.iterdir())


def test_the_base_install_trains_predicts_and_reports_without_the_tools_extra():
    prelude = f"""
import sys
sys.modules.update(dict.fromkeys({TOOLS_EXTRA_MODULES!r}))
del sys.modules["jinja2"]  # torch depends on it
from retrofpn_plugin import KPFCNN, Predictor, RetroFPN, UFONet
import retrofpn_plugin.host.doctor, retrofpn_plugin.host.launcher
"""
    process = run_cli_after(prelude, "report", FORMAT_1 / "demo")
    assert (process.returncode, "mIoU" in process.stdout) == (0, True), process.stderr
