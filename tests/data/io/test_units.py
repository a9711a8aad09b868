import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyEntryStruct
from scipy.spatial.distance import pdist
from support.files import MAP_ORIGIN, assert_file_matches_scan, generate_scan, write_las, write_ply

from retrofpn_plugin import InputError
from retrofpn_plugin.data.io import open_point_cloud

SCAN = generate_scan(stride=60)
US_FOOT = 1200 / 3937
HORIZONTAL_FEET_SCAN = SCAN._replace(coord=SCAN.coord / (US_FOOT, US_FOOT, 1))
DEGREES_SCAN = SCAN._replace(
    coord=np.column_stack([*pyproj.Proj("EPSG:32631")(*SCAN.coord.T[:2], inverse=True), SCAN.coord[:, 2]])
)
DEGREE_SCALES = (1e-9, 1e-9, 1e-3)


def test_crs_in_feet_applies_to_all_axes(tmp_path):
    path = write_las(tmp_path / "a.las", *SCAN._replace(coord=SCAN.coord / US_FOOT), crs="EPSG:2263")
    assert_file_matches_scan(path, SCAN)


def test_compound_crs_sets_vertical_unit(tmp_path):
    assert_file_matches_scan(write_las(tmp_path / "a.las", *HORIZONTAL_FEET_SCAN, crs="EPSG:2263+5703"), SCAN)


def test_geokey_sets_vertical_unit(tmp_path):
    path = write_las(tmp_path / "a.las", *HORIZONTAL_FEET_SCAN, "1.2", 3, crs="EPSG:2263")
    las = laspy.read(path)
    key_directory = las.header.vlrs.get("GeoKeyDirectoryVlr")[0]
    key_directory.geo_keys.append(GeoKeyEntryStruct(4099, 0, 1, 9001))
    key_directory.geo_keys_header.number_of_keys += 1
    las.write(path)
    assert_file_matches_scan(path, SCAN)


def test_units_option_sets_horizontal_and_vertical_units(tmp_path):
    file = open_point_cloud(write_las(tmp_path / "a.las", *HORIZONTAL_FEET_SCAN))
    np.testing.assert_allclose(file.read_coordinates("us-feet,metres"), SCAN.coord, atol=1e-3, rtol=0)


def test_geographic_crs_is_projected_to_utm(tmp_path):
    assert_file_matches_scan(write_las(tmp_path / "a.las", *DEGREES_SCAN, crs="EPSG:4326", scales=DEGREE_SCALES), SCAN)


def test_undeclared_degrees_require_units_option(tmp_path):
    file = open_point_cloud(write_las(tmp_path / "a.las", *DEGREES_SCAN, scales=DEGREE_SCALES))
    with pytest.raises(InputError, match=r"look like degrees\. Pass --units"):
        file.read_coordinates(None)
    np.testing.assert_allclose(pdist(file.read_coordinates("degrees")), pdist(SCAN.coord), atol=2e-3)


def test_files_across_a_utm_zone_boundary_share_a_projection(tmp_path):
    coord, utm_zones = np.array([[5.999, 45, 0], [6.001, 45, 0]]), set()
    paths = [write_ply(tmp_path / f"{step}.ply", dict(zip("xyz", coord[::step].T, strict=True))) for step in (1, -1)]
    first, second = (open_point_cloud(path).read_coordinates("degrees", utm_zones) for path in paths)
    np.testing.assert_array_equal(first, second[::-1])
    assert utm_zones == {31}


def test_normals_are_rotated_with_geocentric_coordinates(tmp_path):
    # At longitude 3 and latitude 0, the central meridian of UTM zone 31, these are east, north and up.
    cosine, sine = np.cos(np.radians(3)), np.sin(np.radians(3))
    normal = np.array([[-sine, cosine, 0], [0, 0, 1], [cosine, sine, 0]])
    las = laspy.read(
        write_las(tmp_path / "a.las", 6378137 * normal[2] + normal, *(v[:3] for v in SCAN[1:]), crs="EPSG:4978")
    )
    for name, values in zip(("NormalX", "NormalY", "NormalZ"), normal.T, strict=True):
        las.add_extra_dim(laspy.ExtraBytesParams(name, "f8"))
        las[name] = values
    las.write(tmp_path / "a.las")
    file = open_point_cloud(tmp_path / "a.las")
    np.testing.assert_allclose(file.read_coordinates(None) - [MAP_ORIGIN[0], 0, 0], np.eye(3), atol=2e-3)
    np.testing.assert_allclose(file.read_asset("normal"), np.eye(3), atol=1e-5)


def test_files_across_the_antimeridian_share_a_projection(tmp_path):
    utm_zones, coords = set(), []
    for index, longitude in enumerate([[179.999, -179.999], [-179.998, -179.997]]):
        path = write_ply(tmp_path / f"{index}.ply", dict(x=longitude, y=[0.0, 0], z=[0.0, 0]))
        coords.append(open_point_cloud(path).read_coordinates("degrees", utm_zones))
    path = write_ply(tmp_path / "west.ply", dict(x=[179.997], y=[0.0], z=[0.0]))
    x = np.concatenate([open_point_cloud(path).read_coordinates("degrees", utm_zones), *coords])[:, 0]
    np.testing.assert_allclose(np.diff(x), 111.32 * np.array([2, 2, 1, 1]), rtol=2e-3)  # metres per 0.001 degrees
