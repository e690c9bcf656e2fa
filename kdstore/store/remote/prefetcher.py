"""Converts what a reader will read of a remote file to byte ranges, and fetches them into its mirror."""

import collections
import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ...compiler import get_kernel
from ...kernels import key_index as key_kernels
from ...kernels.id_mapping import MISSING
from ..arrays import Arrays
from ..columns import COLUMN_ARRAYS, find_column
from ..id_runs import Runs
from ..key_index import EncodedKeys, make_key_table
from ..layout import FANOUT, TEXT, Array, get_column_array_name
from ..prefetcher import Prefetcher
from .mirror import BlockMirror, Mirror, expand_ranges

type ByteRanges = tuple[Array, Array]  # their starts, and their stops
_SEARCH_WINDOW = 2048  # entries of a sorted array, on each side of an interpolated position


class _VisitedLeaves:
    def __init__(self, arrays: Arrays, leaves: Array) -> None:
        self._arrays, self._leaves = arrays, leaves

    @cached_property
    def ids_and_rows(self) -> tuple[Array, Array]:
        """In order of id."""
        arrays, leaves = self._arrays, self._leaves
        ids, rows = (arrays.read_leaves(leaves, 0)[0], expand_ranges(*arrays.count_rows_before([leaves, leaves + 1])))
        if len(ids) != len(rows):
            raise arrays.make_corruption_error("the 'ends' of the 'records' do not fit the leaves")
        order = ids.argsort()
        return ids[order], rows[order]


