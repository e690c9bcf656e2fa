"""The columns of a table of queries, converted to Arrow to be copied to the result of a join."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..inputs import column_conversion, packing, sky, tables, units
from ..inputs.geometries import Geometry, describe_shapely_column, is_shapely
from . import geoarrow

# Arrow's `take` does not support the view types.
_VIEW_TYPE_CASTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def encode_geometry_column(table: tables.Table) -> tables.Table:
    """Convert shapely objects to WKB once, since each pass over them costs as much as the search."""
    if not (geometry := table.geometry) or geometry.encoding != "shapely":
        return table
    index, values = [*map(str, table.labels)].index(geometry.name), [*table.columns]
    if np.ndim(values[index]) != 1:
        return table
    values[index] = geoarrow.encode_shapely(values[index])
    return tables.Table(table.labels, values, geometry._replace(encoding="wkb", declared_crs=geometry.crs))


def collect_query_columns(queries: object, table: tables.Table | None, shape: tuple[int, ...]) -> pa.Table | None:
    """Return one row per query of a batch of `shape`, in C order. `table` is the queries' columns, if any."""
    if isinstance(queries, pa.Table):
        return _normalize_arrow_table(queries, table.geometry if table else None)
    if table is None:
        is_row_list = isinstance(queries, list | tuple) and queries and isinstance(queries[0], Mapping)
        return pa.Table.from_pylist(queries) if is_row_list else None
    column_tables = []
    for label, column in [*_get_named_index_levels(queries), *zip(table.labels, table.columns)]:
        if (geometry := table.geometry) and geometry.name == str(label) and geometry.encoding != "shapely":
            column_tables.append(geoarrow.encode_arrow(geometry, column))
        elif sky.is_sky(column):
            degrees = sky.to_icrs_degrees(column)
            for index, axis in enumerate(("ra", "dec")):
                column_tables.append(_convert_column(f"{label}_{axis}", degrees[..., index], shape))
        else:
            column_tables.append(_convert_column(str(label), column, shape))
    schema = pa.schema(column_table.field(0) for column_table in column_tables)
    return pa.Table.from_arrays([column_table.column(0) for column_table in column_tables], schema=schema)


def _normalize_arrow_table(table: pa.Table, geometry: Geometry | None) -> pa.Table:
    if _VIEW_TYPE_CASTS.keys() & set(table.schema.types):
        fields = (field.with_type(_VIEW_TYPE_CASTS.get(field.type, field.type)) for field in table.schema)
        table = table.cast(pa.schema(fields))
    if geometry is None:
        return table
    encoded = geoarrow.encode_arrow(geometry, table[geometry.name])
    return table.set_column(table.schema.get_field_index(geometry.name), encoded.field(0), encoded.column(0))


def _get_named_index_levels(frame: Any) -> list[tuple[object, object]]:
    """Return the levels of a DataFrame's index that have names, which count as columns."""
    if not hasattr(type(frame), "set_index"):
        return []
    names = enumerate(frame.index.names)
    return [(name, frame.index.get_level_values(index).to_series()) for index, name in names if name is not None]


def _convert_column(name: str, column: Any, shape: tuple[int, ...]) -> pa.Table:
    if is_shapely(column):
        crs = describe_shapely_column(name, column).crs
        return geoarrow.make_geometry_table(name, geoarrow.encode_shapely(column), crs)
    column, unit = column if isinstance(column, tables.UnitColumn) else (column, units.get_unit(column))
    try:
        values = _convert_values(name, column, shape)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise ValueError(
            f"the queries' column {name!r} cannot be copied to the result; drop or convert it: {error}"
        ) from None
    if len(values) != math.prod(shape):
        raise ValueError(f"the queries' column {name!r} needs one value for each query, of shape {shape}")
    field = pa.field(name, values.type, metadata=None if unit is None else {"unit": str(unit)})
    return pa.Table.from_arrays([values], schema=pa.schema([field]))


def _convert_values(name: str, column: Any, shape: tuple[int, ...]) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(type(column), "iloc"):
        return pa.Array.from_pandas(column)
    if isinstance(column, list | tuple) and len(shape) == 1:
        return pa.array(column, from_pandas=True)
    array = units.strip_metadata(column, packing.get_attributes(column))
    values = column_conversion.convert_column(name, array.ravel()).to_arrow()
    for size in reversed(array.shape[len(shape) :]):  # a vector in each row, as catalogs have
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
