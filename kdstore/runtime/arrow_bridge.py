"""Conversion between NumPy and Arrow through their buffers.

`pa.array`, `to_numpy` and any Python scalar in a compute call import pandas if it is installed, which takes
longer than reading most files.
"""

from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]

NULL = pa.nulls(1)[0]
_NUMPY_CODES = {
    pa.from_numpy_dtype(np.dtype(code)): code for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
}
_TIME_UNITS = {np.dtype(f"M8[{unit}]"): unit for unit in ("D", "s", "ms", "us", "ns")}


def to_arrow(values: NDArray[Any], missing: Mask | None = None, timezone: str | None = None) -> pa.Array:
    """Convert a one-dimensional array, with a null for each NaT and wherever `missing` is true."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    values = values if values.flags.aligned else values.copy()
    if values.dtype.kind in "iuf":
        datatype, data = pa.from_numpy_dtype(values.dtype), pa.py_buffer(values)
    elif values.dtype.kind == "b":
        datatype, data = pa.bool_(), _pack_bits(values)
    elif unit := _TIME_UNITS.get(values.dtype):
        datatype = pa.date32() if unit == "D" else pa.timestamp(unit, timezone)
        data = pa.py_buffer(values.view(np.int64).astype(f"i{datatype.byte_width}", copy=False))
        missing = np.isnat(values) if missing is None else missing | np.isnat(values)
    else:
        return pa.array(values, mask=missing)
    validity = None if missing is None else _pack_bits(~missing)
    return pa.Array.from_buffers(datatype, len(values), [validity, data])


def make_binary_array(
    datatype: pa.DataType, offsets: NDArray[np.integer], data: NDArray[np.uint8], missing: Mask | None = None
) -> pa.Array:
    """Return a string or binary array whose value i is `data[offsets[i]:offsets[i + 1]]`, not validated."""
    validity = None if missing is None else _pack_bits(~missing)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(datatype, len(offsets) - 1, buffers)


def make_string_array(*values: str) -> pa.Array:
    encoded = [value.encode() for value in values]
    offsets = np.array([0, *accumulate(map(len, encoded))], np.int32)
    return make_binary_array(pa.string(), offsets, np.frombuffer(b"".join(encoded), np.uint8))


def cast_array(values: pa.Array, datatype: pa.DataType) -> pa.Array:
    """Cast only if the types differ, since Arrow's `cast` always imports pyarrow.compute."""
    return values if values.type == datatype else values.cast(datatype)


def to_numpy(values: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Return an array, possibly a read-only view, with NaN for each null number."""
    if isinstance(values, pa.ChunkedArray) and values.num_chunks == 1:
        values = values.chunk(0)
    dtype = _NUMPY_CODES.get(values.type)
    if dtype and isinstance(values, pa.Array) and not values.null_count:
        return np.frombuffer(values.buffers()[1] or b"", dtype, values.offset + len(values))[values.offset :]
    return values.to_numpy(zero_copy_only=False)


def _pack_bits(flags: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
