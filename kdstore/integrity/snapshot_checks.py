"""Verifies a whole index: each segment's file, the manifest, the uniqueness of ids, and the key index."""

import numpy as np

from ..errors import IndexFileError
from ..loader.options import resolve_memory_budget
from ..loader.segment_scan import group_overlapping_segments
from ..runtime.progress import Progress
from ..store import key_index
from ..store.columns import map_column
from ..store.directory_reader import DirectorySnapshot, ManifestSegment
from ..store.id_spool import merge_runs
from ..store.layout import Header
from ..store.snapshot import Segment, Snapshot
from .file_checks import verify_file

_LEAVES_PER_BATCH = 1 << 12


def verify_snapshot(snapshot: Snapshot, progress: Progress | None) -> None:
    for segment in snapshot.segments:
        assert segment.arrays.stored_file is not None
        verify_file(segment.arrays.stored_file, progress)
    if isinstance(snapshot, DirectorySnapshot):
        for listed_segment in snapshot.segments:
            _check_manifest_entry(listed_segment, snapshot.header)
        for group in group_overlapping_segments(snapshot.segments):
            runs = merge_runs([segment.arrays.runs for segment in group], None, resolve_memory_budget(None))
            if runs.id_count != sum(segment.size for segment in group):
                raise IndexFileError(f"{snapshot.path} is damaged: two segments share an id; rebuild the index")
    for segment in snapshot.segments if snapshot.header.key is not None else ():
        _check_keys(snapshot, segment)


def _get_schema(header: Header) -> tuple[object, ...]:
    columns = [(column.name, column.type, column.timezone) for column in header.columns]
    return header.dims, header.dtype, header.space, header.period, header.key, columns


def _check_manifest_entry(expected: ManifestSegment, index_header: Header) -> None:
    arrays, actual, deleted_ids = expected.arrays, Segment(expected.arrays), expected.deleted_ids
    if (
        _get_schema(arrays.header) != _get_schema(index_header)
        or actual.id_range != expected.id_range
        or (actual.box != expected.box).any()
    ):
        raise arrays.make_corruption_error("the schema, id range or bounding box differs from the manifest")
    if (np.diff(deleted_ids) <= 0).any() or (arrays.runs.find_positions(deleted_ids) < 0).any():
        raise arrays.make_corruption_error("the manifest has a tombstone that is duplicated or has no row")


def _check_keys(snapshot: Snapshot, segment: Segment) -> None:
    """Each live point's key must resolve to that point, which also proves that keys are unique."""
    arrays, leaf_count, row = segment.arrays, 1 << segment.arrays.header.depth, 0
    keys = map_column(arrays, str(snapshot.header.key), is_sequential=True)
    for start in range(0, leaf_count, _LEAVES_PER_BATCH):
        ids = arrays.read_leaves(np.arange(start, min(start + _LEAVES_PER_BATCH, leaf_count)), 0)[0]
        found_ids = key_index.find_ids(snapshot, keys.slice_rows(row, row + len(ids)))
        if ((found_ids != ids) & ~segment.is_deleted(ids)).any():
            raise arrays.make_corruption_error("'key_entries' does not map each key to its point")
        row += len(ids)
