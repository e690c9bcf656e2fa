"""One in-memory segment that replaces several small ones, or the few points that a view selects."""

from collections.abc import Sequence

import numpy as np

from ..inputs.chunks import Chunk
from ..loader.bulk_load import build_segment
from ..loader.options import BuildOptions, resolve_memory_budget
from ..store.layout import Array
from ..store.snapshot import Segment
from .view import SegmentView


def build_merged_view(views: Sequence[SegmentView]) -> SegmentView:
    """Copy the points and ids of `views`, without their columns."""
    header = views[0].segment.header
    ids, points = map(np.concatenate, zip(*map(_read_selected_points, views)))
    order = ids.argsort()
    chunk = Chunk(points.take(order, axis=0).astype(header.dtype, copy=False), None, ids[order])
    memory = resolve_memory_budget(None, points.nbytes)
    options = BuildOptions(memory, header.space, header.period, workers=1, check_extent=False)
    arrays = build_segment(None, [chunk], options)
    return SegmentView.from_segment(Segment(arrays), arrays.header)


def _read_selected_points(view: SegmentView) -> tuple[Array, Array]:
    header, slots = view.segment.header, view.get_mask().slots
    leaves = np.flatnonzero(slots) if len(slots) else np.arange(1 << header.depth)
    return view.segment.arrays.read_leaves(leaves, header.dims, slots)
