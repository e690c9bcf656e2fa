"""Conversion of columns from any library to the types that an index stores."""

import contextlib
import datetime
import decimal
import numbers
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..store.columns import Values, get_arrow_type
from ..store.layout import COLUMN_TYPES, TEXT, Array, Column
from . import packing, tables, timestamps, units
from .numbers import to_float_array

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_BATCH_ROWS = 1 << 18
_TEXT_COPIES = 4  # made between Python's strings or a dictionary array and the spill file


def find_column_units(columns: object) -> dict[str, str]:
    """Return the unit of each column of a mapping or a table that declares one."""
    named_columns = tables.get_named_columns(columns, keep_units=True)
    declared = {name: tables.get_column_unit(column) for name, column in named_columns.items()}
    return {name: str(unit) for name, unit in declared.items() if unit is not None}


def convert_values(name: str, values: Values, unit: object, target_unit: str | None) -> Values:
    """Convert a numeric column from `unit`. Floats keep their precision, and integers become float64."""
    if target_unit is not None and units.are_equivalent(unit, target_unit):
        return values
    data = values.data if values.valid is None else np.where(values.valid, values.data, 0)
    data = to_float_array(data, f"column {name!r}")
    converted = units.convert_to_unit(data, unit, target_unit, f"column {name!r}")
    if converted is data:
        return values
    return _make_numeric_values(name, converted.astype(data.dtype), values.valid)


def _slice_column(column: object, start: int, stop: int) -> object:
    if isinstance(column, Values):
        return column.slice_rows(start, stop)
    return tables.slice_column(column, start, stop)


def iter_value_batches(name: str, column: Any, start: int, stop: int, max_bytes: int) -> Iterator[tuple[int, Values]]:
    """Yield (first row, values) for at least one batch of `column[start:stop]`, each of about `max_bytes`."""
    row_bytes = max(32, getattr(getattr(column, "dtype", None), "itemsize", 0) * _TEXT_COPIES)
    step = max(1, min(_MAX_BATCH_ROWS, max_bytes // row_bytes))
    for first in range(start, max(stop, start + 1), step):
        end = min(first + step, stop)
        batch = _unwrap_column(name, _slice_column(column, first, end))
        batch_numbers = np.cumsum(_estimate_text_sizes(batch)) * _TEXT_COPIES // max(max_bytes, 1 << 16)
        boundaries = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), end - first]
        for low, high in zip(boundaries, boundaries[1:]):  # noqa: RUF007
            values = _slice_column(batch, low, high) if len(boundaries) > 2 else batch
            yield first + low, convert_column(name, values)


def _estimate_text_sizes(column: Any) -> Array:
    """Estimate each value's size in bytes, without copying. The result is empty unless they are text."""
    if isinstance(column, Values):
        return np.empty(0, int) if column.offsets is None else np.diff(column.offsets)
    if isinstance(column, list):
        return np.fromiter(map(operator.length_hint, column), np.int64, len(column))
    if isinstance(column, np.ndarray):
        return np.strings.str_len(np.asarray(column)) if column.dtype.kind == "T" else np.empty(0, int)
    import pyarrow as pa
    import pyarrow.compute as pc

    def get_sizes(array: pa.Array) -> Array:
        if pa.types.is_dictionary(array.type):
            sizes = get_sizes(array.dictionary)
            return sizes.take(np.asarray(array.indices.fill_null(0))) if len(sizes) else sizes
        if not _is_text(array.type) or not len(array):
            return np.empty(0, int)
        if "view" in str(array.type):  # each view is 16 bytes, and starts with the length
            return np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4][: len(array)]
        return np.asarray(pc.binary_length(array).fill_null(0))

    return np.concatenate([np.empty(0, int), *map(get_sizes, column.chunks)])


def convert_column(name: str, column: Any) -> Values:
    column = _unwrap_column(name, column)
    if isinstance(column, Values):
        return column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufM":
        valid = ~column.mask if hasattr(column, "mask") else None
        return _make_numeric_values(name, np.asarray(column), valid)
    if isinstance(column, np.ndarray):
        if column.dtype.kind not in "SUT":
            raise TypeError(_format_type_error(name, column.dtype))
        column = column.tolist()  # Arrow would truncate NumPy's strings at a NUL
    if isinstance(column, list) and column and isinstance(column[0], str):
        with contextlib.suppress(TypeError, UnicodeError):  # Arrow then handles the nulls, or reports the error
            return encode_texts(column)
    import pyarrow as pa

    try:
        return _convert_list(name, column) if isinstance(column, list) else _convert_arrow(name, column)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise ValueError(f"the column {name!r} must hold values of one type that can be stored: {error}") from None


def encode_texts(texts: list[str]) -> Values:
    """Arrow is avoided, since it would import pandas to test whether the list is a Series."""
    joined, offsets = "".join(texts), np.zeros(len(texts) + 1, np.int64)
    sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
    np.cumsum(np.fromiter(sizes, np.int64, len(texts)), out=offsets[1:])
    return Values(TEXT, np.frombuffer(joined.encode(), np.uint8), offsets)


