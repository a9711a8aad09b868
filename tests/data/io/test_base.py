import numpy as np
import pytest
from support.files import create_ply_fields, generate_scan, write_ply

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)


@pytest.fixture
def file_with_two_label_fields(tmp_path):
    fields = create_ply_fields(*SCAN) | {"class": SCAN.codes.astype("u1") + 1}
    return open_point_cloud(write_ply(tmp_path / "a.ply", fields))


def test_label_field_is_selected_by_name(file_with_two_label_fields):
    np.testing.assert_array_equal(file_with_two_label_fields.read_labels("class"), SCAN.codes + 1)


@pytest.mark.parametrize(
    ("label_field", "message"),
    [(None, "label and class. Select one with --label"), ("kind", "no field kind"), ("z", "32-bit integer")],
)
def test_ambiguous_missing_or_fractional_labels_are_rejected(file_with_two_label_fields, label_field, message):
    with pytest.raises(InputError, match=message):
        file_with_two_label_fields.read_labels(label_field)


def test_nan_coordinates_are_rejected(tmp_path):
    fields = create_ply_fields(*SCAN._replace(coord=SCAN.coord.copy()))
    fields["y"][:2] = np.nan
    with pytest.raises(InputError, match="2 points with NaN"):
        open_point_cloud(write_ply(tmp_path / "a.ply", fields)).read_coordinates(None)


def open_colors(tmp_path, color):
    return open_point_cloud(write_ply(tmp_path / "a.ply", dict(zip(("red", "green", "blue"), color.T, strict=True))))


@pytest.mark.parametrize(
    ("factor", "dtype", "outlier", "expected_outlier"),
    [
        (1 / 255, "f4", 1.0000001, 255),
        (1 / 255, "f4", 40, 255),
        (1 / 255, "f8", -0.01, 0),
        (1, "f4", 255.5, 255),
        (1, "u2", 256, 255),
        (1, "u2", 65535, 255),
        (257, "f4", 65600, 255),
    ],
)
def test_one_outlier_does_not_change_the_colour_range(tmp_path, factor, dtype, outlier, expected_outlier):
    color, expected = (SCAN.color * factor).astype(dtype), SCAN.color.copy()
    color[0, 0], expected[0, 0] = outlier, expected_outlier
    np.testing.assert_array_equal(open_colors(tmp_path, color).read_asset("color"), expected)


def test_16_bit_colour_is_recognised_when_most_points_are_black(tmp_path):
    expected = np.zeros((1000, 3))
    expected[0] = 10, 100, 200
    np.testing.assert_array_equal(open_colors(tmp_path, (expected * 256).astype("u2")).read_asset("color"), expected)


@pytest.mark.parametrize("factor", [256, 257])
def test_dark_16_bit_colour_is_not_read_as_8_bit(tmp_path, factor):
    expected = SCAN.color // 128
    color = (expected * factor).astype("u2")
    np.testing.assert_array_equal(open_colors(tmp_path, color).read_asset("color"), expected)


def test_8_bit_colour_is_recognised_when_many_values_were_rounded_to_256(tmp_path):
    color = (SCAN.color * 2).clip(max=256).astype("u2")
    np.testing.assert_array_equal(open_colors(tmp_path, color).read_asset("color"), color.clip(max=255))


def test_missing_values_are_replaced(tmp_path):
    fields = dict(nx=[np.nan, 1, 0, 0], ny=[1.0, 0, 1, 0], nz=[0.0, 0, 0, 1], scalar_Label=[2, np.nan, 0, 6])
    fields |= dict(intensity=[1, 2, np.nan, 9]) | dict.fromkeys("rgb", np.full(4, np.nan))
    file = open_point_cloud(write_ply(tmp_path / "a.ply", fields))
    assert file.read_asset("normal").tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert file.read_asset("strength").tolist() == [[1], [2], [2], [9]]
    assert file.read_asset("color") is None
    assert file.read_labels(None).tolist() == [2, -1, 0, 6]
    assert file.noise.tolist() == [False] * 4
    assert np.isnan(file.read_field("nx")[0])  # as the output needs
