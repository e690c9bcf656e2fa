"""The unit of each axis of a Euclidean index, and the checks that coordinates agree in their units."""

from collections.abc import Sequence

import numpy as np

from ..spaces import SPHERES, Euclidean
from ..store.layout import Array, Header
from . import axis_names, units

type AxisUnits = Sequence[str | None]


def resolve_axis_units(
    declared_units: Sequence[object], crs: str | None, stored_units: AxisUnits | None, names: Sequence[str] | None
) -> list[str | None]:
    """Return the index's unit for each axis: that of its `crs`, or the stored one, or the one in its name."""
    if crs:
        from .crs import get_axis_unit

        return [get_axis_unit(crs, axis, unit) for axis, unit in enumerate(declared_units)]
    return [
        (stored_units[axis] if stored_units else None) or (units.get_heading_unit(names[axis]) if names else None)
        for axis in range(len(declared_units))
    ]


def fill_missing_units(known_units: AxisUnits, declared_units: Sequence[object]) -> list[str | None] | None:
    """Return `known_units` with each None replaced by the declared unit, or None if no axis has a unit."""
    filled = [
        known or (None if declared is None else str(declared).strip())
        for known, declared in zip(known_units, declared_units)
    ]
    return filled if any(filled) else None


def expand_unit(unit: object, dims: int) -> list[object]:
    """Return one unit per axis. An HDF5 attribute may already list them."""
    if isinstance(unit, list | tuple | np.ndarray):
        return [units.normalize_unit(item) for item in np.broadcast_to(np.asarray(unit, object), dims)]
    return [unit] * dims


def convert_axes(points: Array, declared_units: Sequence[object], target_units: AxisUnits, argument_name: str) -> Array:
    """Convert along the last axis of `points`. An axis that declares no unit is unchanged."""
    axes = [
        values if unit is None else units.convert_to_unit(values, unit, target_unit, argument_name)
        for values, unit, target_unit in zip(np.moveaxis(points, -1, 0), declared_units, target_units, strict=True)
    ]
    return np.stack(axes, axis=-1)


def strip_converted_units(names: Sequence[str], crs: str | None, *, is_sphere: bool) -> list[str]:
    """Return `names` without any unit, as in "lat [rad]", from which the values are converted."""
    stems, declared = zip(*map(units.split_heading, names))
    if not any(declared):
        return list(names)
    targets = ["deg"] * len(names) if is_sphere else resolve_axis_units(declared, crs, None, names)
    return [
        name if units.are_equivalent(unit, target) else stem
        for name, stem, unit, target in zip(names, stems, declared, targets)
    ]


def require_one_unit(names: Sequence[str], declared_units: AxisUnits) -> None:
    """Raise ValueError if the coordinates `names` declare different lengths or angles as their units."""
    if len({units.identify_unit(unit) for unit in declared_units if unit} - {None}) > 1:
        raise ValueError(
            f"the coordinates {list(names)} are in different units, {list(declared_units)}, so distances "
            "are undefined; convert them to one unit, or select other columns"
        )


def require_one_heading_unit(names: Sequence[str]) -> None:
    """Raise ValueError if x, y and z are named with different units, as in "x [m]" and "y [km]"."""
    spatial_names = [name for name in names if axis_names.infer_axis(name) in Euclidean.axes]
    require_one_unit(spatial_names, [*map(units.get_heading_unit, spatial_names)])


def require_compatible(headers: Sequence[Header], argument_name: str) -> None:
    """Raise ValueError unless indexes that are used together agree in axis names, system and units.

    Their points are already stored, so they cannot be converted.
    """
    first = headers[0]
    headers = [header for header in headers if (header.space, header.dims) == (first.space, first.dims)]
    if first.space not in SPHERES:  # a sphere fixes the order of its axes
        named = [header for header in headers if not axis_names.are_unnamed(header.names)]
        for header in named[1:]:
            if not (named[0].crs and header.crs):  # and so does a reference system
                axis_names.require_matching_names(named[0].names, header.names, (), "other index's points")
    crs = next((header.crs for header in headers if header.crs), None)
    for header in headers:
        if crs and header.crs and header.crs != crs:
            from .crs import require_same_crs

            require_same_crs(crs, header.crs, first.dims, argument_name)
    known_units = None
    for header in headers:
        if header.space in SPHERES or header.crs:
            continue
        declared = resolve_axis_units([None] * first.dims, None, header.coordinate_units, header.names)
        expected = resolve_axis_units(declared, crs, known_units, None)
        for axis, (unit, expected_unit) in enumerate(zip(declared, expected)):
            if unit and expected_unit and not units.are_equivalent(unit, expected_unit):
                raise ValueError(
                    f"{argument_name} have coordinate {axis} in different units, '{expected_unit}' and "
                    f"'{unit}'; build them in one unit"
                )
        known_units = fill_missing_units(expected, declared)
