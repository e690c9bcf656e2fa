"""Batches of boxes. Polygons are searched in the same way, through their bounding boxes.

A first pass counts each box's ids, and keeps them if they are few. The result is then allocated once, if it
fits, and a second pass lists the ids of the larger boxes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels.search.boxes import (
    DIGIT_BITS,
    MAX_RANKED_IDS,
    BoxCollector,
    IdSlices,
    SortWorkspace,
    copy_id_slices,
    sort_id_slices,
)
from ..kernels.search.metrics import BoxMetric
from ..kernels.search.traversal import QUERY_MASK, Collector, PointProbes
from ..kernels.tree_layout import MAX_COORDINATE
from ..results import RegionHits
from ..runtime import threads
from ..runtime.progress import Progress, ProgressCounter, open_progress
from ..runtime.resources import require_memory
from ..spaces import Space, stack_intervals
from ..store.layout import Array
from ..type_aliases import Tabular
from . import executor, query_order
from .index_view import IndexView, SnapshotReader
from .query_batch import validate_corners
from .segment_pruning import select_segment_boxes
from .view import ROWS_PER_LEAF, SegmentView

if TYPE_CHECKING:
    pass

_CHUNK_BOX_COUNT = 1 << 22  # their indices must fit in QUERY_MASK
_FIRST_PASS_BOX_IDS, _FIRST_PASS_TOTAL_IDS = 64, 1 << 22  # capacities
_MAX_KERNEL_SORT_IDS = 1 << 17  # beyond this, the kernel's workspace would not fit the cache
_MIN_SORTED_BOXES = 48  # for sorting by start leaf to save more than it costs


class SegmentBoxes(NamedTuple):
    """The search of one segment by some boxes."""

    view: SegmentView
    boxes: BoxMetric
    box_indices: Array  # in the batch
    workers: int
    progress: Progress | None

    def list_ids(self, make_collector: Callable[[IdSlices], Collector], scratch_size: int = 0) -> RegionHits:
        count, order = len(self.box_indices), self._compute_order()
        capacity = min(_FIRST_PASS_BOX_IDS, _FIRST_PASS_TOTAL_IDS // max(count, 1))
        counts = np.empty(count, np.int64)
        first_pass = IdSlices(np.arange(count + 1) * capacity, np.empty(count * capacity, np.int64), counts)
        self._run_pass("counting", make_collector(first_pass), scratch_size, order, 0)
        ids, offsets = hits = _allocate_hits(counts)
        get_kernel(copy_id_slices)(first_pass, offsets[:-1], ids)
        large_boxes = order[(counts > capacity).take(order & QUERY_MASK)]
        self._run_pass("listing", make_collector(IdSlices(offsets, ids, counts)), scratch_size, large_boxes, len(ids))
        self.view.segment.id_map.translate_ids(ids)
        return hits

    def _compute_order(self) -> Array:
        """Each box starts at the leaf of its center, which the traversal can then prefetch."""
        segment, boxes, count = self.view.segment, self.boxes, len(self.box_indices)
        arrays, space = segment.arrays, segment.space
        if count < _MIN_SORTED_BOXES * arrays.prefetcher.scan_cost_factor or not segment.header.size:
            return np.arange(count) | query_order.FROM_ROOT
        extent = arrays.get_extent()[:, boxes.first_axis :]
        centers = np.tile(extent[:, : space.dims].mean(axis=0), (count, 1))
        intervals = boxes.intervals.reshape(count, boxes.dims, boxes.interval_count, 2)
        for axis in range(boxes.dims):
            ends = intervals[:, axis].clip(*extent[:, axis])
            if boxes.interval_count > 1:
                ends = ends[np.arange(count), (ends[..., 1] - ends[..., 0]).argmax(axis=1), None]
            centers[:, axis] = (ends[:, 0, 0] + ends[:, 0, 1]) / 2
        probes = PointProbes(space.embed_points(centers, workers=self.workers), space.tree_dims, 0, np.arange(count))
        query_order.sort_by_start_leaf(arrays, probes, self.workers, is_sequential=arrays.is_sequential(count))
        return probes.query_order

    def _run_pass(self, stage: str, collector: Collector, scratch_size: int, order: Array, hit_count: int) -> None:
        view, count = self.view, len(order)
        view.add_scan_cost(hit_count / ROWS_PER_LEAF)
        probes = PointProbes(self.boxes.intervals, _get_stride(self.boxes), 0, order)
        context = executor.prepare_context(
            view.segment,
            self.boxes,
            view.get_filter(count),
            probes,
            range(count),
            executor.INSIDE_BOX,
            is_sequential=view.segment.arrays.is_sequential(count + hit_count // 512),
        )
        counter = ProgressCounter(self.progress, stage, count) if self.progress else None
        executor.run_with_progress(context, probes, collector, scratch_size, self.workers, counter, count)


def _get_stride(boxes: BoxMetric) -> int:
    return 2 * boxes.dims * boxes.interval_count


def make_boxes(space: Space, intervals: Array) -> BoxMetric:
    """`intervals` has the shape (boxes, axes, intervals, 2). It is clipped, as probes must be finite."""
    _, axis_count, interval_count, _ = intervals.shape
    is_out_of_range = (intervals[..., 0] > MAX_COORDINATE) | (intervals[..., 1] < -MAX_COORDINATE)
    intervals = np.clip(intervals, -MAX_COORDINATE, MAX_COORDINATE)
    intervals[is_out_of_range] = MAX_COORDINATE, -MAX_COORDINATE
    return BoxMetric(axis_count, space.tree_dims if space.is_sphere else 0, intervals.reshape(-1), interval_count)


def compute_extent(reader: SnapshotReader, space: Space) -> Array:
    """Return the lows and highs of all segments, on the axes that boxes test."""
    first_axis = space.tree_dims if space.is_sphere else 0
    boxes = np.array([segment.box for segment in reader.segments], np.float64)
    boxes = boxes[:, :, first_axis : first_axis + space.dims]
    return np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])


def _allocate_hits(counts: Array) -> RegionHits:
    offsets = np.concatenate([[0], np.cumsum(counts)])
    total = int(offsets[-1])
    require_memory(8 * total, f"{total:,} ids", "use smaller regions, or fewer at a time")
    return RegionHits(np.zeros(total, np.int64), offsets)


def collect_hits(
    index_view: IndexView,
    boxes: BoxMetric,
    workers: int,
    progress: Progress | None,
    search_segment: Callable[[SegmentBoxes], RegionHits],
) -> RegionHits:
    """Return each box's ids from all segments, unsorted."""
    intervals = boxes.intervals.reshape(-1, _get_stride(boxes))
    counts = np.zeros(len(intervals), np.int64)
    results: list[tuple[Array, IdSlices]] = []
    for start in range(0, len(intervals), _CHUNK_BOX_COUNT):
        chunk = np.arange(start, min(start + _CHUNK_BOX_COUNT, len(intervals)))
        for view, box_indices in select_segment_boxes(index_view, boxes, intervals, chunk):
            selected = boxes._replace(intervals=intervals.take(box_indices, axis=0).reshape(-1))
            ids, offsets = search_segment(SegmentBoxes(view, selected, box_indices, workers, progress))
            if len(ids):
                results.append((box_indices, IdSlices(offsets, ids, np.diff(offsets))))
                counts[box_indices] += results[-1][1].counts
    if len(results) == 1:
        return RegionHits(results[0][1].ids, np.concatenate([[0], np.cumsum(counts)]))
    hits = _allocate_hits(counts)
    write_offsets = hits.offsets[:-1].copy()
    while results:
        box_indices, slices = results.pop()
        get_kernel(copy_id_slices)(slices, write_offsets[box_indices], hits.ids)
        write_offsets[box_indices] += slices.counts
    return hits


