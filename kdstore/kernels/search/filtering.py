"""Row filters: a precomputed row mask, and predicates that are evaluated during the search."""

from typing import NamedTuple

from ..array_types import ByteArray, IdArray, Int64Array, noinline
from ..byte_access import read_integer, view_ids
from ..columns import (
    COLUMN_WORD_COUNT,
    DATE,
    FLOAT,
    MAX_SORT_KEY,
    MIN_SORT_KEY,
    TEXT,
    TIME,
    Column,
    compare_texts,
    decode_column,
    get_infinity_key,
    get_sort_key,
    get_text_range,
    hash_value,
    is_present,
)
from ..id_mapping import IdRuns, find_position
from ..simd import LANES, find_lowest_bit, prefetch
from ..tree_layout import Leaf, Tree, count_rows_before, get_child_mask, get_leaf, get_record_index

LESS, EQUAL, GREATER, IS_NULL = 1, 2, 4, 8  # outcomes of comparing a value with an operand
TOMBSTONE_AXIS = -2  # the `axis` of the predicate that rejects deleted ids


class RowMask(NamedTuple):
    """With empty arrays, it selects every row."""

    slots: Int64Array  # per leaf, the mask of its selected slots
    children: ByteArray  # per record, the mask of the children with a selected row
    prefix_counts: Int64Array  # per leaf, the count of selected rows in earlier leaves


class Tombstones(NamedTuple):
    ids: IdArray  # sorted
    bitmap: ByteArray  # 2**n bits, set at each id modulo 2**n; avoids most searches of `ids`


class Predicates(NamedTuple):
    words: Int64Array  # the encoded `Predicate` tuples
    operands: ByteArray  # in the layout of columns
    id_runs: IdRuns  # empty unless the columns are in id order, as in format 1
    tombstones: Tombstones


class RowFilter(NamedTuple):
    mask: RowMask
    predicates: Predicates


class Predicate(NamedTuple):
    """A comparison with an operand, or a hash table lookup, whose outcome is EQUAL (found) or GREATER."""

    column: Column
    zone_map: Column  # per record, eight lows and, `highs_offset` later, eight highs; at offset 0 if absent
    axis: int  # for a coordinate, which is stored in the leaves; otherwise -1 or TOMBSTONE_AXIS
    zone_stride: int  # entries per record
    highs_offset: int
    operands: Column
    accepted_outcomes: int  # the mask of the outcomes that pass
    operand_stride: int  # 1 if each query has its own operand, or else 0
    rounding_start: int  # byte offset of an int8 per operand: the sign of its rounding error
    table_start: int  # byte offset of the hash table, or 0; the min and max sort key precede it
    table_size: int  # a power of two


PREDICATE_WORD_COUNT = 3 * COLUMN_WORD_COUNT + len(Predicate._fields) - 3


def decode_predicate(words: Int64Array, offset: int) -> Predicate:
    column = decode_column(words, offset)
    zone_map = decode_column(words, offset + COLUMN_WORD_COUNT)
    tail = words[offset + 2 * COLUMN_WORD_COUNT :]
    axis, zone_stride, highs = int(tail[0]), int(tail[1]), int(tail[2])
    operands, tail = decode_column(tail, 3), tail[3 + COLUMN_WORD_COUNT :]
    accepted, stride, rounding, table, size = (int(tail[0]), int(tail[1]), int(tail[2]), int(tail[3]), int(tail[4]))
    return Predicate(column, zone_map, axis, zone_stride, highs, operands, accepted, stride, rounding, table, size)


def compare_keys(left: int, right: int, if_equal: int) -> int:
    return LESS if left < right else GREATER if left > right else if_equal


def read_operand(operands: ByteArray, predicate: Predicate, query: int) -> tuple[int, int]:
    """Return the operand's sort key, and the outcome for a value with that key."""
    rounding_sign = read_integer(operands, predicate.rounding_start + query * predicate.operand_stride, 1)
    return get_sort_key(operands, predicate.operands, query * predicate.operand_stride), compare_keys(
        rounding_sign, 0, EQUAL
    )


def compare_text_entries(
    contents: ByteArray, column: Column, entry: int, operands: ByteArray, operand_column: Column, operand: int
) -> int:
    order = compare_texts(
        contents, get_text_range(contents, column, entry), operands, get_text_range(operands, operand_column, operand)
    )
    return compare_keys(order, 0, EQUAL)


