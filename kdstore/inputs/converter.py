"""Conversion of coordinates and distances to the axes, units and reference system of one index."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..spaces import Euclidean, LatLon, RaDec, Space, make_space
from ..store.layout import Array
from . import axis_names, sky, units
from .axis_units import AxisUnits, convert_axes, expand_unit, fill_missing_units, resolve_axis_units
from .numbers import reject_non_arrays, to_float_array
from .tables import Table, as_geometry_table, as_table, get_column_unit, slice_rows

if TYPE_CHECKING:
    from . import crs
    from .geometries import Geometry

type Frame = crs.Frame  # a lazy alias: the module is imported on first use

_PLAIN_ITEM_TYPES = (float, int, list, tuple)


class IndexDescription(Protocol):
    """The attributes of an index that determine how its input is converted."""

    @property
    def space(self) -> str: ...
    @property
    def ndim(self) -> int: ...
    @property
    def period(self) -> Sequence[float | None] | None: ...
    @property
    def names(self) -> Sequence[str] | None: ...
    @property
    def crs(self) -> str | None: ...


def _import_crs() -> ModuleType:
    from . import crs

    return crs


class Door:
    """Converts any library's coordinates and distances to plain floats for one index.

    Create one with `Door.of`. Its output is in the index's axis order: (latitude, longitude) in degrees for
    "latlon", and ICRS (right ascension, declination) in degrees for "radec".

    Parameters
    ----------
    space : Space
        The index's space, with its dimension and period.
    names : sequence of str or None
        The coordinates' names, to which a table's columns are matched.
    crs : str, optional
        The reference system into which geometries are transformed.
    coordinate_units : sequence of str or None, optional
        The unit of each axis of a Euclidean index that has no `crs`.

    Examples
    --------
    >>> import kdstore
    >>> from kdstore.adapting import Door
    >>> converter = Door.of(kdstore.build(None, [[46.9, 7.4]], space="latlon", names=["lat", "lon"]))
    >>> converter.coordinates({"longitude": 8.5, "latitude": 47.4}, "queries").tolist()
    [47.4, 8.5]
    >>> converter.distance("500m", "r")
    0.5
    """

    def __init__(
        self,
        space: Space,
        names: Sequence[str] | None,
        crs: str | None = None,
        coordinate_units: AxisUnits | None = None,
    ) -> None:
        self.space, self.names, self.crs, self.coordinate_units = space, names, crs, coordinate_units

    @classmethod
    def of(cls, index: IndexDescription) -> Door:
        """Return the converter for an index.

        Parameters
        ----------
        index : Index
            Or any object with its `space`, `ndim`, `period`, `names` and `crs`.
        """
        space = make_space(index.space, index.ndim, index.period)
        return cls(space, index.names, index.crs, getattr(index, "coordinate_units", None))

    @property
    def frame(self) -> Frame:
        """The index's space name, dimension, reference system, names and units."""
        space = self.space
        return _import_crs().Frame(space.name, space.dims, self.crs, self.names, self.coordinate_units)

    def flat(self) -> Door:
        """Return the converter for the first two axes alone."""
        period = self.space.period and self.space.period[:2]
        names, axis_units = self.names and self.names[:2], self.coordinate_units and self.coordinate_units[:2]
        return Door(make_space(self.space.name, 2, period), names, self.crs, axis_units)

    def coordinates(self, value: Any, argument_name: str, rows: slice | None = None, first_row: int = 0) -> Array:
        """Convert points to floats in the index's axis order, units and reference system.

        Parameters
        ----------
        value : array_like, table, row, point geometries or SkyCoord
            The points. An array has the coordinates on its last axis, and a table is matched by name.
        argument_name : str
            A plural noun for `value` in error messages, such as "queries".
        rows : slice, optional
            The rows to convert. By default, all of them.
        first_row : int, default 0
            The number that error messages give to the first converted row.

        Returns
        -------
        ndarray of float32 or float64, shape (..., d)
            With NaN for missing values. An array's d is not checked against the index; `queries` does that.

        Raises
        ------
        TypeError
            If `value` does not hold real numbers.
        ValueError
            If its names, units or reference system do not fit the index, or float64 would round an integer.
        """
        cls = type(value)
        if (cls is np.ndarray and value.dtype.kind not in "OV") or (
            cls in (list, tuple) and value and type(value[0]) in _PLAIN_ITEM_TYPES
        ):
            return to_float_array(value, argument_name, self._convert_units, rows, first_row)
        if sky.is_sky(value):
            value = value if rows is None else value[rows]
            return sky.convert_sky_coordinates(value, self.space, argument_name)
        if table := value if cls is Table else as_geometry_table(value) or as_table(value):
            return self._convert_table(table, argument_name, rows, first_row)
        if cls in (list, tuple) and value and (sky.is_sky(value[0]) or as_table(value[0])):  # named rows
            selected = value if rows is None else value[rows]
            value, rows = [self.coordinates(row, argument_name, None, first_row) for row in selected], None
        convert = partial(self._convert_units, is_unit_optional=units.is_dataset(value))
        return to_float_array(value, argument_name, convert, rows, first_row)

    def queries(self, x: object) -> tuple[Array, tuple[int, ...]]:
        """Return the queries as an array of shape (m, ndim), and the shape of the batch.

        Parameters
        ----------
        x : array_like of shape (..., ndim)
            Or anything else that `coordinates` converts. Another shape raises ValueError.
        """
        array, dims = self.coordinates(x, "queries"), self.space.dims
        if array.shape[-1:] != (dims,):
            raise ValueError(f"queries must have the shape (..., {dims}), not {array.shape}")
        return array.reshape(-1, dims), array.shape[:-1]

    def box(self, lo: object, hi: object) -> tuple[Array, Array]:
        """Return a box's corners as two float64 arrays of shape (ndim,).

        Parameters
        ----------
        lo, hi : array_like of shape (ndim,)
            Or any other point that `coordinates` converts. Another shape, or NaN, raises ValueError.
        """
        return self._convert_corner(lo, "lo"), self._convert_corner(hi, "hi")

    def distances(self, value: Any, argument_name: str = "radii") -> Array:
        """Convert distances to km for "latlon", arcseconds for "radec", or else the coordinates' unit.

        Parameters
        ----------
        value : array_like, quantity, str, or list of str
            Plain numbers are already in the index's unit. Text may have a unit, as in "2.5km".
        argument_name : str, default "radii"
            A plural noun for `value` in error messages.

        Returns
        -------
        ndarray of float32 or float64
            In the shape of `value`.

        Raises
        ------
        ValueError
            If the text is not a distance, or the unit cannot be converted to the index's.
        """
        if isinstance(value, str):
            number, unit = units.parse_distance(value, argument_name)
            return self._convert_distances(np.array(number), unit, argument_name) if unit else np.array(number)
        if type(value) in (list, tuple) and str in map(type, value):
            value = [self.distances(item, argument_name) for item in value]
        return to_float_array(value, argument_name, self._convert_distances)

    def distance(self, value: Any, argument_name: str) -> float:
        """Convert one distance, as `distances` does.

        Parameters
        ----------
        value : float, quantity or str
            An array raises TypeError.
        argument_name : str
            The parameter's name in error messages.
        """
        if type(value) in (float, int):
            return float(value)
        if value is None or (array := self.distances(value, f"values of {argument_name}")).ndim:
            raise TypeError(f"{argument_name} must be one number, not {value!r}")
        return float(array)

    def placed(self, points: Array, crs: object, argument_name: str = "geometries") -> Array:
        """Return geometries' vertices in the index's axis order and system, with the shape (n, ndim).

        Parameters
        ----------
        points : ndarray of shape (n, 2) or (n, 3)
            Rows of x (east), y (north) and optionally z.
        crs : anything that pyproj reads, or None
            Their reference system. One with no accurate transformation to the index's raises ValueError.
        argument_name : str, default "geometries"
            A plural noun for `points` in error messages.
        """
        module = _import_crs()
        return module.convert_geometry_points(points, module.normalize_crs(crs), self.frame, argument_name)

    def moves(self, crs: object) -> bool:
        """Return whether geometries need a transformation, which would bend their straight edges.

        Parameters
        ----------
        crs : anything that pyproj reads, or None
            The geometries' reference system.
        """
        module = _import_crs()
        source = module.Frame(Euclidean.name, self.space.dims, module.normalize_crs(crs))
        return module.needs_transformation(source, self.frame)

    def _resolve_units(self, declared_units: Sequence[object]) -> list[str | None]:
        return resolve_axis_units(declared_units, self.crs, self.coordinate_units, self.names)

    def _convert_units(
        self,
        values: Array,
        unit: object,
        argument_name: str,
        axis: int | None = None,
        *,
        is_unit_optional: bool = False,
    ) -> Array:
        """Convert whole points, or the values of one `axis`, from `unit` to the index's units.

        With `is_unit_optional`, an axis for which the index has no unit is left unchanged.
        """
        if self.space.is_sphere:
            return units.convert_to_scale(values, unit, self.space.coordinate_scale, argument_name)
        declared = expand_unit(unit, self.space.dims)
        targets = self._resolve_units(declared)
        if is_unit_optional:
            targets = fill_missing_units(targets, declared) or targets
        if axis is not None or len({*zip(map(str, declared), targets)}) == 1:
            return units.convert_to_unit(values, declared[axis or 0], targets[axis or 0], argument_name)
        if values.shape[-1:] != (self.space.dims,):
            raise ValueError(f"the index's axes have the units {targets}; pass the {argument_name} as named columns")
        return convert_axes(values, declared, targets, argument_name)

    def _convert_distances(self, values: Array, unit: object, argument_name: str) -> Array:
        if self.space.is_sphere:
            return units.convert_to_scale(values, unit, self.space.distance_scale, argument_name)
        first, *others = self._resolve_units([None] * self.space.dims)
        has_one_unit = all(units.are_equivalent(first, other) for other in others)
        return units.convert_to_unit(values, unit, first if has_one_unit else None, argument_name)

    def _convert_corner(self, value: object, name: str) -> Array:
        corner = self.coordinates(value, "box corners").astype(np.float64)
        if corner.shape != (self.space.dims,) or np.isnan(corner).any():
            raise ValueError(f"{name} must be {self.space.dims} numbers, none of them NaN, not {corner.tolist()}")
        return corner

    def _convert_table(self, table: Table, argument_name: str, rows: slice | None, first_row: int) -> Array:
        if (positions := sky.find_sky_column(table)) is not None and isinstance(self.space, RaDec):
            return sky.to_icrs_degrees(positions if rows is None else positions[rows])
        names = table.names or ()
        if table.geometry and not axis_names.prefers_columns(names, self.names, has_crs=bool(self.crs)):
            return self._convert_geometries(table, table.geometry, argument_name, rows, first_row)
        if not table.columns:
            raise ValueError(f"the {argument_name} have no columns")
        if not (names and self.crs and (pair := self._find_latlon_columns(names))):
            return self._stack_columns(table, argument_name, rows, first_row)
        table = Table([names[index] for index in pair], [table.columns[index] for index in pair])
        angles = Door(LatLon(2), None)._stack_columns(table, argument_name, rows, first_row)
        points = self.placed(angles.reshape(-1, 2)[:, ::-1], _import_crs().WGS84, argument_name)
        return points.reshape(*angles.shape[:-1], self.space.dims)

    def _convert_geometries(
        self, table: Table, geometry: Geometry, argument_name: str, rows: slice | None, first_row: int
    ) -> Array:
        values = table.columns[[*map(str, table.labels)].index(geometry.name)]
        values = values if rows is None else slice_rows(values, rows)
        points = geometry.read_coordinates(values, lambda row: f"row {first_row + row} of the {argument_name}")
        shape = np.shape(values) if geometry.encoding == "shapely" else (len(points),)
        return self.placed(points, geometry.crs, argument_name).reshape(*shape, self.space.dims)

    def _stack_columns(self, table: Table, argument_name: str, rows: slice | None, first_row: int) -> Array:
        """Convert column by column, since converting mixed dtypes at once would round large integers."""
        names, order, axes = table.names, self._select_columns(table, argument_name), []
        for axis, index in enumerate(order):
            column = table.columns[index]
            convert = partial(self._convert_units, axis=min(axis, self.space.dims - 1))
            values = to_float_array(column, argument_name, convert, rows, first_row)
            if names and (unit := units.get_heading_unit(names[index])) and get_column_unit(column) is None:
                values = convert(values, unit, argument_name, is_unit_optional=True)
            axes.append(values)
        if len(shapes := {values.shape for values in axes}) != 1:
            raise ValueError(f"the {argument_name} need columns of one shape, not {sorted(shapes)}")
        points = np.stack(axes, axis=-1)
        if table.astropy_table is None or not isinstance(self.space, RaDec) or len(axes) != 2:
            return points
        from .sky_frames import convert_to_icrs

        return convert_to_icrs(points, table.astropy_table, [table.labels[index] for index in order])

    def _select_columns(self, table: Table, argument_name: str) -> Sequence[int]:
        """Return the index of the table's column for each axis."""
        if not any(isinstance(label, str) for label in table.labels):
            return range(len(table.columns))
        header = [*map(str, table.labels)]
        try:
            order = axis_names.match_columns(header, self.names, self.space, argument_name)
            fixed_axes = self.space.axes if self.space.is_sphere or self.crs else ()
            selected = [header[index] for index in order]
            axis_names.require_matching_names(self.names, selected, fixed_axes, argument_name)
        except ValueError:
            for column in table.columns:  # a column of geometries is the likelier cause
                reject_non_arrays(column, argument_name)
            raise
        return order

    def _find_latlon_columns(self, header: Sequence[str]) -> list[int] | None:
        """Find the latitude and longitude in a table that lacks the axes of a projected index."""
        if self.space.is_sphere or axis_names.has_columns(header, self.names):
            return None
        if axis_names.detect_axes(header, [Euclidean.name]):
            return None
        return axis_names.find_unique_pair(header, LatLon.name)


def merge_declared_units(converter: Door, points: Any, *, include_quantities: bool) -> list[str | None] | None:
    """Return the units of a Euclidean index, with any that it lacks taken from a chunk of `points`.

    Quantities all count as having the first one's unit, so that they are converted to it.
    """
    dims = converter.space.dims
    while (table := as_table(points)) is None and type(points) in (list, tuple) and points:
        points = points[0]
    if table is None:
        has_unit = include_quantities or units.is_dataset(points)
        declared = expand_unit(units.get_unit(points) if has_unit else None, dims)
    else:
        order = converter._select_columns(table, "points")
        declared = [get_column_unit(table.columns[index]) if include_quantities else None for index in order]
        first_unit = next((unit for unit in declared if unit is not None), None)
        headings = [units.get_heading_unit(str(table.labels[index])) for index in order]
        declared = [heading if unit is None else first_unit for unit, heading in zip(declared, headings)]
        declared = declared if len(declared) == dims else [None] * dims
    return fill_missing_units(converter._resolve_units(declared), declared)
