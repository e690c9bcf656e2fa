"""Reads the live rows of existing segments back as chunks in id order, for an update or a merge."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..inputs.chunks import Chunk
from ..kernels.array_types import EMPTY_INT64
from ..runtime import threads
from ..store.arrays import Arrays
from ..store.columns import Values, map_column
from ..store.directory_reader import ManifestSegment
from ..store.id_runs import Runs
from ..store.id_spool import iter_chunks, merge_runs
from ..store.layout import Array, view_rows_as_items
from ..store.snapshot import Segment
from .external_permute import Batch, permute_rows
from .spill_file import SpillFile

type ByteCounter = Callable[[int, int], int]  # the bytes in range(start, stop)


def iter_live_rows(
    segments: Sequence[Segment],
    next_id: int,
    scratch_directory: Path | None,
    memory: int,
    excluded_ids: Array = EMPTY_INT64,
    id_offset: int = 0,
) -> Iterator[Chunk]:
    """Yield the rows not in the ascending `excluded_ids`, and then an empty chunk that carries `next_id`."""
    for group in group_overlapping_segments(segments):
        excluded = [excluded_ids]
        for segment in group:
            if isinstance(segment, ManifestSegment):  # its `deleted_ids` would load every tombstone
                excluded += segment.list_deleted_arrays()
        trees = [segment.arrays for segment in group]
        yield from _scan_trees(trees, next_id, scratch_directory, memory, excluded, id_offset)


def group_overlapping_segments(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Return groups in id order whose id ranges are disjoint."""
    groups: list[list[Segment]] = []
    end_id = 0
    for segment in sorted(segments, key=lambda segment: segment.id_range):
        if not groups or segment.id_range[0] >= end_id:
            groups.append([])
        groups[-1].append(segment)
        end_id = max(end_id, segment.id_range[1])
    return groups


