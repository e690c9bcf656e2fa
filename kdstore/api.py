"""The public functions that create, change and verify indexes."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

from numpy.typing import ArrayLike

from . import inputs
from .index import Index
from .loader.bulk_load import build_segment
from .loader.options import BuildOptions, inherit_options, resolve_memory_budget
from .readers.point_source import PointSource, open_build_source, open_update_source
from .results import IntArray, UpdateReport
from .runtime.paths import check_index_suffix, require_local_path
from .runtime.progress import Progress, open_progress
from .search.query_batch import Where
from .store.open_index import open_snapshot, resolve_location
from .store.snapshot import Snapshot
from .type_aliases import Columns, InvalidPolicy, Keys, Layout, PathLike, Period, Points, SpaceName, SplitRule


def build(
    path: PathLike | None,
    points: Points,
    *,
    columns: Columns = None,
    space: SpaceName | None = None,
    period: Period = None,
    names: Sequence[str] | None = None,
    crs: object = None,
    metadata: object = None,
    key: str | None = None,
    layout: Layout = "file",
    invalid: InvalidPolicy = "raise",
    split: SplitRule = "variance",
    leaf_size: int | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    workers: int = -1,
    progress: Progress | bool | None = None,
) -> Index:
    """Build an index. A point's id is its row number in the input.

    Parameters
    ----------
    path : str, path-like or None
        The file or directory to write, atomically. None builds in memory.
    points : array_like of shape (n, d), table, or iterable of chunks
        A chunk is an array, a table or a (points, columns) pair. Point geometries, a SkyCoord and the
        result of `read_points` are accepted too. A table with a geometry, text or time column is read as
        by `read_points`. float32 is stored as float32, and other types as float64.
    columns : mapping, DataFrame, Arrow table or list of str, optional
        One value per point in each column. A table that is read as by `read_points` supplies its other
        columns, unless this lists some of their names or replaces them.
    space : {"euclidean", "latlon", "radec"}, optional
        "latlon" is (latitude, longitude) and "radec" is (right ascension, declination), in degrees. The
        default is what the input declares, or else "euclidean". Names such as lat and lon require it.
    period : float or sequence of (float or None), optional
        The length after which every axis wraps, or one length per axis, with None for no wrapping.
    names : sequence of str, optional
        The coordinates' names. By default, those of the input.
    crs : object, optional
        The coordinate reference system, as anything that pyproj accepts. By default, that of the input.
        Plain numbers are assumed to be in it, and points that declare another system are transformed.
    metadata : object, optional
        Numbers, text, lists and dicts to store with the index.
    key : str, optional
        The name of a column of unique integers or text, by which `Index.find` looks up points.
    layout : {"file", "folder"}, default "file"
        "folder" writes a directory, whose updates write only what has changed.
    invalid : {"raise", "skip"}, default "raise"
        "skip" omits rows that are masked, not finite or off the sphere, with a warning. Ids do not shift.
    split : {"variance", "cycle"}, default "variance"
        Whether a node splits on its axis of greatest variance, or on the axes in rotation.
    leaf_size : int, optional
        The maximum number of points in a leaf: 63 by default and at most.
    memory : int or str, optional
        The memory budget, in bytes or as in "2GiB"; by default half of the available memory. Larger
        inputs spill to temporary files.
    overwrite : bool, default False
        Whether to replace an existing index of the same layout.
    workers : int, default -1
        The number of threads; -1 is one per available core.
    progress : bool or callable, optional
        True for a bar, or a function of (stage, done, total), which any thread may call.

    Returns
    -------
    Index

    Raises
    ------
    ValueError, TypeError
        If an option, a point or a column is invalid, or a key is null or duplicated.
    FileExistsError
        If `path` is taken and `overwrite` is false.

    Examples
    --------
    >>> cities = {"name": ["Paris", "London"]}
    >>> index = kdstore.build("cities.h5", [[48.86, 2.35], [51.51, -0.13]], space="latlon", columns=cities)
    >>> index.take(index.query([51.75, -1.26]).ids, "name").tolist()
    ['London']
    """
    require_local_path(path)
    check_index_suffix(path)
    if layout != "file" and (layout != "folder" or path is None):
        raise ValueError(f"layout must be 'file', or 'folder' with a path; got {layout!r} with path {path!r}")
    source = open_build_source(points, columns, space, names, crs, invalid)
    with open_progress(progress) as on_progress:
        options = BuildOptions(
            memory=resolve_memory_budget(memory, source.nbytes),
            space=source.space,
            period=inputs.convert_periods(period),
            names=source.names,
            crs=source.crs,
            coordinate_units=source.coordinate_units,
            metadata=metadata,
            key=key,
            invalid=source.invalid,
            split=split,
            leaf_size=leaf_size,
            workers=workers,
            progress=on_progress,
        )
        if layout == "folder" and path is not None:
            from .loader.index_writer import build_directory

            snapshot = build_directory(path, source.chunks, options, overwrite=overwrite)
        else:
            snapshot = Snapshot.from_arrays(build_segment(path, source.chunks, options, overwrite=overwrite))
    _warn_of_skipped_rows(snapshot.header.skipped, source)
    return Index(snapshot)


def _warn_of_skipped_rows(skipped_count: int, source: PointSource) -> None:
    if skipped_count and (count := skipped_count - source.withheld_count):
        warnings.warn(f"skipped {count} rows that are not finite or are off the sphere", stacklevel=3)


def update(
    path: PathLike,
    *,
    add: Points | None = None,
    columns: Columns = None,
    delete: ArrayLike | None = None,
    delete_keys: Keys | None = None,
    delete_where: Where | None = None,
    if_build: str | None = None,
    invalid: InvalidPolicy = "raise",
    memory: int | str | None = None,
    progress: Progress | bool | None = None,
    report: Callable[[UpdateReport], None] | None = None,
) -> IntArray:
    """Add and delete points in one atomic step, after waiting for any other writer.

    A file is rewritten, and a directory gains only the change. Deletions apply to the points that existed
    before the call. Other points keep their ids, and no id is reused.

    Parameters
    ----------
    path : str or path-like
        A local index.
    add : array_like of shape (n, d), table, or iterable of chunks, optional
        New points, as for `build`. If the index has a key, a row replaces the point with the same key.
    columns : mapping, DataFrame, Arrow table or list of str, optional
        The values of `add` for every column of the index, as for `build`.
    delete : array_like of int, optional
        Ids to delete.
    delete_keys : array_like of int or str, optional
        Keys to delete.
    delete_where : list of (column, op, value), optional
        Deletes the points that meet all these conditions.
    if_build : str, optional
        The `Index.build_id` that the index must still have.
    invalid, memory, progress : optional
        As for `build`. A skipped row replaces nothing.
    report : callable, optional
        Called with an `UpdateReport` once the change is committed.

    Returns
    -------
    ndarray of int64
        The ids of the added points, in input order.

    Raises
    ------
    KeyError
        If an id in `delete` or a key in `delete_keys` is not in the index.
    ValueError, TypeError
        If the new rows do not fit the index's columns, or its types would round a value.
    StaleIndexError
        If the index's `build_id` is not `if_build`.

    Examples
    --------
    >>> kdstore.build("points", [[0, 0], [1, 1]], layout="folder").close()
    >>> kdstore.update("points", add=[[2, 2]], delete=[0])
    array([2])
    >>> kdstore.open("points").ids
    array([1, 2])
    """
    from .loader.index_writer import open_writer
    from .loader.segment_merger import make_conflict_error
    from .loader.staging import AddedRows
    from .search.deletions import resolve_deleted_ids

    require_local_path(path)
    if add is None and columns is not None:
        raise ValueError("`columns=` holds the values of added points, so it requires `add=`")
    with open_progress(progress) as on_progress, open_writer(path) as writer:
        header = writer.snapshot.header
        if if_build is not None and if_build != header.build_id:
            raise make_conflict_error(writer.snapshot)
        source = None if add is None else open_update_source(add, columns, header, invalid)
        options = dataclasses.replace(
            inherit_options(header, memory, on_progress),
            invalid=source.invalid if source else invalid,
            coordinate_units=(source or header).coordinate_units,
        )
        deleted_ids = resolve_deleted_ids(writer, options.memory, ids=delete, keys=delete_keys, where=delete_where)
        result = writer.update(deleted_ids, AddedRows(source.chunks, header) if source else None, options)
    if source:
        _warn_of_skipped_rows(result.skipped, source)
    if report:
        report(result)
    return result.added


def compact(path: PathLike, *, memory: int | str | None = None, progress: Progress | bool | None = None) -> None:
    """Merge a directory's segments into one without deleted rows, which is the fastest to search.

    Ids are kept, and `build_id` changes. Updates merge segments too, so this is never required.

    Parameters
    ----------
    path : str or path-like
        A local index. A file, or a directory that is already compact, is left unchanged.
    memory, progress : optional
        As for `build`.

    Raises
    ------
    IndexFileError
        If a segment fails its checksums.

    Examples
    --------
    >>> kdstore.build("points", [[x] for x in range(10)], layout="folder").close()
    >>> _ = kdstore.update("points", delete=[0])
    >>> kdstore.compact("points")
    """
    from .loader.index_writer import open_writer

    require_local_path(path)
    with open_progress(progress) as on_progress, open_writer(path) as writer:
        writer.compact(inherit_options(writer.snapshot.header, memory, on_progress))


def merge(
    path: PathLike,
    sources: Iterable[PathLike | Index],
    *,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | bool | None = None,
) -> Index:
    """Build one index file from several indexes.

    The first source keeps its ids, and supplies the build options, key and metadata. Each later source's
    ids are offset by the sum of the earlier sources' `next_id`, so indexes that were never updated are
    numbered as if their inputs were concatenated.

    Parameters
    ----------
    path : str or path-like
        The file to write. With `overwrite`, it may be one of `sources`.
    sources : iterable of str, path-like or Index
        Indexes with the same space, dimension, period and column names.
    memory, overwrite, progress : optional
        As for `build`.

    Returns
    -------
    Index

    Raises
    ------
    ValueError
        If `sources` is empty or includes a view, the sources disagree, or two of them share a key.
    FileExistsError
        If `path` is taken and `overwrite` is false.
    IndexFileError
        If a source fails its checksums.

    Examples
    --------
    >>> first, second = kdstore.build(None, [[0], [1]]), kdstore.build(None, [[5]])
    >>> kdstore.merge("all.h5", [first, second]).query([4]).ids
    array([2])
    """
    from .loader.segment_merger import make_conflict_error, merge_snapshots
    from .store.atomic_file import hold_write_lock

    require_local_path(path)
    if isinstance(sources, str | Index | os.PathLike):
        raise TypeError(f"sources must be a list of indexes or paths, got one {type(sources).__name__}")
    check_index_suffix(path)
    if not (sources := list(sources)):
        raise ValueError("there are no sources to merge")
    paths = [source.path if isinstance(source, Index) else source for source in sources]
    are_targets = [bool(path and p and os.path.realpath(p) == os.path.realpath(path)) for p in paths]
    # Replacing a source is an update of it, so lock it before it is read.
    with hold_write_lock(path) if any(are_targets) else contextlib.nullcontext():
        snapshots = list(map(_open_source_snapshot, sources))

        def release_sources() -> None:
            for source, snapshot, is_target in zip(sources, snapshots, are_targets):
                snapshot.check_unchanged()
                if is_target and snapshot.is_stale():
                    raise make_conflict_error(snapshot)
                if not isinstance(source, Index):
                    snapshot.close()

        with open_progress(progress) as on_progress:
            options = inherit_options(snapshots[0].header, memory, on_progress)
            arrays = merge_snapshots(path, snapshots, options, overwrite=overwrite, precondition=release_sources)
    return Index(Snapshot.from_arrays(arrays))


def _open_source_snapshot(source: PathLike | Index) -> Snapshot:
    if not isinstance(source, Index):
        require_local_path(source)
        return open_snapshot(source)
    if source._get_view().conditions:
        raise ValueError("a view cannot be merged; save the view first, and merge that file")
    return source._get_view().reader.snapshot


def verify(
    path: PathLike, *, storage_options: Mapping[str, object] | None = None, progress: Progress | bool | None = None
) -> None:
    """Read a whole index, and check its checksums, tree structure and keys.

    Parameters
    ----------
    path : str or path-like
        An index file or directory, or its URL.
    storage_options : mapping, optional
        As for `open`.
    progress : bool or callable, optional
        As for `build`.

    Raises
    ------
    IndexFileError
        If anything is corrupt. The message names the file and the array.

    Examples
    --------
    >>> kdstore.build("points.h5", [[0, 0], [3, 4]]).close()
    >>> kdstore.verify("points.h5")
    """
    from .integrity.snapshot_checks import verify_snapshot

    with open_progress(progress) as on_progress:
        location = resolve_location(path, storage_options, progress=on_progress or False)
        verify_snapshot(open_snapshot(location), on_progress)
