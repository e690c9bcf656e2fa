"""Selects the segments that a search must read.

One segment, or the overlapping segments that updates leave, are all searched, largest first. Shards are pruned by a BVH
over their boxes.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..kernels.search.metrics import BoxMetric, Metric
from ..kernels.search.segments import compute_score_limit
from ..kernels.search.traversal import ScoreLimits
from ..kernels.tree_layout import is_in_range
from ..spaces import find_rows_in_range
from ..store.layout import Array
from .index_view import IndexView, SnapshotReader
from .query_batch import QueryBatch
from .segment_reader import SegmentReader, new_tuple
from .view import SegmentView

ALL = slice(None)  # as indices: every query, or every id
_MAX_HINTED_IDS = 64  # so few are probably results of the last search
_MAX_SEGMENT_TABLE_IDS = 1 << 28

type Indices = Array | slice


def _list_all_views(index_view: IndexView, first_view: SegmentView, query_count: int) -> list[SegmentView]:
    """Return every segment's view. With a `query_count`, the merged segment may replace the small ones."""
    reader, index_view = index_view.reader, index_view.add_conditions_from(first_view)
    if query_count and not index_view.conditions and (merged_view := reader.get_merged_view(query_count)):
        return [first_view, *map(index_view.get_view, range(1, reader.first_merged_segment)), merged_view]
    return [first_view, *map(index_view.get_view, range(1, len(reader.segments)))]


def _traverse_bvh(
    index_view: IndexView,
    metric: Metric | BoxMetric,
    probes: Array,
    bounds: Array,
    probe_indices: Array,
    workers: int = 1,
    *,
    in_segment_order: bool = False,
) -> Iterator[tuple[SegmentView, Array]]:
    recent_segments: list[int] = []
    index_view.reader.recent_segments = recent_segments
    visits: Iterable[tuple[int, Array]]
    visits = index_view.reader.bvh.traverse(metric, probes, bounds, probe_indices, workers)
    for segment_index, indices in sorted(visits, key=lambda visit: visit[0]) if in_segment_order else visits:
        recent_segments.append(segment_index)
        yield index_view.get_view(segment_index), indices


# Batches


def make_bounds(index_view: IndexView, limits: ScoreLimits, query_count: int) -> Array:
    """Return a mutable score bound per query; empty if there is no other segment to prune."""
    if len(index_view.reader.segments) == 1:
        return EMPTY_FLOAT64
    return limits.per_query.copy() if len(limits.per_query) else np.full(query_count, limits.shared)


def select_segment_queries(
    index_view: IndexView,
    queries: QueryBatch,
    limits: ScoreLimits,
    bounds: Array | None = None,
    *,
    may_merge: bool = True,
    in_segment_order: bool = False,
) -> Iterable[tuple[QueryBatch, Indices]]:
    """Return, for each segment, the queries that can reach it and their indices, which may be `ALL`.

    Nearer segments come first, unless `in_segment_order`. The caller may lower `bounds` during the loop.
    """
    if len(index_view.reader.segments) == 1 or not len(queries.rows):
        return ((queries, ALL),)
    if index_view.reader.searches_all_segments:
        query_count = len(queries.rows) if may_merge and not queries.conditions else 0
        return [(queries.replace_view(view), ALL) for view in _list_all_views(index_view, queries.view, query_count)]
    coordinates = queries.embed_rows()
    (valid_indices,) = find_rows_in_range(coordinates).nonzero()
    if len(valid_indices) < len(coordinates):
        queries.check_coordinates(coordinates)
    visits = _traverse_bvh(
        index_view.add_conditions_from(queries.view),
        queries.metric,
        coordinates,
        make_bounds(index_view, limits, len(coordinates)) if bounds is None else bounds,
        valid_indices,
        queries.workers,
        in_segment_order=in_segment_order,
    )
    return ((queries.replace_view(view).select_rows(indices), indices) for view, indices in visits)


def select_segment_boxes(
    index_view: IndexView, boxes: BoxMetric, intervals: Array, box_indices: Array
) -> Iterator[tuple[SegmentView, Array]]:
    """Yield each segment with those of `box_indices` that may overlap it. `intervals` has a row per box."""
    if index_view.reader.searches_all_segments:
        return ((view, box_indices) for view in index_view.iter_views())
    return _traverse_bvh(index_view, boxes, intervals, np.zeros(len(intervals)), box_indices)


def select_segment_pairs(
    probing: SnapshotReader, searched: SnapshotReader, metric: Metric, limit: float
) -> Iterable[tuple[int, int]]:
    """Return the indices of each probing and searched segment whose boxes are within the score `limit`."""
    if len(probing.segments) == len(searched.segments) == 1:
        return ((0, 0),)
    segment_indices = probing.bvh.segment_indices
    count = len(segment_indices)
    visits = searched.bvh.traverse(metric, probing.bvh.boxes, np.full(count, limit), np.arange(count))
    return ((first, second) for second, indices in visits for first in segment_indices[indices].tolist())


def get_top_levels(reader: SnapshotReader) -> tuple[int, Array]:
    """Return the number of binary levels above the segments' roots, and the segments under them in order."""
    segment_indices = reader.bvh.segment_indices if len(reader.segments) > 1 else np.zeros(1, np.int64)
    return max(len(segment_indices) - 1, 0).bit_length(), segment_indices


# Single queries


