"""Radius searches of a validated batch. Hits are counted first, so a result is allocated once, if it fits."""

from typing import TYPE_CHECKING

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_INT64
from ..kernels.search.radius import CountCollector, RadiusCollector, get_scratch_size
from ..kernels.search.segments import NeighborArrays, merge_radius_results
from ..kernels.search.traversal import ScoreLimits
from ..results import RadiusHits
from ..runtime.resources import require_memory
from ..store.layout import Array
from . import executor
from .index_view import IndexView
from .query_batch import QueryBatch, select_limits, validate_max_distance
from .segment_pruning import ALL, select_segment_queries
from .segment_reader import new_tuple

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_FEWER_HITS_HINT = "use count_radius, a smaller radius, or fewer queries at a time"
_MAX_QUERY_CAPACITY, _MAX_TOTAL_CAPACITY = 1 << 10, 1 << 23  # hits of a one-pass search


def count_radius(index_view: IndexView, queries: QueryBatch, r: ArrayLike) -> Array:
    limits, counts = validate_max_distance(queries, r, "r"), None
    for segment_queries, indices in select_segment_queries(index_view, queries, limits):
        added = _count_segment(segment_queries, select_limits(limits, indices))
        if counts is None and indices is ALL:
            counts = added
        else:
            counts = np.zeros(queries.shape, np.int64) if counts is None else counts
            counts.reshape(-1)[indices] += added.reshape(-1)
    return (np.zeros(queries.shape, np.int64) if counts is None else counts)[()]


def _count_segment(queries: QueryBatch, limits: ScoreLimits) -> Array:
    if queries.view.conditions and not queries.conditions:
        return queries.view.run_count(lambda view: _count_hits(queries.replace_view(view), limits))
    return _count_hits(queries, limits)


def _count_hits(queries: QueryBatch, limits: ScoreLimits) -> Array:
    counts = np.empty(queries.shape, np.int64)
    executor.run_batch(queries, new_tuple(CountCollector, (limits, counts)), 0)
    return counts


def query_radius(index_view: IndexView, queries: QueryBatch, r: ArrayLike) -> RadiusHits:
    limits, results, total = validate_max_distance(queries, r, "r"), [], 0
    for segment_queries, indices in select_segment_queries(index_view, queries, limits):
        hits = _query_segment(segment_queries, select_limits(limits, indices))
        if len(hits.ids):
            results.append((indices, hits))
            total += len(hits.ids)
            if total > len(hits.ids):
                require_memory(16 * total, f"{total:,} hits", _FEWER_HITS_HINT)
    if len(results) == 1 and results[0][0] is ALL:
        return results[0][1]
    offsets = np.zeros(len(queries.rows) + 1, np.int64)
    for indices, hits in results:
        offsets[1:][indices] += hits.offsets[1:] - hits.offsets[:-1]
    np.add.accumulate(offsets, out=offsets)
    if len(results) == 1:
        return results[0][1]._replace(offsets=offsets)
    merged, merged_counts = (
        NeighborArrays(np.empty(total), np.empty(total, np.int64)),
        np.zeros(len(offsets), np.int64),
    )
    for indices, (distances, ids, segment_offsets) in results:
        targets, added = (indices if isinstance(indices, np.ndarray) else EMPTY_INT64, NeighborArrays(distances, ids))
        get_kernel(merge_radius_results)(merged, offsets, merged_counts, targets, added, segment_offsets)
    return RadiusHits(*merged, offsets)


def _query_segment(queries: QueryBatch, limits: ScoreLimits) -> RadiusHits:
    count = len(queries.rows)
    offsets = np.zeros(count + 1, np.int64)
    if queries.metric.dims >= executor.HIGH_DIMS and count >= 32 and (hits := _query_in_one_pass(queries, limits)):
        return hits
    executor.run_batch(queries, new_tuple(CountCollector, (limits, offsets[1:])), 0)
    scratch_size = get_scratch_size(int(offsets.max()))
    total = int(np.add.accumulate(offsets, out=offsets)[-1])
    require_memory(16 * total + 8 * scratch_size, f"{total:,} hits", _FEWER_HITS_HINT)
    distances, ids = np.zeros(total), np.zeros(total, np.int64)
    if total:
        collector = new_tuple(RadiusCollector, (limits, offsets, distances, ids, EMPTY_INT64))
        executor.run_batch(queries, collector, scratch_size, total / count)
    return new_tuple(RadiusHits, (distances, ids, offsets))


def _query_in_one_pass(queries: QueryBatch, limits: ScoreLimits) -> RadiusHits | None:
    """In high dimensions counting costs as much as the search, so try a fixed capacity per query."""
    count, size = len(queries.rows), queries.view.segment.header.size
    capacity = min(_MAX_QUERY_CAPACITY, _MAX_TOTAL_CAPACITY // count, size + 1)
    distances, ids = np.empty((count, capacity)), np.empty((count, capacity), np.int64)
    starts, offsets = np.arange(count + 1) * capacity, np.zeros(count + 1, np.int64)
    # A sample must first fit with a wide margin, unless the capacity exceeds the segment.
    for batch, margin in ((queries.slice_rows(0, 4), 8 if capacity <= size else 1), (queries, 1)):
        collector = RadiusCollector(limits, starts, distances, ids[: len(batch.rows)], offsets[1:])
        executor.run_batch(batch, collector, get_scratch_size(capacity))
        if offsets.max() * margin >= capacity:
            return None
    np.add.accumulate(offsets, out=offsets)
    hit_indices = np.arange(offsets[-1]) + np.repeat(starts[:-1] - offsets[:-1], np.diff(offsets))
    return RadiusHits(distances.take(hit_indices), ids.take(hit_indices), offsets)
