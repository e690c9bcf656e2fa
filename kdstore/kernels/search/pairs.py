"""Collectors for pairs: each leaf of the probe tree searches the other tree as a box.

In a self-join a leaf pairs only with itself and later leaves, so each pair is found once.
"""

from typing import NamedTuple

from ..array_types import Float64Array, Int64Array
from ..select_sort import append_lanes, filter_by_score, sort_candidates, view_candidates
from ..simd import (
    LANES,
    Float64x8,
    blend,
    compare_le,
    compress,
    extract_lane,
    find_lowest_bit,
    load,
    make_prefix_mask,
    maximum,
    popcount,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from ..tree_layout import MAX_SLOTS, BoxView, Leaf, get_leaf_box, get_node_boxes, get_record_index, view_points
from .filtering import count_selected_rows
from .knn import score_lanes
from .metrics import FAR, NEAR, Metric
from .traversal import Collector, LeafProbes, SearchContext, SearchState, find_slots_within, make_state, replace_count

MAX_LEAF_PAIRS = (MAX_SLOTS + 1) ** 2  # between two leaves


class PairWeights(NamedTuple):
    """With empty arrays, every pair has weight 1."""

    probe_rows: Float64Array  # per row of the probe tree
    searched_rows: Float64Array  # per row of the searched tree
    probe_leaves: Float64Array  # per leaf of the probe tree, the sum over its selected rows
    searched_children: Float64Array  # per record and child of the searched tree, likewise


def get_children_in_range(node: int, height: int, first_leaf: int, end_leaf: int) -> int:
    """Return the mask of the children that overlap the leaves `first_leaf` to `end_leaf`."""
    first = (first_leaf >> (3 * height - 3)) - node * LANES
    last = ((end_leaf - 1) >> (3 * height - 3)) - node * LANES
    return make_prefix_mask(max(last + 1, 0)) & ~make_prefix_mask(max(first, 0))


def find_near_probe_slots(
    probes: LeafProbes, query: int, context: SearchContext, leaf: Leaf, bound: float
) -> tuple[Leaf, int]:
    """Return the probe leaf, and the mask of its points within `bound` of the box of `leaf`."""
    probe_leaf, slots = probes.get_leaf_slots(query)
    if probes.is_per_point:
        return probe_leaf, slots
    return probe_leaf, find_slots_within(
        context.metric, get_leaf_box(context.tree, leaf.leaf_index), probe_leaf, slots, bound, NEAR
    )


def get_partner_slots(probes: LeafProbes, probe_leaf: Leaf, probe_slot: int, leaf: Leaf, slots: int) -> int:
    """Return the subset of `slots` that `probe_slot` may pair with."""
    return (
        slots >> (probe_slot + 1) << (probe_slot + 1)
        if probes.is_self_join and leaf.leaf_index == probe_leaf.leaf_index
        else slots
    )


def compute_subtree_weight(
    weights: PairWeights, probes: LeafProbes, query: int, context: SearchContext, height: int, child: int
) -> float:
    probe_leaf, slots = probes.get_leaf_slots(query)
    if len(weights.probe_rows) == 0:
        return float(popcount(slots) * count_selected_rows(context.tree, context.filter.mask, height, child))
    probe_weight = (
        weights.probe_rows[probe_leaf.first_row + (query & 63)] if probes.is_per_point else weights.probe_leaves[query]
    )
    return float(
        probe_weight
        * weights.searched_children[get_record_index(context.tree, height + 1, child >> 3) * LANES + (child & 7)]
    )


def append_weight_products(
    weights: PairWeights, products: Float64Array, count: int, row: int, rows: int, bits: int
) -> None:
    if len(weights.probe_rows):
        store(products, count, compress(splat(weights.probe_rows[row]) * load(weights.searched_rows, rows), bits))


def sum_weight_products(weights: PairWeights, products: Float64Array, count: int) -> float:
    if len(weights.probe_rows) == 0:
        return float(count)
    sums = splat(0.0)
    for offset in range(0, count, LANES):
        sums = blend(make_prefix_mask(count - offset), sums + load(products, offset), sums)
    return reduce_sum(sums)


class _PairCountFields(NamedTuple):
    probes: LeafProbes
    limits: Float64Array  # the scores of the radii, ascending
    weights: PairWeights
    totals: Float64Array  # (queries from `first_query`, radii)
    first_query: int


class PairCountCollector(_PairCountFields, Collector):
    def begin_query(self, query: int) -> SearchState:
        for radius in range(len(self.limits)):
            self.totals[(query - self.first_query) * len(self.limits) + radius] = 0
        return make_state(query, self.limits[len(self.limits) - 1])

    def add_to_totals(self, query: int, radius_count: int, score: float, weight: float) -> int:
        """Add `weight` to those of the first `radius_count` radii that cover `score`. Count the rest."""
        while radius_count > 0 and self.limits[radius_count - 1] >= score:
            radius_count -= 1
            self.totals[(query - self.first_query) * len(self.limits) + radius_count] += weight
        return radius_count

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
        if self.probes.is_self_join:
            bits &= get_children_in_range(node, height, state.query, 1 << context.tree.depth)
        far = context.metric.compute_scores(get_node_boxes(context.tree, height, node), probe, FAR)
        contained = bits & compare_le(far, splat(state.bound))
        if contained:
            for radius in range(len(self.limits)):  # a child that any radius intersects must be entered
                limit = splat(self.limits[radius])
                contained &= ~compare_le(scores, limit) | compare_le(far, limit)
        bits ^= contained
        while contained:
            lane = find_lowest_bit(contained)
            contained &= contained - 1
            weight = compute_subtree_weight(
                self.weights, self.probes, state.query, context, height - 1, node * LANES + lane
            )
            self.add_to_totals(state.query, len(self.limits), extract_lane(far, lane), weight)
        return state, bits

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        query = state.query
        tile, products = scratch[:MAX_LEAF_PAIRS], scratch[MAX_LEAF_PAIRS:]
        count, max_scores = 0, splat(0.0)
        probe_leaf, near = find_near_probe_slots(self.probes, state.query, context, leaf, state.bound)
        while near:
            probe_slot = find_lowest_bit(near)
            near &= near - 1
            partner_slots = get_partner_slots(self.probes, probe_leaf, probe_slot, leaf, slots)
            for slot in range(0, leaf.point_count, LANES):
                scores, bits = score_lanes(
                    context.metric, view_points(probe_leaf, probe_slot), leaf, slot, partner_slots, state
                )
                append_weight_products(
                    self.weights, products, count, probe_leaf.first_row + probe_slot, leaf.first_row + slot, bits
                )
                if len(self.limits) > 1:
                    max_scores = blend(bits, maximum(scores, max_scores), max_scores)
                    append_lanes(tile, count, scores, bits)
                count += popcount(bits)

        radius_count, score = len(self.limits), reduce_max(max_scores)
        while count:  # from the largest radius down, filtering the pairs at each step
            radius_count = self.add_to_totals(
                query, radius_count, score, sum_weight_products(self.weights, products, count)
            )
            if radius_count == 0:
                break
            score = self.limits[radius_count - 1]
            count = filter_by_score(tile, products, count, score)
        return state


class _PairFields(NamedTuple):
    probes: LeafProbes
    limit: float
    first_leaf: int  # the searched range of leaves
    end_leaf: int
    probe_ids: Int64Array
    searched_ids: Int64Array
    scores: Float64Array  # the three outputs have length `capacity` + MAX_LEAF_PAIRS
    capacity: int
    progress: Int64Array  # zeroed at first: (-1 once the outputs are full, pair count, next query)


class PairCollector(_PairFields, Collector):
    def begin_query(self, query: int) -> SearchState:
        full = self.progress[0] < 0
        return replace_count(make_state(query, -1.0 if full else self.limit), self.progress[1])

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
        first = max(self.first_leaf, state.query) if self.probes.is_self_join else self.first_leaf
        return state, bits & get_children_in_range(node, height, first, self.end_leaf)

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        if state.found_count > self.capacity:
            return replace_count(make_state(state.query, -1.0), state.found_count)
        if not self.first_leaf <= leaf.leaf_index < self.end_leaf:
            return state
        count = state.found_count
        probe_leaf, near = find_near_probe_slots(self.probes, state.query, context, leaf, state.bound)
        while near:
            probe_slot = find_lowest_bit(near)
            near &= near - 1
            partner_slots = get_partner_slots(self.probes, probe_leaf, probe_slot, leaf, slots)
            for slot in range(0, leaf.point_count, LANES):
                scores, bits = score_lanes(
                    context.metric, view_points(probe_leaf, probe_slot), leaf, slot, partner_slots, state
                )
                store(self.probe_ids, count, splat(probe_leaf.ids[probe_slot]))
                store(self.searched_ids, count, compress(load(leaf.ids, slot), bits))
                count = append_lanes(self.scores, count, scores, bits)
        return replace_count(state, count)

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        if state.bound < 0:
            self.progress[0] = -1
            return
        metric.convert_to_distances(self.scores[self.progress[1] :], state.found_count - self.progress[1])
        self.progress[1], self.progress[2] = state.found_count, state.query + 1


def compute_max_box_score(metric: Metric, box: Float64Array, other: Float64Array) -> float:
    """Each box is its lows, then its highs, then one vector of padding."""
    return extract_lane(
        metric.compute_scores(BoxView(box, 0, metric.dims, 1), BoxView(other, 0, metric.dims, 1), FAR), 0
    )


def group_pairs(
    i: Int64Array,
    j: Int64Array,
    distances: Float64Array,
    shift: int,
    j_bits: int,
    cursors: Int64Array,
    codes: Float64Array,
    grouped: Float64Array,
) -> None:
    """Move each pair to the next position of its group, i >> shift. Its code packs i's low bits and j."""
    for pair in range(len(i)):
        position = cursors[i[pair] >> shift]
        cursors[i[pair] >> shift] = position + 1
        codes[position] = ((i[pair] & ((1 << shift) - 1)) << j_bits) | j[pair]
        grouped[position] = distances[pair]


def sort_groups(
    ends: Int64Array,
    shift: int,
    j_bits: int,
    codes: Float64Array,
    i: Int64Array,
    j: Int64Array,
    distances: Float64Array,
    scratch: Float64Array,
    start: int,
    stop: int,
) -> None:
    """Sort each group by code and unpack the codes. `codes` may alias `j`."""
    candidates = view_candidates(scratch)
    for group in range(start, stop):
        first, end = ends[group - 1] if group else 0, ends[group]
        for pair in range(first, end):
            candidates.scores[pair - first], candidates.ids[pair - first] = codes[pair], distances[pair]
        sort_candidates(candidates, end - first, codes[first:end], distances[first:end])
        for pair in range(first, end):
            code = int(codes[pair])
            i[pair], j[pair] = (group << shift) | (code >> j_bits), code & ((1 << j_bits) - 1)
