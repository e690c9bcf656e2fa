"""Checks a tree against the invariants in docs/format.md, one record at a time.

A record is compared only with its children, so records can be checked in any order. `rows` is compared with
the leaves by two checksums, each a sum of hashes of (id, row). Both read sequentially, whereas looking up
each id would access the file at random.
"""

from .array_types import FloatArray, IdArray, Int64Array, UInt16Array
from .simd import (
    ALL_LANES,
    INF,
    LANES,
    blend,
    compare_lt,
    load,
    make_prefix_mask,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
)
from .tree_layout import (
    BoxView,
    Leaf,
    Tree,
    get_child_boxes,
    get_child_ends,
    get_child_mask,
    get_leaf,
    get_min_ids,
    get_record_index,
)

(
    NO_VIOLATION,
    BAD_ROW_ENDS,
    BAD_PADDING,
    NOT_FINITE,
    BAD_ID_ORDER,
    BAD_BOXES,
    BAD_MIN_IDS,
    BAD_AXES,
    BAD_SIDES,
    BAD_CUTS,
) = range(10)
_LOW_31_BITS = 0x7FFFFFFF


def get_sentinel_id(tree: Tree) -> int:
    return 0xFFFFFFFF if tree.id_size == 4 else 0x7FFFFFFFFFFFFFFF


def hash_id_and_row(id: int, row: int) -> int:
    """Return a 40-bit hash. The products can be vectorized and never exceed 63 bits."""
    digest = (id & _LOW_31_BITS) * 0x9E3779B1 ^ (row & _LOW_31_BITS) * 0x85EBCA77 ^ id >> 31 ^ row >> 31 << 22
    return ((digest ^ digest >> 31) & _LOW_31_BITS) * 0xC2B2AE3D >> 23


def compute_rows_checksum(ids: Int64Array, rows: IdArray) -> int:
    checksum = 0
    for index in range(len(ids)):
        checksum += hash_id_and_row(int(ids[index]), int(rows[index]))
    return checksum


def compute_leaves_checksum(tree: Tree, start: int, stop: int) -> int:
    checksum = 0
    for leaf_index in range(start, stop):
        leaf = get_leaf(tree, leaf_index)
        first = leaf_index * tree.padding.slot_count if tree.padding.slot_count else leaf.first_row
        for slot in range(leaf.point_count):
            checksum += hash_id_and_row(int(leaf.ids[slot]), first + slot)
    return checksum


def check_box(box: BoxView, axis: int, low: float, high: float) -> int:
    is_equal = box.values[box.low + axis * LANES] == low and box.values[box.high + axis * LANES] == high
    return NO_VIOLATION if is_equal else BAD_BOXES


def check_padding(tree: Tree, leaf: Leaf) -> int:
    for slot in range(leaf.point_count, tree.padding.slot_count):
        for axis in range(tree.width):
            value = leaf.points[axis * leaf.stride + slot]
            if value == value or leaf.ids[slot] != get_sentinel_id(tree):
                return BAD_PADDING
    return NO_VIOLATION


def check_leaf(tree: Tree, leaf: Leaf, box: BoxView, min_id: int) -> int:
    inversion_count = 0
    for slot in range(1, leaf.point_count):
        inversion_count += int(leaf.ids[slot - 1] >= leaf.ids[slot])
    if inversion_count:
        return BAD_ID_ORDER
    for axis in range(tree.width):
        low, high, finite = splat(INF), splat(-INF), ALL_LANES
        for slot in range(0, leaf.point_count, LANES):
            vector = load(leaf.points, axis * leaf.stride + slot)
            lane_mask = make_prefix_mask(leaf.point_count - slot)
            finite &= compare_lt(vector, splat(INF)) & compare_lt(splat(-INF), vector) | ~lane_mask
            low = blend(lane_mask, minimum(vector, low), low)
            high = blend(lane_mask, maximum(vector, high), high)
        if finite != ALL_LANES:
            return NOT_FINITE
        if check_box(box, axis, reduce_min(low), reduce_max(high)):
            return BAD_BOXES
    if min_id != (int(leaf.ids[0]) if leaf.point_count else get_sentinel_id(tree)):
        return BAD_MIN_IDS
    return check_padding(tree, leaf)


