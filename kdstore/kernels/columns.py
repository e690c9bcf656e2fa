"""Reads columns of any type from an index's bytes.

Values are compared by *sort key*: an int64 that orders as the values do. A text's sort key covers only its
first seven bytes, so texts with equal keys need a full comparison.
"""

from typing import NamedTuple

from .array_types import ByteArray, Int64Array
from .byte_access import read_integer, read_prefix, view_ids

SIGNED, UNSIGNED, FLOAT, TIME, TEXT, BOOL, DATE = range(7)
MIN_SORT_KEY, MAX_SORT_KEY = -(2**63), 2**63 - 1


class Column(NamedTuple):
    type_code: int
    byte_size: int  # of one value, or of all the text
    values_start: int  # byte offsets, like the next two
    offsets_start: int  # for text only
    validity_start: int  # 0 if nulls are encoded in the values (NaN, NaT)


COLUMN_WORD_COUNT = len(Column._fields)


def decode_column(words: Int64Array, offset: int) -> Column:
    return Column(
        int(words[offset]),
        int(words[offset + 1]),
        int(words[offset + 2]),
        int(words[offset + 3]),
        int(words[offset + 4]),
    )


def get_text_range(contents: ByteArray, column: Column, entry: int) -> tuple[int, int]:
    """Return the byte offset and the length of a text."""
    start = min(max(read_integer(contents, column.offsets_start + 8 * entry, 8), 0), column.byte_size)
    end = min(max(read_integer(contents, column.offsets_start + 8 * entry + 8, 8), start), column.byte_size)
    return column.values_start + start, end - start


def get_sort_key(contents: ByteArray, column: Column, entry: int) -> int:
    if column.type_code == TEXT:
        start, length = get_text_range(contents, column, entry)
        return read_prefix(contents, start, length)
    value = read_integer(contents, column.values_start + entry * column.byte_size, column.byte_size)
    sign = -1 << (8 * column.byte_size - 1)
    if column.type_code == FLOAT:  # sign-magnitude representation
        return sign - value if value < 0 else value
    return value ^ sign if column.type_code == UNSIGNED else value


def get_infinity_key(column: Column) -> int:
    """Return the sort key of +inf in a float column. A NaN's key has a greater magnitude."""
    return 0x7F800000 if column.byte_size == 4 else 0x7FF0000000000000


def is_present(contents: ByteArray, column: Column, entry: int, sort_key: int) -> bool:
    if column.validity_start:
        return bool(contents[column.validity_start + entry] != 0)
    if column.type_code == FLOAT:
        return abs(sort_key) <= get_infinity_key(column)
    return sort_key != MIN_SORT_KEY or (column.type_code != TIME and column.type_code != DATE)


def compare_texts(left_bytes: ByteArray, left: tuple[int, int], right_bytes: ByteArray, right: tuple[int, int]) -> int:
    """Return a negative, zero or positive number as `left` sorts before, with or after `right`."""
    for offset in range(0, min(left[1], right[1]), 7):
        order = read_prefix(left_bytes, left[0] + offset, left[1] - offset) - read_prefix(
            right_bytes, right[0] + offset, right[1] - offset
        )
        if order:
            return order
    return left[1] - right[1]


def hash_value(contents: ByteArray, column: Column, entry: int, sort_key: int) -> int:
    """Return a 31-bit hash of the full value."""
    if column.type_code != TEXT:
        return mix_hash(0, sort_key)
    start, length = get_text_range(contents, column, entry)
    digest = length & 0x7FFFFFFF
    for offset in range(0, length, 7):
        digest = mix_hash(digest, read_prefix(contents, start + offset, length - offset))
    return digest


def mix_hash(digest: int, word: int) -> int:
    """No product exceeds 63 bits, so interpreted and compiled code agree."""
    for shift in (0, 22, 44):
        product = (digest ^ (word >> shift & 0x3FFFFF)) * 0x9E3779B1 + 0x7F4A7C15
        digest = (product ^ product >> 29) & 0x7FFFFFFF
    return digest