def probe_hash_table(
    contents: ByteArray,
    column: Column,
    entry: int,
    sort_key: int,
    operands: ByteArray,
    operand_column: Column,
    table: int,
    size: int,
) -> int:
    """Return the bucket that holds the value, or else the empty bucket where it belongs."""
    entries, bucket = view_ids(operands, table, 4), hash_value(contents, column, entry, sort_key) & (size - 1)
    while entries[bucket]:
        operand = int(entries[bucket]) - 1
        if get_sort_key(operands, operand_column, operand) == sort_key and (
            column.type_code != TEXT
            or compare_text_entries(contents, column, entry, operands, operand_column, operand) == EQUAL
        ):
            break
        bucket = (bucket + 1) & (size - 1)
    return bucket


def fill_hash_table(operands: ByteArray, words: Int64Array, count: int, table: int, table_size: int) -> None:
    """The table must be zeroed. A bucket holds 1 + the index of a distinct operand."""
    column, entries = decode_column(words, 0), view_ids(operands, table, 4)
    min_key, max_key = MAX_SORT_KEY, MIN_SORT_KEY
    for operand in range(count):
        sort_key = get_sort_key(operands, column, operand)
        min_key, max_key = min(min_key, sort_key), max(max_key, sort_key)
        bucket = probe_hash_table(operands, column, operand, sort_key, operands, column, table, table_size)
        entries[bucket] = operand + 1
    limits = view_ids(operands, table - 16, 8)
    limits[0], limits[1] = min_key, max_key


def filter_tombstones(tombstones: Tombstones, leaf: Leaf, slots: int) -> int:
    deleted_runs, remaining = IdRuns(tombstones.ids, tombstones.ids[:0], len(tombstones.ids)), slots
    while remaining:
        slot = find_lowest_bit(remaining)
        remaining &= remaining - 1
        id = int(leaf.ids[slot])
        if int(tombstones.bitmap[id >> 3 & (len(tombstones.bitmap) - 1)]) >> (id & 7) & 1:
            slots ^= int(find_position(deleted_runs, id) >= 0) << slot
    return slots


def filter_key_range(contents: ByteArray, column: Column, first: int, slots: int, low: int, high: int) -> int:
    """No branch depends on a column value."""
    remaining = slots
    while remaining:
        slot = find_lowest_bit(remaining)
        remaining &= remaining - 1
        sort_key = get_sort_key(contents, column, first + slot)
        slots ^= int((sort_key < low) | (sort_key > high)) << slot
    return slots


def get_accepted_range(predicate: Predicate, operand: int, if_equal: int) -> tuple[int, int]:
    """Return the min and max sort key that pass `predicate`. Texts with exactly those keys may still fail."""
    kind = predicate.column.type_code
    max_key = get_infinity_key(predicate.column) if kind == FLOAT else MAX_SORT_KEY
    has_nan = (kind == FLOAT) | (kind == TIME) | (kind == DATE)  # or NaT, which is outside every range
    min_key = -max_key if has_nan else MIN_SORT_KEY
    if kind == TEXT or predicate.accepted_outcomes & if_equal:
        return (
            min_key if predicate.accepted_outcomes & LESS else operand,
            max_key if predicate.accepted_outcomes & GREATER else operand,
        )
    if predicate.accepted_outcomes & LESS and operand > min_key:
        return min_key, operand - 1
    return (operand + 1, max_key) if predicate.accepted_outcomes & GREATER and operand < max_key else (1, 0)


