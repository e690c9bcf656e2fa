"""Progress reports of long operations: to a callback of (stage, done, total), or to a bar on stderr."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

type Progress = Callable[[str, int, int | None], None]


class ProgressCounter:
    """Sums the work that any threads have done in one stage, and reports each new sum in order."""

    def __init__(self, callback: Progress | None, stage: str, total: int | None) -> None:
        self._callback, self._stage, self._total = callback, stage, total
        self._done, self._lock = 0, threading.Lock()

    def add(self, count: int) -> None:
        """Report `count` more units, up to `total`. `add(0)` announces the stage."""
        if self._callback:
            with self._lock:
                done = self._done + count if self._total is None else min(self._done + count, self._total)
                if done > self._done or not count:
                    self._done = done
                    self._callback(self._stage, done, self._total)


@contextlib.contextmanager
def open_progress(progress: Progress | bool | None, delay_seconds: float = 0) -> Iterator[Progress | None]:
    """Yield the callback for a `progress` argument. True gives a bar, drawn after `delay_seconds`."""
    if progress is not True:
        if not (progress is None or progress is False or callable(progress)):
            raise TypeError(f"progress must be True, or a function of (stage, done, total), got {progress!r}")
        yield progress or None
        return
    start_time, lock, bar = time.monotonic(), threading.Lock(), None

    def update_bar(stage: str, done: int, total: int | None) -> None:
        nonlocal bar
        if time.monotonic() - start_time < delay_seconds:
            return
        with lock:
            if bar is None or bar.desc != stage:
                from tqdm import tqdm

                if bar is not None:
                    bar.close()
                bar = tqdm(desc=stage, total=total, initial=done, unit="", unit_scale=True, leave=False)
            bar.update(done - bar.n)

    try:
        yield update_bar
    finally:
        if bar is not None:
            bar.close()
