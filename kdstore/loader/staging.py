"""Validates and numbers the rows that an update adds, before any existing row is rewritten.

Their keys decide which existing rows are replaced, and their count decides which segments are merged.
"""

import collections
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..inputs.chunks import Chunk
from ..store.arrays import Arrays
from ..store.columns import Values, map_column
from ..store.id_spool import iter_ids
from ..store.layout import Array, Header
from ..store.snapshot import Segment
from .bulk_load import build_segment, ingest_chunks
from .options import BuildOptions
from .segment_scan import iter_live_rows
from .spill_file import SpillFile, load_array

_MAX_ROWS_IN_MEMORY = 1 << 16
_BUDGET_BYTES_PER_ROW = 1024


def make_empty_chunk(header: Header) -> Chunk:
    """Return a chunk that fits the schema of `header`, and carries its `next_id`."""
    columns = {column.name: np.empty(0, bool) for column in header.columns}
    return Chunk(np.empty((0, header.dims), header.dtype), columns, None, header.next_id)


class AddedRows:
    """Iterates once over `chunks`, numbered from `header.next_id`. The constructor reads to the first row."""

    def __init__(self, chunks: Iterable[Chunk], header: Header) -> None:
        self._peeked, self._remaining = collections.deque[Chunk](), iter(chunks)
        for chunk in self._remaining:
            self._peeked.append(chunk._replace(next_id=header.next_id))
            if chunk.row_count:
                break
        else:
            self._peeked.append(make_empty_chunk(header))
        last = self._peeked[-1]
        # Unknown for a stream that has rows. A stable chunk is the whole input.
        self.row_count = last.row_count if last.is_whole_input or not last.row_count else None

    def __iter__(self) -> Iterator[Chunk]:
        while self._peeked:
            yield self._peeked.popleft()
        yield from self._remaining

    def fits_in_memory(self, memory: int) -> bool:
        max_rows = min(_MAX_ROWS_IN_MEMORY, memory // _BUDGET_BYTES_PER_ROW)
        return self.row_count is not None and self.row_count <= max_rows


class StagedRows(NamedTuple):
    header: Header  # the rows' counts, and the index's schema and `next_id` once they are added
    chunks: Iterable[Chunk] = ()
    id_chunks: Iterable[Array] = ()
    keys: Values | None = None
    segment_arrays: Arrays | None = None  # a finished segment of the rows, unless they are in memory


def stage_no_rows(header: Header) -> StagedRows:
    return StagedRows(dataclasses.replace(header, size=0, skipped=0))


def stage_in_memory(added: AddedRows, options: BuildOptions, scratch_directory: Path) -> StagedRows:
    """Builds no tree: the rows go into the one build that merges them."""
    with SpillFile(scratch_directory, sys.maxsize) as spill_file:
        ingester, runs, header = ingest_chunks(added, options, spill_file)
        if not header.size:
            return StagedRows(header)
        # The last stored axes are the input coordinates.
        arrays = [load_array(chunk.values)[:, -header.dims :] for chunk in ingester.buffer.chunks]
        points, ids = np.concatenate(arrays, dtype=header.dtype), runs.get_ids(0, header.size)
        columns = {name: writer.read_values() for name, writer in ingester.column_writers.items()}
        keys = None
        if ingester.key_writer:
            keys = columns[ingester.key_writer.name]
            ingester.key_writer.check_unique(keys)
        return StagedRows(header, [Chunk(points, columns, ids)], iter_ids(runs), keys)


def stage_in_file(added: AddedRows, options: BuildOptions, path: Path) -> StagedRows:
    """The caller closes the result's `segment_arrays`."""
    file = build_segment(path, added, options)
    header = file.header
    chunks = iter_live_rows([Segment(file)], header.next_id, path.parent, options.memory)
    keys = None if header.key is None else map_column(file, header.key, is_sequential=True)
    return StagedRows(header, chunks, iter_ids(file.runs), keys, file)
