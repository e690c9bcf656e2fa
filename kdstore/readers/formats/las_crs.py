"""The coordinate reference system that a LAS header declares, as WKT or as GeoTIFF keys."""

import hashlib
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from laspy.vlrs.known import GeoDoubleParamsVlr, GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from ...inputs import crs

if TYPE_CHECKING:
    import laspy
    import pyproj

# GeoTIFF's keys, and its codes for their values.
_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_PROJECTION_PARAMETERS = (3074, 3075, *range(3078, 3097))
_PROJECTION, _USER_DEFINED = 3074, 32767
_DOUBLE_PARAMS_TAG = 34736
_GEOGRAPHIC_MODEL = 2
_EPSG_CODES = range(1024, 32767)
_UNIT_CODES = {9001: "metre", 9002: "foot", 9003: "US survey foot"}
_UNITS_BY_LENGTH = {1.0: "metre", 0.3048: "foot", 0.3048006: "US survey foot"}
_UNIT_LENGTHS = {"metre": 1.0, "foot": 0.3048, "US survey foot": 1200 / 3937}


@dataclass(frozen=True, eq=False)
class DeclaredCrs:
    """A horizontal or vertical CRS. Equality compares the definitions, not their spelling."""

    name: str
    definition: pyproj.CRS | str  # the declared text, if PROJ cannot interpret it

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, DeclaredCrs)
        left, right = self.definition, other.definition
        if isinstance(left, str) or isinstance(right, str):
            return str(left) == str(right)
        return crs.are_equal(left, right)

    def __str__(self) -> str:
        return self.name


def read_declared_crs(header: laspy.LasHeader) -> tuple[dict[str, DeclaredCrs], dict[str, str]]:
    """Return the CRS and the unit of each of x, y and z that has one."""
    records = {type(record): record for record in [*header.vlrs, *(header.evlrs or ())]}
    systems: dict[str, DeclaredCrs] = {}
    units: dict[str, str] = {}
    if WktCoordinateSystemVlr in records and (text := records[WktCoordinateSystemVlr].string.strip("'\" ")):
        systems, units = _parse_crs(text) or (dict.fromkeys("xy", DeclaredCrs(text[:60], text)), {})
    elif GeoKeyDirectoryVlr in records:
        doubles = records[GeoDoubleParamsVlr].doubles if GeoDoubleParamsVlr in records else []
        keys = {
            key.id: doubles[key.value_offset].value if key.tiff_tag_location else key.value_offset
            for key in records[GeoKeyDirectoryVlr].geo_keys
            if key.tiff_tag_location == 0
            or (key.tiff_tag_location == _DOUBLE_PARAMS_TAG and key.value_offset < len(doubles))
        }
        systems, units = _parse_geotiff_keys(keys)
    # Some writers declare WGS 84 in every file, even if the coordinates are not degrees.
    if units.get("x") == "degree" and max(abs(header.mins[1]), abs(header.maxs[1])) > 360:
        warnings.warn(
            f"ignored the LAS reference system '{systems.get('x', 'geographic')}', because the y "
            "coordinates are not degrees; pass the correct one to build as `crs=`",
            stacklevel=1,
        )
        return {}, {}
    return systems, units


def make_compound_crs(systems: Mapping[str, object], units: Mapping[str, str]) -> str | None:
    """Return the CRS as an index stores it, in the header's `units`, or None if x and y have none."""
    horizontal, vertical = (getattr(systems.get(axis), "definition", "") for axis in "xz")
    if isinstance(horizontal, str):
        return _make_engineering_crs(str(systems["x"]), horizontal, units.get("x")) if horizontal else None
    horizontal = _replace_unit(horizontal, units.get("x"))
    if not isinstance(vertical, str) and vertical.is_vertical:
        vertical = _replace_unit(vertical, units.get("z"))
        name = f"{horizontal.name} + {vertical.name}"
        return crs.normalize_crs(crs.import_pyproj().crs.CompoundCRS(name, [horizontal, vertical]))
    return crs.normalize_crs(horizontal)


def _replace_unit(system: pyproj.CRS, unit: str | None) -> pyproj.CRS:
    """Return `system` with its axes in the length `unit`, which a GeoTIFF key sets independently."""
    if unit not in _UNIT_LENGTHS or unit in (_parse_crs(system.srs) or ({}, {}))[1].values():
        return system
    definition = system.to_json_dict()
    definition.pop("id", None)
    definition["name"] += f" ({unit})"
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit, "conversion_factor": _UNIT_LENGTHS[unit]}
    return crs.import_pyproj().CRS.from_json_dict(definition)


