"""Reads an index file without HDF5: the label locates the metadata, which locates the arrays.

Checksums alone decide whether a file is valid. No file is passed to HDF5, which would follow external links
and can crash on a corrupt structure.
"""

import functools
import os
import struct
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from ..errors import IndexFileError
from ..runtime import filesystem
from . import checksums
from .checksums import BLOCK_BYTES, ReadAt
from .layout import ALIGNMENT, BUILD_ID_BYTES, FORMAT, PADDING_BYTES, Header
from .memory_map import MappedFile

MAGIC = b"\x89KDSTORE"
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
LABEL = struct.Struct("<8sQQQQQ16s")
LABEL_END = 4096
LABEL_OFFSET = LABEL_END - LABEL.size  # a copy of the label ends the file
_MAX_METADATA_BYTES = 1 << 24
_CHECKSUM_FAILURE = "fails its checksum: the file was damaged or edited; rebuild the index"
assert LABEL.size == PADDING_BYTES


class Label(NamedTuple):
    magic: bytes
    metadata_offset: int
    metadata_length: int
    file_size: int
    metadata_checksum: int
    structure_checksum: int
    build_id: bytes


class FileLayout(NamedTuple):
    header: Header
    offsets: dict[str, int]
    metadata_offset: int
    metadata_length: int
    file_size: int
    structure_bytes: int  # HDF5's own structure, at the start of the file
    array_checksums: tuple[tuple[int, int, int], ...] = ()  # (offset, length, checksum); format 1 only

    @property
    def label_offset(self) -> int:
        return LABEL_OFFSET if self.header.format > 1 else self.file_size - LABEL.size

    @property
    def build_id_offset(self) -> int:
        return self.label_offset + LABEL.size - BUILD_ID_BYTES


def normalize_metadata(metadata: object) -> Any:
    """Return the user's `metadata` as it will be read back, with NumPy values converted to Python's."""

    def convert_value(value: object) -> object:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a {type(value).__name__} cannot be stored")

    try:
        packed = msgpack.packb(metadata, default=convert_value)
        if len(packed) > _MAX_METADATA_BYTES:
            raise ValueError(f"metadata has {len(packed):,} bytes, and the limit is {_MAX_METADATA_BYTES:,}")
        return msgpack.unpackb(packed)
    except (TypeError, ValueError, OverflowError) as error:
        message = f"metadata must be plain values, lists, and mappings with string keys: {error}"
        raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from None


def list_structure_extents(layout: FileLayout) -> list[tuple[int, int]]:
    """Return the (offset, length) extents that the label's `structure_checksum` covers."""
    if layout.header.format == 1:
        from . import format1

        arrays = [(offset, length) for offset, length, _ in layout.array_checksums if length]
        metadata = layout.metadata_offset, layout.metadata_length
        return format1.find_gaps([metadata, (layout.label_offset, 0), *arrays])
    max_bytes = min(layout.file_size, 4 * _MAX_METADATA_BYTES)
    if not LABEL_END <= layout.structure_bytes <= max_bytes:
        raise ValueError(f"structure must be from {LABEL_END} to {max_bytes}, got {layout.structure_bytes}")
    return [(0, LABEL_OFFSET), (LABEL_END, layout.structure_bytes - LABEL_END)]


