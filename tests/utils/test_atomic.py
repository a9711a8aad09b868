import errno
import os
import sys
from types import SimpleNamespace

import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.utils import atomic
from retrofpn_plugin.utils.atomic import (
    PENDING_DIRECTORY,
    OutputExistsError,
    publish_pending_outputs,
    refuse_existing,
    rename_to_backup,
    stage_output,
    stage_outputs,
)


@pytest.fixture(params=["hard links", "no hard links", "Windows without hard links"])
def file_system(request, monkeypatch):
    def reject_link(source, target):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def rename_as_on_windows(source, target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "File exists")
        os.replace(source, target)

    if request.param != "hard links":
        monkeypatch.setattr(atomic, "os", SimpleNamespace(**vars(os) | dict(link=reject_link)))
    if request.param.startswith("Windows") and sys.platform != "win32":
        monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
        monkeypatch.setattr(atomic.os, "rename", rename_as_on_windows)


def write_output(target, kind, while_staged=lambda: None):
    with stage_output(target) as staging_path:
        if kind == "directory":
            staging_path.mkdir()
            staging_path /= "content"
        staging_path.write_text("new")
        while_staged()


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


@pytest.mark.usefixtures("file_system")
def test_pending_output_waits_until_its_target_is_free(tmp_path):
    (tmp_path / "a.png").write_text("user")
    with pytest.raises(InputError, match="Cannot move the complete output"), stage_outputs(tmp_path) as directory:
        (directory / "a.png").write_text("new")
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    assert publish_pending_outputs(tmp_path)
    assert read_files(tmp_path) == {"a.png": "new", "b.png": "user"}
    assert not publish_pending_outputs(tmp_path)


def test_cleanup_keeps_user_directory_and_staging_directory_of_running_writer(tmp_path):
    user_file = tmp_path / ".partial-results/report.md"
    user_file.parent.mkdir()
    user_file.write_text("user")
    with stage_output(tmp_path / "report.md", overwrite=True) as outer_path:
        outer_path.write_text("outer")
        with stage_output(tmp_path / "report.md") as inner_path:
            inner_path.write_text("inner")
    assert ((tmp_path / "report.md").read_text(), user_file.read_text()) == ("outer", "user")


def test_backups_get_consecutive_suffixes(tmp_path):
    for content in ("first", "second"):
        (tmp_path / "log").write_text(content)
        rename_to_backup(tmp_path / "log")
    assert read_files(tmp_path) == {"log-1": "first", "log-2": "second"}


@pytest.mark.usefixtures("file_system")
def test_output_is_published_when_target_is_absent_or_an_empty_directory(tmp_path):
    write_output(tmp_path / "files/a", "file")
    assert read_files(tmp_path / "files") == {"a": "new"}
    (tmp_path / "empty").mkdir()
    for name in ("absent", "empty"):
        write_output(tmp_path / name, "directory")
        assert read_files(tmp_path / name) == {"content": "new"}


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("kind", ["file", "directory"])
@pytest.mark.parametrize("user_name", ["out", "out/content"])
def test_file_created_during_staging_is_not_replaced(tmp_path, kind, user_name):
    user_file = tmp_path / user_name

    def create_user_file():
        user_file.parent.mkdir(exist_ok=True)
        user_file.write_text("user")

    with pytest.raises(OutputExistsError, match="out was created while this command ran"):
        write_output(tmp_path / "out", kind, create_user_file)
    assert user_file.read_text() == "user"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("kind", ["file", "directory"])
def test_dangling_symbolic_link_is_not_replaced(tmp_path, kind):
    (tmp_path / "out").symlink_to("absent")
    with pytest.raises(OutputExistsError):
        write_output(tmp_path / "out", kind)
    assert os.readlink(tmp_path / "out") == "absent"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_pending_output_that_is_already_linked_is_completed(tmp_path):
    pending_file = tmp_path / PENDING_DIRECTORY / "a.png"
    pending_file.parent.mkdir()
    pending_file.write_text("new")
    os.link(pending_file, tmp_path / "a.png")
    assert publish_pending_outputs(tmp_path)
    assert read_files(tmp_path) == {"a.png": "new"}


def test_existing_file_is_detected_through_absent_directory(tmp_path):
    (tmp_path / "a").touch()
    refuse_existing(tmp_path / "new/../b")
    with pytest.raises(InputError, match="already exists"):
        refuse_existing(tmp_path / "new/../a")


def test_existing_directory_stays_empty_if_its_block_fails(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic.stage_directory(tmp_path) as staging_path:
        (staging_path / "a").write_text(str(1 / 0))
    assert os.listdir(tmp_path) == []


def test_check_of_output_directory_ignores_staging_and_completes_an_interrupted_save(tmp_path):
    (tmp_path / ".partial-of-a-killed-process").mkdir()
    atomic.check_output_directory(tmp_path)
    (tmp_path / PENDING_DIRECTORY / "val").mkdir(parents=True)
    with pytest.raises(InputError, match="now complete"):
        atomic.check_output_directory(tmp_path)
    assert (tmp_path / "val").is_dir()
