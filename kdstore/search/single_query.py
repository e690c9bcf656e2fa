"""One point or one box, in any space and layout. Python overhead dominates such a call, so it is minimal.

The kernels are those that a batch runs. A search for a point returns None if the batch route is needed:
to convert the arguments, to report an invalid one, or to hold a large result.
"""

import math
from operator import le

import numpy as np

from ..compiler import get_kernel
from ..inputs import MAX_EXACT_INTEGER
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..kernels.search.knn import KnnCollector, NearestCollector, get_scratch_size
from ..kernels.search.metrics import BoxMetric, Metric, compute_max_score
from ..kernels.search.radius import CountCollector, IdCollector, RadiusCollector
from ..kernels.search.segments import NeighborArrays, compute_score_limit, merge_nearest
from ..kernels.search.traversal import STACK_SIZE, Collector, PointProbes, ScoreLimits, SearchContext, search_tree
from ..results import Neighbours, RadiusHits
from ..runtime.resources import require_memory
from ..store.layout import Array
from ..type_aliases import Tabular
from .executor import INSIDE_BOX, run_small_batch
from .index_view import IndexView, merge_sorted_ids
from .query_batch import validate_corners
from .segment_pruning import select_views
from .segment_reader import NO_LIMITS, SegmentReader, new_tuple
from .view import SegmentView

MAX_RESULTS = 128  # per segment
_SCRATCH_SIZE = get_scratch_size(MAX_RESULTS)
_RESULT_OFFSETS = np.array([0, MAX_RESULTS])
_BOX_PROBE = PointProbes(EMPTY_FLOAT64, 0, 0, EMPTY_INT64)  # a box metric holds the box itself
_ORIGIN = np.zeros(1)
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)
_FLOAT_TYPES, _NUMBER_TYPES = frozenset({float, np.float64}), frozenset({float, np.float64, int})
_empty, _ndarray = np.empty, np.ndarray


def _to_point(x: object, segment: SegmentReader) -> Array | None:
    """Return a float64 copy of `x`, if it is one point with no units or names and converts exactly."""
    if type(x) is _ndarray:
        if x.shape in segment.point_shapes:
            if x.dtype is _FLOAT64:
                return x.copy()
            if x.dtype == np.float32:
                return x.astype(_FLOAT64, "C")
    elif (type(x) is list or type(x) is tuple) and len(x) == segment.space.dims:
        if _FLOAT_TYPES.issuperset(map(type, x)):
            return np.array(x, _FLOAT64)
        if _NUMBER_TYPES.issuperset(map(type, x)) and max(map(abs, x)) < MAX_EXACT_INTEGER:
            return np.array(x, _FLOAT64)
    return None


def _search_segment(view: SegmentView, metric: Metric | BoxMetric, probes: PointProbes, collector: Collector) -> int:
    """Returns whether the probe was invalid. The caller has checked the file before this reads it."""
    segment, context = view.segment, view.cached_context
    if context is None:
        invalid_count: int = run_small_batch(view, metric, probes, collector, _SCRATCH_SIZE)
    else:
        if context.metric is not metric:
            context = new_tuple(SearchContext, (context.tree, metric, context.filter))
        try:
            scratch = segment.scratch_pool.pop()
        except IndexError:
            scratch = _empty(STACK_SIZE + _SCRATCH_SIZE)
        kernel = get_kernel(search_tree, type(metric), PointProbes, type(collector))
        invalid_count = kernel(context, probes, collector, scratch, 0, 1)
        segment.visited_leaves = scratch
        segment.scratch_pool.append(scratch)
    # Comparing signatures detects an overwrite during the read, without a system call.
    if (signature := segment.read_signature()) != segment.checked_signature:
        segment.arrays.check_unchanged()
        segment.checked_signature = signature
    return invalid_count


