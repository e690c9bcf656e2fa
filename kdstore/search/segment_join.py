"""Pairs in one segment or between two: the leaves of one tree probe the other."""

from collections.abc import Callable, Iterator

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64
from ..kernels.search.metrics import Metric
from ..kernels.search.pairs import MAX_LEAF_PAIRS, PairCollector, PairCountCollector, PairWeights, compute_max_box_score
from ..kernels.search.traversal import Collector, LeafProbes, ScoreLimits
from ..results import Pairs
from ..runtime import threads
from ..store.layout import FANOUT, Array
from . import executor
from .view import SegmentView, reduce_by_record

_SKEW_RATIO = 16
_BATCH_PAIR_COUNT = 1 << 18
_UNWEIGHTED = PairWeights(*[EMPTY_FLOAT64] * 4)

type _Task = tuple[range, range]  # probes, and the leaves that they search


class SegmentJoin:
    def __init__(self, left: SegmentView, right: SegmentView | None, metric: Metric, thread_count: int) -> None:
        """Joins `left` with itself if `right` is None."""
        self._metric, self._thread_count = metric, thread_count
        # A leaf of a much smaller segment spans many of the other's, so its points probe one by one.
        self._is_swapped = right is not None and left.size >= _SKEW_RATIO * right.size
        probing, searched = (right or left, left) if self._is_swapped else (left, right or left)
        self._probing, self._searched = probing, searched
        is_per_point = searched.size >= _SKEW_RATIO * probing.size > 0
        self._probes = LeafProbes(probing.segment.arrays.trees[True], probing.get_mask(), right is None, is_per_point)
        self._probe_count = 1 << (probing.segment.header.depth + 6 * is_per_point)
        searched.get_mask()

    def _run_collector(
        self, collector: Collector, limit: float, scratch_size: int, probe_range: range, workers: int
    ) -> None:
        segment, limits = self._searched.segment, ScoreLimits(limit, EMPTY_FLOAT64)
        row_filter, is_sequential = (self._searched.get_filter(), segment.arrays.is_sequential(self._probing.size))
        context = executor.prepare_context(
            segment, self._metric, row_filter, self._probes, probe_range, limits, is_sequential=is_sequential
        )
        executor.run_traversal(context, self._probes, collector, scratch_size, probe_range, workers)

    def count_pairs(self, limits: Array, id_weights: tuple[Array, Array] | None) -> Array:
        """Return the number or weight of the pairs within each of the ascending score `limits`."""
        probing, searched = self._probing, self._searched
        totals = np.zeros(len(limits), np.int64 if id_weights is None else np.float64)
        weights = _UNWEIGHTED if id_weights is None else self._make_weights(*id_weights)
        if id_weights is None:  # a limit beyond the farthest corners includes every pair
            max_score = get_kernel(compute_max_box_score)(self._metric, probing.segment.extent, searched.segment.extent)
            limits, size = limits[: np.searchsorted(limits, max_score)], probing.size
            totals[len(limits) :] = size * (size - 1) // 2 if self._probes.is_self_join else size * searched.size
        # Each probe has its own totals, so that the order of additions does not depend on the threads.
        chunk_size = max(1, (1 << 18) // max(1, len(limits)))
        for start in range(0, self._probe_count if len(limits) else 0, chunk_size):
            probe_range = range(start, min(start + chunk_size, self._probe_count))
            probe_totals = np.empty((len(probe_range), len(limits)))
            collector = PairCountCollector(self._probes, limits, weights, probe_totals.reshape(-1), start)
            self._run_collector(collector, float(limits[-1]), 2 * MAX_LEAF_PAIRS, probe_range, self._thread_count)
            totals[: len(limits)] += probe_totals.astype(totals.dtype).sum(axis=0)  # type: ignore[arg-type]
        return totals

    def _make_weights(self, left: Array, right: Array) -> PairWeights:
        probing = searched = _compute_row_weights(self._probing, right if self._is_swapped else left)
        if not self._probes.is_self_join:
            searched = _compute_row_weights(self._searched, left if self._is_swapped else right)
        child_weights = reduce_by_record(self._searched.segment.header, searched[1], np.add)
        return PairWeights(probing[0], searched[0], probing[1], child_weights.reshape(-1))

    def iter_batches(self, limit: float, *, orders_ids: bool) -> Iterator[Pairs]:
        """Yield every pair within the score `limit` once; with i < j if `orders_ids`."""
        count = step = self._probe_count
        if self._probing.size > 4096:
            step = min(-(-count // self._thread_count), 1024 << 6 * self._probes.is_per_point)
        all_leaves = range(1 << self._searched.segment.header.depth)
        tasks = [(range(start, min(start + step, count)), all_leaves) for start in range(0, count, step)]
        batches: list[Pairs] = []

        def emit_batch(i: Array, j: Array, distances: Array) -> None:
            self._probing.segment.id_map.translate_ids(i)
            self._searched.segment.id_map.translate_ids(j)
            i, j = (j, i) if self._is_swapped else (i, j)
            i, j = (np.minimum(i, j), np.maximum(i, j)) if orders_ids else (i.copy(), j.copy())
            batches.append(Pairs(i, j, distances.copy()))

        while tasks:
            self._probing.segment.arrays.check_unchanged()
            self._searched.segment.arrays.check_unchanged()
            running = [tasks.pop() for _ in range(min(self._thread_count, len(tasks)))]
            threads.run_for_each(
                running, lambda task: tasks.extend(self._run_task(limit, *task, emit_batch)), len(running)
            )
            while batches:
                yield batches.pop()

    def _run_task(
        self, limit: float, probe_range: range, leaves: range, emit_batch: Callable[[Array, Array, Array], None]
    ) -> list[_Task]:
        """Emit at most one batch, and return the remaining tasks."""
        capacity, status = _BATCH_PAIR_COUNT + MAX_LEAF_PAIRS, np.zeros(3, np.int64)
        i, j, distances = np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity)
        collector = PairCollector(
            self._probes, limit, leaves.start, leaves.stop, i, j, distances, _BATCH_PAIR_COUNT, status
        )
        self._run_collector(collector, limit, 0, probe_range, 1)
        _, pair_count, next_probe = status.tolist()
        if pair_count:
            emit_batch(i[:pair_count], j[:pair_count], distances[:pair_count])
        if next_probe > probe_range.start:
            return [(range(next_probe, probe_range.stop), leaves)] if next_probe < probe_range.stop else []
        # The first probe alone has too many pairs for a batch.
        halves = [(probe_range[:1], leaves[: len(leaves) // 2]), (probe_range[:1], leaves[len(leaves) // 2 :])]
        return [(probe_range[1:], leaves)] * (len(probe_range) > 1) + halves


def _compute_row_weights(view: SegmentView, id_weights: Array) -> tuple[Array, Array]:
    """Return the weight of each row, which is zero if it is filtered out, and of each leaf."""
    arrays, header = view.segment.arrays, view.segment.header
    leaves = np.arange((1 << header.depth) + 1)
    ids, leaf_starts = SegmentView(view.segment).read_leaf_ids(leaves[:-1]), arrays.count_rows_before(leaves)
    if len(ids) != header.size or ids.view(np.uint64).max(initial=0) >= max(min(arrays.runs.end, len(id_weights)), 1):
        raise arrays.make_corruption_error("a leaf holds an unknown id")
    padded_weights, row_leaves = np.zeros(header.size + FANOUT), np.repeat(leaves[:-1], np.diff(leaf_starts))
    weights = padded_weights[: header.size]
    weights[:] = id_weights[ids]
    if view.conditions:
        weights[view.get_mask().slots[row_leaves] >> (np.arange(header.size) - leaf_starts[row_leaves]) & 1 == 0] = 0
    if not np.isfinite(weights).all():
        raise ValueError(f"the weight of id {ids[~np.isfinite(weights)][0]} is not finite")
    return padded_weights, np.bincount(row_leaves, weights, len(leaves) - 1).astype(np.float64)
