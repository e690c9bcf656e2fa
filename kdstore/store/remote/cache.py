"""A cache of verified blocks, in an SQLite database that processes share.

SQLite keeps it consistent if a process is killed. Blocks are copied and never mapped, so any can be evicted.
"""

import contextlib
import errno
import hashlib
import os
import sqlite3
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from ..checksums import BLOCK_BYTES

DATABASE_NAME = "kdstore-blocks.sqlite"
_STORED_BLOCK_BYTES = BLOCK_BYTES + 1024  # with its share of the database's overhead
_EMPTY_DATABASE_BYTES = 8 * 4096  # an upper bound
_BUSY_TIMEOUT_SECONDS = 10
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS blocks (file BLOB, start INTEGER, checksum BLOB, content BLOB);
    CREATE UNIQUE INDEX IF NOT EXISTS places ON blocks (file, start);
"""
# A fork must not copy SQLite's lock state while a lock is held.
_database_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_database_lock.acquire, after_in_parent=_database_lock.release, after_in_child=_database_lock.release
    )


def compute_file_key(display_url: str, build_id: str) -> bytes:
    """The key includes the URL, so that one server cannot supply blocks for another's file."""
    return hashlib.sha256(f"{build_id} {display_url}".encode(errors="replace")).digest()[:16]


def _compute_checksum(file_key: bytes, offset: int, content: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(content, offset ^ int.from_bytes(file_key[:8]))


class BlockCache:
    def __init__(self, directory: str | os.PathLike[str], max_bytes: int) -> None:
        self._path = Path(directory, DATABASE_NAME)
        self._max_blocks = max(0, max_bytes - _EMPTY_DATABASE_BYTES) // _STORED_BLOCK_BYTES
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        status = self._path.parent.stat()
        if hasattr(os, "getuid") and (status.st_mode & 0o002 or status.st_uid not in (0, os.getuid())):
            message = "other users can write to this directory; cache must be a private directory"
            raise PermissionError(errno.EACCES, message, str(directory))

    def read_blocks(self, file_key: bytes, offsets: Iterable[int]) -> dict[int, bytes]:
        """Return, by offset, the blocks that are cached and pass their checksum."""
        blocks, query = {}, "SELECT checksum, content FROM blocks WHERE file = ? AND start = ?"
        with self._warn_on_error(), self._begin_transaction("DEFERRED") as database:
            for offset in offsets:
                for checksum, block in database.execute(query, (file_key, offset)):
                    if isinstance(block, bytes) and checksum == _compute_checksum(file_key, offset, block):
                        blocks[offset] = block
        return blocks

    def write_blocks(self, file_key: bytes, blocks: dict[int, memoryview]) -> None:
        """Evicts the oldest blocks as necessary."""
        rows = [
            (file_key, offset, _compute_checksum(file_key, offset, block), block)
            for offset, block in list(blocks.items())[: self._max_blocks]
        ]
        with self._warn_on_error(), self._begin_transaction("IMMEDIATE") as database:
            eviction = "DELETE FROM blocks WHERE rowid <= (SELECT max(rowid) FROM blocks) - ?"
            database.execute(eviction, (self._max_blocks - len(rows),))
            database.executemany("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)", rows)

    @contextlib.contextmanager
    def _begin_transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        with _database_lock:
            with contextlib.suppress(FileExistsError):  # SQLite would make the file world-readable
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            connection = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)
            with contextlib.closing(connection) as database:
                database.execute("PRAGMA synchronous = OFF")  # blocks lost to a power failure are refetched
                if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'places'").fetchall():
                    database.executescript(_SCHEMA)
                database.execute(f"BEGIN {mode}")
                yield database
                database.execute("COMMIT")

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """A search continues without a cache that is full, locked or corrupt."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 255 in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with contextlib.suppress(OSError):
                    self._path.unlink()
            warnings.warn(f"the cache in {self._path.parent} was skipped: {error}", stacklevel=1)
