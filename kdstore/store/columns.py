"""Column values in bulk, and their location in a segment."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels import columns as kernel
from .arrays import Arrays
from .layout import TEXT, Array, Column, get_column_array_name

if TYPE_CHECKING:
    import pyarrow as pa

COLUMN_ARRAYS = ("values", "offsets", "valid")
_DATE = "datetime64[D]"
_KERNEL_TYPES = {"b": kernel.BOOL, "i": kernel.SIGNED, "u": kernel.UNSIGNED, "f": kernel.FLOAT, "M": kernel.TIME}


class Values(NamedTuple):
    """A range of a column. Text is UTF-8 bytes, with value i at data[offsets[i]:offsets[i + 1]]."""

    type: str | None  # None if every value is missing and the type is unknown
    data: Array
    offsets: Array | None = None
    valid: Array | None = None
    timezone: str | None = None

    @property
    def length(self) -> int:
        return len(self.data) if self.offsets is None else len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.data, self.offsets, self.valid) if array is not None)

    def get_validity(self) -> Array:
        if self.data.dtype.kind in "fM":
            return np.asarray(self.data == self.data)
        return np.ones(self.length, bool) if self.valid is None else self.valid

    def take(self, indices: Array) -> Values:
        """Return a copy of the values at `indices`. Raises IndexError if the offsets are corrupt."""
        valid = None if self.valid is None else self.valid.take(indices).view(np.uint8) != 0
        if self.offsets is None:
            return self._replace(data=self.data.take(indices), valid=valid)
        starts, ends = (edges.take(indices).astype(np.int64, copy=False) for edges in (self.offsets, self.offsets[1:]))
        if ((starts < 0) | (ends < starts) | (ends > len(self.data))).any():
            raise IndexError("text offsets out of range")
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        data = np.empty(offsets[-1], np.uint8)
        get_kernel(kernel.copy_texts)(np.ascontiguousarray(self.data), starts, ends - starts, data, offsets)
        return self._replace(data=data, offsets=offsets, valid=valid)

    def slice_rows(self, start: int, stop: int) -> Values:
        """Return a view of the values from `start` to `stop`."""
        valid = None if self.valid is None else self.valid[start:stop]
        if self.offsets is None:
            return self._replace(data=self.data[start:stop], valid=valid)
        offsets = self.offsets[start : stop + 1]
        return self._replace(data=self.data[offsets[0] : offsets[-1]], offsets=offsets - offsets[0], valid=valid)

    def to_numpy(self) -> Array:
        if self.offsets is None:
            return self.data if self.valid is None else np.ma.MaskedArray(self.data, ~self.valid)
        content, edges = self.data.tobytes(), self.offsets.tolist()
        texts = np.empty(self.length, object)
        texts[:] = [content[start:end].decode() for start, end in zip(edges, edges[1:])]  # noqa: RUF007
        if self.valid is not None:
            texts[~self.valid] = None
        return texts

    def to_arrow(self) -> pa.Array:
        import pyarrow as pa

        from ..runtime import arrow_bridge

        if self.type is None:
            return pa.nulls(self.length)
        if self.offsets is None:
            return arrow_bridge.to_arrow(self.data, ~self.get_validity(), self.timezone)
        array = arrow_bridge.make_binary_array(pa.large_string(), self.offsets, self.data, ~self.get_validity())
        array.validate(full=True)
        return array


def get_arrow_type(type_name: str, timezone: str | None) -> pa.DataType:
    import pyarrow as pa

    if type_name in (TEXT, _DATE):
        return pa.large_string() if type_name == TEXT else pa.date32()
    dtype = np.dtype(type_name)
    return pa.timestamp(np.datetime_data(dtype)[0], timezone) if dtype.kind == "M" else pa.from_numpy_dtype(dtype)


def make_kernel_column(column: Column, values: int, offsets: int = 0, valid: int = 0) -> kernel.Column:
    """Describe to kernels a column whose arrays start at these byte offsets."""
    if column.type == TEXT:
        return kernel.Column(kernel.TEXT, column.text_bytes, values, offsets, valid)
    dtype = np.dtype(column.type)
    type_code = kernel.DATE if column.type == _DATE else _KERNEL_TYPES[dtype.kind]
    return kernel.Column(type_code, dtype.itemsize, values, 0, valid)


def locate_column(arrays: Arrays, name: str) -> kernel.Column:
    """Return the column's location for a kernel. This fetches nothing."""
    column_index, column = find_column(arrays, name)
    return make_kernel_column(
        column, *(arrays.offsets.get(get_column_array_name(column_index, suffix), 0) for suffix in COLUMN_ARRAYS)
    )


def map_column(arrays: Arrays, name: str, is_sequential: bool) -> Values:
    """Return a whole column, as views of `arrays`. `IdMap.find_entries` locates an id's value."""
    column_index, column = find_column(arrays, name)
    data = arrays.get_array(get_column_array_name(column_index, "values"), is_sequential)
    offsets = (
        arrays.get_array(get_column_array_name(column_index, "offsets"), is_sequential) if column.type == TEXT else None
    )
    valid = (
        arrays.get_array(get_column_array_name(column_index, "valid"), is_sequential).view(bool)
        if column.masked
        else None
    )
    return Values(column.type, data if column.type == TEXT else data.view(column.type), offsets, valid, column.timezone)


def find_column(arrays: Arrays, name: str) -> tuple[int, Column]:
    for column_index, column in enumerate(arrays.header.columns):
        if column.name == name:
            return column_index, column
    column_names = ", ".join(repr(column.name) for column in arrays.header.columns) or "none"
    raise KeyError(f"the index has no column {name!r}; its columns are: {column_names}")
