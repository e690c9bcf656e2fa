"""Builds subtrees whose points are in memory, on several threads."""

from collections.abc import Callable

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_BYTES
from ..kernels.build import subtree
from ..kernels.build.node_split import SplitScratch
from ..kernels.build.point_block import PointBlock
from ..kernels.build.subtree import BuildWorkspace, Node, SubtreeOutput, TreeShape
from ..runtime import threads
from ..runtime.progress import ProgressCounter
from ..store.layout import FANOUT, MAX_DEPTH, Array, allocate_arrays
from ..store.sinks import Sink
from .options import BuildOptions
from .tree_shape import get_tree_shape, iter_record_batches

type LeafCallback = Callable[[Array, Array, int], None]  # (leaves, their records, their first row)

_MAX_TASK_VALUES = 1 << 20  # coordinates per kernel call, which then takes tens of milliseconds
_SHARED_CACHE_BYTES = 1 << 24  # the last-level cache of a modest CPU
_PADDING = 2 * FANOUT  # SIMD stores overrun a node's scratch range by fewer elements than this
_DENSE_VALUES = 1 << 16  # half of a core's private cache


def write_planes(sink: Sink, axes: Array, cuts: Array, level: int, node_index: int) -> None:
    """Write a subtree's split planes: one contiguous range per level, or one in all for the root."""
    axes[0] = cuts[0] = 0  # heap index 0 is unused
    if level == 0:
        sink.write("axes", 0, axes)
        sink.write("cuts", 0, cuts)
    for depth in range(len(cuts).bit_length() - 1 if level else 0):
        for name, planes in (("axes", axes), ("cuts", cuts)):
            sink.write(name, ((1 << level) + node_index) << depth, planes[1 << depth : 2 << depth])


class NodeSplitter:
    """Owns a block's permutation and scratch arrays. Each node uses a disjoint range of them."""

    def __init__(self, block: PointBlock, shape: TreeShape, level_count: int, max_nodes: int) -> None:
        """`max_nodes` bounds the number of nodes in any level that is split or built from Python."""
        self._block, self._shape, node_count = block, shape, 1 << level_count
        dtype, scratch_length = block.values.dtype, block.point_count + _PADDING * max_nodes
        self.order, self._axis_values, self._median_candidates, cuts, axes = allocate_arrays(
            (block.point_count, np.uint32),
            (scratch_length, dtype),
            (scratch_length, dtype),
            (node_count, dtype),
            (node_count, np.uint16),
        )
        self.cuts, self.axes = cuts[:node_count], axes[:node_count]
        # A dense copy of a subtree pays off if points share cache lines and the block exceeds the cache.
        is_scattered = block.values.nbytes > _SHARED_CACHE_BYTES and block.width * dtype.itemsize < 64
        self._dense_row_count = _DENSE_VALUES // block.width if is_scattered else 0

    def split_node(self, node: Node) -> tuple[Node, Node]:
        middle = node.start + self.build_node(node, EMPTY_BYTES, EMPTY_BYTES, 0)
        left_index, level = 2 * node.heap_index, node.level + 1
        return Node(left_index, level, node.start, middle), Node(left_index + 1, level, middle, node.stop)

    def split_nodes(self, nodes: list[Node], thread_count: int) -> list[Node]:
        children: list[Node] = []
        thread_count = min(thread_count, len(nodes))
        threads.run_for_each(nodes, lambda node: children.extend(self.split_node(node)), thread_count)
        return sorted(children)

    def build_node(self, node: Node, leaves: Array, records: Array, first_row: int) -> int:
        """Build the subtree of `node`. If `records` is empty, split it once and return the left row count."""
        block, row_count = self._block, self._dense_row_count if len(records) else 0
        offset = node.start + _PADDING * (node.heap_index - (1 << (node.heap_index.bit_length() - 1)))
        candidates = self._median_candidates[offset:]
        scratch = SplitScratch(self._axis_values[offset:], candidates, candidates.view(np.uint32))
        values, ids = (np.empty(row_count * block.width, block.values.dtype), np.empty(row_count, block.ids.dtype))
        dense_block = PointBlock(values, ids, 0, row_count, block.width, block.dims)
        workspace = BuildWorkspace(self.order, scratch, np.empty(MAX_DEPTH + 1, np.int64), dense_block)
        output = SubtreeOutput(self.cuts, self.axes, leaves, records, first_row)
        return get_kernel(subtree.build_subtree)(block, self._shape, output, workspace, node)


