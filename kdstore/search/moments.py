"""The sums of `kernels.search.moments` for one batch of queries, over all segments."""

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.search.moments import STRIDE, MomentsCollector, deduplicate_ids, get_sums_width, sum_neighbors
from ..kernels.search.traversal import PointProbes, ScoreLimits
from ..store.layout import Array
from . import executor, knn, lookup
from .index_view import IndexView
from .query_batch import QueryBatch, select_limits
from .repeated_queries import find_distinct_queries
from .segment_pruning import ALL, select_segment_queries


def sum_within_radius(index_view: IndexView, queries: QueryBatch, limits: ScoreLimits) -> Array:
    """Every search starts at the root, so the order of additions is the same in any batch."""
    if groups := find_distinct_queries(queries, limits.per_query):
        distinct, inverse = groups
        return sum_within_radius(index_view, queries.select_rows(distinct), select_limits(limits, distinct))[inverse]
    dims, metric = queries.metric.dims, queries.metric
    sums, is_first = np.zeros((len(queries.rows), get_sums_width(dims))), True
    for batch, indices in select_segment_queries(index_view, queries, limits, may_merge=False, in_segment_order=True):
        segment, count, centers = batch.view.segment, len(batch.rows), batch.embed_rows()
        probes, batch_limits = PointProbes(centers, dims, 0, EMPTY_INT64), select_limits(limits, indices)
        row_filter, is_sequential = (
            batch.view.get_filter(count, batch.conditions),
            segment.arrays.is_sequential(count),
        )
        context = executor.prepare_context(
            segment, metric, row_filter, probes, range(count), batch_limits, is_sequential=is_sequential
        )
        output = sums if indices is ALL else np.empty((count, sums.shape[1]))
        initial_sums, is_first = EMPTY_FLOAT64 if is_first else sums[indices], False
        collector = MomentsCollector(batch_limits, centers, sums.shape[1], initial_sums, output)
        executor.run_traversal(context, probes, collector, dims * STRIDE, range(count), batch.workers)
        if indices is not ALL:
            sums[indices] = output
    return sums


def sum_nearest(index_view: IndexView, queries: QueryBatch, k: int, limits: ScoreLimits, query_ids: Array) -> Array:
    """Nearby queries share most of their neighbors, and each neighbor is read about once.

    `query_ids` is empty, or has the ids of queries that are points of the index, which are not read again.
    """
    ids = knn.query_nearest(index_view, queries, k, limits).ids.reshape(-1)
    centers, known_count, dims = queries.embed_rows(), len(query_ids), queries.metric.dims
    distinct_ids = np.empty(known_count + len(ids), np.int64)
    distinct_ids[:known_count] = query_ids
    hash_table = np.zeros(8 * len(centers) + 1024, np.uint32)
    other_ids = distinct_ids[known_count : get_kernel(deduplicate_ids)(ids, hash_table, distinct_ids, known_count)]
    other_points = queries.view.segment.space.embed_points(lookup.read_points(index_view.reader, other_ids))
    points, sums = (
        np.concatenate([centers[:known_count], other_points]),
        np.empty((len(centers), get_sums_width(dims))),
    )
    get_kernel(sum_neighbors)(queries.metric, centers, points, ids, k, np.zeros(dims * STRIDE), sums)
    return sums
