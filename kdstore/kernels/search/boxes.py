"""The collector of the ids in each box of a batch, and the sort of each box's ids."""

from typing import NamedTuple

from ..array_types import Float64Array, Int64Array
from ..select_sort import compute_ranks
from ..simd import LANES, Float64x8, compare_le, find_lowest_bit, load, popcount, splat, store
from ..tree_layout import BoxView, Leaf, get_leaf, get_node_boxes
from .filtering import count_selected_rows, get_selected_slots
from .metrics import FAR, POINT, Metric
from .traversal import Collector, SearchContext, SearchState, find_slots_within, make_state, replace_count

DIGIT_BITS = 11  # the max radix width for which the histogram fits the L1 cache
MAX_RANKED_IDS = 64  # up to this size, comparing all pairs is faster than radix sort


def append_slot_ids(id_slice: Int64Array, count: int, leaf: Leaf, slots: int) -> int:
    """Add the ids in `slots` to `count`, and append them if they fit in `id_slice`."""
    end = count + popcount(slots)
    for index in range(count, end if end <= len(id_slice) else count):
        id_slice[index] = leaf.ids[find_lowest_bit(slots)]
        slots &= slots - 1
    return end


def append_subtree_ids(
    id_slice: Int64Array, count: int, context: SearchContext, node: int, height: int, bits: int
) -> int:
    """Add the ids under the children in `bits` to `count`, and append them if they fit in `id_slice`."""
    tree, _, (mask, _) = context
    shift = 3 * (height - 1)
    while bits:
        child = node * LANES + find_lowest_bit(bits)
        end = count + count_selected_rows(tree, mask, height - 1, child)
        for leaf_index in range(child << shift, (child + 1) << shift if end <= len(id_slice) else 0):
            leaf = get_leaf(tree, leaf_index)
            count = append_slot_ids(id_slice, count, leaf, get_selected_slots(mask, leaf))
        count, bits = end, bits & (bits - 1)
    return count


class IdSlices(NamedTuple):
    """One slice of `ids` per query, unsorted. If a query's ids do not fit, only its count is valid."""

    offsets: Int64Array
    ids: Int64Array
    counts: Int64Array


def get_id_slice(id_slices: IdSlices, query: int) -> Int64Array:
    return id_slices.ids[id_slices.offsets[query] : id_slices.offsets[query + 1]]


class _BoxFields(NamedTuple):
    output: IdSlices


class BoxCollector(_BoxFields, Collector):
    def begin_query(self, query: int) -> SearchState:
        return make_state(query, 0.0)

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
        bits &= compare_le(scores, splat(0.0))
        if bits == 0 or len(context.filter.predicates.words):
            return state, bits
        far = context.metric.compute_scores(get_node_boxes(context.tree, height, node), probe, FAR)
        inside = bits & compare_le(far, splat(0.0))
        count = append_subtree_ids(
            get_id_slice(self.output, state.query), state.found_count, context, node, height, inside
        )
        return replace_count(state, count), bits ^ inside

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        slots = find_slots_within(context.metric, probe, leaf, slots, 0.0, POINT)
        return replace_count(
            state, append_slot_ids(get_id_slice(self.output, state.query), state.found_count, leaf, slots)
        )

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        self.output.counts[state.query] = state.found_count


def copy_id_slices(id_slices: IdSlices, target_starts: Int64Array, target: Int64Array) -> None:
    """Copy the ids of each query whose slice did not overflow to its start in `target`."""
    for query in range(len(target_starts)):
        id_slice = get_id_slice(id_slices, query)
        count = int(id_slices.counts[query])
        target_start = int(target_starts[query])
        for index in range(count if count <= len(id_slice) else 0):
            target[target_start + index] = id_slice[index]


class SortWorkspace(NamedTuple):
    id_scratch: Int64Array  # as long as the longest slice to sort
    histogram: Int64Array  # 2**DIGIT_BITS
    float64_scratch: Float64Array  # 2 * MAX_RANKED_IDS


def sort_id_slices(offsets: Int64Array, ids: Int64Array, workspace: SortWorkspace, start: int, stop: int) -> None:
    for query in range(start, stop):
        id_slice = ids[offsets[query] : offsets[query + 1]]
        if len(id_slice) <= MAX_RANKED_IDS:
            sort_by_rank(id_slice, workspace.float64_scratch, workspace.histogram)
        elif len(id_slice) <= len(workspace.id_scratch):
            sort_by_digits(id_slice, workspace.id_scratch[: len(id_slice)], workspace.histogram)


def sort_by_rank(ids: Int64Array, values: Float64Array, tie_counts: Int64Array) -> None:
    """Equal ids have the same rank, and take consecutive positions from it."""
    count, ranks = len(ids), values[MAX_RANKED_IDS:]
    for index in range(count):
        values[index], tie_counts[index] = ids[index], 0
    for index in range(0, count, 2 * LANES):
        first, second = compute_ranks(values, 0, count, load(values, index), load(values, index + LANES))
        store(ranks, index, first)
        store(ranks, index + LANES, second)
    for index in range(count):
        rank = int(ranks[index])
        ids[rank + tie_counts[rank]] = int(values[index])
        tie_counts[rank] += 1


def sort_by_digits(ids: Int64Array, scratch: Int64Array, histogram: Int64Array) -> None:
    """LSD radix sort, with a radix close to `len(ids)`."""
    min_id = max_id = int(ids[0])
    for index in range(len(ids)):
        min_id, max_id = min(min_id, int(ids[index])), max(max_id, int(ids[index]))
    key_bits = max_digit_bits = 1
    while key_bits < 63 and (max_id - min_id) >> key_bits:
        key_bits += 1
    while max_digit_bits < DIGIT_BITS and len(ids) >> (max_digit_bits - 1):
        max_digit_bits += 1
    passes = (key_bits + max_digit_bits - 1) // max_digit_bits
    bits = (key_bits + passes - 1) // passes
    source, target, last = ids, scratch, (1 << bits) - 1
    for shift in range(0, passes * bits, bits):
        for digit in range(last + 1):
            histogram[digit] = 0
        for index in range(len(ids)):
            histogram[(source[index] - min_id) >> shift & last] += 1
        position = 0
        for digit in range(last + 1):
            position, histogram[digit] = position + int(histogram[digit]), position
        for index in range(len(ids)):
            id = int(source[index])
            digit = (id - min_id) >> shift & last
            position = int(histogram[digit])
            target[position], histogram[digit] = id, position + 1
        source, target = target, source
    for index in range(len(ids) * (passes & 1)):
        ids[index] = scratch[index]