def _scan_trees(
    trees: Sequence[Arrays],
    next_id: int,
    scratch_directory: Path | None,
    memory: int,
    excluded: Sequence[Array],
    id_offset: int,
) -> Iterator[Chunk]:
    header, runs = trees[0].header, merge_runs([tree.runs for tree in trees], scratch_directory, memory)
    stored = {column.name: map_column(trees[0], column.name, is_sequential=True) for column in header.columns}

    def split_window(position: int, items: Values, *columns: Values) -> Iterator[Chunk]:
        points = items.data.view(header.dtype).reshape(-1, header.dims)
        if _are_columns_in_id_order(trees):
            columns = tuple(column.slice_rows(position, position + len(points)) for column in stored.values())
        count_bytes = _make_byte_counter([items, *columns], 16)
        for start, stop in _split_by_bytes(len(points), count_bytes, min(memory // 16, 1 << 24)):
            values = {name: column.slice_rows(start, stop) for name, column in zip(stored, columns)}
            ids = runs.get_ids(position + start, position + stop)
            yield _make_chunk(points[start:stop], values, ids + id_offset, _find_excluded(ids, excluded))

    position = 0
    for window in _iter_windows_in_id_order(trees, runs, scratch_directory, memory):
        yield from split_window(position, *window)
        position += window[0].length
        del window  # before the next one is assembled
    empty_columns = {name: column.slice_rows(0, 0) for name, column in stored.items()}
    yield Chunk(np.empty((0, header.dims), header.dtype), empty_columns, None, next_id + id_offset)


def _are_columns_in_id_order(trees: Sequence[Arrays]) -> bool:
    return len(trees) == 1 and trees[0].has_columns_by_id


def _iter_windows_in_id_order(
    trees: Sequence[Arrays], runs: Runs, scratch_directory: Path | None, memory: int
) -> Iterator[list[Values]]:
    """A window holds the input coordinates, one item per point, and the columns that needed permuting."""
    header, thread_count = trees[0].header, threads.resolve_thread_count(-1)
    names = [] if _are_columns_in_id_order(trees) else [column.name for column in header.columns]
    tree_columns = [[map_column(tree, name, is_sequential=True) for name in names] for tree in trees]
    has_nulls = [any(values.valid is not None for values in column) for column in zip(*tree_columns)]
    max_batch_bytes = min(memory // (16 * thread_count), 1 << 24)
    leaf_ranges = (
        (tree_index, *leaves)
        for tree_index, tree in enumerate(trees)
        for leaves in _split_leaves(tree, tree_columns[tree_index], max_batch_bytes)
    )
    batches = np.fromiter(leaf_ranges, (np.int64, 3))

    def read_batch(batch_index: int) -> Batch:
        tree_index, *leaves = batches[batch_index].tolist()
        tree = trees[tree_index]
        ids, points = tree.read_leaves(np.arange(*leaves), header.dims)
        start, stop = tree.count_rows_before(leaves).tolist()
        positions = ids if runs.is_identity else runs.find_positions(ids)
        if len(ids) != stop - start or (positions.view(np.uint64) >= runs.id_count).any():
            raise tree.make_corruption_error("a leaf holds an unknown id")
        columns = [Values(None, view_rows_as_items(points.astype(header.dtype, copy=False)))]
        for column, needs_mask in zip(tree_columns[tree_index], has_nulls):
            if tree.has_columns_by_id:
                values = column.take(tree.runs.find_positions(ids))
            else:
                values = column.slice_rows(start, stop)
            columns.append(values._replace(valid=values.get_validity()) if needs_mask else values)
        return positions, columns

    nbytes = runs.id_count * header.dims * np.dtype(header.dtype).itemsize
    nbytes += sum(column.nbytes for columns in tree_columns for column in columns)
    spill_file = SpillFile(scratch_directory, 0)
    return permute_rows(read_batch, len(batches), runs.id_count, nbytes, memory // 4, spill_file, thread_count)


def _split_leaves(tree: Arrays, columns: list[Values], max_bytes: int) -> Iterator[tuple[int, int]]:
    count_row_bytes = _make_byte_counter(columns, 16 * tree.header.dims + 48)

    def count_leaf_bytes(start: int, stop: int) -> int:
        return count_row_bytes(*tree.count_rows_before([start, stop]).tolist())

    return _split_by_bytes(1 << tree.header.depth, count_leaf_bytes, max_bytes)


def _make_byte_counter(columns: list[Values], extra_row_bytes: int) -> ByteCounter:
    text_offsets = [column.offsets for column in columns if column.offsets is not None]
    row_bytes = extra_row_bytes + 8 * len(text_offsets) + sum(column.data.itemsize + 1 for column in columns)

    def count_bytes(start: int, stop: int) -> int:
        return (stop - start) * row_bytes + sum(int(edges[stop] - edges[start]) for edges in text_offsets)

    return count_bytes


def _split_by_bytes(count: int, count_bytes: ByteCounter, max_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield ranges that cover range(count), each of one item or of at most `max_bytes`."""
    start = 0
    while start < count:
        stop = count
        if count_bytes(start, count) > max_bytes:
            length = bisect.bisect(range(start + 1, count), max_bytes, key=lambda end: count_bytes(start, end))
            stop = start + max(1, length)
        yield start, stop
        start = stop


def _find_excluded(ids: Array, excluded: Sequence[Array]) -> Array:
    """Return the indices of the ascending `ids` that are in any ascending array of `excluded`."""
    indices = [EMPTY_INT64]
    for excluded_ids in excluded:
        for chunk in iter_chunks(excluded_ids[slice(*excluded_ids.searchsorted([ids[0], ids[-1] + 1]))]):
            candidates = ids.searchsorted(chunk)
            indices.append(candidates[ids[candidates] == chunk])
    return np.concatenate(indices)


def _make_chunk(points: Array, columns: dict[str, Values], ids: Array, excluded_rows: Array) -> Chunk:
    if not len(excluded_rows):
        return Chunk(points, columns, ids)
    rows = np.delete(np.arange(len(ids)), excluded_rows)
    columns = {name: column.take(rows) for name, column in columns.items()}
    return Chunk(points.take(rows, axis=0), columns, ids.take(rows))
