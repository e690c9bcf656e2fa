"""Collectors for all points within a fixed bound: a radius, or a box."""

from typing import NamedTuple

from ..array_types import Float64Array, IdArray, Int64Array
from ..select_sort import sort_candidates, view_candidates
from ..simd import LANES, Float64x8, compare_le, compress, find_lowest_bit, load, popcount, splat, store_partial
from ..tree_layout import MAX_SLOTS, BoxView, Leaf, Tree, get_leaf, get_node_boxes
from .filtering import count_selected_rows, get_selected_slots
from .knn import append_candidates
from .metrics import FAR, POINT, Metric
from .traversal import (
    Collector,
    ScoreLimits,
    SearchContext,
    SearchState,
    find_slots_within,
    make_state,
    replace_count,
    tighten_bound,
)


def get_scratch_size(max_result_count: int) -> int:
    return 5 * ((max_result_count + MAX_SLOTS + 3 * LANES) // LANES * LANES)


class _SubtreeCollector(Collector):
    """Collects a subtree entirely within the bound without scoring it, unless there are predicates."""

    __slots__ = ()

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
        bits &= compare_le(scores, splat(state.bound))
        if bits and len(context.filter.predicates.words) == 0:
            far = context.metric.compute_scores(get_node_boxes(context.tree, height, node), probe, FAR)
            inside = bits & compare_le(far, splat(state.bound))
            bits ^= inside
            while inside:
                child = node * LANES + find_lowest_bit(inside)
                state = replace_count(state, self.collect_subtree(state.found_count, context, height - 1, child))
                inside &= inside - 1
        return state, bits

    def collect_subtree(self, count: int, context: SearchContext, height: int, node: int) -> int:
        return count + count_selected_rows(context.tree, context.filter.mask, height, node)


class _CountFields(NamedTuple):
    limits: ScoreLimits
    counts: Int64Array


class CountCollector(_CountFields, _SubtreeCollector):
    def begin_query(self, query: int) -> SearchState:
        return make_state(query, self.limits.get_limit(query))

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        slots = find_slots_within(context.metric, probe, leaf, slots, state.bound, POINT)
        return replace_count(state, state.found_count + popcount(slots))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        self.counts[state.query] = state.found_count


class _IdFields(NamedTuple):
    ids: IdArray  # the search stops once this is full
    filled_count: Int64Array  # one element: the count of ids written


class IdCollector(_IdFields, _SubtreeCollector):
    """Collects the ids inside one box, unsorted."""

    def begin_query(self, query: int) -> SearchState:
        return make_state(query, 0.0)

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        slots = find_slots_within(context.metric, probe, leaf, slots, state.bound, POINT)
        return replace_count(state, self.append_ids(state.found_count, leaf, slots))

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        return bits if state.found_count < len(self.ids) else 0

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        self.filled_count[0] = state.found_count

    def collect_subtree(self, count: int, context: SearchContext, height: int, node: int) -> int:
        for leaf_index in range(node << (3 * height), (node + 1) << (3 * height)):
            if count == len(self.ids):
                break
            leaf = get_leaf(context.tree, leaf_index)
            count = self.append_ids(count, leaf, get_selected_slots(context.filter.mask, leaf))
        return count

    def append_ids(self, length: int, leaf: Leaf, slots: int) -> int:
        for slot in range(0, leaf.point_count, LANES):
            bits = (slots >> slot) & 255
            count = min(popcount(bits), len(self.ids) - length)
            store_partial(self.ids, length, compress(load(leaf.ids, slot), bits), count)
            length += count
        return length


class _RadiusFields(NamedTuple):
    limits: ScoreLimits
    offsets: Int64Array  # a query stops once its slice is full
    distances: Float64Array
    ids: Int64Array
    counts: Int64Array  # the count written per query, unless empty


class RadiusCollector(_RadiusFields, Collector):
    """Collects each query's sorted results. Each needs its distance, so every leaf in range is scanned."""

    def begin_query(self, query: int) -> SearchState:
        return make_state(query, self.limits.get_limit(query))

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        count = append_candidates(view_candidates(scratch), state, context.metric, probe, leaf, slots)
        capacity = self.offsets[state.query + 1] - self.offsets[state.query]
        return replace_count(state if count < capacity else tighten_bound(state, -1.0), min(count, capacity))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        candidates = view_candidates(scratch)
        first = self.offsets[state.query]
        if len(self.counts):
            self.counts[state.query] = state.found_count
        metric.convert_to_distances(candidates.scores, state.found_count)
        sort_candidates(
            candidates, state.found_count, self.distances[first : first + state.found_count], self.ids[first:]
        )
