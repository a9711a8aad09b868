"""The units that a LAS file declares in WKT, or in GeoKeys (OGC GeoTIFF 1.1)."""

import contextlib
import enum
import functools
import math
from pathlib import Path

import laspy
import numpy as np
import pyproj
from laspy.vlrs.known import vlr_factory
from laspy.vlrs.vlrlist import VLRList
from pyproj.exceptions import CRSError

from ...utils.errors import InputError
from .units import Units, is_in_degree_range

WKT_USER_IDS, WKT_RECORD_ID = ("LASF_Projection", "liblas"), 2112
GEO_KEYS_RECORD_ID, GEO_DOUBLES_RECORD_ID = 34735, 34736
PROJECTED_MODEL, GEOGRAPHIC_MODEL, GEOCENTRIC_MODEL = 1, 2, 3
USER_DEFINED = 32767


class GeoKey(enum.IntEnum):
    """The IDs of the GeoKeys that are used."""

    MODEL_TYPE = 1024
    GEODETIC_CRS = 2048
    GEODETIC_LINEAR_UNIT = 2052
    PROJECTED_CRS = 3072
    PROJECTION_METHOD = 3075
    LINEAR_UNIT = 3076
    LINEAR_UNIT_SIZE = 3077
    STANDARD_PARALLEL = 3078
    ORIGIN_LATITUDE = 3081
    FALSE_EASTING = 3082
    FALSE_NORTHING = 3083
    ORIGIN_SCALE = 3092
    VERTICAL_CRS = 4096
    VERTICAL_UNIT = 4099


# The values of PROJECTION_METHOD whose scale is often far from 1, with their PROJ names.
PROJECTION_NAMES = {7: "merc", 15: "stere", 17: "eqc"}


def read_las_units(header: laspy.LasHeader, records: VLRList, coord: np.ndarray, path: Path) -> Units | None:
    """Return the units that a file declares, or None.

    WKT has priority if the header's WKT bit or the point format says so, and GeoKeys otherwise. The other source
    supplies what the first omits, provided that both have the same horizontal unit.

    Args:
        header: The file's header.
        records: Its unparsed VLRs and EVLRs.
        coord: [N, 3] coordinates in the file's units.
        path: The file, for error messages.
    """
    # A record without a bracket is a placeholder for no CRS. An EVLR, which is last, supersedes a VLR.
    wkt_vlrs = (vlr for user_id in WKT_USER_IDS for vlr in reversed(records.get_by_id(user_id, [WKT_RECORD_ID])))
    wkt_records = [data for vlr in wkt_vlrs if b"[" in (data := bytes(vlr.record_data))]
    geo_keys = _parse_geo_keys(records)
    sources = [_read_wkt_units(wkt_records[0]) if wkt_records else None, _read_geo_key_units(geo_keys, coord)]
    if not (header.global_encoding.wkt or header.point_format.id >= 6):
        sources.reverse()
    declared_units = [units for units in sources if units is not None]
    if not declared_units:
        has_crs_code = 0 < geo_keys.get(GeoKey.PROJECTED_CRS, 0) < USER_DEFINED
        if wkt_records or has_crs_code or _get_vertical_factor(geo_keys) not in (None, 1):
            raise InputError(
                f"Cannot determine the unit of x and y from the coordinate reference system of {path}. Pass --units."
            )
        return None
    first, last = declared_units[0], declared_units[-1]
    # The tolerance equates the international foot and the US survey foot.
    if math.isclose(first.horizontal or 0, last.horizontal or 0, rel_tol=1e-5):
        return Units(first.horizontal, first.vertical or last.vertical, first.crs or last.crs)
    return first


def _read_wkt_units(record: bytes) -> Units | None:
    try:
        crs = pyproj.CRS.from_wkt(record.partition(b"\0")[0].decode("utf-8-sig", "replace").strip())
        vertical = _get_vertical_axis_factor(crs)
        while crs.is_bound or crs.is_compound:
            crs = crs.source_crs or crs.sub_crs_list[0]
    except CRSError:
        return None
    if crs.is_vertical or not crs.axis_info:
        return None
    return Units(None if crs.is_geographic else crs.axis_info[0].unit_conversion_factor, vertical, crs)


def _parse_geo_keys(records: VLRList) -> dict[int, float]:
    """Return the value of each numeric key."""
    vlrs = VLRList(map(vlr_factory, records.get_by_id("LASF_Projection", [GEO_KEYS_RECORD_ID, GEO_DOUBLES_RECORD_ID])))
    doubles = [double.value for vlr in vlrs.get("GeoDoubleParamsVlr")[-1:] for double in vlr.doubles]
    geo_keys = {}
    for key in (key for vlr in vlrs.get("GeoKeyDirectoryVlr") for key in vlr.geo_keys):
        if key.tiff_tag_location == 0:
            geo_keys[key.id] = key.value_offset
        elif key.tiff_tag_location == GEO_DOUBLES_RECORD_ID and key.value_offset < len(doubles):
            geo_keys[key.id] = doubles[key.value_offset]
    return geo_keys


