"""Buffers a column chunk by chunk, infers its type, and writes it in tree order."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from ..inputs.column_conversion import classify_column_type, convert_values, get_fill_value, promote_column_types
from ..store.columns import Values
from ..store.layout import TEXT, Array, Column, get_column_array_name
from ..store.sinks import Sink
from .external_permute import Batch, assemble_window, permute_rows
from .spill_file import SpillFile, StoredArray, load_array
from .zone_maps import write_zone_map


class _StoredValues(NamedTuple):
    type: str | None
    data: StoredArray
    offsets: StoredArray | None
    valid: StoredArray | None


def _clear_masked_values(values: Values) -> Values:
    """Data under a mask must not reach the file."""
    if values.valid is None or values.valid.all():
        return values._replace(valid=None)
    if values.offsets is None:
        return values._replace(data=np.where(values.valid, values.data, get_fill_value(values.data.dtype)))
    lengths = np.diff(values.offsets)
    if not lengths[~values.valid].any():
        return values
    offsets = np.concatenate([[0], np.cumsum(lengths * values.valid)])
    return values._replace(data=values.data[np.repeat(values.valid, lengths)], offsets=offsets)


class ColumnWriter:
    """The column's type widens to fit every chunk, unless `stored` fixes it."""

    def __init__(self, name: str, spill_file: SpillFile, stored: Column | None = None, unit: str | None = None) -> None:
        self._name, self._spill_file, self._unit = name, spill_file, unit
        self._is_untyped = stored is not None and stored.is_untyped
        self._is_fixed = stored is not None and not stored.is_untyped
        self._type: str | None = stored.type if stored else None
        self._timezone: str | None = stored.timezone if stored else None
        self._chunks: list[_StoredValues | None] = []  # None for a chunk of nulls
        self._chunk_edges = [0]
        self._has_values, self._has_nulls, self._text_bytes = self._is_fixed, False, 0

    def convert_unit(self, values: Values, unit: object) -> Values:
        """Return `values`, which are in `unit`, in the column's unit: the first one that was declared."""
        if unit is None or values.type is None or classify_column_type(values.type) != "number":
            return values
        self._unit = self._unit or str(unit).strip()
        return convert_values(self._name, values, unit, self._unit)

    def append(self, values: Values) -> None:
        is_valid = values.get_validity()
        self._has_nulls |= not is_valid.all()
        self._chunk_edges.append(self._chunk_edges[-1] + values.length)
        if not is_valid.any():  # nulls suggest a type, but do not constrain it
            if not self._has_values and values.type and not self._is_untyped:
                self._type, self._timezone = values.type, values.timezone
            self._chunks.append(None)
            return
        values = _clear_masked_values(values)
        self._widen_type(values)
        self._text_bytes += len(values.data) if values.type == TEXT else 0
        store = partial(self._spill_file.store_array, copy=True)
        data = store(values.data)
        offsets, valid = (None if array is None else store(array) for array in (values.offsets, values.valid))
        self._chunks.append(_StoredValues(values.type, data, offsets, valid))

    def _widen_type(self, values: Values) -> None:
        if not self._has_values:
            self._type, self._timezone, self._has_values = values.type, values.timezone, True
        current = Column(self._name, str(self._type), self._timezone)
        promoted = promote_column_types(current, Column(self._name, str(values.type), values.timezone))
        if not self._is_fixed:
            self._type = promoted.type
        self._convert_exactly(values)  # rejects a value that would be rounded before more input is read

    def describe(self) -> Column:
        type_name = self._type or TEXT
        is_masked = self._has_nulls and (type_name == TEXT or np.dtype(type_name).kind in "biu")
        has_only_nulls = not self._has_values and (self._is_untyped or self._has_nulls or not self._type)
        is_untyped = type_name == TEXT and has_only_nulls
        unit = self._unit if is_untyped or classify_column_type(type_name) == "number" else None
        return Column(self._name, type_name, self._timezone, is_masked, self._text_bytes, unit, is_untyped)

    def _convert_exactly(self, values: Values) -> Array:
        if values.type == self._type:
            return values.data
        dtype, is_valid = np.dtype(self._type), values.get_validity()
        with np.errstate(all="ignore"):
            data = np.where(is_valid, values.data, values.data[is_valid.argmax()])
            converted = data.astype(dtype)
            is_changed = converted.astype(data.dtype) != data
            if dtype.kind != "M":
                is_changed |= (converted < 0) != (data < 0)
        if is_changed.any():
            raise ValueError(
                f"the column {self._name!r} holds {self._type}, which would round or change the value "
                f"{data[is_changed.argmax()]}; convert the values first, or rebuild with a wider type"
            )
        return np.where(is_valid, converted, get_fill_value(dtype))

    def _load_chunk(self, column: Column, chunk_index: int) -> Values:
        """Return a chunk converted to the final type, `column`."""
        if stored := self._chunks[chunk_index]:
            offsets, valid = (None if a is None else load_array(a) for a in (stored.offsets, stored.valid))
            values = Values(stored.type, load_array(stored.data), offsets, valid)
            data, valid = self._convert_exactly(values), values.get_validity() if column.masked else None
            return Values(column.type, data, offsets, valid, column.timezone)
        row_count = self._chunk_edges[chunk_index + 1] - self._chunk_edges[chunk_index]
        valid = np.zeros(row_count, bool) if column.masked else None
        if column.type == TEXT:
            return Values(TEXT, np.empty(0, np.uint8), np.zeros(row_count + 1, np.int64), valid)
        data = np.full(row_count, get_fill_value(np.dtype(column.type)))
        return Values(column.type, data, None, valid, column.timezone)

    def read_values(self) -> Values:
        """Return the whole column in id order. It must have at least one row."""
        column, edges = self.describe(), self._chunk_edges
        batches = [
            (np.arange(start, stop), [self._load_chunk(column, index)])
            for index, (start, stop) in enumerate(itertools.pairwise(edges))
        ]
        return assemble_window(batches.__getitem__, len(batches), 0, edges[-1], 1)[0]

    def write(self, sink: Sink, column_index: int, max_bytes: int, thread_count: int) -> None:
        """Call after the sink's `rows` array is written."""
        size, column = sink.header.size, sink.header.columns[column_index]
        get_name = partial(get_column_array_name, column_index)

        def read_batch(chunk_index: int) -> Batch:
            start, stop = self._chunk_edges[chunk_index : chunk_index + 2]
            return sink.read("rows", start, stop - start), [self._load_chunk(column, chunk_index)]

        nbytes = column.text_bytes + size * (8 if column.type == TEXT else column.stored_dtype.itemsize)
        if column.type == TEXT:
            sink.write(get_name("offsets"), 0, np.zeros(1, np.int64))
        row = data_offset = 0
        for (values,) in permute_rows(
            read_batch, len(self._chunks), size, nbytes, max_bytes, self._spill_file, thread_count
        ):
            sink.write(get_name("values"), data_offset, values.data.view(column.stored_dtype))
            if values.offsets is not None:
                np.add(values.offsets, data_offset, out=values.offsets)
                sink.write(get_name("offsets"), row + 1, values.offsets[1:])
            if values.valid is not None:
                sink.write(get_name("valid"), row, values.valid.view(np.uint8))
            row, data_offset = row + values.length, data_offset + len(values.data)
            del values  # before the next window is assembled
        self._chunks.clear()
        write_zone_map(sink, column_index, max_bytes // 4)
