"""The destination of a build's arrays. `file_sink` has the implementation for files."""

from collections.abc import Iterator

import numpy as np

from .arrays import Arrays, MemoryArrays
from .layout import Array, Header


class Sink:
    """`start` and `count` are in elements of the flattened array. Threads may write disjoint ranges."""

    header: Header

    def acquire_buffer(self, name: str, start: int, count: int) -> Array:
        """Return a buffer for a range of an array, to be filled entirely and passed to `commit_buffer`."""
        raise NotImplementedError

    def commit_buffer(self, name: str, start: int, buffer: Array) -> None:
        raise NotImplementedError

    def write(self, name: str, start: int, values: Array) -> None:
        raise NotImplementedError

    def read(self, name: str, start: int, count: int) -> Array:
        raise NotImplementedError

    def write_chunks(self, name: str, chunks: Iterator[Array]) -> None:
        start = 0
        for chunk in chunks:
            self.write(name, start, chunk)
            start += chunk.size
            del chunk  # before the next one is allocated

    def finish(self) -> Arrays:
        raise NotImplementedError


class MemorySink(Sink):
    def __init__(self, header: Header) -> None:
        self.header, self._arrays = header, MemoryArrays(header)
        self._bytes, self._offsets = self._arrays.get_bytes(), self._arrays.offsets

    def read(self, name: str, start: int, count: int) -> Array:
        if name == "rows":  # computed lazily
            return self._arrays.get_array(name)[start : start + count]
        dtype = self.header.specs[name].dtype
        return np.ndarray(count, dtype, self._bytes, self._offsets[name] + start * dtype.itemsize)

    acquire_buffer = read

    def commit_buffer(self, name: str, start: int, buffer: Array) -> None:
        pass

    def write(self, name: str, start: int, values: Array) -> None:
        self.read(name, start, values.size)[...] = values.ravel()

    def finish(self) -> Arrays:
        return self._arrays