def _read_geo_key_units(geo_keys: dict[int, float], coord: np.ndarray) -> Units | None:
    model_type, vertical = geo_keys.get(GeoKey.MODEL_TYPE), _get_vertical_factor(geo_keys)
    geodetic_crs = _find_crs(geo_keys.get(GeoKey.GEODETIC_CRS))
    projected_crs = _find_crs(geo_keys.get(GeoKey.PROJECTED_CRS))
    if projected_crs is not None and not projected_crs.is_projected:  # some writers store any EPSG code in this key
        geodetic_crs, projected_crs, model_type = projected_crs, None, None
    if model_type == GEOCENTRIC_MODEL or (model_type is None and geodetic_crs and geodetic_crs.is_geocentric):
        factor = _find_unit_factor(geo_keys.get(GeoKey.GEODETIC_LINEAR_UNIT)) or 1.0
        return Units(factor, factor, pyproj.CRS.from_epsg(4978))

    # A unit key overrides the unit of the EPSG code: files in feet commonly name the metric variant of their CRS.
    horizontal = _find_unit_factor(geo_keys.get(GeoKey.LINEAR_UNIT)) or geo_keys.get(GeoKey.LINEAR_UNIT_SIZE)
    if projected_crs is not None:
        horizontal = horizontal or projected_crs.axis_info[0].unit_conversion_factor
        vertical = vertical or _get_vertical_axis_factor(projected_crs)
    is_geographic = model_type == GEOGRAPHIC_MODEL or (
        model_type != PROJECTED_MODEL and projected_crs is None and geodetic_crs is not None
    )
    if is_geographic and (not horizontal or is_in_degree_range(coord)):
        return Units(None, vertical, geodetic_crs)
    return (
        Units(horizontal, vertical, projected_crs or _create_projection(geo_keys, horizontal)) if horizontal else None
    )


def _create_projection(geo_keys: dict[int, float], metres_per_unit: float) -> pyproj.CRS | None:
    """Return the user-defined projection if it is one of PROJECTION_NAMES, with the parameters that set its scale."""
    name = PROJECTION_NAMES.get(int(geo_keys.get(GeoKey.PROJECTION_METHOD, 0)))
    if name is None:
        return None
    parameters = dict(
        lat_0=geo_keys.get(GeoKey.ORIGIN_LATITUDE, 0),
        lat_ts=geo_keys.get(GeoKey.STANDARD_PARALLEL),
        k_0=geo_keys.get(GeoKey.ORIGIN_SCALE),
        x_0=geo_keys.get(GeoKey.FALSE_EASTING, 0) * metres_per_unit,
        y_0=geo_keys.get(GeoKey.FALSE_NORTHING, 0) * metres_per_unit,
    )
    if name == "stere":  # polar, with the latitude of true scale in ORIGIN_LATITUDE
        latitude = geo_keys.get(GeoKey.ORIGIN_LATITUDE, 90)
        parameters.update(lat_0=math.copysign(90, latitude), lat_ts=latitude)
    with contextlib.suppress(CRSError):
        return pyproj.CRS(proj=name, datum="WGS84", **{key: value for key, value in parameters.items() if value})
    return None


def _get_vertical_factor(geo_keys: dict[int, float]) -> float | None:
    vertical_crs = _find_crs(geo_keys.get(GeoKey.VERTICAL_CRS))
    crs_factor = _get_vertical_axis_factor(vertical_crs) if vertical_crs else None
    unit_factor = _find_unit_factor(geo_keys.get(GeoKey.VERTICAL_UNIT))
    return math.copysign(unit_factor, crs_factor or 1) if unit_factor else crs_factor


def _get_vertical_axis_factor(crs: pyproj.CRS) -> float | None:
    """Return the metres per unit of the vertical axis, negative for a depth, or None if there is no such axis."""
    signs = {"up": 1, "down": -1}
    factors = (signs[axis.direction] * axis.unit_conversion_factor for axis in crs.axis_info if axis.direction in signs)
    return next(factors, None)


def _find_crs(epsg_code: float | None) -> pyproj.CRS | None:
    if epsg_code is not None and 0 < epsg_code < USER_DEFINED:
        with contextlib.suppress(CRSError):
            return pyproj.CRS.from_epsg(int(epsg_code))
    return None


@functools.cache
def _find_unit_factor(epsg_code: float | None) -> float | None:
    """Return the metres per unit, or None if `epsg_code` is not a linear unit."""
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values()
    return next((unit.conv_factor for unit in units if int(unit.code) == epsg_code), None)
