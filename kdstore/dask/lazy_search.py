"""Searches whose queries and results are Dask arrays. Each task searches one block, on one thread."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import kdstore

from ..adapting import Door, is_packed, is_table, without_unit
from ..type_aliases import Distance
from .partitions import merge_coordinate_chunks

_NO_FILL = object()


def query(
    index: kdstore.Index, points: Any, k: int = 1, *, max_distance: Distance = np.inf, p: float = 2, eps: float = 0
) -> Any:
    """Find the `k` nearest neighbours of each query, lazily.

    Parameters
    ----------
    index : kdstore.Index
        Any index that the workers can open, sharded or not.
    points : Dask array of shape (..., d), Dask DataFrame, or array_like
        The queries, in the index's coordinate order. A DataFrame's columns are matched by name.
    k, max_distance, p, eps : optional
        As for `Index.query`, but `max_distance` is one value for all queries.

    Returns
    -------
    distances, ids : Dask arrays of shape (..., k)
        Chunked as the queries are. Pass both to one `dask.compute`, so that the search runs once.

    Raises
    ------
    ValueError
        If an option is invalid, or `points` does not have the index's dimension.

    Examples
    --------
    >>> import dask.array as da, kdstore.dask
    >>> index = kdstore.build(None, [[0, 0], [3, 4]])
    >>> kdstore.dask.query(index, da.ones((1, 2)), k=2).ids.compute()
    array([[0, 1]])
    """
    options: dict[str, Any] = {"k": k, "max_distance": max_distance, "p": p, "eps": eps, "workers": 1}
    empty = index.query(np.empty((0, index.ndim)), **options)  # validates the options eagerly
    points = _convert_queries(index, points)
    record_dtype = np.dtype([("distances", np.float64), ("ids", np.int64)])

    def query_block(index: kdstore.Index, block: np.ndarray) -> np.ndarray:
        neighbors = index.query(block, **options)
        records = np.empty(neighbors.ids.shape, record_dtype)
        records["distances"], records["ids"] = neighbors
        return records

    records = _map_blocks(query_block, index, points, record_dtype, chunks=(*points.chunks[:-1], (k,)))
    return type(empty)(*(records.map_blocks(_extract_field, name, dtype=record_dtype[name]) for name in empty._fields))


def count_radius(index: kdstore.Index, points: Any, r: Distance, *, p: float = 2) -> da.Array:
    """Count the points within distance `r` of each query, lazily.

    Parameters
    ----------
    index, points : as for `kdstore.dask.query`
    r : float, str or quantity
        One radius for all queries, inclusive, in the unit of the index's distances unless it has its own.
    p : float, default 2
        The Minkowski power.

    Returns
    -------
    Dask array of int64, of shape (...)

    Examples
    --------
    >>> import dask.array as da, kdstore.dask
    >>> index = kdstore.build(None, [[0, 0], [3, 4]])
    >>> kdstore.dask.count_radius(index, da.zeros((1, 2)), 5).compute()
    array([2])
    """
    r = Door.of(index).distance(r, "r")
    index.count_radius(np.empty((0, index.ndim)), r, p=p)  # validates the options eagerly
    points = _convert_queries(index, points)

    def count_block(index: kdstore.Index, block: np.ndarray) -> np.ndarray:
        return np.asarray(index.count_radius(block, r, p=p, workers=1))

    return _map_blocks(count_block, index, points, np.dtype(np.int64), drop_axis=points.ndim - 1)


def take(index: kdstore.Index, ids: ArrayLike, column: str, *, fill: object = _NO_FILL) -> da.Array:
    """Look up a column's values by id, lazily.

    Parameters
    ----------
    index : kdstore.Index
    ids : Dask array or array_like of int
    column : str
        The column's name.
    fill : scalar, optional
        The value for an id of `kdstore.MISSING`, which otherwise raises KeyError when it is computed.

    Returns
    -------
    Dask array with the shape and chunks of `ids`

    Examples
    --------
    >>> import dask.array as da, kdstore.dask
    >>> index = kdstore.build(None, [[0], [1]], columns={"mass": [1.5, 2.5]})
    >>> kdstore.dask.take(index, da.asarray([1, 0]), "mass").compute()
    array([2.5, 1.5])
    """
    options = {} if fill is _NO_FILL else {"fill": fill}  # the sentinel would not survive pickling
    # A fill that does not fit the column widens the type.
    dtype = index.take(np.full(len(options), kdstore.MISSING), column, **options).dtype
    return _map_blocks(lambda index, block: index.take(block, column, **options), index, da.asarray(ids), dtype)


def _convert_queries(index: kdstore.Index, points: Any) -> da.Array:
    converter = Door.of(index)
    if isinstance(points, dd.DataFrame):
        converter.queries(pd.DataFrame(columns=points.columns, dtype=float))  # validates the names eagerly
        blocks = [dask.delayed(converter.coordinates)(frame, "queries") for frame in points.to_delayed()]
        points = da.concatenate([da.from_delayed(block, (np.nan, index.ndim), float) for block in blocks])
    elif isinstance(points, da.Array):
        pass  # each block is converted as it is searched
    elif dask.is_dask_collection(points) and not is_table(points):  # wrapped by xarray or pint
        magnitudes, convert = without_unit(converter, points, "queries")
        convert(np.empty(0))  # validates the unit eagerly
        points = da.asarray(magnitudes).map_blocks(lambda block: convert(block).astype(float, copy=False), dtype=float)
    elif not hasattr(points, "chunks") or is_table(points) or is_packed(points):
        points = converter.coordinates(points, "queries")
    points = da.asarray(points)
    if points.shape[-1:] != (index.ndim,):
        raise ValueError(f"the queries have shape {points.shape}; this index needs (..., {index.ndim})")
    return merge_coordinate_chunks(points)


def _extract_field(records: np.ndarray, name: str) -> np.ndarray:
    return np.ascontiguousarray(records[name])


def _map_blocks(
    function: Callable[..., Any], index: kdstore.Index, array: da.Array, dtype: np.dtype, **shape: Any
) -> Any:
    # As a separate graph key, the index is opened once per worker and released when the computation ends.
    shared = dask.delayed(index, traverse=False)
    meta = np.empty((0,) * (array.ndim - ("drop_axis" in shape)), dtype)
    return da.map_blocks(function, shared, array, dtype=dtype, meta=meta, **shape)