def _unwrap_column(name: str, column: Any) -> Any:
    """Return `Values`, a list, a NumPy array that may be masked, or a chunked Arrow array."""
    column = tables.drop_unit(column)
    if isinstance(column, Values | list):
        return column
    cls = type(column)
    dtype = getattr(column, "dtype", None)
    has_interface = hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "__arrow_c_array__")
    if hasattr(dtype, "na_value") or (has_interface and not isinstance(dtype, np.dtype)):  # extension dtypes
        import pyarrow as pa

        try:
            is_stream = hasattr(cls, "__arrow_c_stream__") and not hasattr(cls, "iloc")
            array = pa.chunked_array(column) if is_stream else pa.array(column, from_pandas=True)
        except pa.ArrowException, OverflowError, TypeError:
            raise TypeError(_format_type_error(name, cls.__name__ if dtype is None else dtype)) from None
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    if not hasattr(cls, "__array__"):
        return list(column)
    array = units.strip_metadata(column, packing.get_attributes(column))
    tables.require_one_dimension(name, array)
    return array.tolist() if array.dtype.kind == "O" else array


def classify_python_type(cls: type) -> str | None:
    """Return the category of column that can hold a value of type `cls`, or None."""
    for name, members in (
        ("bool", (bool, np.bool_)),
        (TEXT, (str, bytes)),
        ("time", (datetime.date, np.datetime64)),
        (None, (np.timedelta64,)),  # which NumPy counts as an integer
        ("number", (numbers.Real, decimal.Decimal)),
    ):
        if issubclass(cls, members):
            return name
    return None


def is_non_numeric(column: Any) -> bool:
    """Whether a column holds text or times, by its type or else by its first value."""
    column = tables.drop_unit(column)
    if hasattr(column, "null_count") and hasattr(column, "type"):  # Arrow
        datatype = getattr(column.type, "value_type", column.type)
        return _is_text(datatype) or str(datatype).startswith(("time", "date"))
    if (kind := getattr(getattr(column, "dtype", None), "kind", "O")) != "O":
        return kind in "SUTM"
    items = column if isinstance(column, Iterable) else ()
    first = next((item for item in items if not is_missing(item)), None)
    return classify_python_type(type(first)) in (TEXT, "time")


def is_missing(item: object) -> bool:
    if isinstance(item, float | np.floating | np.datetime64 | decimal.Decimal):
        return bool(item != item)
    return item is None or type(item).__name__ in ("NAType", "NaTType", "MaskedConstant")


def _convert_list(name: str, items: list[Any]) -> Values:
    """Check the types first: Arrow infers one from the first items, and may coerce later ones to it."""
    import pyarrow as pa

    types = set(map(type, items)) - {type(None)}
    if len(types) > 1 or not types <= {str, bytes, bool, int, float}:
        items = [None if is_missing(item) else item for item in items]
        types = set(map(type, items)) - {type(None)}
    categories = set(map(classify_python_type, types))
    if len(categories) > 1 or None in categories:
        type_names = " and ".join(sorted(cls.__name__ for cls in types))
        raise TypeError(_format_type_error(name, type_names) + ", all of one type")
    if categories == {"time"}:
        return _convert_times(name, items, types)
    if categories == {"number"} and not types <= {int, float}:
        if len(types) == 1 and issubclass(cls := types.pop(), np.generic):
            valid = np.array([item is not None for item in items])
            data = np.array([0 if item is None else item for item in items], cls)
            return _make_numeric_values(name, data, valid)
        items = [None if item is None else _to_python_number(name, item) for item in items]
        types = set(map(type, items)) - {type(None)}
    is_unsigned = types == {int} and max(filter(None, items), default=0) >= 2**63
    return _convert_arrow(name, pa.array(items, pa.uint64() if is_unsigned else None, from_pandas=True))


def _to_python_number(name: str, item: Any) -> int | float:
    if isinstance(item, numbers.Integral):
        return int(item)
    if isinstance(item, decimal.Decimal) and item.is_finite() and int(item.as_tuple().exponent) >= 0:
        return int(item)
    rounded = float(item)
    if rounded != item and not (isinstance(item, decimal.Decimal) and decimal.Decimal(repr(rounded)) == item):
        raise ValueError(f"the column {name!r} holds {item}, which float64 would round; convert it to float or to text")
    return rounded


def _convert_times(name: str, items: list[Any], types: set[type]) -> Values:
    import pyarrow as pa

    valid_items = [item for item in items if item is not None]
    if len({getattr(item, "tzinfo", None) is None for item in valid_items}) > 1:
        raise ValueError(f"the column {name!r} mixes times with and without a time zone")
    if types in ({datetime.date}, {datetime.datetime}):
        return _convert_arrow(name, pa.array(items))
    times = [np.datetime64("NaT", "D") if item is None else timestamps.to_datetime64(item)[0] for item in items]
    promoted = np.result_type(*{time.dtype for time in times})
    for dtype in {time.dtype for time in times} - {promoted}:
        timestamps.cast_times(np.array([time for time in times if time.dtype == dtype]), promoted)
    zone = pa.scalar(valid_items[0]).type.tz if getattr(valid_items[0], "tzinfo", None) else None
    return _make_numeric_values(name, np.array(times, promoted), None)._replace(timezone=zone)


