"""Buffers ingested points: in memory while the budget allows, and then on disk.

So that points are spilled only once, those in memory at the first overflow give provisional split planes, and
all points are partitioned as they are written. If the buckets fill unevenly, as with sorted input, the
partitioning is undone.
"""

from typing import TYPE_CHECKING

import numpy as np

from ..kernels.tree_layout import MAX_SLOTS
from ..store.layout import compute_depth
from .options import BuildOptions
from .point_chunks import PointChunk
from .spill_file import SpillFile

if TYPE_CHECKING:
    from .bucket_partitioner import BucketPartitioner

_PROVISIONAL_SLACK = 1.1  # well within the imbalance that the partitioner accepts


class PointBuffer:
    """The points are in `partitioner` if there is one, and otherwise in `chunks`."""

    def __init__(self, options: BuildOptions, spill_file: SpillFile) -> None:
        self._options, self.spill_file, self._has_overflowed = options, spill_file, False
        self.chunks: list[PointChunk] = []
        self.partitioner: BucketPartitioner | None = None

    def add_borrowed(self, chunk: PointChunk, id_type: str) -> None:
        """Add points that the caller keeps unchanged during the build. They use none of the budget."""
        if self.partitioner:
            self._store_chunk(chunk, id_type)
        else:
            self.chunks.append(chunk)

    def add(self, chunk: PointChunk, id_type: str, dims: int, *, needs_copy: bool) -> None:
        if not self._has_overflowed and chunk.bytes_in_memory > self.spill_file.free_memory_bytes:
            self._start_spilling(id_type, dims)
        self._store_chunk(chunk, id_type, needs_copy=needs_copy)

    def finish(self) -> None:
        if self.partitioner:
            self.partitioner.flush()
            self._check_balance(self.partitioner)

    def _start_spilling(self, id_type: str, dims: int) -> None:
        from .bucket_partitioner import BucketPartitioner, choose_top_levels, get_default_level_count

        self._has_overflowed, self.spill_file.free_memory_bytes = True, 0
        depth = compute_depth(sum(chunk.size for chunk in self.chunks), MAX_SLOTS)
        if (level_count := min(get_default_level_count(self._options.memory), depth - 3)) > 0:
            top_levels = choose_top_levels(self.chunks, dims, 0, level_count, _PROVISIONAL_SLACK, self._options)
            self.partitioner = BucketPartitioner(top_levels, dims, self._options, self.spill_file)
        pending, self.chunks = self.chunks[::-1], []
        while pending:
            self._store_chunk(pending.pop(), id_type)

    def _store_chunk(self, chunk: PointChunk, id_type: str, *, needs_copy: bool = False) -> None:
        if self.partitioner:
            self.partitioner.add(chunk, id_type)
            self._check_balance(self.partitioner)
            return
        values, ids, size = chunk
        assert isinstance(values, np.ndarray)
        ids = self.spill_file.store_array(ids) if isinstance(ids, np.ndarray) else ids
        self.chunks.append(PointChunk(self.spill_file.store_array(values, copy=needs_copy), ids, size))

    def _check_balance(self, partitioner: BucketPartitioner) -> None:
        if not partitioner.is_balanced():
            self.chunks, self.partitioner = partitioner.restore_id_order(), None
