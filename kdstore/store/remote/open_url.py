"""Opens the index file or directory at a URL."""

import contextlib
import errno
import functools
import itertools
from collections.abc import Callable

import numpy as np
import xxhash

from ...errors import IndexFileError
from .. import format1_shards, manifest
from ..checksums import BLOCK_BYTES
from ..directory_reader import DirectorySnapshot, ManifestSegment
from ..file_reader import HDF5_SIGNATURE, FileLayout, read_file_layout
from ..layout import ALIGNMENT, BUILD_ID_BYTES, Array
from ..manifest import ID_DTYPE, IdFile, Manifest, SegmentEntry
from ..snapshot import Snapshot, is_in_sorted
from .arrays import RemoteArrays, SparseArrays
from .location import Location
from .mirror import RemoteFile, SparseFile
from .range_reader import RangeReader, is_not_found
from .responses import RangeResponse

_INITIAL_MANIFEST_BYTES, _MAX_MANIFEST_BYTES = 1 << 18, 1 << 28
_REDACTED_HINT = (
    "This index was pickled without the credentials in its URL and storage_options; open it again with them, "
    "or pass pickle_secrets=True to kdstore.open before pickling it or sending it to Dask workers"
)


class _LayoutMismatchError(Exception):
    """The URL does not have the layout that was tried. `error` is raised if no other layout matches."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def open_remote(location: Location) -> Snapshot:
    """HTTP cannot tell whether a URL is a directory, so each layout is tried, the likeliest first."""
    reader, url = RangeReader(location), str(location)
    openers: list[Callable[[RangeReader], Snapshot]] = [_open_directory, _open_sharded]
    if not url.endswith("/"):
        openers.insert(0 if "." in url.rpartition("/")[2] else 1, _open_file)
    errors = {}
    for opener in openers:
        try:
            snapshot = opener(reader)
        except _LayoutMismatchError as mismatch:
            errors[opener] = mismatch.error
        else:
            snapshot.location = location
            return snapshot
    error = min((errors[key] for key in (_open_file, _open_directory) if key in errors), key=_rank_error)
    if location.is_redacted:  # a server may also answer with 400, 404 or a login page
        raise PermissionError(errno.EACCES, f"{getattr(error, 'strerror', error)}. {_REDACTED_HINT}", url)
    raise error


def _rank_error(error: Exception) -> int:
    """The lowest rank is the most informative. Trying the wrong layout gets 404, or a vaguer 4xx."""
    return {errno.ENOENT: 1, errno.EINVAL: 2}.get(getattr(error, "errno", 0), 0)


def _probe_file(reader: RangeReader, name: str, length: int) -> RangeResponse:
    """Return the first `length` bytes of a file that may not exist."""
    try:
        return reader.read_range(name, 0, length)
    except OSError as error:
        if error.errno == errno.ERANGE:
            raise _LayoutMismatchError(IndexFileError(f"{error.filename} is empty, so not an index")) from None
        if is_not_found(error) or error.errno in (errno.ENOTSUP, errno.EINVAL, errno.EPROTO):
            raise _LayoutMismatchError(error) from None
        raise


def _has_other_build_id(reader: RangeReader, name: str, offset: int, build_id: str) -> bool:
    try:
        return reader.read_current_range(name, offset, offset + BUILD_ID_BYTES).content.hex() != build_id
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ERANGE):
            return True
        raise


def _open_arrays(reader: RangeReader, name: str, first_block: RangeResponse) -> RemoteArrays:
    def has_other_first_block() -> bool:
        return reader.read_current_range(name, 0, BLOCK_BYTES) != first_block

    file = RemoteFile(reader, name, first_block.file_size, has_other_first_block)
    layout = read_file_layout(file.read_at, file.size, file.display_url, first_block.content)
    offset, build_id = layout.build_id_offset, layout.header.build_id
    file = file._replace(is_replaced=functools.partial(_has_other_build_id, reader, name, offset, build_id))
    if layout.header.format == 1:
        return RemoteArrays(file, lambda: layout)
    return SparseArrays(file, lambda: layout, SparseFile(file.size))


def _open_file(reader: RangeReader) -> Snapshot:
    first_block = _probe_file(reader, "", BLOCK_BYTES)
    try:
        return Snapshot.from_arrays(_open_arrays(reader, "", first_block))
    except IndexFileError as error:
        if first_block.content.startswith(HDF5_SIGNATURE):
            raise
        raise _LayoutMismatchError(error) from None  # the response may be a directory listing


def _open_sharded(reader: RangeReader) -> Snapshot:
    first_block = _probe_file(reader, format1_shards.MANIFEST_NAME, BLOCK_BYTES)
    if not first_block.content.startswith(HDF5_SIGNATURE):
        raise _LayoutMismatchError(IndexFileError())
    return format1_shards.ShardedSnapshot(
        str(reader.location),
        _open_arrays(reader, format1_shards.MANIFEST_NAME, first_block),
        lambda name: _open_arrays(reader, name, reader.read_range(name, 0, BLOCK_BYTES)),
        functools.partial(_has_manifest, reader),
    )


def _has_manifest(reader: RangeReader) -> bool:
    with contextlib.suppress(_LayoutMismatchError):
        return _probe_file(reader, manifest.FILE_NAME, len(manifest.MAGIC)).content == manifest.MAGIC
    return False


def _open_directory(reader: RangeReader) -> Snapshot:
    content, file_size = _probe_file(reader, manifest.FILE_NAME, _INITIAL_MANIFEST_BYTES)
    manifest_url = reader.location.get_display_url(manifest.FILE_NAME)
    if not content.startswith(manifest.MAGIC):  # some servers answer every path with a default page
        raise _LayoutMismatchError(IndexFileError(f"{manifest_url} is not the manifest of an index"))
    if len(content) < file_size:
        content = reader.read_range(manifest.FILE_NAME, 0, _MAX_MANIFEST_BYTES).content
    header, entries = Manifest.from_bytes(content, manifest_url)
    is_replaced = functools.partial(
        _has_other_build_id, reader, manifest.FILE_NAME, manifest.BUILD_ID_OFFSET, header.build_id
    )
    # All segments share one scratch file, so that a thousand of them need one descriptor.
    offsets = [0, *itertools.accumulate(-(-entry.file_size // ALIGNMENT) * ALIGNMENT for entry in entries)]
    scratch = SparseFile(max(offsets[-1], 1))
    segments = [
        _RemoteSegment(RemoteFile(reader, entry.name, entry.file_size, is_replaced), entry, scratch, offset)
        for entry, offset in zip(entries, offsets)
    ]
    return DirectorySnapshot(header, segments, str(reader.location), is_replaced)


class _RemoteSegment(ManifestSegment):
    def __init__(self, file: RemoteFile, entry: SegmentEntry, scratch: SparseFile, offset: int) -> None:
        read_layout = functools.partial(_read_segment_layout, file, entry)
        super().__init__(SparseArrays(file, read_layout, scratch, offset), entry)
        self._file = file

    def _read_id_file(self, id_file: IdFile) -> Array:
        file = self._file._replace(name=id_file.name, size=id_file.length * ID_DTYPE.itemsize)
        (content,) = file.read_ranges([(0, file.size)]) if file.size else (b"",)
        if xxhash.xxh3_64_intdigest(content) != id_file.checksum:
            raise file.make_corruption_error("the file fails its checksum")
        return np.frombuffer(content, ID_DTYPE)

    def is_deleted(self, ids: Array) -> Array:
        return is_in_sorted(ids, self.deleted_ids)


def _read_segment_layout(file: RemoteFile, entry: SegmentEntry) -> FileLayout:
    (first_block,) = file.read_ranges([(0, BLOCK_BYTES)])
    layout = read_file_layout(file.read_at, file.size, file.display_url, first_block)
    if (layout.header.format, layout.header.build_id, layout.header.size) != (2, entry.build_id, entry.size):
        raise file.make_corruption_error("the file is not the one that the manifest lists")
    return layout
