"""An index's own points as queries. They are read one range of leaves at a time, so reads are sequential."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..kernels.search.metrics import Metric
from ..kernels.search.traversal import ScoreLimits
from ..results import Neighbours, OwnNeighbours
from ..runtime.progress import Progress, ProgressCounter, open_progress
from ..runtime.threads import resolve_thread_count
from ..store.id_runs import Runs
from ..store.layout import Array, view_rows_as_items
from . import knn
from .index_view import IndexView
from .query_batch import QueryBatch, check_eps, select_limits
from .view import SegmentView

_MAX_BATCH_COORDINATES = 1 << 19  # or a quarter of the batch's neighbors


class LeafRange(NamedTuple):
    view: SegmentView
    leaves: range

    def read_points(self, axis_count: int) -> tuple[Array, Array]:
        """Return the ids of the view's points in `leaves`, and their last `axis_count` stored axes."""
        arrays, leaves = self.view.segment.arrays, np.arange(self.leaves.start, self.leaves.stop)
        arrays.check_unchanged()
        return arrays.read_leaves(leaves, axis_count, self.view.get_mask().slots)


def iter_leaf_ranges(index_view: IndexView, max_points: int) -> Iterator[LeafRange]:
    """Yield the nonempty subtrees of at most `max_points`, or single leaves if those are larger."""
    for view in index_view.iter_views():
        header, prefix_counts = view.segment.header, view.get_mask().prefix_counts
        all_leaves = range(1 << header.depth)
        step = 1 << max(0, (max_points // header.leaf_size).bit_length() - 1)
        for leaves in (all_leaves[start : start + step] for start in all_leaves[::step]):
            if prefix_counts[leaves.stop] > prefix_counts[leaves.start] if len(prefix_counts) else header.size:
                yield LeafRange(view, leaves)


class IdPositions:
    """Maps ids to their positions in `index.ids`."""

    def __init__(self, index_view: IndexView) -> None:
        first_view, next_id, self.size = (index_view.first_view, index_view.reader.header.next_id, index_view.size)
        self._arrays = first_view.segment.arrays
        if self.size == next_id:
            self._runs = Runs.make_identity(self.size)
        elif not first_view.conditions and first_view.size == self.size:
            self._runs = self._arrays.runs
        else:
            ids = index_view.read_ids().astype(np.uint32 if next_id < 1 << 32 else np.int64)
            self._runs = Runs(ids, ids[:0], len(ids))

    def find_positions(self, ids: Array) -> Array:
        positions = ids if self._runs.is_identity else self._runs.find_positions(ids)
        if positions.view(np.uint64).max(initial=0) >= max(self.size, 1):
            raise self._arrays.make_corruption_error("a leaf holds an unknown id")
        return positions


def _validate_arguments(
    index_view: IndexView, max_distance: ArrayLike, p: float, workers: int
) -> tuple[Metric, ScoreLimits]:
    segment = index_view.first_view.segment
    resolve_thread_count(workers)
    metric = segment.get_metric(p)
    return metric, segment.make_limits(metric, max_distance, (index_view.size,), "max_distance", workers)


def _iter_batches(
    index_view: IndexView,
    k: int,
    metric: Metric,
    limits: ScoreLimits,
    id_positions: IdPositions | None,
    eps: float,
    workers: int,
) -> Iterator[OwnNeighbours]:
    """`id_positions` is needed only for per-query limits."""
    dims = index_view.reader.header.dims
    for leaf_range in iter_leaf_ranges(index_view, _MAX_BATCH_COORDINATES // max(k // 4, dims)):
        (ids, points), batch_limits = leaf_range.read_points(dims), limits
        if id_positions and len(limits.per_query):
            batch_limits = select_limits(limits, id_positions.find_positions(ids))
        queries = QueryBatch(index_view.first_view, points, ids.shape, (), metric, skips_invalid=False, workers=workers)
        yield OwnNeighbours(ids, *knn.query_nearest(index_view, queries, k, batch_limits, ids, eps))


def query_self(
    index_view: IndexView, k: int, max_distance: ArrayLike, p: float, eps: float, workers: int
) -> Neighbours:
    metric, limits = _validate_arguments(index_view, max_distance, p, workers)
    check_eps(eps)
    id_positions = IdPositions(index_view)
    result = knn.allocate_neighbors((id_positions.size,), id_positions.size, k)
    for query_ids, *neighbors in _iter_batches(index_view, k, metric, limits, id_positions, eps, workers):
        rows = id_positions.find_positions(query_ids)
        for output, values in zip(result, neighbors):
            view_rows_as_items(output)[rows] = view_rows_as_items(values)
    return result


def iter_self(
    index_view: IndexView, k: int, max_distance: ArrayLike, p: float, workers: int, progress: Progress | bool | None
) -> Iterator[OwnNeighbours]:
    """The arguments, including `progress`, are validated before the first batch is requested."""
    metric, limits = _validate_arguments(index_view, max_distance, p, workers)
    id_positions = IdPositions(index_view) if len(limits.per_query) else None

    def iter_with_progress() -> Iterator[OwnNeighbours]:
        with open_progress(progress) as callback:
            counter = ProgressCounter(callback, "searching", index_view.size)
            counter.add(0)
            for batch in _iter_batches(index_view, k, metric, limits, id_positions, 0, workers):
                counter.add(len(batch.own_ids))
                yield batch

    with open_progress(progress):
        return iter_with_progress()
