"""Selection from a curvilinear latitude/longitude grid by great-circle distance, for xarray."""

import copy
import math
from collections.abc import Hashable, Mapping
from typing import Self, cast

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from xarray.core.indexing import IndexSelResult
from xarray.indexes import NDPointIndex, TreeAdapter

import kdstore

__all__ = ["LatLonIndex", "LatLonTree"]

_AXES = ("latitude", "longitude")
_CF_DIRECTIONS = {"north": 0, "n": 0, "east": 1, "e": 1}  # as in "degrees_north" and "degreeE"
_CF_PACKING_ATTRIBUTES = {"_FillValue", "missing_value", "scale_factor", "add_offset"}

type Units = tuple[object, object]  # of latitude and longitude: a string, a unit object, or None for degrees


class LatLonTree(TreeAdapter):
    """A `tree_adapter_cls` for xarray's `NDPointIndex`, which measures great-circle distance.

    xarray passes an adapter neither the names nor the units of the coordinates; `LatLonIndex` reads those.

    Parameters
    ----------
    points : ndarray of shape (cells, 2)
        Latitude, then longitude. A cell with NaN in either is never selected.
    options : mapping
        "units", a pair that defaults to degrees, and "workers", which defaults to -1 for every core.

    Raises
    ------
    ValueError
        If there are not two coordinates, one is out of range, or every cell is missing.

    Examples
    --------
    >>> import xarray as xr
    >>> from kdstore.xarray import LatLonTree
    >>> grid = xr.DataArray([1, 2], {"lat": ("cell", [0.0, 0.0]), "lon": ("cell", [359.0, 5.0])}, "cell")
    >>> grid = grid.set_xindex(("lat", "lon"), xr.indexes.NDPointIndex, tree_adapter_cls=LatLonTree)
    >>> grid.sel(lat=0, lon=1, method="nearest").item()
    1
    """

    def __init__(self, points: NDArray[np.number], *, options: Mapping[str, object]) -> None:
        if points.shape[1] != 2:
            raise ValueError(f"a grid needs two coordinates, latitude and longitude, not {points.shape[1]}")
        self._build_index(points, **options)  # type: ignore[arg-type]

    def _build_index(self, points: NDArray[np.number], units: Units = (None, None), workers: int = -1) -> None:
        # Released pickles hold these attributes, so their names are fixed.
        self.units, self._workers = units, workers
        self._limit: ArrayLike = math.inf
        is_missing = np.isnan(points[:, 0]) | np.isnan(points[:, 1])
        if is_missing.all():
            raise ValueError("the grid has no cell with both a latitude and a longitude")
        # Only NaN marks a missing cell. invalid="skip" would also drop the cells that reveal swapped axes.
        self._cells = np.flatnonzero(~is_missing) if is_missing.any() else None
        coordinates = self._attach_units(points if self._cells is None else points[self._cells])
        self._index = kdstore.build(None, coordinates, space="latlon", workers=workers)

    def _attach_units(self, points: NDArray[np.number]) -> NDArray[np.number] | dict[str, xr.DataArray]:
        """Return `points` in a form that declares their units, so that the index converts them."""
        if all(unit is None for unit in self.units):
            return points
        columns = zip(_AXES, points.T, self.units)
        return {axis: xr.DataArray(values, attrs={"units": unit}) for axis, values, unit in columns}

    def _with_query_options(self, units: Units, max_distance: ArrayLike) -> Self:
        """Return a shallow copy whose queries are in `units` and must match within `max_distance` km."""
        tree = copy.copy(self)
        tree.units, tree._limit = units, max_distance
        return tree

    def query(self, points: NDArray[np.number]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Find the nearest cell to each point.

        Parameters
        ----------
        points : ndarray of shape (queries, 2)
            Latitude, then longitude, in the tree's units.

        Returns
        -------
        distances, indices : ndarray of shape (queries,)
            The distances in km, and the cells' indices in the flattened grid.

        Raises
        ------
        ValueError
            If a point is NaN or out of range.

        Examples
        --------
        >>> import numpy as np
        >>> from kdstore.xarray import LatLonTree
        >>> LatLonTree(np.array([[0, 5], [0, 359]]), options={}).query(np.array([[0, -1]]))[1]
        array([1])
        """
        queries = cast(ArrayLike, self._attach_units(points))
        neighbors = self._index.query(queries, max_distance=self._limit, workers=self._workers)
        distances, ids = neighbors.distances[:, 0], neighbors.ids[:, 0]
        if (is_unmatched := ids == kdstore.MISSING).any():
            raise KeyError(
                f"no cell is within the tolerance of {np.count_nonzero(is_unmatched)} of the labels, "
                f"such as (latitude, longitude) = {tuple(points[is_unmatched.argmax()].tolist())}"
            )
        return distances, ids if self._cells is None else self._cells[ids]

    def equals(self, other: Self) -> bool:
        left, right = self._index, other._index
        if left.build_id == right.build_id:
            return True
        if len(left) != len(right) or not np.array_equal(self._cells, other._cells):  # type: ignore[arg-type]
            return False
        return np.array_equal(left.points(left.ids), right.points(right.ids))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # the tree is immutable, and xarray makes deep copies in many operations


class LatLonIndex(NDPointIndex[LatLonTree]):
    """An `NDPointIndex` that selects by great-circle distance. Create one with xarray's `set_xindex`.

    The two coordinates may come in either order and in any unit of angle. Latitude is identified by its CF
    attributes or its name. A cell where either is missing is never selected. The one option is `workers`,
    the number of threads, which defaults to -1 for every core.

    Parameters
    ----------
    tree_obj, coord_names, dims, shape : as in `NDPointIndex`
        Supplied by xarray.

    Raises
    ------
    ValueError
        If latitude cannot be told from longitude, their dimensions differ, or a value is out of range.

    Examples
    --------
    >>> import xarray as xr
    >>> from kdstore.xarray import LatLonIndex
    >>> grid = xr.DataArray([1, 2], {"lon": ("cell", [359.0, 5.0]), "lat": ("cell", [0.0, 0.0])}, "cell")
    >>> grid.set_xindex(("lon", "lat"), LatLonIndex).sel(lat=0, lon=1, method="nearest").item()
    1
    """

    @classmethod
    def from_variables(cls, variables: Mapping[Hashable, xr.Variable], *, options: Mapping[str, object]) -> Self:
        names = _order_latitude_first(variables)
        if len({variables[name].dims for name in names}) > 1:
            raise ValueError(
                f"{names[0]!r} and {names[1]!r} must have the same dimensions, in the same order; "
                "align them with xarray.broadcast"
            )
        units = tuple(_get_unit(variables[name]) for name in names)
        values = {name: cast(xr.Variable, _extract_values(variables[name])) for name in names}
        options = {**options, "tree_adapter_cls": LatLonTree, "units": units}
        return super().from_variables(values, options=options)

    def sel(
        self, labels: dict[Hashable, object], method: str | None = None, tolerance: ArrayLike | None = None
    ) -> IndexSelResult:
        """Select the nearest cell to each label. xarray's `sel` calls this.

        Parameters
        ----------
        labels : dict
            A scalar or an array for each coordinate, in that coordinate's unit unless it declares its own.
        method : "nearest"
        tolerance : float or quantity, optional
            The maximum distance, in km unless it has a unit.

        Returns
        -------
        IndexSelResult
            An indexer for each dimension of the grid, with the labels' broadcast shape.

        Raises
        ------
        KeyError
            If a label has no cell within `tolerance`.
        ValueError
            If `method` is not "nearest", or a label is absent, NaN or out of range.

        Examples
        --------
        >>> import xarray as xr
        >>> from kdstore.xarray import LatLonIndex
        >>> grid = xr.DataArray([1, 2], {"lat": ("cell", [0.0, 0.0]), "lon": ("cell", [0.0, 5.0])}, "cell")
        >>> grid = grid.set_xindex(("lat", "lon"), LatLonIndex)
        >>> grid.sel(lat=0, lon=4, method="nearest", tolerance=200).item()
        2
        """
        label_units = (_get_unit(labels.get(name)) for name in self._coord_names)
        latitude_unit, longitude_unit = (
            grid_unit if unit is None else unit for unit, grid_unit in zip(label_units, self._tree_obj.units)
        )
        max_distance = math.inf if tolerance is None else tolerance
        tree = self._tree_obj._with_query_options((latitude_unit, longitude_unit), max_distance)
        base_index = NDPointIndex(tree, coord_names=self._coord_names, dims=self._dims, shape=self._shape)
        return base_index.sel({name: _extract_values(label) for name, label in labels.items()}, method)

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        if not isinstance(other, LatLonIndex) or (self._dims, self._shape) != (other._dims, other._shape):
            return False
        return super().equals(other, exclude=exclude)


def _order_latitude_first(variables: Mapping[Hashable, xr.Variable]) -> list[Hashable]:
    names = list(variables)
    if len(names) != 2:
        raise ValueError(f"a grid needs two coordinates, latitude and longitude, not {names}")
    first_axis, second_axis = (_identify_axis(name, variables[name]) for name in names)
    if first_axis == second_axis:
        raise ValueError(
            f"cannot tell which of {names} is latitude and which longitude; name them lat and lon, "
            "or set their standard_name attributes to 'latitude' and 'longitude'"
        )
    return names if first_axis == 0 or second_axis == 1 else names[::-1]


def _identify_axis(name: Hashable, variable: xr.Variable) -> int | None:
    """Return 0 for latitude and 1 for longitude, from the CF attributes or else a name such as "XLAT"."""
    unit = str(_get_unit(variable)).lower()
    if unit.startswith("degree") and (direction := unit[6:].lstrip("s_ ")) in _CF_DIRECTIONS:
        return _CF_DIRECTIONS[direction]
    for text in (variable.attrs.get("standard_name", ""), name):
        is_latitude, is_longitude = (axis[:3] in str(text).lower() for axis in _AXES)
        if is_latitude != is_longitude:
            return int(is_longitude)
    return None


def _get_unit(value: object) -> object:
    """Return the unit of a quantity, which xarray may wrap, or else the "units" attribute."""
    if isinstance(value, xr.DataArray | xr.Variable):
        unit = _get_unit(value.data)
        return value.attrs.get("units") if unit is None else unit
    return getattr(value, "unit", getattr(value, "units", None))


def _extract_values(value: object) -> object:
    """Return `value` without its unit, and unpacked if its file was opened without CF decoding."""
    if not isinstance(value, xr.DataArray | xr.Variable):
        return value if _get_unit(value) is None else np.asarray(getattr(value, "magnitude", value))[()]
    value = value.copy(deep=False, data=np.asarray(getattr(value.data, "magnitude", value.data)))
    if _CF_PACKING_ATTRIBUTES & value.attrs.keys():
        packed = xr.Dataset({"values": (value.dims, value.data, value.attrs)})
        return value.copy(deep=False, data=xr.decode_cf(packed)["values"].data)
    return value
