"""The backtracking tree traversal, generic over the probes, metric, filter and collector."""

from typing import NamedTuple, Protocol

from ..array_types import Float64Array, Int64Array
from ..id_mapping import MAX_VISITED_LEAVES
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    compare_le,
    compare_lt,
    find_lowest_bit,
    find_min_lane,
    load,
    prefetch,
    splat,
    store,
)
from ..tree_layout import (
    BoxView,
    Leaf,
    Tree,
    get_child_boxes,
    get_child_ends,
    get_leaf,
    get_leaf_box,
    get_record_index,
    is_in_range,
    view_points,
)
from .filtering import RowFilter, RowMask, filter_children, filter_slots, get_selected_children, get_selected_slots
from .metrics import FAR, NEAR, POINT, Metric, Scorer

QUERY_BITS = 24  # an entry of `query_order` is (start leaf << QUERY_BITS) | query index
# The traversal's scratch: the visited leaves and their count, then per height eight scores and a child mask.
STACK_SIZE = MAX_VISITED_LEAVES + 12 * 2 * LANES
QUERY_MASK = (1 << QUERY_BITS) - 1
_PREFETCH_DISTANCE = 4  # in queries


class SearchContext(NamedTuple):
    """The tree to search, its metric, and the filter on its rows."""

    tree: Tree
    metric: Metric
    filter: RowFilter


class ScoreLimits(NamedTuple):
    """The max score of a result."""

    shared: float
    per_query: Float64Array  # one per query, or empty

    def get_limit(self, query: int) -> float:
        return float(self.per_query[query]) if len(self.per_query) else self.shared


class SearchState(NamedTuple):
    """One query's running state. It is passed by value, so compiled code keeps it in registers."""

    query: int
    found_count: int
    bound: float  # the max score of a result
    box_bound: float  # the max score of a box to enter; below `bound` only in an approximate search
    tie_score: float  # from this score up, only ids up to `tie_id` qualify
    tie_id: float


def make_state(query: int, bound: float) -> SearchState:
    return SearchState(query, 0, bound, bound, INF, INF)


def tighten_bound(state: SearchState, bound: float) -> SearchState:
    bound = min(bound, state.bound)
    return SearchState(state.query, state.found_count, bound, bound, state.tie_score, state.tie_id)


def replace_count(state: SearchState, found_count: int) -> SearchState:
    return SearchState(state.query, found_count, state.bound, state.box_bound, state.tie_score, state.tie_id)


class Collector(Protocol):
    """Consumes the points that a traversal reaches. Only `begin_query` and `collect_leaf` are required."""

    __slots__ = ()

    def begin_query(self, query: int) -> SearchState:
        """Return the initial state of `query`."""

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        """Process the points of `leaf` that are in `slots`."""

    def is_nearest_first(self) -> bool:
        """Whether the bound shrinks during a search, so that nearer children should be visited first."""
        return False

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
        """Consume or discard entire children of `node`, and return the mask of those still to search."""
        return state, bits

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        """Before each descent, return the children in `bits` that can still contribute."""
        return bits & compare_le(scores, splat(state.box_bound))

    def prefetch_output(self, query: int) -> None:
        """Hint that `query` will be searched soon."""
        return

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        """Write the query's result."""
        return

    def validate_bound_estimate(self, metric: Metric, query: int, guess: float) -> tuple[bool, float]:
        """Return whether the result found within the bound `guess` is final, and the next search's guess."""
        return True, INF


class Probes(Protocol):
    """The query points or boxes of a batch, addressed by query index."""

    def get_query(self, position: int) -> tuple[int, int]:
        """Return the query at `position` in the search order, and its start leaf or -1."""

    def get_box(self, query: int) -> BoxView: ...

    def is_valid(self, query: int) -> bool: ...


class PointProbes(NamedTuple):
    """Query points, searched in `query_order`, or in input order if that is empty."""

    coordinates: Float64Array
    dims: int
    first_query: int  # the query index of the first row
    query_order: Int64Array

    def get_query(self, position: int) -> tuple[int, int]:
        if len(self.query_order) == 0:
            return self.first_query + position, -1
        entry = int(self.query_order[min(position, len(self.query_order) - 1)])
        return self.first_query + (entry & QUERY_MASK), entry >> QUERY_BITS

    def get_box(self, query: int) -> BoxView:
        offset = (query - self.first_query) * self.dims
        return BoxView(self.coordinates, offset, offset, 1)

    def is_valid(self, query: int) -> bool:
        valid = True
        for axis in range(self.dims):
            valid &= is_in_range(self.coordinates[(query - self.first_query) * self.dims + axis])
        return valid


