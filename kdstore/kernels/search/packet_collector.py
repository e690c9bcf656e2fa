"""The collector of a *packet*: sixteen queries, one per lane, that traverse the tree together.

Each box and point is scored against all lanes at once. Scores are *approximate*: float32, relative to the
packet's center, and tagged with the candidate's index. So each lane keeps its top k sorted with one min and
one max per rank, without branches. They only select candidates, with a margin that exceeds their error.
"""

from typing import NamedTuple

from ..array_types import Float32Array, Float64Array, Int64Array
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    compare_le,
    find_lowest_bit,
    load,
    maximum,
    minimum,
    multiply_add,
    popcount,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat,
    store,
)
from ..simd_float32 import (
    TAG_COUNT,
    WIDE_LANES,
    Float32x16,
    compare_not_gt,
    is_any_less,
    load_wide,
    max_nonnegative,
    min_nonnegative,
    set_tag,
    splat_wide,
    store_wide,
)
from ..tree_layout import MAX_COORDINATE, MAX_SLOTS, BoxView, Leaf, Tree, get_child_boxes, get_node_boxes
from .metrics import MAX_SCORE
from .traversal import Collector, SearchContext, SearchState, make_state, prefetch_leaf

MAX_DIMS, MAX_RANKS, PREFETCH_CACHE_SIZE = 4, 42, 256
NO_GUESS = 2.0**123
MAX_CHORD_SCORE = 2.9  # slightly above this, spherical scores are no longer squared chords
_MAX_PREFILTER_LANES = 12  # a leaf needed by at most this many queries is prefiltered per query
_STRIDE = MAX_SLOTS + 1
# Tags can separate equal scores by 2**-12. Rounding changes a distance by 2**-23 of the query's distance from
# the center, which is covered by another 2**-14 of the score plus 2**-29 of that distance squared.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1 + 2.0**-12 + 2.0**-13, 2.0**-29
_UNDERFLOW = 1e-322  # exact scores below this are not ordered reliably
MIN_APPROXIMATE_SCORE, _MAX_APPROXIMATE_SCORE = (2.0**-100, 2.0**120)  # neither subnormal nor infinite
# Offsets in the float32 scratch. All but _IS_SCORED and _POINTS hold one lane per query.
_IS_SCORED, _ORIGINS, _MARGINS, _LIMITS, _GUESSES, BOUNDS, _EXTENTS, _QUERIES = range(0, 8 * WIDE_LANES, WIDE_LANES)
_POINTS = _QUERIES + MAX_DIMS * WIDE_LANES
_CHILDREN = _POINTS + MAX_DIMS * _STRIDE
_PENDING = _CHILDREN + 12 * LANES * WIDE_LANES
RANKS = _PENDING + (MAX_SLOTS + 4) * WIDE_LANES
FLOAT32_SCRATCH_SIZE = RANKS + MAX_RANKS * WIDE_LANES


class _PacketFields(NamedTuple):
    scratch: Float32Array
    locations: Int64Array
    center: Float64Array
    prefetched_nodes: Float64Array  # a direct-mapped cache of the nodes whose leaves were prefetched
    scale: float  # a power of two that scales the tree into float32's range
    dims: int
    is_flat: bool
    k: int  # including a point that will be excluded
    rank_count: int
    max_leaves: int


