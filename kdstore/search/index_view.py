"""The segments of one snapshot, and the points in them that meet some conditions."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..kernels.array_types import EMPTY_INT64
from ..store.arrays import Arrays
from ..store.layout import Array
from ..store.snapshot import Snapshot
from .view import Conditions, SegmentView

if TYPE_CHECKING:
    from .segment_bvh import SegmentBVH

_MAX_UNPRUNED_SEGMENTS = 16
_MAX_MERGED_COORDINATES = 1 << 20  # which take about 50 ms to build into a tree
_CALL_COST = 40  # in queries of a batch, each of which costs about as much as building one point


class SnapshotReader:
    """The state that all views of one snapshot share. Segment 0 is the largest."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.header, self.segments = snapshot, snapshot.header, snapshot.segments
        self.open_views = {0: SegmentView.from_segment(self.segments[0], self.header)}
        self.first_arrays = self.segments[0].arrays
        self.read_sets: dict[int, set[Arrays]] = {}  # the files that each running call must check afterwards
        self.recent_segments: Sequence[int] = ()  # of the last search on any thread; a hint for lookups
        self.segment_by_id: Array | None = None  # built once lookup misses have cost as much
        self.lookup_miss_count = 0
        self._merged_view: SegmentView | None = None
        self._unmerged_cost = 0  # of the searches that the merged segment would have saved

    def get_live_view(self, segment_index: int) -> SegmentView:
        """Return the view of a segment's points that are not deleted."""
        view = self.open_views.get(segment_index) or self.open_views.setdefault(
            segment_index, SegmentView.from_segment(self.segments[segment_index], self.header)
        )
        self.record_read(view.segment.arrays)
        return view

    def record_read(self, arrays: Arrays) -> None:
        """Add `arrays` to every read set: a worker thread does not know which one is its call's."""
        for read_set in self.read_sets.copy().values():
            read_set.add(arrays)

    @cached_property
    def bvh(self) -> SegmentBVH:
        from .segment_bvh import SegmentBVH

        return SegmentBVH(self.segments)

    @cached_property
    def searches_all_segments(self) -> bool:
        """Whether the other segments are few, and small or inside the largest, as updates leave them.

        Their boxes then prune little, so every query searches the largest and then each of the others.
        """
        if len(self.segments) > _MAX_UNPRUNED_SEGMENTS:
            return False
        largest, *others = self.segments
        centers = (segment.box.mean(axis=0) for segment in others if 4 * segment.size > largest.size)
        return all(((largest.box[0] <= center) & (center <= largest.box[1])).all() for center in centers)

    @cached_property
    def first_merged_segment(self) -> int:
        """The segments from this index on are small enough to merge in memory."""
        suffix_sizes = np.cumsum([segment.size for segment in self.segments[::-1]])
        return max(1, int(np.count_nonzero(suffix_sizes > _MAX_MERGED_COORDINATES // self.header.width)))

    def get_merged_view(self, query_count: int) -> SegmentView | None:
        """Return those segments as one, once searching them separately has cost as much as merging."""
        if self._merged_view is None:
            indices = range(self.first_merged_segment, len(self.segments))
            self._unmerged_cost += (len(indices) - 1) * (query_count + _CALL_COST)
            if self._unmerged_cost > 1000 * _CALL_COST + sum(self.segments[index].size for index in indices):
                from .merged_segment import build_merged_view

                self.snapshot.check_unchanged()
                merged_view = build_merged_view([self.get_live_view(index) for index in indices])
                self.snapshot.check_unchanged()
                self._merged_view = merged_view
        return self._merged_view


class IndexView:
    """A `SegmentView` of each segment, created on first use."""

    __slots__ = ("_parent", "_views", "conditions", "first_view", "reader")

    def __init__(self, reader: SnapshotReader, conditions: Conditions = (), parent: IndexView | None = None) -> None:
        """`conditions` are added to those of `parent`."""
        self.reader, self._parent = reader, parent
        self.conditions: Conditions = conditions if parent is None else parent.conditions + conditions
        # The largest segment also converts and validates a search's arguments for all the others.
        parent_view = reader.open_views[0] if parent is None else parent.first_view
        self.first_view: SegmentView = parent_view.add_conditions(conditions)
        self._views = {0: self.first_view}

    def add_conditions(self, conditions: Conditions) -> IndexView:
        return IndexView(self.reader, conditions, self)

    def add_conditions_from(self, first_view: SegmentView) -> IndexView:
        """Add the conditions that a search's `where` has added to `first_view`."""
        if first_view is self.first_view:
            return self
        return self.add_conditions(first_view.conditions[len(self.first_view.conditions) :])

    def get_view(self, segment_index: int) -> SegmentView:
        """Raises StaleIndexError if the segment's file has been overwritten."""
        view = self._views.get(segment_index) or self._create_view(segment_index)
        view.segment.arrays.check_unchanged()
        if segment_index and self.reader.read_sets:  # every read set starts with segment 0
            self.reader.record_read(view.segment.arrays)
        return view

    def _create_view(self, segment_index: int) -> SegmentView:
        lineage = [self]  # and each ancestor that lacks the view too
        while (parent := lineage[-1]._parent) is not None and segment_index not in parent._views:
            lineage.append(parent)
        view, applied_count = self.reader.get_live_view(segment_index), 0
        if parent is not None:
            view, applied_count = parent._views[segment_index], len(parent.conditions)
        for index_view in reversed(lineage):
            view = view.add_conditions(index_view.conditions[applied_count:])
            view, applied_count = (index_view._views.setdefault(segment_index, view), len(index_view.conditions))
        return view

    def iter_views(self) -> Iterator[SegmentView]:
        return map(self.get_view, range(len(self.reader.segments)))

    @property
    def size(self) -> int:
        return sum(view.size for view in self.iter_views()) if self.conditions else self.reader.header.size

    def read_ids(self) -> Array:
        """Return the ids in ascending order."""
        return merge_sorted_ids([view.read_ids() for view in self.iter_views()])


def merge_sorted_ids(runs: list[Array]) -> Array:
    if len(runs) == 1:
        return runs[0]
    ids = np.concatenate([EMPTY_INT64, *runs])
    ids.sort(kind="stable")  # Timsort, which merges sorted runs
    return ids
