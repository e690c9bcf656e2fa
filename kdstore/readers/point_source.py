"""The one dispatch from a user's object to chunks of points, for build, update, join and `read_points`.

Most imports are deferred, so that a build from an array or a DataFrame does not import pyarrow.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ..inputs import sky, tables
from ..inputs.axis_names import detect_axes, has_columns
from ..inputs.chunks import Chunk, is_chunk, iter_chunks, iter_single_chunk
from ..inputs.numbers import reject_non_arrays
from ..spaces import SPHERES, Euclidean, LatLon, RaDec, make_space
from ..store.layout import Header
from ..type_aliases import InvalidPolicy

if TYPE_CHECKING:
    from ..inputs.crs import Frame
    from .options import ReadOptions
    from .point_stream import PointStream
    from .source import Source

type InputKind = Literal[
    "array",  # or any other object that is converted as a whole
    "sky",
    "table",  # in memory; an array of geometries is a table of one column
    "arrow_stream",
    "path",
    "sources",  # a list of paths, tables or Arrow streams
    "point_stream",
    "chunks",  # any other iterable of arrays, tables or (points, columns) pairs
]


class Input(NamedTuple):
    kind: InputKind
    value: Any
    table: tables.Table | None = None  # of a table, or of the first in a list of DataFrames


def classify_input(value: Any) -> Input:
    """Determine how `value` is to be read, without consuming an iterator or a stream."""
    cls = type(value)
    if cls is np.ndarray and value.dtype.kind not in "OV":
        return Input("array", value)
    if isinstance(value, str | bytes | os.PathLike):
        return Input("path", value)
    if hasattr(cls, "convert_to_frame"):  # isinstance would import pyarrow
        return Input("point_stream", value)
    if sky.is_sky(value):
        return Input("sky", value)
    if tables.is_arrow_stream(value):
        return Input("arrow_stream", value)
    if table := tables.as_geometry_table(value) or tables.as_table(value):
        return Input("table", value, table)
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        if isinstance(first, str | os.PathLike) or tables.is_arrow_stream(first):
            return Input("sources", value)
        if (table := tables.as_table(first)) and len(tables.get_shape(table)) > 1:
            return Input("sources", value, table if cls is list and hasattr(first, "iloc") else None)
        return Input("chunks" if is_chunk(first) else "array", value)
    is_array = hasattr(cls, "shape") or hasattr(cls, "__array__") or hasattr(value, "shape")
    return Input("array" if is_array or not isinstance(value, Iterable) else "chunks", value)


class PointSource:
    """The chunks of a build or an update, and the metadata that applies to all of them."""

    def __init__(self, points: Input, columns: object, invalid: InvalidPolicy, dims: int | None) -> None:
        kind, value, table = points
        self.chunks: Iterator[Chunk]
        if kind == "path":
            raise TypeError("points must be coordinates, not a path; use kdstore.read_points(path) for a file")
        if kind in ("array", "table"):
            self.chunks = iter_single_chunk(table or value, columns, dims)
        else:
            items = tables.iter_batches(value) if kind == "arrow_stream" else value
            self.chunks = iter_chunks(items, columns, dims)
        # Any iterable of chunks may carry the attributes of a `PointStream`.
        self._stream = stream = value if kind in ("point_stream", "chunks") else None
        self.space: str | None = getattr(stream, "space", None)
        self.names: list[str] | None = _to_names(getattr(stream, "names", None))
        self.crs: str | None = None
        self.coordinate_units: list[str | None] | None = getattr(stream, "coordinate_units", None)
        self.invalid = resolve_invalid_policy(invalid, stream)
        self.nbytes = value.nbytes if type(value) is np.ndarray and columns is None else None

    @property
    def withheld_count(self) -> int:
        """The number of skipped rows that the files flagged, which the reader has already reported."""
        return getattr(self._stream, "withheld_count", 0)


def resolve_invalid_policy(invalid: InvalidPolicy, stream: object) -> InvalidPolicy:
    """A stream that was opened with `invalid='skip'` yields NaN rows, which its consumer must skip too."""
    return "skip" if invalid == "raise" and getattr(stream, "invalid", None) == "skip" else invalid


def open_build_source(
    value: object, columns: object, space: str | None, names: Sequence[str] | None, crs: object, invalid: InvalidPolicy
) -> PointSource:
    """Return the input of `build`. Its `space`, `names` and `crs` override what the points declare."""
    points, stored_crs = classify_input(value), None
    if crs is not None:
        from ..inputs.crs import normalize_crs

        stored_crs = normalize_crs(crs)
    if points.kind == "sky":
        points = _convert_sky(points, space or RaDec.name, 2, "points")
        space, names = RaDec.name, names or ("ra", "dec")
    elif points.kind != "array":
        points, columns = _open_reader(points, columns)
        if _needs_reader(points, detect_angles=space != Euclidean.name and not names, detect_text=True):
            space = space or _get_default_space(stored_crs)
            coords = names if names and has_columns(_get_labels(points), names) else None
            points, columns = _read_table(points, columns, invalid, coords=coords, space=space)
        if points.kind == "point_stream":
            points, space, stored_crs = _apply_crs(points.value, space, stored_crs)
    source = PointSource(points, columns, invalid, None)
    source.space, source.names = space or source.space, _to_names(names) or source.names
    if stored_crs:
        from ..inputs.crs import describe_crs

        source.crs, source.coordinate_units = stored_crs, None
        if source.space is None and _get_default_space(stored_crs) == LatLon.name:
            raise ValueError(
                f"{describe_crs(stored_crs)} is geographic, so the axis order is ambiguous: pass "
                "`space='latlon'` for latitude and then longitude, or `space='euclidean'` for planar x and y"
            )
    return source


def open_update_source(value: object, columns: object, header: Header, invalid: InvalidPolicy) -> PointSource:
    """Return the points that `update` adds, in the axes and reference system of the index's `header`."""
    points = classify_input(value)
    if points.kind == "sky":
        points = _convert_sky(points, header.space, header.dims, "new points")
    elif points.kind != "array":
        from ..inputs.crs import Frame, make_conversion

        frame = Frame(header.space, header.dims, header.crs, header.names, header.coordinate_units)
        points, columns = _open_reader(points, columns)
        needs_columns = columns is None and bool(header.columns)
        has_column_table = classify_input(columns).kind in ("table", "arrow_stream")
        if (needs_columns and len(_get_labels(points)) > header.dims) or _needs_reader(
            points, detect_angles=header.space in SPHERES and needs_columns, detect_text=not has_column_table
        ):
            types = get_column_types(header)
            points, columns = _read_table(points, columns, invalid, frame=frame, types=types)
        elif points.kind == "point_stream":
            points = Input("point_stream", points.value.convert_to_frame(frame))
        elif points.kind == "chunks":
            declared = Frame(getattr(value, "space", frame.space), frame.dims, None, getattr(value, "names", None))
            make_conversion(declared, frame._replace(crs=None), "new points")  # raises on a mismatch
    source = PointSource(points, columns, invalid, header.dims)
    source.coordinate_units = source.coordinate_units or header.coordinate_units
    return source


