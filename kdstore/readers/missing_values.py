"""Masking of the values that the caller declares as missing, such as "null" or -999."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..inputs import MAX_EXACT_INTEGER
from ..store.layout import Array
from .delimited.value_parsers import match_cells, parse_numbers
from .source import RawChunk


def mask_missing_values(chunk: RawChunk, markers: Sequence[str], decimal: str | None) -> RawChunk:
    """Replace each marker by NaN or null. A numeric marker matches any notation of its value."""
    texts = pa.array(markers, pa.string())
    numbers = parse_numbers(texts, ".").drop_null().to_numpy()
    points = chunk.points
    if len(numbers):
        with np.errstate(over="ignore"):
            points = np.where(np.isin(points, numbers.astype(points.dtype)), np.nan, points)
    columns = [_mask_column(cells, texts, numbers, decimal) for cells in chunk.columns]
    return chunk._replace(points=points, columns=columns)


def _mask_column(cells: pa.Array, texts: pa.Array, numbers: Array, decimal: str | None) -> pa.Array:
    if pa.types.is_string(cells.type):
        cells = pc.if_else(pc.is_in(cells, texts), None, cells)
        if not len(numbers):
            return cells
        values = parse_numbers(cells, decimal).to_numpy(zero_copy_only=False)
    elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
    else:
        return cells
    with np.errstate(over="ignore"):
        is_missing = np.isin(values, numbers.astype(values.dtype) if values.dtype.kind == "f" else numbers)
    if is_missing.any() and not pa.types.is_floating(cells.type) and np.abs(numbers).max() >= MAX_EXACT_INTEGER:
        # float64 cannot distinguish adjacent integers of this size, so their digits must match.
        digits = cells.cast(pa.string())
        differs = pc.and_not(match_cells(digits, "-?[0-9]{16,}"), pc.is_in(digits, texts))
        is_missing &= ~differs.fill_null(False).to_numpy(zero_copy_only=False)
    return pc.if_else(is_missing, None, cells) if is_missing.any() else cells
