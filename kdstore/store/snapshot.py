"""One version of an index: immutable segments, each with its deleted ids. A file is one segment."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ..kernels.array_types import EMPTY_INT64
from .arrays import Arrays
from .id_map import IdMap
from .layout import Array, Header

if TYPE_CHECKING:
    from pathlib import Path

    from ..kernels.key_index import KeyTable


class Segment:
    """One tree. No id is in two segments, though their id ranges may overlap."""

    deleted_count = 0

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.key_tables: dict[bool, KeyTable] = {}  # by `is_sequential`

    @cached_property
    def size(self) -> int:
        """The number of rows, including deleted ones."""
        return self.arrays.header.size

    @cached_property
    def deleted_ids(self) -> Array:
        """Ascending int64 ids, each of which is in the tree."""
        return EMPTY_INT64

    @cached_property
    def box(self) -> Array:
        """Of shape (2, width): the lows and highs of the rows on the stored axes; inf and -inf if empty."""
        return self.arrays.get_extent()

    @cached_property
    def id_range(self) -> tuple[int, int]:
        """The lowest id, and one more than the highest."""
        runs = self.arrays.runs
        return (int(runs.first_ids[0]), runs.end) if self.size else (0, 0)

    def create_id_map(self) -> IdMap:
        return IdMap(self.arrays)

    def is_deleted(self, ids: Array) -> Array:
        """Test flat int64 `ids`. This reads a few pages for each, and does not load `deleted_ids`."""
        return is_in_sorted(ids, EMPTY_INT64)

    def close(self) -> None:
        self.arrays.close()
        self.key_tables.clear()


def is_in_sorted(ids: Array, sorted_ids: Array) -> Array:
    if not len(sorted_ids):
        return ids != ids
    return sorted_ids.take(sorted_ids.searchsorted(ids), mode="clip") == ids


class Snapshot:
    layout = "file"
    location: object = None  # the `Location` that reopens a remote snapshot

    def __init__(self, header: Header, segments: Sequence[Segment], path: Path | str | None) -> None:
        """There is at least one segment, and the largest comes first. `header` counts only live rows."""
        self.header, self.segments, self.path = header, segments, path

    @staticmethod
    def from_arrays(arrays: Arrays) -> Snapshot:
        return Snapshot(arrays.header, (Segment(arrays),), arrays.path)

    def check_unchanged(self) -> None:
        """Raise StaleIndexError if a segment's file has been overwritten or truncated."""
        for segment in self.segments:
            segment.arrays.check_unchanged()

    def is_stale(self) -> bool:
        """Whether the path now holds something other than this version."""
        return self.segments[0].arrays.is_stale()

    @property
    def stored_bytes(self) -> int:
        """The size of the files, excluding a manifest."""
        return sum(file.file_size for segment in self.segments if (file := segment.arrays.stored_file))

    def preload(self) -> None:
        for segment in self.segments:
            segment.arrays.preload()

    def close(self) -> None:
        """Unmap the files, so that their sole owner can replace or remove them on Windows."""
        for segment in self.segments:
            segment.close()
