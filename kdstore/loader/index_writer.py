"""Updates an index: a file by rewriting it, and a directory by writing new segments and tombstones."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import override

import numpy as np

from .. import spaces
from ..inputs.chunks import Chunk
from ..kernels.array_types import EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..results import UpdateReport
from ..runtime import filesystem
from ..store import atomic_file, key_index, manifest
from ..store.arrays import Arrays
from ..store.columns import Values
from ..store.directory_reader import DirectorySnapshot
from ..store.id_spool import CHUNK_LENGTH, IdSpool, iter_ids
from ..store.layout import Array, Header
from ..store.manifest import SegmentEntry
from ..store.open_index import open_snapshot
from ..store.snapshot import Segment, Snapshot
from ..store.transaction import Transaction, begin_build, begin_update
from ..type_aliases import PathLike
from . import merge_policy, staging
from .bulk_load import build_segment
from .options import BuildOptions, inherit_schema
from .segment_merger import iter_newly_deleted_ids, make_conflict_error, reserve_scan_memory, verify_source_checksums
from .segment_scan import iter_live_rows
from .staging import AddedRows, StagedRows


@contextlib.contextmanager
def open_writer(path: PathLike) -> Iterator[IndexWriter]:
    """Acquire the index's write lock, and yield a writer for its current snapshot."""
    with contextlib.ExitStack() as cleanup:
        if not os.path.isdir(path):
            atomic_file.check_writable(Path(path))
            cleanup.enter_context(atomic_file.hold_write_lock(path))
            yield FileWriter(open_snapshot(path), cleanup)
            return
        if (manifest_path := Path(path, manifest.FILE_NAME)).exists():
            atomic_file.check_writable(manifest_path)
        transaction = cleanup.enter_context(begin_update(path))
        yield DirectoryWriter(open_snapshot(path), cleanup, transaction)


class IndexWriter:
    """Commits at most one change to `snapshot`."""

    def __init__(self, snapshot: Snapshot, cleanup: contextlib.ExitStack) -> None:
        assert snapshot.path is not None
        self.snapshot, self._path, self._cleanup = snapshot, snapshot.path, cleanup
        target = Path(snapshot.path).resolve()
        self.scratch_directory = target if snapshot.layout == "folder" else target.parent
        cleanup.callback(snapshot.close)

    def update(self, deleted_ids: Array, added: AddedRows | None, options: BuildOptions) -> UpdateReport:
        """`deleted_ids` are ascending ids of live points."""
        staged = self._stage_rows(added, _make_segment_options(options))
        removed_ids = self._add_replaced_ids(deleted_ids, staged.keys, options.memory)
        if not len(removed_ids) and staged.header.next_id == self.snapshot.header.next_id:
            return UpdateReport(EMPTY_INT64)
        added_ids = self._collect_ids(staged.id_chunks, options.memory)
        self._commit_update(removed_ids, staged, inherit_schema(options, staged.header))
        replaced_count = len(removed_ids) - len(deleted_ids)
        return UpdateReport(added_ids, len(deleted_ids), replaced_count, staged.header.skipped)

    def compact(self, options: BuildOptions) -> None:
        """Merge all segments into one without tombstones, which a file already is."""

    def _create_staging_path(self) -> Path:
        raise NotImplementedError

    def _commit_update(self, removed_ids: Array, staged: StagedRows, options: BuildOptions) -> None:
        raise NotImplementedError

    def _stage_rows(self, added: AddedRows | None, options: BuildOptions) -> StagedRows:
        if added is None:
            return staging.stage_no_rows(self.snapshot.header)
        if added.fits_in_memory(options.memory):
            return staging.stage_in_memory(added, options, self.scratch_directory)
        staged = staging.stage_in_file(added, options, self._create_staging_path())
        assert staged.segment_arrays is not None
        self._cleanup.callback(staged.segment_arrays.close)
        return staged

    def _add_replaced_ids(self, deleted_ids: Array, keys: Values | None, memory: int) -> Array:
        """Return the ascending union of `deleted_ids` and the ids of the live points that have `keys`."""
        if keys is None:
            return deleted_ids
        spool = IdSpool(self.scratch_directory, memory).extend([deleted_ids])
        for start in range(0, keys.length, CHUNK_LENGTH):
            ids = key_index.find_ids(self.snapshot, keys.slice_rows(start, start + CHUNK_LENGTH))
            spool.append(ids[ids != MISSING])
        return spool.to_sorted_unique()

    def _collect_ids(self, id_chunks: Iterable[Array], memory: int) -> Array:
        return IdSpool(self.scratch_directory, memory).extend(id_chunks).to_array()

    def _iter_merged_rows(
        self,
        segments: Sequence[Segment],
        removed_ids: Array,
        added: Iterable[Chunk],
        header: Header,
        options: BuildOptions,
    ) -> Iterator[Chunk]:
        """Return the live rows of `segments`, then `added`, then a chunk that carries `header.next_id`."""
        verify_source_checksums(segments, options.progress)
        rows = iter_live_rows(segments, header.next_id, self.scratch_directory, options.memory, removed_ids)
        return itertools.chain(rows, added, [staging.make_empty_chunk(header)])


