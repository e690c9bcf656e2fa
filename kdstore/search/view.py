"""The points of one segment that meet some conditions, of which the first may be the tombstone filter.

Each search evaluates the conditions as predicates, on the rows that it reaches. Once that has cost, or is
about to cost, as much as evaluating every row, the view does so and caches the outcome as a mask.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_BYTES, EMPTY_INT64
from ..kernels.search.filtering import RowFilter, RowMask, Tombstones, apply_predicates
from ..kernels.search.traversal import SearchContext
from ..runtime import threads
from ..store.layout import FANOUT, Array, Header, reduce_children
from ..store.snapshot import Segment
from .predicates import NO_PREDICATES, NO_TOMBSTONES, iter_predicate_arrays, make_tombstones, pack_predicates
from .segment_reader import SegmentReader

if TYPE_CHECKING:
    from ..inputs.conditions import Condition

ROWS_PER_LEAF = 32  # typically
_UNFILTERED = RowFilter(RowMask(EMPTY_INT64, EMPTY_BYTES, EMPTY_INT64), NO_PREDICATES)
_LEAVES_PER_QUERY = 8  # a filtered search seldom scans fewer
_LEAVES_PER_STEP = 1 << 14


class Subset(NamedTuple):
    ids: Array  # of which a segment may hold only some


class TombstoneFilter:
    """The condition that a point of `segment` has not been deleted."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment

    @cached_property
    def tombstones(self) -> Tombstones:
        return make_tombstones(self.segment.deleted_ids)


type Conditions = tuple[Condition | Subset | TombstoneFilter, ...]


