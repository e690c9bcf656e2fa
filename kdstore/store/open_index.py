"""Opens a snapshot by path or URL. This is the only module of `store` that imports `store.remote`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..runtime.paths import is_url, require_local_path
from .arrays import FileArrays
from .snapshot import Snapshot

if TYPE_CHECKING:
    from ..runtime.progress import Progress
    from .remote.location import Location

DEFAULT_CACHE_BYTES = 1 << 30


def resolve_location(
    path: str | os.PathLike[str],
    options: Mapping[str, object] | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int = DEFAULT_CACHE_BYTES,
    progress: Progress | bool | None = None,
    *,
    pickle_secrets: bool = False,
) -> str | os.PathLike[str] | Location:
    """Return a local `path` unchanged, or a URL together with the settings for reading it."""
    if not is_url(path):
        require_local_path(path)
        return path
    from .remote.location import Location

    if not isinstance(cache_size, int) or cache_size < 1 << 16:
        raise ValueError(f"cache_size must be an integer of at least 65,536 bytes, got {cache_size!r}")
    cache_directory = None if cache is None else os.path.abspath(os.path.expanduser(cache))
    return Location(str(path), dict(options or {}), cache_directory, cache_size, progress, pickle_secrets)


def open_snapshot(source: object) -> Snapshot:
    """Open the current version of the index at `source`: a path, a URL or a `Location`."""
    if isinstance(source, str | bytes | os.PathLike) and not is_url(source):
        return _open_local(os.fspath(source))  # type: ignore[arg-type]
    from pathlib import Path

    from .remote.location import Location
    from .remote.open_url import open_remote

    location = Location(source) if isinstance(source, str) else source
    if not isinstance(location, Location):
        raise TypeError(f"expected a path or a URL, not {type(source).__name__}")
    if location.url.lower().startswith("file:"):
        return open_snapshot(Path.from_uri(f"file:{location.url[5:]}"))
    return open_remote(location)


def _open_local(path: str) -> Snapshot:
    if not os.path.isdir(path):
        return Snapshot.from_arrays(FileArrays(path))
    from pathlib import Path

    from .directory_reader import open_directory

    return open_directory(Path(path).absolute())
