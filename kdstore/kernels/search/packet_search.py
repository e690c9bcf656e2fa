"""k-nearest search for packets of sixteen queries, for batches about as dense as the points.

Approximate scores select the candidates, which are then scored exactly. A query with more candidates than
ranks falls back to the ordinary search, as does a packet that needs too many leaves. So the results equal
those of the ordinary search.
"""

from typing import NamedTuple

from ..array_types import Float32Array, Float64Array, Int64Array
from ..id_mapping import MAX_VISITED_LEAVES, MISSING
from ..simd import INF, LANES, blend, compare_eq, compare_le, compare_lt, load, popcount, prefetch, splat, store
from ..simd_float32 import WIDE_LANES, is_any_less, load_wide, read_tag
from ..tree_layout import BoxView, make_leaf
from .knn import KnnCollector
from .metrics import SPHERE, Metric
from .packet_collector import (
    BOUNDS,
    MAX_CHORD_SCORE,
    MAX_DIMS,
    MAX_RANKS,
    MIN_APPROXIMATE_SCORE,
    NO_GUESS,
    PREFETCH_CACHE_SIZE,
    RANKS,
    PacketCollector,
    initialize_packet,
)
from .packet_collector import FLOAT32_SCRATCH_SIZE as FLOAT32_SCRATCH_SIZE
from .traversal import QUERY_MASK, STACK_SIZE, PointProbes, SearchContext, traverse_tree

DONE = -(1 << 63)
_MAX_EXTRA_RANKS = 8  # ranks beyond the k-th, for ties
MAX_K = MAX_RANKS - _MAX_EXTRA_RANKS - 2  # one rank for an excluded id, and one to detect overflow
# Offsets in `exact`, after the queries (stored axis by axis). Each rank holds distances, then ids.
_EXCLUDED, _SCORE_LIMITS, _TOP_K = range(MAX_DIMS * WIDE_LANES, (MAX_DIMS + 3) * WIDE_LANES, WIDE_LANES)
FLOAT64_SCRATCH_SIZE = STACK_SIZE + LANES + PREFETCH_CACHE_SIZE + _TOP_K + MAX_RANKS * 2 * WIDE_LANES


class PacketWorkspace(NamedTuple):
    """One thread's scratch arrays."""

    float64_scratch: Float64Array
    float32_scratch: Float32Array
    # TAG_COUNT entries: each candidate's (leaf's first row << 12 | point count << 6 | slot).
    locations: Int64Array
    tuning_state: Int64Array  # four values, initially zero, that `search_packets` keeps between calls


def gather_queries(probes: PointProbes, dims: int, collector: KnnCollector, first: int, exact: Float64Array) -> None:
    """A short packet is padded with its last query."""
    query_order, last = probes.query_order, len(probes.query_order) - 1
    for lane in range(WIDE_LANES):
        offset = (query_order[min(first + lane, last)] & QUERY_MASK) * dims
        for axis in range(dims):
            exact[axis * WIDE_LANES + lane] = probes.coordinates[offset + axis]
    for position in range(first + WIDE_LANES, min(first + 2 * WIDE_LANES, last)):
        next_query = query_order[position] & QUERY_MASK
        prefetch(probes.coordinates, next_query * dims)
        prefetch(probes.coordinates, next_query * dims + dims - 1)
        collector.prefetch_output(probes.first_query + next_query)
    for half in range(0, WIDE_LANES, LANES):
        store(exact, _SCORE_LIMITS + half, splat(collector.limits.shared))
        store(exact, _EXCLUDED + half, splat(-1.0))
    for lane in range(WIDE_LANES if len(collector.limits.per_query) or len(collector.excluded_ids) else 0):
        query = probes.get_query(first + lane)[0]
        exact[_SCORE_LIMITS + lane] = collector.limits.get_limit(query)
        exact[_EXCLUDED + lane] = collector.excluded_ids[query] if len(collector.excluded_ids) else -1


