"""The steps of one search, in terms of the binary tree that `tree_nodes` shows."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compiler.interpreter import make_interpreted_kernel
from ..kernels.array_types import EMPTY_INT64
from ..kernels.search import traversal
from ..kernels.search.knn import KnnCollector, NearestCollector, get_scratch_size
from ..kernels.search.metrics import MAX_SCORE, NEAR, Metric
from ..kernels.search.traversal import STACK_SIZE, PointProbes, ScoreLimits, SearchContext, SearchState
from ..kernels.simd import LANES
from ..kernels.tree_layout import BoxView, Leaf, count_rows_before
from ..results import Step, StepAction
from ..store.arrays import Arrays
from ..store.layout import Array
from . import knn
from .index_view import IndexView
from .query_batch import QueryBatch
from .segment_pruning import get_top_levels, select_segment_queries
from .segment_reader import NO_LIMITS

if TYPE_CHECKING:
    from ..kernels.search.traversal import Collector
    from ..kernels.simd import Float64x8
    from ..kernels.tree_layout import BoxView, Tree

_ENTER_REASON, _PRUNE_REASON = (
    "it holds the nearest box not yet searched",
    "its box is farther than the best distance",
)


def explain_query(index_view: IndexView, queries: QueryBatch, k: int) -> list[Step]:
    if queries.shape != ():
        raise ValueError(f"explain takes one point, not a batch of shape {queries.shape}")
    reader, metric, point = index_view.reader, queries.metric, queries.embed_rows()
    top_depth, segment_indices = get_top_levels(reader)
    roots = {id(reader.segments[index].arrays): root for root, index in enumerate(segment_indices.tolist())}
    steps: list[Step] = []
    entered: dict[tuple[int, int], None] = {}  # by (level, node), in order
    best_distances, bounds = knn.allocate_neighbors((), 1, k).distances, np.full(1, MAX_SCORE)
    best_distances[:] = np.inf

    def record_step(action: StepAction, level: int, node: int, reason: str) -> None:
        if len(boxes := reader.bvh.boxes[node << (top_depth - level) : (node + 1) << (top_depth - level)]):
            distance = _compute_box_distance(metric, boxes, point)
            steps.append(Step(action, level, node, distance, best_distances[-1].item(), reason))

    for segment_queries, _ in select_segment_queries(index_view, queries, NO_LIMITS, bounds, may_merge=False):
        segment = segment_queries.view.segment
        if (root := roots.get(id(segment.arrays))) is None:
            continue  # all its points are deleted
        for level in range(top_depth + 1):
            if (ancestor := (level, root >> (top_depth - level))) not in entered and level < top_depth:
                record_step("enter", *ancestor, _ENTER_REASON)
            entered[ancestor] = None
        segment_steps, distances = _explain_segment(segment_queries, point, k, ScoreLimits(MAX_SCORE, bounds))
        for step in segment_steps:
            steps.append(step._replace(level=top_depth + step.level, node=(root << step.level) + step.node))
        best_distances = np.sort(np.append(best_distances, distances))[:k]
        bounds[:] = segment.compute_scores(metric, best_distances[-1:], "distances", 1)
    for level, node in entered:
        if level and (level, node ^ 1) not in entered:
            record_step("prune", level, node ^ 1, _PRUNE_REASON)
    return steps


def _compute_box_distance(metric: Metric, boxes: Array, point: Array) -> float:
    """Return the distance from `point` to the bounding box of `boxes`."""
    box = np.repeat([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)], LANES)
    scores = make_interpreted_kernel(metric.compute_scores)(
        BoxView(box, 0, len(box) // 2, LANES), BoxView(point, 0, 0, 1), NEAR
    )
    return metric.to_distance(float(scores[0]))


def _explain_segment(queries: QueryBatch, point: Array, k: int, limits: ScoreLimits) -> tuple[list[Step], Array]:
    """Return the steps and the neighbors' distances. The traversal is interpreted, so it can be traced."""
    view, arrays = queries.view, queries.view.segment.arrays
    view.get_mask()  # so that the steps do not depend on how much the view has been used
    arrays.prefetcher.fetch_children(0, arrays.header.height + 1)
    context = SearchContext(arrays.resident.trees[False], queries.metric, view.get_filter())
    neighbors = knn.allocate_neighbors((), 1, k)
    collector = (NearestCollector if k == 1 else KnnCollector)(*neighbors, k, limits, 0.0, EMPTY_INT64)
    tracer, probes = (
        _TracingCollector(collector, context, arrays),
        PointProbes(point, queries.metric.dims, 0, EMPTY_INT64),
    )
    scratch = np.empty(STACK_SIZE + get_scratch_size(min(k, arrays.header.size)))
    if make_interpreted_kernel(traversal.search_tree)(context, probes, tracer, scratch, 0, 1):
        queries.check_coordinates(point)
    return tracer.steps, neighbors.distances