class TreeBuilder:
    def __init__(self, sink: Sink, options: BuildOptions, on_leaves: LeafCallback | None) -> None:
        self.sink, self._shape, self._options = sink, get_tree_shape(sink.header), options
        self._on_leaves = on_leaves
        self._progress = ProgressCounter(options.progress, "building", sink.header.size)

    def build_subtree(self, block: PointBlock, level: int, node_index: int, first_row: int, workers: int) -> None:
        """Build the subtree of node `node_index` of `level`. Thread-safe for disjoint subtrees."""
        sink, header, size = self.sink, self.sink.header, block.point_count
        level_count = header.depth - level
        row_bytes = header.width * self._shape.float_size + self._shape.id_size
        thread_count = threads.resolve_thread_count(workers) if size * (header.width + 16) > 700_000 else 1

        # Split the top levels node by node, until there are enough subtrees and each is a short task.
        task_count = max(size * header.width // self._get_task_value_count(size), 2 * thread_count - 1)
        top_level_count = max(0, min((task_count - 1).bit_length(), level_count - 3))
        splitter = NodeSplitter(block, self._shape, level_count, 1 << top_level_count)
        nodes = [Node(1, level, 0, size)]
        for _ in range(top_level_count):
            nodes = splitter.split_nodes(nodes, thread_count)
        records_per_task = max(1, (1 << (level_count - top_level_count)) // FANOUT)
        base_record = header.get_first_record(1) + ((node_index - 1) << top_level_count) * records_per_task

        def build_leaves(node: Node) -> None:
            row_count, row = node.stop - node.start, first_row + node.start
            first_record = base_record + node.heap_index * records_per_task
            leaves = sink.acquire_buffer("points", row * row_bytes, row_count * row_bytes)
            records = sink.acquire_buffer("records", first_record, records_per_task)
            splitter.build_node(node, leaves, records.view(np.uint8), row)
            if self._on_leaves:
                self._on_leaves(leaves, records, row)
            sink.commit_buffer("points", row * row_bytes, leaves)
            sink.commit_buffer("records", first_record, records)
            self._progress.add(row_count)

        threads.run_for_each(nodes, build_leaves, thread_count)
        write_planes(sink, splitter.axes, splitter.cuts, level, node_index)

    def _get_task_value_count(self, row_count: int) -> int:
        """Every thread holds the buffers of one task, and together they must fit the budget."""
        if row_count <= 256:
            return _MAX_TASK_VALUES
        value_count = self._options.memory // (160 * threads.resolve_thread_count(self._options.workers))
        return min(_MAX_TASK_VALUES, max(1024, value_count))

    def write_upper_records(self) -> None:
        sink, header, summarize = self.sink, self.sink.header, get_kernel(subtree.write_parent_records)
        batches = iter_record_batches(header, header.specs["records"].dtype.itemsize, self._options.memory // 16)
        for first_child, child_count, first_parent in batches:
            children = sink.read("records", first_child, child_count).view(np.uint8)
            parents = sink.acquire_buffer("records", first_parent, -(-child_count // FANOUT))
            summarize(children, child_count, parents.view(np.uint8), self._shape, header.width)
            sink.commit_buffer("records", first_parent, parents)

    def get_extent(self) -> float:
        """Return the longest side of the finished tree's bounding box."""
        header, root = self.sink.header, self.sink.read("records", 0, 1).view(np.uint8)
        return get_kernel(subtree.compute_max_extent)(root, self._shape, header.width, header.tree_dims)