def select_views(
    index_view: IndexView,
    first_view: SegmentView,
    metric: Metric | BoxMetric,
    point: Array,
    limit: float,
    distances: Array = EMPTY_FLOAT64,
) -> Iterable[SegmentView]:
    """Return the segments within the score `limit` of one embedded point, or that overlap one box.

    After each segment, the last of the neighbors' `distances`, if there are any, lowers the limit.
    """
    if len(index_view.reader.segments) == 1:
        return (first_view,)
    if index_view.reader.searches_all_segments:
        return _list_all_views(index_view, first_view, 1)
    if not is_in_range(point).all():
        return (first_view,)  # whose traversal reports the invalid point
    return _iter_reached_views(index_view.add_conditions_from(first_view), metric, point, limit, distances)


def _iter_reached_views(
    index_view: IndexView, metric: Metric | BoxMetric, point: Array, limit: float, distances: Array
) -> Iterator[SegmentView]:
    bounds = np.array([limit])
    for view, _ in _traverse_bvh(index_view, metric, point.reshape(1, -1), bounds, np.zeros(1, np.int64)):
        yield view
        if distances.size and isinstance(metric, Metric):
            bounds[0] = min(limit, compute_score_limit(metric, distances.item(-1)))


# Ids


class SegmentEntries(NamedTuple):
    """Those of some ids that one segment holds."""

    segment: SegmentReader
    id_indices: Indices
    entries: Array  # in its columns; -1 for MISSING, which occurs only if `id_indices` is ALL


def locate_ids(reader: SnapshotReader, ids: Array, *, allow_missing: bool = False) -> list[SegmentEntries]:
    """Return at least one segment for the flat `ids`. Raises KeyError for an unknown or deleted id."""
    first_view, is_hinted = reader.open_views[0], len(ids) <= _MAX_HINTED_IDS
    if len(reader.segments) == 1 and not first_view.conditions:
        segment = first_view.segment
        hint = segment.visited_leaves if is_hinted else EMPTY_FLOAT64
        entries, absent_count = segment.id_map.find_entries(ids, hint)
        if absent_count:
            _reject_absent_ids(ids, entries < 0, allow_missing=allow_missing)
        return [new_tuple(SegmentEntries, (segment, ALL, entries))]
    located, is_absent = [], np.ones(len(ids), bool)
    for segment_index, id_indices in _iter_candidate_segments(reader, ids, is_absent):
        segment, candidate_ids = reader.get_live_view(segment_index).segment, ids[id_indices]
        segment.arrays.check_unchanged()
        hint = segment.visited_leaves if is_hinted else EMPTY_FLOAT64
        entries, absent_count = segment.id_map.find_entries(candidate_ids, hint)
        reader.lookup_miss_count += absent_count
        if absent_count < len(candidate_ids):
            is_live = entries >= 0
            if reader.segments[segment_index].deleted_count:
                is_live &= ~reader.segments[segment_index].is_deleted(candidate_ids)
            located.append(SegmentEntries(segment, id_indices[is_live], entries[is_live]))
            is_absent[located[-1].id_indices] = False
    if is_absent.any():
        _reject_absent_ids(ids, is_absent, allow_missing=allow_missing)
    return located or [SegmentEntries(first_view.segment, EMPTY_INT64, EMPTY_INT64)]


def _reject_absent_ids(ids: Array, is_absent: Array, *, allow_missing: bool) -> None:
    if len(unknown_ids := ids[is_absent & (ids != MISSING)]):
        raise KeyError(f"the index has no point with id {unknown_ids[0]}")
    if not allow_missing:
        raise KeyError(
            f"the id at position {is_absent.argmax()} is kdstore.MISSING, a neighbour that was not found; "
            "leave such ids out, or give take() a fill value"
        )


def _iter_candidate_segments(reader: SnapshotReader, ids: Array, is_absent: Array) -> Iterator[tuple[int, Array]]:
    """Yield segments, the likeliest first, each with the indices of the absent ids that it may hold."""
    (remaining,), tried = (ids != MISSING).nonzero(), set()
    candidates = itertools.chain(reader.recent_segments[:], list(reader.open_views), range(len(reader.segments)))
    for segment_index in candidates:
        if not len(remaining):
            return
        if (segment_by_id := _get_segment_table(reader)) is not None:
            segment_indices = segment_by_id.take(ids[remaining], mode="clip")
            order = segment_indices.argsort(kind="stable")
            distinct, starts = np.unique(segment_indices[order], return_index=True)
            yield from zip(distinct.tolist(), np.split(remaining[order], starts[1:]))
            return
        if segment_index not in tried:
            tried.add(segment_index)
            (start_id, stop_id), remaining_ids = reader.segments[segment_index].id_range, ids[remaining]
            if len(id_indices := remaining[(start_id <= remaining_ids) & (remaining_ids < stop_id)]):
                yield segment_index, id_indices
                remaining = remaining[is_absent[remaining]]


def _get_segment_table(reader: SnapshotReader) -> Array | None:
    """Return each id's segment, once misses have cost as much. The id ranges of shards all overlap."""
    next_id = reader.header.next_id
    if reader.segment_by_id is None and next_id < min(4 * reader.lookup_miss_count, _MAX_SEGMENT_TABLE_IDS + 1):
        segment_by_id = np.zeros(next_id, np.min_scalar_type(len(reader.segments)))
        for segment_index, segment in enumerate(reader.segments):
            segment.arrays.check_unchanged()
            segment_by_id.put(segment.arrays.runs.get_ids(0, segment.size), segment_index, mode="clip")
        reader.segment_by_id = segment_by_id
    return reader.segment_by_id
