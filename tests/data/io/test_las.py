import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from support import data
from support.files import (
    assert_file_matches_scan,
    edit_las,
    generate_scan,
    patch_file,
    write_dummy_predictions,
    write_las,
)

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import las as las_module
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)


@pytest.mark.parametrize(
    ("version", "point_format"), [("1.2", 0), ("1.2", 3), ("1.3", 5), *(("1.4", index) for index in range(11))]
)
@pytest.mark.parametrize("name", ["a.las", "relevé d'été.LAZ"])
def test_round_trip_preserves_fields_and_header(tmp_path, name, version, point_format):
    input_path = write_las(tmp_path / name, *SCAN, version, point_format, crs="EPSG:32631")
    assert_file_matches_scan(input_path, SCAN, has_color=point_format in (2, 3, 5, 7, 8, 10))
    assert write_dummy_predictions(input_path, tmp_path / f"out {name}") == ["prediction", "confidence"]
    original, output = laspy.read(input_path), laspy.read(tmp_path / f"out {name}")
    for field in original.point_format.dimension_names:
        np.testing.assert_array_equal(output[field], original[field], err_msg=field)
    for attribute in ("scales", "offsets", "version", "are_points_compressed", "creation_date"):
        assert np.all(getattr(output.header, attribute) == getattr(original.header, attribute)), attribute
    assert output.header.parse_crs().to_epsg() == 32631
    np.testing.assert_array_equal(output.prediction, np.arange(len(SCAN.coord)) % 7)
    assert set(output.confidence) == {0.5}


@pytest.mark.parametrize("factor", [256, 257])
def test_16_bit_colour_and_intensity_are_rescaled(tmp_path, factor):
    path = write_las(tmp_path / "a.las", SCAN.coord, SCAN.codes, SCAN.color * factor, SCAN.intensity * 16)
    assert_file_matches_scan(path, SCAN)


def test_overwriting_classification_preserves_evlrs_and_flags(tmp_path):
    las = laspy.read(write_las(tmp_path / "a.laz", *SCAN, point_format=3))
    las.evlrs, las.withheld = VLRList([laspy.VLR("user", 7, "", b"payload")]), np.ones(len(SCAN.coord), bool)
    las.write(tmp_path / "a.laz")
    field_names = write_dummy_predictions(tmp_path / "a.laz", tmp_path / "b.las", overwrite_classification=True)
    assert field_names == ["prediction", "confidence", "classification"]
    output = laspy.read(tmp_path / "b.las")
    np.testing.assert_array_equal(output.classification, np.arange(len(SCAN.coord)) % 7)
    np.testing.assert_array_equal(output.classification, output.prediction)
    assert output.evlrs[0].record_data == b"payload"
    assert np.all(output.withheld)


def test_class_codes_must_fit_the_classification_field(tmp_path):
    file = open_point_cloud(write_las(tmp_path / "a.las", *SCAN, point_format=3))
    file.check_class_codes([0, 31])
    with pytest.raises(InputError, match=r"stores 0 to 31, .* from 2 to 32"):
        file.check_class_codes([2, 32])


def test_fields_of_three_extra_bytes_records_are_preserved(tmp_path):
    input_path = data.get_shared_path("data/ign-lidarhd/Semis_2021_0919_6424_LA93_IGN69.laz")
    assert write_dummy_predictions(input_path, tmp_path / "out.laz") == ["prediction", "confidence_2"]
    original, output = laspy.read(input_path), laspy.read(tmp_path / "out.laz")
    expected_names = ["Deviation", "confidence", "Distance", "Group", "Normal", "prediction", "confidence_2"]
    assert list(output.point_format.extra_dimension_names) == expected_names
    original_bytes, output_bytes = (las.points.array.view("u1").reshape(len(las), -1) for las in (original, output))
    assert np.array_equal(output_bytes[:, :53], original_bytes)


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_and_noise_classes_are_flagged(tmp_path, point_format):
    codes = np.full(len(SCAN.coord), 2)
    codes[[1, 2]] = 7, 18
    path = write_las(tmp_path / "a.las", *SCAN._replace(codes=codes), point_format=point_format)
    edit_las(path, withheld=np.arange(len(codes)) == 5, synthetic=np.arange(len(codes)) == 6)
    assert np.flatnonzero(open_point_cloud(path).noise).tolist() == [1, 2, 5]


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
def test_las_1_0_is_written_in_batches(tmp_path, monkeypatch, name):
    monkeypatch.setattr(las_module, "BATCH_POINTS", 100)
    path = patch_file(write_las(tmp_path / "a.las", *SCAN, "1.1", 1), 25, "B", 0)
    write_dummy_predictions(path, tmp_path / name, overwrite_classification=True)
    output = laspy.read(tmp_path / name)
    assert output.header.version == "1.0"
    np.testing.assert_array_equal(output.intensity, SCAN.intensity)
    np.testing.assert_array_equal([output.prediction, output.classification], [np.arange(len(output)) % 7] * 2)


def test_point_format_that_the_version_lacks_is_rejected_before_the_write(tmp_path):
    path = patch_file(write_las(tmp_path / "a.las", *SCAN, "1.3", 4), 25, "B", 2)
    with pytest.raises(InputError, match=r"point format 4, which its LAS version, 1\.2, does not define"):
        open_point_cloud(path).check_output_format(tmp_path / "out.las")


@pytest.mark.parametrize("point_format", [9, 10])
def test_waveforms_of_several_channels_are_written_only_uncompressed(tmp_path, point_format):
    index = np.arange(len(SCAN.coord))
    path = write_las(tmp_path / "a.las", *SCAN, point_format=point_format)
    edit_las(path, scanner_channel=index % 2, wavepacket_size=index**2)
    with pytest.raises(InputError, match=r"several scanner channels.* -o .*out\.las"):
        open_point_cloud(path).check_output_format(tmp_path / "out.laz")
    write_dummy_predictions(path, tmp_path / "out.las")
    np.testing.assert_array_equal(laspy.read(tmp_path / "out.las").wavepacket_size, index**2)


def test_zero_scale_factor_is_rejected(tmp_path):
    path = patch_file(write_las(tmp_path / "a.las", *SCAN), 147, "<d", 0)
    with pytest.raises(InputError, match="its Z scale factor is 0"):
        open_point_cloud(path).read_coordinates(None)
