"""Reprojection to UTM with pyproj. Each function takes [N, 3] float64 `coord`; those that convert it work in place.

`utm_zones` is the set of zones used so far; see `units.convert_to_metres`.
"""

import math

import numpy as np
import pyproj
from pyproj.exceptions import ProjError

MAX_SCALE_ERROR = 0.01  # a projection is kept if its scale at the data is this close to 1, as national grids are
EARTH_RADIUS_RANGE = (6.34e6, 6.40e6)  # metres from the Earth's centre to any point of its surface
LOCAL_FRAME_RADIUS = 20_000.0  # metres
# Degrees by which data can be outside the area of use of its CRS. Countries extend one UTM zone far in longitude.
LONGITUDE_MARGIN, LATITUDE_MARGIN = 25.0, 5.0
SAMPLE_SIZE = 1000


def get_degrees_per_unit(crs: pyproj.CRS | None) -> float:
    """Return the size of the angular unit of a geographic `crs`, such as 0.9 for grads, and otherwise 1."""
    # Rounded, so that the factor of a degree is exactly 1 however many digits the WKT has.
    return round(math.degrees(crs.axis_info[0].unit_conversion_factor), 6) if crs and crs.is_geographic else 1.0


def is_near_earth_surface(coord: np.ndarray) -> bool:
    """Return whether `coord` can be geocentric metres."""
    return bool(EARTH_RADIUS_RANGE[0] < np.linalg.norm(_compute_centre(coord)) < EARTH_RADIUS_RANGE[1])


def project_to_utm(coord: np.ndarray, utm_zones: set[int]) -> pyproj.Proj:
    """Project longitude and latitude in degrees, and return the projection."""
    zone = int((_compute_centre(coord)[0] + 180) % 360 // 6) + 1
    zone = min(utm_zones & {(zone + step - 1) % 60 + 1 for step in (-1, 0, 1)}, default=zone)
    utm_zones.add(zone)
    projection = pyproj.Proj(proj="utm", zone=zone, ellps="WGS84")
    coord[:, 0], coord[:, 1] = projection(coord[:, 0], coord[:, 1])
    return projection


def convert_geocentric_to_utm(coord: np.ndarray, utm_zones: set[int]) -> np.ndarray:
    """Convert geocentric metres to UTM and ellipsoidal height, and return the [3, 3] rotation at their centre."""
    transformer = pyproj.Transformer.from_crs("EPSG:4978", "EPSG:4979", always_xy=True)
    axis_ends = _compute_centre(coord) + np.eye(4, 3)  # the centre moved by 1 m along each axis, and the centre
    for points in (coord, axis_ends):
        points[:, 0], points[:, 1], points[:, 2] = transformer.transform(*points.T)
    axis_ends[:, 0], axis_ends[:, 1] = project_to_utm(coord, utm_zones)(axis_ends[:, 0], axis_ends[:, 1])
    left_vectors, _, right_vectors = np.linalg.svd((axis_ends[:3] - axis_ends[3]).T)
    return left_vectors @ right_vectors


def correct_scale(coord: np.ndarray, crs: pyproj.CRS, utm_zones: set[int]) -> None:
    """Reproject metres of the projected `crs` to UTM, if its scale at their centre is not near 1 in every direction.

    Points that cannot be in `crs` are unchanged: they were shifted or reprojected, and the file kept its old CRS.
    """
    centre, geod = _compute_centre(coord)[:2], crs.get_geod()
    try:
        transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    except ProjError:
        return  # PROJ lacks the inverse of a few national grids

    def convert_to_degrees(xy: np.ndarray) -> np.ndarray:
        angles = transformer.transform(*(xy / crs.axis_info[0].unit_conversion_factor).T)
        return np.column_stack(angles) * get_degrees_per_unit(crs.geodetic_crs)

    angles = convert_to_degrees(centre + np.array([[0, 0], [0, 0], [1, 0], [0, 1]]))
    if geod is None or not np.isfinite(angles).all():
        return
    # The singular values of the Jacobian are the least and the greatest ground length of a projected metre.
    azimuth, _, distance = geod.inv(*angles[:2].T, *angles[2:].T)
    jacobian = distance * np.array([np.sin(np.radians(azimuth)), np.cos(np.radians(azimuth))])
    has_unit_scale = np.abs(np.linalg.svd(np.nan_to_num(jacobian), compute_uv=False) - 1).max() <= MAX_SCALE_ERROR
    if has_unit_scale or _is_local_frame(centre, crs) or _is_outside_area_of_use(angles[0, 0], angles[0, 1], crs):
        return
    coord[:, :2] = convert_to_degrees(coord[:, :2])
    project_to_utm(coord, utm_zones)


def _compute_centre(coord: np.ndarray) -> np.ndarray:
    """Return the median of a sample. It is not interpolated, as the mean of longitudes -180 and 180 would be 0."""
    return np.quantile(coord[:: len(coord) // SAMPLE_SIZE + 1], 0.5, axis=0, method="lower")


def _is_local_frame(centre: np.ndarray, crs: pyproj.CRS) -> bool:
    """Return whether `centre` is near zero, although a false origin keeps the coordinates of `crs` far from zero."""
    parameters = crs.coordinate_operation.params if crs.coordinate_operation else []
    offsets = [abs(float(parameter.value)) for parameter in parameters if parameter.unit_category == "linear"]
    return np.abs(centre).max() < LOCAL_FRAME_RADIUS < max(offsets, default=0)


def _is_outside_area_of_use(longitude: float, latitude: float, crs: pyproj.CRS) -> bool:
    epsg_code = crs.to_epsg()  # WKT 1 does not include the area
    area = (pyproj.CRS.from_epsg(epsg_code) if epsg_code else crs).area_of_use
    if area is None:
        return False
    width = (area.east - area.west) % 360 or 360
    is_in_longitude_range = (longitude - area.west + LONGITUDE_MARGIN) % 360 <= width + 2 * LONGITUDE_MARGIN
    return not (is_in_longitude_range and area.south - LATITUDE_MARGIN <= latitude <= area.north + LATITUDE_MARGIN)