def query_nearest(index_view: IndexView, x: object, k: int) -> Neighbours | None:
    """`Index.query` with default options, for an `x` that has not been validated."""
    segment = index_view.first_view.segment
    if k > MAX_RESULTS or (point := _to_point(x, segment)) is None:
        return None
    segment.arrays.check_unchanged()
    shape = k if point.ndim == 1 else (1, k)
    return search_nearest(index_view, index_view.first_view, point, shape, k, segment.default_metric, NO_LIMITS, 0.0)


def search_nearest(
    index_view: IndexView,
    first_view: SegmentView,
    point: Array,
    shape: int | tuple[int, ...],
    k: int,
    metric: Metric,
    limits: ScoreLimits,
    eps: float,
) -> Neighbours | None:
    """Return arrays of `shape`. Later segments are searched only as far as the k-th neighbor so far."""
    if not (space := first_view.segment.space).is_identity:
        point = space.embed_point(point)
    probes = new_tuple(PointProbes, (point, metric.dims, 0, EMPTY_INT64))
    collector_type = NearestCollector if k == 1 else KnnCollector
    distances, ids, is_first = _empty(shape), _empty(shape, _INT64), True
    for view in select_views(index_view, first_view, metric, point, limits.shared, distances):
        if is_first:
            collector, is_first = (new_tuple(collector_type, (distances, ids, k, limits, eps, EMPTY_INT64)), False)
            if _search_segment(view, metric, probes, collector):
                return None
            continue
        limit = min(limits.shared, compute_score_limit(metric, distances.item(-1)))
        limits, neighbors = new_tuple(ScoreLimits, (limit, EMPTY_FLOAT64)), (_empty(k), _empty(k, _INT64))
        _search_segment(view, metric, probes, new_tuple(collector_type, (*neighbors, k, limits, eps, EMPTY_INT64)))
        if neighbors[1].item(0) != MISSING:
            merged, added = new_tuple(NeighborArrays, (distances, ids)), new_tuple(NeighborArrays, neighbors)
            get_kernel(merge_nearest)(metric, merged, k, np.zeros(1), EMPTY_INT64, added, 0, 1)
    if is_first:
        distances[...], ids[...] = math.inf, MISSING
    return new_tuple(Neighbours, (distances, ids))


def query_radius(index_view: IndexView, x: object, r: object, p: float) -> RadiusHits | None:
    """`Index.query_radius` in one pass, on the assumption that there are few hits."""
    segment = index_view.first_view.segment
    if not (isinstance(r, float) or (type(r) is int and r < MAX_EXACT_INTEGER)):
        return None
    if not r >= 0 or (point := _to_point(x, segment)) is None:
        return None
    segment.arrays.check_unchanged()
    if not segment.space.is_identity:
        point = segment.space.embed_point(point)
    metric = segment.default_metric if p == 2 else segment.get_metric(p)
    probes = new_tuple(PointProbes, (point, metric.dims, 0, EMPTY_INT64))
    limits, hits = (new_tuple(ScoreLimits, (get_kernel(compute_max_score)(metric, float(r)), EMPTY_FLOAT64)), None)
    for view in select_views(index_view, index_view.first_view, metric, point, limits.shared):
        distances, ids, offsets = _empty(MAX_RESULTS), _empty(MAX_RESULTS, _INT64), np.zeros(2, _INT64)
        collector = new_tuple(RadiusCollector, (limits, _RESULT_OFFSETS, distances, ids, offsets[1:]))
        if _search_segment(view, metric, probes, collector) or (count := offsets.item(1)) == MAX_RESULTS:
            return None
        if hits is None:
            hits = new_tuple(RadiusHits, (distances[:count].copy(), ids[:count].copy(), offsets))
        elif count:
            distances = np.concatenate([hits.distances, distances[:count]])
            ids = np.concatenate([hits.ids, ids[:count]])
            order = np.lexsort((ids, distances))
            hits = RadiusHits(distances[order], ids[order], hits.offsets + offsets)
    return hits or RadiusHits(_empty(0), _empty(0, _INT64), np.zeros(2, _INT64))


