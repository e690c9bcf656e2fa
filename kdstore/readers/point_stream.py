"""Several sources as one stream of validated chunks, with one type for each column."""

import copy
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from ..inputs import crs
from ..inputs.axis_names import fold_name, get_default_axis_names, require_matching_names
from ..inputs.axis_units import fill_missing_units, resolve_axis_units
from ..inputs.column_conversion import convert_column, convert_values, promote_arrow_types
from ..inputs.units import are_equivalent, get_heading_unit, normalize_unit
from ..runtime import threads
from ..runtime.arrow_bridge import cast_array, to_arrow
from ..runtime.progress import ProgressCounter
from ..spaces import SPACES, SPHERES, Euclidean
from ..store.layout import Array
from . import coordinate_units
from .coordinate_columns import find_column, format_names
from .options import ReadOptions
from .source import CHUNK_BYTES, SKIP_HINT, RawChunk, Source, error_context

# Text parsing is imported on first use: pyarrow.compute takes as long to import as pyarrow.
if TYPE_CHECKING:
    from .delimited.type_inference import ColumnParser, TypeInferrer

type OutputChunk = tuple[Array, pa.Table | None]


class _Input(NamedTuple):
    source: Source
    columns: dict[str, str]  # the source's name for each of the stream's columns
    convert: crs.Conversion | None = None  # to the stream's frame


class _ParsedChunk(NamedTuple):
    input: _Input
    points: Array
    cells: pa.RecordBatch