class FileWriter(IndexWriter):
    @override
    def update(self, deleted_ids: Array, added: AddedRows | None, options: BuildOptions) -> UpdateReport:
        header = self.snapshot.header
        if added is None or added.row_count == 0 or header.key is not None:
            return super().update(deleted_ids, added, options)
        # Rows without keys replace nothing, so they stream into the rewrite without staging.
        with contextlib.closing(self._rewrite_file(deleted_ids, added, header, options)) as file:
            added_ids = self._collect_ids(iter_ids(file.runs, header.size - len(deleted_ids)), options.memory)
            return UpdateReport(added_ids, len(deleted_ids), 0, file.header.skipped)

    @override
    def _create_staging_path(self) -> Path:
        path = atomic_file.generate_temporary_path(self._path)
        self._cleanup.callback(_try_unlink, path)
        return path

    @override
    def _commit_update(self, removed_ids: Array, staged: StagedRows, options: BuildOptions) -> None:
        options = dataclasses.replace(options, skipped_count=staged.header.skipped)
        self._rewrite_file(removed_ids, staged.chunks, staged.header, options).close()

    def _rewrite_file(
        self, removed_ids: Array, added: Iterable[Chunk], header: Header, options: BuildOptions
    ) -> Arrays:
        rows = self._iter_merged_rows(self.snapshot.segments, removed_ids, added, header, options)
        options = reserve_scan_memory(options)
        return build_segment(self._path, rows, options, overwrite=True, precondition=self._release_snapshot)

    def _release_snapshot(self) -> None:
        self.snapshot.check_unchanged()
        if self.snapshot.is_stale():  # replaced without the lock, as by `mv`
            raise make_conflict_error(self.snapshot)
        self.snapshot.close()  # Windows cannot replace a mapped file


def _try_unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # the next write to the index retries
        filesystem.retry_on_permission_error(path.unlink)