def _make_box_metric(segment: SegmentReader, lo: Tabular, hi: Tabular) -> BoxMetric:
    space = segment.space
    if (
        type(lo) is type(hi) is _ndarray
        and lo.dtype is hi.dtype is _FLOAT64
        and space.is_identity
        and lo.shape == hi.shape == segment.point_shapes[0]
        and all(map(le, lo.tolist(), hi.tolist()))
    ):
        ends = _empty(2 * space.dims)
        ends[0::2], ends[1::2] = lo, hi
        return new_tuple(BoxMetric, (space.dims, 0, ends, 1))
    lows, highs = validate_corners(segment.converter, lo, hi, is_batch=False)
    return space.make_box_metric(lows[0], highs[0])


def query_box(index_view: IndexView, lo: Tabular, hi: Tabular) -> Array:
    """`Index.query_box`: in one pass if there are few ids, and otherwise after counting them."""
    first_view = index_view.first_view
    first_view.segment.arrays.check_unchanged()
    box, runs, total = _make_box_metric(first_view.segment, lo, hi), [], 0
    for view in select_views(index_view, first_view, box, _ORIGIN, 0.0):
        ids, counts = _empty(MAX_RESULTS, _INT64), _empty(1, _INT64)
        _search_segment(view, box, _BOX_PROBE, new_tuple(IdCollector, (ids, counts)))
        if (count := counts.item()) == MAX_RESULTS:
            try:
                runs.append(_list_large_box(view, box, total))
            finally:
                view.segment.arrays.check_unchanged()
            total += len(runs[-1])
        elif count or not runs:
            runs.append(ids := ids[:count].copy())
            ids.sort()
    return runs[0] if len(runs) == 1 else merge_sorted_ids(runs)


def _list_large_box(view: SegmentView, box: BoxMetric, earlier_count: int) -> Array:
    segment, is_sequential = view.segment, _is_box_sequential(view.segment, box)
    count = _count_segment_box(view, box, is_sequential=is_sequential)
    total = earlier_count + count
    require_memory(12 * total, f"{total:,} ids", "use count_box or a smaller box")
    # Narrow ids sort faster.
    ids = np.zeros(count, segment.header.id_type if segment.index_header.next_id < 1 << 32 else _INT64)
    is_sequential = is_sequential or segment.arrays.is_sequential(count // 512)
    run_small_batch(view, box, _BOX_PROBE, IdCollector(ids, _empty(1, _INT64)), 0, is_sequential=is_sequential)
    ids.sort()
    return ids.astype(_INT64, copy=False)


def count_box(index_view: IndexView, lo: Tabular, hi: Tabular) -> int:
    box = _make_box_metric(index_view.first_view.segment, lo, hi)

    def count_points(view: SegmentView) -> int:
        return _count_segment_box(view, box, is_sequential=_is_box_sequential(view.segment, box))

    views = select_views(index_view, index_view.first_view, box, _ORIGIN, 0.0)
    return sum([view.run_count(count_points) for view in views])


def _count_segment_box(view: SegmentView, box: BoxMetric, *, is_sequential: bool) -> int:
    counts = _empty(1, _INT64)
    run_small_batch(view, box, _BOX_PROBE, CountCollector(INSIDE_BOX, counts), 0, is_sequential=is_sequential)
    return int(counts.item())


def _is_box_sequential(segment: SegmentReader, box: BoxMetric) -> bool:
    """Whether `box` covers enough of a large file's extent for read-ahead to be faster."""
    if segment.arrays.path is None or segment.header.size < 1 << 20:
        return False
    lows, highs = segment.arrays.get_extent()[:, box.first_axis :][:, : box.dims, None]
    starts, ends = box.intervals.reshape(box.dims, -1, 2).transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        overlaps = ((np.minimum(ends, highs) - np.maximum(starts, lows)).clip(0) / (highs - lows)).max(axis=1)
    expected_count = int(np.nan_to_num(overlaps, nan=1.0).clip(0, 1).prod() * segment.header.size)
    return segment.arrays.is_sequential(expected_count // 512)
