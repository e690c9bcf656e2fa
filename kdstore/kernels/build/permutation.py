"""Permutes the items of an array."""

from ..array_types import ByteArray, IdArray, Int64Array
from ..byte_access import view_ids
from ..simd import prefetch

_PREFETCH_DISTANCE = 32  # in items


def scatter_items(source: ByteArray, size: int, positions: IdArray, first_position: int, target: ByteArray) -> None:
    """Copy each item of `size` bytes to its position in `target`, which starts at `first_position`."""
    word = 8 if size % 8 == 0 else 4 if size % 4 == 0 else 1
    for item in range(len(positions)):
        prefetch(target, (int(positions[min(item + _PREFETCH_DISTANCE, len(positions) - 1)]) - first_position) * size)
        start, offset = item * size, (int(positions[item]) - first_position) * size
        for byte in range(0, size, word):
            if word == 8:
                view_ids(target, offset + byte, 8)[0] = view_ids(source, start + byte, 8)[0]
            elif word == 4:
                view_ids(target, offset + byte, 4)[0] = view_ids(source, start + byte, 4)[0]
            else:
                target[offset + byte] = source[start + byte]


def argsort_by_window(positions: IdArray, shift: int, windows: IdArray, starts: Int64Array, order: Int64Array) -> None:
    """Counting sort by `windows[position >> shift]`. `starts` is zeroed, with length window count + 2."""
    for item in range(len(positions)):
        starts[windows[int(positions[item]) >> shift] + 2] += 1
    for window in range(2, len(starts)):
        starts[window] += starts[window - 1]
    for item in range(len(positions)):
        cursor_index = windows[int(positions[item]) >> shift] + 1
        order[starts[cursor_index]] = item
        starts[cursor_index] += 1
