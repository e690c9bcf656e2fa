"""DBSCAN by union-find, in four bytes per point besides the labels. No pair is ever stored."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64, EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..kernels.search.dbscan import (
    NeighborCountCollector,
    SegmentSets,
    UnionFindCollector,
    mark_core_points,
    read_roots,
    relabel_roots,
)
from ..kernels.search.traversal import LeafProbes, ScoreLimits, SearchContext
from ..runtime import threads
from ..runtime.progress import Progress, ProgressCounter, open_progress
from ..runtime.resources import require_memory
from ..store.layout import FANOUT, Array
from ..type_aliases import Distance
from . import executor, knn
from .all_knn import IdPositions, LeafRange, iter_leaf_ranges
from .index_view import IndexView, SnapshotReader
from .query_batch import QueryBatch, validate_k
from .segment_pruning import select_segment_pairs
from .view import SegmentView, Subset

NOISE = -1
_MIN_BLOCK_LEAVES, _MAX_BLOCK_LEAVES = 1 << 9, 1 << 14  # of one thread's task
_LEAF_RANGE_POINTS = 1 << 17


class _BitmapSegmentView(SegmentView):
    """A subset that is specified by a bitmap of each leaf's slots, and not by ids."""

    def __init__(self, view: SegmentView, slots: Array) -> None:
        super().__init__(view.segment, (Subset(EMPTY_INT64),))
        self._slots = slots
        self.get_mask()
        del self._slots

    def _mark_ids(self, ids: Array) -> Array:
        return self._slots


class _BitmapIndexView(IndexView):
    def __init__(self, reader: SnapshotReader, views: Sequence[_BitmapSegmentView]) -> None:
        super().__init__(reader, views[0].conditions)
        self.first_view, self._views = views[0], dict(enumerate(views))


def find_clusters(
    index_view: IndexView, r: Distance, min_samples: int, p: float, workers: int, progress: Progress | bool | None
) -> NDArray[np.int64]:
    min_samples = validate_k(min_samples, "min_samples")
    with open_progress(progress) as callback:
        dbscan = _Dbscan(index_view, r, p, workers, callback)
        cores, border_candidates = dbscan.classify_points(min_samples) if min_samples > 1 else (index_view, None)
        dbscan.link_cores(cores)
        labels = dbscan.label_cores(cores)
        if border_candidates and cores.size:
            dbscan.label_border_points(border_candidates, cores, labels)
    return labels


def _make_leaf_probes(view: SegmentView, *, is_self_join: bool = False) -> LeafProbes:
    return LeafProbes(view.segment.arrays.trees[True], view.get_mask(), is_self_join, is_per_point=False)


def _get_leaves(view: SegmentView) -> range:
    return range(1 << view.segment.header.depth)