class PointStream:
    """The result of `read_points`. Each iteration reads the sources, and a pipe can be read only once."""

    def __init__(
        self,
        sources: Sequence[Source],
        columns: Sequence[str] | None,
        types: Mapping[str, str],
        options: ReadOptions,
        frame: crs.Frame | None = None,
    ) -> None:
        if not sources:
            raise ValueError("there is no input file to read")
        first = sources[0]
        self.paths = [source.path for source in sources if source.is_file]
        self.withheld_count = 0  # rows that the files flag as not to be used, in the latest pass
        # Invalid rows raise here, before a build sees them, so the build then skips only the withheld ones.
        self.invalid = "skip" if any(source.has_withheld_rows for source in sources) else options.invalid
        self._options = options

        with error_context(first.label):
            names = _get_data_columns(first) if columns is None else _resolve_names(first.header, columns)
        spellings = _group_by_folded_name(types)
        self.columns = [
            name if name in types else spellings.get(fold_name(name), [name])[0] for name in dict.fromkeys(names)
        ]
        self._optional_columns = first.unnamed_columns - set(types) if columns is None else frozenset()
        self._inputs = [self._match_columns(source, first, keep_all=columns is None) for source in sources]
        coordinate_units.require_one_frame(sources)
        self._set_frame(frame or _get_source_frame(sources))
        self._source_types = _promote_source_types(self._inputs, require_storable=frame is None)
        self._types = {name: _to_arrow_type(type_name) for name, type_name in types.items()} | self._source_types

    def convert_to_frame(self, frame: crs.Frame) -> PointStream:
        """Return a stream of the same rows in the space, axis order, units and system of `frame`."""
        stream = copy.copy(self)
        stream._set_frame(frame)
        return stream

    def __iter__(self) -> Iterator[OutputChunk]:
        withheld_counts: list[int] = []
        inferrers = {
            name: self._start_inference(name)
            for source, columns, _ in self._inputs
            for name, source_name in columns.items()
            if source_name not in source.types
        }
        chunks = _run_jobs(self._iter_parse_jobs(inferrers, withheld_counts))
        if inferrers:
            chunks = self._spool_chunks(chunks)
        yield from _run_jobs(self._iter_convert_jobs(chunks, inferrers))
        self.withheld_count = sum(withheld_counts)

    def _match_columns(self, source: Source, first: Source, *, keep_all: bool) -> _Input:
        with error_context(source.label):
            expected, actual = first.frame, source.frame
            is_convertible = expected.space == actual.space or crs.have_crs(expected, actual)
            if expected.dims != actual.dims or not is_convertible:
                raise ValueError(
                    f"the coordinates are {format_names(source.coordinate_names)}, but those of "
                    f"{first.label} are {format_names(first.coordinate_names)}"
                )
            absent = self._optional_columns - source.unnamed_columns
            names = [name for name in self.columns if name not in absent]
            columns = dict(zip(names, _resolve_names(source.header, names)))
            used = set(columns.values())
            extra = [name for name in _get_data_columns(source) if name not in used]
            if keep_all and set(extra) - source.unnamed_columns:
                raise ValueError(f"{first.label} lacks {format_names(extra)}; name the shared ones with `columns=`")
        return _Input(source, columns)

    def _set_frame(self, target: crs.Frame) -> None:
        native = _get_source_frame([input_.source for input_ in self._inputs])
        self.coordinate_units = target.units and list(target.units)
        inputs, has_same_units = [], True
        for source, columns, _ in self._inputs:
            frame = source.frame
            if frame.crs is None and frame.space == native.space:
                frame = frame._replace(crs=native.crs)
            with error_context(source.label):
                transform = crs.make_conversion(frame, target, "points")
                self._check_names(source, target)
                scale = self._plan_unit_conversion(source, frame.crs or target.crs, target)
            has_same_units &= scale is None
            inputs.append(_Input(source, columns, _compose_conversions(scale, transform)))
        self._inputs, self.space, self.ndim, self.crs = inputs, target.space, target.dims, target.crs
        has_same_axes = (native.space, native.dims) == (target.space, target.dims)
        has_stale_names = not has_same_units and any(map(get_heading_unit, native.names or ()))
        target_names = tuple(target.names or get_default_axis_names(target.space, target.dims))
        self.names = native.names if has_same_axes and not has_stale_names else target_names
        self._dtype = np.result_type(*map(_get_point_dtype, inputs))

    def _check_names(self, source: Source, target: crs.Frame) -> None:
        """Coordinates that were detected by conventional names, x and y, must match the index's names."""
        is_order_known = self._options.request.names or source.has_geometry or source.crs
        if target.names and not is_order_known and source.frame.space == target.space == Euclidean.name:
            axes = Euclidean.axes if target.crs else ()
            require_matching_names(target.names, source.frame.names, axes, "points")

    def _plan_unit_conversion(self, source: Source, source_crs: str | None, target: crs.Frame) -> crs.Conversion | None:
        """Also records in `coordinate_units` any unit that `source` is the first to declare."""
        if not any(declared := coordinate_units.get_coordinate_units(source)):
            return None
        target_units = resolve_axis_units(declared, source_crs, self.coordinate_units, target.names)
        if source_crs is None:
            self.coordinate_units = target_units = fill_missing_units(target_units, declared) or target_units
        return coordinate_units.make_unit_conversion(declared, target_units)

    def _start_inference(self, name: str) -> TypeInferrer:
        from .delimited.type_inference import TypeInferrer

        return TypeInferrer(name, self._types.get(name), self._options.date_order)

    def _iter_parse_jobs(
        self, inferrers: Mapping[str, TypeInferrer], withheld_counts: list[int]
    ) -> Iterator[Callable[[], _ParsedChunk]]:
        def parse_chunk(input_: _Input, read_chunk: Callable[[], RawChunk]) -> _ParsedChunk:
            source = input_.source
            with error_context(source.label):
                chunk = read_chunk()
                if self._options.missing:
                    from .missing_values import mask_missing_values

                    chunk = mask_missing_values(chunk, self._options.missing, source.decimal)
                points = self._validate_points(chunk, input_)
                skipped = _find_skipped_rows(points) if inferrers else None
                for (name, source_name), cells in zip(input_.columns.items(), chunk.columns):
                    if source_name not in source.types:
                        inferrers[name].observe_cells(cells, skipped, source.decimal, chunk.locate_row)
            points = np.ascontiguousarray(points, self._dtype)
            if chunk.withheld is not None:
                withheld_counts.append(int(chunk.withheld.sum()))
            return _ParsedChunk(input_, points, pa.record_batch(chunk.columns, names=list(input_.columns)))

        for input_ in self._inputs:
            with error_context(input_.source.label):
                for job in input_.source.iter_jobs(list(input_.columns.values())):
                    yield partial(parse_chunk, input_, job)

    def _validate_points(self, chunk: RawChunk, input_: _Input) -> Array:
        """Convert the points to the stream's frame. An invalid row raises, or becomes NaN if skipped."""
        source, _, convert = input_
        original = chunk.points
        if units := coordinate_units.get_angle_units(source):
            original = coordinate_units.convert_to_degrees(original, units)
        points = convert(original) if convert else original
        is_valid = SPACES[self.space].find_valid_coordinates(points)
        if chunk.withheld is not None:
            points = np.where(chunk.withheld[:, None], np.nan, points)
            is_valid[chunk.withheld] = True
        if is_valid.all():
            return points
        if self._options.skip_invalid:
            return np.where(is_valid.all(axis=1, keepdims=True), points, np.nan)
        row, axis = map(int, np.argwhere(~is_valid)[0])
        if convert and np.isfinite(original[row]).all() and not np.isfinite(points[row]).all():
            problem = f"{tuple(original[row].tolist())} cannot be transformed to the index's reference system."
        elif np.isfinite(value := points[row, axis]):
            limit = SPHERES[self.space].limits[axis]
            problem = f"{value} is beyond ±{limit:g} degrees. Are the columns swapped, or not in degrees?"
        else:
            problem = f"the coordinate is missing or not finite ({value})."
        column = "" if convert else f", column {source.coordinate_names[axis]!r}"
        raise ValueError(f"{chunk.locate_row(row)}{column}: {problem} {SKIP_HINT}")

    def _spool_chunks(self, chunks: Iterator[_ParsedChunk]) -> Iterator[_ParsedChunk]:
        """Yield `chunks` only after all are parsed, since the last cell can change a column's type.

        Spooling them to a temporary file costs less than parsing twice, and also works for a pipe.
        """
        entries, schema = [], pa.schema([])
        counter = ProgressCounter(self._options.progress, "parsing", None)
        with tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=self._options.scratch) as file:
            for input_, points, cells in chunks:
                file.write(points.reshape(-1).data)
                schema = schema if schema == cells.schema else cells.schema  # one copy, as it may be large
                entries.append((input_, len(points), schema, file.write(cells.serialize())))
                counter.add(len(points))
            file.seek(0)
            for input_, row_count, schema, byte_count in entries:
                points = np.empty((row_count, self.ndim), self._dtype)
                file.readinto(points.reshape(-1).data)
                cells = pa.ipc.read_record_batch(pa.py_buffer(file.read(byte_count)), schema)
                yield _ParsedChunk(input_, points, cells)

    def _iter_convert_jobs(
        self, chunks: Iterator[_ParsedChunk], inferrers: Mapping[str, TypeInferrer]
    ) -> Iterator[Callable[[], OutputChunk]]:
        empty = _ParsedChunk(self._inputs[0], np.empty((0, self.ndim), self._dtype), pa.record_batch([], names=[]))
        first = next(chunks, empty)  # runs type inference to its end
        parsers = {name: inferrer.select_parser() for name, inferrer in inferrers.items()}
        schema = pa.schema(
            self._make_field(name, self._resolve_type(name, parsers.get(name)))
            for name in self.columns
            if name not in self._optional_columns or inferrers[name].has_values
        )
        yield partial(_convert_chunk, first, parsers, schema)
        for chunk in chunks:
            yield partial(_convert_chunk, chunk, parsers, schema)

    def _make_field(self, name: str, datatype: pa.DataType) -> pa.Field:
        """A numeric column has the first unit that is declared for it, and is float64 if others follow."""
        declared = [unit for input_ in self._inputs if (unit := _get_column_unit(input_, name))]
        if not declared or not (pa.types.is_integer(datatype) or pa.types.is_floating(datatype)):
            return pa.field(name, datatype)
        has_one_unit = all(are_equivalent(unit, declared[0]) for unit in declared)
        return pa.field(name, datatype if has_one_unit else pa.float64(), metadata={"unit": declared[0]})

    def _resolve_type(self, name: str, parser: ColumnParser | None) -> pa.DataType:
        if parser is None:
            return self._types[name]
        expected = self._types.get(name, parser.type)
        timezone = getattr(parser.type, "tz", None)
        if (timezone is None) == (getattr(expected, "tz", None) is None):
            return expected
        if name in self._source_types or not pa.types.is_timestamp(expected):
            raise ValueError(f"column {name!r} mixes times with and without a time zone; use one or the other")
        # A type name has no time zone, so the text decides, and an update checks that against the index.
        return pa.timestamp(expected.unit, timezone)


