"""Writes the next version of a directory index: first its new files, then the manifest that lists them."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import IndexFileError, StaleIndexError
from ..runtime import filesystem
from . import format1_shards, manifest
from .atomic_file import AtomicFile, hold_write_lock
from .layout import Header
from .manifest import Manifest, SegmentEntry


def generate_segment_path(directory: Path) -> Path:
    """Return a path where another process can build a segment, during a transaction on `directory`."""
    return directory / manifest.generate_file_name(".h5")


def contains_index(directory: str | os.PathLike[str]) -> bool:
    path = Path(directory)
    return (path / manifest.FILE_NAME).exists() or format1_shards.find_build_directory(path) is not None


class Transaction:
    def __init__(self, directory: Path) -> None:
        self.directory, self._base_build_id = directory, manifest.read_build_id(directory)
        self._initial_names = set(os.listdir(directory))
        self._base_names = _read_referenced_names(directory) or set()
        self._created_names: set[str] = set()

    def generate_file_path(self, suffix: str) -> Path:
        self._created_names.add(name := manifest.generate_file_name(suffix))
        return self.directory / name

    def commit(self, entries: Sequence[SegmentEntry], template: Header) -> None:
        """Replace the manifest with one that lists `entries`, which must not be empty.

        `template` is any segment's header, with the whole index's `next_id`, `skipped` and `metadata`.
        """
        with filesystem.flush_directory_on_exit(self.directory):
            pass  # the segments' directory entries must be durable before the manifest that refers to them
        path = self.directory / manifest.FILE_NAME
        with AtomicFile(path, overwrite=self._base_build_id is not None) as atomic_file:
            filesystem.write_at(atomic_file.file, 0, Manifest.from_entries(entries, template).to_bytes())
            atomic_file.commit(self._require_unchanged)

    def _require_unchanged(self) -> None:
        if manifest.read_build_id(self.directory) != self._base_build_id:
            raise StaleIndexError(f"{self.directory} was changed by another writer; nothing was done")

    def remove_unreferenced_files(self, *, is_exclusive: bool, has_succeeded: bool) -> None:
        """Remove data files that the manifest on disk does not list, even if Ctrl-C followed the commit.

        A failed transaction keeps the files that it found, which may be needed to repair the index. One
        without an exclusive lock keeps those that may belong to another writer.
        """
        if (referenced_names := _read_referenced_names(self.directory)) is None:
            return
        names = set(os.listdir(self.directory)) if is_exclusive else self._created_names | self._base_names
        for name in names - referenced_names - (set() if has_succeeded else self._initial_names):
            if manifest.is_data_file_name(name):
                with contextlib.suppress(OSError):  # Windows keeps a mapped file; a later write removes it
                    (self.directory / name).unlink()
        if has_succeeded and referenced_names and format1_shards.MANIFEST_NAME in self._initial_names:
            with contextlib.suppress(OSError):
                format1_shards.remove_shards(self.directory)


@contextlib.contextmanager
def begin_update(path: str | os.PathLike[str], *, is_lock_required: bool = True) -> Iterator[Transaction]:
    """Yield a transaction on the directory at `path`, while holding its write lock."""
    directory, process_id = Path(os.path.realpath(path)), os.getpid()
    with hold_write_lock(directory / manifest.FILE_NAME, is_required=is_lock_required) as is_exclusive:
        transaction, has_succeeded = Transaction(directory), False
        try:
            yield transaction
            has_succeeded = True
        finally:
            if os.getpid() == process_id:  # and not a forked child that is exiting
                transaction.remove_unreferenced_files(is_exclusive=is_exclusive, has_succeeded=has_succeeded)


@contextlib.contextmanager
def begin_build(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Transaction]:
    """Yield a transaction that replaces the whole index at `path`, creating the directory if necessary."""
    directory = Path(os.path.realpath(path))
    is_new = not directory.is_dir()
    if is_new and directory.exists():
        message = "this is a file, which a directory cannot replace"
        raise FileExistsError(errno.EEXIST, message, str(directory))
    if not directory.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "the output directory does not exist", str(directory.parent))
    with filesystem.flush_directory_on_exit(directory.parent):
        directory.mkdir(exist_ok=True)
    try:
        with begin_update(directory, is_lock_required=False) as transaction:
            if not overwrite and contains_index(directory):
                message = "the directory contains an index; pass `overwrite=True` to replace that index"
                raise FileExistsError(errno.EEXIST, message, str(directory))
            yield transaction
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()  # succeeds only after a failed build, which leaves it empty


def _read_referenced_names(directory: Path) -> set[str] | None:
    """Return the file names that the manifest lists, or None if it is corrupt."""
    try:
        return {name for entry in manifest.read_manifest(directory).entries for name in entry.file_names}
    except FileNotFoundError:
        return set()
    except OSError, IndexFileError:
        return None