def _make_engineering_crs(name: str, declaration: str, unit: str | None) -> str | None:
    """Return a system for a `declaration` that PROJ cannot interpret, which equals no other system."""
    digest = hashlib.sha256(declaration.encode()).hexdigest()[:16]
    name = re.sub(r'["{}]', "'", name)  # a quote ends a WKT name, and pyproj takes a brace for JSON
    length = _UNIT_LENGTHS.get(unit or "", 1)
    return crs.normalize_crs(
        f'ENGCRS["{name}",EDATUM["LAS declaration {digest}"],CS[Cartesian,2],'
        f'AXIS["x",east],AXIS["y",north],LENGTHUNIT["{unit or "unknown"}",{length}]]'
    )


def _parse_geotiff_keys(keys: dict[int, float]) -> tuple[dict[str, DeclaredCrs], dict[str, str]]:
    systems: dict[str, DeclaredCrs] = {}
    units: dict[str, str] = {}
    is_geographic = keys.get(_MODEL, _GEOGRAPHIC_MODEL) == _GEOGRAPHIC_MODEL and not keys.get(_PROJECTED)
    for key, axes in ((_GEOGRAPHIC if is_geographic else _PROJECTED, "xy"), (_VERTICAL, "z")):
        # Old files have datums' codes as their vertical system, and some of those now name projections.
        if (
            keys.get(key, 0) in _EPSG_CODES
            and (parsed := _parse_crs(f"EPSG:{keys[key]}"))
            and parsed[0].keys() <= {*axes}
        ):
            systems, units = systems | parsed[0], units | parsed[1]
    parameters = {key: keys[key] for key in _PROJECTION_PARAMETERS if key in keys}
    if "x" not in systems and parameters:
        systems |= dict.fromkeys("xy", _make_custom_crs(parameters, keys.get(_GEOGRAPHIC)))
    elif "x" not in systems and keys.get(_PROJECTED, 0) not in (0, _USER_DEFINED):
        name = f"GeoTIFF projection code {keys[_PROJECTED]}"
        systems |= dict.fromkeys("xy", DeclaredCrs(name, name))
    if is_geographic and keys.get(_MODEL):
        units = dict.fromkeys("xy", "degree") | units
    elif not is_geographic and keys.get(_LINEAR_UNIT) in _UNIT_CODES:
        units |= dict.fromkeys("xy", _UNIT_CODES[int(keys[_LINEAR_UNIT])])
    if keys.get(_VERTICAL_UNIT) in _UNIT_CODES:
        units["z"] = _UNIT_CODES[int(keys[_VERTICAL_UNIT])]
    return systems, units


def _make_custom_crs(parameters: dict[int, float], geographic_code: float | None) -> DeclaredCrs:
    """Return the system for GeoTIFF projection keys, with a definition if they consist of EPSG codes."""
    keys = ({_GEOGRAPHIC: geographic_code} if geographic_code else {}) | parameters
    key_values = ", ".join(f"{key}: {value}" for key, value in keys.items())
    pyproj, name = crs.import_pyproj(), f"a custom projection (GeoTIFF keys {key_values})"
    if parameters.keys() == {_PROJECTION}:
        with suppress(pyproj.exceptions.CRSError):
            conversion = pyproj.crs.CoordinateOperation.from_epsg(parameters[_PROJECTION])
            geodetic_crs = pyproj.CRS(f"EPSG:{geographic_code}")
            return DeclaredCrs(name, pyproj.crs.ProjectedCRS(conversion, name, geodetic_crs=geodetic_crs))
    return DeclaredCrs(name, name)


@cache  # the tiles of a survey declare the same CRS
def _parse_crs(text: str) -> tuple[dict[str, DeclaredCrs], dict[str, str]] | None:
    pyproj = crs.import_pyproj()
    with suppress(pyproj.exceptions.CRSError):
        compound = crs.unbind_crs(pyproj.CRS(text))
        systems, units = {}, {}
        for component in map(crs.unbind_crs, compound.sub_crs_list or [compound]):
            for axis, info in zip("z" if component.is_vertical else "xyz", component.axis_info):
                definition = component if component.is_geocentric else component.to_2d()
                systems[axis] = DeclaredCrs(component.name, definition)
                is_angle = component.is_geographic and axis != "z"
                length_unit = _UNITS_BY_LENGTH.get(round(info.unit_conversion_factor, 7))
                units[axis] = length_unit if length_unit and not is_angle else info.unit_name.lower()
        return systems, units
    return None
