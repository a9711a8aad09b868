import struct

import laspy
import numpy as np
import pytest
from support.files import assert_file_matches_scan, generate_scan, patch_file, write_dummy_predictions, write_las

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)
LASZIP_DATA_START = 227 + 54  # in a LAS 1.2 file without other records


def write_laz(path, scan=SCAN):
    """Return the content of a new file, and the offsets of its points and of its chunk table."""
    content = write_las(path, *scan, "1.2", 3).read_bytes()
    (points_start,) = struct.unpack_from("<I", content, 96)
    return content, points_start, struct.unpack_from("<q", content, points_start)[0]


@pytest.mark.parametrize("chunk_size", [0, 100, 2**32 - 1])
def test_unchunked_file_of_early_laszip_is_read(tmp_path, chunk_size):
    path = tmp_path / "a.laz"
    content, points_start, table_start = write_laz(path)
    path.write_bytes(content[:points_start] + content[points_start + 8 : table_start])
    patch_file(patch_file(path, LASZIP_DATA_START, "<H", 1), LASZIP_DATA_START + 12, "<I", chunk_size)
    write_dummy_predictions(path, tmp_path / "out.laz")
    assert_file_matches_scan(tmp_path / "out.laz", SCAN)


def test_chunk_table_offset_at_the_end_of_the_file_is_used(tmp_path):
    content, points_start, table_start = write_laz(tmp_path / "a.laz")
    (tmp_path / "a.laz").write_bytes(content + struct.pack("<q", table_start))
    assert_file_matches_scan(patch_file(tmp_path / "a.laz", points_start, "<q", -1), SCAN)


def test_chunk_size_far_above_the_point_count_is_not_allocated(tmp_path):
    write_laz(tmp_path / "a.laz")
    assert_file_matches_scan(patch_file(tmp_path / "a.laz", LASZIP_DATA_START + 12, "<I", 2**32 - 2), SCAN)


def test_points_are_not_decoded_from_the_bytes_after_the_last_chunk(tmp_path):
    content, _, _ = write_laz(tmp_path / "a.laz")
    (tmp_path / "a.laz").write_bytes(content + bytes(100))
    with pytest.raises(InputError, match="fewer points"):
        open_point_cloud(patch_file(tmp_path / "a.laz", 107, "<I", len(SCAN.coord) + 1))


def test_corrupt_chunk_count_is_rejected(tmp_path):
    _, _, table_start = write_laz(tmp_path / "a.laz")
    with pytest.raises(InputError, match="chunk table does not match"):
        open_point_cloud(patch_file(tmp_path / "a.laz", table_start + 4, "<I", 2**32 - 1))


def test_all_chunks_are_read_and_must_be_declared(tmp_path):
    scan = SCAN._make(values[np.arange(50_001) % len(values)] for values in SCAN)
    write_laz(tmp_path / "a.laz", scan)
    assert_file_matches_scan(tmp_path / "a.laz", scan)
    with pytest.raises(InputError, match="declares 50,000 points, but its LAZ chunks contain 50,001 to 100,000"):
        open_point_cloud(patch_file(tmp_path / "a.laz", 107, "<I", 50_000))


@pytest.mark.parametrize("point_format", [4, 5])
def test_wave_packet_item_has_the_version_that_laszip_accepts(tmp_path, point_format):
    write_dummy_predictions(write_las(tmp_path / "a.las", *SCAN, "1.3", point_format), tmp_path / "out.laz")
    with laspy.open(tmp_path / "out.laz") as reader:
        laszip_record = reader.header.vlrs.get("LasZipVlr")[0].record_data
    assert struct.unpack("<3H", laszip_record[-12:-6]) == (9, 29, 1)
