"""Memory and disk counters. Uses only the standard library, to add little to what is measured."""

import os
import threading
from pathlib import Path

BLOCK_BYTES = 8 << 20


def _read_counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def get_private_bytes() -> int:
    """Return RssAnon. Total RSS would include mapped files, whose pages are shared and evictable."""
    return 1024 * _read_counter("status", "RssAnon")


def get_bytes_read() -> int:
    return _read_counter("io", "read_bytes")


class PeakMemory:
    """Samples private memory on a background thread, since Linux records no peak for it."""

    def __enter__(self) -> PeakMemory:
        self.bytes = get_private_bytes()
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self._sampler.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.01):
            self.bytes = max(self.bytes, get_private_bytes())

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        self.bytes = max(self.bytes, get_private_bytes())


def evict_from_page_cache(path: str | Path) -> None:
    """Evict a file's pages, except those that a process has mapped."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_sequentially(path: str | Path) -> None:
    block = bytearray(BLOCK_BYTES)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass


def pickle_and_sync(value: object, path: str | Path) -> None:
    """Pickle and fsync, since a kdstore file is on the disk when `build` returns."""
    import pickle

    with open(path, "wb") as file:
        pickle.dump(value, file, protocol=5)
        file.flush()
        os.fsync(file.fileno())
