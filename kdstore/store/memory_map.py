"""A file mapped read-only. A map needs no descriptor, so thousands of files can be open at once."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..runtime import filesystem
from .layout import Array

# A descriptor makes `is_intact` faster, so the first few files keep one. macOS allows a process 256.
_MAX_DESCRIPTORS = 32
_MADV_POPULATE_READ = 22  # Linux 5.14: load the pages now, and fail where an access would raise SIGBUS
_files_with_descriptors: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class MappedFile:
    """Two maps of a file: `random_map` reads only the pages accessed, and `sequential_map` reads ahead.

    Each is unmapped when the last array that views it is freed. `signature`, stored at `signature_offset`,
    distinguishes the file from any other.
    """

    def __init__(
        self, file: BinaryIO, path: Path, status: os.stat_result, signature: bytes, signature_offset: int
    ) -> None:
        self._path, self._status, self.size = str(path), status, status.st_size
        self.random_map = map_file(file, self.size, "MADV_RANDOM")
        self.sequential_map = map_file(file, self.size, "MADV_HUGEPAGE")
        self._signature: bytes | None = signature
        self._mapped_signature = self.random_map[signature_offset : signature_offset + len(signature)].data
        self._file: BinaryIO | None = None
        if hasattr(os, "preadv") and len(_files_with_descriptors) < _MAX_DESCRIPTORS:
            self._file = open(os.dup(file.fileno()), "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close).atexit = False
            _files_with_descriptors.add(self)

    def is_intact(self) -> bool:
        """Return whether the size and signature are unchanged. Reading a truncated map raises SIGBUS."""
        if self._file:
            size = self._file.seek(0, os.SEEK_END)
        else:  # Windows prevents the truncation of a mapped file
            status = None if sys.platform == "win32" else self._stat_if_same_file()
            size = status.st_size if status else self.size
        if size == self.size and self._mapped_signature.tobytes() == self._signature:
            return True
        self._signature = None  # permanently: cached results may have come from the other file's bytes
        return False

    def get_signature_reader(self) -> Callable[[], bytes]:
        """Return a function that reads the current signature. Call it only while the size is unchanged."""
        return self._mapped_signature.tobytes

    def is_at_path(self) -> bool:
        return self._stat_if_same_file() is not None

    def _stat_if_same_file(self) -> os.stat_result | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status if os.path.samestat(status, self._status) else None

    def read_at(self, offset: int, buffer: memoryview) -> None:
        if self._file:  # a disk error then raises OSError, where the map would raise SIGBUS
            filesystem.read_at(self._file, offset, buffer)
        else:
            buffer[:] = self.sequential_map[offset : offset + len(buffer)].data

    def load_range(self, start: int, stop: int) -> memoryview:
        """Return a byte range after loading it from disk: a view of the map if possible, or else a copy."""
        pages = self.sequential_map[start - start % mmap.PAGESIZE : stop]
        if sys.platform == "linux":
            address, length = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))
            if filesystem.load_libc().madvise(address, length, _MADV_POPULATE_READ) == 0:
                return self.sequential_map[start:stop].data
        self.read_at(start, content := np.empty(stop - start, np.uint8).data)  # raises on a disk error
        return content


def map_file(file: BinaryIO, size: int, advice: str) -> Array:
    """Map `size` bytes read-only, without keeping a descriptor. `advice` names an `mmap.MADV_*` constant."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    memory_map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)
    with contextlib.suppress(AttributeError, OSError):  # the platform or kernel lacks this advice
        memory_map.madvise(getattr(mmap, advice))
    return np.frombuffer(memory_map, np.uint8)
