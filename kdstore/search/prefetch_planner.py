"""Searches of a remote segment. Dry runs find the blocks that a search will read, which are fetched first.

The search itself then runs from the root, and reads no absent block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels.array_types import EMPTY_BYTES
from ..kernels.id_mapping import MISSING
from ..kernels.search.filtering import PREDICATE_WORD_COUNT, decode_predicate
from ..kernels.search.knn import KnnCollector, NearestCollector
from ..kernels.search.metrics import MAX_SCORE, Metric
from ..kernels.search.prefetch_planning import BlockBitmap, PrefetchCollector, RadiusEstimator
from ..kernels.search.traversal import Collector, PointProbes, Probes, ScoreLimits, SearchContext
from ..store.checksums import BLOCK_BYTES
from ..store.columns import locate_column
from ..store.layout import FANOUT, Array, get_column_array_name
from ..store.prefetcher import Prefetcher
from ..store.remote.mirror import expand_ranges
from ..store.remote.prefetcher import BlockPrefetcher, ByteRanges
from .query_order import FROM_ROOT

_TOP_RECORD_BYTES = 600_000  # of the highest records, which the first search fetches
_TOP_BYTES_PER_QUERY = 16  # a large batch fetches more, since each absent level costs a dry run per query
_READ_AHEAD_BYTES = 1 << 16  # of a node's descendants at one height, which are fetched with it
_TOTAL_READ_AHEAD_BYTES = 1 << 21  # for all nodes; beyond this, another round trip costs less
_EXTRA_NEIGHBORS = 6  # the distance to the nearest few varies most
_MAX_FILTERED_TIE_QUERIES = 64  # a larger batch fetches duplicate points without evaluating its filter
_MAX_REMEMBERED_LEAVES = 1 << 14  # per search

type Traversal = Callable[[SearchContext, Probes, Collector, int, range, int], bool]


class _Nodes(NamedTuple):
    heights: Array
    indices: Array


class PrefetchPlanner:
    """Fetches parts of the tree of `context`, and of the columns that its predicates read."""

    def __init__(
        self, prefetcher: Prefetcher, context: SearchContext, run_traversal: Traversal, query_count: int
    ) -> None:
        assert isinstance(prefetcher, BlockPrefetcher)
        self._prefetcher, self.context, self._run_traversal = prefetcher, context, run_traversal
        arrays, words = prefetcher.arrays, context.filter.predicates.words
        self._header = header = arrays.header
        predicates = [decode_predicate(words, offset) for offset in range(0, len(words), PREDICATE_WORD_COUNT)]
        compared = {predicate.column for predicate in predicates if predicate.axis == -1}
        self._column_indices = [
            index for index, column in enumerate(header.columns) if locate_column(arrays, column.name) in compared
        ]
        zone_maps = (get_column_array_name(index, "ranges") for index in self._column_indices)
        self._record_arrays = ["records", *zone_maps]
        self._first_records = np.array([header.get_first_record(height) for height in range(header.height + 1)])
        strides = [header.specs[name].nbytes // self._first_records[0] for name in self._record_arrays]
        self._record_bytes = int(sum(strides))
        locations = np.ravel([(arrays.offsets[name], stride) for name, stride in zip(self._record_arrays, strides)])
        self._block_bitmap = BlockBitmap(prefetcher.block_bitmap, BLOCK_BYTES.bit_length() - 1, locations)
        top_bytes = max(_TOP_RECORD_BYTES, query_count * _TOP_BYTES_PER_QUERY)
        if top_bytes > _TOP_RECORD_BYTES or not self._block_bitmap.has_record(0):
            top_count = self._first_records[self._first_records * self._record_bytes <= top_bytes].max(initial=1)
            prefetcher.fetch_ranges(*self._get_record_ranges(0, int(top_count)))

    def fetch_reachable(
        self, probes: Probes, probe_range: range, limits: ScoreLimits, *, is_count: bool = False
    ) -> None:
        """Fetch all that a search within `limits` reads. A count skips subtrees that are wholly inside."""
        while not self._fetch_next(probes, probe_range, limits, is_count=is_count):
            pass

    def search_nearest(
        self,
        probes: PointProbes,
        collector: NearestCollector | KnnCollector,
        scratch_size: int,
        count: int,
        workers: int,
    ) -> bool:
        """Search within estimated bounds, and retry with wider ones for queries that find too few points.

        Returns whether any query was invalid.
        """
        limits, first = collector.limits, probes.first_query
        max_bounds = limits.per_query[first : first + count] if len(limits.per_query) else np.full(count, limits.shared)
        bounds, last_ids = np.empty(first + count), collector.ids.reshape(-1, collector.k)[first:, -1]
        estimated_limits, target_count = ScoreLimits(MAX_SCORE, bounds), collector.k + _EXTRA_NEIGHBORS
        collector, pending, has_invalid = collector._replace(limits=estimated_limits), np.arange(count), False
        while len(pending):
            probes, probe_range, round_trips = (
                probes._replace(query_order=pending | FROM_ROOT),
                range(len(pending)),
                0,
            )
            while True:
                if target_count > self._header.size:
                    bounds[first + pending] = max_bounds[pending]
                else:
                    estimator = RadiusEstimator(self._block_bitmap, limits, target_count, bounds)
                    self._run_traversal(self.context, probes, estimator, 0, probe_range, workers)
                if self._fetch_next(probes, probe_range, estimated_limits, is_count=False):
                    break
                if (round_trips := round_trips + 1) > 3:  # the boxes are emptier than estimated
                    target_count *= 2
            has_invalid |= self._run_traversal(self.context, probes, collector, scratch_size, probe_range, workers)
            pending = pending[(last_ids[pending] == MISSING) & (bounds[first + pending] < max_bounds[pending])]
            target_count *= 8
        return has_invalid

    def _fetch_next(self, probes: Probes, probe_range: range, limits: ScoreLimits, *, is_count: bool) -> bool:
        """Fetch what one dry run lacks. Returns whether a search within `limits` now lacks nothing."""
        (mask, predicates), record_count = self.context.filter, int(self._first_records[0])
        takes_subtrees = not len(predicates.words) and (is_count or not len(mask.slots))
        # A filter may prune inside a subtree, but among duplicate points every query would repeat that work.
        takes_ties = (
            not takes_subtrees and type(self.context.metric) is Metric and len(probe_range) > _MAX_FILTERED_TIE_QUERIES
        )
        reached_bits = np.zeros(record_count, np.uint8)
        inside_bits = np.zeros(record_count, np.uint8) if takes_subtrees or takes_ties else EMPTY_BYTES
        collector = PrefetchCollector(self._block_bitmap, limits, reached_bits, inside_bits, takes_ties)
        self._run_traversal(self.context, probes, collector, 0, probe_range, 1)  # threads would share the bits
        reached = self._decode_children(reached_bits)
        subtrees = self._decode_children(EMPTY_BYTES if is_count and takes_subtrees else inside_bits)
        absent = _Nodes(*(field[reached.heights > 0] for field in reached))
        leaves = _Nodes(*(field[reached.heights == 0] for field in reached))
        scanned = _Nodes(*map(np.concatenate, zip(leaves, subtrees)))
        rows, prefetcher = self._get_row_ranges(scanned), self._prefetcher
        read_ahead_bytes = min(_READ_AHEAD_BYTES, _TOTAL_READ_AHEAD_BYTES // max(1, len(absent.indices)))
        extra_records = read_ahead_bytes // self._record_bytes
        prefetcher.fetch_ranges(
            *self._get_subtree_ranges(absent, 1 + (extra_records >= FANOUT) + (extra_records >= FANOUT**2)),
            *self._get_subtree_ranges(subtrees, self._header.height),
            prefetcher.get_point_ranges(*rows),
            *prefetcher.get_value_ranges(self._column_indices, *rows),
        )
        if len(absent.indices):
            return False
        prefetcher.fetch_ranges(*prefetcher.get_text_ranges(self._column_indices, *rows))
        shifts = 3 * scanned.heights
        if not is_count and (1 << shifts).sum() <= _MAX_REMEMBERED_LEAVES:
            prefetcher.remember_leaves(expand_ranges(scanned.indices << shifts, scanned.indices + 1 << shifts))
        return True

    def _get_record_ranges(self, start: Array | int, stop: Array | int) -> list[ByteRanges]:
        return [self._prefetcher.get_byte_ranges(name, start - 1, stop) for name in self._record_arrays]

    def _get_subtree_ranges(self, nodes: _Nodes, level_count: int) -> list[ByteRanges]:
        """Return the records of the top `level_count` levels of the subtrees at `nodes`."""
        ranges = []
        for depth in range(min(level_count, int(nodes.heights.max(initial=0)))):
            heights, indices = (field[nodes.heights > depth] for field in nodes)
            starts = self._first_records[heights - depth] + (indices << 3 * depth)
            ranges += self._get_record_ranges(starts, starts + (1 << 3 * depth))
        return ranges

    def _decode_children(self, child_bits: Array) -> _Nodes:
        """`child_bits` has one byte per record."""
        records = np.flatnonzero(child_bits != 0)
        positions, lanes = np.unpackbits(child_bits[records, None], axis=1, bitorder="little").nonzero()
        heights = np.searchsorted(-self._first_records, -records[positions])
        return _Nodes(heights - 1, (records[positions] - self._first_records[heights]) * FANOUT + lanes)

    def _get_row_ranges(self, nodes: _Nodes) -> tuple[Array, Array]:
        """Return the start and stop rows of `nodes`, from their parents' records."""
        ends, size = self._prefetcher.arrays.get_array("records")["ends"], self._header.size
        first_records, previous = self._first_records[nodes.heights + 1], np.maximum(nodes.indices - 1, 0)
        starts, stops = (
            ends[first_records + (indices >> 3), indices & 7].astype(np.int64) for indices in (previous, nodes.indices)
        )
        return np.where(nodes.indices > 0, starts, 0).clip(0, size), stops.clip(0, size)
