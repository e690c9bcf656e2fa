"""Rows as an Arrow table. One kernel writes all the columns to one buffer, which Arrow does not copy."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from .. import inputs
from ..compiler import get_kernel
from ..kernels.columns import fill_arrow_buffers
from ..runtime.arrow_bridge import to_arrow
from ..runtime.resources import require_memory
from ..store.columns import find_column, get_arrow_type, locate_column
from ..store.layout import TEXT, Array
from .index_view import SnapshotReader
from .lookup import compute_result_order, expand_entries
from .segment_pruning import locate_ids
from .segment_reader import SegmentReader

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MAX_CACHED_PLANS = 1024
_NULLABLE_DTYPES = {pa.bool_().id: "boolean"} | {
    pa.type_for_alias(f"{prefix.lower()}{validity_start}").id: f"{prefix}{validity_start}"
    for prefix in ("Int", "UInt")
    for validity_start in (8, 16, 32, 64)
}
_from_buffers = pa.Array.from_buffers


class _Plan(NamedTuple):
    schema: pa.Schema
    names: tuple[str, ...]
    types: list[tuple[pa.DataType, bool]]  # each column's type, and whether it is text
    column_locations: Array
    text_bytes: float  # per row, with a margin


def read_table(reader: SnapshotReader, ids: ArrayLike, columns: Sequence[str] | str | None) -> pa.Table:
    ids = inputs.to_integer_array(ids, "ids").ravel()
    names = None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
    located = locate_ids(reader, ids, allow_missing=True)
    if len(located) == 1:
        return _read_rows(located[0].segment, expand_entries(located[0], len(ids)), names)
    table = pa.concat_tables(_read_rows(segment, entries, names) for segment, _, entries in located)
    order = compute_result_order(located, len(ids))
    if not table.num_columns:
        return _make_empty_table(len(ids))
    return declare_null_columns(table.take(to_arrow(order, order < 0)))


def declare_null_columns(table: pa.Table) -> pa.Table:
    """Apply `declare_nullable_dtypes` to the columns that have nulls. Others keep their NumPy dtypes."""
    fields = (field for field, column in zip(table.schema, table.columns) if column.null_count)
    return table.replace_schema_metadata(declare_nullable_dtypes(table.schema, fields).metadata)


def declare_nullable_dtypes(schema: pa.Schema, fields: Iterable[pa.Field]) -> pa.Schema:
    """Set the pandas metadata that maps the integer and boolean `fields` to pandas' nullable dtypes.

    Without it, `to_pandas` converts integers with a null to float64, which rounds those above 2**53.
    """
    dtypes = tuple((field.name, dtype) for field in fields if (dtype := _NULLABLE_DTYPES.get(field.type.id)))
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key != b"pandas"}
    if dtypes:
        metadata[b"pandas"] = _encode_pandas_metadata(dtypes)
    return schema.with_metadata(metadata) if metadata else schema.remove_metadata()


@functools.lru_cache(maxsize=32)
def _encode_pandas_metadata(dtypes: tuple[tuple[str, str], ...]) -> str:
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": "bool" if dtype == "boolean" else dtype.lower(),
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, dtype in dtypes
    ]
    return json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})


def _make_empty_table(count: int) -> pa.Table:
    return pa.table({"": pa.nulls(count)}).select([])  # this preserves the row count


def _make_plan(segment: SegmentReader, names: tuple[str, ...] | None) -> _Plan:
    arrays, columns = segment.arrays, segment.header.columns
    if names is not None:
        columns = [find_column(arrays, name)[1] for name in dict.fromkeys(names)]
    schema = pa.schema([(column.name, get_arrow_type(column.type, column.timezone)) for column in columns])
    plan = _Plan(
        schema,
        tuple(schema.names),
        [(arrow_type, column.type == TEXT) for arrow_type, column in zip(schema.types, columns)],
        np.array([locate_column(arrays, column.name) for column in columns], np.int64),
        1.25 * sum(column.text_bytes for column in columns) / max(1, segment.header.size),
    )
    if len(segment.column_cache) < _MAX_CACHED_PLANS:
        segment.column_cache["table", names] = plan
    return plan


def _read_rows(segment: SegmentReader, entries: Array, names: tuple[str, ...] | None) -> pa.Table:
    schema, names, types, locations, text_bytes = segment.column_cache.get(("table", names)) or _make_plan(
        segment, names
    )
    count, arrays = len(entries), segment.arrays.resident
    segment.arrays.prefetcher.fetch_column_rows(entries, names)
    if not types:
        return _make_empty_table(count)
    file_bytes, buffer_offsets = (arrays.get_bytes(arrays.is_sequential(count)), np.empty((len(types), 4), np.int64))
    capacity, required_bytes = 0, len(types) * (9 * count + 256) + int(text_bytes * count)
    while required_bytes > capacity:
        if (capacity := required_bytes) > 1 << 20:
            require_memory(capacity, f"{count:,} rows", "take fewer rows or columns at a time")
        output = np.zeros(capacity, np.uint8)
        required_bytes = get_kernel(fill_arrow_buffers)(file_bytes, locations, entries, output, buffer_offsets)
    slice_buffer = pa.py_buffer(output).slice
    columns: list[pa.Array] = []
    null_indices: tuple[int, ...] = ()
    for (arrow_type, is_text), (validity_start, values_start, text_start, null_count) in zip(
        types, buffer_offsets.tolist()
    ):
        buffers = [
            slice_buffer(validity_start, values_start - validity_start) if null_count else None,
            slice_buffer(values_start, text_start - values_start),
        ]
        if is_text:
            buffers.append(slice_buffer(text_start))
        elif null_count:
            null_indices += (len(columns),)
        columns.append(_from_buffers(arrow_type, count, buffers, null_count))
    if null_indices:
        cache_key = "nullable schema", names, null_indices
        schema = segment.column_cache.get(cache_key) or declare_nullable_dtypes(schema, map(schema.field, null_indices))
        if len(segment.column_cache) < _MAX_CACHED_PLANS:
            segment.column_cache[cache_key] = schema
    return pa.Table.from_arrays(columns, schema=schema)
