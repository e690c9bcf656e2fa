"""Reads the coordinates and column values of ids, touching only their rows."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import inputs
from ..compiler import get_kernel
from ..errors import IndexFileError
from ..kernels.id_mapping import read_leaf_slots
from ..store.arrays import Arrays
from ..store.columns import Values, map_column
from ..store.layout import TEXT, Array
from .index_view import IndexView, SnapshotReader
from .segment_pruning import SegmentEntries, locate_ids

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class _Raise:
    def __repr__(self) -> str:
        return "<raise>"


RAISE = _Raise()  # as a fill value


def compute_result_order(located: list[SegmentEntries], id_count: int) -> Array:
    """Return each id's index in the concatenation of the segments' entries; -1 for MISSING."""
    order = np.full(id_count, -1)
    id_indices = np.concatenate([np.asarray(segment_entries.id_indices) for segment_entries in located])
    order[id_indices] = np.arange(len(id_indices))
    return order


def expand_entries(located: SegmentEntries, id_count: int) -> Array:
    """Return an entry for each id, if one segment holds all of them that are not MISSING."""
    if len(located.entries) == id_count:
        return located.entries
    entries = np.full(id_count, -1)
    entries[located.id_indices] = located.entries
    return entries


def resolve_subset_ids(index_view: IndexView, selector: Any) -> Array:
    """Return a flat copy of the ids in `selector`, or the view's ids for which a boolean array is true."""
    flags = np.asarray(selector) if isinstance(selector, list | tuple) or hasattr(selector, "__array__") else None
    if flags is None or flags.dtype.kind != "b":
        ids = inputs.to_integer_array(selector, "ids").flatten()
        locate_ids(index_view.reader, ids)
        return ids
    if flags.shape != (size := index_view.size,):
        raise ValueError(f"a mask needs one boolean for each of the {size:,} entries of index.ids, not {flags.shape}")
    is_masked = isinstance(selector, np.ndarray) and hasattr(selector, "mask")
    return index_view.read_ids()[flags & ~selector.mask if is_masked else flags]


def read_points(reader: SnapshotReader, ids: ArrayLike) -> Array:
    header, ids = reader.header, inputs.to_integer_array(ids, "ids")
    result = np.empty((ids.size, header.dims), header.dtype)
    for segment, id_indices, entries in locate_ids(reader, ids.ravel()):
        arrays, has_all_ids = segment.arrays, len(entries) == len(result)
        points = result if has_all_ids else np.empty((len(entries), header.dims), header.dtype)
        leaf_slots = segment.id_map.find_leaf_slots(entries)
        arrays.prefetcher.fetch_leaves(leaf_slots, 6)
        tree = arrays.resident.trees[arrays.is_sequential(len(entries))]
        get_kernel(read_leaf_slots)(tree, leaf_slots, header.dims, points)
        if not has_all_ids:
            result[id_indices] = points
    return result.reshape(*ids.shape, header.dims)


@contextlib.contextmanager
def open_column(
    reader: SnapshotReader, ids: Array, column: str, *, allow_missing: bool
) -> Iterator[tuple[Values, Array]]:
    """Yield values that include those of the flat `ids`, and each id's entry in them; -1 for MISSING.

    An IndexError or ValueError from reading them is reported as corruption.
    """
    located = locate_ids(reader, ids, allow_missing=allow_missing)
    columns = [_open_segment_column(segment.arrays, column, entries) for segment, _, entries in located]
    try:
        if len(located) > 1:
            chunks = [values.take(entries) for values, (_, _, entries) in zip(columns, located)]
            yield _concatenate_values(chunks), compute_result_order(located, len(ids))
        else:
            if len(located[0].entries) < len(ids):  # callers read entry 0 in place of a missing one
                located[0].segment.arrays.prefetcher.fetch_column_rows(np.zeros(1, np.int64), (column,))
            yield columns[0], expand_entries(located[0], len(ids))
    except IndexFileError:
        raise
    except (IndexError, ValueError) as error:
        raise IndexFileError(
            f"{reader.snapshot.path or 'the index'} is damaged: the column {column!r} cannot be read; "
            "rebuild or restore it"
        ) from error


