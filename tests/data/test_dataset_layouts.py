"""Reading data sets in Pointcept's SemanticKITTI and default layouts."""

import shutil

import numpy as np
import pytest
from support.formats import FORMAT_1

from retrofpn_plugin import InputError
from retrofpn_plugin.data.layouts import open_dataset


@pytest.fixture
def kitti_root(tmp_path):
    # The upper 16 bits of a label are an instance id.
    files = {"velodyne/0.bin": np.eye(4, dtype="<f4"), "labels/0.label": np.uint32([252 + (9 << 16), 60, 0, 81])}
    for sequence in ("00", "08"):
        for name, values in files.items():
            path = tmp_path / "dataset/sequences" / sequence / name
            path.parent.mkdir(parents=True)
            values.tofile(path)
    return tmp_path


def test_semantic_kitti_ids_map_to_class_indices(kitti_root):
    dataset = open_dataset(kitti_root)
    assert dataset.val[0]().segment.tolist() == [0, 8, -1, 18]
    assert (dataset.class_names[8], dataset.class_codes[8]) == ("road", 40)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("velodyne/0.bin", b"x" * 17, "truncated"),
        ("velodyne/0.bin", b"", "no points"),
        ("velodyne/0.bin", np.full(16, np.nan, "<f4").tobytes(), "NaN"),
        ("labels/0.label", bytes(12), "4 points but 3 rows"),
        ("labels/0.label", np.full(4, 7, "<u4").tobytes(), "not SemanticKITTI ids"),
    ],
    ids=["truncated", "empty", "nan", "length_mismatch", "unknown_id"],
)
def test_invalid_sweep_is_rejected(kitti_root, name, content, message):
    (kitti_root / "dataset/sequences/08" / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_dataset(kitti_root).val[0]()


def test_directory_without_a_known_layout_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is not a data set"):
        open_dataset(tmp_path)


def test_label_outside_the_prepared_classes_is_rejected(tmp_path):
    root = shutil.copytree(FORMAT_1 / "set", tmp_path / "set")
    path = root / "val/val00000/segment.npy"
    np.save(path, np.full_like(np.load(path), 99))
    with pytest.raises(InputError, match="has the label 99"):
        open_dataset(root).val[0]()
