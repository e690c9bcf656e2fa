"""Verifies the checksums of a whole index file, on several threads."""

import threading

from ..runtime import threads
from ..runtime.progress import Progress, ProgressCounter
from .arrays import Arrays, StoredArrays
from .checksums import READ_CHUNK_BYTES

_TASK_BYTES = 1 << 23


def verify_checksums(arrays: Arrays, progress: Progress | None = None) -> None:
    """Raise IndexFileError naming the corrupt arrays. An in-memory index has no checksums."""
    if arrays.stored_file:
        ChecksumVerifier(arrays.stored_file, progress).verify_remaining(_TASK_BYTES)


class ChecksumVerifier:
    """Verifies each chunk of a file once, in any order. Only `verify_remaining` raises for a mismatch."""

    def __init__(self, arrays: StoredArrays, progress: Progress | None) -> None:
        self._arrays, self._file_size, self._lock = arrays, len(arrays.get_bytes()), threading.Lock()
        self._progress = ProgressCounter(progress, "checking", self._file_size)
        self._unverified_chunks = set(range(-(-self._file_size // READ_CHUNK_BYTES)))
        self._corrupt_ranges: list[tuple[int, int]] = []

    def verify_entries(self, name: str, start: int, stop: int) -> None:
        """Verify a range along the first axis of the array `name`, if the file has that array."""
        if (spec := self._arrays.header.specs.get(name)) and spec.size:
            offset, entry_bytes = self._arrays.offsets[name], spec.nbytes // spec.shape[0]
            start, stop = max(start, 0), min(stop, spec.shape[0])
            self._verify_bytes(offset + start * entry_bytes, offset + stop * entry_bytes)

    def verify_remaining(self, task_bytes: int) -> None:
        starts = range(0, self._file_size, task_bytes)
        thread_count = min(threads.resolve_thread_count(-1), len(starts))
        threads.run_for_each(starts, lambda start: self._verify_bytes(start, start + task_bytes), thread_count)
        if self._corrupt_ranges:
            names = ", ".join(self._list_corrupt_arrays())
            raise self._arrays.make_corruption_error(f"the checksum fails for a block of {names}")

    def _verify_bytes(self, start: int, stop: int) -> None:
        with self._lock:
            chunk_range = range(start // READ_CHUNK_BYTES, -(-stop // READ_CHUNK_BYTES))
            chunks = sorted(self._unverified_chunks.intersection(chunk_range))
            self._unverified_chunks.difference_update(chunks)
        for chunk in chunks:
            start, stop = chunk * READ_CHUNK_BYTES, min((chunk + 1) * READ_CHUNK_BYTES, self._file_size)
            self._corrupt_ranges.extend(self._arrays.find_corrupt_ranges(start, stop))
            self._progress.add(stop - start)

    def _list_corrupt_arrays(self) -> list[str]:
        header, offsets, names = self._arrays.header, self._arrays.offsets, []
        for name, spec in header.specs.items():
            array_start, array_stop = offsets[name], offsets[name] + spec.nbytes
            if any(max(start, array_start) < min(stop, array_stop) for start, stop in self._corrupt_ranges):
                column = header.columns[int(name.split("_")[1])] if name.startswith("column_") else None
                names.append(f"the array {name!r}" + (f" (column {column.name!r})" if column else ""))
        return names or ["the bytes outside the arrays"]
