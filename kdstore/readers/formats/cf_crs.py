"""CF grid mappings as reference systems, and projected coordinates in their systems' units."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...inputs.crs import WGS84, unbind_crs
from ...inputs.packing import decode_attribute
from ...inputs.units import convert_to_scale, parse_unit
from ...spaces import UnitScale
from ..numpy_source import Decoded, Field
from .cf_variables import Variable

if TYPE_CHECKING:
    import pyproj

_ROTATED_POLE_ATTRIBUTES = (
    "grid_mapping_name",
    "grid_north_pole_latitude",
    "grid_north_pole_longitude",
    "north_pole_grid_longitude",
)
_PROJECTED_ROLES = ("x|easting|projection_x_.*", "y|northing|projection_y_.*")
_CONIC_PROJECTIONS = ("lambert_conformal_conic", "albers_conical_equal_area")
_RADIAN = UnitScale(arcseconds=648_000 / math.pi)
_WGS84_SEMI_AXES = (6_378_137.0, 6_356_752.314)  # meters
_MODEL_RADIUS_TOLERANCE = 0.01  # relative to the Earth's


def read_grid_mapping(
    variables: Mapping[str, Variable], column_names: Sequence[str], axes: Sequence[str], space: str
) -> pyproj.CRS | None:
    """Return the reference system of the coordinates `axes`, as the variables on their grid declare it."""
    dims = {dim for name in axes for dim in variables[name].varying_dims}
    names = set()
    for name, variable in variables.items():
        is_on_grid = name in column_names or dims <= {*variable.dims}
        if is_on_grid and (attribute := variable.get_text_attribute("grid_mapping")):
            # The long form lists each mapping with its coordinates, as in "osgb: x y wgs84: lat lon".
            pairs = re.findall(r"(\S+): *((?:[^\s:]+(?: +|$))+)", attribute)
            names |= {key for key, words in pairs if axes[0] in words.split()} if pairs else {attribute}
    names &= {*variables}
    is_rotated = space == "latlon" and variables[axes[0]].get_text_attribute("standard_name") == "grid_latitude"
    if is_rotated and not names:
        raise ValueError(f"{axes[0]!r} is relative to a rotated pole, but no grid mapping defines the pole; add one")
    if not names or len(axes) < 2 or space == "radec":
        return None
    roles = [
        variables[name].get_text_attribute("standard_name") or variables[name].get_text_attribute("axis") or name
        for name in axes[:2]
    ]
    is_plane = space == "euclidean" and all(map(re.fullmatch, _PROJECTED_ROLES, map(str.lower, roles)))
    axis_units = [variables[name].get_text_attribute("units") for name in axes[:2]] if is_plane else []
    crs, *others = (_make_crs(name, variables[name], axis_units) for name in sorted(names))
    if any(other != crs for other in others):
        raise ValueError(f"the variables have different grid mappings, {sorted(names)}; split the file")
    if space == "euclidean":
        return crs if is_plane and crs.is_projected else None
    return _make_latlon_crs(crs, is_rotated=is_rotated)


def _make_crs(name: str, mapping: Variable, axis_units: Sequence[str]) -> pyproj.CRS:
    """`axis_units` are those of projected x and y, and empty for other coordinates."""
    import pyproj
    from pyproj.crs.coordinate_operation import ToWGS84Transformation

    attrs = {key: np.asarray(value).squeeze().tolist() for key, value in mapping.attrs.items()}
    attrs |= {key: decode_attribute(value) for key, value in attrs.items() if isinstance(value, bytes)}
    try:
        if "crs_wkt" in attrs or "spatial_ref" in attrs:
            return pyproj.CRS.from_cf(attrs)
        # Given one standard parallel, pyproj takes it for the origin, or the equator for the second one.
        parallel = attrs.get("standard_parallel")
        if attrs.get("grid_mapping_name") in _CONIC_PROJECTIONS and isinstance(parallel, int | float):
            is_lambert = attrs["grid_mapping_name"] == "lambert_conformal_conic"
            if not is_lambert or attrs.get("latitude_of_projection_origin", parallel) != parallel:
                attrs["standard_parallel"] = [parallel, parallel]
        crs = pyproj.CRS.from_cf(attrs)
        if crs.is_projected:
            # CF gives false origins in the unit of the coordinates, but pyproj takes them as meters.
            for key, unit in zip(("false_easting", "false_northing"), axis_units):
                if key in attrs and (convert := _make_converter(unit, crs, "projected coordinates")):
                    attrs[key] = convert(np.array([float(attrs[key])])).item()
            return pyproj.CRS.from_cf(attrs)
        if "towgs84" in attrs:  # pyproj applies it only to projections
            parameters = map(float, mapping.get_text_attribute("towgs84").replace(",", " ").split())
            return pyproj.crs.BoundCRS(crs, WGS84, ToWGS84Transformation(_get_datum_crs(crs), *parameters))
        return crs
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise ValueError(f"the grid mapping {name!r} cannot be read ({error}); correct it") from None


def _get_datum_crs(crs: pyproj.CRS) -> pyproj.CRS:
    """Return the geographic system that a projected or rotated one is derived from."""
    crs = unbind_crs(crs)
    return (crs.source_crs if crs.is_derived and crs.is_geographic else crs.geodetic_crs) or crs


def _make_latlon_crs(crs: pyproj.CRS, *, is_rotated: bool) -> pyproj.CRS | None:
    """Return the system of latitudes on the grid `crs`: true ones, unless `is_rotated`."""
    import pyproj

    datum = _get_datum_crs(crs)
    if crs.is_bound:
        return crs if is_rotated else pyproj.crs.BoundCRS(datum, crs.target_crs, crs.coordinate_operation)
    # The best match shows only that PROJ knows the datum, which is then kept as declared.
    if datum.to_epsg() or not _is_nominal_earth(datum):
        return crs if is_rotated else datum
    pole = {key: value for key, value in crs.to_cf().items() if key in _ROTATED_POLE_ATTRIBUTES}
    return pyproj.CRS.from_cf(pole) if is_rotated else None


def _is_nominal_earth(datum: pyproj.CRS) -> bool:
    """Return whether an unnamed datum uses WGS 84 latitudes unchanged, as a model's sphere does."""
    if datum.ellipsoid is None or (datum.prime_meridian and datum.prime_meridian.longitude):
        return False
    semi_axes = (datum.ellipsoid.semi_major_metre, datum.ellipsoid.semi_minor_metre)
    if semi_axes[0] == semi_axes[1]:
        return math.isclose(semi_axes[0], _WGS84_SEMI_AXES[0], rel_tol=_MODEL_RADIUS_TOLERANCE)
    return np.allclose(semi_axes, _WGS84_SEMI_AXES, rtol=0, atol=1)


