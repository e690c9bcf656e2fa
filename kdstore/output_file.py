"""Writes results and plots through the same atomic file as indexes."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def open_output_file(path: str) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. A device or pipe is written directly."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:
            yield device
        return
    from .store.atomic_file import TEMPORARY_PREFIX, AtomicFile

    try:
        with AtomicFile(path, overwrite=True) as output, _remove_on_termination(output.temporary_path):
            with open(output.file.fileno(), "wb", closefd=False) as file:  # buffering completes short writes
                yield file
            output.commit()
    except OSError as error:
        if os.path.basename(str(error.filename)).startswith(TEMPORARY_PREFIX):
            error.filename = path
        raise


@contextlib.contextmanager
def _remove_on_termination(path: Path | None) -> Iterator[None]:
    """Remove `path` if SIGTERM ends the process. Only a file system without unnamed files needs this."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if path is None or not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def remove_and_terminate(*_: object) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, remove_and_terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
