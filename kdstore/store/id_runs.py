"""Ids and their positions. A point's *position* is the rank of its id.

Skipped and deleted ids leave gaps, so ids are stored as runs of consecutive numbers: usually just one.
Where that would take more space than a plain list, every id is a run, and their positions are left out.
"""

from functools import cached_property

import numpy as np

from ..compiler import get_kernel
from ..kernels import id_mapping
from .layout import Array

_MAX_GUIDE_ENTRIES = 1 << 19  # entries
_GUIDE_CHUNK_LENGTH = 1 << 13  # its temporary arrays are outside the memory budget


class Runs(id_mapping.IdRuns):
    @classmethod
    def make_identity(cls, size: int) -> Runs:
        """Return the runs of the ids from 0 to `size` - 1."""
        return cls(np.zeros(min(size, 1), np.int64), np.zeros(int(size > 1), np.int64), size)

    @property
    def is_identity(self) -> bool:
        """Whether each id is its own position."""
        return self.id_count == 0 or (len(self.first_ids) == 1 and self.first_ids[0] == 0)

    @property
    def end(self) -> int:
        """One more than the highest id."""
        return int(self.get_ids(self.id_count - 1, self.id_count)[0]) + 1 if self.id_count else 0

    def get_ids(self, start: int, stop: int) -> Array:
        """Return the ids at the positions from `start` to `stop`."""
        if self.is_identity:
            return np.arange(start, stop)
        if len(self.first_positions) == 0:
            return self.first_ids[start:stop].astype(np.int64)
        ends = np.array([start, max(start, stop - 1)], self.first_positions.dtype)
        first, end = np.searchsorted(self.first_positions, ends, "right")
        ids, positions = (field[max(first - 1, 0) : end].astype(np.int64) for field in self[:2])
        return np.arange(start, stop) + np.repeat(ids - positions, np.diff(np.maximum(positions, start), append=stop))

    def find_positions(self, ids: Array) -> Array:
        """Return the position of each flat int64 id, or -1 if it is absent."""
        positions = np.empty(len(ids), np.int64)
        count = len(self.first_ids)
        is_large = count > 16 and len(ids) > min(count // 16, 4096)
        guide, shift = self._guide if is_large else (np.array([0, count]), 0)
        get_kernel(id_mapping.find_positions)(self, guide, shift, np.ascontiguousarray(ids), positions)
        return positions

    @cached_property
    def _guide(self) -> tuple[Array, int]:
        """A table of runs by the high bits of an id, and its shift. It shortens the binary search."""
        count, last = len(self.first_ids), max(0, int(self.first_ids[-1]))
        shift = (last // min(16 * count, _MAX_GUIDE_ENTRIES)).bit_length()
        guide = np.full((last >> shift) + 2, count, self.first_ids.dtype)
        for start in range(0, len(guide) - 1, _GUIDE_CHUNK_LENGTH):
            stop = min(start + _GUIDE_CHUNK_LENGTH, len(guide) - 1)
            guide[start:stop] = self.first_ids.searchsorted((np.arange(start, stop) << shift).astype(guide.dtype))
        return guide, shift