@noinline
def filter_slots(contents: ByteArray, predicates: Predicates, leaf: Leaf, query: int, slots: int) -> int:
    for offset in range(
        PREDICATE_WORD_COUNT, len(predicates.words), PREDICATE_WORD_COUNT
    ):  # prefetch all columns at once
        column = decode_column(predicates.words, offset)
        is_text, entry = column.type_code == TEXT, leaf.first_row + leaf.point_count // 2
        prefetch(
            contents, column.offsets_start + 8 * entry if is_text else column.values_start + column.byte_size * entry
        )
    for offset in range(0, len(predicates.words), PREDICATE_WORD_COUNT):
        predicate = decode_predicate(predicates.words, offset)
        if predicate.axis == TOMBSTONE_AXIS:
            slots = filter_tombstones(predicates.tombstones, leaf, slots)
            continue
        column, first, operands = predicate.column, leaf.first_row, predicates.operands
        if predicate.axis >= 0:
            column = Column(column.type_code, column.byte_size, leaf.byte_offset, 0, 0)
            first = predicate.axis * leaf.stride
        operand, if_equal = read_operand(predicates.operands, predicate, query)
        is_range = (
            predicate.accepted_outcomes & (LESS | GREATER) != LESS | GREATER and predicate.accepted_outcomes != IS_NULL
        )
        if is_range and predicate.table_start == 0 and predicates.id_runs.id_count == 0:
            low, high = get_accepted_range(predicate, operand, if_equal)
            slots = filter_key_range(contents, column, first, slots, low, high)
            if column.type_code != TEXT and column.validity_start == 0:
                continue
        remaining = slots
        while remaining:
            slot = find_lowest_bit(remaining)
            remaining &= remaining - 1
            entry = first + slot
            if predicates.id_runs.id_count and predicate.axis < 0:
                entry = max(find_position(predicates.id_runs, int(leaf.ids[slot])), 0)
            sort_key = get_sort_key(contents, column, entry)
            outcome = compare_keys(sort_key, operand, if_equal)
            if predicate.table_start:
                bucket = probe_hash_table(
                    contents,
                    column,
                    entry,
                    sort_key,
                    operands,
                    predicate.operands,
                    predicate.table_start,
                    predicate.table_size,
                )
                outcome = EQUAL if view_ids(operands, predicate.table_start, 4)[bucket] else GREATER
            elif column.type_code == TEXT and sort_key == operand:
                outcome = compare_text_entries(
                    contents, column, entry, operands, predicate.operands, query * predicate.operand_stride
                )
            outcome = outcome if is_present(contents, column, entry, sort_key) else IS_NULL
            slots ^= int(outcome & predicate.accepted_outcomes == 0) << slot
    return slots


@noinline
def filter_children(contents: ByteArray, predicates: Predicates, record: int, query: int, bits: int) -> int:
    """Return the children in `bits` whose zone maps allow a matching row."""
    for offset in range(0, len(predicates.words), PREDICATE_WORD_COUNT):
        predicate = decode_predicate(predicates.words, offset)
        if (
            predicate.zone_map.values_start == 0
            or predicate.accepted_outcomes & IS_NULL
            or (predicate.table_start and predicate.accepted_outcomes != EQUAL)
        ):
            continue
        low, overlap_outcomes = read_operand(predicates.operands, predicate, query)
        high = low
        if predicate.table_start:
            low = read_integer(predicates.operands, predicate.table_start - 16, 8)
            high = read_integer(predicates.operands, predicate.table_start - 8, 8)
        if predicate.table_start or predicate.column.type_code == TEXT:
            overlap_outcomes = LESS | EQUAL | GREATER
        remaining = bits
        while remaining:
            lane = find_lowest_bit(remaining)
            remaining &= remaining - 1
            min_key = get_sort_key(contents, predicate.zone_map, record * predicate.zone_stride + lane)
            max_key = get_sort_key(
                contents, predicate.zone_map, record * predicate.zone_stride + predicate.highs_offset + lane
            )
            possible = (min_key < low) * LESS | (max_key > high) * GREATER
            possible |= ((min_key <= high) & (max_key >= low)) * overlap_outcomes
            bits ^= int(possible & predicate.accepted_outcomes == 0) << lane
    return bits


def get_selected_children(tree: Tree, mask: RowMask, record: int, height: int) -> int:
    return int(mask.children[record]) if len(mask.slots) else get_child_mask(tree, height)


def get_selected_slots(mask: RowMask, leaf: Leaf) -> int:
    return ((1 << leaf.point_count) - 1) & (int(mask.slots[leaf.leaf_index]) if len(mask.slots) else -1)


def count_selected_rows(tree: Tree, mask: RowMask, height: int, node: int) -> int:
    if len(mask.slots):
        return int(mask.prefix_counts[(node + 1) << (3 * height)] - mask.prefix_counts[node << (3 * height)])
    return max(count_rows_before(tree, height, node + 1) - count_rows_before(tree, height, node), 0)


def apply_predicates(tree: Tree, predicates: Predicates, slots: Int64Array, start: int, stop: int) -> None:
    """Clear the bits in `slots` of the rows that fail, under the height-1 nodes `start` to `stop`."""
    for node in range(start, stop):
        children = get_child_mask(tree, 1)
        passing = filter_children(tree.contents, predicates, get_record_index(tree, 1, node), 0, children)
        for leaf_index in range(node * LANES, min((node + 1) * LANES, len(slots))):
            selected = int(slots[leaf_index]) if passing >> (leaf_index & 7) & 1 else 0
            if selected:
                leaf = get_leaf(tree, leaf_index)
                selected = filter_slots(tree.contents, predicates, leaf, 0, selected & ((1 << leaf.point_count) - 1))
            slots[leaf_index] = selected