class DirectoryWriter(IndexWriter):
    def __init__(self, snapshot: Snapshot, cleanup: contextlib.ExitStack, transaction: Transaction) -> None:
        super().__init__(snapshot, cleanup)
        self._transaction = transaction

    @override
    def compact(self, options: BuildOptions) -> None:
        header, segments = self.snapshot.header, self.snapshot.segments
        if len(segments) > 1 or segments[0].deleted_count or not isinstance(self.snapshot, DirectorySnapshot):
            self._commit([self._merge_segments(segments, EMPTY_INT64, (), header, options)], header)

    @override
    def _create_staging_path(self) -> Path:
        return self._transaction.generate_file_path(".h5")

    @override
    def _commit_update(self, removed_ids: Array, staged: StagedRows, options: BuildOptions) -> None:
        snapshot, header = self.snapshot, staged.header
        has_same_types = [c.type for c in header.columns] == [c.type for c in snapshot.header.columns]
        if isinstance(snapshot, DirectorySnapshot) and has_same_types:
            entries = self._apply_merge_policy(snapshot, removed_ids, staged, options)
        else:  # format 1 has no manifest to extend, or every segment needs the new type of an untyped column
            entries = [self._merge_segments(snapshot.segments, removed_ids, staged.chunks, header, options)]
        changed_fields = ("columns", "coordinate_units", "next_id", "skipped")
        changes = {name: getattr(header, name) for name in changed_fields}
        self._commit(entries, dataclasses.replace(snapshot.header, **changes))

    def _apply_merge_policy(
        self, snapshot: DirectorySnapshot, removed_ids: Array, staged: StagedRows, options: BuildOptions
    ) -> list[SegmentEntry]:
        """Write the new files, and return the manifest's entries. Shards are never merged with others."""
        header, added_count, live_counts = staged.header, staged.header.size, {}
        for segment in snapshot.segments:
            removed_count = segment.deleted_count + sum(map(len, iter_newly_deleted_ids(segment, removed_ids)))
            if removed_count < segment.size:
                live_counts[segment] = segment.size - removed_count
        shards = [segment for segment in live_counts if segment.entry.is_shard]
        mergeable = [segment for segment in live_counts if not segment.entry.is_shard]
        mergeable.sort(key=lambda segment: segment.id_range)
        merge_start = merge_policy.find_merge_start(
            [segment.size for segment in mergeable], [live_counts[segment] for segment in mergeable], added_count
        )
        entries, segment_count = [], len(snapshot.segments)
        for segment in (*shards, *mergeable[:merge_start]):
            if merge_policy.needs_compaction(segment.size, live_counts[segment]):
                entry = self._merge_segments([segment], removed_ids, (), header, options)
                entry = entry._replace(is_shard=segment.entry.is_shard)
            else:
                ids = self._collect_ids(iter_newly_deleted_ids(segment, removed_ids), options.memory)
                entry = merge_policy.add_tombstones(self._transaction, segment, ids, segment_count, options.memory)
            entries.append(entry)
        merged = mergeable[merge_start:]
        if staged.segment_arrays and added_count and not merged:
            entries.append(SegmentEntry.from_arrays(staged.segment_arrays))
        elif merged or added_count or not entries:  # a manifest lists at least one segment
            entries.append(self._merge_segments(merged, removed_ids, staged.chunks, header, options))
        return entries

    def _merge_segments(
        self,
        segments: Sequence[Segment],
        removed_ids: Array,
        added: Iterable[Chunk],
        header: Header,
        options: BuildOptions,
    ) -> SegmentEntry:
        rows = self._iter_merged_rows(segments, removed_ids, added, header, options)
        return _write_segment(self._transaction, rows, reserve_scan_memory(options))[0]

    def _commit(self, entries: Sequence[SegmentEntry], template: Header) -> None:
        self.snapshot.check_unchanged()
        commit_segments(self._transaction, entries, template)


def _make_segment_options(options: BuildOptions) -> BuildOptions:
    """Metadata and the extent check belong to the whole index, not to one of its segments."""
    return dataclasses.replace(options, metadata=None, check_extent=False)


def _write_segment(
    transaction: Transaction, chunks: Iterable[Chunk], options: BuildOptions
) -> tuple[SegmentEntry, Header]:
    file = build_segment(transaction.generate_file_path(".h5"), chunks, _make_segment_options(options))
    with contextlib.closing(file):
        return SegmentEntry.from_arrays(file), file.header


def commit_segments(transaction: Transaction, entries: Sequence[SegmentEntry], template: Header) -> None:
    """Check the extent of the whole index, and commit its manifest."""
    boxes = np.frombuffer(b"".join(entry.box for entry in entries)).reshape(-1, 2, template.width)
    lows, highs = boxes[..., : template.tree_dims].swapaxes(0, 1)
    spaces.check_extent(lows.min(axis=0), highs.max(axis=0))
    transaction.commit(entries, template)


def build_directory(path: PathLike, chunks: Iterable[Chunk], options: BuildOptions, *, overwrite: bool) -> Snapshot:
    with begin_build(path, overwrite=overwrite) as transaction:
        entry, header = _write_segment(transaction, chunks, options)
        commit_segments(transaction, [entry], dataclasses.replace(header, metadata=options.metadata))
        return open_snapshot(path)  # under the lock, so that it is this version
