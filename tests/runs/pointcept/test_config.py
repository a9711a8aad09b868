import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.runs.pointcept.config import read_config


def test_dict_calls_are_parsed(tmp_path):
    (tmp_path / "config.py").write_text("a = dict(b=[dict(c=(1, -2.5))], d=dict({'e-f': None}))")
    assert read_config(tmp_path / "config.py") == dict(a=dict(b=[dict(c=(1, -2.5))], d={"e-f": None}))


def test_code_is_rejected_and_not_executed(tmp_path, capsys):
    (tmp_path / "config.py").write_text("a = print('executed')")
    with pytest.raises(InputError, match="not a config"):
        read_config(tmp_path / "config.py")
    assert not capsys.readouterr().out
