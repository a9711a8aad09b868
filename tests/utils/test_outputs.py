from pathlib import Path

import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.utils.outputs import check_writable_directory, check_writable_file


def test_existing_missing_and_linked_directories_pass_and_stay_unchanged(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    for name in (".", "new/nested", "new/../other", "link", "link/new"):
        check_writable_directory(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["link"]


@pytest.mark.parametrize("name", ["file", "file/new/nested", "dangling", "dangling/new"])
def test_path_through_a_file_or_dangling_link_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match=f"{name.partition('/')[0]} is not a directory"):
        check_writable_directory(tmp_path / name)


@pytest.mark.parametrize("check", [check_writable_directory, check_writable_file])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("new/../file/out", "file is not a directory"),
        ("file/../out", "file is not a directory"),
        ("x" * 300, "too long"),
        (f"new/{'x' * 300}/out", "too long"),
    ],
    ids=["file_after_absent_parent", "parent_of_a_file", "long_name", "long_parent_name"],
)
def test_unwritable_path_is_refused_without_leaving_files(tmp_path, monkeypatch, check, name, message):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    check_writable_file(Path("new/../file"))
    with pytest.raises(InputError, match=message):
        check(Path(name))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
