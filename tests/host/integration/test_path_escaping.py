import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.formats import FORMAT_1

from retrofpn_plugin.host.comparison_configs import resolve_comparison_config
from retrofpn_plugin.runs.pointcept.config import read_config


@settings(max_examples=15)
@given(st.text("\\'\"\nU é[]{}", max_size=8))
@example("C:\\Users\\new")
def test_saved_config_preserves_any_string(tmp_path, text):
    import pointcept.datasets  # noqa: F401  (importing it installs the escaping)
    from pointcept.utils.config import Config

    variables = dict(path=text, data=dict(root=text, names=[text], steps=[dict(key=text)], pair=(dict(key=text), 1)))
    (path := tmp_path / "config.py").touch()
    Config(variables, filename=str(path)).dump(str(path))
    assert read_config(path) == variables


def test_failed_dump_keeps_the_previous_config(tmp_path):
    cfg = resolve_comparison_config(FORMAT_1 / "set/baseline.py", False, 0, [])
    cfg.unprintable = object()
    (path := tmp_path / "config.py").write_text("seed = 0")
    with pytest.raises(Exception, match="invalid syntax"):
        cfg.dump(str(path))
    assert path.read_text() == "seed = 0"


def test_data_set_is_found_in_a_directory_with_special_characters(tmp_path):
    from pointcept.datasets import build_dataset

    root = shutil.copytree(FORMAT_1 / "set", tmp_path / "scans [2024]" / 'it\'s "a\\new" *set?')
    cfg = resolve_comparison_config(root / "baseline.py", False, 0, [])
    assert sorted(build_dataset(cfg.data.val).data_list) == [str(root / f"val/val0000{index}") for index in range(2)]
