"""A uniform view of any library's table as a list of columns, which are not yet converted."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import packing, units

if TYPE_CHECKING:
    import pyarrow as pa

    from .geometries import Geometry


class UnitColumn(NamedTuple):
    """A column with the unit that its table declares."""

    values: Any
    unit: object


class Table(NamedTuple):
    """Labeled columns. In a single row, each column is a scalar."""

    labels: list[Any]
    columns: list[Any]
    geometry: Geometry | None = None
    astropy_table: Any = None  # the origin of the columns, whose metadata may declare a sky frame

    @property
    def names(self) -> list[str] | None:
        is_named = self.labels and all(isinstance(label, str) for label in self.labels)
        return [*map(str, self.labels)] if is_named else None


def as_table(value: Any) -> Table | None:
    """Return the columns of a table, a row or a mapping, and None for any other object."""
    cls = type(value)
    if cls is Table:
        return value
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return Table(list(value.dtype.names), [value[name] for name in value.dtype.names])
    if cls in (list, tuple) and value and hasattr(value[0], "_fields") and len({*map(type, value)}) == 1:
        return Table(list(value[0]._fields), [*map(list, zip(*value))])
    if cls in (np.ndarray, list, tuple):
        return None
    if hasattr(cls, "colnames"):  # astropy
        columns, is_row = [value[name] for name in value.colnames], hasattr(cls, "table")
        if is_row:
            columns = _attach_units(columns, [units.get_unit(value.table[name]) for name in value.colnames])
        return Table(value.colnames, columns, None, value.table if is_row else value)
    if hasattr(cls, "iloc"):
        return _split_pandas(value)
    if isinstance(value, Mapping):
        return _make_table(list(value), list(value.values()))
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return Table(list(value._fields), list(value))  # type: ignore[attr-defined]
    if hasattr(cls, "coords") and hasattr(cls, "ndim") and value.ndim and value.dims[-1] in value.indexes:
        labels = list(value.indexes[value.dims[-1]])  # an xarray's last axis can name the coordinates
        if all(isinstance(label, str) for label in labels):
            return Table(labels, [value[..., axis] for axis in range(len(labels))])
    if not is_arrow_stream(value):
        return None
    import pyarrow as pa

    from .geometries import find_primary_geometry

    table = value if isinstance(value, pa.Table | pa.RecordBatch) else pa.table(value)
    columns = _attach_units(table.columns, [*map(get_field_unit, table.schema)])
    return Table(table.schema.names, columns, find_primary_geometry(table.schema))


def _attach_units(columns: list[Any], column_units: list[Any]) -> list[Any]:
    return [UnitColumn(column, unit) if unit else column for column, unit in zip(columns, column_units)]


def _split_pandas(value: Any) -> Table | None:
    """pandas' Arrow stream is avoided: it adds the index, and fails on any dtype that Arrow lacks."""
    if value.ndim == 2:
        is_geopandas = hasattr(type(value), "set_geometry")
        active_name = getattr(value, "active_geometry_name", None) if is_geopandas else None
        return _make_table(list(value.columns), [column for _, column in value.items()], active_name)
    may_be_named = hasattr(value, "to_numpy") and value.index.dtype.kind in "OSU"
    is_row = may_be_named and any(isinstance(label, str) for label in value.index)
    return Table(list(value.index), list(value)) if is_row else None


def _make_table(labels: list[Any], columns: list[Any], active_name: str | None = None) -> Table:
    if "shapely" not in sys.modules:  # then no column can hold geometries
        return Table(labels, columns)
    from .geometries import describe_shapely_column, is_shapely

    candidates = {str(label): column for label, column in zip(labels, columns) if is_shapely(column)}
    if not candidates:
        return Table(labels, columns)
    name = next(name for name in (active_name, "geometry", *candidates) if name in candidates)
    secondary_names = tuple(candidates.keys() - {name})
    return Table(labels, columns, describe_shapely_column(name, candidates[name], secondary_names))


