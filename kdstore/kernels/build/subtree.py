"""Builds a subtree in memory: splits its nodes depth first, and writes the leaves."""

from typing import NamedTuple

from ..array_types import ByteArray, FloatArray, Int64Array, UInt16Array, UInt32Array
from ..simd import INF, LANES, load, maximum, minimum, prefetch, reduce_max, reduce_min
from ..tree_layout import LeafPadding, Tree, get_child_boxes, get_child_ends, get_min_ids, make_leaf, make_record_layout
from .node_split import SplitScratch, split_node
from .point_block import PointBlock, copy_point, gather_axis, get_point_id

_PREFETCH_DISTANCE = 48  # in points


class TreeShape(NamedTuple):
    depth: int
    leaf_capacity: float  # max points per leaf
    max_unsplit_size: int  # a node up to this size is not split: its points go to its first leaf
    cycles_axes: bool
    id_size: int
    float_size: int


class Node(NamedTuple):
    heap_index: int  # within the block's subtree, from 1
    level: int  # within the full tree
    start: int  # the node's range in `order`
    stop: int


class SubtreeOutput(NamedTuple):
    cuts: FloatArray  # of the block's subtree, in heap order
    axes: UInt16Array
    # The last three fields start at the root being built; empty `records` means one split only.
    leaves: ByteArray
    records: ByteArray
    first_row: int


class BuildWorkspace(NamedTuple):
    """One thread's scratch arrays."""

    order: UInt32Array  # of the full block; each node uses only its own range
    split_scratch: SplitScratch
    stops: Int64Array  # per level, the `stop` of the current node
    dense_block: PointBlock  # for a copy of a subtree that fits the CPU cache; empty if copying is not worthwhile


def copy_to_dense_block(block: PointBlock, order: UInt32Array, count: int, dense_block: PointBlock) -> None:
    """Gather a node's points, which may be scattered over `block`, and reset `order` to the identity."""
    for index in range(count):
        prefetch_offset = int(order[min(index + _PREFETCH_DISTANCE, count - 1)]) * block.width
        prefetch(block.values, prefetch_offset)
        prefetch(block.values, prefetch_offset + block.width - 1)
        copy_point(block, order[index], dense_block, index)
        order[index] = index


def view_as_tree(contents: ByteArray, shape: TreeShape, width: int) -> Tree:
    """Wrap a buffer of leaves or records in a Tree, so that the layout functions can address it."""
    records = make_record_layout(0, width, shape.float_size, shape.id_size)
    return Tree(contents, shape.float_size, shape.id_size, 0, 0, 0, width, 0, records, LeafPadding(0, 0))


def get_sentinel_id(shape: TreeShape) -> int:
    return 0xFFFFFFFF if shape.id_size == 4 else 0x7FFFFFFFFFFFFFFF


def compute_min_max(values: FloatArray, count: int) -> tuple[float, float]:
    if count < LANES:
        low, high = INF, -INF
        for index in range(count):
            low, high = min(low, values[index]), max(high, values[index])
        return low, high
    lows = highs = load(values, count - LANES)
    for index in range(0, count - LANES, LANES):
        lows, highs = minimum(load(values, index), lows), maximum(load(values, index), highs)
    return reduce_min(lows), reduce_max(highs)


def write_leaf(
    block: PointBlock,
    order: UInt32Array,
    count: int,
    shape: TreeShape,
    output: SubtreeOutput,
    leaf_index: int,
    first: int,
) -> None:
    leaf = make_leaf(view_as_tree(output.leaves, shape, block.width), leaf_index, first, count)
    length = count * (block.width * shape.float_size + shape.id_size)
    for byte in range(length, 2 * length, 64):  # approximately the next leaf
        prefetch(output.leaves, leaf.byte_offset + byte)
    for slot in range(count):
        leaf.ids[slot] = get_point_id(block, order[slot])
    for axis in range(block.width):
        gather_axis(block, order, count, axis, leaf.points[axis * count :])
    tree = view_as_tree(output.records, shape, block.width)
    get_min_ids(tree, leaf_index >> 3)[leaf_index & 7] = (
        get_point_id(block, order[0]) if count else get_sentinel_id(shape)
    )
    get_child_ends(tree, leaf_index >> 3)[leaf_index & 7] = output.first_row + first + count
    box = get_child_boxes(tree, leaf_index >> 3, leaf_index & 7)
    for axis in range(block.width):
        low, high = compute_min_max(leaf.points[axis * count :], count)
        box.values[box.low + axis * LANES], box.values[box.high + axis * LANES] = low + 0.0, high + 0.0


