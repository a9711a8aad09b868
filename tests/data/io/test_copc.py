import io
import itertools
import struct

import laspy
import lazrs
import numpy as np
import pytest
from support.files import generate_scan, patch_file, write_dummy_predictions, write_las

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)
ROOT_POINT_COUNT = 100
ROOT_PAGE_OFFSET = 375 + 54 + 40


def pack_vlr(user_id, record_id, data, size_format="H"):
    return struct.pack(f"<H16sH{size_format}32s", 0, user_id, record_id, len(data), b"") + data


@pytest.fixture
def copc_path(tmp_path):
    """A root node, and a child in a second hierarchy page. An EVLR of the user follows the hierarchy."""
    content = write_las(tmp_path / "a.las", *SCAN).read_bytes()
    vlr, output = lazrs.LazVlr.new_for_compression(7, 0, True), io.BytesIO()
    info = struct.pack("<5d2Q104x", *SCAN.coord.mean(0), 100, 1, 0, 64)
    points_start = output.write(
        content[:375] + pack_vlr(b"copc", 1, info) + pack_vlr(b"laszip encoded", 22204, vlr.record_data())
    )
    compressor = lazrs.ParLasZipCompressor(output, vlr)
    compressor.compress_chunks(np.split(np.frombuffer(content[375:], "u1"), [36 * ROOT_POINT_COUNT]))
    compressor.done()
    output.seek(points_start)
    counts, sizes = zip(*lazrs.read_chunk_table(output, vlr), strict=True)
    offsets, evlr_start = list(itertools.accumulate([points_start + 8, *sizes])), len(output.getvalue())
    entries = [
        (0, offsets[0], sizes[0], counts[0]),
        (1, evlr_start + 124, 32, -1),
        (1, offsets[1], sizes[1], counts[1]),
    ]
    hierarchy = b"".join(struct.pack("<i12xQii", *entry) for entry in entries)
    path = tmp_path / "a.copc.laz"
    path.write_bytes(output.getvalue() + pack_vlr(b"copc", 1000, hierarchy, "Q") + pack_vlr(b"user", 7, b"data", "Q"))
    patch_file(path, 96, "<IIB", points_start, 2, 0x87)
    patch_file(path, 235, "<QI", evlr_start, 2)
    return patch_file(path, ROOT_PAGE_OFFSET, "<Q", evlr_start + 60)


def test_output_name_does_not_imply_a_copc_index(tmp_path, copc_path):
    file = open_point_cloud(copc_path)
    assert file.get_output_name(copc_path) == "a.laz"
    with pytest.raises(InputError, match=r"no COPC index.* -o .*out\.laz"):
        file.check_output_format(tmp_path / "out.COPC.laz")


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
def test_copc_records_are_removed(tmp_path, copc_path, name):
    write_dummy_predictions(copc_path, tmp_path / name)
    output = laspy.read(tmp_path / name)
    assert [vlr.user_id for vlr in output.vlrs] == ["LASF_Spec"]
    assert [(evlr.user_id, evlr.record_data) for evlr in output.evlrs] == [("user", b"data")]
    np.testing.assert_array_equal(output.intensity, SCAN.intensity)
