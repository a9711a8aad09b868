import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.utils.versioned_json import read_versioned_json


def test_format_version_is_removed(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 2, "seed": 7}')
    assert read_versioned_json(tmp_path / "a.json", 2) == {"seed": 7}


@pytest.mark.parametrize("content", [b"{", b"[]", b"3", b"{}", b'{"format_version": "1"}', b"\xff"])
def test_invalid_content_is_rejected(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.json is corrupt"):
        read_versioned_json(tmp_path / "a.json", 2)
