"""The hash index from keys to ids. A key is passed as bytes: UTF-8, or a little-endian int64.

An entry is a key's hash with the lowest bits replaced by the point's position. Entries are sorted, and
`buckets` holds the first entry for each value of the highest bits.
"""

from typing import NamedTuple

from .array_types import ByteArray, IdArray, Int64Array
from .byte_access import read_integer, read_prefix
from .columns import TEXT, compare_texts, decode_column, get_text_range, mix_hash
from .id_mapping import MISSING, IdRuns, get_run_start

HASH_BITS = 62


class KeyTable(NamedTuple):
    buckets: IdArray
    entries: Int64Array
    bucket_shift: int
    position_mask: int
    contents: ByteArray  # the index's bytes
    column_words: Int64Array  # the encoded `Column` of the keys
    rows: IdArray
    id_runs: IdRuns


def hash_key(keys: ByteArray, start: int, length: int) -> int:
    high = length & 0x7FFFFFFF
    low = high ^ 0x5BD1E995
    for offset in range(0, length, 7):
        word = read_prefix(keys, start + offset, length - offset)
        high, low = mix_hash(high, word), mix_hash(low, word ^ high)
    return high << 31 | low


def hash_keys(keys: ByteArray, offsets: Int64Array, hashes: Int64Array) -> None:
    for index in range(len(hashes)):
        hashes[index] = hash_key(keys, int(offsets[index]), int(offsets[index + 1] - offsets[index]))


def get_id_at_position(runs: IdRuns, position: int) -> int:
    if len(runs.first_positions) == 0:
        return int(runs.first_ids[min(position, len(runs.first_ids) - 1)])
    low, high = 0, len(runs.first_ids)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if get_run_start(runs, middle) <= position else (low, middle)
    return int(runs.first_ids[low]) + position - get_run_start(runs, low)


def has_key(table: KeyTable, position: int, keys: ByteArray, start: int, length: int) -> bool:
    column = decode_column(table.column_words, 0)
    row = min(max(int(table.rows[position]), 0), table.id_runs.id_count - 1)
    if column.type_code == TEXT:
        return compare_texts(table.contents, get_text_range(table.contents, column, row), keys, (start, length)) == 0
    stored = read_integer(table.contents, column.values_start + row * column.byte_size, column.byte_size)
    return stored == read_integer(keys, start, column.byte_size)


def find_keys(table: KeyTable, keys: ByteArray, offsets: Int64Array, ids: Int64Array) -> None:
    """Write each key's id, or MISSING, to `ids`."""
    size, mask = table.id_runs.id_count, table.position_mask
    for index in range(len(ids)):
        start, length = int(offsets[index]), int(offsets[index + 1] - offsets[index])
        max_entry = hash_key(keys, start, length) | mask
        first = max(int(table.buckets[(max_entry ^ mask) >> table.bucket_shift]), 0)
        ids[index] = MISSING
        for entry_index in range(first, min(int(table.buckets[(max_entry >> table.bucket_shift) + 1]), size)):
            entry = int(table.entries[entry_index])
            position = min(entry & mask, size - 1)
            if entry | mask == max_entry and has_key(table, position, keys, start, length):
                ids[index] = get_id_at_position(table.id_runs, position)