def compute_exact_scores(context: SearchContext, packet: PacketCollector, rank: int, exact: Float64Array) -> None:
    """Write the exact score and id of each query's candidate at `rank`. An empty rank has tag 0."""
    offset = _TOP_K + rank * 2 * WIDE_LANES
    for lane in range(WIDE_LANES):
        location = int(packet.locations[read_tag(packet.scratch, RANKS + rank * WIDE_LANES + lane)])
        leaf = make_leaf(context.tree, 0, location >> 12, location >> 6 & 63)
        slot = location & 63
        score = -0.0
        for axis in range(packet.dims):  # bit-identical to `sum_squared_gaps`
            gap = float(leaf.points[axis * leaf.stride + slot]) - exact[axis * WIDE_LANES + lane]
            score += gap * gap
        exact[offset + lane], exact[offset + WIDE_LANES + lane] = score, leaf.ids[slot]


def sort_results(metric: Metric, packet: PacketCollector, rank_count: int, half: int, exact: Float64Array) -> int:
    """Convert eight queries' scores to sorted distances. Return the mask of the complete queries."""
    scratch, top_k = packet.scratch, exact[_TOP_K + half :]
    bounds = load(scratch, BOUNDS + half)
    complete = compare_le(bounds, load(scratch, RANKS + (packet.rank_count - 1) * WIDE_LANES + half))
    for rank in range(rank_count):
        offset = rank * 2 * WIDE_LANES
        scores, ids = load(top_k, offset), load(top_k, offset + WIDE_LANES)
        is_candidate = compare_lt(load(scratch, RANKS + rank * WIDE_LANES + half), bounds)
        if not packet.is_flat:
            complete &= ~(is_candidate & compare_lt(splat(MAX_CHORD_SCORE), scores))
        is_candidate &= compare_le(scores, load(exact, _SCORE_LIMITS + half)) & ~compare_eq(
            ids, load(exact, _EXCLUDED + half)
        )
        metric.convert_to_distances(top_k[offset:], LANES)
        distances = blend(is_candidate, load(top_k, offset), splat(INF))
        ids = blend(is_candidate, ids, splat(-1.0))
        while offset:  # insertion sort: the approximate order is nearly always right, except for ties
            previous_distances = load(top_k, offset - 2 * WIDE_LANES)
            previous_ids = load(top_k, offset - WIDE_LANES)
            is_swapped = compare_lt(distances, previous_distances) | (
                compare_eq(distances, previous_distances) & compare_lt(ids, previous_ids)
            )
            if not is_swapped:
                break
            store(top_k, offset, blend(is_swapped, previous_distances, distances))
            store(top_k, offset + WIDE_LANES, blend(is_swapped, previous_ids, ids))
            distances = blend(is_swapped, distances, previous_distances)
            ids = blend(is_swapped, ids, previous_ids)
            offset = offset - 2 * WIDE_LANES
        store(top_k, offset, distances)
        store(top_k, offset + WIDE_LANES, ids)
    return complete


def write_results(
    context: SearchContext,
    probes: PointProbes,
    collector: KnnCollector,
    first: int,
    packet: PacketCollector,
    exact: Float64Array,
) -> int:
    """Score the candidates exactly and write the top k. Return the count of queries with too few ranks."""
    scratch, k, rank_count = packet.scratch, collector.k, 0
    bounds = load_wide(scratch, BOUNDS)
    while rank_count < packet.rank_count - 1 and is_any_less(
        load_wide(scratch, RANKS + rank_count * WIDE_LANES), bounds
    ):
        compute_exact_scores(context, packet, rank_count, exact)
        rank_count += 1
    complete, count = 0, min(WIDE_LANES, len(probes.query_order) - first)
    for half in range(0, WIDE_LANES, LANES):
        complete |= sort_results(context.metric, packet, rank_count, half, exact) << half
    for offset in range(rank_count * 2 * WIDE_LANES, k * 2 * WIDE_LANES, LANES):
        store(exact, _TOP_K + offset, splat(-1.0 if offset & WIDE_LANES else INF))
    for lane in range(count):
        row = (probes.first_query + (probes.query_order[first + lane] & QUERY_MASK)) * k
        top_k = exact[_TOP_K + lane :]
        for rank in range(k):
            id = int(top_k[(rank * 2 + 1) * WIDE_LANES])
            collector.distances[row + rank] = top_k[rank * 2 * WIDE_LANES]
            collector.ids[row + rank] = id if id >= 0 else MISSING
        probes.query_order[first + lane] |= DONE * (complete >> lane & 1)
    return count - popcount(complete & ((1 << count) - 1))