class PacketCollector(_PacketFields, Collector):
    """`state.found_count` counts the candidates, and `state.tie_id` the scanned leaves."""

    def begin_query(self, query: int) -> SearchState:
        return SearchState(0, 0, MAX_SCORE, MAX_SCORE, INF, 0.0)

    def is_nearest_first(self) -> bool:
        return True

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
        """Dense queries soon need every leaf of a node that one of them enters, so prefetch them all."""
        self.scratch[_IS_SCORED + height] = 0
        if height == 1 and self.prefetched_nodes[node & (PREFETCH_CACHE_SIZE - 1)] != node:
            self.prefetched_nodes[node & (PREFETCH_CACHE_SIZE - 1)] = node
            for leaf in range(node * LANES, min((node + 1) * LANES, 1 << context.tree.depth)):
                prefetch_leaf(context.tree, leaf)
        return state, bits

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        """Scores from the center prune most nodes, so per-query scores are computed lazily."""
        scratch = self.scratch
        if bits == 0 or state.bound < 0:
            return 0
        if not scratch[_IS_SCORED + height]:
            bits &= compare_le(scores, splat(self.compute_center_bound()))
            if bits == 0 or state.tie_id == 0:
                return bits
            self.score_children(get_node_boxes(tree, height, node), height)
        bounds, needed = load_wide(scratch, BOUNDS), 0
        for child in range(LANES):
            offset = _CHILDREN + (height * LANES + child) * WIDE_LANES
            needed |= is_any_less(load_wide(scratch, offset), bounds) << child
        return bits & needed

    def compute_center_bound(self) -> float:
        """Bound the score from the center of any needed point, by (a + b)**2 <= 2 * (a**2 + b**2)."""
        scratch = self.scratch
        radii = load_wide(scratch, BOUNDS) - load_wide(scratch, _ORIGINS)
        score = 2.01 * self.reduce_max_wide(radii + load_wide(scratch, _EXTENTS)) * (1 / self.scale / self.scale)
        return min(score, MAX_SCORE) if self.is_flat or score < MAX_CHORD_SCORE else MAX_SCORE

    def score_children(self, boxes: BoxView, height: int) -> None:
        """Store each child's score for each query."""
        scratch = self.scratch
        for axis in range(self.dims):
            store(scratch, _POINTS + axis * _STRIDE, self.normalize_axis(load(boxes.values, axis * LANES), axis))
            highs = load(boxes.values, boxes.high + axis * LANES)
            store(scratch, _POINTS + axis * _STRIDE + LANES, self.normalize_axis(highs, axis))
        queries, origins = load_queries(scratch), load_wide(scratch, _ORIGINS)
        for child in range(LANES):
            scores = origins
            for axis in range(self.dims):
                offset = _POINTS + axis * _STRIDE + child
                nearest = maximum(
                    splat_wide(scratch[offset]), minimum(splat_wide(scratch[offset + LANES]), queries[axis])
                )
                scores = multiply_add(nearest - queries[axis], nearest - queries[axis], scores)
            store_wide(scratch, _CHILDREN + (height * LANES + child) * WIDE_LANES, scores)
        scratch[_IS_SCORED + height] = 1

    def normalize_axis(self, values: Float64x8, axis: int) -> Float64x8:
        return (values - splat(self.center[axis])) * splat(self.scale)

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, exact: Float64Array
    ) -> SearchState:
        scratch, dims, count = self.scratch, context.metric.dims, state.found_count
        if count + leaf.point_count > TAG_COUNT or state.tie_id >= self.max_leaves:
            return make_state(0, -1.0)
        for slot in range(0, leaf.point_count, LANES):
            for axis in range(dims):
                store(
                    scratch,
                    _POINTS + axis * _STRIDE + slot,
                    self.normalize_axis(load(leaf.points, axis * leaf.stride + slot), axis),
                )

        bounds, location = load_wide(scratch, BOUNDS), (leaf.first_row << 12) | (leaf.point_count << 6)
        if scratch[_IS_SCORED + 1]:
            query_mask = compare_not_gt(
                load_wide(scratch, _CHILDREN + (LANES + (leaf.leaf_index & 7)) * WIDE_LANES), bounds
            )
            if popcount(query_mask) <= _MAX_PREFILTER_LANES:
                slots &= self.prefilter_slots(query_mask, leaf.point_count)
        queries = load_queries(scratch)
        origins = load_wide(scratch, _ORIGINS)
        pending_start = _PENDING - count * WIDE_LANES
        while slots:
            slot = find_lowest_bit(slots)
            slots &= slots - 1
            scores = origins
            for axis in range(dims):
                gap = splat_wide(scratch[_POINTS + axis * _STRIDE + slot]) - queries[axis]
                scores = multiply_add(gap, gap, scores)
            store_wide(scratch, pending_start + count * WIDE_LANES, scores)
            self.locations[count] = location | slot
            count += is_any_less(scores, bounds)

        if count > state.found_count:
            insert_pending(scratch, state.found_count, count, self.rank_count)
            self.update_bounds()
        return SearchState(0, count, state.bound, state.box_bound, INF, state.tie_id + 1)

    def prefilter_slots(self, query_mask: int, count: int) -> int:
        """Return the slots within the bound of any query in `query_mask`, with one point per lane."""
        scratch, slots = self.scratch, 0
        while query_mask:
            lane = find_lowest_bit(query_mask)
            query_mask &= query_mask - 1
            for slot in range(0, count, WIDE_LANES):
                scores = splat_wide(scratch[_ORIGINS + lane])
                for axis in range(self.dims):
                    points = load_wide(scratch, _POINTS + axis * _STRIDE + slot)
                    gaps = points - splat_wide(scratch[_QUERIES + axis * WIDE_LANES + lane])
                    scores = multiply_add(gaps, gaps, scores)
                slots |= compare_not_gt(scores, splat_wide(scratch[BOUNDS + lane])) << slot
        return slots

    def reset_candidates(self, guess: float) -> None:
        """Discard all candidates, and limit approximate scores to `guess`."""
        scratch = self.scratch
        for rank in range(self.rank_count):
            store_wide(scratch, RANKS + rank * WIDE_LANES, splat_wide(4 * _MAX_APPROXIMATE_SCORE))
        store_wide(scratch, _GUESSES, min_nonnegative(load_wide(scratch, _LIMITS), splat_wide(guess)))
        self.update_bounds()

    def get_max_kth_score(self) -> float:
        """Return the max approximate score that any query needed. A guess at least this large was valid."""
        scratch = self.scratch
        return self.reduce_max_wide(
            min_nonnegative(load_wide(scratch, RANKS + (self.k - 1) * WIDE_LANES), load_wide(scratch, _LIMITS))
        )

    def reduce_max_wide(self, vector: Float32x16) -> float:
        store_wide(self.scratch, _PENDING, vector)
        return reduce_max(maximum(load(self.scratch, _PENDING), load(self.scratch, _PENDING + LANES)))

    def update_bounds(self) -> None:
        """Set each lane's bound, which exceeds the approximate score of every point that it may need."""
        scratch = self.scratch
        kth = min_nonnegative(load_wide(scratch, RANKS + (self.k - 1) * WIDE_LANES), load_wide(scratch, _GUESSES))
        store_wide(scratch, BOUNDS, multiply_add(kth, splat_wide(_RELATIVE_MARGIN), load_wide(scratch, _MARGINS)))


