"""File system calls that differ between platforms. Each has a portable fallback, or is only a hint."""

import contextlib
import ctypes
import errno
import functools
import os
import sys
import threading
import time
from collections.abc import Buffer, Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from pathlib import Path

# The codes with which file systems report that an operation is unsupported, or denied to this user.
UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES}
_IS_LINUX = sys.platform == "linux"
_MAX_TRANSFER_BYTES = 1 << 26
_SYNC_FILE_RANGE_WRITE, _FALLOC_PUNCH_HOLE_KEEP_SIZE, _FSCTL_SET_SPARSE = 2, 3, 0x900C4
_seek_lock = threading.Lock()  # only for platforms without pwrite, which have no fork either


def advise_file(file: BinaryIO, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), 0, 0, getattr(os, advice))


def preallocate_file(file: BinaryIO, size: int) -> None:
    """Allocate the disk space now, so that a full disk fails early."""
    file.truncate(size)
    if hasattr(os, "posix_fallocate"):
        _call_if_supported(lambda: os.posix_fallocate(file.fileno(), 0, size))


def make_sparse(file: BinaryIO) -> None:
    """By default, Windows writes zeros to the ranges that a write skips."""
    if sys.platform == "win32":
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        output_size = ctypes.byref(ctypes.c_ulong())
        ctypes.windll.kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, output_size, None)


def write_at(file: BinaryIO, offset: int, data: Buffer) -> None:
    view = memoryview(data).cast("B")
    while view:
        if hasattr(os, "pwrite"):
            byte_count = os.pwrite(file.fileno(), view[:_MAX_TRANSFER_BYTES], offset)
        else:
            with _seek_lock:
                file.seek(offset)
                byte_count = file.write(view)
        view, offset = view[byte_count:], offset + byte_count


def read_at(file: BinaryIO, offset: int, buffer: Buffer) -> None:
    view = memoryview(buffer).cast("B")
    while view:
        if hasattr(os, "preadv"):
            byte_count = os.preadv(file.fileno(), [view[:_MAX_TRANSFER_BYTES]], offset)
        else:
            with _seek_lock:
                file.seek(offset)
                byte_count = file.readinto(view)  # type: ignore[attr-defined]
        if not byte_count:
            raise OSError(errno.EIO, f"unexpected end of file at offset {offset:,}")
        view, offset = view[byte_count:], offset + byte_count


def start_flush(file: BinaryIO, offset: int, length: int) -> None:
    """Start the writeback of a range now, so that the final fsync has less to wait for."""
    if _IS_LINUX:
        byte_range = ctypes.c_int64(offset), ctypes.c_int64(length)
        load_libc().sync_file_range(file.fileno(), *byte_range, _SYNC_FILE_RANGE_WRITE)


def punch_hole(file: BinaryIO, offset: int, length: int) -> None:
    """Deallocate a range of a temporary file, which also cancels the writeback of its dirty pages."""
    if _IS_LINUX:
        byte_range = ctypes.c_int64(offset), ctypes.c_int64(length)
        load_libc().fallocate(file.fileno(), _FALLOC_PUNCH_HOLE_KEEP_SIZE, *byte_range)


@functools.cache
def load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def open_unnamed_file(directory: Path, mode: int) -> int | None:
    """Return the descriptor of a file that has no name until `link_unnamed_file`, or None if unsupported."""
    if _IS_LINUX and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def link_unnamed_file(descriptor: int, path: Path) -> None:
    # Any dir_fd makes Python call linkat, which unlike link can follow the /proc entry to the file.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def lock_file(descriptor: int, *, wait: bool) -> bool:
    """Acquire an exclusive lock. Returns False if it is held, and raises OSError if locking fails."""
    while True:
        try:
            _set_lock(descriptor, is_locked=True, wait=wait)
            return True
        except OSError as error:
            if error.errno != (errno.EACCES if sys.platform == "win32" else errno.EWOULDBLOCK):
                raise
        if not wait:
            return False
        time.sleep(0.005)  # Windows' blocking mode polls once a second, and times out after ten


def unlock_file(descriptor: int) -> None:
    """Closing does not release a lock if a forked child shares the descriptor."""
    with contextlib.suppress(OSError):
        _set_lock(descriptor, is_locked=False, wait=False)


def _set_lock(descriptor: int, *, is_locked: bool, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        operation = fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)


def retry_on_permission_error[Result](operation: Callable[[], Result]) -> Result:
    """Windows denies access while any program, such as a virus scanner, briefly has a file open."""
    for delay_seconds in (0.001, 0.01, 0.05, 0.15, 0.3, 0.5) if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return operation()
        time.sleep(delay_seconds)
    return operation()


def flush_to_disk(descriptor: int) -> None:
    """Return once a file or directory is durable."""
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        if _call_if_supported(lambda: fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC), errno.ENOTTY) is not None:
            return
    os.fsync(descriptor)


def _call_if_supported[Result](operation: Callable[[], Result], *other_errnos: int) -> Result | None:
    try:
        return operation()
    except OSError as error:
        if error.errno not in (*UNSUPPORTED_ERRNOS, *other_errnos):
            raise
    return None


@contextlib.contextmanager
def flush_directory_on_exit(directory: Path) -> Iterator[None]:
    """Make the block's changes to the entries of `directory` durable. Windows has no call for that."""
    descriptor = _call_if_supported(lambda: os.open(directory, os.O_RDONLY))
    if descriptor is None:
        yield
        return
    try:
        yield
        try:
            _call_if_supported(lambda: flush_to_disk(descriptor), errno.EBADF)
        except OSError as error:
            error.strerror = f"the change was made, so do not repeat it, but flushing failed: {error.strerror}"
            raise
    finally:
        os.close(descriptor)
