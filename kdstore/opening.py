"""`kdstore.open`, apart from `api` so that a process that only searches does not import the loader."""

from collections.abc import Mapping

from .index import Index
from .runtime.progress import Progress
from .store.open_index import DEFAULT_CACHE_BYTES, open_snapshot, resolve_location
from .type_aliases import PathLike


def open(
    path: PathLike,
    *,
    storage_options: Mapping[str, object] | None = None,
    cache: PathLike | None = None,
    cache_size: int = DEFAULT_CACHE_BYTES,
    progress: Progress | bool | None = None,
    pickle_secrets: bool = False,
) -> Index:
    """Open an index file or directory. This reads and checks the header, not the data.

    Parameters
    ----------
    path : str or path-like
        A local path or a URL. The other parameters apply only to a URL.
    storage_options : mapping, optional
        Credentials and connection settings, such as `region` or `skip_signature`.
    cache : str or path-like, optional
        A directory that caches fetched blocks. Any number of processes and indexes can share it.
    cache_size : int, default 1 GiB
        The maximum size of `cache`, in bytes.
    progress : bool or callable, optional
        Reports downloads: True for a bar, False for nothing, or a function of (stage, done, total).
        By default, a long download shows a bar in a terminal or a notebook.
    pickle_secrets : bool, default False
        Whether a pickle of the index includes the URL's password and query, and the credentials in
        `storage_options`. Workers of multiprocessing and joblib receive them either way.

    Returns
    -------
    Index
        A snapshot: later updates of a local index do not change its results.

    Raises
    ------
    FileNotFoundError
        If nothing exists at `path`.
    IndexFileError
        If `path` is not an index, is corrupt, or has a newer format.

    Examples
    --------
    >>> kdstore.build("points.h5", [[0, 0], [3, 4]]).close()
    >>> with kdstore.open("points.h5") as index:
    ...     index.query([3, 3]).ids
    array([1])
    """
    location = resolve_location(
        path, storage_options, cache, cache_size, progress=progress, pickle_secrets=pickle_secrets
    )
    return Index(open_snapshot(location))
