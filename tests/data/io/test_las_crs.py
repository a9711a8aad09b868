import struct

import numpy as np
import pyproj
import pytest
from scipy.spatial.distance import pdist
from support.files import MAP_ORIGIN, edit_las, generate_scan, patch_file, write_las

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)
LOCAL_COORD = SCAN.coord - MAP_ORIGIN
FOOT, US_FOOT = 0.3048, 1200 / 3937
NEW_YORK_ORIGIN = np.array([300_000, 60_000, 0])  # metres, in EPSG:2263


def create_wkt_record(crs, version="WKT1_GDAL", user_id="LASF_Projection"):
    return [(user_id, 2112, pyproj.CRS(crs).to_wkt(version).encode() + b"\0")]


def create_geo_key_records(geo_keys):
    """Return the directory and the record of doubles, which holds the float values of `geo_keys`."""
    directory, doubles = struct.pack("<4H", 1, 1, 0, len(geo_keys)), b""
    for key, value in geo_keys.items():
        if isinstance(value, float):
            directory += struct.pack("<4H", key, 34736, 1, len(doubles) // 8)
            doubles += struct.pack("<d", value)
        else:
            directory += struct.pack("<4H", key, 0, 1, value)
    return [("LASF_Projection", 34735, directory), ("LASF_Projection", 34736, doubles)]


def read_metres(tmp_path, coord, vlrs=(), evlrs=(), has_wkt_bit=False):
    scales = np.ptp(coord, axis=0) / 1e8
    path = write_las(tmp_path / "a.las", coord - coord.min(0), *SCAN[1:], point_format=3, scales=scales)
    patch_file(edit_las(path, vlrs, evlrs), 155, "<3d", *coord.min(0))
    return open_point_cloud(patch_file(path, 6, "<H", 16 * has_wkt_bit)).read_coordinates(None)


def transform_scan(longitude, latitude, crs):
    local_crs = pyproj.CRS(proj="tmerc", lon_0=longitude, lat_0=latitude, datum="WGS84").to_3d()
    transformer = pyproj.Transformer.from_crs(local_crs, pyproj.CRS(crs).to_3d(), always_xy=True)
    return np.column_stack(transformer.transform(*LOCAL_COORD.T))


def assert_true_shape(coord):
    np.testing.assert_allclose(pdist(coord[:, :2]), pdist(LOCAL_COORD[:, :2]), rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(coord[:, 2] - coord[0, 2], LOCAL_COORD[:, 2] - LOCAL_COORD[0, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("geo_keys", "horizontal", "vertical"),
    [
        ({1024: 1, 3072: 2263, 4096: 5703}, US_FOOT, 1),
        ({1024: 1, 3072: 32118, 4096: 6360}, 1, US_FOOT),
        ({1024: 1, 3072: 32118, 4096: 5703, 4099: 9002}, 1, FOOT),
        ({1024: 1, 3072: 32118, 4096: 5715}, 1, -1),  # depth
        ({1024: 1, 3072: 2263, 4096: 5105}, US_FOOT, US_FOOT),  # a datum code of GeoTIFF 1.0
        ({1024: 1, 3072: 32118, 3076: 9003}, US_FOOT, US_FOOT),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9005}, 0.3047972654, 0.3047972654),  # Clarke's foot
        ({1024: 1, 3072: 32767, 3076: 32767, 3077: 0.5}, 0.5, 0.5),
        ({1024: 1, 2048: 4269, 3072: 32767}, 1, 1),
        ({2048: 4269, 3076: 9002}, FOOT, FOOT),
        ({1024: 3, 2048: 4326}, 1, 1),  # declared geocentric, but far below the Earth's surface
    ],
)
def test_geo_keys_set_the_units(tmp_path, geo_keys, horizontal, vertical):
    expected = LOCAL_COORD + NEW_YORK_ORIGIN
    coord = read_metres(tmp_path, expected / [horizontal, horizontal, vertical], create_geo_key_records(geo_keys))
    np.testing.assert_allclose(coord, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("wkt_crs", "has_wkt_bit", "geo_keys", "horizontal", "vertical"),
    [
        ("EPSG:32118", True, {3072: 2263, 3076: 9003, 4099: 9003}, 1, 1),
        ("EPSG:32118", False, {3072: 2263, 3076: 9003}, US_FOOT, US_FOOT),
        ("EPSG:2263", True, {3072: 2263, 4099: 9001}, US_FOOT, 1),
        ("EPSG:2263+5703", False, {3072: 2263}, US_FOOT, 1),
        ("EPSG:2263", False, {1024: 1, 3072: 32767}, US_FOOT, US_FOOT),
        ('LOCAL_CS["site",LOCAL_DATUM["site",0],UNIT["foot",0.3048]]', True, {}, FOOT, FOOT),
    ],
)
def test_wkt_bit_selects_between_wkt_and_geo_keys(tmp_path, wkt_crs, has_wkt_bit, geo_keys, horizontal, vertical):
    expected, vlrs = LOCAL_COORD + NEW_YORK_ORIGIN, create_wkt_record(wkt_crs) + create_geo_key_records(geo_keys)
    coord = read_metres(tmp_path, expected / [horizontal, horizontal, vertical], vlrs, has_wkt_bit=has_wkt_bit)
    np.testing.assert_allclose(coord, expected, atol=1e-4, rtol=0)


def test_wkt_in_an_evlr_or_a_liblas_record_is_used(tmp_path):
    coord = (LOCAL_COORD + NEW_YORK_ORIGIN) / US_FOOT
    assert_true_shape(read_metres(tmp_path, coord, evlrs=create_wkt_record("EPSG:2263"), has_wkt_bit=True))
    assert_true_shape(read_metres(tmp_path, coord, create_wkt_record("EPSG:2263", user_id="liblas")))


@pytest.mark.parametrize(
    ("crs", "version", "longitude", "latitude"),
    [
        ("EPSG:3857", "WKT1_GDAL", 10, 60),
        ("EPSG:3857", "WKT1_ESRI", -70, -33),
        ("EPSG:3857+5703", "WKT2_2019", -74, 41),
        ("EPSG:3395", "WKT1_GDAL", 179.9, 65),
        ("EPSG:4087", "WKT2_2019", 10, 50),  # true scale along the meridians only
        ("EPSG:6933", "WKT2_2019", 10, 50),  # true area
        ("EPSG:3031", "WKT1_GDAL", 0, -89.9),
        ("EPSG:32632", "WKT1_GDAL", 27, 40),
        ("+proj=merc +datum=WGS84 +units=us-ft +vunits=m +towgs84=0,0,0", "WKT2_2019", 10, 60),
        ("EPSG:4326", "WKT1_GDAL", 179.9, -17),
        ("EPSG:4807", "WKT1_GDAL", 2, 48),  # grads
        ("EPSG:4978", "WKT1_GDAL", 10, 45),
    ],
)
def test_distorted_or_angular_wkt_crs_is_reprojected(tmp_path, crs, version, longitude, latitude):
    coord = transform_scan(longitude, latitude, crs)
    assert_true_shape(read_metres(tmp_path, coord, create_wkt_record(crs, version), has_wkt_bit=True))


@pytest.mark.parametrize(
    ("crs", "latitude", "geo_keys"),
    [
        ("EPSG:3857", 60, {1024: 1, 3072: 3857, 3076: 9001}),
        ("EPSG:3395", 60, {1024: 1, 3072: 32767, 3075: 7, 3076: 9001, 3081: 0.0, 3092: 1.0}),
        ("+proj=eqc +lat_ts=30 +datum=WGS84", 60, {1024: 1, 3072: 32767, 3075: 17, 3076: 9001, 3078: 30.0}),
        ("EPSG:3031", -85, {1024: 1, 3072: 32767, 3075: 15, 3076: 9001, 3081: -71.0, 3092: 1.0}),
        ("EPSG:4326", 45, {1024: 2, 2048: 4326, 3076: 9001}),
        ("EPSG:4326", 45, {1024: 2, 2048: 4326, 3072: 32632}),
        ("EPSG:4326", 45, {1024: 2, 2048: 32767}),
        ("EPSG:4326", 45, {1024: 1, 3072: 4326}),
        ("EPSG:4978", 45, {1024: 3, 2048: 4326}),
        ("EPSG:4978", 0, {2048: 4978}),
        ("EPSG:4978", -45, {}),
    ],
)
def test_distorted_or_angular_geo_key_crs_is_reprojected(tmp_path, crs, latitude, geo_keys):
    assert_true_shape(read_metres(tmp_path, transform_scan(10, latitude, crs), create_geo_key_records(geo_keys)))


@pytest.mark.parametrize(
    ("crs", "origin"),
    [
        ("EPSG:2154", [1_200_000, 6_050_000, 0]),  # in Corsica, where the scale is 1.003
        ("EPSG:2154", [500_000, 2_000_000, 0]),  # far outside the area of use
        ("+proj=lcc +lat_1=44 +lat_2=49 +lat_0=46 +y_0=6000000 +datum=WGS84", [0, 0, 0]),  # a local frame
    ],
)
def test_accurate_or_inapplicable_projection_is_kept(tmp_path, crs, origin):
    coord = read_metres(tmp_path, LOCAL_COORD + origin, create_wkt_record(crs), has_wkt_bit=True)
    np.testing.assert_allclose(coord, LOCAL_COORD + origin, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "vlrs",
    [
        [("LASF_Projection", 2112, b'PROJCS["cut')],
        create_geo_key_records({3072: 1234}),
        create_geo_key_records({4099: 9002}),
    ],
)
def test_crs_without_a_known_horizontal_unit_is_rejected(tmp_path, vlrs):
    with pytest.raises(InputError, match=r"Cannot determine the unit of x and y .* Pass --units"):
        read_metres(tmp_path, SCAN.coord, vlrs)


def test_placeholder_wkt_declares_no_units(tmp_path):
    assert_true_shape(read_metres(tmp_path, SCAN.coord, [("LASF_Projection", 2112, b"''\0")], has_wkt_bit=True))