def _run_jobs[Result](jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    return threads.map_in_order(operator.call, jobs, pa.cpu_count())


def _convert_chunk(chunk: _ParsedChunk, parsers: Mapping[str, ColumnParser], schema: pa.Schema) -> OutputChunk:
    source, source_names, _ = chunk.input
    columns = dict(zip(chunk.cells.schema.names, chunk.cells.columns))
    skipped = _find_skipped_rows(chunk.points) if parsers else None
    arrays = []
    for field in schema:
        name = field.name
        if name not in columns:
            arrays.append(pa.nulls(len(chunk.points), field.type))
            continue
        with error_context(f"{source.label}: column {name!r} cannot be stored as {field.type}"):
            values = columns[name]
            if source_names[name] not in source.types:
                values = parsers[name].parse_lossless(values, skipped, source.decimal, field.type)
            values = cast_array(values, field.type)
        unit = field.metadata and _get_column_unit(chunk.input, name)
        if unit and not are_equivalent(unit, target_unit := field.metadata[b"unit"].decode()):
            with error_context(source.label):
                values = convert_values(name, convert_column(name, values), unit, target_unit).to_arrow()
        arrays.append(values)
    return chunk.points, pa.Table.from_arrays(arrays, schema=schema) if arrays else None


def _get_column_unit(input_: _Input, name: str) -> str | None:
    return normalize_unit(input_.source.units.get(input_.columns[name])) if name in input_.columns else None


def _compose_conversions(first: crs.Conversion | None, second: crs.Conversion | None) -> crs.Conversion | None:
    return (lambda points: second(first(points))) if first and second else first or second


def _find_skipped_rows(points: Array) -> pa.Array | None:
    is_skipped = np.isnan(points[:, 0])
    return to_arrow(is_skipped) if is_skipped.any() else None


def _get_source_frame(sources: Sequence[Source]) -> crs.Frame:
    """Return the first source's frame, with the first reference system that is declared for its space."""
    frame = sources[0].frame
    source = next((source for source in sources if source.crs and source.frame.space == frame.space), sources[0])
    with error_context(source.label):
        return frame._replace(crs=crs.get_stored_crs(frame.space, source.crs))


def _get_point_dtype(input_: _Input) -> np.dtype:
    with error_context(input_.source.label):
        is_converted = coordinate_units.get_angle_units(input_.source) or input_.convert
    return np.dtype(np.float64) if is_converted else input_.source.dtype


def _group_by_folded_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(fold_name(name), []).append(name)
    return groups


def _resolve_names(header: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return each name as `header` spells it, without scanning the header for each."""
    groups = _group_by_folded_name(header)
    lookups = ((name, groups.get(fold_name(name), header)) for name in names)
    return [candidates[find_column(name, candidates)] for name, candidates in lookups]


def _get_data_columns(source: Source) -> list[str]:
    coordinates = set(source.coordinate_names)
    return [name for name in source.header if name not in coordinates]


def _to_arrow_type(type_name: str) -> pa.DataType:
    return pa.string() if type_name == "text" else pa.from_numpy_dtype(np.dtype(type_name))


def _promote_source_types(inputs: Sequence[_Input], *, require_storable: bool) -> dict[str, pa.DataType]:
    """Return, for each column that some source types, a type that is wide enough for all of them."""
    types: dict[str, pa.DataType] = {}
    for source, columns, _ in inputs:
        with error_context(source.label):
            for name, source_name in columns.items():
                if (datatype := source.types.get(source_name)) is None:
                    continue
                if require_storable and not _is_storable(datatype):
                    raise ValueError(
                        f"column {name!r} holds {datatype}, which an index cannot store; "
                        "name the columns to keep with `columns=`"
                    )
                types[name] = promote_arrow_types(name, types.get(name, datatype), datatype)
    return types


def _is_storable(datatype: pa.DataType) -> bool:
    types = pa.types
    checks = (types.is_boolean, types.is_integer, types.is_floating, types.is_string, types.is_timestamp)
    return types.is_date(datatype) or any(check(datatype) for check in checks)
