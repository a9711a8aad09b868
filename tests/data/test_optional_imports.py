from support.processes import run_python


def test_modules_used_in_training_do_not_import_tools_extra():
    source = """
import sys
sys.modules.update(dict.fromkeys(["laspy", "lazrs", "plyfile", "pyproj", "matplotlib", "jinja2"]))
from retrofpn_plugin.data import features, preprocessing, scenes, shapes, tiling
from retrofpn_plugin.data.layouts import default, semantic_kitti
"""
    process = run_python("-c", source, check=False)
    assert process.returncode == 0, process.stderr
