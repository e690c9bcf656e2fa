"""Opens the current version of a directory index.

Every file is mapped at once and read lazily. A map stays valid after its file is unlinked, so a reader keeps
its version whatever writers remove, and takes no lock.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from ..errors import IndexFileError
from . import file_reader, format1_shards, manifest
from .arrays import Arrays, FileArrays
from .layout import BUILD_ID_BYTES, Array, Header
from .manifest import ID_DTYPE, IdFile, Manifest, SegmentEntry
from .memory_map import MappedFile
from .snapshot import Segment, Snapshot, is_in_sorted


def _map_listed_file(path: Path, expected_size: int, signature: bytes = b"") -> MappedFile:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size != expected_size:
            reason = f"the file has {status.st_size:,} bytes, but {expected_size:,} in the manifest"
            raise _make_corruption_error(path, reason)
        return MappedFile(file, path, status, signature, file_reader.LABEL_END - BUILD_ID_BYTES)


def _make_corruption_error(path: Path, reason: str) -> IndexFileError:
    return IndexFileError(f"{path} is damaged: {reason}; rebuild or restore the index")


class SegmentArrays(FileArrays):
    """A segment file, whose header is parsed on first use."""

    def __init__(self, directory: Path, entry: SegmentEntry) -> None:
        self.path, self._entry = directory / entry.name, entry
        self._file = _map_listed_file(self.path, entry.file_size, bytes.fromhex(entry.build_id))

    @cached_property
    def _contents(self) -> file_reader.FileLayout:  # type: ignore[override]
        if not self._file.is_intact():
            raise _make_corruption_error(self.path, "the file is not the one that the manifest lists")
        try:
            layout = file_reader.read_file_layout(self._file.read_at, self._file.size, "")
        except IndexFileError:
            raise _make_corruption_error(self.path, "the header fails its checksum") from None
        if layout.header.size != self._entry.size:
            reason = f"the file has {layout.header.size:,} rows, but {self._entry.size:,} in the manifest"
            raise _make_corruption_error(self.path, reason)
        return layout

    @cached_property
    def header(self) -> Header:  # type: ignore[override]
        return self._contents.header

    @cached_property
    def offsets(self) -> dict[str, int]:  # type: ignore[override]
        return self._contents.offsets


class ManifestSegment(Segment):
    """A segment whose size, box and deleted ids come from its manifest entry."""

    def __init__(self, arrays: Arrays, entry: SegmentEntry) -> None:
        super().__init__(arrays)
        self.entry = entry
        self.size, self.id_range, self.deleted_count = entry.size, entry.id_range, entry.deleted_count

    @cached_property
    def box(self) -> Array:
        return np.frombuffer(self.entry.box, "<f8").reshape(2, -1)

    @cached_property
    def deleted_ids(self) -> Array:
        ids = np.concatenate(self.list_deleted_arrays())
        ids.sort(kind="stable")  # which merges sorted runs
        return ids

    def list_deleted_arrays(self, first_file: int = 0) -> list[Array]:
        """Return the deleted ids in the manifest and in each id file from `first_file` on, each sorted."""
        inline_ids = np.frombuffer(self.entry.inline_deleted_ids, ID_DTYPE)
        return [inline_ids, *map(self._read_id_file, self.entry.id_files[first_file:])]

    def _read_id_file(self, id_file: IdFile) -> Array:
        """Return the ids, after verifying their checksum."""
        raise NotImplementedError


class _MappedSegment(ManifestSegment):
    def __init__(self, directory: Path, entry: SegmentEntry) -> None:
        super().__init__(SegmentArrays(directory, entry), entry)
        self._directory = directory
        self._id_files = {
            id_file: _map_listed_file(directory / id_file.name, id_file.length * ID_DTYPE.itemsize)
            for id_file in entry.id_files
        }

    def _read_id_file(self, id_file: IdFile) -> Array:
        file = self._id_files[id_file]
        if not file.is_intact() or xxhash.xxh3_64_intdigest(file.sequential_map.data) != id_file.checksum:
            raise _make_corruption_error(self._directory / id_file.name, "the file fails its checksum")
        return file.sequential_map.view(ID_DTYPE)

    def is_deleted(self, ids: Array) -> Array:
        mask = is_in_sorted(ids, np.frombuffer(self.entry.inline_deleted_ids, ID_DTYPE))
        for id_file, file in self._id_files.items():
            if not file.is_intact():
                raise _make_corruption_error(self._directory / id_file.name, "the open file was truncated")
            mask |= is_in_sorted(ids, file.random_map.view(ID_DTYPE))
        return mask

    def close(self) -> None:
        super().close()
        vars(self).pop("_id_files", None)


class DirectorySnapshot(Snapshot):
    segments: Sequence[ManifestSegment]
    layout = "folder"

    def __init__(
        self, header: Header, segments: Sequence[ManifestSegment], path: Path | str, is_replaced: Callable[[], bool]
    ) -> None:
        super().__init__(header, segments, path)
        self._is_replaced = is_replaced

    def is_stale(self) -> bool:
        return self._is_replaced()

    @property
    def stored_bytes(self) -> int:
        entries = [segment.entry for segment in self.segments]
        id_count = sum(id_file.length for entry in entries for id_file in entry.id_files)
        return sum(entry.file_size for entry in entries) + id_count * ID_DTYPE.itemsize


def _map_directory(path: Path, version: Manifest) -> DirectorySnapshot:
    def is_replaced() -> bool:
        try:
            return manifest.read_build_id(path) != version.header.build_id
        except OSError:
            return True

    segments = [_MappedSegment(path, entry) for entry in version.entries]
    return DirectorySnapshot(version.header, segments, path, is_replaced)


def open_directory(path: Path) -> Snapshot:
    while True:
        try:
            version = manifest.read_manifest(path)
        except FileNotFoundError:
            if (path / format1_shards.MANIFEST_NAME).exists():
                return format1_shards.open_local(path)
            raise IndexFileError(f"{path} is a directory with no {manifest.FILE_NAME}, so not an index") from None
        try:
            return _map_directory(path, version)
        except (FileNotFoundError, PermissionError) as error:  # Windows denies a file that is being removed
            if manifest.read_build_id(path) != version.header.build_id:
                continue  # a writer has committed, and removed the files that it replaced
            if isinstance(error, PermissionError):
                raise
            raise IndexFileError(
                f"{path} is damaged: the file {Path(error.filename).name} is missing; "
                "restore that file, or copy the whole directory again while no update is running"
            ) from None