def search_packets(
    context: SearchContext,
    probes: PointProbes,
    collector: KnnCollector,
    scale: float,
    workspace: PacketWorkspace,
    start: int,
    stop: int,
) -> None:
    """Search the packets `start` to `stop`, and set DONE in `query_order` for each completed query."""
    stack = workspace.float64_scratch[:STACK_SIZE]
    center = workspace.float64_scratch[STACK_SIZE:]
    exact = workspace.float64_scratch[STACK_SIZE + LANES + PREFETCH_CACHE_SIZE :]
    tuning = workspace.tuning_state
    extra_ranks, credit, skip_count, last_skip_count = tuning[0], tuning[1], tuning[2], tuning[3]
    # `extra_ranks` is in 1/32 ranks: each incomplete query raises it, and each packet lowers it.
    k = collector.k + (len(collector.excluded_ids) > 0)
    budget = 32 if collector.k == 1 else 52 + k  # the break-even leaf count
    stack[MAX_VISITED_LEAVES], dims, is_flat = 0, context.metric.dims, context.metric.type_code != SPHERE
    guess, guess_factor = NO_GUESS, 2.0  # converges to where about 1 guess in 30 fails
    for first in range(start * WIDE_LANES, stop * WIDE_LANES, WIDE_LANES):
        if skip_count:
            skip_count -= 1
            continue
        rank_count = k + 1 + int(extra_ranks) // 32
        packet = PacketCollector(
            workspace.float32_scratch,
            workspace.locations,
            center,
            center[LANES:],
            scale,
            dims,
            is_flat,
            k,
            rank_count,
            3 * budget,
        )
        leaf_count, incomplete_count = 3 * budget, WIDE_LANES
        gather_queries(probes, dims, collector, first, exact)
        if initialize_packet(packet, context.tree, exact, exact[_SCORE_LIMITS:]):
            while True:  # guess the previous packet's bound, and repeat the search if it was too small
                packet.reset_candidates(guess)
                state = traverse_tree(
                    context, BoxView(center, 0, 0, 1), packet, packet.begin_query(0), INF, -1, stack, exact
                )
                if state.bound < 0 or guess == NO_GUESS or packet.get_max_kth_score() <= guess:
                    break
                guess, guess_factor = NO_GUESS, min(guess_factor * 1.5, 1e4)
            guess_factor = max(guess_factor * 0.985, 1.1)
            guess = (
                min(packet.get_max_kth_score() * guess_factor + MIN_APPROXIMATE_SCORE, NO_GUESS)
                if state.bound >= 0
                else NO_GUESS
            )
            if state.bound >= 0:
                leaf_count = int(state.tie_id)
                incomplete_count = write_results(context, probes, collector, first, packet, exact)
                extra_ranks = min(max(extra_ranks + 4 * incomplete_count - 1, 0), _MAX_EXTRA_RANKS * 32 - 1)
                # More ranks may still help.
                incomplete_count = incomplete_count if extra_ranks == _MAX_EXTRA_RANKS * 32 - 1 else 0
        # Back off exponentially while packets cost more than they save.
        credit = min(credit + budget * (WIDE_LANES - incomplete_count) // WIDE_LANES - leaf_count, 0)
        if credit < -12 * budget:
            skip_count = last_skip_count = min(2 * last_skip_count + 16, 2048)
            credit = -9 * budget
        last_skip_count = last_skip_count if credit else 0
    (tuning[0], tuning[1], tuning[2], tuning[3]) = extra_ranks, credit, skip_count, last_skip_count
