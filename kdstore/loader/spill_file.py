"""Stores a build's intermediate arrays: in memory while the budget allows, and then in unnamed files."""

import math
import threading
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from ..runtime import filesystem, threads
from ..store.layout import Array

if TYPE_CHECKING:
    from concurrent.futures import Future
    from pathlib import Path


class SpilledArray(NamedTuple):
    file: BinaryIO
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


type StoredArray = Array | SpilledArray


class SpillFile:
    """A context manager. The file has no name, so even a killed process leaves nothing in `directory`."""

    def __init__(self, directory: Path | None, free_memory_bytes: int) -> None:
        self.directory, self.free_memory_bytes = directory, free_memory_bytes
        self._file: BinaryIO | None = None
        self._file_size, self._lock = 0, threading.Lock()
        self._children: list[SpillFile] = []
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> SpillFile:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for child in self._children:
            child.__exit__()
        self.close()

    def close(self) -> None:
        """Release this file's disk space, but not that of its children."""
        if self._pending_write:
            self._pending_write.exception()  # waits without raising: another error is already propagating
        if self._file:
            self._file.close()

    def create_child(self, free_memory_bytes: int = 0) -> SpillFile:
        """Return a separate spill file, which is closed at the latest when this context exits."""
        self._children.append(child := SpillFile(self.directory, free_memory_bytes))
        return child

    def store_array(self, array: Array, *, copy: bool = False) -> StoredArray:
        """Thread-safe. Unless `copy` is set, the caller must not modify `array` afterwards."""
        with self._lock:
            if array.nbytes <= self.free_memory_bytes:
                self.free_memory_bytes -= array.nbytes
                return array.copy() if copy else array
        return self.start_writing([array])[0]

    def write(self, array: Array) -> int:
        """Write `array` to disk, and return its byte offset."""
        return self.start_writing([array])[0].offset

    def read(self, offset: int, dtype: np.dtype, start: int, count: int) -> Array:
        """Read `count` elements from index `start` of the flat array that was written at `offset`."""
        assert self._file is not None
        return load_array(SpilledArray(self._file, offset + start * dtype.itemsize, dtype, (count,)))

    def start_writing(self, arrays: list[Array], *, in_background: bool = False) -> list[SpilledArray]:
        """With `in_background`, neither `arrays` nor the results may be used until `wait_for_write`."""
        extents = [self._allocate_extent(array) for array in arrays]

        def write_arrays() -> None:
            for array, (file, offset, _, _) in zip(arrays, extents):
                filesystem.write_at(file, offset, np.ascontiguousarray(array).ravel().view(np.uint8))

        if in_background:
            self._pending_write = threads.run_in_background(write_arrays)
        else:
            write_arrays()
        return extents

    def wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _allocate_extent(self, array: Array) -> SpilledArray:
        with self._lock:
            if not self._file:
                import tempfile

                self._file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
            self._file_size += array.nbytes
            return SpilledArray(self._file, self._file_size - array.nbytes, array.dtype, array.shape)


def slice_stored(stored: StoredArray, start: int, count: int) -> StoredArray:
    """Return `stored[start : start + count]` without reading it."""
    if isinstance(stored, SpilledArray):
        offset = stored.offset + start * math.prod(stored.shape[1:]) * stored.dtype.itemsize
        return SpilledArray(stored.file, offset, stored.dtype, (count, *stored.shape[1:]))
    return stored[start : start + count]


def discard_stored(*arrays: StoredArray | int) -> None:
    """Release the disk space of arrays that will not be read again, where they form large extents."""
    extents: list[tuple[BinaryIO, int, int]] = []
    spilled_arrays = (array for array in arrays if isinstance(array, SpilledArray))
    for file, start, dtype, shape in sorted(spilled_arrays, key=lambda array: array.offset):
        end = start + math.prod(shape) * dtype.itemsize
        is_adjacent = extents and extents[-1][0] is file and extents[-1][2] == start
        extents.append((file, extents.pop()[1] if is_adjacent else start, end))
    for file, start, end in extents:
        if end - start >= 1 << 18:
            filesystem.punch_hole(file, start, end - start)


def read_into(stored: StoredArray, target: Array) -> None:
    if isinstance(stored, SpilledArray) and stored.dtype == target.dtype:
        filesystem.read_at(stored.file, stored.offset, target.reshape(-1).view(np.uint8))
    else:
        target[:] = load_array(stored)


def load_array(stored: StoredArray) -> Array:
    if not isinstance(stored, SpilledArray):
        return stored
    array = np.empty(stored.shape, stored.dtype)
    read_into(stored, array)
    return array
