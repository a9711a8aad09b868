import re
import struct

import numpy as np
import pytest
from plyfile import PlyData, PlyElement
from support.files import (
    MAP_ORIGIN,
    assert_file_matches_scan,
    create_ply_fields,
    generate_scan,
    write_dummy_predictions,
    write_ply,
)

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)


@pytest.mark.parametrize("label_field", ["label", "Class", "CLASSIFICATION", "scalar_Label", "scalar_Classification"])
@pytest.mark.parametrize("options", [dict(text=True), dict(byte_order="<"), dict(byte_order=">")])
def test_round_trip_preserves_fields_faces_and_comments(tmp_path, label_field, options):
    faces = PlyElement.describe(np.array([([0, 1, 2],)], [("vertex_indices", "i4", (3,))]), "face")
    fields = create_ply_fields(*SCAN, label_field) | dict(Confidence=SCAN.intensity.astype("u2"))
    path = write_ply(tmp_path / "é a.PLY", fields, faces, comments=["user comment"], **options)
    assert_file_matches_scan(path, SCAN)
    assert write_dummy_predictions(path, tmp_path / "out.ply") == ["prediction", "confidence_2"]
    output = PlyData.read(tmp_path / "out.ply")
    for name, values in (fields | dict(prediction=np.arange(len(SCAN.coord)) % 7, confidence_2=0.5)).items():
        np.testing.assert_array_equal(output["vertex"][name], values, err_msg=name)
    assert output["face"][0][0].tolist() == [0, 1, 2]
    assert (output.comments, output.text) == (["user comment"], "text" in options)
    assert output.byte_order == options.get("byte_order", "=")


def test_float_colour_in_unit_range_is_rescaled(tmp_path):
    fields = create_ply_fields(*SCAN._replace(coord=(SCAN.coord - MAP_ORIGIN).astype("f4")))
    fields |= {name: (fields[name] / 255).astype("f4") for name in ("red", "green", "blue")}
    file = open_point_cloud(write_ply(tmp_path / "a.ply", fields))
    np.testing.assert_allclose(file.read_coordinates(None), SCAN.coord - MAP_ORIGIN, atol=1e-5)
    np.testing.assert_array_equal(file.read_asset("color"), SCAN.color)


HEADER = """ply
format {format_name} 1.0
comment 100%25 relevé
obj_info relevé à Orléans
element camera 1
property list uchar float pose:x
element vertex 2
comment after an element
property float x
property float y
property uchar scalar_Densité
property list uchar short neighbours
property float z
{added_lines}element face 1
property list uchar int vertex_indices
end_header
"""
# The struct format and the values of each row.
ROWS = [("Bf", 1, 0.5), ("ffBBhf", 1.5, 2.0, 2, 1, 1, 3.0), ("ffBB2hf", 4.0, 5.0, 9, 2, 0, 1, 6.0), ("B3i", 3, 0, 1, 0)]
FORMAT_NAMES = ["ascii", "binary_little_endian", "binary_big_endian"]


def create_ply(format_name, newline="\n", encoding="utf-8", has_predictions=False):
    rows, added_lines = list(ROWS), "property int prediction\nproperty float confidence\n" * has_predictions
    if has_predictions:
        rows[1:3] = [(row[0] + "if", *row[1:], index, 0.5) for index, row in enumerate(rows[1:3])]
    header = HEADER.format(format_name=format_name, added_lines=added_lines).replace("\n", newline).encode(encoding)
    if format_name == "ascii":
        return header + "".join(" ".join(map(str, row[1:])) + newline for row in rows).encode()
    byte_order = "<" if "little" in format_name else ">"
    return header + b"".join(struct.pack(byte_order + row[0], *row[1:]) for row in rows)


def assert_ply_round_trip(tmp_path, content, expected_output):
    (tmp_path / "a.ply").write_bytes(content)
    file = open_point_cloud(tmp_path / "a.ply")
    assert file.read_coordinates(None).tolist() == [[1.5, 2, 3], [4, 5, 6]]
    assert file.read_labels("densité").tolist() == [2, 9]
    write_dummy_predictions(tmp_path / "a.ply", tmp_path / "out.ply")
    assert (tmp_path / "out.ply").read_bytes() == expected_output


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "latin-1"), ("\r", "utf-8")])
def test_output_keeps_all_elements_and_non_ascii_text(tmp_path, format_name, newline, encoding):
    expected_output = create_ply(format_name.replace("big", "little"), "\n", encoding, has_predictions=True)
    assert_ply_round_trip(tmp_path, create_ply(format_name, newline, encoding), expected_output)