def compute_zone_map(contents: ByteArray, words: Int64Array, edges: Int64Array, zone_map: Int64Array) -> None:
    """Write the min and max sort key of the non-null values between each two consecutive `edges`."""
    column = decode_column(words, 0)
    for zone in range(len(edges) - 1):
        low, high = MAX_SORT_KEY, MIN_SORT_KEY
        for entry in range(int(edges[zone]), int(edges[zone + 1])):
            sort_key = get_sort_key(contents, column, entry)
            if is_present(contents, column, entry, sort_key):
                low, high = min(low, sort_key), max(high, sort_key)
        zone_map[2 * zone], zone_map[2 * zone + 1] = low, high


def compute_text_sort_keys(texts: ByteArray, offsets: Int64Array, sort_keys: Int64Array) -> None:
    for index in range(len(sort_keys)):
        sort_keys[index] = read_prefix(texts, int(offsets[index]), int(offsets[index + 1] - offsets[index]))


def copy_bytes(source: ByteArray, start: int, length: int, target: ByteArray, target_start: int) -> None:
    for word in range(0, length, 8):  # `source` and `target` need eight bytes of padding
        view_ids(target, target_start + word, 8)[0] = read_integer(source, start + word, 8)


def copy_texts(
    source: ByteArray, starts: Int64Array, lengths: Int64Array, target: ByteArray, target_starts: Int64Array
) -> None:
    """Copy each text from `starts` to `target_starts`, and write no other byte of `target`."""
    for text in range(len(starts)):
        start, length, target_start = int(starts[text]), int(lengths[text]), int(target_starts[text])
        copy_bytes(source, start, length & -8, target, target_start)
        for byte in range(length & -8, length):
            target[target_start + byte] = source[start + byte]


def fill_arrow_buffers(
    contents: ByteArray, words: Int64Array, entries: Int64Array, table: ByteArray, layout: Int64Array
) -> int:
    """Write `entries` of each column in Arrow's layout; -1 gives a null. Return the bytes needed.

    `layout` gets four values per column: the byte offsets of its validity bitmap, its values or offsets, and
    its text, and its null count. `table` must be zeroed. If it is too short, the output is incomplete.
    """
    count, end = len(entries), 0
    for column_index in range(len(words) // COLUMN_WORD_COUNT):
        column, validity = decode_column(words, column_index * COLUMN_WORD_COUNT), end
        values = validity + (count + 63) // 64 * 8
        text = end = values + 8 * (count + 2)
        size, null_count = 4 if column.type_code == DATE else column.byte_size, 0
        for row in range(count if text <= len(table) else 0):
            entry = max(int(entries[row]), 0)
            is_valid = entries[row] >= 0 and is_present(contents, column, entry, get_sort_key(contents, column, entry))
            table[validity + (row >> 3)] |= int(is_valid) << (row & 7)
            null_count += not is_valid
            if column.type_code == TEXT:
                start, length = get_text_range(contents, column, entry) if is_valid else (0, 0)
                if end + length + 8 <= len(table):
                    copy_bytes(contents, start, length, table, end)
                end += length
                view_ids(table, values, 8)[row + 1] = end - text
            elif column.type_code == BOOL:
                table[values + (row >> 3)] |= int(is_valid and contents[column.values_start + entry] != 0) << (row & 7)
            else:
                value = (
                    read_integer(contents, column.values_start + entry * column.byte_size, column.byte_size)
                    if is_valid
                    else 0
                )
                view_ids(table, values + row * size, 8)[0] = value
        end = (end + 15) // 8 * 8
        layout[4 * column_index] = validity
        layout[4 * column_index + 1] = values
        layout[4 * column_index + 2] = text
        layout[4 * column_index + 3] = null_count
    return end
