"""A blocked scan of every leaf, for Euclidean searches in dimensions so high that boxes prune nothing.

A *tile* of 48 queries, one per lane, is scored against each point as |x|² - 2x·q + |q|² in float32, with one
fused multiply-add per axis. That is only a prefilter, with a margin that exceeds its error. Points that pass
go to the ordinary collector, so the results equal those of the tree search.
"""

from typing import NamedTuple

from ..array_types import Float32Array, Float64Array, Int64Array
from ..simd import (
    INF,
    LANES,
    find_lowest_bit,
    load,
    multiply_add,
    popcount,
    prefetch,
    reduce_max,
    reduce_min,
    splat,
    store,
)
from ..simd_float32 import WIDE_LANES, Float32x16, compare_not_gt, load_wide, splat_wide
from ..tree_layout import MAX_SLOTS, Leaf, get_child_boxes, get_leaf
from .traversal import Collector, PointProbes, SearchContext, SearchState, scan_leaf

TILE_SIZE = 3 * WIDE_LANES
_STRIDE = MAX_SLOTS + 1
_STATE_SIZE = 5  # fields of a SearchState, without `query`
_MAX_SQUARED_NORM = 2.0**100  # above it float32 could overflow, so every point passes


class ScanWorkspace(NamedTuple):
    """One thread's scratch arrays."""

    origin: Float64Array  # (dims,)
    norms: Float64Array  # (TILE_SIZE,)
    states: Float64Array  # (TILE_SIZE, _STATE_SIZE)
    scratch: Float64Array  # (TILE_SIZE, the collector's scratch size)
    factors: Float32Array  # (dims, TILE_SIZE): -2q
    thresholds: Float32Array  # (TILE_SIZE,)
    centered: Float32Array  # (dims + 1, _STRIDE): a leaf's points, and their squared norms
    passed_slots: Int64Array  # (TILE_SIZE,): per query, the mask of that leaf's slots that pass


def get_workspace_layout(dims: int, scratch_size: int) -> list[tuple[int, str]]:
    float64_sizes = (dims, TILE_SIZE, TILE_SIZE * _STATE_SIZE, TILE_SIZE * scratch_size)
    float32_sizes = (dims * TILE_SIZE, TILE_SIZE, (dims + 1) * _STRIDE)
    return [*((count, "f8") for count in float64_sizes), *((count, "f4") for count in float32_sizes), (TILE_SIZE, "i8")]


def scan_all_leaves(
    context: SearchContext,
    probes: PointProbes,
    collector: Collector,
    scale: float,
    workspace: ScanWorkspace,
    start: int,
    stop: int,
) -> int:
    """Like `search_tree`, but `start` and `stop` count tiles. `scale` fits the tree to float32's range."""
    scratch_size, margin, invalid_count = len(workspace.scratch) // TILE_SIZE, (probes.dims + 8) * 2.0**-23, 0
    for first in range(start * TILE_SIZE, stop * TILE_SIZE, TILE_SIZE):
        count, valid = min(TILE_SIZE, len(probes.query_order) - first), 0
        initialize_tile(context, probes, first, scale, 1 - margin, workspace)
        for lane in range(TILE_SIZE):
            query = probes.get_query(first + lane)[0]
            valid |= int(lane < count and probes.is_valid(query)) << lane
            save_state(workspace, lane, collector.begin_query(query), scale, 1 + margin)
        invalid_count += count - popcount(valid)

        start_leaf, last = probes.get_query(first)[1], (1 << context.tree.depth) - 1
        for step in range(last + 1):
            leaf = get_leaf(context.tree, start_leaf ^ step)  # near leaves first, to tighten the bounds early
            center_leaf(leaf, probes.dims, scale, 1 - margin, workspace)
            query_mask = prefilter_leaf(
                leaf.point_count,
                get_leaf(context.tree, start_leaf ^ min(step + 1, last)),
                probes.dims,
                valid,
                workspace,
            )
            while query_mask:
                lane = find_lowest_bit(query_mask)
                query_mask &= query_mask - 1
                state = load_state(workspace, lane, probes.get_query(first + lane)[0])
                slots, workspace.passed_slots[lane] = int(workspace.passed_slots[lane]), 0
                scratch = workspace.scratch[lane * scratch_size : (lane + 1) * scratch_size]
                state = scan_leaf(context, probes.get_box(state.query), collector, state, leaf, slots, scratch)
                save_state(workspace, lane, state, scale, 1 + margin)
        for lane in range(count):
            state = load_state(workspace, lane, probes.get_query(first + lane)[0])
            collector.finish_query(
                state, context.metric, workspace.scratch[lane * scratch_size : (lane + 1) * scratch_size]
            )
    return invalid_count