def _is_text(datatype: pa.DataType) -> bool:
    return str(datatype).removeprefix("large_").removeprefix("fixed_size_").startswith(("string", "binary"))


def _convert_arrow(name: str, array: pa.Array) -> Values:
    import pyarrow as pa

    if pa.types.is_dictionary(datatype := array.type):
        datatype = pa.large_string() if _is_text(datatype.value_type) else datatype.value_type
        array = array.cast(pa.dictionary(array.type.index_type, datatype))
    # For bytes, the cast checks that they are UTF-8.
    array = array.cast(pa.large_string() if _is_text(datatype) else datatype)
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None
    if pa.types.is_null(datatype):
        return Values(None, np.zeros(len(array), np.uint8), None, np.zeros(len(array), bool))
    if _is_text(datatype):
        _, offsets, content = array.buffers()
        offsets = np.frombuffer(offsets or bytes(8), np.int64)[array.offset : array.offset + len(array) + 1]
        text = Values(TEXT, np.frombuffer(content or b"", np.uint8), offsets)
        return text.slice_rows(0, len(array))._replace(valid=valid)
    if pa.types.is_decimal(datatype):
        array = _convert_decimals(name, array)
    if pa.types.is_boolean(datatype) or pa.types.is_integer(array.type):
        array = array.fill_null(False if pa.types.is_boolean(datatype) else 0) if array.null_count else array
    elif not (pa.types.is_floating(array.type) or pa.types.is_timestamp(datatype) or pa.types.is_date(datatype)):
        raise TypeError(_format_type_error(name, datatype))
    values = _make_numeric_values(name, array.to_numpy(zero_copy_only=False), valid)
    return values._replace(timezone=getattr(datatype, "tz", None))


def _convert_decimals(name: str, array: pa.Array) -> pa.Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    if array.type.scale <= 0:
        return array.cast(pa.int64())
    text = array.cast(pa.string())  # Arrow's direct cast to floats can be wrong by one ulp
    is_long = pc.greater(pc.binary_length(pc.utf8_trim(text, "-0.")), 15)  # float64 keeps any 15 digits
    for item in array.filter(is_long).to_pylist():
        _to_python_number(name, item)
    return text.cast(pa.float64())


def _make_numeric_values(name: str, data: Array, valid: Array | None) -> Values:
    dtype = data.dtype.newbyteorder("=")
    if dtype.name not in COLUMN_TYPES:  # half precision, or an unusual unit of time
        dtype = np.promote_types(dtype, "float32" if dtype.kind == "f" else "datetime64[s]")
    if dtype.name not in COLUMN_TYPES:
        raise TypeError(_format_type_error(name, data.dtype))
    data = data.astype(dtype, copy=False)
    if valid is not None and dtype.kind in "fM":
        data, valid = np.where(valid, data, get_fill_value(dtype)), None
    return Values(dtype.name, data, None, valid)


def _format_type_error(name: str, datatype: object) -> str:
    return f"the column {name!r} holds {datatype}; use booleans, numbers, text or timestamps"


def get_fill_value(dtype: np.dtype[Any]) -> Array:
    """Return the value that is stored in place of a missing one."""
    return np.array({"f": np.nan, "M": "NaT"}.get(dtype.kind, 0), dtype)


def classify_column_type(type_name: str) -> str:
    return type_name if type_name in (TEXT, "bool") else "time" if "datetime" in type_name else "number"


def promote_column_types(left: Column, right: Column) -> Column:
    """Return the type and time zone of a column whose chunks have both of these types."""
    name = left.name
    if classify_column_type(left.type) != classify_column_type(right.type):
        raise ValueError(f"the column {name!r} holds {left.type}, but later values are {right.type}")
    if (left.timezone is None) != (right.timezone is None):
        raise ValueError(f"the column {name!r} mixes times with and without a time zone")
    if left.type == right.type:
        return left
    promoted = np.promote_types(left.type, right.type).name
    # Only uint64 and a signed type promote to a float; they stay integers, or are rejected.
    is_integer = "int" in left.type and "int" in right.type and "float" in promoted
    return Column(name, "int64" if is_integer else promoted, left.timezone)


def promote_arrow_types(name: str, left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Apply `promote_column_types` to two Arrow types, either of which may be the null type."""
    import pyarrow as pa

    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    samples = (_convert_arrow(name, pa.nulls(0, datatype)) for datatype in (left, right))
    promoted = promote_column_types(*(Column(name, str(sample.type), sample.timezone) for sample in samples))
    return left if promoted.type == TEXT else get_arrow_type(promoted.type, promoted.timezone)
