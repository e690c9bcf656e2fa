"""Exact conversion of users' objects to arrays, applying the names, units and systems that they declare.

`column_conversion`, `conditions`, `crs` and `geometries` are imported on first use: a plain query needs none.
"""

from .axis_names import require_same_order
from .axis_units import require_compatible
from .converter import Door
from .numbers import FLOAT_DTYPES, MAX_EXACT_INTEGER, convert_periods, sort_unique, to_float_array, to_integer_array

__all__ = [
    "FLOAT_DTYPES",
    "MAX_EXACT_INTEGER",
    "Door",
    "convert_periods",
    "require_compatible",
    "require_same_order",
    "sort_unique",
    "to_float_array",
    "to_integer_array",
]