class _Dbscan:
    def __init__(self, index_view: IndexView, r: Distance, p: float, workers: int, progress: Progress | None) -> None:
        segment, reader = index_view.first_view.segment, index_view.reader
        self._index_view, self._progress = index_view, progress
        self._thread_count, self._metric = threads.resolve_thread_count(workers), segment.get_metric(p)
        self._limit = segment.make_limits(self._metric, segment.converter.distance(r, "r"), (), "r").shared
        *self._first_rows, row_count = np.cumsum([0, *(stored.size for stored in reader.segments)]).tolist()
        dtype = np.dtype(np.uint32 if row_count < (1 << 32) - 1 else np.int64)
        byte_count = dtype.itemsize * row_count + 8 * index_view.size
        require_memory(byte_count, f"clustering {row_count:,} points", "split them into several indexes")
        self._id_positions = IdPositions(index_view)
        # For each row of each segment: first its neighbor count, then its parent, then its set's label.
        self._row_values = np.zeros(row_count + FANOUT, dtype)
        pairs = select_segment_pairs(reader, reader, self._metric, self._limit)
        self._segment_pairs = [(probing, searched) for probing, searched in pairs if probing != searched]

    def _start_stage(self, stage: str, total: int) -> ProgressCounter:
        counter = ProgressCounter(self._progress, stage, total)
        counter.add(0)
        return counter

    def _run_collector(
        self, view: SegmentView, collector: NeighborCountCollector | UnionFindCollector, leaves: range
    ) -> None:
        """Runs on the calling thread."""
        view.get_mask()
        context = SearchContext(view.segment.arrays.trees[True], self._metric, view.get_filter())
        executor.run_traversal(context, collector.probes, collector, 0, leaves, 1)

    def _get_block_size(self, view: SegmentView) -> int:
        """Each block is a subtree, and there are enough of them to balance the threads."""
        leaf_count = len(_get_leaves(view))
        balanced_size = leaf_count >> (8 * self._thread_count - 1).bit_length()
        return min(max(balanced_size, _MIN_BLOCK_LEAVES), _MAX_BLOCK_LEAVES, leaf_count)

    def _run_in_blocks(
        self, leaves: range, block_size: int, process: Callable[[range], None], counter: ProgressCounter | None
    ) -> None:
        def run_block(start: int) -> None:
            process(range(start, start + block_size))
            if counter:
                counter.add(block_size)

        threads.run_for_each(leaves[::block_size], run_block, min(self._thread_count, len(leaves) // block_size))

    def classify_points(self, min_samples: int) -> tuple[IndexView, IndexView]:
        """Return the core points, and the other points that have any neighbor."""
        views, min_count = list(self._index_view.iter_views()), min(min_samples, self._id_positions.size + 1)
        pairs = [*((index, index) for index in range(len(views))), *self._segment_pairs]
        counter = self._start_stage("counting", sum(len(_get_leaves(views[probing])) for probing, _ in pairs))
        for probing, searched in pairs:
            view, counts = views[probing], self._row_values[self._first_rows[probing] :]
            probes = _make_leaf_probes(view, is_self_join=probing == searched)
            collector = NeighborCountCollector(probes, self._limit, min_count, counts)
            count_neighbors = functools.partial(self._run_collector, views[searched], collector)
            self._run_in_blocks(_get_leaves(view), self._get_block_size(view), count_neighbors, counter)
        cores, others, reader = [], [], self._index_view.reader
        for view, first_row in zip(views, self._first_rows):
            core_slots, connected_slots = (self._mark_rows(view, first_row, count) for count in (min_count, 2))
            cores.append(_BitmapSegmentView(view, core_slots))
            others.append(_BitmapSegmentView(view, connected_slots & ~core_slots))
        return _BitmapIndexView(reader, cores), _BitmapIndexView(reader, others)

    def _mark_rows(self, view: SegmentView, first_row: int, min_count: int) -> Array:
        slots, kernel = np.empty(len(_get_leaves(view)), np.int64), get_kernel(mark_core_points)
        arguments = (_make_leaf_probes(view), self._row_values[first_row:], min_count, slots)
        threads.run_kernel_in_slices(kernel, arguments, len(slots), self._thread_count, _MAX_BLOCK_LEAVES)
        return slots

    def link_cores(self, cores: IndexView) -> None:
        views, parents = list(cores.iter_views()), self._row_values
        sets = [
            SegmentSets(first_row, np.zeros(FANOUT * view.segment.header.get_first_record(0), parents.dtype))
            for view, first_row in zip(views, self._first_rows)
        ]
        counter = self._start_stage("linking", sum(len(_get_leaves(view)) for view in views))
        for view, segment_sets in zip(views, sets):
            self._link_segment(view, segment_sets, counter)
        for probing, searched in self._segment_pairs:
            if probing > searched:
                probes, stop = _make_leaf_probes(views[probing]), len(_get_leaves(views[searched]))
                collector = UnionFindCollector(probes, self._limit, 0, stop, parents, sets[probing], sets[searched])
                self._run_collector(views[searched], collector, _get_leaves(views[probing]))

    def _link_segment(self, view: SegmentView, sets: SegmentSets, counter: ProgressCounter) -> None:
        """Links within blocks, then between the halves of larger subtrees, so no two threads share a set."""

        def link_leaves(probing: range, searched: range) -> None:
            probes, parents = _make_leaf_probes(view, is_self_join=probing == searched), self._row_values
            collector = UnionFindCollector(probes, self._limit, searched.start, searched.stop, parents, sets, sets)
            self._run_collector(view, collector, probing)

        def link_halves(block: range) -> None:
            link_leaves(block[len(block) // 2 :], block[: len(block) // 2])

        leaves, block_size = _get_leaves(view), self._get_block_size(view)
        self._run_in_blocks(leaves, block_size, lambda block: link_leaves(block, block), counter)
        while (block_size := 2 * block_size) <= len(leaves):
            self._run_in_blocks(leaves, block_size, link_halves, None)

    def _run_over_leaf_ranges(self, index_view: IndexView, stage: str, process: Callable[[LeafRange], int]) -> None:
        counter, ranges = (
            self._start_stage(stage, index_view.size),
            list(iter_leaf_ranges(index_view, _LEAF_RANGE_POINTS)),
        )
        thread_count = max(1, min(self._thread_count, len(ranges)))
        threads.run_for_each(ranges, lambda leaf_range: counter.add(process(leaf_range)), thread_count)

    def label_cores(self, cores: IndexView) -> Array:
        """Return labels in which all other points are noise."""
        labels, first_rows = (np.full(self._id_positions.size, NOISE), dict(zip(cores.iter_views(), self._first_rows)))

        def store_roots(leaf_range: LeafRange) -> int:
            (view, leaves), (ids, _) = leaf_range, leaf_range.read_points(0)
            roots, probes = np.zeros_like(ids), _make_leaf_probes(view)
            get_kernel(read_roots)(probes, self._row_values, first_rows[view], roots, leaves.start, leaves.stop)
            labels[self._id_positions.find_positions(ids)] = roots
            return len(ids)

        self._run_over_leaf_ranges(cores, "labelling", store_roots)
        self._row_values[:] = 0
        arguments = (labels, self._row_values, np.zeros(1, np.int64))
        threads.run_kernel_in_slices(get_kernel(relabel_roots), arguments, len(labels), 1, 1 << 20)
        return labels

    def label_border_points(self, candidates: IndexView, cores: IndexView, labels: Array) -> None:
        """Give each border point the label of its nearest core point."""
        limits, find_positions = ScoreLimits(self._limit, EMPTY_FLOAT64), self._id_positions.find_positions

        def label_range(leaf_range: LeafRange) -> int:
            ids, points = leaf_range.read_points(cores.reader.header.dims)
            queries = QueryBatch(cores.first_view, points, ids.shape, (), self._metric, skips_invalid=False, workers=1)
            core_ids = knn.query_nearest(cores, queries, 1, limits).ids.reshape(-1)
            is_border = core_ids != MISSING
            labels[find_positions(ids[is_border])] = labels[find_positions(core_ids[is_border])]
            return len(ids)

        self._run_over_leaf_ranges(candidates, "attaching", label_range)
