"""A small labelled scan, and writers for the file formats that users have."""

import struct
from typing import NamedTuple

import laspy
import numpy as np
import pyproj
from laspy.vlrs.vlrlist import VLRList
from plyfile import PlyData, PlyElement

from retrofpn_plugin.data.features import normalise_strength
from retrofpn_plugin.data.io import open_point_cloud
from retrofpn_plugin.data.synthetic.scenes import generate_street_scene

MAP_ORIGIN = np.array([500_000.0, 5_000_000.0, 200.0])
CODE_BY_CLASS_INDEX = np.array([2, 6, 20, 5, 5, 21, 21])


class Scan(NamedTuple):
    coord: np.ndarray  # [N, 3] UTM metres, rounded to millimetres
    codes: np.ndarray  # [N] class codes
    color: np.ndarray  # [N, 3] 8-bit
    intensity: np.ndarray  # [N] 12-bit


def generate_scan(seed=0, stride=6):
    """Return a subsampled synthetic street at MAP_ORIGIN, with random colour and intensity."""
    scene, generator = generate_street_scene(seed), np.random.default_rng(seed)
    coord = (scene.coord[::stride] + MAP_ORIGIN).round(3)
    codes = CODE_BY_CLASS_INDEX[scene.segment[::stride]]
    return Scan(coord, codes, generator.integers(256, size=coord.shape), generator.integers(4096, size=len(coord)))


def write_las(path, coord, codes, color, intensity, version="1.4", point_format=7, crs=None, scales=(1e-3,) * 3):
    """Write LAS or LAZ according to the suffix, and return `path`."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.array(scales), np.floor(coord.min(0))
    if crs:
        header.add_crs(pyproj.CRS(crs))
    las = laspy.LasData(header)
    las.xyz, las.classification, las.intensity = coord, codes, intensity
    if "red" in header.point_format.dimension_names:
        las.red, las.green, las.blue = color.T
    with path.open("wb") as file:
        las.write(file, do_compress=path.suffix.lower() == ".laz")
    return path


def edit_las(path, vlrs=(), evlrs=(), **fields):
    """Append records, each (user ID, record ID, data), set `fields`, and return `path`."""
    las = laspy.read(path)
    las.vlrs.extend(laspy.VLR(user_id, record_id, "", data) for user_id, record_id, data in vlrs)
    if evlrs:
        las.evlrs = VLRList(laspy.VLR(user_id, record_id, "", data) for user_id, record_id, data in evlrs)
    for name, values in fields.items():
        las[name] = values
    las.write(path)
    return path


def patch_file(path, offset, struct_format, *values):
    """Overwrite the bytes of `path` at `offset` with packed `values`, and return `path`."""
    content = bytearray(path.read_bytes())
    struct.pack_into(struct_format, content, offset, *values)
    path.write_bytes(content)
    return path


def write_ply(path, fields, *extra_elements, **options):
    """Write `fields`, a dictionary of [N] arrays, as the vertex element, and return `path`."""
    vertex = np.rec.fromarrays(list(fields.values()), names=list(fields))
    PlyData([PlyElement.describe(vertex, "vertex"), *extra_elements], **options).write(path)
    return path


def create_ply_fields(coord, codes, color, intensity, label_field="label"):
    """Return a scan's arrays for `write_ply`. CloudCompare's scalar_ fields are floats."""
    fields = dict(zip("xyz", coord.T, strict=True))
    fields |= dict(zip(("red", "green", "blue"), color.T.astype("u1"), strict=True))
    label_dtype = "f4" if "scalar" in label_field else "i4"
    return fields | {"intensity": intensity.astype("f4"), label_field: codes.astype(label_dtype)}


def write_dummy_predictions(input_path, output_path, overwrite_classification=False):
    """Predict the point index modulo 7 with confidence 0.5, and return the names of the fields written."""
    file = open_point_cloud(input_path)
    point_count = len(file.read_raw_coordinates())
    prediction, confidence = np.arange(point_count) % 7, np.full(point_count, 0.5, np.float32)
    return file.write_predictions(output_path, prediction, confidence, overwrite_classification)


def assert_file_matches_scan(path, expected, has_color=True):
    file = open_point_cloud(path)
    np.testing.assert_allclose(file.read_coordinates(None), expected.coord, atol=1e-3, rtol=0)
    np.testing.assert_array_equal(file.read_labels(None), expected.codes)
    strength = normalise_strength(file.read_asset("strength"))[:, 0]
    np.testing.assert_allclose(strength, normalise_strength(expected.intensity), atol=1e-6)
    assert np.array_equal(file.read_asset("color"), expected.color if has_color else None)


def list_names(directory, pattern="*"):
    """Return the sorted names that match `pattern`, hidden ones included."""
    return sorted(path.name for path in directory.glob(pattern))
