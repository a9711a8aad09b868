import struct

import laspy
import numpy as np
import pytest
from support.files import (
    assert_file_matches_scan,
    edit_las,
    generate_scan,
    patch_file,
    write_dummy_predictions,
    write_las,
)

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)


def pack_record(user_id, record_id, data, size_format="H"):
    """Return a VLR, or with size_format "Q" an EVLR, that has a reserved value and text after a terminator."""
    return struct.pack(f"<H16sH{size_format}32s", 0xAABB, user_id, record_id, len(data), b"Relev\xe9\0old") + data


def read_integer(content, offset, size):
    return int.from_bytes(content[offset : offset + size], "little")


LOOKUP_NAMES = struct.pack("B15sB15s", 6, "Bâti".encode(), 3, b"Low_Veg-1 (a)")
VLRS = pack_record(b"LASF_Spec", 0, LOOKUP_NAMES) + pack_record(b"soci\xe9t\xe9 16 bytes", 1, b"\xff\0")
PADDING = b"\xdd\xccuser data"
WAVEFORMS = pack_record(b"LASF_Spec", 65535, bytes(range(256)), "Q")
USER_EVLR = pack_record(b"user", 7, b"payload", "Q")


def write_irregular_las(path, version):
    """Write a file with every optional part, and with header values that a library would recompute."""
    content = write_las(path, *SCAN, version, 4).read_bytes()
    header_size = read_integer(content, 94, 2)
    prefix = content[:header_size] + b"header extension" + VLRS + PADDING
    body = prefix + content[header_size:]
    path.write_bytes(body + USER_EVLR * (version == "1.4") + WAVEFORMS + b"end")
    patch_file(path, 26, "32s", "Système\0old".encode("latin-1"))
    patch_file(path, 90, "<HHHII", 0, 0, header_size + 16, len(prefix), 2)  # no date
    patch_file(path, 179, "<d", 1e9)  # maximum x
    if version == "1.4":
        return patch_file(path, 227, "<QQI", len(body) + len(USER_EVLR), len(body), 2)
    return patch_file(path, 227, "<Q", len(body))


@pytest.mark.parametrize("version", ["1.3", "1.4"])
@pytest.mark.parametrize("names", [["b.las"], ["b.laz"], ["b.laz", "c.laz", "d.las"]])
def test_header_records_padding_and_waveforms_are_copied(tmp_path, version, names):
    path = write_irregular_las(tmp_path / "a.las", version)
    original = path.read_bytes()
    for name in names:
        write_dummy_predictions(path, tmp_path / name)
        path = tmp_path / name
    output, header_size = path.read_bytes(), read_integer(original, 94, 2)
    for start, end in [(0, 96), (107, 227), (247 if version == "1.4" else 235, header_size)]:
        assert output[start:end] == original[start:end]
    assert VLRS in output[header_size : read_integer(output, 96, 4)]
    assert output[: read_integer(output, 96, 4)].endswith(PADDING)
    assert output[read_integer(output, 227, 8) :] == WAVEFORMS + b"end"
    if version == "1.4":
        assert output[read_integer(output, 235, 8) :] == USER_EVLR + WAVEFORMS + b"end"
        assert read_integer(output, 243, 4) == 2
    assert_file_matches_scan(path, SCAN, has_color=False)


def test_excess_vlr_count_is_corrected(tmp_path):
    path = patch_file(write_las(tmp_path / "a.las", *SCAN), 100, "<I", 10**9)
    write_dummy_predictions(path, tmp_path / "out.las")
    np.testing.assert_array_equal(laspy.read(tmp_path / "out.las").intensity, SCAN.intensity)


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
def test_waveform_offset_follows_an_extra_bytes_evlr_that_is_merged(tmp_path, name):
    path = write_las(tmp_path / "a.las", *SCAN, point_format=4)
    points_end, obsolete_evlr = path.stat().st_size, pack_record(b"LASF_Spec", 4, bytes(192), "Q")
    path.write_bytes(path.read_bytes() + obsolete_evlr + WAVEFORMS)
    patch_file(path, 227, "<QQI", points_end + len(obsolete_evlr), points_end, 2)
    write_dummy_predictions(path, tmp_path / name)
    output = (tmp_path / name).read_bytes()
    assert struct.unpack_from("<QQI", output, 227) == (output.index(WAVEFORMS), output.index(WAVEFORMS), 1)


def test_stale_waveform_offset_inside_the_points_is_ignored(tmp_path):
    assert_file_matches_scan(patch_file(write_las(tmp_path / "a.las", *SCAN), 227, "<Q", 1000), SCAN)


def test_legacy_point_count_is_used_if_the_64_bit_count_is_zero(tmp_path):
    path = patch_file(write_las(tmp_path / "a.las", *SCAN, point_format=3), 247, "<Q", 0)
    assert_file_matches_scan(patch_file(path, 107, "<I", len(SCAN.coord)), SCAN)


@pytest.mark.parametrize(
    ("offset", "struct_format", "value", "message"),
    [
        (94, "<H", 100, "Incoherent header size"),
        (104, "B", 11, "point format 11"),
        (104, "B", 0x87, "no LASzip record"),
        (235, "<Q", 0, "EVLR offset, 0,"),
        (243, "<I", 2, "ends before the end of its EVLR at index 1"),
        (375 + 20, "<H", 5, "VLR at index 0 extends into the points"),
    ],
)
def test_error_names_the_corrupt_part(tmp_path, offset, struct_format, value, message):
    path = edit_las(write_las(tmp_path / "a.las", *SCAN), vlrs=[("user", 1, b"data")], evlrs=[("user", 2, b"data")])
    with pytest.raises(InputError, match=message):
        open_point_cloud(patch_file(path, offset, struct_format, value))
