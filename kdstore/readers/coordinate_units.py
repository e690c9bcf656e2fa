"""The units and reference systems that sources declare for their coordinates."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..inputs.axis_units import AxisUnits, convert_axes
from ..inputs.crs import Conversion
from ..inputs.units import are_equivalent, get_heading_unit, identify_unit, normalize_unit, parse_unit
from ..spaces import Sphere
from ..store.layout import Array
from .source import Source


def is_angle(unit: str) -> bool:
    return parse_unit(unit).arcseconds is not None


def get_angle_units(source: Source) -> list[str] | None:
    """Return the unit of each spherical coordinate, or None if no conversion to degrees is needed."""
    if source.coordinates.space == "euclidean":
        return None
    units = [source.units.get(name, "deg") for name in source.coordinate_names]
    for name, unit in zip(source.coordinate_names, units):
        if not is_angle(unit):
            raise ValueError(
                f"column {name!r} is in the unit {unit!r}, but the {source.coordinates.space} space needs "
                "angles; convert the column to degrees, or pass `space='euclidean'`"
            )
    return None if {*map(parse_unit, units)} == {Sphere.coordinate_scale} else units


def convert_to_degrees(points: Array, units: Sequence[str]) -> Array:
    return convert_axes(points, units, ["deg"] * len(units), "points")


def get_coordinate_units(source: Source) -> list[str | None]:
    """Return the unit that `source` declares for each Euclidean coordinate, unless its `crs` gives them."""
    if source.crs or source.coordinates.space != "euclidean":
        return [None] * len(source.coordinate_names)
    return [normalize_unit(source.units.get(name)) or get_heading_unit(name) for name in source.coordinate_names]


def make_unit_conversion(declared_units: AxisUnits, target_units: AxisUnits) -> Conversion | None:
    """Return the function that converts points to `target_units`, or None if they are in those already."""
    if all(unit is None or are_equivalent(unit, target) for unit, target in zip(declared_units, target_units)):
        return None
    convert = partial(convert_axes, declared_units=declared_units, target_units=target_units, argument_name="points")
    convert(np.empty((0, len(declared_units))))  # reject an incompatible unit before any row is read
    return convert


def require_one_frame(sources: Sequence[Source]) -> None:
    """Raise ValueError if two sources declare different units or reference systems for one axis."""
    first_seen: dict[tuple[str, int], tuple[Source, object, object]] = {}
    for source in sources:
        for axis, name in enumerate(source.coordinate_names):
            declarations: dict[str, tuple[object, object]] = {}  # the value, and its comparison key
            if (unit := source.units.get(name)) is not None and source.coordinates.space == "euclidean":
                declarations["unit"] = unit, identify_unit(unit) or unit  # angles are converted instead
            if name in source.reference_systems:
                declarations["reference system"] = (source.reference_systems[name],) * 2
            for attribute, (value, key) in declarations.items():
                other, other_value, other_key = first_seen.setdefault((attribute, axis), (source, value, key))
                if key is not other_key and key != other_key:
                    raise ValueError(
                        f"{source.label} has {name!r} in the {attribute} '{value}', but {other.label} "
                        f"has the {attribute} '{other_value}'; convert the files to one {attribute}, "
                        "or build an index from each"
                    )