def sort_hits(hits: RegionHits, workers: int) -> RegionHits:
    """Sort each region's ids in place."""
    ids, offsets = hits
    counts, kernel = np.diff(offsets), get_kernel(sort_id_slices)
    capacity = min(max(int(counts.max(initial=0)), MAX_RANKED_IDS), _MAX_KERNEL_SORT_IDS)

    def make_worker() -> Callable[[int, int], None]:
        histogram = np.empty(1 << DIGIT_BITS, np.int64)
        workspace = SortWorkspace(np.empty(capacity, np.int64), histogram, np.empty(2 * MAX_RANKED_IDS))
        return lambda start, stop: kernel(offsets, ids, workspace, start, stop)

    threads.run_in_slices(0, len(counts), make_worker, workers, max(1, (1 << 16) // capacity))
    if long_slices := [ids[offsets[index] : offsets[index + 1]] for index in np.flatnonzero(counts > capacity)]:
        threads.run_for_each(long_slices, np.ndarray.sort, min(threads.resolve_thread_count(workers), len(long_slices)))
    return hits


def query_boxes(
    index_view: IndexView, lows: Tabular, highs: Tabular, workers: int, progress: Progress | bool | None
) -> RegionHits:
    segment, workers = index_view.first_view.segment, threads.resolve_thread_count(workers)
    space, corners = segment.space, validate_corners(segment.converter, lows, highs, is_batch=True)
    boxes = make_boxes(space, _make_intervals(space, *corners, compute_extent(index_view.reader, space)))
    with open_progress(progress) as callback:
        hits = collect_hits(index_view, boxes, workers, callback, lambda search: search.list_ids(BoxCollector))
        return sort_hits(hits, workers)


def _make_intervals(space: Space, lows: Array, highs: Array, extent: Array) -> Array:
    """Omits the intervals that contain no point, and the trailing axes that exclude none."""
    axes = []
    for axis, (low, high, (minimum, maximum)) in enumerate(zip(lows.T, highs.T, extent.T)):
        intervals = space.make_intervals(axis, low, high)
        if intervals.shape[1] > 1:
            bounded = intervals[intervals[:, 0, 0] > -np.inf]
            is_needed = ((bounded[..., 0] <= maximum) & (minimum <= bounded[..., 1])).any(axis=0)
            intervals = intervals[:, is_needed] if is_needed.any() else intervals[:, :1]
        axes.append(intervals)
    while len(axes) > 1 and _covers_extent(axes[-1], *extent[:, len(axes) - 1]):  # such as unbounded heights
        axes.pop()
    return stack_intervals(axes)


def _covers_extent(intervals: Array, minimum: float, maximum: float) -> bool:
    return bool((intervals[:, 0, 0] <= minimum).all() and (maximum <= intervals[:, 0, 1]).all())
