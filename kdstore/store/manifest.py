"""The file that lists the segments of a directory index. docs/format.md is the specification."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from ..errors import IndexFileError
from ..runtime.filesystem import retry_on_permission_error
from . import layout
from .arrays import Arrays
from .layout import BUILD_ID_BYTES, Header
from .snapshot import Segment

FILE_NAME = "kdstore.manifest"
MAGIC, VERSION = b"\x89KDSTDIR", 1
ID_DTYPE = np.dtype("<i8")
BUILD_ID_OFFSET, _BODY_OFFSET = 16, 16 + BUILD_ID_BYTES  # after the magic and the checksum
_DATA_FILE_NAME = re.compile(r"kdstore-[0-9a-f]{32}\.(?:h5|ids)")


def generate_file_name(suffix: str) -> str:
    """No name is used twice, so a name always refers to the same bytes."""
    return f"kdstore-{os.urandom(16).hex()}{suffix}"


def is_data_file_name(name: str) -> bool:
    return _DATA_FILE_NAME.fullmatch(name) is not None


class IdFile(NamedTuple):
    """A sorted file of some of a segment's deleted ids."""

    name: str
    length: int
    checksum: int


class SegmentEntry(NamedTuple):
    """What the manifest records of a segment, so that it can be pruned without being read."""

    name: str
    file_size: int
    build_id: str
    size: int
    id_range: tuple[int, int]
    box: bytes
    is_shard: bool  # a spatial partition of a build, which updates do not merge
    id_files: tuple[IdFile, ...] = ()  # longest first
    inline_deleted_ids: bytes = b""  # those in no id file yet, sorted

    @classmethod
    def from_arrays(cls, arrays: Arrays, *, is_shard: bool = False) -> SegmentEntry:
        """Return the entry for a finished segment file.

        Parameters
        ----------
        arrays : Arrays
            The open file, in the directory of the index.
        is_shard : bool
            Whether the segment is a spatial partition of a build.
        """
        segment, path, build_id = Segment(arrays), arrays.path, arrays.header.build_id
        assert isinstance(path, Path) and is_data_file_name(path.name)
        file_size, box = len(arrays.get_bytes()), segment.box.astype("<f8").tobytes()
        return cls(path.name, file_size, build_id, segment.size, segment.id_range, box, is_shard)

    @property
    def deleted_count(self) -> int:
        """The number of the segment's rows that are deleted."""
        return sum(file.length for file in self.id_files) + len(self.inline_deleted_ids) // ID_DTYPE.itemsize

    @property
    def file_names(self) -> list[str]:
        """The names of the segment file and of its id files."""
        return [self.name, *(file.name for file in self.id_files)]


class Manifest(NamedTuple):
    header: Header
    entries: Sequence[SegmentEntry]

    @classmethod
    def from_entries(cls, entries: Sequence[SegmentEntry], template: Header) -> Manifest:
        """Return a new version. `template` has the fields that `entries` do not determine, like `next_id`."""
        size = _count_live_rows(entries)
        header = dataclasses.replace(
            template,
            build_id=os.urandom(BUILD_ID_BYTES).hex(),
            size=size,
            runs=min(size, 1),
            id_type=layout.select_id_type(template.next_id),
            columns=[dataclasses.replace(column, masked=False, text_bytes=0) for column in template.columns],
            depth=layout.compute_depth(size, template.leaf_size),
            format=layout.FORMAT,
        )
        return cls(header, sorted(entries, key=lambda entry: -entry.size))

    def to_bytes(self) -> bytes:
        fields = {"version": VERSION, "header": self.header.to_dict(), "parts": self.entries}
        payload = bytes.fromhex(self.header.build_id) + msgpack.packb(fields)
        return MAGIC + _compute_checksum(payload) + payload

    @classmethod
    def from_bytes(cls, content: bytes, path: object) -> Manifest:
        try:
            if content[:BUILD_ID_OFFSET] != MAGIC + _compute_checksum(content[BUILD_ID_OFFSET:]):
                raise ValueError("the manifest fails its checksum")
            fields = msgpack.unpackb(content[_BODY_OFFSET:])
            if fields["version"] != VERSION or fields["header"]["format"] != layout.FORMAT:
                raise IndexFileError(f"{path} has a format that this kdstore cannot read; use a newer one")
            header = Header.from_dict(fields["header"])
            entries = [_parse_entry(values, header) for values in fields["parts"]]
            if header.size != (row_count := _count_live_rows(entries)) or not entries:
                raise ValueError(f"size is {header.size}, but {len(entries)} segments have {row_count} rows")
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise IndexFileError(f"{path} is damaged: {error}; rebuild or restore the index") from None
        return cls(header, entries)


def _compute_checksum(payload: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(payload).to_bytes(8, "little")


def _count_live_rows(entries: Sequence[SegmentEntry]) -> int:
    return sum(entry.size - entry.deleted_count for entry in entries)


def _parse_entry(values: list[Any], header: Header) -> SegmentEntry:
    name, file_size, build_id, size, (min_id, end_id), box, is_shard, id_files, inline_ids = values
    id_files = tuple(IdFile(*file) for file in id_files)
    entry = SegmentEntry(name, file_size, build_id, size, (min_id, end_id), box, is_shard, id_files, inline_ids)
    if not all(map(is_data_file_name, entry.file_names)):
        raise ValueError(f"the manifest lists {entry.file_names}, not only data files in its own directory")
    counts = (file_size, size, min_id, end_id, *(file.length for file in id_files))
    if not (
        all(type(count) is int and count >= 0 for count in counts)
        and type(box) is type(inline_ids) is bytes
        and (len(box), len(inline_ids) % ID_DTYPE.itemsize) == (16 * header.width, 0)
        and len(bytes.fromhex(build_id)) == BUILD_ID_BYTES
        and entry.deleted_count <= size <= end_id - min_id <= header.next_id - min_id
    ):
        raise ValueError(f"the entry of the segment {name} is invalid")
    return entry


def read_manifest(directory: Path) -> Manifest:
    path = directory / FILE_NAME
    return Manifest.from_bytes(retry_on_permission_error(path.read_bytes), path)


def read_build_id(directory: Path) -> str | None:
    """Return the build id of the current version in `directory`, or None if there is no manifest."""
    try:
        with retry_on_permission_error(lambda: open(directory / FILE_NAME, "rb", buffering=0)) as file:
            return file.read(_BODY_OFFSET)[BUILD_ID_OFFSET:].hex()
    except FileNotFoundError, NotADirectoryError:
        return None
