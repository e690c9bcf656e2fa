"""Conditions and tombstones, packed as the predicates that kernels evaluate."""

import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels import columns as column_kernels
from ..kernels.array_types import EMPTY_BYTES, EMPTY_INT64
from ..kernels.id_mapping import IdRuns
from ..kernels.search.filtering import (
    EQUAL,
    GREATER,
    IS_NULL,
    LESS,
    TOMBSTONE_AXIS,
    Predicates,
    Tombstones,
    fill_hash_table,
)
from ..store.columns import COLUMN_ARRAYS, find_column, locate_column, make_kernel_column
from ..store.layout import FANOUT, Array, Column, Header, get_column_array_name
from .segment_reader import SegmentReader

if TYPE_CHECKING:
    from ..inputs.conditions import Condition

NO_TOMBSTONES = Tombstones(EMPTY_INT64, EMPTY_BYTES)
NO_PREDICATES = Predicates(EMPTY_INT64, EMPTY_BYTES, IdRuns(EMPTY_INT64, EMPTY_INT64, 0), NO_TOMBSTONES)
_ACCEPTED_OUTCOMES = {
    "<": LESS,
    "<=": LESS | EQUAL,
    "==": EQUAL,
    "!=": LESS | GREATER,
    ">=": EQUAL | GREATER,
    ">": GREATER,
    "in": EQUAL,
    "not in": GREATER,
    "is": IS_NULL,
    "is not": LESS | EQUAL | GREATER,
}
_LOCATION, _OPERANDS = struct.Struct("<13q"), struct.Struct("<10q")  # the two halves of a `Predicate`
_TOMBSTONE_PREDICATE = _LOCATION.pack(*[0] * 2 * column_kernels.COLUMN_WORD_COUNT, TOMBSTONE_AXIS, 0, 0)
_TOMBSTONE_PREDICATE += bytes(_OPERANDS.size)
_PADDING = bytes(24)  # after each condition's operands; it also holds a hash table's min and max rank
_MAX_BITMAP_IDS = 1 << 20  # a larger bitmap would be slow to fill, and would miss the cache


class ConditionTarget(NamedTuple):
    """The column or named coordinate that a condition compares."""

    column: Column
    location: bytes  # the words of a predicate that locate the values and their zone map
    values: column_kernels.Column


def get_target(segment: SegmentReader, name: str) -> ConditionTarget:
    target: ConditionTarget | None = segment.column_cache.get(("target", name))
    if target is None:
        target = segment.column_cache["target", name] = _make_target(segment, name)
    return target


def _make_target(segment: SegmentReader, name: str) -> ConditionTarget:
    arrays, header, axis_names = segment.arrays, segment.header, segment.header.names or []
    if name in axis_names and name not in (column.name for column in header.columns):
        column, axis = Column(name, header.real.name), header.width - header.dims + axis_names.index(name)
        values, (records, _) = make_kernel_column(column, 0), arrays.get_tree_layout()
        zone_map = make_kernel_column(column, records.boxes_start + axis * FANOUT * values.byte_size)
        strides = (axis, records.box_stride // values.byte_size, header.width * FANOUT)
    else:
        (column_index, column), values = find_column(arrays, name), locate_column(arrays, name)
        zone_map_start = arrays.offsets.get(get_column_array_name(column_index, "ranges"), 0)
        zone_map = column_kernels.Column(column_kernels.SIGNED, 8, zone_map_start, 0, 0)
        strides = (-1, 2 * FANOUT, FANOUT)
    return ConditionTarget(column, _LOCATION.pack(*values, *zone_map, *strides), values)


def iter_predicate_arrays(header: Header, conditions: Sequence[Condition]) -> Iterator[str]:
    """Yield the names of the arrays that evaluating `conditions` on every row reads."""
    names = [column.name for column in header.columns]
    yield "records"
    for condition in conditions:
        if condition.column in names:
            column_index = names.index(condition.column)
            yield from (get_column_array_name(column_index, suffix) for suffix in (*COLUMN_ARRAYS, "ranges"))
        else:
            yield "points"


def make_tombstones(deleted_ids: Array) -> Tombstones:
    if len(deleted_ids) > _MAX_BITMAP_IDS:
        return Tombstones(deleted_ids, np.full(1, 255, np.uint8))
    flags = np.zeros(min(16 << len(deleted_ids).bit_length(), 4 * _MAX_BITMAP_IDS), bool)
    flags[deleted_ids & (len(flags) - 1)] = True
    return Tombstones(deleted_ids, np.packbits(flags, bitorder="little"))


def pack_predicates(
    segment: SegmentReader, conditions: Sequence[Condition], tombstones: Tombstones = NO_TOMBSTONES
) -> Predicates:
    if not conditions and tombstones is NO_TOMBSTONES:
        return NO_PREDICATES
    words, operands, hash_tables = b"", bytearray(), []
    for name, op, values, offsets, sides, is_per_query in conditions:
        _, location, (type_code, byte_size, _, _, _) = get_target(segment, name)
        start = len(operands)
        end = start + len(values)
        operands += values
        operands += offsets
        operands += sides
        operands += _PADDING
        column = (type_code, len(values) if offsets else byte_size, start, end, 0)
        table_start = table_size = 0
        if op[-2:] == "in":
            value_count = len(offsets) // 8 - 1 if offsets else len(values) // byte_size
            table_start, table_size = len(operands), 4 << value_count.bit_length()
            hash_tables.append((np.array(column), value_count, table_start, table_size))
            operands += bytes(4 * table_size + 8)
        words += location
        words += _OPERANDS.pack(
            *column, _ACCEPTED_OUTCOMES[op], is_per_query, end + len(offsets), table_start, table_size
        )
    if tombstones is not NO_TOMBSTONES:
        words += _TOMBSTONE_PREDICATE
    predicates = Predicates(
        np.frombuffer(words, np.int64), np.frombuffer(operands, np.uint8), segment.id_map.column_runs, tombstones
    )
    for hash_table in hash_tables:
        get_kernel(fill_hash_table)(predicates.operands, *hash_table)
    return predicates