def build_subtree(
    block: PointBlock, shape: TreeShape, output: SubtreeOutput, workspace: BuildWorkspace, root: Node
) -> int:
    """Build the subtree under `root`. If `output.records` is empty, split once and return the left size."""
    order, scratch, stops, dense_block = workspace
    node, level, start, stop = root
    if node == 1:
        for point in range(block.point_count):
            order[point] = point
    dense_level, leaf_count = shape.depth + 1, 0  # from `dense_level` down, nodes read `dense_block`
    while True:
        node_order, count, stops[level] = order[start:], stop - start, stop
        if level <= dense_level:
            dense_level = level if count < dense_block.point_count and len(output.records) else shape.depth + 1
            if level == dense_level:
                copy_to_dense_block(block, node_order, count, dense_block)
        source = dense_block if level >= dense_level else block
        if level < shape.depth:
            axis, cut, left = 0, INF, count
            if count > shape.max_unsplit_size:
                first, end = (level % block.dims, level % block.dims + 1) if shape.cycles_axes else (0, block.dims)
                max_side_size = int(shape.leaf_capacity * (1 << (shape.depth - level - 1)))
                axis, cut, left = split_node(source, node_order, count, max_side_size, first, end, scratch)
            output.axes[node], output.cuts[node] = axis, cut
            if len(output.records) == 0:
                return left
            node, level, stop = 2 * node, level + 1, start + left
            continue
        write_leaf(source, node_order, count, shape, output, leaf_count, start - root.start)
        leaf_count += 1
        while node != root.heap_index and node & 1:
            node, level = node >> 1, level - 1
        if node == root.heap_index:
            break
        node, start, stop = node + 1, stop, int(stops[level - 1])
    for empty_leaf in range(leaf_count, LANES):  # a root with fewer than eight leaves
        write_leaf(block, order, 0, shape, output, empty_leaf, stop - root.start)
    return 0


def write_parent_records(children: ByteArray, count: int, parents: ByteArray, shape: TreeShape, width: int) -> None:
    """Summarize each of `count` child records in one lane of a parent record."""
    child_tree, parent_tree = view_as_tree(children, shape, width), view_as_tree(parents, shape, width)
    for child in range((count + 7) & -8):
        record, is_present = min(child, count - 1), child < count
        boxes = get_child_boxes(child_tree, record, 0)
        box = get_child_boxes(parent_tree, child >> 3, child & 7)
        for axis in range(0, width * LANES, LANES):
            box.values[box.low + axis] = reduce_min(load(boxes.values, boxes.low + axis)) if is_present else INF
            box.values[box.high + axis] = reduce_max(load(boxes.values, boxes.high + axis)) if is_present else -INF
        min_id = get_sentinel_id(shape)
        for lane in range(LANES if is_present else 0):
            min_id = min(min_id, int(get_min_ids(child_tree, record)[lane]))
        get_min_ids(parent_tree, child >> 3)[child & 7] = min_id
        get_child_ends(parent_tree, child >> 3)[child & 7] = get_child_ends(child_tree, record)[7]


def compute_max_extent(records: ByteArray, shape: TreeShape, width: int, dims: int) -> float:
    """Return the longest side of the first record's box, over the first `dims` axes."""
    boxes, extent = get_child_boxes(view_as_tree(records, shape, width), 0, 0), 0.0
    for axis in range(0, dims * LANES, LANES):
        low = reduce_min(load(boxes.values, boxes.low + axis))
        high = reduce_max(load(boxes.values, boxes.high + axis))
        extent = max(extent, high - low)
    return extent


def read_ids(leaves: ByteArray, edges: Int64Array, shape: TreeShape, width: int, ids: Int64Array) -> None:
    """Copy the ids from a buffer of leaves whose first rows are `edges`."""
    for leaf_index in range(len(edges) - 1):
        first, count = int(edges[leaf_index]), int(edges[leaf_index + 1] - edges[leaf_index])
        leaf = make_leaf(view_as_tree(leaves, shape, width), leaf_index, first, count)
        for slot in range(count):
            ids[first + slot] = leaf.ids[slot]
