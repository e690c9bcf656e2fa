"""A temporary file that atomically replaces its target on commit, and is removed otherwise."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

import xxhash

from ..runtime import filesystem
from . import file_lock, manifest, permissions

TEMPORARY_PREFIX, _TEMPORARY_SUFFIX = ".kdstore-", ".draft"


def check_writable(path: Path) -> None:
    """A rename needs permission only on the directory, but an update must respect that of the file."""
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the index is read-only; an update needs write access", str(path))


def hold_write_lock(
    path: str | os.PathLike[str], *, is_required: bool = True
) -> contextlib.AbstractContextManager[bool]:
    """Hold the lock that every writer of `path` needs in order to commit. See `file_lock.hold_lock`."""
    target = Path(os.path.realpath(path))
    lock_path = target.with_name(f"{_get_temporary_prefix(target)}.lock")
    return file_lock.hold_lock(lock_path, is_required=is_required)


def _get_temporary_prefix(target: Path) -> str:
    """Many file systems ignore case, and all writers of one file must use the same lock."""
    return TEMPORARY_PREFIX + xxhash.xxh3_64_hexdigest(os.fsencode(target.name.lower()))


def generate_temporary_path(path: str | os.PathLike[str]) -> Path:
    """Return a unique sibling of `path`. If it is abandoned, the next write to `path` removes it."""
    target = Path(os.path.realpath(path))
    return target.with_name(f"{_get_temporary_prefix(target)}-{os.urandom(8).hex()}{_TEMPORARY_SUFFIX}")


def create_index_file(
    path: str | os.PathLike[str], *, overwrite: bool, source_paths: Sequence[Path] = ()
) -> AtomicFile:
    name = Path(path).name
    is_temporary = name.startswith(TEMPORARY_PREFIX) and name.endswith(_TEMPORARY_SUFFIX)
    if is_temporary or manifest.is_data_file_name(name):
        return _UnreferencedFile(Path(path))
    return AtomicFile(path, overwrite=overwrite, source_paths=source_paths)


class AtomicFile:
    """A context manager that removes its file unless `commit` was called.

    The file keeps the permissions of the one that it replaces, less any that the indexes at `source_paths`
    do not grant.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool, source_paths: Sequence[Path] = ()) -> None:
        self.target = Path(os.path.realpath(path))  # so that a symbolic link keeps pointing at the index
        self._overwrite, self._process_id, directory = overwrite, os.getpid(), self.target.parent
        self._check_target()
        if not directory.is_dir():
            raise FileNotFoundError(errno.ENOENT, "the output directory does not exist", str(directory))
        self._temporary_path = generate_temporary_path(self.target)
        self._permission_limits = [
            limit for source in source_paths for limit in permissions.read_index_permissions(source)
        ]
        self._applied_permissions: permissions.Permissions | None = None
        mode = 0o600 if self._read_replaced_permissions() else 0o666  # private data stays private
        for limit in self._permission_limits:
            mode &= limit.compute_mode() | 0o600
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(self._remove_temporary_file)
            descriptor = filesystem.open_unnamed_file(directory, mode)
            self._is_named = descriptor is None
            if descriptor is not None:
                self._open_file(descriptor, mode)
            other_paths = list(directory.glob(f"{_get_temporary_prefix(self.target)}-*{_TEMPORARY_SUFFIX}"))
            if other_paths or self._is_named:
                # Without the write lock, a new file could be removed as abandoned before it is locked itself.
                with hold_write_lock(self.target, is_required=False):
                    for other_path in other_paths:
                        file_lock.remove_if_abandoned(other_path)
                    if self._is_named:
                        self._open_file(self._temporary_path, mode)
            self._apply_permissions()
            self._cleanup = self._cleanup.pop_all()

    @property
    def temporary_path(self) -> Path | None:
        """None for an unnamed file, which the operating system removes when the process ends."""
        return self._temporary_path if self._is_named else None

    def _open_file(self, file: int | Path, mode: int) -> None:
        def open_exclusively() -> BinaryIO:
            return open(file, "x+b", buffering=0, opener=lambda name, flags: os.open(name, flags, mode))

        self.file: BinaryIO = self._cleanup.enter_context(file_lock.open_private(open_exclusively))
        with contextlib.suppress(OSError):  # where locking fails, no other writer removes the file either
            filesystem.lock_file(self.file.fileno(), wait=False)  # shows that the file is not abandoned

    def _read_replaced_permissions(self) -> permissions.Permissions | None:
        if self.target.name == manifest.FILE_NAME:
            return permissions.read_manifest_permissions(self.target.parent)
        return permissions.read_permissions(self.target)

    def _apply_permissions(self) -> None:
        expected = self._read_replaced_permissions()
        if expected is None and self._permission_limits:
            expected = permissions.read_permissions(self.file.fileno())
        if expected and expected != self._applied_permissions:
            permissions.apply_permissions(expected.restrict_to(self._permission_limits), self.file.fileno())
            self._applied_permissions = expected

    def _remove_temporary_file(self) -> None:
        if os.getpid() == self._process_id:  # and not a forked child that is exiting
            with contextlib.suppress(OSError):  # the next write to this path retries
                filesystem.retry_on_permission_error(self._temporary_path.unlink)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()

    def commit(self, precondition: Callable[[], None] | None = None) -> None:
        with self.commit_and_hold_lock(precondition):
            pass

    @contextlib.contextmanager
    def commit_and_hold_lock(self, precondition: Callable[[], None] | None) -> Iterator[None]:
        """Commit, unless `precondition` raises. No other writer commits until the block ends."""
        filesystem.flush_to_disk(self.file.fileno())
        # A write that does not depend on the old file is safe without the lock. Updates already hold it.
        with hold_write_lock(self.target, is_required=False), filesystem.flush_directory_on_exit(self.target.parent):
            self._check_target()
            if precondition:
                precondition()
            self._apply_permissions()  # they may have changed during the write
            if not self._is_named:
                filesystem.link_unnamed_file(self.file.fileno(), self._temporary_path)
            filesystem.unlock_file(self.file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                self.file.close()
            if self._overwrite:
                _replace_file(self._temporary_path, self.target)
            elif not _try_link(self._temporary_path, self.target):
                with hold_write_lock(self.target):  # only the lock guarantees that the target is still absent
                    _replace_file(self._temporary_path, self.target)
            self._remove_temporary_file()
            yield

    def _check_target(self) -> None:
        try:
            mode = self.target.stat().st_mode
        except FileNotFoundError:
            return
        if stat.S_ISDIR(mode):
            message = "this is a directory, which a file cannot replace"
            raise IsADirectoryError(errno.EISDIR, message, str(self.target))
        if not stat.S_ISREG(mode):
            raise FileExistsError(errno.EEXIST, "this is not a regular file", str(self.target))
        if not self._overwrite:
            message = "the file exists; pass `overwrite=True` to replace the file"
            raise FileExistsError(errno.EEXIST, message, str(self.target))


class _UnreferencedFile(AtomicFile):
    """A new segment or a temporary index. No reader knows its name yet, so it needs no lock or rename."""

    def __init__(self, path: Path) -> None:
        self.target = self._temporary_path = path
        self._is_committed, self._process_id = False, os.getpid()
        self._is_segment = manifest.is_data_file_name(path.name)
        inherited = permissions.read_manifest_permissions(path.parent) if self._is_segment else None
        with contextlib.ExitStack() as self._cleanup:
            self._open_file(path, 0o666 if self._is_segment and not inherited else 0o600)
            if inherited:
                permissions.apply_permissions(inherited, self.file.fileno())
            self._cleanup = self._cleanup.pop_all()

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()
        if not self._is_committed:
            self._remove_temporary_file()

    @contextlib.contextmanager
    def commit_and_hold_lock(self, precondition: Callable[[], None] | None) -> Iterator[None]:
        if self._is_segment:
            filesystem.flush_to_disk(self.file.fileno())
        filesystem.unlock_file(self.file.fileno())  # on Windows, a lock blocks readers
        yield
        self._is_committed = True


def _try_link(source: Path, target: Path) -> bool:
    """Commit without replacing, even where locks fail. Returns False if hard links are unsupported."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in filesystem.UNSUPPORTED_ERRNOS:
            return False
        raise
    return True


def _replace_file(source: Path, target: Path) -> None:
    try:
        filesystem.retry_on_permission_error(lambda: os.replace(source, target))
    except PermissionError as error:
        if sys.platform != "win32":
            raise
        message = (
            "Windows cannot replace a file that is open or read-only, so nothing was changed; close the "
            "index and its views in every program, this one included, or write to another path"
        )
        raise PermissionError(errno.EACCES, message, str(target)) from error
