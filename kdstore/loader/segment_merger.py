"""Builds one segment from the live rows of others, for `merge`, `Index.save` and pickled views."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from .. import inputs
from ..errors import StaleIndexError
from ..inputs.chunks import Chunk
from ..kernels.array_types import EMPTY_INT64
from ..kernels.id_mapping import MISSING
from ..runtime.progress import Progress
from ..store.arrays import Arrays
from ..store.checksum_verifier import verify_checksums
from ..store.id_spool import iter_chunks
from ..store.layout import FORMAT, Array, Header
from ..store.snapshot import Segment, Snapshot, is_in_sorted
from ..type_aliases import PathLike
from .bulk_load import build_segment, copy_segment
from .options import BuildOptions, inherit_options
from .segment_scan import iter_live_rows


def reserve_scan_memory(options: BuildOptions) -> BuildOptions:
    """Return the options for a build that reads `iter_live_rows`, which uses the rest of the budget."""
    return dataclasses.replace(options, memory=max(1, options.memory * 5 // 8))


def iter_newly_deleted_ids(segment: Segment, ids: Array) -> Iterator[Array]:
    """Yield, in chunks, those of the ascending `ids` that are live rows of `segment`."""
    for chunk in iter_chunks(ids[slice(*ids.searchsorted(segment.id_range))]):
        stored_ids = chunk[segment.arrays.runs.find_positions(chunk) >= 0]
        yield stored_ids[~segment.is_deleted(stored_ids)]


def require_live_ids(snapshot: Snapshot, ids: Array) -> Array:
    """Return `ids` sorted and without duplicates. Raises KeyError unless all are ids of live points."""
    ids = inputs.sort_unique(ids.reshape(-1))
    segments = snapshot.segments if len(ids) else ()
    live_ids = [chunk for segment in segments for chunk in iter_newly_deleted_ids(segment, ids)]
    if sum(map(len, live_ids)) < len(ids):
        unknown = int(np.setdiff1d(ids, np.concatenate([EMPTY_INT64, *live_ids]))[0])
        raise KeyError(f"the index has no point with id {'kdstore.MISSING' if unknown == MISSING else unknown}")
    return ids


def verify_source_checksums(segments: Sequence[Segment], progress: Progress | None = None) -> None:
    """Call before rows are copied, or corrupt data would be written with valid checksums."""
    for segment in segments:
        verify_checksums(segment.arrays, progress)


def make_conflict_error(snapshot: Snapshot) -> StaleIndexError:
    return StaleIndexError(f"{snapshot.path} was changed by another writer; nothing was written, so retry")


def merge_snapshots(
    path: PathLike | None,
    sources: Sequence[Snapshot],
    options: BuildOptions,
    *,
    overwrite: bool,
    precondition: Callable[[], None],
) -> Arrays:
    """`options` are those of the first source, and are updated to fit all of them."""
    headers = [source.header for source in sources]
    _unify_units(options, headers)
    for source_index, source in enumerate(sources):
        _require_same_schema(headers[0], source.header, source_index)
        verify_source_checksums(source.segments, options.progress)
    options.dtype, options.columns = np.result_type(*(header.dtype for header in headers)), None

    def iter_rows() -> Iterator[Chunk]:
        id_offset, directory = 0, None if path is None else Path(path).resolve().parent
        for source in sources:
            next_id = source.header.next_id
            yield from iter_live_rows(source.segments, next_id, directory, options.memory, id_offset=id_offset)
            id_offset += next_id

    return build_segment(
        path,
        iter_rows(),
        reserve_scan_memory(options),
        overwrite=overwrite,
        precondition=precondition,
        source_paths=_list_local_paths(sources),
    )


def _require_same_schema(first: Header, header: Header, source_index: int) -> None:
    inputs.require_same_order(first.names, header.names, f"points of source {source_index}")
    fields = {name: (getattr(first, name), getattr(header, name)) for name in ("space", "dims", "period")}
    fields["columns"] = (sorted(c.name for c in first.columns), sorted(c.name for c in header.columns))
    for name, (expected, actual) in fields.items():
        if actual != expected:
            raise ValueError(
                f"cannot merge: source {source_index} has the {name} {actual!r}, and source 0 has {expected!r}"
            )


def _unify_units(options: BuildOptions, headers: Sequence[Header]) -> None:
    """Set the reference system and the units in `options` to those that any of `headers` declares."""
    from ..inputs.axis_units import fill_missing_units, resolve_axis_units
    from ..inputs.units import are_equivalent

    inputs.require_compatible(headers, "the sources")
    options.crs = next((header.crs for header in headers if header.crs), None)
    axis_units: list[str | None] = [None] * headers[0].dims
    for header in headers:
        declared = resolve_axis_units([None] * header.dims, None, header.coordinate_units, header.names)
        axis_units = fill_missing_units(axis_units, declared) or axis_units
        for name, unit in ((column.name, column.unit) for column in header.columns if column.unit):
            if not are_equivalent(expected_unit := options.column_units.setdefault(name, unit), unit):
                raise ValueError(
                    f"cannot merge: the sources have the column {name!r} in different units, "
                    f"'{expected_unit}' and '{unit}'; build them in one unit"
                )
    has_axis_units = options.space == "euclidean" and not options.crs and any(axis_units)
    options.coordinate_units = axis_units if has_axis_units else None


def save_snapshot(snapshot: Snapshot, ids: Array | None, path: PathLike, *, overwrite: bool) -> None:
    """Write one file with the points that have the ascending `ids`, or with all if `ids` is None."""
    header, segments, source_paths = snapshot.header, snapshot.segments, _list_local_paths([snapshot])
    verify_source_checksums(segments)
    if ids is None and segments[0].arrays.header is header and header.format == FORMAT:
        copy_segment(segments[0].arrays, path, overwrite=overwrite, source_paths=source_paths)
        return
    options = inherit_options(header, None)
    options.skipped_count = header.skipped if ids is None else 0
    excluded_ids = EMPTY_INT64 if ids is None else _list_other_ids(segments, ids)
    build_segment(
        path,
        iter_live_rows(segments, header.next_id, Path(path).resolve().parent, options.memory, excluded_ids),
        reserve_scan_memory(options),
        overwrite=overwrite,
        precondition=snapshot.check_unchanged,
        source_paths=source_paths,
    )


def copy_rows(snapshot: Snapshot, ids: Array) -> Arrays:
    """Return an in-memory tree of only the points with these ascending `ids`."""
    header, segments = snapshot.header, snapshot.segments
    options = inherit_options(header, None)
    options.check_extent = False
    rows = iter_live_rows(segments, header.next_id, None, options.memory, _list_other_ids(segments, ids))
    arrays = build_segment(None, rows, options)
    # Equal views get equal pickles, which Dask and joblib use as cache keys.
    digest = xxhash.xxh3_128(header.build_id.encode())
    digest.update(ids.tobytes())
    arrays.header.build_id = digest.hexdigest()
    return arrays


def _list_other_ids(segments: Sequence[Segment], ids: Array) -> Array:
    """Return the ascending ids in `segments` that are not among the ascending `ids`."""
    segment_ids = (segment.arrays.runs.get_ids(0, segment.size) for segment in segments)
    return np.sort(np.concatenate([stored[~is_in_sorted(stored, ids)] for stored in segment_ids]))


def _list_local_paths(snapshots: Sequence[Snapshot]) -> list[Path]:
    return [snapshot.path for snapshot in snapshots if isinstance(snapshot.path, Path)]
