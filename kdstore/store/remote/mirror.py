"""A sparse local copy of a remote file. Only bytes that have passed their checksum are written to it.

Threads and forked children may therefore write the same range concurrently: they write the same bytes.
"""

import contextlib
import errno
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ...errors import IndexFileError, StaleIndexError
from ...runtime import filesystem
from ...runtime.progress import ProgressCounter, open_progress
from ..checksums import BLOCK_BYTES, compute_block_checksums
from ..file_reader import FileLayout
from ..layout import Array
from ..memory_map import map_file
from .cache import compute_file_key
from .range_reader import MAX_CONCURRENT_REQUESTS, RangeReader, is_not_found

_MAX_REQUEST_BLOCKS = 128
_MAX_BUFFERED_BLOCKS = 4096
_MAX_GAP_BLOCKS = 2  # unneeded blocks that cost less than a queued request
_CHECKSUMS_PER_PAGE = 256  # checksums are fetched by page
_MAX_GAP_PAGES, _MAX_REQUEST_PAGES = 32, 1024
_LARGE_DOWNLOAD_BYTES = 1 << 26


class SparseFile:
    """A temporary file that uses disk space only where it is written."""

    def __init__(self, size: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        filesystem.make_sparse(self._file)
        self.write(size, b"\0")  # on Windows, `truncate` would write all the zeros
        self.bytes = map_file(self._file, size, "MADV_RANDOM")

    def write(self, offset: int, content: bytes | memoryview) -> None:
        """Not through the map, where a full disk would raise SIGBUS."""
        try:
            filesystem.write_at(self._file, offset, content)
        except OSError as error:
            message = f"{error.strerror}, for the bytes fetched from a remote index; set TMPDIR to move them"
            raise OSError(error.errno, message, tempfile.gettempdir()) from None


class RemoteFile(NamedTuple):
    """One build of one file on a server."""

    reader: RangeReader
    name: str
    size: int
    is_replaced: Callable[[], bool]  # requests the index's current build id

    @property
    def display_url(self) -> str:
        return self.reader.location.get_display_url(self.name)

    def read_ranges(
        self, ranges: Sequence[tuple[int, int]], add_progress: Callable[[int], None] | None = None
    ) -> list[bytes]:
        try:
            responses = self.reader.read_ranges(self.name, ranges, add_progress)
        except OSError as error:
            if not is_not_found(error):
                raise
            if error.errno == errno.EACCES and not (self.name and self.is_replaced()):
                raise
            raise self.make_corruption_error("the file is missing or truncated") from None
        for response in responses:
            if response.file_size != self.size:
                raise self.make_corruption_error(f"expected {self.size:,} bytes, got {response.file_size:,}")
        return [response.content for response in responses]

    def read_at(self, offset: int, buffer: memoryview) -> None:
        if len(buffer):
            buffer[:] = self.read_ranges([(offset, offset + len(buffer))])[0]

    def make_corruption_error(self, reason: str) -> IndexFileError:
        """Return the error for unexpected bytes: StaleIndexError if the index has been replaced."""
        if self.is_replaced():
            return StaleIndexError(
                f"{self.reader.location} was replaced or removed on the server while it was open; open the index again"
            )
        return IndexFileError(f"{self.display_url} is damaged: {reason}; upload the index again")


class Mirror:
    def __init__(self, file: RemoteFile, layout: FileLayout, scratch: SparseFile, scratch_offset: int) -> None:
        self.file, self._scratch, self._scratch_offset = file, scratch, scratch_offset
        self.bytes = scratch.bytes[scratch_offset : scratch_offset + file.size]
        self.is_complete, self._build_id = False, layout.header.build_id
        self._cache, self._cache_key = file.reader.cache, compute_file_key(file.display_url, self._build_id)

    def fetch(self, starts: Array, stops: Array) -> None:
        """Return once these byte ranges are in `bytes`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _track_download(self, total_bytes: int) -> Iterator[ProgressCounter]:
        if (progress := self.file.reader.location.progress) is None:
            progress = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        with open_progress(progress, delay_seconds=1) as callback:
            yield (counter := ProgressCounter(callback if total_bytes else None, "fetching", total_bytes))
            counter.add(total_bytes)

    def _write_scratch(self, offset: int, content: bytes | memoryview) -> None:
        self._scratch.write(self._scratch_offset + offset, content)

    def _read_cache(self, offsets: Sequence[int], counter: ProgressCounter) -> dict[int, bytes]:
        if blocks := self._cache.read_blocks(self._cache_key, offsets) if self._cache else {}:
            counter.add(len(blocks) * BLOCK_BYTES)
        return blocks

    def _write_cache(self, chunks: Sequence[tuple[int, bytes]]) -> None:
        if self._cache and chunks:
            blocks = {
                offset + start: memoryview(content)[start : start + BLOCK_BYTES]
                for offset, content in chunks
                for start in range(0, len(content), BLOCK_BYTES)
            }
            self._cache.write_blocks(self._cache_key, blocks)


class BlockMirror(Mirror):
    """For format 2. A block's checksum is fetched together with the block."""

    def __init__(self, file: RemoteFile, layout: FileLayout, scratch: SparseFile, scratch_offset: int) -> None:
        super().__init__(file, layout, scratch, scratch_offset)
        self._checksums_offset = layout.offsets["checksums"]
        self.present = np.zeros(-(-self._checksums_offset // BLOCK_BYTES), np.uint8)  # one flag per block
        # The checksums are themselves unverified, so all are discarded when a block fails its check.
        self._checksum_pages: dict[int, Array] = {}

    def fetch(self, starts: Array, stops: Array) -> None:
        if not len(blocks := self.find_missing_blocks(starts, stops)):
            return
        is_large = len(blocks) > _MAX_BUFFERED_BLOCKS
        with self.file.reader.download_lock if is_large else contextlib.nullcontext():
            blocks = self._select_missing(blocks)
            with self._track_download(len(blocks) * BLOCK_BYTES) as counter:
                for first in range(0, len(blocks), _MAX_BUFFERED_BLOCKS):
                    self._load_blocks(blocks[first : first + _MAX_BUFFERED_BLOCKS], counter)
        self.is_complete = bool(self.present.all())

    def find_missing_blocks(self, starts: Array, stops: Array) -> Array:
        """Return the sorted indices of the blocks that overlap these byte ranges and are not present."""
        stops = np.minimum(stops, self._checksums_offset)
        firsts, ends = starts[starts < stops] // BLOCK_BYTES, -(-stops[starts < stops] // BLOCK_BYTES)
        count = len(self.present) + 1
        if (ends - firsts).sum() < count // 8:
            return self._select_missing(np.unique(expand_ranges(firsts, ends)))
        overlap_deltas = np.bincount(firsts, minlength=count) - np.bincount(ends, minlength=count)
        return self._select_missing(np.flatnonzero(overlap_deltas.cumsum()))

    def _select_missing(self, blocks: Array) -> Array:
        return blocks[self.present[blocks] == 0]

    def _load_blocks(self, blocks: Array, counter: ProgressCounter) -> None:
        for offset, content in self._read_cache((blocks * BLOCK_BYTES).tolist(), counter).items():
            self._write_scratch(offset, content)
            self.present[offset // BLOCK_BYTES] = 1
        for _ in range(2):  # a block may be corrupted in transit, so it is requested once more
            if len(blocks := self._select_missing(blocks)):
                self._request_blocks(blocks, counter)
        if len(blocks := self._select_missing(blocks)):
            offset = int(blocks[0]) * BLOCK_BYTES
            raise self.file.make_corruption_error(f"the checksum fails for the block at byte {offset:,}")

    def _request_blocks(self, blocks: Array, counter: ProgressCounter) -> None:
        """Request `blocks` and their missing checksum pages in one round trip, and store the valid blocks."""
        block_runs = _coalesce_ranges(blocks, _MAX_GAP_BLOCKS, _MAX_REQUEST_BLOCKS)
        pages, table_offset = dict(self._checksum_pages), self._checksums_offset
        missing_pages = {page for run in block_runs for page in _list_checksum_pages(*run)} - pages.keys()
        page_runs = _coalesce_ranges(
            np.array(sorted(missing_pages), np.int64), _MAX_GAP_PAGES, _MAX_REQUEST_PAGES, len(block_runs)
        )
        page_bytes, table_bytes = 8 * _CHECKSUMS_PER_PAGE, 8 * len(self.present)
        ranges = [
            (table_offset + first * page_bytes, table_offset + min(end * page_bytes, table_bytes))
            for first, end in page_runs
        ]
        ranges += [(first * BLOCK_BYTES, min(end * BLOCK_BYTES, table_offset)) for first, end in block_runs]
        contents = self.file.read_ranges(ranges, counter.add)
        for (first, end), content in zip(page_runs, contents):
            for page in range(first, end):
                pages[page] = np.frombuffer(content[(page - first) * page_bytes :][:page_bytes], "<u8")
        valid_chunks = []
        for (first, end), content in zip(block_runs, contents[len(page_runs) :]):
            expected = np.concatenate([pages[page] for page in _list_checksum_pages(first, end)])
            actual = compute_block_checksums(memoryview(content), first * BLOCK_BYTES, self._build_id)
            valid_blocks = np.flatnonzero(actual == expected[first % _CHECKSUMS_PER_PAGE :][: end - first])
            for start, stop in _coalesce_ranges(valid_blocks, 0, _MAX_REQUEST_BLOCKS):
                chunk = (first + start) * BLOCK_BYTES, content[start * BLOCK_BYTES : stop * BLOCK_BYTES]
                valid_chunks.append(chunk)
                self._write_scratch(*chunk)
                self.present[first + start : first + stop] = 1
        if self.present[blocks].all():
            self._checksum_pages.update(pages)
        else:
            self._checksum_pages.clear()
        self._write_cache(valid_chunks)


class ArrayMirror(Mirror):
    """For format 1, which has one checksum per array."""

    def __init__(self, file: RemoteFile, layout: FileLayout, scratch: SparseFile, scratch_offset: int) -> None:
        super().__init__(file, layout, scratch, scratch_offset)
        self._missing_extents = {extent for extent in layout.array_checksums if extent[1]}

    def fetch(self, starts: Array, stops: Array) -> None:
        if self.is_complete:
            return
        with self.file.reader.download_lock:
            extents = [
                (offset, length, checksum)
                for offset, length, checksum in sorted(self._missing_extents)
                if ((starts < offset + length) & (stops > offset)).any()
            ]
            if (total_bytes := sum(length for _, length, _ in extents)) > _LARGE_DOWNLOAD_BYTES:
                warnings.warn(
                    f"{self.file.display_url} has format 1, whose arrays can only be checked whole, so "
                    f"{total_bytes:,} bytes are needed; save() the index as format 2 and upload that, to "
                    "search by range",
                    stacklevel=1,
                )
            with self._track_download(total_bytes) as counter:
                for extent in extents:
                    self._download_array(*extent, counter)
                    self._missing_extents.remove(extent)
            self.is_complete = not self._missing_extents

    def _download_array(self, offset: int, length: int, checksum: int, counter: ProgressCounter) -> None:
        unverified, downloaded_ranges = SparseFile(length), []
        block_offsets = range(offset, offset + length, BLOCK_BYTES)
        for first in range(0, len(block_offsets), _MAX_BUFFERED_BLOCKS):
            starts = block_offsets[first : first + _MAX_BUFFERED_BLOCKS]
            chunks = self._read_cache(starts, counter)
            missing = np.array([(start - offset) // BLOCK_BYTES for start in starts if start not in chunks])
            ranges = [
                (offset + start * BLOCK_BYTES, offset + min(stop * BLOCK_BYTES, length))
                for start, stop in _coalesce_ranges(missing, 0, _MAX_REQUEST_BLOCKS)
            ]
            downloaded_ranges += ranges
            chunks |= zip((start for start, _ in ranges), self.file.read_ranges(ranges, counter.add))
            for start, content in chunks.items():
                unverified.write(start - offset, content)
        if xxhash.xxh3_64_intdigest(unverified.bytes.data) != checksum:
            raise self.file.make_corruption_error(f"the checksum fails for the array at byte {offset:,}")
        self._write_scratch(offset, unverified.bytes.data)
        for start, stop in downloaded_ranges:
            self._write_cache([(start, self.bytes[start:stop].tobytes())])


def _list_checksum_pages(first_block: int, end_block: int) -> range:
    return range(first_block // _CHECKSUMS_PER_PAGE, (end_block - 1) // _CHECKSUMS_PER_PAGE + 1)


def expand_ranges(starts: Array, stops: Array) -> Array:
    """Return the concatenation of `range(start, stop)` for each pair."""
    lengths = np.maximum(stops - starts, 0)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths))


def _coalesce_ranges(
    indices: Array, max_gap: int, max_length: int, other_request_count: int = 0
) -> list[tuple[int, int]]:
    """Return ranges that cover the sorted `indices`. Gaps are bridged only if the requests would queue."""
    if not len(indices):
        return []
    steps = np.diff(indices)
    would_queue = np.count_nonzero(steps > 1) + other_request_count >= MAX_CONCURRENT_REQUESTS
    breaks = np.flatnonzero(steps > (max_gap + 1 if would_queue else 1))
    firsts, lasts = indices[np.append(0, breaks + 1)].tolist(), indices[np.append(breaks, -1)].tolist()
    return [
        (start, min(start + max_length, last + 1))
        for first, last in zip(firsts, lasts)
        for start in range(first, last + 1, max_length)
    ]
