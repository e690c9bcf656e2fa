"""The sink that writes a build's arrays to an atomic file, and commits that file."""

import os
import sys
from collections.abc import Callable

import numpy as np

from ..runtime import filesystem
from . import file_writer
from .arrays import Arrays, FileArrays
from .atomic_file import AtomicFile
from .checksums import BLOCK_BYTES, compute_block_checksums
from .layout import Array, Header
from .sinks import Sink

_MIN_FLUSH_BYTES = 1 << 18


class FileSink(Sink):
    def __init__(
        self,
        header: Header,
        atomic_file: AtomicFile,
        path: str | os.PathLike[str],
        precondition: Callable[[], None] | None,
    ) -> None:
        self.header, self._path, self._precondition = header, path, precondition
        self._atomic_file, self._file = atomic_file, atomic_file.file
        self._file_layout = file_writer.write_structure(self._file, header)
        # Each byte of an array is written once, so `write` can checksum the blocks that it covers entirely.
        self._checksums = np.zeros(-(-self._file_layout.offsets["checksums"] // BLOCK_BYTES), "<u8")

    def acquire_buffer(self, name: str, start: int, count: int) -> Array:
        return np.empty(count, self.header.specs[name].dtype)

    def commit_buffer(self, name: str, start: int, buffer: Array) -> None:
        self.write(name, start, buffer)

    def write(self, name: str, start: int, values: Array) -> None:
        values = np.ascontiguousarray(values, self.header.specs[name].dtype).reshape(-1)
        offset = self._file_layout.offsets[name] + start * values.itemsize
        content = values.view(np.uint8).data
        filesystem.write_at(self._file, offset, content)
        if values.nbytes >= _MIN_FLUSH_BYTES:
            filesystem.start_flush(self._file, offset, values.nbytes)
        first_block, end_block = -(-offset // BLOCK_BYTES), (offset + values.nbytes) // BLOCK_BYTES
        if first_block < end_block:
            blocks = content[first_block * BLOCK_BYTES - offset : end_block * BLOCK_BYTES - offset]
            self._checksums[first_block:end_block] = compute_block_checksums(
                blocks, first_block * BLOCK_BYTES, self.header.build_id
            )

    def read(self, name: str, start: int, count: int) -> Array:
        values = np.empty(count, self.header.specs[name].dtype)
        offset = self._file_layout.offsets[name] + start * values.itemsize
        filesystem.read_at(self._file, offset, values.view(np.uint8).data)
        return values

    def finish(self) -> Arrays:
        file_writer.finalize_file(self._file, self._file_layout, self._checksums)
        if sys.platform == "win32":  # which cannot rename a mapped file
            with self._atomic_file.commit_and_hold_lock(self._precondition):
                return FileArrays(self._path)
        arrays = FileArrays(self._path, self._file)  # before the commit, so that a failure changes nothing
        self._atomic_file.commit(self._precondition)
        return arrays
