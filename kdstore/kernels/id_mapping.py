"""Maps between ids, positions and rows, and reads the points in given rows."""

from typing import NamedTuple

from .array_types import Float64Array, FloatArray, IdArray, Int64Array
from .simd import LANES, compare_eq, compare_le, find_lowest_bit, load, popcount, prefetch, splat
from .tree_layout import Leaf, Tree, get_child_ends, get_child_mask, get_leaf, get_record_index

MISSING = 0x7FFFFFFF7FFFFFFF
MAX_VISITED_LEAVES = 32  # the size of the ring buffer of leaves that a search scanned
_PREFETCH_DISTANCE = 16  # in entries


class IdRuns(NamedTuple):
    """All ids, run-length encoded. A *position* is the rank of an id among them."""

    first_ids: IdArray
    first_positions: IdArray  # empty if every run has length 1
    id_count: int


def get_run_start(runs: IdRuns, run: int) -> int:
    if run >= len(runs.first_ids):
        return runs.id_count
    return min(max(int(runs.first_positions[run]), 0), runs.id_count) if len(runs.first_positions) else run


def count_runs_up_to(runs: IdRuns, id: int, low: int, high: int) -> int:
    """Count the runs that start at or before `id`. The count must lie from `low` to `high`.

    Gaps tend to be evenly spread, so steps alternate between interpolation and bisection.
    """
    interpolates = True
    while low < high:
        min_id, max_id = int(runs.first_ids[low]), int(runs.first_ids[high - 1])
        if id < min_id or id >= max_id:
            return low if id < min_id else high
        fraction = (float(id) - min_id) / (float(max_id) - min_id + 1) if interpolates else 0.5
        middle = min(low + int(fraction * (high - low)), high - 1)
        low, high = (middle + 1, high) if runs.first_ids[middle] <= id else (low, middle)
        interpolates = not interpolates or high - low < 64
    return low


def find_position(runs: IdRuns, id: int) -> int:
    """Return -1 if `id` is absent."""
    count = len(runs.first_ids)
    return find_position_in_run(
        runs, id, (int(id >= runs.first_ids[0]) if count == 1 else count_runs_up_to(runs, id, 0, count)) - 1
    )


def find_position_in_run(runs: IdRuns, id: int, run: int) -> int:
    if run < 0:
        return -1
    offset, first = id - int(runs.first_ids[run]), get_run_start(runs, run)
    return first + offset if 0 <= offset < get_run_start(runs, run + 1) - first else -1


def find_positions(runs: IdRuns, directory: IdArray, shift: int, ids: Int64Array, positions: Int64Array) -> None:
    """`directory[n]` counts the runs that start before the id `n << shift`; the last entry counts all."""
    for index in range(len(ids)):
        id = int(ids[index])
        entry = min(max(id, 0) >> shift, len(directory) - 2)
        positions[index] = find_position_in_run(
            runs, id, count_runs_up_to(runs, id, int(directory[entry]), int(directory[entry + 1])) - 1
        )


def find_slot(leaf: Leaf, id: int) -> int:
    """Return the slot of `id` in `leaf`, or -1."""
    slots = 0
    for slot in range(0, leaf.point_count, LANES):
        slots |= (compare_eq(load(leaf.ids, slot), splat(id)) & ((1 << leaf.point_count) - 1) >> slot) << slot
    return find_lowest_bit(slots) if slots else -1


def find_row_in_visited_leaves(tree: Tree, visited_leaves: Float64Array, id: int) -> int:
    """Return the row of `id` if it is in `visited_leaves`, which are already in memory, or else -1."""
    for step in range(min(int(visited_leaves[MAX_VISITED_LEAVES]), MAX_VISITED_LEAVES) if len(visited_leaves) else 0):
        leaf = get_leaf(tree, int(visited_leaves[step]) & ((1 << tree.depth) - 1))
        slot = find_slot(leaf, id)
        if slot >= 0:
            return leaf.first_row + slot
    return -1


