"""The unit of input to the loader: a block of points with its columns, validated for shape and length."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..store.layout import MAX_DIMS, Array
from . import tables
from .numbers import is_plain, reject_non_arrays, to_float_array


class Chunk(NamedTuple):
    points: Any  # a `Table` or an array-like of shape (n, d), not yet converted to floats
    columns: dict[str, Any] | None = None
    ids: Array | None = None  # ascending; by default they continue from the previous chunk
    next_id: int = 0  # the minimum id for later chunks
    is_whole_input: bool = False  # so the points can be borrowed, and `row_count` is the total

    @property
    def row_count(self) -> int:
        return tables.get_shape(self.points)[0]


def is_chunk(item: object) -> bool:
    """Whether an item of a list is a chunk, as opposed to one point."""
    return _is_block(item) or _is_pair(item)


def iter_single_chunk(points: object, columns: object, dims: int | None) -> Iterator[Chunk]:
    """Yield all of the points as one chunk. `dims` is None for a new index."""
    named_columns, points = _validate_columns(columns), _validate_points(points, 0, dims)
    if named_columns:
        _check_lengths(named_columns, tables.get_shape(points)[0])
    yield Chunk(points, named_columns, is_whole_input=True)


def iter_chunks(items: Iterable[Any], columns: object, dims: int | None) -> Iterator[Chunk]:
    """Yield each item, points or a (points, columns) pair, with its slice of the shared `columns`."""
    shared, start = _validate_columns(columns), 0
    shared_length = min(map(tables.get_column_length, shared.values()), default=None)
    for item in items:
        points, local = item if _is_pair(item) else (item, None)
        points, local = _validate_points(points, start, dims), _validate_columns(local)
        if repeated := local.keys() & shared.keys():
            raise ValueError(f"the columns {sorted(repeated)} are given both in a chunk and in `columns=`")
        stop = start + tables.get_shape(points)[0]
        _check_lengths(local, stop - start, f" in the chunk that starts at row {start}")
        if shared_length is None or stop <= shared_length:  # otherwise only count the points, for the error
            slices = {name: tables.slice_column(column, start, stop) for name, column in shared.items()}
            yield Chunk(points, local | slices)
        start = stop
    _check_lengths(shared, start)


def _is_block(item: object) -> bool:
    if isinstance(item, list | tuple):
        return False
    return tables.is_arrow_stream(item) or len(tables.get_shape(item)) == 2


def _is_pair(item: object) -> bool:
    if type(item) is not tuple or len(item) != 2:
        return False
    return tables.is_arrow_stream(item[0]) or len(tables.get_shape(item[0])) == 2


def _validate_columns(columns: object) -> dict[str, Any]:
    named_columns = tables.get_named_columns(columns, keep_units=True)
    for name, column in named_columns.items():  # before slicing, so that an error shows the full shape
        tables.require_one_dimension(name, column)
    return named_columns


def _validate_points(points: Any, first_row: int, dims: int | None) -> Any:
    """Return `points` as a two-dimensional object that can be sliced by row."""
    if type(points) is np.ndarray and points.ndim == 2 and 1 <= points.shape[1] <= MAX_DIMS:
        return points
    if table := tables.as_table(points):
        points = table
        for column in table.columns if dims is None else ():  # an index's names select among the columns
            reject_non_arrays(column, "points")
    elif not hasattr(points, "shape") and (not isinstance(points, list | tuple) or is_plain(points)):
        points = to_float_array(points, "points", first_row=first_row)
    else:
        reject_non_arrays(points, "points")
    shape = tables.get_shape(points)
    if len(shape) == 2 and 1 <= shape[1] <= MAX_DIMS:
        return points
    if len(shape) > 2:
        hint = "; for a grid, put the coordinates on the last axis and use reshape(-1, d)"
    elif shape == (0,):
        hint = "; for no points, pass an array of shape (0, d)"
    elif len(shape) == 1:
        if not table:
            to_float_array(points, "points", rows=slice(1))  # a type error takes precedence
        hint = "; for one point, put it in a list" * (dims != 1)
        hint += "; for points on one axis, use reshape(-1, 1)" * (dims in (None, 1))
    else:
        hint = f", with d from 1 to {MAX_DIMS}"
    raise ValueError(f"points must have the shape (n, {dims or 'd'}), not {shape}{hint}")


def _check_lengths(columns: dict[str, Any], row_count: int, location: str = "") -> None:
    for name, column in columns.items():
        if (length := tables.get_column_length(column)) != row_count:
            raise ValueError(f"the column {name!r} has {length} values for {row_count} points{location}")
