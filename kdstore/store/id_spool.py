"""Id arrays whose length grows with the index: in memory when small, and otherwise in a mapped scratch file.

Mapped pages are page cache, which the system can evict, so they do not count towards the memory budget.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from ..runtime import filesystem
from .id_runs import Runs
from .layout import Array, select_id_type

if TYPE_CHECKING:
    from pathlib import Path

CHUNK_LENGTH = 1 << 14
_BUDGET_DIVISOR = 64  # several spools exist at once, beside a build that uses most of the budget


class IdSpool:
    """An append-only integer array. It spills to `scratch_directory` beyond a share of `memory` bytes."""

    def __init__(self, scratch_directory: Path | None, memory: int, dtype: DTypeLike = np.int64) -> None:
        self._scratch_directory, self._max_bytes = scratch_directory, memory // _BUDGET_DIVISOR
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        self._chunks: list[Array] = []
        self._file: BinaryIO | None = None
        self._byte_count = 0

    def append(self, ids: Array) -> None:
        ids = np.ascontiguousarray(ids, self._dtype)
        if self._file is None and self._byte_count + ids.nbytes > max(self._max_bytes, 8 * CHUNK_LENGTH):
            self._spill()
        if self._file is None:
            self._chunks.append(ids)
        else:
            filesystem.write_at(self._file, self._byte_count, ids.view(np.uint8))
        self._byte_count += ids.nbytes

    def extend(self, chunks: Iterable[Array]) -> IdSpool:
        for chunk in chunks:
            self.append(chunk)
        return self

    def _spill(self) -> None:
        import tempfile
        import weakref

        self._file = tempfile.TemporaryFile(dir=self._scratch_directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        filesystem.write_at(self._file, 0, self._join_chunks().view(np.uint8))

    def _join_chunks(self) -> Array:
        chunks, self._chunks = self._chunks, []
        return np.concatenate([np.empty(0, self._dtype), *chunks])

    def to_array(self) -> Array:
        """Return a writable array of all the ids. The spool cannot be used afterwards."""
        if self._file is None:
            return self._join_chunks()
        import mmap

        with self._file:
            return np.frombuffer(mmap.mmap(self._file.fileno(), self._byte_count), self._dtype)

    def to_sorted_unique(self) -> Array:
        """As `to_array`, in ascending order and without duplicates."""
        ids, unique_count = self.to_array(), 0
        ids.sort()  # in place, unlike a stable sort
        for chunk in iter_chunks(ids):
            is_first = np.append(unique_count == 0 or chunk[0] != ids[unique_count - 1], chunk[1:] != chunk[:-1])
            unique = chunk[is_first]
            ids[unique_count : unique_count + len(unique)] = unique
            unique_count += len(unique)
        return ids[:unique_count]


class RunSpool:
    """Collects the runs of consecutive ids in a build."""

    def __init__(self, scratch_directory: Path | None, memory: int) -> None:
        self._scratch_directory, self._memory = scratch_directory, memory
        self._first_ids = IdSpool(scratch_directory, memory)
        self._first_positions = IdSpool(scratch_directory, memory)

    def extend(self, run_starts: Iterable[Array]) -> None:
        """Each array has two rows: the first id of each run, and its first position."""
        for first_ids, first_positions in run_starts:
            self._first_ids.append(first_ids)
            self._first_positions.append(first_positions)

    def to_runs(self, row_count: int, next_id: int) -> Runs:
        """Return the runs as a file stores them: as a plain list of ids if that is smaller."""
        if row_count == next_id > 1:  # no gaps, as in most builds; the spools would add 15% to a small one
            zero = np.zeros(1, select_id_type(next_id))
            return Runs(zero, zero, row_count)
        runs = Runs(self._first_ids.to_array(), self._first_positions.to_array(), row_count)

        def convert_chunks(chunks: Iterable[Array]) -> Array:
            spool = IdSpool(self._scratch_directory, self._memory, select_id_type(next_id))
            return spool.extend(chunks).to_array()

        if 2 * len(runs.first_ids) > row_count:
            return Runs(convert_chunks(iter_ids(runs)), convert_chunks(()), row_count)
        first_ids, first_positions = iter_chunks(runs.first_ids), iter_chunks(runs.first_positions)
        return Runs(convert_chunks(first_ids), convert_chunks(first_positions), row_count)


def merge_runs(tree_runs: Sequence[Runs], scratch_directory: Path | None, memory: int) -> Runs:
    """Return the runs of the ids that are in any of `tree_runs`."""
    if len(tree_runs) == 1:
        return tree_runs[0]
    chunks = (chunk for runs in tree_runs for chunk in iter_ids(runs))
    ids = IdSpool(scratch_directory, memory).extend(chunks).to_sorted_unique()
    spool, previous_id = RunSpool(scratch_directory, memory), -2
    for chunk_index, chunk in enumerate(iter_chunks(ids)):
        starts = np.flatnonzero(np.diff(chunk, prepend=previous_id) != 1)
        spool.extend([np.array([chunk[starts], starts + chunk_index * CHUNK_LENGTH])])
        previous_id = int(chunk[-1])
    return spool.to_runs(len(ids), previous_id + 1)


def iter_chunks(values: Array) -> Iterator[Array]:
    return (values[start : start + CHUNK_LENGTH] for start in range(0, len(values), CHUNK_LENGTH))


def iter_ids(runs: Runs, first_position: int = 0) -> Iterator[Array]:
    """Yield the ids from `first_position` on, in ascending chunks."""
    for start in range(first_position, runs.id_count, CHUNK_LENGTH):
        yield runs.get_ids(start, min(start + CHUNK_LENGTH, runs.id_count))