def check_inner_node(tree: Tree, record: int, box: BoxView, min_id: int) -> int:
    """Check the box and min id stored for a child against the child's own `record`."""
    boxes, child_min_id = get_child_boxes(tree, record, 0), get_sentinel_id(tree)
    for axis in range(tree.width):
        lows = load(boxes.values, boxes.low + axis * LANES)
        highs = load(boxes.values, boxes.high + axis * LANES)
        if check_box(box, axis, reduce_min(lows), reduce_max(highs)):
            return BAD_BOXES
    for lane in range(LANES):
        child_min_id = min(child_min_id, int(get_min_ids(tree, record)[lane]))
    return NO_VIOLATION if child_min_id == min_id else BAD_MIN_IDS


def check_child(tree: Tree, leaf_size: int, height: int, node: int, lane: int) -> int:
    record, child = get_record_index(tree, height, node), node * LANES + lane
    box, min_id = get_child_boxes(tree, record, lane), int(get_min_ids(tree, record)[lane])
    has_ends = tree.padding.slot_count == 0
    end = int(get_child_ends(tree, record)[lane]) if has_ends else tree.point_count
    if (child + 1) << (3 * height - 3) >= 1 << tree.depth and end != tree.point_count:
        return BAD_ROW_ENDS
    if not get_child_mask(tree, height) >> lane & 1:
        for axis in range(tree.width):
            if check_box(box, axis, INF, -INF):
                return BAD_BOXES
        return NO_VIOLATION if min_id == get_sentinel_id(tree) else BAD_MIN_IDS
    if height > 1:
        child_record = get_record_index(tree, height - 1, child)
        if has_ends and end != get_child_ends(tree, child_record)[LANES - 1]:
            return BAD_ROW_ENDS
        return check_inner_node(tree, child_record, box, min_id)
    leaf = get_leaf(tree, child)
    if has_ends and (end != leaf.first_row + leaf.point_count or leaf.point_count > leaf_size):
        return BAD_ROW_ENDS
    return check_leaf(tree, leaf, box, min_id)


def check_cuts(tree: Tree, cuts: FloatArray, axes: UInt16Array, dims: int, height: int, node: int) -> int:
    """Check the split planes of the binary nodes that one record spans."""
    boxes = get_child_boxes(tree, get_record_index(tree, height, node), 0)
    top = max(0, tree.depth - 3 * height)
    levels = tree.depth - 3 * (height - 1) - top
    for level in range(levels):
        half = 1 << (levels - level - 1)  # the lanes on each side
        for sibling in range(1 << level):
            heap_index = (((1 << top) + node) << level) + sibling
            axis = int(axes[heap_index])
            cut = float(cuts[heap_index])
            left = make_prefix_mask(half) << (2 * half * sibling)
            if axis >= dims:
                return BAD_AXES
            high = reduce_max(blend(left, load(boxes.values, boxes.high + axis * LANES), splat(-INF)))
            low = reduce_min(blend(left << half, load(boxes.values, boxes.low + axis * LANES), splat(INF)))
            if not high <= cut <= low:
                return BAD_SIDES
            if cut != high and cut != INF:  # INF marks an unsplit node
                return BAD_CUTS
    return NO_VIOLATION


def find_violation(
    tree: Tree, cuts: FloatArray, axes: UInt16Array, dims: int, leaf_size: int, height: int, start: int, stop: int
) -> int:
    """Return the first violation in the nodes `start` to `stop` of `height`, or NO_VIOLATION."""
    for node in range(start, stop):
        for lane in range(LANES):
            violation = check_child(tree, leaf_size, height, node, lane)
            if violation:
                return violation
        violation = check_cuts(tree, cuts, axes, dims, height, node)
        if violation:
            return violation
    return NO_VIOLATION