def get_column_types(header: Header) -> dict[str, str]:
    """Return the type as which added text is parsed, for each column that has one."""
    return {column.name: column.type for column in header.columns if not column.is_untyped}


def open_stream(
    points: Input,
    columns: Sequence[str] | None,
    options: ReadOptions,
    frame: Frame | None = None,
    types: Mapping[str, str] | None = None,
) -> PointStream:
    """Open a source for each path or table in `points`. `frame` is that of the index they are read for."""
    from dataclasses import replace

    from .point_stream import PointStream

    columns = [columns] if isinstance(columns, str) else columns
    request = options.request if frame is None else options.request.with_index_defaults(frame)
    options = replace(options, request=request, keeps_all_columns=columns is None)
    is_collection = points.kind in ("sources", "chunks", "array") and isinstance(points.value, Iterable)
    items = map(classify_input, points.value) if is_collection else [points]
    sources = [source for item in items for source in _open_sources(item, columns, options)]
    return PointStream(sources, columns, types or {}, options, frame)


def _open_sources(points: Input, columns: Sequence[str] | None, options: ReadOptions) -> list[Source]:
    from .source import TABLE_LABEL, error_context

    kind, value, table = points
    if kind == "path":
        from .registry import open_sources

        return open_sources(os.fsdecode(value), options)
    if kind == "sky" or (kind == "table" and table and table.astropy_table is not None):
        from .formats.astropy_table import open_astropy_source

        with error_context(TABLE_LABEL):
            return [open_astropy_source(value, options)]
    from .table_source import ArrowStreamSource, TableSource

    with error_context(TABLE_LABEL):
        if kind == "arrow_stream":
            return [ArrowStreamSource(value, options)]
        if kind == "table" and table:
            return [TableSource(table, columns, options)]
    reject_non_arrays(value, "points")
    raise TypeError(
        f"read_points takes paths, tables and geometries, not {type(value).__name__}; "
        "pass an array of points directly to build or update"
    )


