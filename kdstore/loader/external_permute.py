"""Permutes the rows of a table within a memory budget: from id order to tree order, and back."""

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels.build import permutation
from ..kernels.columns import copy_texts
from ..runtime import threads
from ..store.columns import Values
from ..store.id_spool import IdSpool
from ..store.layout import Array, select_id_type
from .spill_file import SpillFile

type Batch = tuple[Array, list[Values]]  # the destination of each row, and the rows of each column
type BatchReader = Callable[[int], Batch]  # takes a batch index; thread-safe and repeatable


class Windows(NamedTuple):
    """Ranges of destinations that each fit in memory, made of buckets of 2**shift destinations."""

    edges: Array  # the first destination of each window, and then the end
    shift: int
    bucket_windows: Array  # the window of each bucket


def _get_bucket_shift(row_count: int) -> int:
    return max(0, row_count.bit_length() - 14)


def plan_windows(row_count: int, nbytes: int, max_bytes: int, text_bytes: Array | None = None) -> Windows:
    """`text_bytes` is per bucket. The rest of `nbytes` is spread evenly over the rows."""
    shift = _get_bucket_shift(row_count)
    bucket_count = -(-row_count >> shift)
    text_bytes = np.zeros(bucket_count) if text_bytes is None else text_bytes
    cumulative_bytes = np.cumsum(text_bytes + (nbytes - text_bytes.sum()) / bucket_count)
    limits = np.arange(max_bytes, nbytes, max(max_bytes, nbytes // bucket_count, 1))
    starts = np.unique([0, *np.searchsorted(cumulative_bytes, limits), bucket_count])
    bucket_windows = np.repeat(np.arange(len(starts) - 1, dtype=np.uint32), np.diff(starts))
    return Windows(np.minimum(starts << shift, row_count), shift, bucket_windows)


def scatter_items(items: Array, destinations: Array, start: int, target: Array) -> None:
    """Set `target[destinations - start] = items`, without bounds checks."""
    source = np.ascontiguousarray(items, target.dtype).view(np.uint8)
    get_kernel(permutation.scatter_items)(source, target.itemsize, destinations, start, target.view(np.uint8))


class WindowPartitioner:
    """Writes batches to `spill_file` with their rows stably grouped by window, and reads them by window."""

    def __init__(self, windows: Windows, spill_file: SpillFile) -> None:
        self._windows, self._spill_file, self._lock = windows, spill_file, threading.Lock()
        self._destination_dtype = np.dtype(select_id_type(windows.edges[-1]))
        self._empty_columns: list[Values] = []
        # One row per batch: the first row of each window, then the file offsets of the batch's arrays.
        # It grows with the square of the table's size, so it is spooled too.
        self._offset_spool = IdSpool(spill_file.directory, 0)
        self.batch_count = 0

    def add(self, batch: Batch) -> None:
        """Thread-safe."""
        (destinations, columns), (edges, shift, bucket_windows) = batch, self._windows
        starts, order = np.zeros(len(edges) + 1, np.int64), np.empty(len(destinations), np.int64)
        get_kernel(permutation.argsort_by_window)(destinations, shift, bucket_windows, starts, order)
        write = self._spill_file.write
        offsets = [0 if array is None else write(array) for c in columns for array in c.take(order)[1:4]]
        offsets.append(write(destinations.take(order).astype(self._destination_dtype)))
        with self._lock:
            self._empty_columns = self._empty_columns or [column.take(order[:0]) for column in columns]
            self._offset_spool.append(np.append(starts[: len(edges)], offsets))
            self.batch_count += 1

    def iter_readers(self) -> Iterator[BatchReader]:
        """Yield a reader of each window's rows. Call once, after the last `add`."""
        offset_table = self._offset_spool.to_array().reshape(self.batch_count, -1)
        for window in range(len(self._windows.edges) - 1):
            yield partial(self._read_batch, offset_table, window)
        self._spill_file.close()

    def iter_windows(self, thread_count: int) -> Iterator[list[Values]]:
        bounds = itertools.pairwise(self._windows.edges.tolist())
        for read_batch, (start, stop) in zip(self.iter_readers(), bounds):
            yield assemble_window(read_batch, self.batch_count, start, stop, thread_count)

    def _read_batch(self, offset_table: Array, window: int, batch_index: int) -> Batch:
        start, stop = offset_table[batch_index, window : window + 2].tolist()
        *offsets, destinations_offset = offset_table[batch_index, len(self._windows.edges) :].tolist()
        read, count, columns = self._spill_file.read, stop - start, []
        for empty, (data_offset, edges_offset, valid_offset) in zip(
            self._empty_columns, itertools.batched(offsets, 3, strict=True)
        ):
            valid = None if empty.valid is None else read(valid_offset, empty.valid.dtype, start, count)
            if empty.offsets is None:
                data, edges = read(data_offset, empty.data.dtype, start, count), None
            else:
                edges = read(edges_offset, empty.offsets.dtype, start, count + 1)
                data = read(data_offset, empty.data.dtype, int(edges[0]), int(edges[-1] - edges[0]))
                edges = edges - edges[0]
            columns.append(empty._replace(data=data, offsets=edges, valid=valid))
        return read(destinations_offset, self._destination_dtype, start, count), columns


def permute_rows(
    read_batch: BatchReader,
    batch_count: int,
    row_count: int,
    nbytes: int,
    max_bytes: int,
    parent_spill_file: SpillFile,
    thread_count: int,
) -> Iterator[list[Values]]:
    """Yield the columns of a table of `nbytes` bytes in destination order, a window at a time.

    Beyond `max_bytes`, rows are first partitioned on disk, so that all disk access is in long runs.
    """
    if row_count == 0:
        return
    thread_count = max(1, min(thread_count, batch_count, nbytes >> 21))
    if nbytes <= max_bytes:
        yield assemble_window(read_batch, batch_count, 0, row_count, thread_count)
        return
    windows = plan_windows(row_count, nbytes, max_bytes, _count_text_bytes(read_batch, batch_count, row_count))
    with parent_spill_file.create_child() as spill_file:
        partitioner = WindowPartitioner(windows, spill_file)
        threads.run_for_each(range(batch_count), lambda index: partitioner.add(read_batch(index)), thread_count)
        yield from partitioner.iter_windows(thread_count)


def _count_text_bytes(read_batch: BatchReader, batch_count: int, row_count: int) -> Array:
    """Count per bucket, since long texts may be clustered."""
    shift = _get_bucket_shift(row_count)
    text_bytes = np.zeros(-(-row_count >> shift))
    has_text = any(column.offsets is not None for column in read_batch(0)[1])
    for destinations, columns in map(read_batch, range(batch_count if has_text else 0)):
        lengths = sum(np.diff(column.offsets) for column in columns if column.offsets is not None)
        text_bytes += np.bincount(destinations >> shift, lengths, len(text_bytes))
    return text_bytes


def assemble_window(
    read_batch: BatchReader, batch_count: int, start: int, stop: int, thread_count: int
) -> list[Values]:
    """Scatter batches whose destinations fill range(start, stop). Text takes a pass for lengths first."""
    window = [
        column._replace(
            data=np.empty(stop - start if column.offsets is None else 0, column.data.dtype),
            offsets=None if column.offsets is None else np.zeros(stop - start + 1, np.int64),
            valid=None if column.valid is None else np.empty(stop - start, bool),
        )
        for column in read_batch(0)[1]
    ]

    def scatter_batch(scatter: Callable[[Values, Values, Array, int], None], batch_index: int) -> None:
        destinations, columns = read_batch(batch_index)
        for column, target in zip(columns, window):
            scatter(column, target, destinations, start)

    threads.run_for_each(range(batch_count), partial(scatter_batch, _scatter_fixed_width), thread_count)
    for index, column in enumerate(window):
        if column.offsets is not None:
            np.cumsum(column.offsets, out=column.offsets)
            window[index] = column._replace(data=np.empty(column.offsets[-1], np.uint8))
    if any(column.offsets is not None for column in window):
        threads.run_for_each(range(batch_count), partial(scatter_batch, _scatter_text), thread_count)
    return window


def _scatter_fixed_width(column: Values, target: Values, destinations: Array, start: int) -> None:
    if target.valid is not None and column.valid is not None:
        scatter_items(column.valid, destinations, start, target.valid)
    if target.offsets is None or column.offsets is None:
        scatter_items(column.data, destinations, start, target.data)
    else:
        scatter_items(np.diff(column.offsets), destinations, start, target.offsets[1:])


def _scatter_text(column: Values, target: Values, destinations: Array, start: int) -> None:
    if target.offsets is not None and column.offsets is not None:
        rows, offsets = destinations - start, column.offsets.astype(np.int64)
        starts, lengths = target.offsets.take(rows), np.diff(offsets)
        if (lengths != target.offsets[1:].take(rows) - starts).any():
            raise ValueError("invalid permutation: two rows have the same destination")
        get_kernel(copy_texts)(np.ascontiguousarray(column.data), offsets[:-1], lengths, target.data, starts)
