"""Index: the methods that users call."""

import functools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .index_base import IndexBase, check_after_read
from .kernels.array_types import EMPTY_INT64
from .results import Covariances, Neighbours, Nodes, OwnNeighbours, Pairs, RadiusHits, RegionHits, Step
from .runtime.progress import Progress
from .search import knn, lookup, radius, single_query
from .search.index_view import IndexView
from .search.query_batch import (
    QueryBatch,
    Where,
    parse_conditions,
    validate_exclude,
    validate_k,
    validate_max_distance,
    validate_queries,
)
from .search.view import Subset
from .type_aliases import (
    ArrowTable,
    DensityKernelName,
    Distance,
    Geometries,
    InvalidPolicy,
    JoinInput,
    Keys,
    Operator,
    PairWeights,
    Tabular,
    VoteWeights,
)

if TYPE_CHECKING:
    from .search import pairs

_SINGLE_QUERY_WORKERS = (-1, 1)  # the values of `workers` that need no validation


@functools.cache  # an import statement would be a large share of the time to read a small table
def _import_arrow_table() -> ModuleType:
    from .search import arrow_table

    return arrow_table


class Index(IndexBase):
    """Points in a file, in a directory or in memory, or a filtered view of them. Made by `build` and `open`.

    It is safe to share between threads. An index on disk pickles as a reference to it.

    Examples
    --------
    >>> index = kdstore.build(None, [(2, 3), (5, 4), (9, 6)], columns={"label": ["a", "b", "c"]})
    >>> index.take(index.query([2, 4.5], k=2).ids, "label").tolist()
    ['a', 'b']
    """

    def _validate_queries(
        self, x: Tabular, where: Where | None, invalid: InvalidPolicy, p: float, workers: int
    ) -> tuple[IndexView, QueryBatch]:
        index_view = self._get_view()
        return index_view, validate_queries(index_view.first_view, x, where, invalid, p, workers)

    # Searches

    def query(
        self,
        x: Tabular,
        k: int = 1,
        *,
        max_distance: ArrayLike = math.inf,
        exclude: ArrayLike | None = None,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        eps: float = 0,
        workers: int = -1,
    ) -> Neighbours:
        """Find the k nearest points to each query, ordered by distance and then id.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries in the index's coordinate order: latitude first on "latlon", RA first on "radec", in
            degrees. Tables are matched by column name.
        k : int
            Neighbours per query.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        exclude : int or array_like, shape (...), optional
            One id per query, which that query ignores.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        eps : float
            Each distance may be up to (1 + eps) times the true one of its rank.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        Neighbours
            `distances` in `unit` and `ids`, of shape (..., k). Unfilled slots hold inf and `kdstore.MISSING`.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query([3, 3], k=2).ids.tolist()
        [1, 0]
        """
        k = k if type(k) is int and k > 0 else validate_k(k)
        if (
            max_distance is math.inf
            and exclude is None
            and where is None
            and p == 2
            and eps == 0
            and invalid == "raise"
            and workers in _SINGLE_QUERY_WORKERS
            and (neighbors := single_query.query_nearest(self._view or self._open(), x, k))
        ):
            return neighbors
        return self._query_batch(x, k, max_distance, exclude, where, invalid, p, eps, workers)

    @check_after_read
    def _query_batch(
        self,
        x: Tabular,
        k: int,
        max_distance: ArrayLike,
        exclude: ArrayLike | None,
        where: Where | None,
        invalid: InvalidPolicy,
        p: float,
        eps: float,
        workers: int,
    ) -> Neighbours:
        index_view, queries = self._validate_queries(x, where, invalid, p, workers)
        excluded_ids = EMPTY_INT64 if exclude is None else validate_exclude(queries, exclude)
        return knn.query_nearest(
            index_view, queries, k, validate_max_distance(queries, max_distance), excluded_ids, eps
        )

    @check_after_read
    def query_self(
        self, k: int = 1, *, max_distance: ArrayLike = math.inf, p: float = 2, eps: float = 0, workers: int = -1
    ) -> Neighbours:
        """Find each point's k nearest other points.

        Parameters
        ----------
        k : int
            Neighbours per query.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        eps : float
            Each distance may be up to (1 + eps) times the true one of its rank.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        Neighbours
            `distances` and `ids`, of shape (n, k). Row i is for the point `ids[i]`.

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_self().ids.tolist()
        [[1], [0], [1]]
        """
        from .search.all_knn import query_self

        return query_self(self._get_view(), validate_k(k), max_distance, p, eps, workers)

    def iter_self(
        self,
        k: int = 1,
        *,
        max_distance: ArrayLike = math.inf,
        p: float = 2,
        workers: int = -1,
        progress: Progress | bool | None = None,
    ) -> Iterator[OwnNeighbours]:
        """Yield the rows of `query_self` in bounded batches, in any order.

        Parameters
        ----------
        k : int
            Neighbours per query.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        iterator of OwnNeighbours
            `own_ids` of shape (m,), and `distances` and `ids` of shape (m, k).

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> sum(len(batch.own_ids) for batch in index.iter_self())
        3
        """
        from .search.all_knn import iter_self

        batches = iter_self(self._get_view(), validate_k(k), max_distance, p, workers, progress)
        return self._iter_checked(batches)

    def iter_nearest(
        self, x: Tabular, *, where: Where | None = None, invalid: InvalidPolicy = "raise", p: float = 2
    ) -> Iterator[tuple[float, int]]:
        """Yield one query's neighbours, nearest first, searching only as far as is consumed.

        Parameters
        ----------
        x : array_like, shape (d,)
            One query, as in `query`.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.

        Returns
        -------
        iterator of (float, int)
            The distance in `unit`, and the id.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> next(index.iter_nearest([3, 3]))
        (1.0, 1)
        """
        return knn.iter_nearest(*self._validate_queries(x, where, invalid, p, 1), self._make_checked_caller())

    def query_radius(
        self,
        x: Tabular,
        r: ArrayLike,
        *,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        workers: int = -1,
    ) -> RadiusHits:
        """Find all points within `r` of each query, ordered by distance and then id.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries, as in `query`.
        r : float or array_like, shape (...)
            Inclusive radius, in `unit` or as text such as "5km".
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        RadiusHits
            Flat `distances` and `ids`. Those of query j are at `offsets[j]:offsets[j + 1]`.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        MemoryError
            If the result would not fit.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_radius([0, 0], 5).ids.tolist()
        [0, 1]
        """
        if (
            where is None
            and invalid == "raise"
            and workers in _SINGLE_QUERY_WORKERS
            and (hits := single_query.query_radius(self._view or self._open(), x, r, p))
        ):
            return hits
        return self._query_radius_batch(x, r, where, invalid, p, workers)

    @check_after_read
    def _query_radius_batch(
        self, x: Tabular, r: ArrayLike, where: Where | None, invalid: InvalidPolicy, p: float, workers: int
    ) -> RadiusHits:
        return radius.query_radius(*self._validate_queries(x, where, invalid, p, workers), r)

    @check_after_read
    def count_radius(
        self,
        x: Tabular,
        r: ArrayLike,
        *,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        workers: int = -1,
    ) -> NDArray[np.int64]:
        """Count the points within `r` of each query.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries, as in `query`.
        r : float or array_like, shape (...)
            Inclusive radius, in `unit` or as text such as "5km".
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        ndarray of int64, shape (...)

        Raises
        ------
        ValueError
            If a query or another argument is invalid.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.count_radius([[0, 0], [3, 4]], 5).tolist()
        [2, 3]
        """
        return radius.count_radius(*self._validate_queries(x, where, invalid, p, workers), r)

    def query_box(self, lo: Tabular, hi: Tabular) -> NDArray[np.int64]:
        """Find the points in a box.

        Parameters
        ----------
        lo, hi : array_like, shape (d,)
            Inclusive corners, in the index's coordinate order. On an axis that wraps, `lo > hi` crosses the
            seam.

        Returns
        -------
        ndarray of int64
            Ascending ids.

        Raises
        ------
        ValueError
            If a corner is NaN or has the wrong shape, or `lo > hi` on an axis that does not wrap.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_box([1, 1], [6, 8]).tolist()
        [1, 2]
        """
        return single_query.query_box(self._view or self._open(), lo, hi)

    @check_after_read
    def count_box(self, lo: Tabular, hi: Tabular) -> int:
        """Count the points in a box.

        Parameters
        ----------
        lo, hi : array_like, shape (d,)
            Inclusive corners, in the index's coordinate order. On an axis that wraps, `lo > hi` crosses the
            seam.

        Returns
        -------
        int

        Raises
        ------
        ValueError
            As `query_box` does.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.count_box([1, 1], [6, 8])
        2
        """
        return single_query.count_box(self._get_view(), lo, hi)

    @check_after_read
    def query_boxes(
        self, lows: Tabular, highs: Tabular, *, workers: int = -1, progress: Progress | bool | None = None
    ) -> RegionHits:
        """Find the points in each of several boxes.

        Parameters
        ----------
        lows, highs : array_like, shape (m, d)
            The corners of each box, as in `query_box`.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        RegionHits
            The ascending ids in box j are `ids[offsets[j]:offsets[j + 1]]`.

        Raises
        ------
        ValueError
            As `query_box` does.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_boxes([[0, 0], [5, 5]], [[3, 4], [9, 9]]).offsets.tolist()
        [0, 2, 3]
        """
        from .search.boxes import query_boxes

        return query_boxes(self._get_view(), lows, highs, workers, progress)

    @check_after_read
    def query_polygons(
        self, geometries: Geometries, *, workers: int = -1, progress: Progress | bool | None = None
    ) -> RegionHits:
        """Find the points in each polygon or on its boundary. Needs the `geo` extra.

        Parameters
        ----------
        geometries : shapely geometry, array of them, GeoSeries or GeoDataFrame
            Polygons, with x as longitude or easting. A declared CRS is transformed to the index's.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        RegionHits
            The ascending ids in polygon j are `ids[offsets[j]:offsets[j + 1]]`.

        Raises
        ------
        TypeError, ValueError
            If a geometry is not a polygon, or is invalid.

        Examples
        --------
        >>> import shapely
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_polygons(shapely.box(1, 1, 4, 4)).ids.tolist()
        [1]
        """
        from .search.polygons import query_polygons

        return query_polygons(self._get_view(), geometries, workers, progress)

    def query_pairs(self, r: Distance, other: Index | None = None, *, p: float = 2, workers: int = -1) -> Pairs:
        """Find all pairs of points within `r`.

        Parameters
        ----------
        r : float
            Inclusive radius, in `unit` or as text such as "5km".
        other : Index, optional
            Pair with its points, instead of within this index.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        Pairs
            `i`, `j` and `distances`, sorted by (i, j). Either i < j, or j is an id of `other`.

        Raises
        ------
        ValueError
            If `other` has another space, dimension, period, unit or CRS.
        MemoryError
            If the result would not fit.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.query_pairs(5).j.tolist()
        [1, 2]
        """
        join = self._make_join(other, p, workers)
        return self._make_checked_caller(other)(lambda: join.query_sorted(r))

    def iter_pairs(
        self, r: Distance, other: Index | None = None, *, p: float = 2, workers: int = -1
    ) -> Iterator[Pairs]:
        """Yield the pairs of `query_pairs` in bounded batches, in any order.

        Parameters
        ----------
        r : float
            Inclusive radius, in `unit` or as text such as "5km".
        other : Index, optional
            Pair with its points, instead of within this index.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        iterator of Pairs

        Raises
        ------
        ValueError
            As `query_pairs` does.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> sum(len(pairs.i) for pairs in index.iter_pairs(5))
        2
        """
        batches = self._make_join(other, p, workers).iter_batches(r)
        return self._iter_checked(batches, other)

    def count_pairs(
        self, r: ArrayLike, other: Index | None = None, *, weights: PairWeights = None, p: float = 2, workers: int = -1
    ) -> Any:
        """Count the pairs of `query_pairs`, for one radius or several.

        Parameters
        ----------
        r : float or array_like
            Inclusive radius or radii, in `unit`.
        other : Index, optional
            Pair with its points, instead of within this index.
        weights : array_like, or a tuple of two with `other`, optional
            Indexed by id. Each pair then counts as the product of its weights.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        int, float or ndarray
            One total per radius; floats with `weights`.

        Raises
        ------
        ValueError
            As `query_pairs` does.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.count_pairs(5)
        2
        """
        join = self._make_join(other, p, workers)
        return self._make_checked_caller(other)(lambda: join.count_pairs(r, weights))

    def _make_join(self, other: Index | None, p: float, workers: int) -> pairs.IndexJoin:
        from .search.pairs import IndexJoin

        if other is not None and not isinstance(other, Index):
            raise TypeError(f"other must be an Index, not {type(other).__name__}; make one with build(None, points)")
        return IndexJoin(self._get_view(), None if other is None else other._get_view(), p, workers)

    @check_after_read
    def classify(
        self,
        x: Tabular,
        column: str,
        k: int = 5,
        *,
        weights: VoteWeights = "uniform",
        max_distance: ArrayLike = math.inf,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        workers: int = -1,
    ) -> Any:
        """Label each query by a vote of its k nearest points. A tie goes to the nearest point's label.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries, as in `query`.
        column : str
            The column's name.
        k : int
            Neighbours per query.
        weights : {"uniform", "distance"}
            Each neighbour weighs 1, or 1 / distance.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        ndarray, shape (...)
            Values of `column`; missing where no point votes.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        KeyError
            If a column is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4)], columns={"name": ["a", "b"]})
        >>> index.classify([[1, 1]], "name", k=1).tolist()
        ['a']
        """
        from .search.prediction import classify_queries

        return classify_queries(
            *self._validate_queries(x, where, invalid, p, workers), column, k, weights, max_distance
        )

    @check_after_read
    def interpolate(
        self,
        x: Tabular,
        column: str,
        k: int = 5,
        *,
        weights: VoteWeights = "distance",
        max_distance: ArrayLike = math.inf,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        workers: int = -1,
    ) -> NDArray[np.float64]:
        """Average a numeric column over each query's k nearest points.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries, as in `query`.
        column : str
            The column's name.
        k : int
            Neighbours per query.
        weights : {"uniform", "distance"}
            Each neighbour weighs 1, or 1 / distance.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        ndarray of float64, shape (...)
            NaN where no neighbour has a value.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        KeyError
            If a column is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [[0], [2]], columns={"height": [10, 20]})
        >>> index.interpolate([[1]], "height").tolist()
        [15.0]
        """
        from .search.prediction import interpolate_column

        return interpolate_column(
            *self._validate_queries(x, where, invalid, p, workers), column, k, weights, max_distance
        )

    @check_after_read
    def join(
        self,
        table: JoinInput,
        k: int = 1,
        *,
        max_distance: ArrayLike = math.inf,
        where: Where | None = None,
        columns: Sequence[str] | str | None = None,
        invalid: InvalidPolicy = "raise",
        p: float = 2,
        workers: int = -1,
    ) -> ArrowTable:
        """Put each row of a table beside its k nearest points.

        Parameters
        ----------
        table : table, array_like or path
            Queries: anything that `query` or `read_points` takes.
        k : int
            Neighbours per query.
        max_distance : float or array_like, shape (...)
            Inclusive limit, in `unit` or as text such as "5km".
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        columns : str or list of str, optional
            The index's columns to include; all by default.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.

        Returns
        -------
        pyarrow.Table
            `query`, `rank`, `id`, `distance`, the point's coordinates and columns, then the table's columns.
            An unmatched query keeps one row of nulls.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        KeyError
            If a column is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4)], columns={"name": ["a", "b"]})
        >>> index.join([[3, 3]])["name"].to_pylist()
        ['b']
        """
        from .join import join_nearest

        return join_nearest(self, table, k, max_distance, where, columns, invalid, p, workers)

    # Neighborhoods

    @check_after_read
    def cluster(
        self,
        r: Distance,
        min_samples: int = 1,
        *,
        p: float = 2,
        workers: int = -1,
        progress: Progress | bool | None = None,
    ) -> NDArray[np.int64]:
        """Cluster the points by DBSCAN. A border point joins its nearest core point.

        Parameters
        ----------
        r : float
            Inclusive radius, in `unit` or as text such as "5km".
        min_samples : int
            Points within `r` that make a core point, itself included. 1 is friends-of-friends.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        ndarray of int64, shape (n,)
            A label for each entry of `ids`, numbered by lowest core id; -1 is noise.

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.cluster(5).tolist()
        [0, 0, 0]
        """
        from .search.dbscan import find_clusters

        return find_clusters(self._get_view(), r, min_samples, p, workers, progress)

    @check_after_read
    def covariances(
        self,
        x: Tabular | None = None,
        *,
        k: int | None = None,
        r: ArrayLike | None = None,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        workers: int = -1,
        progress: Progress | bool | None = None,
    ) -> Covariances:
        """Compute the count, mean and covariance of each query's neighbourhood.

        Parameters
        ----------
        x : array_like, shape (..., d), optional
            Queries, as in `query`. By default the index's own points, in the order of `ids`.
        k : int, optional
            Use the k nearest points; with `r`, the k nearest within `r`.
        r : float or array_like, shape (...), optional
            Use the points within this distance, in `unit`.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        Covariances
            Of shapes (...), (..., d) and (..., d, d). On a sphere, matrices are on the tangent plane, in
            `unit` squared.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        TypeError
            If neither `k` nor `r` is given.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.covariances([3, 4], k=3).means.tolist()
        [3.0, 4.0]
        """
        from .search.covariance import NeighborhoodSearch

        search = NeighborhoodSearch(self._get_view(), x, k, r, where, invalid, workers)
        return search.compute_covariances(progress)

    @check_after_read
    def normals(
        self,
        x: Tabular | None = None,
        *,
        k: int | None = None,
        r: ArrayLike | None = None,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        workers: int = -1,
        progress: Progress | bool | None = None,
    ) -> NDArray[np.float64]:
        """Compute the direction of least variance of each query's neighbourhood.

        Parameters
        ----------
        x : array_like, shape (..., d), optional
            Queries, as in `query`. By default the index's own points, in the order of `ids`.
        k : int, optional
            Use the k nearest points; with `r`, the k nearest within `r`.
        r : float or array_like, shape (...), optional
            Use the points within this distance, in `unit`.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        ndarray of float64, shape (..., d)
            Unit vectors whose last non-zero component is positive; NaN for too few points.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.
        TypeError
            If neither `k` nor `r` is given.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.normals([3, 4], k=3).round(2).tolist()
        [-0.8, 0.6]
        """
        from .search.covariance import NeighborhoodSearch

        search = NeighborhoodSearch(self._get_view(), x, k, r, where, invalid, workers)
        return search.compute_normals(progress)

    @check_after_read
    def density(
        self,
        x: Tabular,
        bandwidth: Distance,
        *,
        kernel: DensityKernelName = "gaussian",
        weights: str | None = None,
        rtol: float = 0,
        where: Where | None = None,
        invalid: InvalidPolicy = "raise",
        workers: int = -1,
        progress: Progress | bool | None = None,
    ) -> NDArray[np.float64]:
        """Estimate the kernel density at each query.

        Parameters
        ----------
        x : array_like, shape (..., d)
            Queries, as in `query`.
        bandwidth : float
            In `unit`.
        kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}
            As in scikit-learn.
        weights : str, optional
            The name of a column of non-negative weights.
        rtol : float
            Allowed relative error; 0 is exact.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        workers : int
            Threads; -1 is one per available core.
        progress : bool or callable, optional
            True for a bar, or a function of (stage, done, total).

        Returns
        -------
        ndarray of float64, shape (...)
            The probability per `unit` to the power d.

        Raises
        ------
        ValueError
            If a query or another argument is invalid.

        Examples
        --------
        >>> index = kdstore.build(None, [[0], [9]])
        >>> index.density([[0]], 1, kernel="tophat").round(2).tolist()
        [0.25]
        """
        from .search.density import estimate_density

        return estimate_density(
            *self._validate_queries(x, where, invalid, 2, workers), bandwidth, kernel, weights, rtol, progress
        )

    # Views

    def where(self, column: str, op: Operator, value: object) -> Index:
        """Return a view of the points that meet a condition. It reads nothing until it is searched.

        Parameters
        ----------
        column : str
            A column, or a coordinate in `names`.
        op : {"==", "!=", "<", "<=", ">", ">=", "in", "not in", "is", "is not"}
            A missing value meets only "is".
        value : object
            A number, text or time; a collection for "in"; None for "is".

        Returns
        -------
        Index
            With the original ids.

        Raises
        ------
        TypeError, ValueError
            If `value` does not suit `op` or the column's type.
        KeyError
            If a column is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4)], columns={"name": ["a", "b"]})
        >>> index.where("name", "==", "b").ids.tolist()
        [1]
        """
        index_view = self._view or self._open()
        conditions = parse_conditions(index_view.first_view.segment, [(column, op, value)], "where")
        return Index(IndexView(index_view.reader, conditions, index_view))

    @check_after_read
    def subset(self, ids: ArrayLike) -> Index:
        """Return a view of some points.

        Parameters
        ----------
        ids : array_like
            Ids, or a boolean for each entry of `ids`.

        Returns
        -------
        Index
            With the original ids.

        Raises
        ------
        KeyError
            If an id is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.subset([0, 2]).query([3, 5]).ids.tolist()
        [2]
        """
        index_view = self._get_view()
        return Index(index_view.add_conditions((Subset(lookup.resolve_subset_ids(index_view, ids)),)))

    # Lookups

    def find(self, keys: Keys) -> NDArray[np.int64]:
        """Look up ids by key.

        Parameters
        ----------
        keys : array_like of int or str, shape (...)
            Values of the `key` column.

        Returns
        -------
        ndarray of int64, shape (...)
            `kdstore.MISSING` for an unknown key.

        Raises
        ------
        ValueError
            If the index has no key.

        Examples
        --------
        >>> index = kdstore.build(None, [[0], [1]], columns={"name": ["a", "b"]}, key="name")
        >>> index.find(["b"]).tolist()
        [1]
        """
        from .search.keys import find_ids

        return find_ids(self._get_view().reader.snapshot, keys)

    @check_after_read
    def points(self, ids: ArrayLike) -> NDArray[np.floating]:
        """Look up coordinates, exactly as they were given.

        Parameters
        ----------
        ids : array_like of int, shape (...)
            Any ids of the index, also on a view.

        Returns
        -------
        ndarray of `dtype`, shape (..., d)

        Raises
        ------
        KeyError
            If an id is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.points([1]).tolist()
        [[3.0, 4.0]]
        """
        return lookup.read_points(self._get_view().reader, ids)

    @check_after_read
    def take(self, ids: ArrayLike, column: str, *, fill: object = lookup.RAISE) -> Any:
        """Look up a column's values.

        Parameters
        ----------
        ids : array_like of int, shape (...)
            Any ids of the index, also on a view.
        column : str
            The column's name.
        fill : object, optional
            The value for `kdstore.MISSING`; None gives a missing value.

        Returns
        -------
        ndarray, shape (...)
            Text is an object array, and integers or booleans with missing values are masked.

        Raises
        ------
        KeyError
            If the column or an id is unknown, or an id is `kdstore.MISSING` and there is no `fill`.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4)], columns={"name": ["a", "b"]})
        >>> index.take([1, kdstore.MISSING], "name", fill="?").tolist()
        ['b', '?']
        """
        return lookup.take_values(self._get_view().reader, ids, column, fill)

    @check_after_read
    def table(self, ids: ArrayLike, columns: Sequence[str] | str | None = None) -> ArrowTable:
        """Look up rows as an Arrow table.

        Parameters
        ----------
        ids : array_like of int, shape (...)
            Any ids of the index, also on a view.
        columns : str or list of str, optional
            The index's columns to include; all by default.

        Returns
        -------
        pyarrow.Table
            One row per id, null for `kdstore.MISSING`.

        Raises
        ------
        KeyError
            If a column or an id is unknown.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4)], columns={"name": ["a", "b"]})
        >>> index.table([1]).to_pylist()
        [{'name': 'b'}]
        """
        return _import_arrow_table().read_table(self._get_view().reader, ids, columns)

    # The tree itself

    @check_after_read
    def explain(
        self, x: Tabular, k: int = 1, *, where: Where | None = None, invalid: InvalidPolicy = "raise", p: float = 2
    ) -> list[Step]:
        """Trace one search: the nodes entered, leaves scanned and subtrees pruned.

        Parameters
        ----------
        x : array_like, shape (d,)
            One query, as in `query`.
        k : int
            Neighbours per query.
        where : list of (column, op, value), optional
            Conditions that must all hold. A comparison may have a value per query.
        invalid : {"raise", "skip"}
            With "skip", a query that is masked, not finite or off the sphere finds nothing.
        p : float
            Minkowski power, from 1 to inf; always 2 on a sphere.

        Returns
        -------
        list of Step

        Raises
        ------
        ValueError
            If a query or another argument is invalid.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.explain([0, 0])[-1].action
        'scan'
        """
        from .search.explain import explain_query

        return explain_query(*self._validate_queries(x, where, invalid, p, 1), validate_k(k))

    @check_after_read
    def nodes(self, level: int, which: ArrayLike | None = None) -> Nodes:
        """Describe the nodes at one level of the tree.

        Parameters
        ----------
        level : int
            From 0 at the root to `depth` at the leaves.
        which : array_like of int, optional
            Node numbers within the level; all 2**level by default.

        Returns
        -------
        Nodes
            `lows` and `highs` of shape (m, d), and `counts`, `axes` and `cuts` of shape (m,).

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.nodes(0).counts.tolist()
        [3]
        """
        from .search.tree_nodes import read_nodes

        return read_nodes(self._get_view(), level, which)

    @check_after_read
    def leaf_ids(self, leaves: ArrayLike) -> NDArray[np.int64]:
        """List the ids in some leaves.

        Parameters
        ----------
        leaves : array_like of int
            Node numbers at the level `depth`.

        Returns
        -------
        ndarray of int64

        Raises
        ------
        ValueError
            If an argument is out of range.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.leaf_ids([0]).tolist()
        [0, 1, 2]
        """
        from .search.tree_nodes import read_leaf_ids

        return read_leaf_ids(self._get_view(), leaves)
