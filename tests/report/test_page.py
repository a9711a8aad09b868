import html
import os
import re
import shutil
import subprocess

import pytest
from support.run_directories import CLASS_NAMES

from retrofpn_plugin.report.scene_views import build_scene_views
from retrofpn_plugin.workflows.report import write_report


def test_scene_views_show_truth_predictions_errors_and_levels(runs_directory):
    _, colourings = build_scene_views(write_report([runs_directory], None, None))
    assert [(colouring.name, colouring.values[:3]) for colouring in colourings] == [
        ("Truth", [0, 1, 2]),
        ("Baseline", [0, 0, 1]),
        ("Baseline: errors", [-1, 0, 0]),
        ("Retro-FPN", [0, 0, 1]),
        ("Retro-FPN: errors", [-1, 0, 0]),
        ("Retro-FPN: level 1, coarsest", [0, 0, 1]),
    ]


def test_page_renders_without_a_network(runs_directory, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    write_report([runs_directory], tmp_path / "report.html", None)
    flags = ["--headless", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--enable-unsafe-swiftshader"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page = re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL)
    assert "<title>Baseline against Retro-FPN</title>" in page
    assert html.escape(CLASS_NAMES[1], quote=False) in page
    assert page.count('class="legendtext"') == 3  # the baseline's loss and the head's two levels
    assert page.count("Retro-FPN: level 1, coarsest</option>") == 3
    assert page.count('id="scene"') == 3
    assert "WebGL is not supported" not in page
