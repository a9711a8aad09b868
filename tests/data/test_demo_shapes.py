"""Reading ModelNet's HDF5 and text layouts."""

import h5py
import numpy as np
import pytest

from retrofpn_plugin import InputError
from retrofpn_plugin.data.shapes import read_modelnet_hdf5, read_modelnet_text


def test_hdf5_layout_is_read_and_invalid_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match="has no ply_data_train"):
        read_modelnet_hdf5(tmp_path, "train")
    (tmp_path / "shape_names.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n")
    with h5py.File(path := tmp_path / "ply_data_train0.h5", "w") as file:
        file["data"], file["label"] = np.arange(3.0)[:, None, None] * np.ones((3, 8, 3)), np.uint8([[0], [1], [2]])
    shapes = read_modelnet_hdf5(tmp_path, "train").select_classes(["c", "a"])
    assert (shapes.points[:, 0, 0].tolist(), shapes.category.tolist()) == ([0, 2], [1, 0])
    with pytest.raises(InputError, match="no class 'd'"):
        shapes.select_classes(["d"])
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"Cannot read .*ply_data_train0.h5.*truncated"):
        read_modelnet_hdf5(tmp_path, "train")


def test_text_layout_is_read_and_invalid_files_are_rejected(tmp_path):
    (tmp_path / "modelnet40_train.txt").write_text("night_stand_0001\n")
    (tmp_path / "modelnet40_test.txt").write_text("bed_0001\n")
    (tmp_path / "night_stand").mkdir()
    (tmp_path / "night_stand/night_stand_0001.txt").write_text("1,2,3,0,0,1\n" * 4)
    shapes = read_modelnet_text(tmp_path, "train", 3)
    assert (shapes.points.shape, shapes.category.tolist(), shapes.names) == ((1, 3, 3), [1], ["bed", "night_stand"])
    with pytest.raises(InputError, match="has 4 points, and 5 are required"):
        read_modelnet_text(tmp_path, "train", 5)
    with pytest.raises(InputError, match=r"Cannot read .*bed_0001.txt"):
        read_modelnet_text(tmp_path, "test", 3)