def _to_names(names: Iterable[object] | None) -> list[str] | None:
    return None if names is None else [str(name) for name in names]


def _get_labels(points: Input) -> list[str]:
    is_row_list = points.kind == "table" and isinstance(points.value, list | tuple)
    return (None if is_row_list or not points.table else points.table.names) or []


def _get_default_space(crs: str | None) -> str | None:
    from ..inputs.crs import is_geographic

    return crs and (LatLon.name if is_geographic(crs) else Euclidean.name)


def _convert_sky(points: Input, space: str, dims: int, argument_name: str) -> Input:
    degrees = sky.convert_sky_coordinates(points.value, make_space(space, dims), argument_name)
    return Input("array", degrees.reshape(-1, 2))


def _open_reader(points: Input, columns: object) -> tuple[Input, object]:
    """Open an Arrow stream, which may be possible only once, and describe its schema as an empty table."""
    if tables.is_arrow_stream(columns):  # first, since a database connection may allow one open result
        columns = tables.as_table(columns)
    if points.kind == "arrow_stream":
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_stream(points.value)
        points = Input("arrow_stream", reader, tables.as_table(reader.schema.empty_table()))
    return points, columns


def _needs_reader(points: Input, *, detect_angles: bool, detect_text: bool) -> bool:
    """Whether a table has columns other than coordinates, so that the coordinates must be selected."""
    if (table := points.table) is None:
        return False
    if table.geometry:
        return True
    is_astropy = points.kind == "table" and table.astropy_table is not None
    if is_astropy and (
        sky.find_sky_column(table) is not None or (detect_angles and detect_axes(table.labels, [*SPHERES]))
    ):
        return True
    is_row_list = points.kind == "table" and isinstance(points.value, list | tuple)
    if not detect_text or is_row_list or len(tables.get_shape(table)) != 2:
        return False
    from ..inputs.column_conversion import is_non_numeric

    return any(map(is_non_numeric, table.columns))


def _read_table(
    points: Input,
    columns: Any,
    invalid: InvalidPolicy,
    *,
    coords: Sequence[str] | None = None,
    space: str | None = None,
    frame: Frame | None = None,
    types: Mapping[str, str] | None = None,
) -> tuple[Input, object]:
    """`columns` is either names that select among the table's columns, or values that replace them."""
    from .options import ReadOptions, make_coordinate_request

    is_selection = columns is None or type(columns) in (str, list, tuple)
    options = ReadOptions(make_coordinate_request(coords, space=space), invalid)
    stream = open_stream(points, columns if is_selection else [], options, frame, types)
    return Input("point_stream", stream), None if is_selection else columns


def _apply_crs(stream: PointStream, space: str | None, crs: str | None) -> tuple[Input, str | None, str | None]:
    """Return the stream converted for a build with `space` and `crs`, and the values to store for both."""
    from ..inputs.crs import WGS84, Frame, get_stored_crs, is_geographic, parse_crs

    if stream.crs:  # `crs` overrides an engineering system, which PROJ cannot transform
        needs_conversion = not (crs and stream.crs != WGS84 and parse_crs(stream.crs).is_engineering)
    else:
        has_lengths = bool(stream.coordinate_units) and not is_geographic(crs)
        needs_conversion = bool(crs) and (stream.space == LatLon.name or has_lengths)
    if needs_conversion:
        space = space or _get_default_space(crs) or stream.space
        dims = 2 if space in SPHERES or is_geographic(crs) else stream.ndim
        crs = crs or get_stored_crs(space, stream.crs)
        stream = stream.convert_to_frame(Frame(space, dims, crs))
    return Input("point_stream", stream), space, crs