def _find_satellite_height(crs: pyproj.CRS) -> float | None:
    """Return the height in meters for a geostationary projection, and None for any other."""
    operation = unbind_crs(crs).coordinate_operation
    if operation is None or not operation.method_name.lower().startswith("geostationary"):
        return None
    height = next(parameter for parameter in operation.params if parameter.name.lower() == "satellite height")
    return float(height.value) * height.unit_conversion_factor


def _make_converter(unit: str, crs: pyproj.CRS, label: str) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the conversion from `unit` to the unit of `crs`, or None if they are equal."""
    meters_per_unit = crs.axis_info[0].unit_conversion_factor
    if unit in ("", crs.axis_info[0].unit_name):
        return None
    if parse_unit(unit).arcseconds and (height := _find_satellite_height(crs)):
        # CF stores a geostationary grid as scan angles, and PROJ as those times the satellite's height.
        return lambda values: (
            convert_to_scale(values.astype(np.float64), unit, _RADIAN, label) * (height / meters_per_unit)
        )

    def convert(values: np.ndarray) -> np.ndarray:
        return convert_to_scale(values, unit, UnitScale(meters=meters_per_unit), label)

    return None if math.isclose(convert(np.ones(1))[0], 1, rel_tol=1e-13) else convert


def convert_projected_field(field: Field, crs: pyproj.CRS) -> Field:
    """Return `field` in the unit of `crs`. Grids are often stored in kilometers, or as scan angles."""
    convert = _make_converter(field.unit, crs, f"coordinate {field.key!r} of a projected grid")
    if convert is None:
        return field._replace(unit="")

    def decode(stored: np.ndarray) -> Decoded:
        values, missing = field.decode(stored)
        return convert(values), missing

    return Field(field.key, np.dtype(np.float64), "", decode)
