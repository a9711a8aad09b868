"""Conversion of coordinates to metres, with z up and a horizontal scale of 1."""

from typing import NamedTuple

import numpy as np
import pyproj

from ...utils.errors import InputError
from . import projections

METRES_PER_UNIT = {"metres": 1.0, "feet": 0.3048, "us-feet": 1200 / 3937}
MAX_HEIGHT = 20_000.0  # metres; a larger z in a file without units can be geocentric


class Units(NamedTuple):
    """What a file's coordinates mean.

    Attributes:
        horizontal: Metres per unit of x and y, or None for longitude and latitude.
        vertical: Metres per unit of z, negative for a depth. None means the horizontal unit, or metres beside angles.
        crs: The projected, geographic or geocentric system, if it is known.
    """

    horizontal: float | None
    vertical: float | None
    crs: pyproj.CRS | None = None


def parse_units(text: str) -> Units:
    """Parse the value of --units: one unit name, or HORIZONTAL,VERTICAL."""
    horizontal, _, vertical = text.replace("meters", "metres").partition(",")
    vertical = vertical or ("metres" if horizontal == "degrees" else horizontal)
    if horizontal not in [*METRES_PER_UNIT, "degrees"] or vertical not in METRES_PER_UNIT:
        raise InputError(
            f"--units {text} is invalid. Pass {', '.join(METRES_PER_UNIT)} or degrees, or a pair such as feet,metres."
        )
    return Units(METRES_PER_UNIT.get(horizontal), METRES_PER_UNIT[vertical])


def is_in_degree_range(coord: np.ndarray) -> bool:
    """Return whether x and y of [N, 3] `coord` can be longitude and latitude."""
    return np.abs(coord[:, 0]).max() <= 360 and np.abs(coord[:, 1]).max() <= 90


def convert_to_metres(
    coord: np.ndarray, units: Units | None, source_name: str, utm_zones: set[int]
) -> np.ndarray | None:
    """Convert coordinates to metres in place.

    Geographic and geocentric coordinates are projected to UTM, as are those of a projection whose scale at the data
    differs from 1 by over `projections.MAX_SCALE_ERROR`.

    Args:
        coord: [N, 3] float64 coordinates.
        units: Their units. If None, metres are assumed, and values that look like degrees raise InputError.
        source_name: The file name for error messages.
        utm_zones: The zones used so far, to which this call adds its own. An adjacent zone in the set is reused, so
            that files on both sides of a zone boundary share one projection.

    Returns:
        For geocentric coordinates, the [3, 3] rotation R that converts a normal n to R @ n. Otherwise None.
    """
    if units is None:
        if is_in_degree_range(coord) and np.ptp(coord[:, 2]) > 100 * np.ptp(coord[:, :2], axis=0).max() > 0:
            raise InputError(
                f"{source_name} declares no units, and its x and y look like degrees. "
                "Pass --units degrees or --units metres."
            )
        is_geocentric = abs(coord[0, 2]) > MAX_HEIGHT
    else:
        coord[:, :2] *= units.horizontal or projections.get_degrees_per_unit(units.crs)
        coord[:, 2] *= units.vertical or units.horizontal or 1.0
        is_geocentric = units.crs is not None and units.crs.is_geocentric
        if units.horizontal is None:
            if not is_in_degree_range(coord):
                raise InputError(
                    f"The units of {source_name} are degrees, but x and y are outside the range of longitude and "
                    "latitude. Pass the correct --units."
                )
            projections.project_to_utm(coord, utm_zones)
        elif units.crs is not None and units.crs.is_projected:
            projections.correct_scale(coord, units.crs, utm_zones)
    # Some files declare a geocentric system for points that are already in a local or projected frame.
    is_geocentric = is_geocentric and projections.is_near_earth_surface(coord)
    rotation = projections.convert_geocentric_to_utm(coord, utm_zones) if is_geocentric else None
    if not np.isfinite(coord).all():
        raise InputError(
            f"{source_name} has points outside the domain of its coordinate reference system. "
            "Remove them, or pass --units."
        )
    return rotation
