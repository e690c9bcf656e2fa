"""Sources for tables and geometries in memory, and for Arrow streams."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ..inputs import tables
from ..inputs.axis_names import fold_name
from ..inputs.column_conversion import convert_column
from ..inputs.geometries import Geometry
from ..store.layout import Array
from .arrow_source import ArrowSource, StreamedSource
from .options import ReadOptions
from .source import TABLE_LABEL, make_row_locator


class ArrowStreamSource(StreamedSource):
    is_file = False

    def __init__(self, stream: object, options: ReadOptions) -> None:
        super().__init__(TABLE_LABEL, options)
        self._stream, reader = stream, pa.RecordBatchReader.from_stream(stream)
        self._start_reader(reader)
        self._read_schema(reader.schema)

    def _reopen_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        if not hasattr(type(self._stream), "__len__"):
            raise ValueError("a stream can be read only once")
        return iter(pa.RecordBatchReader.from_stream(self._stream))


class TableSource(ArrowSource):
    """Only the columns that are needed are converted."""

    is_file = False

    def __init__(self, table: tables.Table, selected: Sequence[str] | None, options: ReadOptions) -> None:
        super().__init__(TABLE_LABEL, options)
        table = table._replace(labels=[*map(str, table.labels)])
        columns, unit_columns = tables.get_named_columns(table), dict(zip(table.labels, table.columns))
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            raise ValueError(f"the columns differ in length: {sorted(lengths)}")
        self._geometry_values = columns[table.geometry.name] if table.geometry else None
        self._find_coordinates(table.labels, table.geometry)
        needed = {*map(fold_name, [*self.coordinate_names, *(self.header if selected is None else selected)])}
        names = [name for name in self.header if fold_name(name) in needed and name not in self._axes]
        derived, self._derived_columns = self._derived_columns, {}  # converted here, and not by batch
        arrays = {
            name: derived[name].convert(columns[derived[name].source_name])
            if name in derived
            else _to_arrow_column(name, columns[name])
            for name in names
        }
        if self._geometry:  # a placeholder, so that batches have the right length
            arrays[self._geometry.name] = pa.nulls(len(self._points))
        self._table = pa.table(arrays)
        self._find_types(self._table.schema)
        declared = {name: tables.get_column_unit(unit_columns[name]) for name in names if name not in derived}
        self.units = {**self.units} | {name: str(unit) for name, unit in declared.items() if unit is not None}

    def _count_geometry_axes(self, geometry: Geometry) -> int:
        self._points = geometry.read_coordinates(self._geometry_values, make_row_locator(0))
        return self._points.shape[1]

    def _read_sample(self, name: str) -> object:
        return self._geometry_values

    def _read_geometry_points(self, batch: pa.Table, first_row: int) -> Array:
        return self._points[first_row : first_row + len(batch)]

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        return iter(self._table.select(names).to_batches())


def _to_arrow_column(name: str, column: object) -> pa.Array:
    try:
        return convert_column(name, column).to_arrow()
    except TypeError as error:  # an index cannot store the type, but a join can copy it to its result
        try:
            return pa.array(column, from_pandas=True)
        except pa.ArrowException, TypeError:
            raise error from None