def find_rows(
    tree: Tree, runs: IdRuns, rows: IdArray, visited_leaves: Float64Array, ids: Int64Array, results: Int64Array
) -> int:
    """Write each id's row (its position if `rows` is empty), or -1. Return the count of missing ids."""
    missing_count = 0
    if len(visited_leaves) == 0 and len(runs.first_ids) == 1 and len(rows):  # fast path for large lookups
        first, last = int(runs.first_ids[0]), min(runs.id_count, len(rows)) - 1
        for index in range(len(ids)):
            position = max(int(ids[index]), -1) - first
            is_present = (position >= 0) & (position <= last)
            results[index] = min(max(int(rows[position if is_present else 0]), 0), last) if is_present else -1
            missing_count += not is_present
        return missing_count
    for index in range(len(ids)):
        row = find_row_in_visited_leaves(tree, visited_leaves, int(ids[index]))
        if row < 0:
            row = find_position(runs, int(ids[index]))
            if row >= 0 and len(rows):
                prefetch(rows, row + int(ids[min(index + _PREFETCH_DISTANCE, len(ids) - 1)]) - int(ids[index]))
                row = min(max(int(rows[row]), 0), tree.point_count - 1)
        results[index] = row
        missing_count += row < 0
    return missing_count


def fill_row_map(tree: Tree, runs: IdRuns, rows: IdArray, start: int, stop: int) -> None:
    """Set `rows[position]` for each point in the leaves `start` to `stop`."""
    for leaf_index in range(start, stop):
        leaf = get_leaf(tree, leaf_index)
        for slot in range(leaf.point_count):
            rows[find_position(runs, int(leaf.ids[slot]))] = leaf.first_row + slot


def find_leaf_of_row(tree: Tree, row: int) -> int:
    if tree.padding.slot_count:  # in format 1, `rows` counts the padding slots too
        return min(row // tree.padding.slot_count, (1 << tree.depth) - 1)
    node = 0
    for height in range(tree.height, 0, -1):
        ended = compare_le(load(get_child_ends(tree, get_record_index(tree, height, node)), 0), splat(row))
        node = node * LANES + popcount(ended & get_child_mask(tree, height) >> 1)
    return node


def convert_rows_to_leaf_slots(tree: Tree, rows: Int64Array) -> None:
    """Replace each stored row with its *leaf slot*: leaf * 64 + slot."""
    leaf_index = first = count = 0
    for index in range(len(rows)):
        row = max(int(rows[index]), 0)
        if not first <= row < first + count:  # neighbors often share a leaf
            leaf_index = find_leaf_of_row(tree, row)
            leaf = get_leaf(tree, leaf_index)
            first = leaf_index * tree.padding.slot_count if tree.padding.slot_count else leaf.first_row
            count = leaf.point_count
        rows[index] = leaf_index * 64 + min(max(row - first, 0), max(count - 1, 0))


def read_leaf_slots(tree: Tree, leaf_slots: Int64Array, dims: int, points: FloatArray) -> None:
    """Fill `points` with the last `dims` axes of the points at `leaf_slots`."""
    for index in range(len(leaf_slots)):
        leaf, slot = get_leaf(tree, int(leaf_slots[index]) >> 6), int(leaf_slots[index]) & 63
        for axis in range(dims):
            points[index * dims + axis] = leaf.points[(tree.width - dims + axis) * leaf.stride + slot]


def read_leaves(
    tree: Tree, selected_slots: Int64Array, leaves: Int64Array, dims: int, ids: Int64Array, points: FloatArray
) -> int:
    """Copy the ids and the last `dims` axes of the selected rows of `leaves`. Return the row count.

    `selected_slots` holds a slot mask per leaf, or is empty to select all rows.
    """
    count = 0
    for index in range(len(leaves)):
        leaf = get_leaf(tree, int(leaves[index]))
        slots = ((1 << leaf.point_count) - 1) & (int(selected_slots[leaves[index]]) if len(selected_slots) else -1)
        while slots and count < len(ids):  # only a corrupt file has more rows
            slot = find_lowest_bit(slots)
            slots &= slots - 1
            ids[count] = leaf.ids[slot]
            for axis in range(dims):
                points[count * dims + axis] = leaf.points[(tree.width - dims + axis) * leaf.stride + slot]
            count += 1
    return count
