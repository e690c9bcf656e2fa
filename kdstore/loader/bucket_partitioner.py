"""Partitions points on disk into buckets: the nodes a few levels below the root of a subtree.

The split planes come from a tree built on a sample, so they approximate the medians. Points compare by
(value, id), so sorted, clustered and all-equal input need no special case.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels.build import bucket_partition, node_split
from ..kernels.build.bucket_partition import SplitPlanes
from ..kernels.build.point_block import PointBlock
from ..kernels.build.subtree import Node, TreeShape
from ..runtime import threads
from ..store.layout import Array
from .options import BuildOptions
from .point_chunks import PointChunk, allocate_block, get_block_points, iter_with_first_rows
from .spill_file import SpillFile, discard_stored, load_array
from .tree_builder import NodeSplitter

MAX_LEVELS_PER_PASS = 8
_MIN_SAMPLES_PER_BUCKET = 64
_MIN_RUN_BYTES = 1 << 18  # a disk transfers this much in about the time of one seek
_MAX_IMBALANCE = 1.25  # times the mean: a fuller bucket would overflow its leaves and deepen the whole tree


class TopLevels(NamedTuple):
    planes: SplitPlanes
    has_many_duplicates: bool


def _get_batch_bytes(memory: int) -> int:
    return min(memory // 8, 1 << 28)


def get_default_level_count(memory: int) -> int:
    """Return the most levels that keep disk runs long. Smaller buckets are built within the CPU cache."""
    return max(2, min((_get_batch_bytes(memory) // _MIN_RUN_BYTES).bit_length() - 1, MAX_LEVELS_PER_PASS))


def _sample_points(chunks: list[PointChunk], dims: int, min_count: int, memory: int) -> PointBlock:
    """Return a stratified sample that depends only on row positions, not on the chunk boundaries."""
    total, row_bytes = sum(chunk.size for chunk in chunks), 8 * chunks[0].values.shape[1] + 8
    count = min(total, max(min_count, min(memory // 16 // row_bytes, 1 << 19)))
    positions = np.arange(count) * total // count
    positions += np.random.default_rng(0).integers(total // count, size=count)
    sample = allocate_block(count, chunks[0], "int64", dims)
    step = 256 + min(memory // 16, 1 << 23) // row_bytes
    for chunk, first_row in iter_with_first_rows(chunks):
        for start in range(0, chunk.size, step):
            values, ids, row_count = chunk.slice_rows(start, min(step, chunk.size - start))
            selected = slice(*np.searchsorted(positions, [first_row + start, first_row + start + row_count]))
            rows = positions[selected] - (first_row + start)
            get_block_points(sample)[selected] = load_array(values).take(rows, axis=0)
            sample.ids[selected] = ids + rows if isinstance(ids, int) else load_array(ids).take(rows)
    return sample


def choose_top_levels(
    chunks: list[PointChunk], dims: int, level: int, level_count: int, slack: float, options: BuildOptions
) -> TopLevels:
    """Choose planes for `level_count` levels from `level` down. A bucket may get `slack` times the mean."""
    bucket_count = 1 << level_count
    sample = _sample_points(chunks, dims, _MIN_SAMPLES_PER_BUCKET * bucket_count, options.memory)
    capacity, is_cyclic = slack * sample.point_count / bucket_count, options.split == "cycle"
    shape = TreeShape(level + level_count, capacity, 0, is_cyclic, sample.ids.itemsize, sample.values.itemsize)
    splitter = NodeSplitter(sample, shape, level_count, bucket_count)
    cut_ids, nodes = np.zeros(bucket_count, np.int64), [Node(1, level, 0, sample.point_count)]
    for node in nodes:
        left, right = splitter.split_node(node)
        axis, cut = splitter.axes[node.heap_index], splitter.cuts[node.heap_index]
        right_rows = splitter.order[right.start : right.stop]
        tied = right_rows[get_block_points(sample)[right_rows, axis] == cut]
        cut_ids[node.heap_index] = int(sample.ids[tied[0]]) - 1 if len(tied) else np.iinfo(np.int64).max
        nodes += [left, right] if left.heap_index < bucket_count else []
    planes = SplitPlanes(splitter.axes.astype(np.int64), splitter.cuts.astype(np.float64), cut_ids)
    return TopLevels(planes, get_kernel(node_split.has_many_duplicates)(sample))


class BucketPartitioner:
    """Takes points in id order, and writes them to `spill_file` in batches, each grouped by bucket."""

    def __init__(self, top_levels: TopLevels, dims: int, options: BuildOptions, spill_file: SpillFile) -> None:
        self.top_levels, self._dims, self._spill_file = top_levels, dims, spill_file
        self._memory, self._thread_count = options.memory, threads.resolve_thread_count(options.workers)
        self._buffers: list[PointBlock] = []  # the batch being filled, and the previous one, being written
        self._pending_count = 0
        self._batches: list[tuple[PointChunk, Array]] = []  # each with the row edges of its buckets
        self.bucket_sizes = np.zeros(len(top_levels.planes.cuts), np.int64)

    def add(self, chunk: PointChunk, id_type: str) -> None:
        if not self._buffers or self._buffers[0].ids.dtype != id_type:
            self.flush()
            row_bytes = chunk.values.shape[1] * chunk.values.dtype.itemsize + np.dtype(id_type).itemsize + 1
            batch_size = max(256, _get_batch_bytes(self._memory) // row_bytes)
            self._buffers = [allocate_block(batch_size, chunk, id_type, self._dims) for _ in range(2)]
        incoming, start = self._buffers[0], 0
        while start < chunk.size:
            rows = chunk.slice_rows(start, min(incoming.point_count - self._pending_count, chunk.size - start))
            rows.copy_to(incoming, self._pending_count)
            discard_stored(rows.values)
            start, self._pending_count = start + rows.size, self._pending_count + rows.size
            if self._pending_count == incoming.point_count:
                self._write_batch()

    def flush(self) -> None:
        if self._pending_count:
            self._write_batch()
        self._spill_file.wait_for_write()
        self._buffers = []

    def _write_batch(self) -> None:
        (incoming, grouped), size, self._pending_count = self._buffers, self._pending_count, 0
        task_count, planes = min(self._thread_count, 1 + (size >> 16)), self.top_levels.planes
        bounds = list(itertools.pairwise(size * task // task_count for task in range(task_count + 1)))
        buckets, counts = np.empty(size, np.uint16), [np.zeros_like(self.bucket_sizes) for _ in bounds]

        def assign_buckets(task: int) -> None:
            get_kernel(bucket_partition.assign_buckets)(incoming, planes, buckets, counts[task], *bounds[task])

        def group_rows(task: int) -> None:
            cursors = edges[:-1] + sum(counts[:task])
            get_kernel(bucket_partition.group_by_bucket)(incoming, buckets, cursors, grouped, *bounds[task])

        threads.run_for_each(range(task_count), assign_buckets, task_count)
        edges = np.append(0, np.cumsum(sum(counts)))
        self._spill_file.wait_for_write()
        threads.run_for_each(range(task_count), group_rows, task_count)
        arrays = [get_block_points(grouped)[:size], grouped.ids[:size]]
        values, ids = self._spill_file.start_writing(arrays, in_background=task_count > 1)
        self._batches.append((PointChunk(values, ids, size), edges))
        self.bucket_sizes += np.diff(edges)

    def is_balanced(self) -> bool:
        """Return whether no bucket exceeds `_MAX_IMBALANCE` by more than sampling noise."""
        mean_size = self.bucket_sizes.mean()
        return bool(self.bucket_sizes.max() <= _MAX_IMBALANCE * mean_size + 4 * math.sqrt(mean_size))

    def list_chunks(self, bucket: int) -> list[PointChunk]:
        """Call after `flush`. Chunks are made on demand: one per batch and bucket would exceed the budget."""
        ranges = ((batch, edges[bucket : bucket + 2].tolist()) for batch, edges in self._batches)
        return [batch.slice_rows(start, stop - start) for batch, (start, stop) in ranges]

    def restore_id_order(self) -> list[PointChunk]:
        """Undo the partitioning, and return all points."""
        self.flush()
        chunks, store_array = [], self._spill_file.store_array
        for (values, ids, size), _ in self._batches:
            assert not isinstance(ids, int)
            order = np.argsort(load_array(ids), kind="stable")
            sorted_values = store_array(load_array(values).take(order, axis=0))
            chunks.append(PointChunk(sorted_values, store_array(load_array(ids).take(order)), size))
            discard_stored(values)
        return chunks
