"""The source for every library that provides its columns as NumPy arrays."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ..inputs.axis_names import has_columns
from ..inputs.axis_units import require_one_unit
from ..inputs.numbers import RowLocator, require_exact_integers
from ..inputs.packing import Packing
from ..runtime.arrow_bridge import cast_array, to_arrow
from ..store.layout import Array
from .coordinate_columns import CoordinateRequest, Coordinates, deduplicate_names
from .source import (
    CHUNK_BYTES,
    TEXT_CHUNK_ROWS,
    RawChunk,
    Source,
    choose_point_dtype,
    get_chunk_row_count,
    make_row_locator,
)

type Decoded = tuple[Array, Array | None]  # values, and a mask of the missing ones

_MAX_CELL_ELEMENTS = 16  # a wider cell is a spectrum or an image, not a few columns


class RecordChunk(Protocol):
    """Consecutive rows of a file, such as a record array or a dict of arrays."""

    def __getitem__(self, key: str, /) -> Array: ...


def decode_identity(values: Array) -> Decoded:
    return values, None


class Field(NamedTuple):
    """One column: its key in a `RecordChunk`, and how to decode it."""

    key: str
    dtype: np.dtype  # once decoded
    unit: str = ""
    decode: Callable[[Array], Decoded] = decode_identity

    def with_packing(self, packing: Packing | None) -> Field:
        return self._replace(dtype=packing.dtype, decode=packing.unpack) if packing else self


class NumpySource(Source):
    """`iter_chunks(keys, row_count)` yields the file's rows in order, with at least the fields `keys`."""

    def __init__(
        self,
        path: str,
        fields: Mapping[str, Field],
        coordinates: Coordinates,
        iter_chunks: Callable[[Sequence[str], int], Iterator[RecordChunk]],
    ) -> None:
        self.path, self.header, self.coordinates = path, list(fields), coordinates
        self._fields, self._iter_chunks = fields, iter_chunks
        names = self.coordinate_names
        self.dtype = choose_point_dtype([fields[name].dtype for name in names], names)
        self.types = {name: get_arrow_type(field.dtype) for name, field in fields.items()}
        self.units = {name: field.unit for name, field in fields.items() if field.unit}
        if coordinates.space == "euclidean":
            require_one_unit(names, [fields[name].unit for name in names])

    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        dtypes = [field.dtype for field in self._fields.values()]
        row_bytes = sum(dtype.itemsize for dtype in dtypes)
        row_count = min(get_chunk_row_count(len(dtypes)), 1 + CHUNK_BYTES // row_bytes)
        keys = list(dict.fromkeys(self._fields[name].key for name in (*self.coordinate_names, *columns)))
        if any(self._fields[name].dtype.hasobject for name in columns):
            row_count = min(row_count, TEXT_CHUNK_ROWS)
        first_row = 0
        for records in self._iter_chunks(keys, row_count):
            yield partial(self._read_chunk, records, columns, make_row_locator(first_row))
            first_row += len(records[keys[0]])

    def _read_chunk(self, records: RecordChunk, columns: Sequence[str], locate_row: RowLocator) -> RawChunk:
        cells = [cast_array(to_arrow(*self._decode_field(records, name)), self.types[name]) for name in columns]
        # A source of polygons has no coordinate columns.
        has_points = bool(self.coordinates.positions)
        points = self._read_points(records, locate_row) if has_points else np.empty((len(cells[0]), 0))
        return RawChunk(points, cells, locate_row)

    def _read_points(self, records: RecordChunk, locate_row: RowLocator) -> Array:
        names = self.coordinate_names
        axes = [self._decode_field(records, name) for name in names]
        points = np.empty((len(axes[0][0]), len(axes)), self.dtype)
        for axis, (values, missing) in enumerate(axes):
            points[:, axis] = values
            if missing is not None and missing.any():
                points[missing, axis], values = np.nan, np.where(missing, 0, values)
            require_exact_integers(values, names[axis], locate_row)
        return points

    def _decode_field(self, records: RecordChunk, name: str) -> Decoded:
        return self._fields[name].decode(records[self._fields[name].key])


def get_arrow_type(dtype: np.dtype) -> pa.DataType:
    if dtype.kind in "SUO":
        return pa.string()
    try:
        return pa.float32() if dtype == np.float16 else pa.from_numpy_dtype(dtype.newbyteorder("="))
    except pa.ArrowNotImplementedError:
        return pa.binary(dtype.itemsize)  # rejected later, and only if the column is kept


def make_unsupported_field(key: str) -> Field:
    """Return a field that raises ValueError if it is read."""

    def raise_error(records: Array) -> Decoded:
        raise ValueError(f"column {key!r} has an unsupported type; name the columns to keep with `columns=`")

    return Field(key, np.dtype("V1"), "", raise_error)


def expand_field(name: str, field: Field, cell_shape: tuple[int, ...]) -> list[tuple[str, Field]]:
    """Split a column whose cells are arrays into NAME_1, NAME_2 and so on."""

    def decode_element(index: int, records: Array) -> Decoded:
        return field.decode(records.reshape(len(records), -1)[:, index])

    if not cell_shape:
        return [(name, field)]
    if (size := math.prod(cell_shape)) > _MAX_CELL_ELEMENTS:
        return [(name, make_unsupported_field(field.key))]
    names = [name] if size == 1 else [f"{name}_{index + 1}" for index in range(size)]
    return list(zip(names, (field._replace(decode=partial(decode_element, index)) for index in range(size))))


def deduplicate_fields(fields: Sequence[tuple[str, Field]]) -> dict[str, Field]:
    return dict(zip(deduplicate_names([name for name, _ in fields]), (field for _, field in fields)))


def prefer_declared_coordinates(
    request: CoordinateRequest, header: Sequence[str], declared: Sequence[str] | None, space: str
) -> CoordinateRequest:
    """Request the coordinates that a file declares, unless the caller has chosen others."""
    if not declared or request.names or request.space not in (None, space):
        return request
    has_defaults = has_columns(header, request.defaults)
    if has_defaults or (request.default_space not in (None, space) and request.is_satisfied_by(header)):
        return request
    return replace(request, names=tuple(declared), space=space)
