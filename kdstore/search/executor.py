"""Runs a collector over probes in one segment: orders them, chooses the algorithm, and assigns threads.

It also has remote blocks prefetched, and records the cost of predicates.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import MAX_VISITED_LEAVES
from ..kernels.search import brute_force, packet_search
from ..kernels.search.filtering import RowFilter
from ..kernels.search.knn import KnnCollector, NearestCollector
from ..kernels.search.metrics import EUCLIDEAN, SPHERE, BoxMetric, Metric
from ..kernels.search.radius import CountCollector
from ..kernels.search.traversal import (
    STACK_SIZE,
    Collector,
    PointProbes,
    Probes,
    ScoreLimits,
    SearchContext,
    search_tree,
)
from ..kernels.simd_float32 import TAG_COUNT, WIDE_LANES
from ..runtime import threads
from ..store.layout import Array, allocate_arrays
from . import query_order
from .predicates import NO_PREDICATES
from .query_batch import QueryBatch
from .segment_reader import SegmentReader, new_tuple
from .view import SegmentView

if TYPE_CHECKING:
    from ..inputs.conditions import Condition
    from ..runtime.progress import ProgressCounter
    from .prefetch_planner import PrefetchPlanner

CHUNK_QUERY_COUNT = 1 << 21  # queries that are sorted at a time, which bounds the working memory
HIGH_DIMS = 8
INSIDE_BOX = ScoreLimits(0.0, EMPTY_FLOAT64)  # a box metric scores its points as 0
_MAX_UNSORTED_QUERIES = 128  # run on the calling thread, if they are cheap
_MIN_SORTED_QUERIES = 32  # of the other batches, for sorting by start leaf to save more than it costs
_TYPICAL_LEAF_SIZE = 48
_MIN_PACKET_QUERIES = 1024
_MAX_POINTS_PER_PACKET_QUERY = 24  # with sparser queries, a packet spans too many leaves
_BRUTE_FORCE_COST_RATIO = 0.15  # its time per leaf, relative to the traversal's
_SMALL_SCRATCH_SIZE = 2048
_REPORTS_PER_PASS = 50
_SCANNED_COUNT_INDEX = MAX_VISITED_LEAVES  # the index in the scratch of the number of leaves scanned


def run_batch(queries: QueryBatch, collector: Collector, scratch_size: int, hits_per_query: float = 0) -> None:
    """Run `collector` for each query. `hits_per_query` is an estimate, which selects the read-ahead."""
    view, rows, _, conditions, metric, _, workers, _ = queries
    segment, count = view.segment, len(rows)
    max_small_count = _MAX_UNSORTED_QUERIES if metric.dims <= 4 and not view.conditions else 2
    if count == 1 or (0 < count <= max_small_count and scratch_size < _SMALL_SCRATCH_SIZE):
        coordinates = segment.space.embed_points(rows.astype(np.float64, "C"))
        probes = new_tuple(PointProbes, (coordinates, metric.dims, 0, EMPTY_INT64))
        if run_small_batch(view, metric, probes, collector, scratch_size, count, conditions):
            queries.check_coordinates(coordinates)
        return
    is_sequential = segment.arrays.is_sequential(count + int(count * hits_per_query) // 1024)
    chunk_size = max(1, CHUNK_QUERY_COUNT * 4 // max(4, metric.dims))
    for start in range(0, count, chunk_size):
        chunk = query_order.to_float64(rows[start : start + chunk_size], workers)
        probes = PointProbes(segment.space.embed_points(chunk, workers=workers), metric.dims, start, EMPTY_INT64)
        if _run_chunk(queries, probes, collector, scratch_size, is_sequential=is_sequential):
            queries.check_coordinates(probes.coordinates, start)
    _translate_ids(segment, collector)


def run_small_batch(
    view: SegmentView,
    metric: Metric | BoxMetric,
    probes: PointProbes,
    collector: Collector,
    scratch_size: int,
    count: int = 1,
    conditions: Sequence[Condition] = (),
    *,
    is_sequential: bool = False,
) -> bool:
    """Run `count` probes unsorted, on the calling thread. Returns whether any was invalid."""
    segment, row_filter = view.segment, view.get_filter(count, conditions)
    if segment.arrays.prefetcher.is_partial:
        return _prefetch_and_run(segment, metric, row_filter, probes, collector, scratch_size, count, 1)
    trees, scratch = segment.arrays.trees, np.empty(STACK_SIZE + scratch_size)
    context = new_tuple(SearchContext, (trees[is_sequential or scratch_size > 1 << 18], metric, row_filter))
    kernel = get_kernel(search_tree, type(metric), PointProbes, type(collector))
    invalid_count = kernel(context, probes, collector, scratch, 0, count)
    if scratch_size < _SMALL_SCRATCH_SIZE:
        segment.visited_leaves = scratch
    if row_filter.predicates is not NO_PREDICATES:
        view.add_scan_cost(scratch.item(_SCANNED_COUNT_INDEX))
    if segment.id_map.is_renumbered:
        _translate_ids(segment, collector)
    elif view.cached_context is None and row_filter.predicates is NO_PREDICATES:
        view.cached_context = SearchContext(trees[False], segment.default_metric, row_filter)
    return invalid_count > 0


def _translate_ids(segment: SegmentReader, collector: Collector) -> None:
    """Make the ids that `collector` has written, if any, those of the index."""
    if (ids := getattr(collector, "ids", None)) is not None:
        segment.id_map.translate_ids(ids)


def _run_chunk(
    queries: QueryBatch, probes: PointProbes, collector: Collector, scratch_size: int, *, is_sequential: bool
) -> bool:
    """Returns whether any query was invalid."""
    view, metric, workers, count = queries.view, queries.metric, queries.workers, len(probes.coordinates)
    segment, row_filter = view.segment, view.get_filter(count, queries.conditions)
    if segment.arrays.prefetcher.is_partial:
        return _prefetch_and_run(segment, metric, row_filter, probes, collector, scratch_size, count, workers)
    context = SearchContext(segment.arrays.trees[is_sequential], metric, row_filter)
    if count >= _MIN_SORTED_QUERIES:
        remaining = None
        if count >= _MIN_PACKET_QUERIES:
            remaining = _search_packets(context, probes, collector, segment, workers)
        probes = probes._replace(query_order=np.arange(count) if remaining is None else remaining)
        if (count := len(probes.query_order)) == 0:
            return False
        query_order.sort_by_start_leaf(segment.arrays, probes, workers, is_sequential=is_sequential)
        if _prefers_brute_force(context, probes, collector, scratch_size):
            context = context._replace(tree=segment.arrays.trees[True])
            return _scan_brute_force(context, probes, collector, scratch_size, segment.scale, workers)
    if not view.conditions or view.get_filter(len(probes.coordinates)).predicates is NO_PREDICATES:
        return run_traversal(context, probes, collector, scratch_size, range(count), workers)

    kernel = get_kernel(search_tree, Metric, PointProbes, type(collector))

    def search_and_record_cost(scratch: Array, start: int, stop: int) -> int:
        """The first queries may show that a mask is worth computing after all."""
        current = context
        if view.is_mask_due:
            current = context._replace(filter=view.get_filter(1, queries.conditions))
        invalid_count = kernel(current, probes, collector, scratch, start, stop)
        view.add_scan_cost(scratch.item(_SCANNED_COUNT_INDEX))
        return invalid_count

    return _run_in_slices(search_and_record_cost, scratch_size, range(count), workers, 1)


def _search_packets(
    context: SearchContext, probes: PointProbes, collector: Collector, segment: SegmentReader, workers: int
) -> Array | None:
    """Answer the queries that suit packets, and return the indices of the others; None if none suit."""
    tree, metric, row_filter = context
    k = collector.k if isinstance(collector, NearestCollector | KnnCollector) else math.inf
    if not (
        metric.type_code in (EUCLIDEAN, SPHERE)
        and len(metric.periods) == 0
        and row_filter.predicates is NO_PREDICATES
        and k <= packet_search.MAX_K
        and metric.dims <= packet_search.MAX_DIMS
        and tree.point_count
        and not tree.padding.slot_count
    ):
        return None
    lows, highs = query_order.estimate_trimmed_box(probes.coordinates)
    extent, nearby_points = segment.extent.tolist(), float(tree.point_count)
    for low, high, tree_low, tree_high in zip(lows, highs, extent, extent[metric.dims :]):
        nearby_points *= min(1, 1.05 * (high - low) / (tree_high - tree_low)) if tree_high > tree_low else 1
    if nearby_points > len(probes.coordinates) * _MAX_POINTS_PER_PACKET_QUERY / (1 if k > 1 else 2):
        return None
    probes = query_order.sort_in_morton_order(probes.coordinates, probes.first_query, lows, highs, workers)
    kernel, scale = get_kernel(packet_search.search_packets), segment.scale

    def make_worker() -> Callable[[int, int], None]:
        arrays = allocate_arrays(
            (packet_search.FLOAT64_SCRATCH_SIZE, np.float64),
            (packet_search.FLOAT32_SCRATCH_SIZE, np.float32),
            (TAG_COUNT, np.int64),
        )
        workspace = packet_search.PacketWorkspace(*arrays, np.zeros(4, np.int64))  # type: ignore[call-arg]
        return lambda start, stop: kernel(context, probes, collector, scale, workspace, start, stop)  # type: ignore[arg-type]

    threads.run_in_slices(0, -(-len(probes.query_order) // WIDE_LANES), make_worker, workers, 32)
    return probes.query_order[probes.query_order >= 0]


def _prefers_brute_force(context: SearchContext, probes: PointProbes, collector: Collector, scratch_size: int) -> bool:
    """Whether the brute-force scan applies, and a sample of eight queries scans much of the tree."""
    tree, metric, count = context.tree, context.metric, len(probes.query_order)
    if not (
        metric.type_code == EUCLIDEAN
        and len(metric.periods) == 0
        and not getattr(collector, "eps", 0)
        and metric.dims >= HIGH_DIMS
        and tree.depth > 3
        and count >= brute_force.TILE_SIZE
        and scratch_size < 1 << 16
    ):
        return False
    sample = probes._replace(query_order=probes.query_order[:: count // 8].copy())
    kernel = get_kernel(search_tree, Metric, PointProbes, type(collector))
    scratch, scanned_leaves = np.empty(STACK_SIZE + scratch_size), 0.0
    for index in range(8):
        kernel(context, sample, collector, scratch, index, index + 1)
        scanned_leaves += scratch[_SCANNED_COUNT_INDEX]
        if scanned_leaves > 8 * _BRUTE_FORCE_COST_RATIO * tree.point_count / _TYPICAL_LEAF_SIZE:
            return True
    return False


def _scan_brute_force(
    context: SearchContext, probes: PointProbes, collector: Collector, scratch_size: int, scale: float, workers: int
) -> bool:
    kernel, invalid_counts = get_kernel(brute_force.scan_all_leaves, type(collector)), []

    def make_worker() -> Callable[[int, int], None]:
        layout = brute_force.get_workspace_layout(probes.dims, scratch_size)
        workspace = brute_force.ScanWorkspace(*allocate_arrays(*layout))
        return lambda start, stop: invalid_counts.append(
            kernel(context, probes, collector, scale, workspace, start, stop)
        )

    threads.run_in_slices(0, -(-len(probes.query_order) // brute_force.TILE_SIZE), make_worker, workers, 1)
    return any(invalid_counts)


def _make_planner(
    segment: SegmentReader, metric: Metric | BoxMetric, row_filter: RowFilter, query_count: int = 0
) -> PrefetchPlanner:
    from .prefetch_planner import PrefetchPlanner

    context = SearchContext(segment.arrays.resident.trees[False], metric, row_filter)  # type: ignore[arg-type]
    return PrefetchPlanner(segment.arrays.prefetcher, context, run_traversal, query_count)


def _prefetch_and_run(
    segment: SegmentReader,
    metric: Metric | BoxMetric,
    row_filter: RowFilter,
    probes: PointProbes,
    collector: Collector,
    scratch_size: int,
    count: int,
    workers: int,
) -> bool:
    if isinstance(collector, NearestCollector | KnnCollector):
        planner = _make_planner(segment, metric, row_filter, count)
        return planner.search_nearest(probes, collector, scratch_size, count, workers)
    planner, limits = _make_planner(segment, metric, row_filter), getattr(collector, "limits", INSIDE_BOX)
    planner.fetch_reachable(probes, range(count), limits, is_count=type(collector) is CountCollector)
    return run_traversal(planner.context, probes, collector, scratch_size, range(count), workers)


def prepare_context(
    segment: SegmentReader,
    metric: Metric | BoxMetric,
    row_filter: RowFilter,
    probes: Probes,
    probe_range: range,
    limits: ScoreLimits,
    *,
    is_sequential: bool,
) -> SearchContext:
    """Return a context in which the probes of `probe_range` can search from the root, within `limits`."""
    if probe_range and segment.arrays.prefetcher.is_partial:
        _make_planner(segment, metric, row_filter).fetch_reachable(probes, probe_range, limits)
    return SearchContext(segment.arrays.resident.trees[is_sequential], metric, row_filter)  # type: ignore[arg-type]


def run_with_progress(
    context: SearchContext,
    probes: PointProbes,
    collector: Collector,
    scratch_size: int,
    workers: int,
    counter: ProgressCounter | None,
    work_units: int,
) -> None:
    """Run all of `probes.query_order`, in steps that add up to `work_units` on the `counter`."""
    count = len(probes.query_order)
    step = max(count // _REPORTS_PER_PASS, 64) if counter else max(count, 1)
    for start in range(0, count, step):
        stop = min(start + step, count)
        run_traversal(context, probes, collector, scratch_size, range(start, stop), workers)
        if counter:
            counter.add(work_units * stop // count - work_units * start // count)


def run_traversal(
    context: SearchContext, probes: Probes, collector: Collector, scratch_size: int, probe_range: range, workers: int
) -> bool:
    """Run the traversal kernel for `probe_range`. Returns whether any probe was invalid."""
    kernel = get_kernel(search_tree, type(context.metric), type(probes), type(collector))
    # The first slice is not timed yet, so it is large only if no probe can be slow.
    points_per_probe = 1 if isinstance(probes, PointProbes) else 64
    max_work = 1 + context.tree.point_count * context.metric.dims * points_per_probe
    first_slice_size = max(1, min(128, (1 << 30) // max_work, (1 << 19) // (scratch_size + 1)))
    return _run_in_slices(
        lambda *arguments: kernel(context, probes, collector, *arguments),
        scratch_size,
        probe_range,
        workers,
        first_slice_size,
    )


def _run_in_slices(
    kernel: Callable[[Array, int, int], int], scratch_size: int, probe_range: range, workers: int, first_slice_size: int
) -> bool:
    invalid_counts: list[int] = []

    def make_worker() -> Callable[[int, int], None]:
        (scratch,) = allocate_arrays((STACK_SIZE + scratch_size, np.float64))
        return lambda start, stop: invalid_counts.append(kernel(scratch, start, stop))

    threads.run_in_slices(probe_range.start, probe_range.stop, make_worker, workers, first_slice_size)
    return any(invalid_counts)
