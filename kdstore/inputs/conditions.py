"""Conversion of a filter's operands to the column's type, so that the kernels compare them exactly.

Operands are always handled as an array: of one value, a collection, or one value per query.
"""

import math
import numbers
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from ..store.columns import Values
from ..store.layout import TEXT, Array, Column
from . import tables, timestamps, units
from .column_conversion import (
    classify_column_type,
    classify_python_type,
    convert_column,
    convert_values,
    encode_texts,
    is_missing,
)
from .numbers import MAX_EXACT_INTEGER
from .timestamps import to_datetime64

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
OPERATORS = (*COMPARISONS, "in", "not in", "is", "is not")
_MAX_FLOAT = int(sys.float_info.max)
_EMPTY_TEXT_OFFSETS = bytes(16)  # of one empty string
_NANOSECONDS_PER_TICK = {
    np.dtype(f"M8[{unit}]"): int(np.ones((), f"m8[{unit}]") // np.timedelta64(1, "ns"))
    for unit in ("D", "h", "m", "s", "ms", "us", "ns")
}
_STRUCT_FORMATS = {name: struct.Struct("<" + code) for name, code in zip(
    ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float64"), "bBhHiIqQd"
)}  # fmt: skip


class Condition(NamedTuple):
    """The operands are laid out as a column's values are: one, a collection, or one per query."""

    column: str
    op: str
    values: bytes
    offsets: bytes  # of text
    sides: bytes  # an int8 for each number or time: the sign of (stored value - operand)
    is_per_query: bool = False

    def slice_queries(self, start: int, stop: int) -> Condition:
        if self.offsets:
            return self._replace(offsets=self.offsets[8 * start : 8 * stop + 8], sides=self.sides[start:stop])
        size = len(self.values) // max(1, len(self.sides))
        return self._replace(values=self.values[size * start : size * stop], sides=self.sides[start:stop])


def make_condition(column: Column, op: str, value: Any, shape: tuple[int, ...] | None = None) -> Condition:
    """Given the `shape` of a batch of queries, a comparison may have one value per query."""
    if op in COMPARISONS:
        if packed := _pack_exact_value(column, value):
            return Condition(column.name, op, *packed, b"\0")
        value = value.as_py() if hasattr(value, "as_py") else value
        value = value[()] if type(value) is np.ndarray and value.ndim == 0 else value
        if shape is None or not _is_collection(value):
            return _pack_condition(column, op, [value])
        values = _flatten_query_values(column.name, value, shape)
        return _pack_condition(column, op, values)._replace(is_per_query=True)
    if op not in OPERATORS:
        raise ValueError(f"op must be one of {', '.join(OPERATORS)}; not {op!r}")
    if op.startswith("is"):
        if value is not None:
            raise ValueError(f"{op!r} takes only None, which stands for any missing value, and not {value!r}")
        offsets = _EMPTY_TEXT_OFFSETS if column.type == TEXT else b""
        return Condition(column.name, op, bytes(8), offsets, b"\0")
    return _pack_condition(column, op, _flatten_members(op, value))


def _flatten_query_values(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    """Lists are flattened as Python objects, since NumPy would round them to one dtype."""
    if isinstance(values, Set | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(
            f"the condition on {name!r} needs a list or an array with a value per query, "
            f"not a {type(values).__name__}; to match any of several values, use 'in'"
        )
    is_nested = len(shape) > 1 and isinstance(values, Sequence) and all(map(_is_collection, values))
    if is_nested and len(values) == shape[0]:
        return [value for row in values for value in _flatten_query_values(name, row, shape[1:])]
    actual_shape = tuple(values.shape) if hasattr(values, "shape") else (len(values),)
    if actual_shape != shape:
        raise ValueError(
            f"the condition on {name!r} needs one value, or one per query of shape {shape}, not {actual_shape}"
        )
    if len(shape) == 1:
        return values
    if (unit := units.get_unit(values)) is not None:
        return tables.UnitColumn(units.strip_metadata(values, {}).ravel(), unit)
    return np.ravel(values)


def _flatten_members(op: str, value: Any) -> Any:
    """Return a flat collection. `value` may also be an array of any shape, or a table of one column."""
    if type(value) is np.ndarray:
        return value.ravel()
    table = None if isinstance(value, Mapping | tuple | list | set) else tables.as_table(value)
    if table and len(tables.get_shape(table)) > 1:
        if len(table.columns) != 1:
            raise ValueError(f"{op!r} takes one column of values, not {table.labels}")
        return table.columns[0]
    if not _is_collection(value):
        raise TypeError(f"{op!r} takes a collection of values, not {value!r}")
    return value


def _is_collection(value: Any) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _pack_exact_value(column: Column, value: Any) -> tuple[bytes, bytes] | None:
    """Return the bytes and offsets of a value that needs no rounding, or None. This is the fast path."""
    type_name = column.type
    try:
        if type_name == TEXT:
            return (text := value.encode(), struct.pack("<2q", 0, len(text))) if isinstance(value, str) else None
        if type_name in _STRUCT_FORMATS:
            is_integer = type(value) is int or (isinstance(value, np.integer) and value.dtype.kind != "m")
            is_exact = isinstance(value, float) and type_name == "float64" and value == value
            is_exact |= is_integer and (type_name != "float64" or abs(int(value)) < MAX_EXACT_INTEGER)
            return (_STRUCT_FORMATS[type_name].pack(value), b"") if is_exact else None
        if type_name.startswith("datetime") and isinstance(value, timestamps.Time):
            time, has_timezone = (value, False) if type(value) is np.datetime64 else to_datetime64(value)
            if has_timezone == (column.timezone is not None) or (
                column.timezone and timestamps.is_utc(column.timezone)
            ):
                (ticks,) = struct.unpack("<q", time)  # faster than tobytes
                nanoseconds = ticks * _NANOSECONDS_PER_TICK[time.dtype]
                column_ticks, remainder = divmod(nanoseconds, _NANOSECONDS_PER_TICK[np.dtype(type_name)])
                is_exact = not remainder and -(2**63) not in (ticks, column_ticks)
                return (struct.pack("<q", column_ticks), b"") if is_exact else None
    except struct.error, KeyError, ValueError:
        pass
    return None


def _pack_condition(column: Column, op: str, values: Any) -> Condition:
    if column.type == TEXT:
        texts = _collect_texts(column, values)
        assert texts.offsets is not None
        offsets = texts.offsets.astype(np.int64, copy=False).tobytes()
        return Condition(column.name, op, texts.data.tobytes(), offsets, bytes(texts.length))
    rounded, signs = round_to_column_type(column, values)
    if op not in COMPARISONS:
        rounded, signs = rounded[signs == 0], signs[:0]
    return Condition(column.name, op, rounded.tobytes(), b"", signs.tobytes())


def round_to_column_type(column: Column, values: Any) -> tuple[Array, Array]:
    """Round each value to an adjacent one of the column's type. Also return the sign of (rounded - value)."""
    dtype, groups = np.dtype(column.type), []
    for indices, operands in _group_by_type(column, values):
        if (operands != operands).any():
            raise _make_missing_value_error(column)
        convert = {"M": _round_to_times, "f": _round_to_floats}.get(dtype.kind, _round_to_integers)
        with np.errstate(all="ignore"):
            groups.append((indices, *convert(operands, dtype)))
    count = sum(len(group[1]) for group in groups)
    rounded, signs = np.empty(count, dtype), np.empty(count, np.int8)
    for indices, operands, group_signs in groups:
        rounded[indices], signs[indices] = operands, group_signs
    return rounded, signs


def _collect_values(column: Column, values: Any) -> Values | list[Any]:
    """Convert an array, which has one dtype, to `Values`, and any other collection to a list."""
    # The unit of pandas' times is their resolution.
    if (unit := tables.get_column_unit(values)) is not None and not hasattr(values, "tz"):
        if column.unit is None:
            raise _make_unit_error(column.name, unit)
        converted = convert_values(column.name, convert_column(column.name, values), unit, column.unit)
    elif not hasattr(values, "__array__") or getattr(values, "dtype", None) == np.dtype(object):
        return [_convert_quantity(column, item) for item in values] if column.unit else list(values)
    else:
        converted = convert_column(column.name, values)
    if not converted.get_validity().all():
        raise _make_missing_value_error(column)
    if not converted.length or (converted.type == TEXT and column.type != TEXT):
        return list(converted.to_numpy())
    if not _is_comparable(column, classify_column_type(str(converted.type))):
        raise _make_type_error(column, converted.slice_rows(0, 1).to_numpy()[0])
    return converted


def _convert_quantity(column: Column, item: Any) -> Any:
    """Return a scalar quantity as a number in the column's unit, and any other item unchanged."""
    if (unit := units.get_unit(item)) is None or np.ndim(item):
        return item
    values = convert_column(column.name, units.strip_metadata(item, {}).reshape(1))
    return convert_values(column.name, values, unit, column.unit).data[0]


def _is_comparable(column: Column, category: str | None) -> bool:
    categories = {classify_column_type(column.type), category}
    return len(categories) == 1 or categories == {"number", "bool"}


def _check_items(column: Column, items: list[Any]) -> set[type]:
    """Raise unless every item is comparable with the column, and return their types."""
    types = set(map(type, items))
    for cls in types:
        is_iso_time = issubclass(cls, str) and _is_comparable(column, "time")
        is_comparable = is_iso_time or (cls is not bytes and _is_comparable(column, classify_python_type(cls)))
        example = next(item for item in items if type(item) is cls)
        if is_missing(example) and (is_comparable or example is not None):
            raise _make_missing_value_error(column)
        if not is_comparable:
            unit = units.get_unit(example) if hasattr(example, "shape") else None
            raise _make_type_error(column, example) if unit is None else _make_unit_error(column.name, unit)
    return types


def _collect_texts(column: Column, values: Any) -> Values:
    collected = _collect_values(column, values)
    if isinstance(collected, list):
        _check_items(column, collected)
        return encode_texts(collected)
    return collected


def _group_by_type(column: Column, values: Any) -> Iterator[tuple[Array | slice, Array]]:
    """Yield (indices, array) for each type among `values`. Times for a column with a zone are in UTC."""
    collected, is_time = _collect_values(column, values), column.type.startswith("datetime")
    if isinstance(collected, Values):
        is_numpy = isinstance(values, np.ndarray)
        data, has_timezone = collected.data, collected.timezone is not None
        yield slice(None), _to_column_timezone(column, data, has_timezone, is_numpy) if is_time else data
        return
    types = _check_items(column, collected)
    if types in ({int}, {float}):
        yield slice(None), _to_exact_array(collected)
        return
    groups: dict[tuple[object, bool, bool], tuple[list[int], list[Any]]] = {}
    dtype = np.dtype(column.type)
    for index, item in enumerate(collected):
        value, has_timezone = to_datetime64(item) if is_time else (_to_exact_number(item, dtype), False)
        key = (getattr(value, "dtype", type(value)), has_timezone, isinstance(item, np.datetime64))
        indices, members = groups.setdefault(key, ([], []))
        indices.append(index)
        members.append(value)
    for (_, has_timezone, is_numpy), (indices, members) in groups.items():
        data = np.array(members) if is_time else _to_exact_array(members)
        data = _to_column_timezone(column, data, has_timezone, is_numpy) if is_time else data
        yield np.array(indices), data


def _to_exact_number(item: Any, dtype: np.dtype[Any]) -> Any:
    """Return an int or a float where that is exact, and otherwise a number that Python compares exactly."""
    if isinstance(item, numbers.Integral | np.bool_):
        return int(item)
    if isinstance(item, float | np.float32 | np.float16) or item != item or item in (math.inf, -math.inf):
        return float(item)
    if isinstance(item, np.floating):  # a long double
        from fractions import Fraction

        item = Fraction(*np.longdouble(item).as_integer_ratio())
    if dtype.kind == "f" and -_MAX_FLOAT <= item <= _MAX_FLOAT:
        # Decimal("0.1") means 0.1 rounded to the column's type, as a build stores it.
        with np.errstate(over="ignore"):
            if item in (Decimal(repr(float(item))), Decimal(str(dtype.type(float(item))))):
                return float(item)
    return item


def _to_exact_array(items: list[Any]) -> Array:
    """Convert Python numbers of one type. NumPy would round integers that need a sign and all 64 bits."""
    if type(items[0]) is not int:
        return np.array(items, float if type(items[0]) is float else object)
    low, high = min(items), max(items)
    dtypes = [dtype for dtype in (np.int64, np.uint64) if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max]
    return np.array(items, dtypes[0] if dtypes else object)


def _to_column_timezone(column: Column, times: Array, has_timezone: bool, is_numpy: bool) -> Array:
    name, zone = column.name, column.timezone
    if (times != times).any():
        raise _make_missing_value_error(column)
    if zone is None and has_timezone:
        raise ValueError(f"the column {name!r} has no time zone, so the compared time must not have one")
    if zone is None or has_timezone:
        return times
    if is_numpy and not timestamps.is_utc(zone):  # `take` gives UTC in this form, and pandas local time
        raise ValueError(
            f"the column {name!r} is in {zone}, and a datetime64 could be meant in that zone or in UTC; "
            f"pass '{times[0]}' for the first, or end it with 'Z' for UTC"
        )
    return timestamps.to_utc(times, zone)


def _round_to_integers(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    minimum, maximum = (int(limit) for limit in _get_dtype_limits(dtype))
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        floored = np.floor(values)
        below, above, is_inexact = floored < minimum, floored >= float(maximum + 1), floored != values
    elif values.dtype.kind == "O":
        floored = np.frompyfunc(math.floor, 1, 1)(values.clip(minimum - 1, maximum + 1))
        below, above, is_inexact = floored < minimum, floored > maximum, floored != values
    else:
        floored = values.astype(np.uint8) if values.dtype.kind == "b" else values
        below, above, is_inexact = floored < minimum, floored > maximum, np.zeros(len(values), bool)
    rounded = np.where(below | above, 0, floored).astype(dtype)
    rounded[below], rounded[above] = minimum, maximum
    return rounded, np.where(below, 1, np.where(above | is_inexact, -1, 0))


def _round_to_floats(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    if values.dtype.kind == "f":  # for a float32 column, 0.1 means float32(0.1)
        rounded = values.astype(dtype)
        return rounded, np.where(np.isinf(rounded) & np.isfinite(values), np.sign(rounded), 0)
    if values.dtype.kind == "O":  # Python compares its floats and integers exactly
        rounded = values.clip(-_MAX_FLOAT, _MAX_FLOAT).astype(np.float64).astype(dtype)
        return rounded, _compare_arrays(rounded.astype(object), values)
    rounded = values.astype(dtype)
    round_trip, signs = _round_to_integers(rounded, values.dtype)
    return rounded, np.where(signs == 0, _compare_arrays(round_trip, values), -signs)


def _round_to_times(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    values = values.astype(np.promote_types(values.dtype, "datetime64[D]"))
    source_tick, target_tick = (np.ones((), unit.str.replace("M8", "m8")) for unit in (values.dtype, dtype))
    ticks = values.view(np.int64)
    if source_tick < target_tick:
        rounded, remainder = np.divmod(ticks, int(target_tick // source_tick))
        return rounded.view(dtype), -np.sign(remainder)
    factor, (minimum, maximum) = int(source_tick // target_tick), _get_dtype_limits(dtype)
    below, above = ticks < -((2**63 - 1) // factor), ticks > (2**63 - 1) // factor
    rounded = np.where(below, minimum, np.where(above, maximum, (ticks * factor).view(dtype)))
    return rounded, below.astype(np.int8) - above


def _compare_arrays(left: Array, right: Array) -> Array:
    return np.asarray((left > right).astype(np.int8) - (left < right))


def _get_dtype_limits(dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    limits = {"b": [0, 1], "f": [-np.inf, np.inf], "M": [1 - 2**63, 2**63 - 1]}  # the minimum int64 is NaT
    return np.array(limits[dtype.kind]).astype(dtype)


def _make_missing_value_error(column: Column) -> ValueError:
    return ValueError(f"a missing value cannot be compared with {column.name!r}; to find those, use 'is' and None")


def _make_type_error(column: Column, value: object) -> TypeError:
    hint = "; to find missing values, use 'is'" if value is None else ""
    return TypeError(f"the column {column.name!r} holds {column.type}, which cannot be compared with {value!r}{hint}")


def _make_unit_error(name: str, unit: object) -> ValueError:
    return ValueError(f"the column {name!r} has no unit to convert '{unit}' to; pass plain numbers")
