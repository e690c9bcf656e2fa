"""Reads the directories that `kdstore.dask` wrote in format 1, which is no longer written.

`manifest.h5` is an index of no points, whose metadata lists the shards in a directory `build-<32 hex>`.
A shard numbers its points from 0 in order of id, and its first column holds their ids.
"""

import dataclasses
import re
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import IndexFileError, StaleIndexError
from ..kernels.array_types import EMPTY_INT64
from ..kernels.id_mapping import MISSING
from . import manifest
from .arrays import Arrays, FileArrays, StoredArrays
from .columns import COLUMN_ARRAYS
from .id_map import IdMap
from .id_runs import Runs
from .layout import Array, Header, get_column_array_name
from .snapshot import Segment, Snapshot

MANIFEST_NAME = "manifest.h5"
type _Opener = Callable[[str], StoredArrays]  # takes a path relative to the directory
_ROUNDING_MARGIN = 2.0**-40  # of a unit vector, which the client and a worker may have rounded differently


class _ShardArrays(Arrays):
    """A shard with the whole index's ids, and without the column that holds them."""

    def __init__(self, file: StoredArrays, index_header: Header) -> None:
        header, offsets, self._file, self.path = file.header, file.offsets, file, file.path
        if header.format != 1 or [column.type for column in header.columns[:1]] != ["int64"]:
            raise self.make_corruption_error("the file is not a shard")
        self.header = dataclasses.replace(header, columns=header.columns[1:], next_id=index_header.next_id)
        self.offsets = offsets | {
            get_column_array_name(index, suffix): offsets.get(get_column_array_name(index + 1, suffix), 0)
            for index in range(len(header.columns))
            for suffix in COLUMN_ARRAYS
        }

    @property
    def stored_file(self) -> StoredArrays:
        return self._file

    def get_bytes(self, is_sequential: bool = False) -> Array:
        return self._file.get_bytes(is_sequential)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def get_signature_reader(self) -> Callable[[], bytes]:
        return self._file.get_signature_reader()

    def preload(self) -> None:
        self._file.preload()

    @cached_property
    def runs(self) -> Runs:
        return Runs(self._file.get_array(get_column_array_name(0, "values")), EMPTY_INT64, self.header.size)

    def read_leaves(self, leaves: Array, axis_count: int, slots: Array = EMPTY_INT64) -> tuple[Array, Array]:
        ids, points = super().read_leaves(leaves, axis_count, slots)
        _ShardIdMap(self).translate_ids(ids)
        return ids, points

    def close(self) -> None:
        self._file.close()
        for attribute in ("runs", "trees"):
            vars(self).pop(attribute, None)


class _ShardIdMap(IdMap):
    _arrays: _ShardArrays
    is_renumbered = True

    @property
    def column_runs(self) -> Runs:
        return self._arrays.stored_file.runs

    def to_stored_ids(self, ids: Array) -> Array:
        return self._arrays.runs.find_positions(ids)

    def translate_ids(self, ids: Array) -> None:
        if self._arrays.header.size:
            index_ids = self._arrays.runs.first_ids.take(ids, mode="clip")
            np.copyto(ids, index_ids, casting="unsafe", where=ids != MISSING)


class _ShardSegment(Segment):
    def __init__(self, listing: StoredArrays, opener: _Opener, header: Header, entry: dict[str, Any]) -> None:
        self._listing, self._opener, self._index_header, self.key_tables = listing, opener, header, {}
        if not re.fullmatch(r"[\w-]+", entry["name"]):
            raise ValueError(f"the shard {entry['name']!r} is outside the build directory")
        self._name = f"{_get_build_name(listing)}/{entry['name']}.h5"
        self.size, self.id_range = int(entry["count"]), (0, header.next_id)
        margins = np.array([[-_ROUNDING_MARGIN], [_ROUNDING_MARGIN]]) * (header.space != "euclidean")
        boxes = np.hstack([np.array(entry["box"]) + margins, entry["bounds"]])
        self.box = boxes[:, -header.width :].reshape(2, header.width)

    @cached_property
    def arrays(self) -> _ShardArrays:  # type: ignore[override]
        try:
            return _ShardArrays(self._opener(self._name), self._index_header)
        except FileNotFoundError as error:
            if self._listing.is_stale():
                raise StaleIndexError(f"{self._listing.path} has been rewritten; open it again") from None
            raise IndexFileError(f"{error.filename} is missing; restore it or build the index again") from None

    def create_id_map(self) -> IdMap:
        return _ShardIdMap(self.arrays)

    def close(self) -> None:
        if "arrays" in vars(self):
            super().close()


class ShardedSnapshot(Snapshot):
    layout = "folder"

    def __init__(
        self, directory: Path | str, listing: StoredArrays, opener: _Opener, has_manifest: Callable[[], bool]
    ) -> None:
        self._listing, self._has_manifest = listing, has_manifest
        metadata = listing.header.metadata
        try:
            entries = sorted(metadata["shards"], key=lambda entry: -entry["count"])
            size, next_id = sum(entry["count"] for entry in entries), int(metadata["starts"][-1])
            header = dataclasses.replace(
                listing.header, size=size, next_id=next_id, skipped=next_id - size, metadata=metadata["metadata"]
            )
            nonempty = [entry for entry in entries if entry["count"]] or [entries[0]]
            super().__init__(header, [_ShardSegment(listing, opener, header, entry) for entry in nonempty], directory)
        except KeyError, IndexError, TypeError, ValueError:
            raise IndexFileError(f"{directory} has no {manifest.FILE_NAME}, so it is not an index") from None

    def is_stale(self) -> bool:
        return self._listing.is_stale() or self._has_manifest()

    def close(self) -> None:
        super().close()
        self._listing.close()


def open_local(directory: Path) -> ShardedSnapshot:
    has_manifest = (directory / manifest.FILE_NAME).exists
    return ShardedSnapshot(
        directory, FileArrays(directory / MANIFEST_NAME), lambda name: FileArrays(directory / name), has_manifest
    )


def _get_build_name(listing: StoredArrays) -> str:
    metadata = listing.header.metadata
    if metadata["kdstore.dask"] != 1 or not re.fullmatch("build-[0-9a-f]{32}", metadata["build"]):
        raise ValueError("the metadata is not a list of shards")
    return str(metadata["build"])


def find_build_directory(directory: Path) -> Path | None:
    """Return the directory of the shards, if `directory` holds such an index."""
    try:
        return directory / _get_build_name(FileArrays(directory / MANIFEST_NAME))
    except OSError, IndexFileError, KeyError, TypeError, ValueError:
        return None


def remove_shards(directory: Path) -> None:
    """Call this once a manifest has replaced them. On Windows, a later write removes any still in use."""
    if build := find_build_directory(directory):
        shutil.rmtree(build, ignore_errors=True)
        if not build.exists():
            (directory / MANIFEST_NAME).unlink()
