"""Nearest-neighbor searches of a validated batch."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..kernels.search.knn import KnnCollector, NearestCollector, get_scratch_size
from ..kernels.search.metrics import MAX_SCORE
from ..kernels.search.segments import NeighborArrays, merge_nearest
from ..kernels.search.traversal import ScoreLimits
from ..results import Neighbours
from ..runtime import threads
from ..runtime.resources import require_memory
from ..store.layout import Array
from . import executor, single_query
from .index_view import IndexView
from .predicates import NO_PREDICATES
from .query_batch import QueryBatch, check_eps, validate_max_distance
from .segment_pruning import ALL, Indices, make_bounds, select_segment_queries
from .segment_reader import NO_LIMITS, new_tuple
from .view import SegmentView

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MIN_EXTRACTION_QUERIES, _MAX_EXTRACTED_POINTS = 1024, 1 << 16
_NO_NEIGHBORS = Neighbours(EMPTY_FLOAT64, EMPTY_INT64)
_INT64 = np.dtype(np.int64)


def allocate_neighbors(shape: tuple[int, ...], count: int, k: int) -> Neighbours:
    if count * k > 1 << 20:
        require_memory(16 * count * k, f"{count:,} x {k:,} neighbours", "query in smaller batches")
    shape = (*shape, k)
    return new_tuple(Neighbours, (np.empty(shape), np.empty(shape, _INT64)))


def query_nearest(
    index_view: IndexView,
    queries: QueryBatch,
    k: int,
    limits: ScoreLimits,
    exclude: Array = EMPTY_INT64,
    eps: float = 0,
) -> Neighbours:
    """Each segment after a query's first is searched only as far as its k-th neighbor so far."""
    if eps != 0:
        check_eps(eps)
    view, rows, shape, conditions, metric, _, workers, _ = queries
    count, result = len(rows), None
    if count == 1 and k <= single_query.MAX_RESULTS and not (conditions or len(exclude) or len(limits.per_query)):
        point = rows.astype(np.float64, "C")
        if result := single_query.search_nearest(index_view, view, point, (*shape, k), k, metric, limits, eps):
            return result
    bounds = make_bounds(index_view, limits, count)
    for segment_queries, indices in select_segment_queries(index_view, queries, limits, bounds):
        if result is None and indices is ALL:
            result, added = _query_segment(segment_queries, k, limits, exclude, eps), _NO_NEIGHBORS
        else:
            result = result or _allocate_missing(queries, k)
            if indices is ALL and k > 1 and count > 64:
                segment_queries, indices = _select_queries_with_neighbors(index_view, segment_queries, k, bounds)
                if not len(segment_queries.rows):
                    continue
            segment_limits = ScoreLimits(MAX_SCORE, bounds[indices])
            added = _query_segment(
                segment_queries, k, segment_limits, exclude[indices] if len(exclude) else exclude, eps
            )
        if len(bounds):  # merge_nearest lowers them to each query's k-th score, also if `added` is empty
            targets = EMPTY_INT64 if indices is ALL else indices
            arguments = (metric, NeighborArrays(*result), k, bounds, targets, NeighborArrays(*added))
            threads.run_kernel_in_slices(
                get_kernel(merge_nearest), arguments, len(segment_queries.rows), workers, 1 << 16
            )
    return result or _allocate_missing(queries, k)


def _allocate_missing(queries: QueryBatch, k: int) -> Neighbours:
    result = allocate_neighbors(queries.shape, len(queries.rows), k)
    result.distances[...], result.ids[...] = np.inf, MISSING
    return result


def _select_queries_with_neighbors(
    index_view: IndexView, queries: QueryBatch, k: int, bounds: Array
) -> tuple[QueryBatch, Indices]:
    """Most queries have no neighbor in a small segment, and a search with k=1 shows that sooner."""
    if 2 * k * queries.view.segment.header.size >= index_view.reader.header.size:
        return queries, ALL
    indices = np.flatnonzero(_query_segment(queries, 1, ScoreLimits(MAX_SCORE, bounds), EMPTY_INT64, 0).ids != MISSING)
    return queries.select_rows(indices), indices


def _query_segment(queries: QueryBatch, k: int, limits: ScoreLimits, exclude: Array, eps: float) -> Neighbours:
    view, count = queries.view, len(queries.rows)
    if count >= _MIN_EXTRACTION_QUERIES and view.conditions and not queries.conditions:
        queries = queries.replace_view(view := _materialize_if_sparse(view, count))
    if len(exclude):
        exclude = view.segment.id_map.to_stored_ids(exclude)
    distances, ids = result = allocate_neighbors(queries.shape, count, k)
    collector = new_tuple(NearestCollector if k == 1 else KnnCollector, (distances, ids, k, limits, eps, exclude))
    hit_count = min(k, view.segment.header.size)
    executor.run_batch(queries, collector, get_scratch_size(hit_count), hit_count)
    return result


def _materialize_if_sparse(view: SegmentView, query_count: int) -> SegmentView:
    """A mask does not shrink the boxes, so a few selected points are faster to search as their own tree."""
    max_size = min(query_count, view.segment.header.size // 64, _MAX_EXTRACTED_POINTS)
    if (
        view.materialized_view is None
        and view.get_filter(query_count).predicates is NO_PREDICATES
        and 0 < view.size <= max_size
    ):
        from .merged_segment import build_merged_view

        view.materialized_view = build_merged_view([view])
    return view.materialized_view or view


def count_searched_segments(
    index_view: IndexView, queries: QueryBatch, distances: Array, max_distance: ArrayLike
) -> Array:
    """Return the number of segments that each query reaches, within both `distances` and `max_distance`."""
    counts, limits = np.zeros(len(queries.rows), np.int64), validate_max_distance(queries, max_distance)
    scores = queries.view.segment.compute_scores(queries.metric, distances, "distances", queries.workers)
    bounds = np.minimum(scores, limits.per_query if len(limits.per_query) else limits.shared)
    for _, indices in select_segment_queries(index_view, queries, limits, bounds, may_merge=False):
        counts[indices] += 1
    return counts.reshape(queries.shape)


def iter_nearest(
    index_view: IndexView, queries: QueryBatch, call_checked: Callable[[Callable[[], Neighbours]], Neighbours]
) -> Iterator[tuple[float, int]]:
    """`call_checked` runs each search, and checks the files before and after it."""
    if queries.shape != ():
        raise ValueError(f"iter_nearest takes one point, not a batch of shape {queries.shape}")
    queries, size = queries._replace(rows=queries.rows.copy()), index_view.reader.header.size

    def search_nearest(k: int) -> Neighbours:
        return call_checked(lambda: query_nearest(index_view, queries, k, NO_LIMITS))

    def iter_results(neighbors: Neighbours) -> Iterator[tuple[float, int]]:
        # The order is total, so each result extends the previous one. Quadrupling k keeps the work within
        # a constant factor of what the caller consumes.
        previous_k = 0
        while True:
            count = np.count_nonzero(neighbors.ids != MISSING)
            for start in range(previous_k, count, 1024):
                chunk = slice(start, min(start + 1024, count))
                yield from zip(neighbors.distances[chunk].tolist(), neighbors.ids[chunk].tolist())
            if count < (previous_k := len(neighbors.ids)) or previous_k >= size:
                return
            neighbors = search_nearest(min(4 * previous_k, size))

    return iter_results(search_nearest(8))