class _TracingCollector:
    """Wraps a collector in the real traversal, and records each call as steps.

    A record spans three binary levels, so entering a child enters the binary nodes on the path to it,
    and children that are pruned together are shown as the largest binary nodes that they form.
    """

    def __init__(self, collector: Collector, context: SearchContext, arrays: Arrays) -> None:
        self._collector, self._tree, self._metric, self._arrays = (collector, context.tree, context.metric, arrays)
        self.steps: list[Step] = []
        self._scores: dict[tuple[int, int], float] = {}  # by (level, node)
        self._entered: set[tuple[int, int]] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collector, name)

    def enter_node(
        self,
        state: SearchState,
        context: SearchContext,
        probe: BoxView,
        node: int,
        height: int,
        scores: Float64x8,
        bits: int,
    ) -> tuple[SearchState, int]:
        tree = self._tree
        level, child_level = max(0, tree.depth - 3 * height), tree.depth - 3 * (height - 1)
        for depth in range(child_level - level + 1):  # an inner node's bound is the minimum of its children's
            for index, score in enumerate(scores[: 1 << (child_level - level)].reshape(1 << depth, -1).min(axis=1)):
                self._scores.setdefault((level + depth, (node << depth) + index), float(score))
        self._record_entry(state, level, node, includes_node=child_level > level)
        self._record_pruned(state, node, height, ~bits, "no point in it passes the filter")
        return self._collector.enter_node(state, context, probe, node, height, scores, bits)

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        remaining = int(self._collector.prune_children(state, tree, node, height, scores, bits))
        too_far = sum(1 << lane for lane in range(LANES) if not scores[lane] <= state.box_bound)
        self._record_pruned(state, node, height, bits & too_far, _PRUNE_REASON)
        self._record_pruned(
            state, node, height, bits & ~remaining & ~too_far, "it can only tie, and its ids are all higher"
        )
        if remaining:
            self._arrays.prefetcher.fetch_children(node, height)
        return remaining

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Array
    ) -> SearchState:
        self._record_entry(state, self._tree.depth, leaf.leaf_index, includes_node=False)
        state = self._collector.collect_leaf(state, context, probe, leaf, slots, scratch)
        self._record_step("scan", state, self._tree.depth, leaf.leaf_index, "its box could hold a nearer point")
        return state

    def _record_entry(self, state: SearchState, level: int, node: int, *, includes_node: bool) -> None:
        for ancestor_level in range(level + includes_node):
            if (ancestor := (ancestor_level, node >> (level - ancestor_level))) not in self._entered:
                self._entered.add(ancestor)
                self._record_step("enter", state, *ancestor, _ENTER_REASON)

    def _record_pruned(self, state: SearchState, node: int, height: int, bits: int, reason: str) -> None:
        tree = self._tree
        level, child_level = max(0, tree.depth - 3 * height), tree.depth - 3 * (height - 1)
        for depth in range(1, child_level - level + 1):
            lane_count = 1 << (child_level - level - depth)
            for index in range(1 << depth):
                group, pruned = ((1 << lane_count) - 1) << (index * lane_count), (node << depth) + index
                if bits & group == group:
                    bits ^= group
                    first_child = node * LANES + index * lane_count
                    if count_rows_before(tree, height - 1, first_child + lane_count) > count_rows_before(
                        tree, height - 1, first_child
                    ):
                        self._record_step("prune", state, level + depth, pruned, reason)

    def _record_step(self, action: StepAction, state: SearchState, level: int, node: int, reason: str) -> None:
        best_distance = math.inf
        if state.bound < MAX_SCORE:  # the bound is the k-th score, widened by a few ulps
            best_distance = float(f"{self._metric.to_distance(state.bound):.12g}")
            if isinstance(self._collector, NearestCollector) and state.found_count:
                best_distance = self._metric.to_distance(state.tie_score)
        self.steps.append(
            Step(action, level, node, self._metric.to_distance(self._scores[level, node]), best_distance, reason)
        )
