"""Exact conversion of any library's numbers to NumPy arrays of floats or ids."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..kernels.id_mapping import MISSING
from ..store.layout import Array
from . import packing, units
from .tables import UnitColumn, slice_rows

type RowLocator = Callable[[int], str]  # describes a row for an error message, as in "line 12"

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude
FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_LIST_TYPES = {list, tuple}


def to_float_array(
    value: Any,
    argument_name: str,
    convert: units.UnitConverter | None = None,
    rows: slice | None = None,
    first_row: int = 0,
) -> Array:
    """Return a float32 or float64 array with exactly the values in `rows`, and NaN where they are missing.

    Values that have a unit pass through `convert`, if it is given. Errors number rows from `first_row`.
    """
    if type(value) is np.ndarray and value.dtype in FLOAT_DTYPES:
        return value if rows is None else value[rows]
    if isinstance(value, list | tuple) and not isinstance(value, UnitColumn):
        return _convert_list(value if rows is None else value[rows], argument_name, convert, first_row)
    if isinstance(value, int | float | np.generic):
        return _to_exact_floats(value, argument_name, first_row)
    reject_non_arrays(value, argument_name)
    value, unit = value if isinstance(value, UnitColumn) else (value, units.get_unit(value))
    attributes = packing.get_attributes(value)
    array = _unwrap_array(value if rows is None else slice_rows(value, rows), attributes)
    if hasattr(array, "mask"):
        array = np.where(array.mask, np.nan, _to_exact_floats(np.ma.filled(array, 0), argument_name, first_row))
    array = _to_exact_floats(array, argument_name, first_row)
    return array if unit is None or convert is None else convert(array, unit, argument_name)


def _convert_list(
    items: Sequence[Any], argument_name: str, convert: units.UnitConverter | None, first_row: int
) -> Array:
    types = {*map(type, items)}
    if types == {float} or (types and types <= {int, float} and max(map(abs, items)) < MAX_EXACT_INTEGER):
        return np.array(items, np.float64)  # the fast path for a single point
    if (types := _get_leaf_types(items, types)) == {float}:
        return _to_regular_array(items, argument_name)
    if any(map(_has_metadata, types)):
        items = [to_float_array(item, argument_name, convert, None, first_row) for item in items]
    return _to_exact_floats(items, argument_name, first_row)


def is_plain(items: Sequence[object]) -> bool:
    """Whether nested lists hold nothing with a unit, a mask or names, which NumPy would drop."""
    return not any(map(_has_metadata, _get_leaf_types(items, {*map(type, items)})))


def _get_leaf_types(items: Iterable[Any], types: set[type]) -> set[type]:
    """Return the types of all non-list items in nested lists, given the `types` of the top level."""
    if types.isdisjoint(_LIST_TYPES):
        return types
    lists = items if types <= _LIST_TYPES else [item for item in items if type(item) in _LIST_TYPES]
    inner_types = {*map(type, chain.from_iterable(lists))}
    inner_items = [*chain.from_iterable(lists)] if inner_types & _LIST_TYPES else ()
    return types - _LIST_TYPES | _get_leaf_types(inner_items, inner_types)


def _has_metadata(cls: type) -> bool:
    is_numeric = cls in (int, float, np.ndarray) or issubclass(cls, np.generic)
    return not is_numeric and any(hasattr(cls, name) for name in ("__array__", "_fields", "keys"))


def _unwrap_array(value: Any, attributes: packing.Attributes) -> Array:
    if hasattr(value, "null_count"):  # Arrow or Polars, which would round nullable integers to floats
        import pyarrow as pa

        column = value if isinstance(value, pa.Array) else pa.chunked_array(value)
        if pa.types.is_integer(column.type) and column.null_count:
            return np.ma.MaskedArray(np.asarray(column.fill_null(0)), np.asarray(column.is_null()))
        if pa.types.is_decimal(column.type):  # Arrow's direct cast can be wrong by one ulp
            return np.asarray(column.cast(pa.string()).cast(pa.float64()))
    elif hasattr(getattr(value, "dtype", None), "numpy_dtype") and value.dtype.kind in "biuf":
        dtype = value.dtype.numpy_dtype  # of one of pandas' nullable dtypes
        return np.ma.MaskedArray(value.to_numpy(dtype, na_value=dtype.type(0)), np.asarray(value.isna()))
    return units.strip_metadata(value, attributes)


def _to_regular_array(value: object, argument_name: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"the {argument_name} do not form a regular array; do rows differ in length?") from error


def _to_exact_floats(value: object, argument_name: str, first_row: int) -> Array:
    array = _to_regular_array(value, argument_name)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"the {argument_name} must be real numbers, not {array.dtype}")
    if array.dtype.kind == "O":
        for item in {type(item): item for item in array.flat}.values():
            reject_non_arrays(item, argument_name)
            if isinstance(item, str | bytes | complex):
                raise TypeError(
                    f"the {argument_name} must be real numbers, but some are text or complex; select the "
                    "coordinates, or pass the tables to kdstore.read_points"
                )
            if units.get_unit(item) is not None:
                raise TypeError(f"the {argument_name} are separate quantities; make them one array with one unit")
    try:
        result: Array = array.astype(np.float32 if array.dtype.str[1:] == "f4" else np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the {argument_name} must be real numbers: {error}") from None
    is_list = isinstance(value, list | tuple)  # NumPy may already have rounded a list's integers
    if (array.dtype.kind != "f" or is_list) and (is_large := np.abs(result) >= MAX_EXACT_INTEGER).any():
        originals = np.asarray(value, object) if is_list else array

        def locate_row(row: int) -> str:
            return f"row {first_row + row} of the {argument_name}"

        for index in map(tuple, np.argwhere(is_large)):
            if isinstance(originals[index], int | np.integer):
                require_exact_integer(int(originals[index]), None, locate_row, int(index[0]) if index else 0)
    return result


def require_exact_integer(integer: int, column_name: str | None, locate_row: RowLocator, row: int) -> None:
    if float(integer) != integer:
        column = "" if column_name is None else f", column {column_name!r}"
        raise ValueError(
            f"{locate_row(row)}{column}: {integer} is too large for float64 to hold exactly; subtract an "
            "offset from the coordinates, or convert them to float to accept the rounding"
        )


def require_exact_integers(values: Array, column_name: str, locate_row: RowLocator) -> None:
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        for row in np.flatnonzero((values > MAX_EXACT_INTEGER) | (values < -MAX_EXACT_INTEGER)):
            require_exact_integer(int(values[row]), column_name, locate_row, int(row))


def reject_non_arrays(value: object, argument_name: str) -> None:
    """Raise TypeError, with a hint, for an object that holds coordinates but is not a numeric array."""
    cls, dtype = type(value), getattr(value, "dtype", None)
    if hasattr(cls, "transform_to"):
        hint = "sky coordinates; pass np.column_stack([c.icrs.ra.deg, c.icrs.dec.deg]) for space='radec'"
    elif hasattr(cls, "geom_type") or getattr(dtype, "name", "") == "geometry":
        hint = (
            "geometries; pass them as one array or table, a list of tables to kdstore.read_points, "
            "or their coordinates, such as GeoPandas' get_coordinates()"
        )
    elif fields := getattr(dtype, "names", None):
        hint = f"records with the fields {list(fields)}; stack those that are coordinates with np.column_stack"
    elif hasattr(cls, "toarray"):
        hint = "a sparse matrix; make it dense with toarray()"
    elif hasattr(cls, "collect") and not hasattr(cls, "__array__"):
        hint = "a lazy table; call its collect() first"
    else:
        return
    raise TypeError(f"the {argument_name} must be numbers, but are {hint}")


def convert_periods(value: object) -> float | list[Any] | None:
    """Return one period, or one per axis with None for an open axis, as Python floats."""
    if value is None:
        return None
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return [convert_periods(item) for item in value]  # type: ignore[attr-defined]
    return to_float_array(
        value, "periods", lambda values, unit, name: units.convert_to_unit(values, unit, None, name)
    ).tolist()


def to_integer_array(value: Any, argument_name: str) -> Array:
    """Return an int64 array, with MISSING where `value` is masked."""
    array = np.asarray(list(value) if isinstance(value, set | frozenset) else value)
    if array.dtype.kind == "O" and any(isinstance(item, bool | np.bool_) for item in array.flat):
        raise TypeError(
            f"{argument_name} must be integers, not booleans with nulls; "
            "for a mask, first replace the nulls, as with fillna(False) or fill_null(False)"
        )
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{argument_name} must be integers, not {array.dtype}")
    array = array.astype(np.int64, copy=not array.flags.aligned)
    is_masked = isinstance(value, np.ndarray) and hasattr(value, "mask")  # numpy.ma is slow to import
    return np.where(value.mask, MISSING, array) if is_masked else array


def sort_unique(values: Array) -> Array:
    """Like `np.unique` for a flat array. That hashes integers, which is twenty times slower."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])
