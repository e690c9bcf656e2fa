"""Input conversion for adapters, which read another library's objects by the rules that an index applies."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .inputs import Door, packing, tables, to_float_array, units
from .inputs.numbers import is_plain
from .store.layout import Array
from .type_aliases import ArrowArray

__all__ = ["Door", "arrow_column", "is_packed", "is_table", "named_columns", "refuse_units", "without_unit"]


def is_table(value: object) -> bool:
    """Test whether an object holds its coordinates in separate columns.

    Parameters
    ----------
    value : object
        Any object. An Arrow stream is read to its end.

    Returns
    -------
    bool
        True for a DataFrame, an Arrow or astropy table, a mapping, a record array, or a row of one.

    Examples
    --------
    >>> from kdstore.adapting import is_table
    >>> is_table({"x": [1.0], "y": [2.0]}), is_table([[1.0, 2.0]])
    (True, False)
    """
    return bool(tables.as_table(value))


def is_packed(value: object) -> bool:
    """Test whether an array has attributes that change the meaning of its stored numbers.

    Parameters
    ----------
    value : object
        Any object. The ``attrs`` of an xarray, h5py, Zarr or pandas object are inspected.

    Returns
    -------
    bool
        True if they give a scale, an offset, a fill value, a valid range or a unit, as in the CF conventions.

    Examples
    --------
    >>> import xarray
    >>> from kdstore.adapting import is_packed
    >>> is_packed(xarray.DataArray([1, 2], attrs={"scale_factor": 0.5})), is_packed([1, 2])
    (True, False)
    """
    return bool(packing.get_attributes(value))


def without_unit(door: Door, value: object, argument_name: str) -> tuple[ArrayLike, Callable[[Array], Array]]:
    """Separate a lazy array of coordinates from its unit, without computing the array.

    Parameters
    ----------
    door : Door
        The converter of the index for which the coordinates are meant.
    value : array_like of shape (..., ndim)
        The coordinates, in the index's axis order, optionally wrapped by xarray or pint.
    argument_name : str
        A plural noun for `value` in error messages, such as "queries".

    Returns
    -------
    values : array_like of shape (..., ndim)
        The wrapped array.
    convert : callable
        Converts a computed block of `values` to floats in the index's unit, which is degrees on a sphere.
        It raises ValueError if the units are incompatible.

    Examples
    --------
    >>> import kdstore, xarray
    >>> from kdstore.adapting import Door, without_unit
    >>> door = Door.of(kdstore.build(None, [[0, 0]], space="radec"))
    >>> values, convert = without_unit(door, xarray.DataArray([30, 60], attrs={"units": "arcmin"}), "queries")
    >>> convert(values).tolist()
    [0.5, 1.0]
    """
    unit = units.get_unit(value)
    return units.get_magnitude(value), lambda block: to_float_array(
        tables.UnitColumn(block, unit), argument_name, door._convert_units
    )


def named_columns(columns: object) -> dict[str, Any]:
    """Split the `columns` argument of `kdstore.build` into separate columns.

    Parameters
    ----------
    columns : mapping, table or None
        One value per point in each column.

    Returns
    -------
    dict
        Each column by name, in its own library's type.

    Raises
    ------
    TypeError
        If `columns` is not a mapping or a table, or a column is not a sequence.
    ValueError
        If the names are not distinct strings.

    Examples
    --------
    >>> import numpy as np
    >>> from kdstore.adapting import named_columns
    >>> named_columns(np.array([(1.5,), (2.5,)], [("mass", "f8")]))
    {'mass': array([1.5, 2.5])}
    """
    return tables.get_named_columns(columns)


def arrow_column(name: str, values: object) -> ArrowArray:
    """Convert a column to Arrow, with the type and the nulls that `kdstore.build` would give it.

    Parameters
    ----------
    name : str
        The column's name, for error messages.
    values : array_like of shape (n,)
        Booleans, numbers, text or times. None, NaN, NaT and masked values become null.

    Returns
    -------
    pyarrow.Array of length n

    Raises
    ------
    TypeError
        If an index cannot store the values' type.
    ValueError
        If `values` is not one-dimensional, or conversion would change a value.

    Examples
    --------
    >>> from kdstore.adapting import arrow_column
    >>> arrow_column("count", [3, None]).to_pylist()
    [3, None]
    """
    from .inputs.column_conversion import convert_column

    return convert_column(name, values).to_arrow()


def refuse_units(value: Any, argument_name: str) -> None:
    """Reject quantities, for an adapter that converts numbers by another library's rules.

    Parameters
    ----------
    value : scalar, array_like or table
        Lists, object arrays and tables are searched recursively. An HDF5 or Zarr dataset may have a unit.
    argument_name : str
        The name of `value` in the error message.

    Raises
    ------
    ValueError
        If `value`, or any part of it, has a unit.

    Examples
    --------
    >>> from kdstore.adapting import refuse_units
    >>> refuse_units([[1.0, 2.0]], "points")
    """
    if type(value) in (float, int) or (type(value) is np.ndarray and not value.dtype.hasobject):
        return
    items: Iterable[object] = ()
    if isinstance(value, tables.UnitColumn):
        raise units.make_unitless_error(value.unit, argument_name)
    if isinstance(value, list | tuple):
        items = () if is_plain(value) else value
    elif type(value) is np.ndarray:
        items = {type(item): item for item in value.flat}.values()
    elif table := tables.as_table(value):
        items = table.columns
    elif (unit := units.get_unit(value)) is not None and not units.is_dataset(value):
        raise units.make_unitless_error(unit, argument_name)
    for item in items:
        refuse_units(item, argument_name)
