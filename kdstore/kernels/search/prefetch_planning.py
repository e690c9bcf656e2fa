"""Dry-run traversals of a partly cached remote tree. They read no leaf, and no uncached record."""

from typing import NamedTuple

from ..array_types import ByteArray, Float64Array, Int64Array
from ..simd import LANES, Float64x8, compare_le, compare_lt, extract_lane, find_lowest_bit, splat
from ..tree_layout import BoxView, Leaf, Tree, get_child_boxes, get_node_boxes, get_record_index
from .filtering import count_selected_rows
from .metrics import FAR, SPHERE, Metric, compute_max_score
from .traversal import Collector, ScoreLimits, SearchContext, SearchState, make_state, tighten_bound

# In a cube, the ball that holds a fraction of the points has a radius of about half the distance to the far
# corner, times the cube root of the fraction. The excess over 0.5 is a margin.
_RADIUS_FACTOR = 0.85
_TIE_RATIO = 1 - 1e-9  # scores within this ratio of a bound differ from it only by rounding


class BlockBitmap(NamedTuple):
    blocks: ByteArray  # nonzero for each cached block
    block_shift: int  # log2 of the block size
    record_arrays: Int64Array  # (byte offset, stride) of each array that a search reads by record

    def has_record(self, record: int) -> bool:
        """The previous record is required too, since it holds this record's first row."""
        for index in range(0, len(self.record_arrays), 2):
            start, step = int(self.record_arrays[index]), int(self.record_arrays[index + 1])
            first, last = start + max(record - 1, 0) * step, start + (record + 1) * step - 1
            for block in range(first >> self.block_shift, (last >> self.block_shift) + 1):
                if self.blocks[block] == 0:
                    return False
        return True

    def get_cached_children(self, context: SearchContext, node: int, height: int, bits: int) -> int:
        """Return the children in `bits` whose records are cached. A leaf has no record."""
        cached, remaining = 0, bits if height > 1 else 0
        while remaining:
            lane = find_lowest_bit(remaining)
            remaining &= remaining - 1
            cached |= int(self.has_record(get_record_index(context.tree, height - 1, node * LANES + lane))) << lane
        return cached


class _PrefetchFields(NamedTuple):
    block_bitmap: BlockBitmap
    limits: ScoreLimits
    needed: ByteArray  # per record, the mask of the reached children that are leaves or uncached
    # Unless empty, the mask of the children entirely within the limit, which are not entered.
    inside: ByteArray
    only_ties: bool  # `inside` takes only children whose points all have the same score


class PrefetchCollector(_PrefetchFields, Collector):
    """Records what a search within `limits` would read."""

    def begin_query(self, query: int) -> SearchState:
        return make_state(query, self.limits.get_limit(query))

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        return state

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
        record = get_record_index(context.tree, height, node)
        bits &= compare_le(scores, splat(state.bound))
        if len(self.inside):
            far = context.metric.compute_scores(get_child_boxes(context.tree, record, 0), probe, FAR)
            contained = bits & compare_le(far, scores if self.only_ties else splat(state.bound))
            self.inside[record] |= contained
            bits ^= contained
        entered = self.block_bitmap.get_cached_children(context, node, height, bits)
        self.needed[record] |= bits ^ entered
        return state, entered


class _RadiusEstimateFields(NamedTuple):
    block_bitmap: BlockBitmap
    limits: ScoreLimits
    target_count: int
    bounds: Float64Array


class RadiusEstimator(_RadiusEstimateFields, Collector):
    """Estimates a bound that holds `target_count` points, from the sizes and counts of the cached boxes."""

    def is_nearest_first(self) -> bool:
        return True

    def begin_query(self, query: int) -> SearchState:
        return make_state(query, self.limits.get_limit(query))

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        return state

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
        tree, metric = context.tree, context.metric
        remaining = bits & compare_le(scores, splat(state.bound))
        entered = cached = self.block_bitmap.get_cached_children(context, node, height, remaining)
        far = metric.compute_scores(get_node_boxes(tree, height, node), probe, FAR)
        while remaining:
            lane = find_lowest_bit(remaining)
            remaining &= remaining - 1
            count = count_selected_rows(tree, context.filter.mask, height - 1, node * LANES + lane)
            if count < LANES * self.target_count:  # its children are too small to improve the estimate
                entered &= ~(1 << lane)
            if entered >> lane & 1 == 0 and 4 * count >= self.target_count:
                fraction = (self.target_count / count) ** (1 / (2 if metric.type_code == SPHERE else metric.dims))
                if height > 1 and cached >> lane & 1 == 0:  # so that a refined estimate is seldom larger
                    fraction *= 2
                min_distance = metric.to_distance(extract_lane(scores, lane))
                max_distance = metric.to_distance(extract_lane(far, lane))
                state = tighten_bound(
                    state,
                    metric.estimate_score(min_distance + (max_distance - min_distance) * _RADIUS_FACTOR * fraction),
                )
        return state, entered

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        """A child at the bound cannot lower it, so duplicate points are not visited once per query."""
        return bits & compare_lt(scores, splat(state.bound * _TIE_RATIO))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        """Points at equal distance must be all inside or all outside the bound, for correct tie-breaking."""
        limit = self.limits.get_limit(state.query)
        inclusive_bound = compute_max_score(metric, metric.to_distance(state.bound)) if state.bound < limit else limit
        self.bounds[state.query] = min(inclusive_bound, limit)
