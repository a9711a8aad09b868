import struct

import pytest
from support.files import create_ply_fields, generate_scan, patch_file, write_las, write_ply

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import check_point_counts, open_point_cloud, registry
from retrofpn_plugin.data.io.las import LasFile

SCAN = generate_scan(stride=60)
POINT_COUNT = len(SCAN.coord)
FILE_NAMES = ["a.las", "a.laz", "binary.ply", "text.ply"]
LAS_POINT_COUNT_OFFSET = 247  # in a LAS 1.4 header
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated header": lambda content: content[:60],
    "truncated points": lambda content: content[: len(content) * 3 // 4],
    "other format": lambda content: b"<html>Not found</html>" * 30,
}


def write_scan(path):
    if path.suffix == ".ply":
        return write_ply(path, create_ply_fields(*SCAN), text=path.stem == "text")
    return write_las(path, *SCAN)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", FILE_NAMES)
def test_error_names_corrupt_file(tmp_path, name, corruption):
    path = write_scan(tmp_path / name)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.raises(InputError, match=name):
        open_point_cloud(path).read_coordinates(None)


@pytest.mark.parametrize("declared_count", [POINT_COUNT + 1, POINT_COUNT + 5000, 10**8, 10**13])
@pytest.mark.parametrize("name", FILE_NAMES)
def test_error_names_file_with_fewer_points_than_declared(tmp_path, name, declared_count):
    path = write_scan(tmp_path / name)
    content = bytearray(path.read_bytes())
    if path.suffix == ".ply":
        content = content.replace(b"vertex %d" % POINT_COUNT, b"vertex %d" % declared_count)
    else:
        struct.pack_into("<Q", content, LAS_POINT_COUNT_OFFSET, declared_count)
    path.write_bytes(content)
    with pytest.raises(InputError, match=name):
        open_point_cloud(path).read_coordinates(None)


def test_unsupported_suffix_error_lists_formats(tmp_path):
    (tmp_path / "a.xyz").write_text("0 0 0")
    with pytest.raises(InputError, match=r"a\.xyz has an unsupported suffix.*\.las, \.laz, \.ply, \.bin"):
        open_point_cloud(tmp_path / "a.xyz")


@pytest.mark.parametrize("name", FILE_NAMES)
def test_truncation_is_reported_only_for_truncated_files(tmp_path, name):
    path = write_scan(tmp_path / name)
    content = path.read_bytes()
    for corruption, message in [("truncated points", "is truncated"), ("other format", "is not a (LAS|PLY)")]:
        path.write_bytes(CORRUPTIONS[corruption](content))
        with pytest.raises(InputError, match=message):
            open_point_cloud(path)


@pytest.mark.parametrize("name", ["a.las", "binary.ply", "text.ply"])
def test_undeclared_points_are_rejected(tmp_path, name):
    path = write_scan(tmp_path / name)
    if path.suffix == ".ply":
        path.write_bytes(path.read_bytes().replace(b"vertex %d" % POINT_COUNT, b"vertex %d" % (POINT_COUNT - 1)))
    else:
        patch_file(path, LAS_POINT_COUNT_OFFSET, "<Q", POINT_COUNT - 1)
    with pytest.raises(InputError, match="has undeclared"):
        open_point_cloud(path)


def test_point_limit_is_checked_from_headers(tmp_path, monkeypatch):
    paths = [write_scan(tmp_path / name) for name in FILE_NAMES]
    for path in paths:
        path.write_bytes(path.read_bytes()[:1000])  # reading the points would fail
    (tmp_path / "a.bin").write_bytes(bytes(16 * POINT_COUNT))
    paths.append(tmp_path / "a.bin")
    monkeypatch.setattr(registry, "MAX_POINTS", 5 * POINT_COUNT)
    check_point_counts(paths, limit_total=True)
    monkeypatch.setattr(registry, "MAX_POINTS", POINT_COUNT)
    check_point_counts(paths)
    with pytest.raises(InputError, match=f"{5 * POINT_COUNT:,} points in total"):
        check_point_counts(paths, limit_total=True)
    monkeypatch.setattr(registry, "MAX_POINTS", POINT_COUNT - 1)
    for path in paths:
        with pytest.raises(InputError, match=f"{path.name} declares {POINT_COUNT} points, over the limit"):
            open_point_cloud(path)


def test_memory_error_is_reported_as_such(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(LasFile, "_read_points", raise_memory_error)
    with pytest.raises(InputError, match=f"Out of memory while reading the {POINT_COUNT} points"):
        open_point_cloud(write_scan(tmp_path / "a.las"))


@pytest.mark.parametrize("name", FILE_NAMES)
def test_input_that_changes_before_the_write_is_rejected(tmp_path, name):
    path = write_scan(tmp_path / name)
    file = open_point_cloud(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="was modified after it was read"):
        file.write_predictions(tmp_path / f"out {name}", SCAN.codes, SCAN.codes / 100, False)
