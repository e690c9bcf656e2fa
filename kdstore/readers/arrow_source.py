"""The base class for sources whose rows arrive as Arrow batches, with their types, units and geometry."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from ..inputs import crs
from ..inputs.axis_names import fold_name
from ..inputs.geometries import Geometry, find_primary_geometry, pad_axes
from ..inputs.numbers import RowLocator, require_exact_integers
from ..inputs.tables import get_field_unit
from ..inputs.units import get_heading_unit
from ..runtime.arrow_bridge import cast_array, to_arrow, to_numpy
from ..spaces import LatLon
from ..store.layout import Array
from .astropy_header import AstropyHeader, parse_astropy_header
from .geometry_columns import derive_measure_column, derive_wkt_columns
from .options import ReadOptions
from .source import CHUNK_BYTES, RawChunk, Source, choose_point_dtype, get_chunk_row_count, make_row_locator


class ArrowSource(Source):
    """In `header`, a geometry column is replaced by one name for each of its axes."""

    geometry: Geometry | None = None  # the primary geometry column
    _geometry: Geometry | None = None  # the same, if the coordinates come from it
    _astropy_header: AstropyHeader | None = None
    _rejects_measures = False  # the first batch has no M values, so there is no column for them
    _axes: Sequence[str] = ()  # the names of the geometry's x, y and perhaps z

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path, self._options = path, options
        self.decimal = options.decimal or "."

    @abstractmethod
    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches that have at least the columns `names`."""

    def _read_schema(self, schema: pa.Schema) -> None:
        self._find_coordinates(schema.names, find_primary_geometry(schema))
        self._find_types(schema)

    def _find_coordinates(self, names: Sequence[str], geometry: Geometry | None) -> None:
        request = self._options.request
        self.geometry, self._derived_columns = geometry, derive_wkt_columns(geometry)
        geometry_columns = (geometry.name, *geometry.bbox_columns) if geometry else ()
        self.header = [name for name in names if name not in geometry_columns]
        if len(set(self.header)) < len(self.header):
            raise ValueError(f"column names must be distinct, not {self.header}")
        if geometry is None or request.prefers_columns(self.header):
            self.coordinates = request.select_by_name(self.header)
            return
        try:
            dims = self._count_geometry_axes(geometry)
        except ValueError:
            if not request.is_satisfied_by(self.header):
                raise
            self.coordinates = request.select_by_name(self.header)  # such as polygons with their centroids
            return
        geometry_crs, used_names = geometry.crs, {*map(fold_name, self.header)}
        is_geographic = crs.is_geographic(geometry_crs)
        requests_xy = {"x", "y"} & {*map(fold_name, request.names or ())}
        is_angles = not requests_xy and request.choose_geometry_space(is_geographic, geometry_crs) == LatLon.name
        axes = (("lon", "lat", "z") if is_angles else ("x", "y", "z"))[:dims]
        self._axes = [f"geometry_{axis}" if axis in used_names else axis for axis in axes]
        self._geometry, self.has_geometry = geometry, True
        measure_column = derive_measure_column(geometry, self._read_sample(geometry.name), self.header)
        self._derived_columns |= measure_column
        self._rejects_measures = self._options.keeps_all_columns and not measure_column
        self.header += [*self._axes, *measure_column]
        self.coordinates, self.crs = request.select_geometry_axes(self.header, self._axes, geometry_crs, is_geographic)
        if len(self.coordinates.positions) > 2 and request.default_space is None:
            crs.require_one_unit(self.crs)

    def _count_geometry_axes(self, geometry: Geometry) -> int:
        """Use the declared geometry types, or else the first batch."""
        if geometry.geometry_types and {*geometry.geometry_types} <= {"Point", "Point Z"}:
            return 2 + ("Point Z" in geometry.geometry_types)
        sample = self._read_sample(geometry.name)
        return 2 if sample is None else geometry.read_coordinates(sample, make_row_locator(0)).shape[1]

    def _read_sample(self, name: str) -> pa.Array | None:
        return next((batch[name] for batch in self._iter_batches([name]) if len(batch)), None)

    def _find_types(self, schema: pa.Schema) -> None:
        if text := (schema.metadata or {}).get(b"table_meta_yaml"):
            self._astropy_header = parse_astropy_header(text.decode())
        self.units = self._find_heading_units() | _find_units(schema, self._astropy_header)
        # Decimals are read as text, and become numbers only if that preserves their digits.
        self.types = {
            field.name: _normalize_type(field.type)
            for field in schema
            if not (pa.types.is_decimal(field.type) or pa.types.is_null(field.type))
        } | dict.fromkeys(self._axes, pa.float64())
        self.types |= {name: column.type for name, column in self._derived_columns.items()}
        names = self.coordinate_names
        types = [self.types.get(name, pa.string()) for name in names]
        samples = [pa.nulls(0, pa.float64() if datatype == pa.string() else datatype) for datatype in types]
        self.dtype = choose_point_dtype([to_numpy(sample).dtype for sample in samples], names)

    def _find_heading_units(self) -> dict[str, str]:
        return {name: unit for name in self.coordinate_names if (unit := get_heading_unit(name))}

    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        needed = dict.fromkeys([*self.coordinate_names, *columns])
        if self._astropy_header:
            sky_names = self.coordinate_names if self.coordinates.space == "radec" else []
            self._astropy_header.require_applied(needed, sky_names)
        source_names = {name: column.source_name for name, column in self._derived_columns.items()}
        stored_names = [source_names.get(name, name) for name in needed if name not in self._axes]
        stored_names += [self._geometry.name] if self._geometry else []
        stored_names = list(dict.fromkeys(stored_names))
        first_row = 0
        for batches in _group_batches(self._iter_batches(stored_names), get_chunk_row_count(len(needed))):
            yield partial(self._read_chunk, batches, columns, first_row)
            first_row += sum(map(len, batches))

    def _read_chunk(self, batches: list[pa.RecordBatch], columns: Sequence[str], first_row: int) -> RawChunk:
        batch, locate_row = pa.Table.from_batches(batches), make_row_locator(first_row)
        geometry_axes = dict(zip(self._axes, self._read_geometry_points(batch, first_row).T)) if self._axes else {}
        axes = [
            geometry_axes[name]
            if name in geometry_axes
            else self._read_axis(self._read_column(batch, name), name, locate_row)
            for name in self.coordinate_names
        ]
        cells = [
            to_arrow(geometry_axes[name], np.isnan(geometry_axes[name]))
            if name in geometry_axes
            else self._read_column(batch, name)
            for name in columns
        ]
        points = np.stack(axes, axis=1, dtype=self.dtype) if axes else np.empty((len(batch), 0))
        return RawChunk(points, cells, locate_row)

    def _read_geometry_points(self, batch: pa.Table, first_row: int) -> Array:
        assert self._geometry is not None
        values, locate_row = batch[self._geometry.name], make_row_locator(first_row)
        points = self._geometry.read_coordinates(values, locate_row)
        has_extra_axis = points.shape[1] > len(self._axes) and self._options.request.names is None
        if has_extra_axis and (has_height := ~np.isnan(points[:, 2])).any():
            raise ValueError(
                f"{locate_row(int(has_height.argmax()))}: the point has a height, but the first rows have "
                "none; give a height to every point or to none"
            )
        measures = self._geometry.read_measures(values) if self._rejects_measures else None
        if measures is not None and (has_measure := ~np.isnan(measures)).any():
            raise ValueError(
                f"{locate_row(int(has_measure.argmax()))}: the point has an M value, but the first rows have "
                "none; move a point with an M value to the first row, or pass `columns=` to omit M values"
            )
        return pad_axes(points, len(self._axes))

    def _read_column(self, batch: pa.Table, name: str) -> pa.Array:
        if derived := self._derived_columns.get(name):
            return derived.convert(batch[derived.source_name])
        values = batch[name]
        if pa.types.is_dictionary(datatype := values.type) and pa.types.is_string_view(datatype.value_type):
            values = values.cast(pa.dictionary(datatype.index_type, pa.string()))  # Arrow cannot decode views
        values = cast_array(values, self.types.get(name, pa.string()))
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def _read_axis(self, values: pa.Array, name: str, locate_row: RowLocator) -> Array:
        if values.type == pa.string():
            import pyarrow.compute as pc

            from .delimited.value_parsers import parse_coordinate

            cells = pc.utf8_trim_whitespace(values)
            return parse_coordinate(
                cells, name, self.decimal, skip_invalid=self._options.skip_invalid, locate_row=locate_row
            )
        if pa.types.is_integer(values.type):
            filled = values.fill_null(0) if values.null_count else values
            require_exact_integers(to_numpy(filled), name, locate_row)
        return to_numpy(values)