class SegmentView:
    __slots__ = (
        "_filter",
        "_mask_cost",
        "_parent",
        "_scanned_leaves",
        "cached_context",
        "conditions",
        "materialized_view",
        "segment",
    )

    def __init__(self, segment: SegmentReader, conditions: Conditions = (), parent: SegmentView | None = None) -> None:
        """`conditions` includes those of `parent`."""
        self.segment, self.conditions, self._parent = segment, conditions, parent
        self.cached_context: SearchContext | None = None  # set by the executor, for `single_query`
        self.materialized_view: SegmentView | None = None  # a copy of its points, made for a large batch
        self._filter: RowFilter | None = None if conditions else _UNFILTERED
        self._scanned_leaves = 0.0  # by searches that evaluated predicates
        self._mask_cost = 1 << segment.header.depth  # in scanned leaves

    @classmethod
    def from_segment(cls, segment: Segment, index_header: Header) -> SegmentView:
        """Return the view of the points that are not deleted."""
        conditions = (TombstoneFilter(segment),) if segment.deleted_count else ()
        view = cls(SegmentReader(segment, index_header), conditions)
        view._mask_cost = view._mask_cost // 8 + segment.deleted_count // 2  # this mask reads no rows
        return view

    def add_conditions(self, conditions: Conditions) -> SegmentView:
        return SegmentView(self.segment, self.conditions + conditions, self) if conditions else self

    def get_filter(self, query_count: int = 1, per_query_conditions: Sequence[Condition] = ()) -> RowFilter:
        """Return the filter for the next `query_count` queries."""
        row_filter = self._filter
        if row_filter is not None and row_filter.predicates is NO_PREDICATES and not per_query_conditions:
            return row_filter
        if self._is_worth_masking(query_count):
            self.get_mask()
        elif row_filter is not None and not per_query_conditions:
            return row_filter
        mask, unmasked_conditions = self._find_inherited_mask(query_count)
        tombstone_filter, subsets, comparisons = _split_conditions(unmasked_conditions)
        if subsets:
            mask, tombstone_filter, comparisons = self.get_mask(), None, []
        comparisons += per_query_conditions
        tombstones = tombstone_filter.tombstones if tombstone_filter else NO_TOMBSTONES
        row_filter = RowFilter(mask, pack_predicates(self.segment, comparisons, tombstones))
        if not per_query_conditions:
            self._filter = row_filter
        return row_filter

    def add_scan_cost(self, leaf_count: float) -> None:
        """Record that a search has evaluated predicates in `leaf_count` leaves."""
        view: SegmentView | None = self
        while view is not None:
            view._scanned_leaves += leaf_count
            view = view._parent

    @property
    def is_mask_due(self) -> bool:
        return self._is_worth_masking(1)

    def _is_worth_masking(self, query_count: int) -> bool:
        """Whether past searches and the next `query_count` cost as much as computing the mask."""
        cost = self._scanned_leaves + (query_count - 1) * _LEAVES_PER_QUERY
        return cost >= self._mask_cost * self.segment.arrays.prefetcher.scan_cost_factor

    @property
    def has_unmasked_tombstones(self) -> bool:
        """Whether the tombstone filter is the only condition, and is still evaluated as a predicate."""
        return self._get_sole_tombstone_filter() is not None and self._get_cached_mask() is None

    def run_count[Count: (int, Array)](self, count_points: Callable[[SegmentView], Count]) -> Count:
        """Return `count_points(self)`. Predicates make a count scan every hit, so a mask may be cheaper."""
        if self.conditions and self.has_unmasked_tombstones:
            self.add_scan_cost(float(np.sum(count_points(SegmentView(self.segment)))) / ROWS_PER_LEAF)
        return count_points(self)

    def _get_sole_tombstone_filter(self) -> TombstoneFilter | None:
        conditions = self.conditions
        return conditions[0] if len(conditions) == 1 and isinstance(conditions[0], TombstoneFilter) else None

    def _get_cached_mask(self) -> RowMask | None:
        row_filter = self._filter
        return row_filter.mask if row_filter is not None and row_filter.predicates is NO_PREDICATES else None

    def _find_inherited_mask(self, query_count: int) -> tuple[RowMask, Conditions]:
        """Return the narrowest mask of this view or an ancestor, and the conditions that it lacks."""
        view: SegmentView | None = self
        while view is not None and view.conditions:
            if view is not self and view._is_worth_masking(query_count):
                view.get_mask()
            if (row_filter := view._filter) is not None and row_filter.predicates is NO_PREDICATES:
                return row_filter.mask, self.conditions[len(view.conditions) :]
            view = view._parent
        return _UNFILTERED.mask, self.conditions

    def get_mask(self) -> RowMask:
        """Return the mask of all the conditions, computing it on first use."""
        if (mask := self._get_cached_mask()) is None:
            self._filter = RowFilter(mask := self._compute_mask(), NO_PREDICATES)
        return mask

    def _compute_mask(self) -> RowMask:
        arrays, header, parent = self.segment.arrays, self.segment.header, self._parent
        if parent is not None and parent.conditions and (parent_mask := parent._get_cached_mask()):
            slots, conditions = parent_mask.slots.copy(), self.conditions[len(parent.conditions) :]
        else:
            slots, conditions = np.full(1 << header.depth, -1), self.conditions
        tombstone_filter, subsets, comparisons = _split_conditions(conditions)
        if tombstone_filter:  # the root view computes that mask, once
            root = self
            while root._parent is not None:
                root = root._parent
            if root is self:
                slots &= ~self._mark_ids(tombstone_filter.segment.deleted_ids)
            else:
                slots &= root.get_mask().slots
        for subset in subsets:
            slots &= self._mark_ids(subset.ids)
        if comparisons or not subsets:  # the kernel also clears the unused slots, which no subset sets
            arrays.prefetcher.fetch_arrays(iter_predicate_arrays(header, comparisons))
            tree = arrays.resident.trees[arrays.is_sequential(int(np.count_nonzero(slots)))]
            arguments = (tree, pack_predicates(self.segment, comparisons), slots)
            threads.run_kernel_in_slices(get_kernel(apply_predicates), arguments, header.count_nodes(1), 1, 256)
        counts = np.bitwise_count(slots).astype(np.int64)
        children = np.packbits(reduce_by_record(header, counts > 0, np.logical_or), axis=1, bitorder="little")
        return RowMask(slots, children.reshape(-1), np.concatenate([[0], np.cumsum(counts)]))

    def _mark_ids(self, ids: Array) -> Array:
        """Return, for each leaf, a bitmap of the slots that hold `ids`."""
        id_map, slots = self.segment.id_map, np.zeros(1 << self.segment.header.depth, np.int64)
        entries, absent_count = id_map.find_entries(ids)
        leaf_slots = id_map.find_leaf_slots(entries[entries >= 0] if absent_count else entries)
        np.bitwise_or.at(slots, leaf_slots >> 6, 1 << (leaf_slots & 63))
        return slots

    @property
    def size(self) -> int:
        if tombstone_filter := self._get_sole_tombstone_filter():
            return tombstone_filter.segment.size - tombstone_filter.segment.deleted_count
        return int(self.get_mask().prefix_counts[-1]) if self.conditions else self.segment.header.size

    def read_ids(self) -> Array:
        """Return the ids in ascending order."""
        tombstone_filter, runs = self._get_sole_tombstone_filter(), self.segment.arrays.runs
        if self.conditions and not tombstone_filter:
            ids = self.read_leaf_ids(np.flatnonzero(self.get_mask().slots))
            ids.sort()
            return ids
        ids = runs.get_ids(0, runs.id_count)
        if tombstone_filter:
            return np.delete(ids, runs.find_positions(tombstone_filter.segment.deleted_ids))
        return ids

    def read_leaf_ids(self, leaves: Array) -> Array:
        arrays, slots = self.segment.arrays, self.get_mask().slots
        chunks = (leaves[start : start + _LEAVES_PER_STEP] for start in range(0, len(leaves), _LEAVES_PER_STEP))
        return np.concatenate([EMPTY_INT64, *(arrays.read_leaves(chunk, 0, slots)[0].copy() for chunk in chunks)])


def _split_conditions(conditions: Conditions) -> tuple[TombstoneFilter | None, list[Subset], list[Condition]]:
    tombstone_filter, subsets, comparisons = None, [], []
    for condition in conditions:
        if isinstance(condition, TombstoneFilter):
            tombstone_filter = condition
        elif isinstance(condition, Subset):
            subsets.append(condition)
        else:
            comparisons.append(condition)
    return tombstone_filter, subsets, comparisons


def reduce_by_record(header: Header, leaf_values: Array, operation: np.ufunc) -> Array:
    """Reduce one value per leaf to one per child of every record."""
    levels, values = [], leaf_values
    for _ in range(header.height):
        padding = np.zeros(-len(values) % FANOUT, values.dtype)
        levels.append(np.append(values, padding).reshape(-1, FANOUT))
        values = reduce_children(operation, levels[-1])
    return np.concatenate(levels[::-1])