def load_queries(scratch: Float32Array) -> tuple[Float32x16, Float32x16, Float32x16, Float32x16]:
    x, y = load_wide(scratch, _QUERIES), load_wide(scratch, _QUERIES + WIDE_LANES)
    return x, y, load_wide(scratch, _QUERIES + 2 * WIDE_LANES), load_wide(scratch, _QUERIES + 3 * WIDE_LANES)


def insert_pending(scratch: Float32Array, first: int, end: int, rank_count: int) -> None:
    """Insert the pending candidates into the ranks, four at a time to save loads and stores."""
    for padding in range(3):
        store_wide(scratch, _PENDING + (end - first + padding) * WIDE_LANES, splat_wide(4 * _MAX_APPROXIMATE_SCORE))
    for tag in range(first, end, 4):
        offset = _PENDING + (tag - first) * WIDE_LANES
        a = set_tag(load_wide(scratch, offset), tag)
        b = set_tag(load_wide(scratch, offset + WIDE_LANES), tag + 1)
        c = set_tag(load_wide(scratch, offset + 2 * WIDE_LANES), tag + 2)
        d = set_tag(load_wide(scratch, offset + 3 * WIDE_LANES), tag + 3)
        for rank in range(RANKS, RANKS + rank_count * WIDE_LANES, WIDE_LANES):
            best, a = compare_exchange(load_wide(scratch, rank), a)
            best, b = compare_exchange(best, b)
            best, c = compare_exchange(best, c)
            best, d = compare_exchange(best, d)
            store_wide(scratch, rank, best)


def compare_exchange(left: Float32x16, right: Float32x16) -> tuple[Float32x16, Float32x16]:
    return min_nonnegative(left, right), max_nonnegative(left, right)


def initialize_packet(packet: PacketCollector, tree: Tree, exact: Float64Array, limits: Float64Array) -> bool:
    """Load the axis-major queries in `exact`. Return False if any is invalid or too far from the tree."""
    dims, scratch, root, is_near = packet.dims, packet.scratch, get_child_boxes(tree, 0, 0), True
    for half in range(0, WIDE_LANES, LANES):
        scaled_limits = (load(limits, half) + splat(_UNDERFLOW)) * splat(packet.scale) * splat(packet.scale)
        store(scratch, _LIMITS + half, minimum(scaled_limits, splat(_MAX_APPROXIMATE_SCORE)))
    # An approximate score omits nearly all of the score to the root box, its *base*, so that tags cost a
    # distant query no more precision than a near one. Rounding still does, which widens the margin.
    extents = bases = splat_wide(0.0)
    for axis in range(dims):
        first_half, second_half = load(exact, axis * WIDE_LANES), load(exact, axis * WIDE_LANES + LANES)
        low = reduce_min(load(root.values, axis * LANES))
        high = reduce_max(load(root.values, root.high + axis * LANES))
        limit = splat(min(2.0**50 / packet.scale, MAX_COORDINATE / 2))
        is_near &= (
            compare_le(abs(first_half - splat(low)), limit) & compare_le(abs(second_half - splat(low)), limit)
            == ALL_LANES
        )
        center = packet.center[axis] = reduce_sum(first_half + second_half) / WIDE_LANES
        store(scratch, _QUERIES + axis * WIDE_LANES, packet.normalize_axis(first_half, axis))
        store(scratch, _QUERIES + axis * WIDE_LANES + LANES, packet.normalize_axis(second_half, axis))
        queries = load_wide(scratch, _QUERIES + axis * WIDE_LANES)
        nearest = maximum(
            splat_wide((low - center) * packet.scale), minimum(splat_wide((high - center) * packet.scale), queries)
        )
        extents = multiply_add(queries, queries, extents)
        bases = multiply_add(nearest - queries, nearest - queries, bases)
    margins = multiply_add(
        extents, splat_wide(_ABSOLUTE_MARGIN), splat_wide(2.0**-80 + _UNDERFLOW * packet.scale * packet.scale)
    )
    margins = multiply_add(
        bases,
        splat_wide(2.0**-18),
        multiply_add(min_nonnegative(bases * splat_wide(2.0**20), extents), splat_wide(2.0**-21), margins),
    )
    origins = multiply_add(bases, splat_wide(2.0**-18 - 1), splat_wide(MIN_APPROXIMATE_SCORE))
    store_wide(scratch, _MARGINS, margins)
    store_wide(scratch, _EXTENTS, extents)
    store_wide(scratch, _ORIGINS, origins)
    store_wide(scratch, _LIMITS, maximum(load_wide(scratch, _LIMITS) + origins, splat_wide(0.0)))
    return is_near