def _open_segment_column(arrays: Arrays, column: str, entries: Array, *, with_text: bool = True) -> Values:
    arrays.prefetcher.fetch_column_rows(entries, (column,), with_text=with_text)
    return map_column(arrays.resident, column, arrays.is_sequential(len(entries)))


def _concatenate_values(chunks: list[Values]) -> Values:
    offsets = valid = None
    if lengths := [np.diff(chunk.offsets) for chunk in chunks if chunk.offsets is not None]:
        offsets = np.cumsum(np.concatenate([[0], *lengths]))
    if any(chunk.valid is not None for chunk in chunks):
        valid = np.concatenate([chunk.get_validity() for chunk in chunks])
    return chunks[0]._replace(data=np.concatenate([chunk.data for chunk in chunks]), offsets=offsets, valid=valid)


def find_distinct_entries(entries: Array, column_length: int) -> tuple[Array, Array]:
    """As `np.unique(entries, return_inverse=True)`, but faster for dense entries."""
    if column_length > 8 * len(entries):
        return np.unique(entries, return_inverse=True)
    is_used = np.zeros(column_length, bool)
    is_used[entries] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1).take(entries)


def take_values(reader: SnapshotReader, ids: ArrayLike, column: str, fill: object) -> Array:
    ids = inputs.to_integer_array(ids, "ids")
    with open_column(reader, ids.ravel(), column, allow_missing=fill is not RAISE) as (stored, entries):
        is_present = None if fill is RAISE or entries.min(initial=0) >= 0 else entries >= 0
        entries = entries if is_present is None else entries[is_present]
        if stored.type == TEXT:
            distinct, inverse = find_distinct_entries(entries, stored.length)  # to decode each text once
            values = stored.take(distinct).to_numpy().take(inverse)
        else:
            values = stored.take(entries).to_numpy()
    return (values if is_present is None else _fill_missing(values, is_present, fill)).reshape(ids.shape)[()]


def _fill_missing(values: Array, is_present: Array, fill: Any) -> Array:
    """Return `values` where `is_present`, and `fill` elsewhere. A `fill` of None or NaN is a null."""
    dtype, kind = values.dtype, values.dtype.kind
    is_null = fill is None or fill is np.ma.masked or str(fill == fill) != "True"  # pandas' NA gives NA
    needs_mask = kind in "biu" and is_null
    if kind != "O" and not is_null and not _is_representable(fill, dtype):
        dtype = np.dtype(object)  # so that neither `fill` nor `values` is rounded
    result = np.zeros(len(is_present), dtype)
    if needs_mask or np.ma.isMaskedArray(values):
        result = np.ma.MaskedArray(result, np.ones(len(is_present), bool))
    result[is_present] = values
    if not needs_mask:
        result[~is_present] = None if kind in "fM" and is_null else fill
    return result


def _is_representable(fill: object, dtype: np.dtype) -> bool:
    try:
        converted = np.array(fill, dtype)
    except TypeError, ValueError, OverflowError:
        return False
    if dtype.kind == "M":
        return not isinstance(fill, int | float)
    return not isinstance(fill, str) and (dtype.kind == "f" or converted.item() == fill)


def read_text_sizes(reader: SnapshotReader, ids: ArrayLike, column: str) -> Array:
    """Return the number of bytes in each id's text, without reading the text."""
    ids = inputs.to_integer_array(ids, "ids").ravel()
    sizes = np.zeros(len(ids), np.int64)
    for segment, id_indices, entries in locate_ids(reader, ids, allow_missing=True):
        offsets = _open_segment_column(segment.arrays, column, entries, with_text=False).offsets
        if offsets is not None and len(offsets) > 1:
            sizes[id_indices] = np.where(entries < 0, 0, offsets[1:].take(entries) - offsets.take(entries))
    return sizes