IRREGULARITIES = {
    "byte order mark": lambda content: b"\xef\xbb\xbf" + content,
    "space after ply": lambda content: content.replace(b"ply\n", b"ply \n"),
    "space after end_header": lambda content: content.replace(b"end_header\n", b"end_header \t\n"),
    "blank line in header": lambda content: content.replace(b"element face", b"\nelement face"),
    "blank line after header": lambda content: content.replace(b"end_header\n", b"end_header\n\n"),
    "late obj_info": lambda content: re.sub(rb"(obj_info.*\n)(element camera 1\n)", rb"\2\1", content),
    "blank line at end": lambda content: content + b"\r\n",
}


@pytest.mark.parametrize("format_name", FORMAT_NAMES[:2])
@pytest.mark.parametrize("irregularity", IRREGULARITIES)
def test_irregular_file_gives_the_output_of_a_regular_one(tmp_path, format_name, irregularity):
    content = IRREGULARITIES[irregularity](create_ply(format_name))
    assert_ply_round_trip(tmp_path, content, create_ply(format_name, has_predictions=True))


@pytest.mark.parametrize("integer", [b"2.0", b"2.000000e+00"])
def test_integer_with_a_decimal_point_is_accepted(tmp_path, integer):
    content = create_ply("ascii").replace(b" 2 1 1 3.0\n", b"\t%b  1 1 3.0 \n\n" % integer)
    assert_ply_round_trip(tmp_path, content, create_ply("ascii", has_predictions=True))


def test_ascii_coordinates_keep_more_precision_than_their_declared_type(tmp_path):
    (tmp_path / "a.ply").write_bytes(create_ply("ascii").replace(b"4.0 5.0", b"500000.123 5000000.456"))
    write_dummy_predictions(tmp_path / "a.ply", tmp_path / "out.ply")
    assert open_point_cloud(tmp_path / "out.ply").read_coordinates(None)[1].tolist() == [500000.123, 5000000.456, 6]


@pytest.mark.parametrize("text", [True, False])
def test_punctuation_in_a_name_and_elements_without_rows_are_preserved(tmp_path, text):
    path = write_ply(tmp_path / "a.ply", {"time": np.array([3, 4], "u1")}, text=text)
    empty_elements = b"element face 0\nelement edge 0\nproperty int index\nend_header"
    path.write_bytes(path.read_bytes().replace(b"end_header", empty_elements).replace(b"time", b"time:(%41)"))
    open_point_cloud(path).write_predictions(tmp_path / "out.ply", np.arange(2), np.ones(2), False)
    assert PlyData.read(tmp_path / "out.ply")["vertex"]["time:(%41)"].tolist() == [3, 4]
    assert empty_elements in (tmp_path / "out.ply").read_bytes()


@pytest.mark.parametrize(("row", "message"), [(b"3,5 4", "'3,5' to float64"), (b"3", "2 columns but 1 were found")])
def test_error_names_the_invalid_scalar_row(tmp_path, row, message):
    path = write_ply(tmp_path / "a.ply", dict(x=[1.0, 3], y=[2.0, 4]), text=True)
    path.write_bytes(path.read_bytes().replace(b"3 4", row))
    with pytest.raises(InputError, match=f"invalid vertex row: .*{message}"):
        open_point_cloud(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"4.0 5.0", b"4,0 5,0", "row 1: property 'x': malformed input"),
        (b"1 6.0", b"1", "row 1: property 'z': early end-of-line"),
        (b"1 3.0", b"1 3.0 7", "row 0: expected end-of-line"),
        (b"float y", b"real y", "invalid line, 'property real y'"),
        (b"float y", b"float x", "two properties with same name"),
        (b"face 1", b"face -2", "an element with -2 rows"),
        (b"vertex 2", b"point 2", "vertex element is absent or empty"),
        (b"format ascii 1.0\n", b"", "expected one of {format"),
    ],
)
def test_error_names_the_invalid_line(tmp_path, old, new, message):
    (tmp_path / "a.ply").write_bytes(create_ply("ascii").replace(old, new))
    with pytest.raises(InputError, match=message):
        open_point_cloud(tmp_path / "a.ply")


def test_binary_data_can_start_with_a_line_ending(tmp_path):
    path = write_ply(tmp_path / "a.ply", dict(label=np.array([10, 3], "u1")))
    assert open_point_cloud(path).read_labels(None).tolist() == [10, 3]
    path.write_bytes(path.read_bytes() + b"\n")  # or a blank line, followed by the labels 3 and 10
    with pytest.raises(InputError, match="surplus line ending"):
        open_point_cloud(path)


def test_nan_as_msvc_prints_it_is_unlabelled(tmp_path):
    path = write_ply(tmp_path / "a.ply", dict(scalar_Label=np.float32([2, np.nan])), text=True)
    path.write_bytes(path.read_bytes().replace(b"nan", b"-nan(ind)"))
    assert open_point_cloud(path).read_labels(None).tolist() == [2, -1]
