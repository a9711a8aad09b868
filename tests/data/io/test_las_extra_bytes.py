import struct

import laspy
import numpy as np
import pytest
from support.files import generate_scan, patch_file, write_dummy_predictions, write_las

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)
POINT_COUNT = len(SCAN.coord)
DESCRIPTOR_START, DESCRIPTOR_SIZE = 375 + 54, 192  # in a LAS 1.4 file whose first record is Extra Bytes
TYPE, OPTIONS, NAME, NO_DATA, MIN, MAX, SCALE, OFFSET = (DESCRIPTOR_START + n for n in (2, 3, 4, 40, 64, 88, 112, 136))


def write_extra_fields(path, **fields):
    las = laspy.read(write_las(path, *SCAN))
    las.add_extra_dims([laspy.ExtraBytesParams(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        las[name] = np.resize(values, POINT_COUNT)
    las.write(path)
    return path


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
def test_declared_limits_are_kept_and_those_of_predictions_are_exact(tmp_path, name):
    path = write_extra_fields(tmp_path / "a.las", amplitude=np.array([5, 1, 9], "i2"))
    patch_file(patch_file(path, MIN, "<q", -100), MAX, "<q", 100)
    prediction, confidence = np.resize([3, -2, 40], POINT_COUNT), np.resize([0.5, 0.25, 0.75], POINT_COUNT)
    open_point_cloud(path).write_predictions(tmp_path / name, prediction, confidence, False)
    descriptor = slice(DESCRIPTOR_START, DESCRIPTOR_START + DESCRIPTOR_SIZE)
    assert path.read_bytes()[descriptor] in (tmp_path / name).read_bytes()
    descriptors = laspy.read(tmp_path / name).vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert [(item.min[0], item.max[0]) for item in descriptors] == [(-100, 100), (-2, 40), (0.25, 0.75)]


@pytest.mark.parametrize(
    ("dtype", "struct_format", "no_data"),
    [("u1", "<Q", 255), ("u2", "<Q", 0), ("i2", "<q", 9999), ("u4", "<Q", 2**32 - 1), ("f4", "<d", 9999.9)],
)
def test_no_data_label_is_unlabelled(tmp_path, dtype, struct_format, no_data):
    path = write_extra_fields(tmp_path / "a.las", label=np.array([2, no_data, 6], dtype))
    patch_file(patch_file(path, OPTIONS, "B", 1), NO_DATA, struct_format, no_data)
    assert open_point_cloud(path).read_labels("label")[:3].tolist() == [2, -1, 6]


@pytest.mark.parametrize(("options", "expected"), [(0, [2, 4]), (8, [1, 2]), (16, [12, 14]), (25, [11, -1])])
def test_options_select_scale_offset_and_no_data(tmp_path, options, expected):
    path = patch_file(write_extra_fields(tmp_path / "a.las", label=np.array([2, 4], "u1")), OPTIONS, "B", options)
    for offset, struct_format, value in [(NO_DATA, "<Q", 4), (SCALE, "<d", 0.5), (OFFSET, "<d", 10)]:
        patch_file(path, offset, struct_format, value)
    assert open_point_cloud(path).read_labels("label")[:2].tolist() == expected


@pytest.mark.parametrize(
    ("stored_name", "name"),
    [(b"cat\xe9gorie", "catégorie"), ("catégorie".encode(), "catégorie"), (b"classification", "classification_2")],
)
def test_non_ascii_or_repeated_name_is_read_and_copied(tmp_path, stored_name, name):
    path = patch_file(write_extra_fields(tmp_path / "a.las", a=np.array([3, 4], "u1")), NAME, "32s", stored_name)
    write_dummy_predictions(path, tmp_path / "out.las")
    assert open_point_cloud(tmp_path / "out.las").read_labels(name)[:2].tolist() == [3, 4]
    assert (tmp_path / "out.las").read_bytes()[NAME : NAME + 32] == struct.pack("32s", stored_name)


def test_untyped_bytes_have_no_scale_or_no_data(tmp_path):
    path = write_extra_fields(tmp_path / "a.las", a=np.array([0x0201], "u8"), label=np.array([5], "u1"))
    file = open_point_cloud(patch_file(path, TYPE, "BB", 0, 8))  # a size of 8 is also the scale bit
    assert (file.read_field("a")[0].tolist(), file.read_labels("label")[0]) == ([1, 2, 0, 0, 0, 0, 0, 0], 5)


def test_undescribed_bytes_get_descriptors(tmp_path):
    path = patch_file(write_extra_fields(tmp_path / "a.las", a=np.array([0x0201], "u2")), TYPE, "B", 1)
    write_dummy_predictions(path, tmp_path / "out.las")
    output = laspy.read(tmp_path / "out.las")
    assert (output.a[1], output.undescribed_byte_0[1], output.prediction[1]) == (1, 2, 1)


@pytest.mark.parametrize(("data_type", "message"), [(10, "describe 8 bytes per point, but"), (31, "from 0 to 30")])
def test_invalid_descriptor_is_rejected(tmp_path, data_type, message):
    path = patch_file(write_extra_fields(tmp_path / "a.las", a=np.zeros(1, "u1")), TYPE, "B", data_type)
    with pytest.raises(InputError, match=message):
        open_point_cloud(path)


def test_full_extra_bytes_record_is_rejected_before_the_write(tmp_path):
    path = write_extra_fields(tmp_path / "a.las", **{f"field_{index}": np.zeros(1, "u1") for index in range(340)})
    with pytest.raises(InputError, match="340 Extra Bytes fields"):
        open_point_cloud(path).check_output_format(tmp_path / "out.las")
