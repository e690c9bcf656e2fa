"""The memory layout of a tree: an index's bytes, and the offsets of nodes and leaves in them.

The binary tree is complete and implicit. Its points are numbered from left to right as *rows*, and each of
its 2**depth leaves holds a range of rows: their coordinates axis by axis, then their ids.

Searches descend three binary levels per step. A *node* of height h covers 8**h leaves (a leaf has height 0).
Its *record* describes its eight children, one per lane: their tight boxes, min ids and end rows. Child
offsets are computed and rows are clamped, so corrupt bytes cannot cause an out-of-bounds read or an infinite
loop.
"""

from typing import Any, NamedTuple

from .array_types import ByteArray, FloatArray, IdArray, Int64Array
from .byte_access import view_floats, view_ids
from .simd import LANES

MAX_SLOTS = 63  # a leaf's slot mask fits a non-negative int64
# The min extent of a data set, and the max coordinate, whose sums of squares float64 can represent.
MIN_EXTENT, MAX_COORDINATE = 1e-153, 1e148
_EVERY_THIRD_BIT = 0o111111111111


class RecordLayout(NamedTuple):
    """The byte offsets of record 0's fields, and the strides between records."""

    boxes_start: int  # (2, width, 8): lows, then highs
    box_stride: int
    min_ids_start: int  # for pruning subtrees that can only tie
    ends_start: int
    id_stride: int


class LeafPadding(NamedTuple):
    """Format 1 stores no end rows: its leaves differ in size by at most one, and ids are a separate array."""

    slot_count: int  # per leaf; 0 in later formats
    ids_start: int


class Tree(NamedTuple):
    contents: ByteArray
    float_size: int  # in bytes
    id_size: int
    point_count: int
    depth: int
    height: int
    width: int
    leaves_start: int  # a byte offset
    records: RecordLayout
    padding: LeafPadding


class Leaf(NamedTuple):
    leaf_index: int
    first_row: int
    point_count: int
    stride: int  # between axes
    byte_offset: int  # of `points`
    points: FloatArray
    ids: IdArray


class BoxView(NamedTuple):
    """One box, or eight in adjacent lanes, within a flat array. A point has low == high."""

    values: FloatArray
    low: int
    high: int
    stride: int  # between axes


def make_record_layout(start: int, width: int, float_size: int, id_size: int) -> RecordLayout:
    """Return the layout of contiguous records from the byte offset `start`."""
    boxes, ids = 2 * width * LANES * float_size, LANES * id_size
    return RecordLayout(start, boxes + 2 * ids, start + boxes, start + boxes + ids, boxes + 2 * ids)


def get_record_index(tree: Tree, height: int, node: int) -> int:
    """Records are in level order, so the node count above a height is a sum of powers of eight."""
    node_count = 1 << max(0, tree.depth - 3 * height)
    return node + ((_EVERY_THIRD_BIT << (tree.depth % 3) | 1) & (node_count - 1))


def get_child_boxes(tree: Tree, record: int, lane: int) -> BoxView:
    boxes = view_floats(tree.contents, tree.records.boxes_start + record * tree.records.box_stride, tree.float_size)
    return BoxView(boxes, lane, lane + tree.width * LANES, LANES)


def get_node_boxes(tree: Tree, height: int, node: int) -> BoxView:
    """Return the boxes of all eight children of `node`."""
    return get_child_boxes(tree, get_record_index(tree, height, node), 0)


def get_min_ids(tree: Tree, record: int) -> IdArray:
    return view_ids(tree.contents, tree.records.min_ids_start + record * tree.records.id_stride, tree.id_size)


def get_child_ends(tree: Tree, record: int) -> IdArray:
    return view_ids(tree.contents, tree.records.ends_start + record * tree.records.id_stride, tree.id_size)


def get_child_mask(tree: Tree, height: int) -> int:
    """Only the root can have fewer than eight children."""
    return (1 << (1 << min(3, tree.depth - 3 * (height - 1)))) - 1


def count_rows_before(tree: Tree, height: int, node: int) -> int:
    """Count the points in the nodes of `height` before `node`. `height` must be below the root's."""
    if tree.padding.slot_count:  # leaf * size // 2**depth, without overflow
        leaf = node << (3 * height)
        return leaf * (tree.point_count >> tree.depth) + (
            leaf * (tree.point_count & ((1 << tree.depth) - 1)) >> tree.depth
        )
    last = max(node - 1, 0)
    end = int(get_child_ends(tree, get_record_index(tree, height + 1, last >> 3))[last & 7])
    return min(max(end, 0), tree.point_count) if node else 0


def get_leaf(tree: Tree, leaf_index: int) -> Leaf:
    first = count_rows_before(tree, 0, leaf_index)
    count = min(max(count_rows_before(tree, 0, leaf_index + 1) - first, 0), MAX_SLOTS)
    if tree.padding.slot_count == 0:
        return make_leaf(tree, leaf_index, first, count)
    offset = tree.leaves_start + leaf_index * tree.padding.slot_count * tree.width * tree.float_size
    ids = view_ids(
        tree.contents, tree.padding.ids_start + leaf_index * tree.padding.slot_count * tree.id_size, tree.id_size
    )
    return Leaf(
        leaf_index,
        first,
        count,
        tree.padding.slot_count,
        offset,
        view_floats(tree.contents, offset, tree.float_size),
        ids,
    )


def make_leaf(tree: Tree, leaf_index: int, first: int, count: int) -> Leaf:
    offset = tree.leaves_start + first * (tree.width * tree.float_size + tree.id_size)
    ids = view_ids(tree.contents, offset + count * tree.width * tree.float_size, tree.id_size)
    return Leaf(leaf_index, first, count, count, offset, view_floats(tree.contents, offset, tree.float_size), ids)


def get_leaf_box(tree: Tree, leaf_index: int) -> BoxView:
    return get_child_boxes(tree, get_record_index(tree, 1, leaf_index >> 3), leaf_index & 7)


def view_points(leaf: Leaf, slot: int) -> BoxView:
    return BoxView(leaf.points, slot, slot, leaf.stride)


def convert_leaves_to_rows(tree: Tree, leaves: Int64Array) -> None:
    """Replace each leaf index, from 0 to 2**depth, with the count of points before that leaf."""
    for index in range(len(leaves)):
        leaves[index] = count_rows_before(tree, 0, int(leaves[index]))


def is_in_range(value: Any) -> Any:
    """Accepts a float64, or an array, which is tested elementwise."""
    return abs(value) <= MAX_COORDINATE
