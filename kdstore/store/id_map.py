"""Maps the ids of one segment to column entries and leaf slots.

A point's *entry* is its index in the columns: its row, or in format 1 the position of its id.
"""

from functools import cached_property

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import IdRuns, convert_rows_to_leaf_slots, find_rows
from .arrays import Arrays
from .layout import Array

_NO_RUNS = IdRuns(EMPTY_INT64, EMPTY_INT64, 0)


class IdMap:
    is_renumbered = False  # whether the leaves store other numbers than the ids, in the same order

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def find_entries(self, ids: Array, visited_leaves: Array = EMPTY_FLOAT64) -> tuple[Array, int]:
        """Return the entry of each flat id, or -1 if it is absent, and the number that are absent.

        The `visited_leaves` of a recent search can save the random reads that lead from ids to rows.
        """
        arrays = self._arrays
        if (entries := arrays.prefetcher.find_rows(ids)) is not None:
            return entries, int(np.count_nonzero(entries < 0))
        if arrays.has_columns_by_id:
            rows, visited_leaves = EMPTY_INT64, EMPTY_FLOAT64
        else:
            rows = self._row_maps[arrays.is_sequential(len(ids))]
        entries = np.empty(len(ids), np.int64)
        return entries, get_kernel(find_rows)(arrays.trees[False], arrays.runs, rows, visited_leaves, ids, entries)

    @cached_property
    def _row_maps(self) -> tuple[Array, Array]:
        return self._arrays.get_array("rows"), self._arrays.get_array("rows", is_sequential=True)

    def find_leaf_slots(self, entries: Array) -> Array:
        """Return each entry's leaf * 64 + slot."""
        arrays, is_sequential = self._arrays, self._arrays.is_sequential(len(entries))
        rows = self._row_maps[is_sequential].take(entries) if arrays.has_columns_by_id else entries
        arrays.prefetcher.fetch_row_ancestors(rows)
        leaf_slots = rows.astype(np.int64)
        get_kernel(convert_rows_to_leaf_slots)(arrays.resident.trees[is_sequential], leaf_slots)
        return leaf_slots

    @property
    def column_runs(self) -> IdRuns:
        """The runs by which a kernel maps a stored id to its entry; empty if entries are rows."""
        return self._arrays.runs if self._arrays.has_columns_by_id else _NO_RUNS

    def to_stored_ids(self, ids: Array) -> Array:
        """Return the numbers that the leaves store for the flat `ids`."""
        return ids

    def translate_ids(self, ids: Array) -> None:
        """Replace the stored numbers that a kernel has written with the index's ids, in place."""