class LeafProbes(NamedTuple):
    """The leaves of a tree, or their individual points, as the probes of a tree-to-tree join."""

    tree: Tree
    mask: RowMask
    is_self_join: bool  # `tree` is also the searched tree, so each leaf is its own start leaf
    is_per_point: bool  # a query index is leaf * 64 + slot

    def get_query(self, position: int) -> tuple[int, int]:
        position = min(position, (1 << (self.tree.depth + 6 * self.is_per_point)) - 1)
        return position, position if self.is_self_join else -1

    def get_leaf_slots(self, query: int) -> tuple[Leaf, int]:
        """Return the leaf of `query`, and the mask of its slots."""
        leaf = get_leaf(self.tree, query >> (6 * self.is_per_point))
        slots = get_selected_slots(self.mask, leaf)
        return leaf, (slots >> (query & 63) & 1) << (query & 63) if self.is_per_point else slots

    def get_box(self, query: int) -> BoxView:
        if self.is_per_point:
            return view_points(get_leaf(self.tree, query >> 6), query & 63)
        return get_leaf_box(self.tree, query)

    def is_valid(self, query: int) -> bool:
        return self.get_leaf_slots(query)[1] != 0


def search_tree(
    context: SearchContext, probes: Probes, collector: Collector, scratch: Float64Array, start: int, stop: int
) -> int:
    """Search the probes at positions `start` to `stop`. Return the count of invalid ones, which find nothing.

    On return, `scratch` starts with the last MAX_VISITED_LEAVES scanned leaves, then the total leaf count.
    """
    traversal_scratch, collector_scratch = scratch[:STACK_SIZE], scratch[STACK_SIZE:]
    traversal_scratch[MAX_VISITED_LEAVES] = invalid_count = 0
    guess, prefetched_leaf = INF, -1
    for position in range(start, stop):
        next_query, next_leaf = probes.get_query(position + _PREFETCH_DISTANCE)
        if next_leaf != prefetched_leaf and should_prefetch(context):
            prefetch_record(context.tree, max(probes.get_query(position + 2 * _PREFETCH_DISTANCE)[1], 0))
            prefetch_leaf(context.tree, max(next_leaf, 0))
            prefetched_leaf = next_leaf
        next_probe = probes.get_box(next_query)
        prefetch(next_probe.values, next_probe.low)
        collector.prefetch_output(next_query)

        query, start_leaf = probes.get_query(position)
        probe, is_valid = probes.get_box(query), probes.is_valid(query)
        if not is_valid or (
            start_leaf >= 0 and collector.is_nearest_first() and not is_good_start_leaf(context, probe, start_leaf)
        ):
            start_leaf, guess = -1, INF
        invalid_count += not is_valid
        is_final = False
        while not is_final:
            state = collector.begin_query(query)
            if is_valid:
                state = traverse_tree(
                    context, probe, collector, state, guess, start_leaf, traversal_scratch, collector_scratch
                )
            collector.finish_query(state, context.metric, collector_scratch)
            is_final, guess = collector.validate_bound_estimate(context.metric, query, guess)
    return invalid_count


def should_prefetch(context: SearchContext) -> bool:
    """Whether leaves are small, and the tree exceeds a core's private cache."""
    return context.metric.dims <= 4 and context.tree.point_count > 1 << 16


def prefetch_record(tree: Tree, leaf: int) -> None:
    record = tree.records.boxes_start + get_record_index(tree, 1, leaf >> 3) * tree.records.box_stride
    for offset in range(0, tree.records.box_stride, 64):
        prefetch(tree.contents, record + offset)


def prefetch_leaf(tree: Tree, leaf_index: int) -> None:
    leaf = get_leaf(tree, leaf_index)
    for offset in range(0, leaf.stride * (tree.width * tree.float_size + tree.id_size), 64):
        prefetch(tree.contents, leaf.byte_offset + offset)


def is_good_start_leaf(context: SearchContext, probe: BoxView, leaf: int) -> bool:
    """Whether `leaf` has selected points, and is no farther from `probe` than it is wide."""
    tree, metric, (mask, _) = context
    record = get_record_index(tree, 1, leaf >> 3)
    boxes = get_child_boxes(tree, record, 0)
    near = metric.compute_scores(boxes, probe, NEAR)
    close = compare_le(near + near, metric.compute_scores(boxes, probe, FAR)) & compare_lt(near, splat(INF))
    return (close & get_selected_children(tree, mask, record, 1)) >> (leaf & 7) & 1 == 1