class BlockPrefetcher(Prefetcher):
    def __init__(self, arrays: Arrays, mirror: Mirror) -> None:
        """`arrays` are the bytes of `mirror`."""
        self.arrays, self._header, self._mirror = arrays, arrays.header, mirror
        self._recent_visits: collections.deque[_VisitedLeaves] = collections.deque(maxlen=8)

    @property
    def is_partial(self) -> bool:  # type: ignore[override]
        return not self._mirror.is_complete

    @property
    def scan_cost_factor(self) -> float:  # type: ignore[override]
        return math.inf if self.is_partial else 1.0

    @property
    def block_bitmap(self) -> Array:
        assert isinstance(self._mirror, BlockMirror)
        return self._mirror.present

    def fetch_ranges(self, *ranges: ByteRanges) -> None:
        """Fetch them in one round trip, as far as the limit on concurrent requests allows."""
        if ranges and self.is_partial:
            self._mirror.fetch(*map(np.concatenate, zip(*ranges)))

    def get_byte_ranges(self, name: str, starts: ArrayLike, stops: ArrayLike) -> ByteRanges:
        """Convert ranges along the first axis of an array."""
        spec, offset = self._header.specs[name], self.arrays.offsets[name]
        length, stride = spec.shape[0], spec.nbytes // max(1, spec.shape[0])
        first, end = (np.clip(np.ravel(indices).astype(np.int64), 0, length) for indices in (starts, stops))
        return offset + first * stride, offset + end * stride

    def fetch_arrays(self, names: Iterable[str]) -> None:
        specs = self._header.specs
        self.fetch_ranges(*(self.get_byte_ranges(name, 0, specs[name].shape[0]) for name in names if name in specs))

    def fetch_entries(self, name: str, indices: Array) -> None:
        self.fetch_ranges(self.get_byte_ranges(name, indices, indices + 1))

    def _read_integers(self, name: str, indices: Array) -> Array:
        self.fetch_entries(name, indices)
        return self.arrays.get_array(name).take(indices, mode="clip").astype(np.int64)

    # The tree

    def _fetch_records(self, first_records: Array, last_records: Array) -> None:
        self.fetch_ranges(self.get_byte_ranges("records", first_records, last_records + 1))

    def _fetch_leaf_records(self, leaves: Array) -> None:
        """A leaf starts at the end of the previous one, which may be in the previous record."""
        first_record = self._header.get_first_record(1)
        self._fetch_records(first_record + np.maximum(leaves - 1, 0) // FANOUT, first_record + leaves // FANOUT)

    def fetch_leaf_starts(self, leaves: Array) -> None:
        self._fetch_leaf_records(np.maximum(leaves.ravel() - 1, 0))

    def get_point_ranges(self, start_rows: Array, stop_rows: Array) -> ByteRanges:
        row_bytes = self._header.specs["points"].nbytes // max(1, self._header.size)
        return self.get_byte_ranges("points", start_rows * row_bytes, stop_rows * row_bytes)

    def fetch_leaves(self, positions: Array, shift: int = 0) -> None:
        self._fetch_leaf_records(leaves := np.unique(positions >> shift))
        self.fetch_ranges(self.get_point_ranges(*self.arrays.count_rows_before([leaves, leaves + 1])))

    def fetch_row_ancestors(self, rows: Array) -> None:
        header, nodes, rows = self._header, np.zeros(len(rows), np.int64), np.maximum(rows, 0)
        ends = self.arrays.get_array("records")["ends"]
        for height in range(header.height, 0, -1) if self.is_partial else ():
            records = header.get_first_record(height) + nodes
            self._fetch_records(records - 1, records)
            child_count = min(FANOUT, header.count_nodes(height - 1))
            nodes = nodes * FANOUT + (ends[records, : child_count - 1] <= rows[:, None]).sum(axis=1)

    def fetch_children(self, node: int, height: int) -> None:
        children = node * FANOUT + np.arange(min(FANOUT, self._header.count_nodes(height - 1)))
        if height == 1:
            self.fetch_leaves(children)
        else:
            records = self._header.get_first_record(height - 1) + children
            self._fetch_records(records - 1, records)

    # Columns

    def get_value_ranges(self, column_indices: Iterable[int], start_rows: Array, stop_rows: Array) -> list[ByteRanges]:
        """Return the ranges of these rows, except for the bytes of text."""
        ranges = []
        for column_index in column_indices:
            is_text = self._header.columns[column_index].type == TEXT
            for suffix in COLUMN_ARRAYS[is_text:]:
                if (name := get_column_array_name(column_index, suffix)) in self._header.specs:
                    ranges.append(self.get_byte_ranges(name, start_rows, stop_rows + (suffix == "offsets")))
        return ranges

    def get_text_ranges(self, column_indices: Iterable[int], start_rows: Array, stop_rows: Array) -> list[ByteRanges]:
        """Return the ranges of their text, once `get_value_ranges` have been fetched."""
        ranges = []
        for column_index in column_indices:
            if self._header.columns[column_index].type == TEXT:
                offsets = self.arrays.get_array(get_column_array_name(column_index, "offsets"))
                ends = (offsets.take(rows, mode="clip") for rows in (start_rows, stop_rows))
                ranges.append(self.get_byte_ranges(get_column_array_name(column_index, "values"), *ends))
        return ranges

    def fetch_column_rows(self, rows: Array, columns: Iterable[str], *, with_text: bool = True) -> None:
        if self.is_partial:
            column_indices, rows = ([find_column(self.arrays, name)[0] for name in columns], np.maximum(rows, 0))
            self.fetch_ranges(*self.get_value_ranges(column_indices, rows, rows + 1))
            self.fetch_ranges(*self.get_text_ranges(column_indices if with_text else (), rows, rows + 1))

    # Ids and keys

    @cached_property
    def runs(self) -> Runs:
        if self._has_contiguous_ids:
            return Runs.make_identity(self._header.size)
        self.fetch_arrays(["ids", "positions"])
        return self.arrays.runs

    @property
    def _has_contiguous_ids(self) -> bool:
        return self._header.size == self._header.next_id

    def remember_leaves(self, leaves: Array) -> None:
        """Record the leaves of a search, so that the ids that it found can be looked up with no request."""
        if len(leaves):
            self._recent_visits.appendleft(_VisitedLeaves(self.arrays, leaves))

    def find_rows(self, ids: Array) -> Array | None:
        if not self.is_partial:
            return None
        rows = np.full(len(ids), -1)
        (remaining,) = ((ids >= 0) & (ids < self._header.next_id)).nonzero()
        for visit in self._recent_visits.copy():
            if len(remaining) and len(visited_ids := visit.ids_and_rows[0]):
                matches = np.minimum(visited_ids.searchsorted(ids[remaining]), len(visited_ids) - 1)
                is_visited = visited_ids[matches] == ids[remaining]
                rows[remaining[is_visited]] = visit.ids_and_rows[1][matches[is_visited]]
                remaining = remaining[~is_visited]
        if len(remaining):
            positions = self._find_positions(ids[remaining])
            stored_rows = self._read_integers("rows", positions[positions >= 0])
            rows[remaining[positions >= 0]] = stored_rows.clip(0, self._header.size - 1)
        return rows

    def find_keys(self, content: Array, offsets: Array) -> Array | None:
        """Each round trip serves all the keys. With identity runs, the kernel returns positions."""
        if not self.is_partial:
            return None
        size, hashes = self._header.size, EncodedKeys(content, offsets).compute_hashes()
        table = make_key_table(self.arrays, is_sequential=False)._replace(id_runs=Runs.make_identity(size))
        buckets, mask = np.unique(hashes >> table.bucket_shift), table.position_mask
        starts, stops = self._read_integers("key_buckets", np.stack([buckets, buckets + 1])).clip(0, size)
        entries = self._read_integers("key_entries", expand_ranges(starts, stops))
        positions = np.minimum(entries[np.isin(entries | mask, hashes | mask)] & mask, size - 1)
        self.fetch_column_rows(self._read_integers("rows", positions), [str(self._header.key)])
        ids = np.empty(len(hashes), np.int64)
        get_kernel(key_kernels.find_keys)(table, content, offsets, ids)
        ids[ids != MISSING] = self._find_ids(ids[ids != MISSING])
        return ids

    def _find_positions(self, ids: Array) -> Array:
        """Return -1 for an absent id. `ids` are all below `next_id`."""
        header = self._header
        if self._has_contiguous_ids or header.runs <= 32 * _SEARCH_WINDOW:
            return self.runs.find_positions(ids)
        run_indices = self._search_sorted("ids", ids, header.next_id)
        starts, stops = run_indices, run_indices + 1
        if header.runs < header.size:
            starts, stops = self._read_integers("positions", np.stack([run_indices, run_indices + 1]))
            stops[run_indices + 1 == header.runs] = header.size
        positions = starts + ids - self._read_integers("ids", run_indices)
        return np.where((starts <= positions) & (positions < stops), positions, -1)

    def _find_ids(self, positions: Array) -> Array:
        if self._has_contiguous_ids:
            return positions
        if self._header.runs == self._header.size:
            return self._read_integers("ids", positions)
        run_indices = self._search_sorted("positions", positions, self._header.size)
        return self._read_integers("ids", run_indices) + positions - self._read_integers("positions", run_indices)

    def _search_sorted(self, name: str, values: Array, upper_bound: int) -> Array:
        """Return the index of the last entry that is at most each value, or 0, in a sorted array.

        Gaps tend to be uniform, so the first steps interpolate. Later steps are a ternary search.
        """
        low, high = np.zeros(len(values), np.int64), np.full(len(values), self._header.runs)
        low_values, high_values, step = np.zeros(len(values)), np.full(len(values), float(upper_bound)), 0
        while (high - low > 1).any():
            radius = np.minimum((high - low) // 6, _SEARCH_WINDOW if step < 4 else upper_bound)
            fraction = ((values - low_values) / np.maximum(high_values - low_values, 1)).clip(0, 1) if step < 4 else 0.5
            middle = low + ((high - low) * fraction).astype(np.int64)
            probes = np.clip([middle - radius, middle + radius], np.minimum(low + 1, high - 1), high - 1)
            for probe, probe_values in zip(probes, self._read_integers(name, probes)):
                is_inside = (low < probe) & (probe < high)
                is_below, is_above = is_inside & (probe_values <= values), is_inside & (probe_values > values)
                low[is_below], low_values[is_below] = probe[is_below], probe_values[is_below]
                high[is_above], high_values[is_above] = probe[is_above], probe_values[is_above]
            step += 1
        return low
