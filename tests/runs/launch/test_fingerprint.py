import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import retrofpn_plugin
from retrofpn_plugin import InputError
from retrofpn_plugin.runs.launch import fingerprint

DATA_CONFIG = dict(train=dict(datasets=[dict(data_root="data", split=("scenes.json",), la_file="labels/20")]))


def create_files(root, *names):
    for path in map(root.joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")


def rewrite_with_same_signature(path):
    status = path.stat()
    path.write_text("new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "is_input"),
    [
        ("data/scene/coord.npy", True),
        ("data/scene.pth", True),
        ("data/scenes.json", True),
        ("labels/20", True),
        ("data/notes.txt", False),
        ("data/._coord.npy", False),
        ("data/run/result/scene_pred.npy", False),
        ("data/demo/view.npz", False),
    ],
)
def test_data_fingerprint_changes_only_with_the_content_of_an_input_file(tmp_path, name, is_input):
    create_files(tmp_path, "data/train.log", "data/run/train.log", "data/demo/run.json", name)
    original = fingerprint.compute_data_fingerprint(tmp_path, DATA_CONFIG)
    os.utime(tmp_path / name, (0, 0))
    assert fingerprint.compute_data_fingerprint(tmp_path, DATA_CONFIG) == original
    rewrite_with_same_signature(tmp_path / name)
    assert (fingerprint.compute_data_fingerprint(tmp_path, DATA_CONFIG) != original) == is_input


def test_large_input_is_identified_by_its_modification_time(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_CONTENT_BYTES", 2)
    create_files(tmp_path, "start.pth")
    original = fingerprint.compute_weight_fingerprint(tmp_path, "start.pth")
    os.utime(tmp_path / "start.pth", (0, 0))
    assert fingerprint.compute_weight_fingerprint(tmp_path, "start.pth") != original
    with pytest.raises(InputError, match=r"other\.pth, which does not exist"):
        fingerprint.compute_weight_fingerprint(tmp_path, "other.pth")


@pytest.mark.parametrize("name", ["plugin/retro/head.py", "pointcept/models/default.py", "tools/train.py", "user.py"])
def test_code_fingerprint_changes_with_any_source_file(tmp_path, monkeypatch, name):
    create_files(tmp_path, name, "user.py")
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", tmp_path / "plugin")
    monkeypatch.setitem(sys.modules, "user", SimpleNamespace(__file__=tmp_path / "user.py"))
    original = fingerprint.compute_code_fingerprint(tmp_path, ["retrofpn_plugin", "user"])
    rewrite_with_same_signature(tmp_path / name)
    assert fingerprint.compute_code_fingerprint(tmp_path, ["retrofpn_plugin", "user"]) != original


def test_code_fingerprint_covers_the_imported_package():
    assert Path(retrofpn_plugin.__file__).parent == fingerprint._PACKAGE_DIRECTORY