def find_corrupt_ranges(file: MappedFile, layout: FileLayout, start: int, stop: int) -> list[tuple[int, int]]:
    """Return the checksummed byte ranges that begin in `start..stop` and fail their checksum."""
    read_at = file.read_at
    if layout.header.format == 1:
        return [
            (offset, offset + length)
            for offset, length, expected in layout.array_checksums
            if start <= offset < stop and checksums.compute_extents_checksum(read_at, [(offset, length)]) != expected
        ]
    table_offset = layout.offsets["checksums"]
    first, end = (min(-(-offset // BLOCK_BYTES) * BLOCK_BYTES, table_offset) for offset in (start, stop))
    actual = checksums.compute_block_checksums(file.load_range(first, end), first, layout.header.build_id)
    stored = _read_bytes(read_at, table_offset + first // BLOCK_BYTES * 8, actual.nbytes)
    offsets = (first + BLOCK_BYTES * np.flatnonzero(actual != np.frombuffer(stored, "<u8"))).tolist()
    ranges = [(offset, min(offset + BLOCK_BYTES, table_offset)) for offset in offsets]
    return ranges + find_corrupt_trailer(read_at, layout, start, stop)


def find_corrupt_trailer(read_at: ReadAt, layout: FileLayout, start: int, stop: int) -> list[tuple[int, int]]:
    """As `find_corrupt_ranges`, for what follows the checksums of format 2: zeros, then the label's copy."""
    table_offset = layout.offsets.get("checksums", 0)
    trailer_offset = table_offset + -(-table_offset // BLOCK_BYTES) * 8
    if layout.header.format == 1 or not start <= trailer_offset < stop:
        return []
    trailer = _read_bytes(read_at, trailer_offset, layout.file_size - trailer_offset)
    expected = _read_bytes(read_at, LABEL_OFFSET, LABEL.size).rjust(len(trailer), b"\0")
    return [] if trailer == expected else [(trailer_offset, layout.file_size)]


def _read_bytes(read_at: ReadAt, offset: int, length: int) -> bytearray:
    read_at(offset, memoryview(content := bytearray(length)))
    return content


def read_file_layout(read_at: ReadAt, file_size: int, path: str, first_block: bytes = b"") -> FileLayout:
    """Read and verify the metadata. The first block holds all of it, unless there are many columns."""
    cached = first_block or _read_bytes(read_at, 0, min(file_size, BLOCK_BYTES))

    def read_cached(offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > len(cached):
            read_at(offset, buffer)
        else:
            buffer[:] = cached[offset : offset + len(buffer)]

    try:
        return _parse_file_layout(read_cached, file_size)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise IndexFileError(f"{path}: the metadata is damaged ({error}); rebuild the index") from None
    except IndexFileError as error:
        raise IndexFileError(f"{path}: {error}") from None


def has_label(path: str) -> bool:
    """Return whether `path` is an index file, valid or corrupt."""
    with open(path, "rb") as file:
        offsets = _list_label_offsets(file.seek(0, os.SEEK_END))
        read_at = functools.partial(filesystem.read_at, file)
        return any(_read_bytes(read_at, offset, len(MAGIC)) == MAGIC for offset in offsets)


def _list_label_offsets(file_size: int) -> tuple[int, ...]:
    return (LABEL_OFFSET, file_size - LABEL.size) if file_size >= LABEL_END else ()


def _find_label(read_at: ReadAt, file_size: int) -> tuple[int, Label]:
    for offset in _list_label_offsets(file_size):
        label = Label(*LABEL.unpack(_read_bytes(read_at, offset, LABEL.size)))
        max_length = min(file_size - label.metadata_offset, 4 * _MAX_METADATA_BYTES)
        if label.magic == MAGIC and label.file_size == file_size and label.metadata_length <= max_length:
            return offset, label
    raise IndexFileError(_explain_missing_label(_read_bytes(read_at, 0, min(file_size, 48)), file_size))


def _explain_missing_label(superblock: bytearray, file_size: int) -> str:
    if not superblock.startswith(HDF5_SIGNATURE):
        return "the file is not a kdstore index, nor any HDF5 file"
    size_offset = 40 if superblock[8:9] == b"\0" else 28  # in versions 0 and 2 of HDF5's superblock
    declared_size = int.from_bytes(superblock[size_offset : size_offset + 8], "little")
    if len(superblock) < 48 or (superblock[8] != 1 and declared_size > file_size):
        return "the file is truncated; copy or build the index again"
    return (
        "the file is HDF5, but not a kdstore index, or one that was repacked, edited or damaged; "
        "build an index from the points"
    )


def _parse_file_layout(read_at: ReadAt, file_size: int) -> FileLayout:
    label_offset, label = _find_label(read_at, file_size)
    packed = _read_bytes(read_at, label.metadata_offset, label.metadata_length)
    if xxhash.xxh3_64_intdigest(packed) != label.metadata_checksum:
        raise IndexFileError(f"the metadata {_CHECKSUM_FAILURE}")

    fields = msgpack.unpackb(packed)
    if type(version := fields["format"]) is not int or not 1 <= version <= FORMAT:
        raise IndexFileError(
            f"the file has format {version!r}, and this kdstore reads up to {FORMAT}; use a newer kdstore"
        )
    if version == 1:
        from . import format1

        fields = format1.upgrade_metadata(fields)
    header = Header.from_dict(fields)
    if header.build_id != label.build_id.hex():
        raise ValueError(f"build_id is {header.build_id!r}, but {label.build_id.hex()!r} in the label")
    offsets, lengths = fields["arrays"], {name: spec.nbytes for name, spec in header.specs.items()}
    if header.format > 1:
        lengths["checksums"] = -(-offsets["checksums"] // BLOCK_BYTES) * 8
    for name, length in lengths.items():
        offset, max_offset = offsets[name], file_size - PADDING_BYTES - length
        if type(offset) is not int or offset % ALIGNMENT or not 0 <= offset <= max_offset:
            raise ValueError(f"the array {name!r} does not fit in the file at offset {offset!r}")
    array_checksums = tuple(
        (offsets[name], lengths[name], checksum) for name, checksum in fields.get("array_sums", {}).items()
    )
    layout = FileLayout(
        header, offsets, label.metadata_offset, len(packed), file_size, fields["structure"], array_checksums
    )
    if label_offset != layout.label_offset:
        raise IndexFileError("the label is damaged; rebuild the index")
    structure_checksum = checksums.compute_extents_checksum(read_at, list_structure_extents(layout))
    if structure_checksum != label.structure_checksum:
        raise IndexFileError(f"the HDF5 structure {_CHECKSUM_FAILURE}")
    return layout