class StreamedSource(ArrowSource):
    """A source whose reader is costly or impossible to reopen, so its first batch is retained."""

    def _start_reader(self, reader: pa.RecordBatchReader) -> None:
        self._first = next((batch for batch in reader if len(batch)), None)
        self._unread: pa.RecordBatchReader | None = reader

    @abstractmethod
    def _reopen_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Return the batches for any pass but the first."""

    def _read_sample(self, name: str) -> pa.Array | None:
        return None if self._first is None else self._first[name]

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        first, reader = self._first, self._unread
        self._first = self._unread = None
        batches = self._reopen_batches(names) if reader is None else () if first is None else chain([first], reader)
        yield from (batch.select(names) for batch in batches)


def _find_units(schema: pa.Schema, header: AstropyHeader | None) -> dict[str, str]:
    columns = header.columns if header else {}
    units = {name: unit for name, attributes in columns.items() if (unit := attributes.get("unit"))}
    return units | {field.name: unit for field in schema if (unit := get_field_unit(field))}


def _group_batches(batches: Iterator[pa.RecordBatch], max_rows: int) -> Iterator[list[pa.RecordBatch]]:
    """Yield groups of batches that reach CHUNK_BYTES or `max_rows`. A longer batch is split first."""
    group, byte_count, row_count = [], 0, 0
    for batch in batches:
        row_bytes = batch.get_total_buffer_size() / max(len(batch), 1)
        for start in range(0, len(batch), max_rows):
            group.append(batch_slice := batch.slice(start, max_rows))
            byte_count += round(row_bytes * len(batch_slice))
            row_count += len(batch_slice)
            if byte_count >= CHUNK_BYTES or row_count >= max_rows:
                yield group
                group, byte_count, row_count = [], 0, 0
    if row_count:
        yield group


def _normalize_type(datatype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(datatype):
        return _normalize_type(datatype.value_type)
    if getattr(datatype, "extension_name", None) == "arrow.json":
        return pa.string()
    if pa.types.is_large_string(datatype) or pa.types.is_string_view(datatype) or pa.types.is_time(datatype):
        return pa.string()
    return pa.float32() if datatype == pa.float16() else datatype
