"""Attribute columns for the geometry data that is not a coordinate: measures and secondary geometries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..inputs.axis_names import find_name_matches
from ..inputs.geometries import Geometry, import_shapely
from ..runtime.arrow_bridge import to_arrow

_WKT_DECIMALS = 40  # enough for every float64 to round-trip; shapely's -1 keeps only 16


class DerivedColumn(NamedTuple):
    """A column that `convert` computes from the values of the geometry column `source_name`."""

    source_name: str
    type: pa.DataType
    convert: Callable[[Any], pa.Array]


def derive_wkt_columns(geometry: Geometry | None) -> dict[str, DerivedColumn]:
    """Return a text column for each secondary geometry, under its own name."""
    return {
        secondary.name: DerivedColumn(secondary.name, pa.string(), partial(_convert_to_wkt, secondary))
        for secondary in (geometry.secondary if geometry else ())
    }


def derive_measure_column(geometry: Geometry, sample: Any, header: Sequence[str]) -> dict[str, DerivedColumn]:
    """Return the column of M values, or no column if the points in `sample` have none."""
    if sample is None or geometry.read_measures(sample) is None:
        return {}
    name = "geometry_m" if find_name_matches("m", header) else "m"
    return {name: DerivedColumn(geometry.name, pa.float64(), partial(_convert_to_measures, geometry))}


def _convert_to_wkt(geometry: Geometry, values: Any) -> pa.Array:
    texts = import_shapely().to_wkt(geometry.to_shapely(values), rounding_precision=_WKT_DECIMALS)
    column = pa.array(texts, pa.string())
    if column.null_count > getattr(values, "null_count", len(column)):
        raise ValueError(
            f"column {geometry.name!r} has a geometry that is corrupt or has curved edges; select the "
            "columns to keep with `columns=`"
        )
    return column


def _convert_to_measures(geometry: Geometry, values: Any) -> pa.Array:
    measures = geometry.read_measures(values)
    return pa.nulls(len(values), pa.float64()) if measures is None else to_arrow(measures, np.isnan(measures))