def initialize_tile(
    context: SearchContext,
    probes: PointProbes,
    first: int,
    scale: float,
    shrink_factor: float,
    workspace: ScanWorkspace,
) -> None:
    """The origin is the root box's nearest point to the first query, to keep norms and margins small."""
    root, probe_start = get_child_boxes(context.tree, 0, 0), probes.get_box(probes.get_query(first)[0]).low
    for axis in range(probes.dims):
        low = reduce_min(load(root.values, axis * LANES))
        high = reduce_max(load(root.values, root.high + axis * LANES))
        workspace.origin[axis] = min(high, max(low, probes.coordinates[probe_start + axis]))
    for lane in range(TILE_SIZE):
        probe_start, norm = probes.get_box(probes.get_query(first + lane)[0]).low, 0.0
        for axis in range(probes.dims):
            offset = (probes.coordinates[probe_start + axis] - workspace.origin[axis]) * scale
            workspace.factors[axis * TILE_SIZE + lane] = -2 * offset
            norm += offset * offset
        workspace.norms[lane] = norm * shrink_factor - 2.0**-100 if norm < _MAX_SQUARED_NORM else -INF
        workspace.passed_slots[lane] = 0


def save_state(workspace: ScanWorkspace, lane: int, state: SearchState, scale: float, grow_factor: float) -> None:
    fields = workspace.states[lane * _STATE_SIZE :]
    fields[0], fields[1], fields[2], fields[3], fields[4] = state[1:]
    # An exact score can underflow to zero where the scaled score does not.
    workspace.thresholds[lane] = (state.bound + 1e-318) * scale * scale * grow_factor - workspace.norms[lane]


def load_state(workspace: ScanWorkspace, lane: int, query: int) -> SearchState:
    fields = workspace.states[lane * _STATE_SIZE :]
    return SearchState(query, int(fields[0]), fields[1], fields[2], fields[3], fields[4])


def center_leaf(leaf: Leaf, dims: int, scale: float, shrink_factor: float, workspace: ScanWorkspace) -> None:
    for slot in range(0, leaf.point_count, LANES):
        norms = splat(0.0)
        for axis in range(dims):
            offsets = (load(leaf.points, axis * leaf.stride + slot) - splat(workspace.origin[axis])) * splat(scale)
            store(workspace.centered, axis * _STRIDE + slot, offsets)
            norms = multiply_add(offsets, offsets, norms)
        store(workspace.centered, dims * _STRIDE + slot, norms * splat(shrink_factor))


type VectorPair = tuple[Float32x16, Float32x16]
type VectorTriple = tuple[Float32x16, Float32x16, Float32x16]


def prefilter_leaf(count: int, next_leaf: Leaf, dims: int, valid: int, workspace: ScanWorkspace) -> int:
    """Record the points that pass each query's threshold. Return the mask of the queries with any."""
    centered, query_mask = workspace.centered, 0
    for slot in range(0, count, 2):  # two points per iteration hide the multiply-add latency
        other = min(slot + 1, count - 1)
        norm = splat_wide(centered[dims * _STRIDE + slot])
        other_norm = splat_wide(centered[dims * _STRIDE + other])
        first = second = third = norm, other_norm
        for axis in range(dims):
            prefetch(next_leaf.points, slot * dims + 2 * axis)
            values = splat_wide(centered[axis * _STRIDE + slot]), splat_wide(centered[axis * _STRIDE + other])
            first = accumulate_products(first, values, load_wide(workspace.factors, axis * TILE_SIZE))
            second = accumulate_products(second, values, load_wide(workspace.factors, axis * TILE_SIZE + WIDE_LANES))
            third = accumulate_products(third, values, load_wide(workspace.factors, axis * TILE_SIZE + 2 * WIDE_LANES))
        query_mask |= record_passing_lanes((first[0], second[0], third[0]), slot, valid, workspace)
        query_mask |= record_passing_lanes((first[1], second[1], third[1]), other, valid, workspace)
    return query_mask


def accumulate_products(sums: VectorPair, values: VectorPair, factors: Float32x16) -> VectorPair:
    return multiply_add(values[0], factors, sums[0]), multiply_add(values[1], factors, sums[1])


def record_passing_lanes(sums: VectorTriple, slot: int, valid: int, workspace: ScanWorkspace) -> int:
    query_mask = compare_not_gt(sums[0], load_wide(workspace.thresholds, 0))
    query_mask |= compare_not_gt(sums[1], load_wide(workspace.thresholds, WIDE_LANES)) << WIDE_LANES
    query_mask = remaining = valid & (
        query_mask | compare_not_gt(sums[2], load_wide(workspace.thresholds, 2 * WIDE_LANES)) << 2 * WIDE_LANES
    )
    while remaining:
        workspace.passed_slots[find_lowest_bit(remaining)] |= 1 << slot
        remaining &= remaining - 1
    return query_mask
