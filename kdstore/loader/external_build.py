"""Builds a tree whose points exceed the memory budget, by partitioning it into subtrees that fit."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..runtime import threads
from ..store.layout import FANOUT, Array, Header
from ..store.sinks import Sink
from . import tree_shape
from .bucket_partitioner import (
    MAX_LEVELS_PER_PASS,
    BucketPartitioner,
    TopLevels,
    choose_top_levels,
    get_default_level_count,
)
from .options import BuildOptions
from .point_buffer import PointBuffer
from .point_chunks import PointChunk, concatenate_chunks
from .spill_file import discard_stored
from .tree_builder import TreeBuilder, write_planes


class Subtree(NamedTuple):
    list_chunks: Callable[[], list[PointChunk]]
    first_row: int
    size: int
    level: int
    node_index: int  # within `level`


class ExternalBuild:
    """The constructor partitions the points and sets the final `header.depth`."""

    def __init__(self, header: Header, buffer: PointBuffer, options: BuildOptions) -> None:
        self._header, self._options = header, options
        self._input_spill_file, self._spill_file = buffer.spill_file, buffer.spill_file.create_child()
        self._subtrees: list[Subtree] = []  # those that fit in memory, from left to right
        self._partitioned: list[tuple[TopLevels, Subtree]] = []  # the others, root first
        root = Subtree(lambda: buffer.chunks, 0, header.size, 0, 0)
        self._add_buckets(root, buffer.partitioner or self._partition_subtree(root))
        header.depth = tree_shape.get_final_depth(
            header,
            [(subtree.level, subtree.size) for subtree in self._subtrees],
            has_many_duplicates=self._partitioned[0][0].has_many_duplicates,
        )

    def _partition_subtree(self, subtree: Subtree) -> BucketPartitioner:
        header, options, chunks = self._header, self._options, subtree.list_chunks()
        build_bytes = tree_shape.estimate_build_bytes(header, subtree.size)
        min_bucket_count = -(-build_bytes // (options.memory * 5 // 8 + 1))
        level_count = max((min_bucket_count - 1).bit_length(), get_default_level_count(options.memory))
        level_count = min(level_count, MAX_LEVELS_PER_PASS, header.depth - subtree.level - 3)
        slack = 0.9 * (header.leaf_size << (header.depth - subtree.level)) / subtree.size
        top_levels = choose_top_levels(chunks, header.tree_dims, subtree.level, level_count, slack, options)
        partitioner = BucketPartitioner(top_levels, header.tree_dims, options, self._spill_file)
        chunks.reverse()
        while chunks:
            partitioner.add(chunks.pop(), header.id_type)
        if subtree.level == 0:
            self._input_spill_file.close()
        return partitioner

    def _add_buckets(self, parent: Subtree, partitioner: BucketPartitioner) -> None:
        partitioner.flush()
        self._partitioned.append((partitioner.top_levels, parent))
        sizes, first_row = partitioner.bucket_sizes.tolist(), parent.first_row
        level, first_index = parent.level + len(sizes).bit_length() - 1, parent.node_index * len(sizes)
        for bucket, size in enumerate(sizes):
            subtree = Subtree(partial(partitioner.list_chunks, bucket), first_row, size, level, first_index + bucket)
            if tree_shape.fits_in_memory(self._header, level, size, 0, self._options.memory):
                self._subtrees.append(subtree)
            else:
                self._add_buckets(subtree, self._partition_subtree(subtree))
            first_row += size

    def build_tree(self, builder: TreeBuilder) -> None:
        """If memory allows, threads build separate subtrees, so that reading overlaps with building."""
        header, thread_count = self._header, threads.resolve_thread_count(self._options.workers)
        build_bytes = tree_shape.estimate_build_bytes(header, max(subtree.size for subtree in self._subtrees))
        concurrency = max(1, min(thread_count, self._options.memory * 5 // 8 // build_bytes))
        workers = thread_count // concurrency

        def build_subtree(subtree: Subtree) -> None:
            block = concatenate_chunks(subtree.list_chunks(), header.id_type, header.tree_dims, workers)
            builder.build_subtree(block, subtree.level, subtree.node_index, subtree.first_row, workers)

        # Spilled pages that are discarded early can cache the index instead, and may never reach the disk.
        for group in itertools.batched(self._subtrees, 16 * concurrency, strict=False):
            threads.run_for_each(group, build_subtree, concurrency)
            chunks = (chunk for subtree in group for chunk in subtree.list_chunks())
            discard_stored(*(array for chunk in chunks for array in (chunk.values, chunk.ids)))
        self._input_spill_file.close()  # now, so that the final flush has only the index to write
        self._spill_file.close()
        builder.write_upper_records()
        for top_levels, subtree in self._partitioned:
            axes = top_levels.planes.axes
            cuts = _read_top_cuts(builder.sink, axes, subtree.level, subtree.node_index)
            write_planes(builder.sink, axes, cuts, subtree.level, subtree.node_index)


def _read_top_cuts(sink: Sink, axes: Array, level: int, node_index: int) -> Array:
    """Return the exact cuts of a subtree's top levels in heap order: each left child's upper bound."""
    header, cuts = sink.header, np.zeros(len(axes))
    for depth in range(len(axes).bit_length() - 1):
        height = (header.depth - level - depth - 1) // 3 + 1  # of the records that hold the children's boxes
        boxes_per_child = header.count_nodes(height - 1) >> (level + depth + 1)
        box_count = boxes_per_child << (depth + 1)
        first_record, first_lane = divmod(node_index * box_count, FANOUT)
        records = sink.read("records", header.get_first_record(height) + first_record, -(-box_count // FANOUT))
        highs = records["highs"].swapaxes(1, 2).reshape(-1, header.width)[first_lane:][:box_count]
        left_highs = highs.reshape(-1, 2, boxes_per_child, header.width)[:, 0].max(axis=1)
        cuts[1 << depth : 2 << depth] = left_highs[np.arange(1 << depth), axes[1 << depth : 2 << depth]]
    return cuts
