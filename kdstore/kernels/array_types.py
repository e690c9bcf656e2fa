"""The array annotations that kernels may use. The compiled wrappers check every call against them.

Arrays are contiguous, and kernels index them as flat. An annotation with two dtypes accepts either, and the
kernel reads and writes the elements as float64 or int64.
"""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

Array = np.ndarray[Any, Any]
Float64Array = Annotated[Array, "f8"]
FloatArray = Annotated[Array, "f8", "f4"]  # coordinates as stored
Float32Array = Annotated[Array, "f4"]
Int64Array = Annotated[Array, "i8"]
IdArray = Annotated[Array, "u4", "i8"]  # ids, rows and positions as stored
UInt32Array = Annotated[Array, "u4"]  # point indices within a block
UInt16Array = Annotated[Array, "u2"]
ByteArray = Annotated[Array, "u1"]

EMPTY_FLOAT64, EMPTY_INT64, EMPTY_BYTES = np.empty(0), np.empty(0, np.int64), np.empty(0, np.uint8)


def noinline[Function: Callable[..., object]](function: Function) -> Function:
    """Mark a large or rarely called function to be compiled once. All other functions are inlined."""
    function.is_noinline = True  # type: ignore[attr-defined]
    return function
