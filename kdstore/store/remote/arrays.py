"""The arrays of a remote file. Code that ignores `prefetcher` downloads more, but reads only valid bytes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .. import file_reader
from ..arrays import Arrays, StoredArrays
from ..id_runs import Runs
from ..layout import Array, Header
from .mirror import ArrayMirror, BlockMirror, Mirror, RemoteFile, SparseFile
from .prefetcher import BlockPrefetcher


class RemoteArrays(StoredArrays):
    """Downloads whole arrays, which are what format 1 has checksums for."""

    path: str

    def __init__(self, file: RemoteFile, read_layout: Callable[[], file_reader.FileLayout]) -> None:
        self.path, self._file, self._read_layout = file.display_url, file, read_layout

    @cached_property
    def _layout(self) -> file_reader.FileLayout:
        return self._read_layout()

    @cached_property
    def header(self) -> Header:  # type: ignore[override]
        return self._layout.header

    @cached_property
    def offsets(self) -> dict[str, int]:  # type: ignore[override]
        return self._layout.offsets

    @cached_property
    def _downloader(self) -> BlockPrefetcher:
        mirror = self._create_mirror()
        arrays = _MirrorArrays(self.header, self.offsets, mirror.bytes, self.path)
        # Racing threads must share one mirror, and cached_property alone would keep the last one.
        return vars(self).setdefault("_downloader", BlockPrefetcher(arrays, mirror))

    def _create_mirror(self) -> Mirror:
        return ArrayMirror(self._file, self._layout, SparseFile(self._file.size), 0)

    def get_bytes(self, is_sequential: bool = False) -> Array:
        self.preload()
        return self._downloader.arrays.get_bytes()

    def get_array(self, name: str, is_sequential: bool = False) -> Array:
        self._downloader.fetch_arrays([name])
        return self._downloader.arrays.get_array(name)

    def get_boxes(self, records: Array, *, is_sequential: bool = False) -> Array:
        self._downloader.fetch_entries("boxes" if self.header.format == 1 else "records", records)
        return self._downloader.arrays.get_boxes(records)

    @property
    def file_size(self) -> int:
        return self._file.size

    def preload(self) -> None:
        self._downloader.fetch_ranges((np.array([0]), np.array([self._file.size])))

    def is_stale(self) -> bool:
        return self._file.is_replaced()

    def find_corrupt_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """All but the trailer is verified as it is downloaded."""
        self.preload()
        return file_reader.find_corrupt_trailer(self._file.read_at, self._layout, start, stop)


class SparseArrays(RemoteArrays):
    """Downloads blocks of format 2, so that readers can prefetch just what they read."""

    def __init__(
        self, file: RemoteFile, read_layout: Callable[[], file_reader.FileLayout], scratch: SparseFile, offset: int = 0
    ) -> None:
        super().__init__(file, read_layout)
        self._mirror_location = scratch, offset

    def _create_mirror(self) -> BlockMirror:
        checksums_offset = self.offsets["checksums"]
        if any(self.offsets[name] + spec.nbytes > checksums_offset for name, spec in self.header.specs.items()):
            raise self.make_corruption_error("an array lies beyond what its checksums cover")
        return BlockMirror(self._file, self._layout, *self._mirror_location)

    @cached_property
    def prefetcher(self) -> BlockPrefetcher:  # type: ignore[override]
        return self._downloader

    @property
    def resident(self) -> Arrays:
        return self._downloader.arrays

    @cached_property
    def runs(self) -> Runs:
        return self._downloader.runs


class _MirrorArrays(Arrays):
    def __init__(self, header: Header, offsets: dict[str, int], mirror_bytes: Array, path: str) -> None:
        self.header, self.offsets, self._bytes, self.path = header, offsets, mirror_bytes, path

    def get_bytes(self, is_sequential: bool = False) -> Array:
        return self._bytes