def as_geometry_table(value: object) -> Table | None:
    """Return an array of geometries as a table of one column, and None for any other object."""
    if "shapely" not in sys.modules and "pyarrow" not in sys.modules:
        return None
    from . import geometries

    if geometries.is_shapely(value):
        return Table(["geometry"], [value], geometries.describe_shapely_column("geometry", value))
    if not is_arrow_stream(value) and (described := geometries.describe_arrow_column(value)):
        return Table(["geometry"], [described[0]], described[1])
    return None


def is_arrow_stream(value: object) -> bool:
    """Whether `value` is a table to read through the Arrow C stream interface, like Polars' or DuckDB's."""
    cls = type(value)
    if not hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "iloc") or hasattr(cls, "colnames"):
        return False
    return not (hasattr(cls, "dtype") or hasattr(cls, "chunks"))  # a single column has the interface too


def iter_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch | pa.Table]:
    """Yield at least one batch, so that an empty stream still gives its columns."""
    yield next(reader, reader.schema.empty_table())
    yield from reader


def get_named_columns(columns: object, *, keep_units: bool = False) -> dict[str, Any]:
    """Return the columns of a mapping or a table by name. With `keep_units`, some are a `UnitColumn`."""
    if columns is None:
        return {}
    if (table := as_table(columns)) is None:
        raise TypeError(f"columns must be a mapping, DataFrame or Arrow table, not {type(columns).__name__}")
    if table.labels and len(set(table.names or ())) < len(table.labels):
        raise ValueError(f"column names must be distinct strings, not {table.labels}")
    values = [*map(drop_unit, table.columns)]
    for name, column in zip(table.labels, values):
        if isinstance(column, str | bytes | set | frozenset | dict) or not hasattr(column, "__len__"):
            raise TypeError(f"the column {name!r} must be a sequence with one value per point")
    return dict(zip(table.names or (), table.columns if keep_units else values))


def get_column_names(points: Any) -> list[str] | None:
    """Return the names of a `Table`'s columns, or of the fields of the first row in a list."""
    table = as_table(points[0]) if type(points) in (list, tuple) and points else points
    return table.names if isinstance(table, Table) else None


def get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, a table or nested lists, without converting them."""
    if type(value) is np.ndarray:
        return value.shape
    if isinstance(value, UnitColumn):
        return get_shape(value.values)
    if table := as_table(value):
        return (*(get_shape(table.columns[0]) if table.columns else (0,)), len(table.columns))
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, list | tuple) and value:
        return (len(value), *get_shape(value[0]))
    return (len(value),) if hasattr(value, "__len__") and not isinstance(value, str | bytes) else ()


def drop_unit(column: Any) -> Any:
    return column.values if isinstance(column, UnitColumn) else column


def get_column_unit(column: object) -> object:
    """Return the unit that a column or its table declares, or None."""
    return units.normalize_unit(column.unit) if isinstance(column, UnitColumn) else units.get_unit(column)


def get_field_unit(field: pa.Field) -> str:
    metadata = field.metadata or {}
    return str((metadata.get(b"unit") or metadata.get(b"units") or b"").decode().strip())


def get_column_length(column: object) -> int:
    return len(drop_unit(column))


def require_one_dimension(name: str, column: object) -> None:
    if len(shape := getattr(column, "shape", (0,))) != 1:
        raise ValueError(f"the column {name!r} must have one value per point, not the shape {shape}")


def slice_rows(column: Any, rows: slice) -> Any:
    if isinstance(column, UnitColumn):
        return column._replace(values=slice_rows(column.values, rows))
    return column.iloc[rows] if hasattr(column, "iloc") else column[rows]


def slice_column(column: object, start: int, stop: int) -> Any:
    """Like `slice_rows`, but apply an HDF5 or Zarr dataset's attributes, which its slices lack."""
    values = slice_rows(column, slice(start, stop))
    if type(values) is not np.ndarray or type(column) is np.ndarray:
        return values
    values, unit = units.strip_metadata(values, packing.get_attributes(column)), units.get_unit(column)
    return values if unit is None else UnitColumn(values, unit)
