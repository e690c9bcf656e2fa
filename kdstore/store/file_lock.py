"""A lock between the writers of one path, on a lock file that exists only while it is in use.

A regular file is locked, because on NFS a directory's lock applies to one host only, and because the user
may be locking the directory too.
"""

import contextlib
import errno
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..runtime import filesystem

_held_locks: set[tuple[int, int, Path]] = set()  # (process id, thread id, path)
_private_descriptors: set[int] = set()  # those that a forked child must not share
_fork_mutex = threading.RLock()  # prevents a fork between opening a descriptor and registering it


class LockUnavailableError(OSError):
    """The file system could not lock a file."""


def _detach_descriptors() -> None:
    """A lock lasts while any process has its descriptor, so a child would hold it for a killed parent."""
    _fork_mutex.release()
    while _private_descriptors:
        with open(os.devnull, "rb", buffering=0) as null_file:  # keeps the descriptor valid for its owner
            os.dup2(null_file.fileno(), _private_descriptors.pop(), inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(
        before=_fork_mutex.acquire, after_in_parent=_fork_mutex.release, after_in_child=_detach_descriptors
    )


@contextlib.contextmanager
def open_private(opener: Callable[[], BinaryIO]) -> Iterator[BinaryIO]:
    """Open a file that forked children do not share, so that its lock ends with this process."""
    with _fork_mutex:
        file = opener()
        _private_descriptors.add(descriptor := file.fileno())
    try:
        yield file
    finally:
        with _fork_mutex:
            _private_descriptors.discard(descriptor)
            file.close()


@contextlib.contextmanager
def hold_lock(path: Path, *, is_required: bool = True) -> Iterator[bool]:
    """Acquire the lock file at `path`, and yield whether the block has exclusive access.

    A block nested in another of the same thread does not. If locking fails, this raises LockUnavailableError,
    or yields False if `is_required` is false.
    """
    if (holder := (os.getpid(), threading.get_ident(), path)) in _held_locks:
        yield False
        return
    with contextlib.ExitStack() as stack:
        try:
            # For fairness, only the gate's holder waits for the lock, so the last writer cannot retake it.
            with _hold_lock_file(path.with_suffix(".gate")):
                stack.enter_context(_hold_lock_file(path))
        except LockUnavailableError:
            if is_required:
                raise
        else:
            stack.callback(_held_locks.discard, holder)
            _held_locks.add(holder)
        yield holder in _held_locks


@contextlib.contextmanager
def _hold_lock_file(path: Path) -> Iterator[None]:
    def open_file() -> BinaryIO:
        return io.FileIO(filesystem.retry_on_permission_error(lambda: _open_or_create(path)))

    process_id = os.getpid()
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open_private(open_file))
            stack.callback(filesystem.unlock_file, file.fileno())
            try:
                filesystem.lock_file(file.fileno(), wait=True)
            except OSError as error:
                stack.close()
                if path.suffix == ".gate":  # removing a lock that another writer holds would admit a third
                    _try_unlink(path)
                message = (
                    f"cannot lock a file in this directory ({error.strerror}), so concurrent updates could "
                    "be lost; nothing was changed. Enable locking on the mount, or write to a local disk"
                )
                raise LockUnavailableError(error.errno, message, str(path.parent)) from error
            if not _is_file_at_path(path, file.fileno()):
                continue  # the previous holder removed the file
            try:
                yield
            finally:
                if sys.platform == "win32":  # an open file cannot be removed, so the last to close it does
                    stack.close()
                if os.getpid() == process_id:  # and not a forked child that is exiting
                    _try_unlink(path)
            return


def _try_unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def remove_if_abandoned(path: Path) -> None:
    """Remove a file, unless a running process holds its lock."""
    with contextlib.suppress(OSError):
        with open_private(lambda: io.FileIO(_open_existing(path))) as file:
            is_abandoned = filesystem.lock_file(file.fileno(), wait=False)
        if is_abandoned:
            path.unlink()


def _open_existing(path: Path) -> int:
    no_follow = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | no_follow)  # NFS locks only a file that is open for writing
    except PermissionError:
        return os.open(path, os.O_RDONLY | no_follow)


def _open_or_create(path: Path) -> int:
    while True:
        with contextlib.suppress(FileNotFoundError):
            return _open_existing(path)
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.suppress(OSError):  # other users must be able to lock it, whatever the umask
                os.chmod(descriptor if os.chmod in os.supports_fd else path, 0o666)
            return descriptor


def _is_file_at_path(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