def find_slots_within(metric: Scorer, probe: BoxView, leaf: Leaf, slots: int, bound: float, kind: int) -> int:
    """Return the subset of `slots` within `bound` of `probe`."""
    within = 0
    for slot in range(0, leaf.point_count, LANES):
        if metric.dims <= 3 or slots >> slot & ALL_LANES:
            scores = metric.compute_scores(view_points(leaf, slot), probe, kind)
            within |= (compare_le(scores, splat(bound)) & slots >> slot) << slot
    return within


def scan_leaf(
    context: SearchContext,
    probe: BoxView,
    collector: Collector,
    state: SearchState,
    leaf: Leaf,
    slots: int,
    scratch: Float64Array,
) -> SearchState:
    """Predicates are evaluated only for the rows within the bound."""
    tree, metric, (mask, predicates) = context
    slots &= get_selected_slots(mask, leaf)
    if len(predicates.words):
        slots = find_slots_within(metric, probe, leaf, slots, state.bound, POINT)
        slots = filter_slots(tree.contents, predicates, leaf, state.query, slots) if slots else 0
    return collector.collect_leaf(state, context, probe, leaf, slots, scratch) if slots else state


def traverse_tree(
    context: SearchContext,
    probe: BoxView,
    collector: Collector,
    state: SearchState,
    guess: float,
    start_leaf: int,
    traversal_scratch: Float64Array,
    scratch: Float64Array,
) -> SearchState:
    """Search `start_leaf`, then the rest of each ancestor; or from the root, if `start_leaf` is -1.

    While `guess` is the bound, it seldom shrinks, so children are not visited nearest first.
    """
    tree, metric, (mask, predicates) = context
    stack, leaf_count = traversal_scratch[MAX_VISITED_LEAVES:], int(traversal_scratch[MAX_VISITED_LEAVES])
    state = tighten_bound(state, guess)
    node, height = (start_leaf, 0) if start_leaf >= 0 else (0, tree.height)
    top = height  # the height of the root of the subtree being searched
    searched = 0  # after an ascent, the bit of the child already searched
    scores = splat(0.0)
    while True:
        bits = 0
        if height == 0:
            state = scan_leaf(context, probe, collector, state, get_leaf(tree, node), -1, scratch)
            traversal_scratch[leaf_count & (MAX_VISITED_LEAVES - 1)], leaf_count = node, leaf_count + 1
        else:
            record = get_record_index(tree, height, node)
            prefetch(get_child_ends(tree, record), 0)
            scores = metric.compute_scores(get_child_boxes(tree, record, 0), probe, NEAR)
            bits = get_selected_children(tree, mask, record, height) & ~searched
            if len(predicates.words):
                bits &= compare_le(scores, splat(state.bound))
                bits = filter_children(tree.contents, predicates, record, state.query, bits) if bits else 0
            state, bits = collector.enter_node(state, context, probe, node, height, scores, bits)
            bits = collector.prune_children(state, tree, node, height, scores, bits)
            is_bound_fixed = not collector.is_nearest_first() or state.bound == guess  # all will be scanned
            leaves = bits if height == 1 and is_bound_fixed and should_prefetch(context) else 0
            while leaves:
                prefetch_leaf(tree, node * LANES + find_lowest_bit(leaves))
                leaves &= leaves - 1

        while bits == 0 and height < top:  # backtrack
            node, height = node >> 3, height + 1
            scores, bits = load(stack, height * 2 * LANES), int(stack[(height * 2 + 1) * LANES])
            bits = collector.prune_children(state, tree, node, height, scores, bits)

        if bits:  # descend
            lane = find_lowest_bit(bits)
            if collector.is_nearest_first() and state.bound != guess and bits & (bits - 1):
                lane = find_min_lane(scores, bits)
            store(stack, height * 2 * LANES, scores)
            stack[(height * 2 + 1) * LANES] = bits & ~(1 << lane)
            node, height, searched = node * LANES + lane, height - 1, 0
        elif top < tree.height:  # ascend
            node, height, searched = node >> 3, height + 1, 1 << (node & 7)
            top = height
        else:
            traversal_scratch[MAX_VISITED_LEAVES] = leaf_count
            return state
