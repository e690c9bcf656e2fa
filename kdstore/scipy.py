"""`KDTree` and `cKDTree` with SciPy's signatures and result conventions, backed by an index."""

import math
import os
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

import kdstore

from .adapting import refuse_units
from .type_aliases import PairWeights, PathLike

__all__ = ["KDTree", "cKDTree"]

# SciPy's result types depend on the arguments' shapes and values. As in typeshed, a union with Any lets a
# caller use the usual type, or any of the others, without narrowing.
type _Usually[Result] = Result | Any
type _Floats = NDArray[np.float64]
type _PairsType = Literal["set", "ndarray"]
type _MatrixType = Literal["dok_array", "coo_array", "dok_matrix", "coo_matrix", "dict", "ndarray"]

_PAIRS_TYPES, _MATRIX_TYPES = get_args(_PairsType.__value__), get_args(_MatrixType.__value__)
_PAIR_RECORD = np.dtype([("i", np.intp), ("j", np.intp), ("v", np.float64)], align=True)
_FLOAT64 = np.dtype(np.float64)
_READ_ONLY_NAMES = {"n", "m", "leafsize", "boxsize", "data", "indices", "size", "mins", "maxes", "tree"}

# Radius searches are exact. SciPy's users pass `eps` to include points that rounding put just outside the
# radius, so it widens the radius by at most this fraction.
_ROUNDING_TOLERANCE = 1e-12


class cKDTree:
    """A drop-in for `scipy.spatial.cKDTree` that can be saved, and opened without being read.

    Distances are in the unit of the coordinates, and a point's id is its row in `data`.

    Parameters
    ----------
    data : array_like of shape (n, m)
        The points. The index holds its own copy, so changing them later changes no result.
    leafsize, compact_nodes, balanced_tree : optional
        Tuning for SciPy's tree: accepted, and without effect.
    copy_data : bool
        If false, the `data` attribute is a view of the caller's array where that is contiguous float64.
    boxsize : float or array_like of shape (m,), optional
        The period of each axis; 0 makes an axis non-periodic. Points must lie in [0, boxsize).

    Attributes
    ----------
    index : kdstore.Index
        The index behind the tree, for everything that SciPy's interface lacks.

    Raises
    ------
    ValueError
        If `data` is not two-dimensional, has a unit, or has a point that is not finite or not in the box.

    Examples
    --------
    >>> from kdstore.scipy import cKDTree
    >>> cKDTree([[1, 0], [5, 0]], boxsize=10).query([9, 0])
    (2.0, 0)
    """

    index: kdstore.Index
    n: int
    m: int
    leafsize: int
    boxsize: _Floats | None

    def __init__(
        self,
        data: ArrayLike,
        leafsize: int = 16,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: ArrayLike | None = None,
    ) -> None:
        points = _convert_to_coordinates(data, "points")
        if points.ndim != 2:
            raise ValueError(f"data must be of shape (n, m), not {points.shape}")
        if leafsize < 1:
            raise ValueError(f"leafsize must be at least 1, not {leafsize}")
        periods = None if boxsize is None else _validate_boxsize(points, boxsize)
        self._set_attributes(points.shape, int(leafsize), periods)
        try:
            vars(self)["index"] = self._build_index(points)
        except ValueError:
            _require_finite(points, "data")
            raise
        if not copy_data and points.dtype == _FLOAT64 and points.flags.c_contiguous:
            vars(self)["data"] = _make_read_only_view(points)

    def _set_attributes(self, shape: tuple[int, ...], leafsize: int, periods: _Floats | None) -> None:
        boxsize = None if periods is None else _make_read_only_view(periods)
        vars(self).update(n=shape[0], m=shape[1], leafsize=leafsize, boxsize=boxsize)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _READ_ONLY_NAMES:
            raise AttributeError(f"attribute {name!r} is not writable; build a new tree")
        super().__setattr__(name, value)

    def _build_index(self, points: NDArray[np.floating]) -> kdstore.Index:
        if self.boxsize is None or not (self.boxsize > 0).any():
            return kdstore.build(None, points)
        return kdstore.build(None, points, period=[period if period > 0 else None for period in self.boxsize])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the tree as an index file, for `open` or `kdstore.open`.

        Parameters
        ----------
        path : path-like
        overwrite : bool
            Whether to replace an existing file.

        Raises
        ------
        FileExistsError
            If `path` exists and `overwrite` is false.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0, 0], [3, 4]]).save("tree.h5", overwrite=True)
        """
        self.index.save(path, overwrite=overwrite)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Map an index file as a tree.

        Parameters
        ----------
        path : path-like

        Returns
        -------
        cKDTree or KDTree
            A tree that pickles as a reference to the file.

        Raises
        ------
        ValueError
            If the index is not Euclidean, or its ids do not run from 0 to n - 1.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0, 0], [3, 4]]).save("tree.h5", overwrite=True)
        >>> KDTree.open("tree.h5").n
        2
        """
        index = kdstore.open(path)
        if index.space != "euclidean":
            raise ValueError(f"{path} is in {index.space!r} space, which SciPy lacks; use kdstore.open")
        if index.next_id != len(index):  # SciPy marks a missing neighbor with n, which would be a real id
            raise ValueError(
                f"{path} has gaps in its ids from skipped or deleted points, but a SciPy tree numbers "
                "its points from 0 to n - 1; use kdstore.open, or rebuild the index"
            )
        tree = cls.__new__(cls)
        tree.index = index
        periods = None if index.period is None else np.array([period or 0.0 for period in index.period])
        tree._set_attributes((len(index), index.ndim), 10 if issubclass(cls, KDTree) else 16, periods)
        return tree

    def __getstate__(self) -> dict[str, object]:
        """Omit the arrays that can be read from the index."""
        return {name: value for name, value in vars(self).items() if name not in ("data", "indices")}

    @cached_property
    def data(self) -> _Floats:
        """The points, shape (n, m), read from the index on first use."""
        return _make_read_only_view(np.asarray(self.index.points(np.arange(self.n)), dtype=np.float64))

    @cached_property
    def indices(self) -> NDArray[np.int64]:
        """The ids in leaf order, shape (n,)."""
        return _make_read_only_view(self.index.leaf_ids(np.arange(2**self.index.depth)))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return 2 ** (self.index.depth + 1) - 1

    @property
    def mins(self) -> _Floats:
        """The minimum coordinate on each axis, shape (m,)."""
        return _make_read_only_view(self.index.bounds[0].astype(np.float64) if self.n else np.zeros(self.m))

    @property
    def maxes(self) -> _Floats:
        """The maximum coordinate on each axis, shape (m,)."""
        return _make_read_only_view(self.index.bounds[1].astype(np.float64) if self.n else np.zeros(self.m))

    @property
    def tree(self) -> NoReturn:
        """Unsupported, and raises AttributeError. `index.nodes(level)` gives the nodes as arrays."""
        raise AttributeError("kdstore has no node objects; tree.index.nodes(level) gives the nodes as arrays")

    def query(
        self,
        x: ArrayLike,
        k: ArrayLike = 1,
        eps: float = 0.0,
        p: float = 2.0,
        distance_upper_bound: float = np.inf,
        workers: int | None = 1,
    ) -> tuple[_Usually[_Floats], _Usually[NDArray[np.int64]]]:
        """Find the nearest points to each query.

        Parameters
        ----------
        x : array_like of shape (..., m)
        k : int or sequence of int
            The number of neighbors, or the ranks to return, counted from 1.
        eps : float
            Allows the k-th distance to be up to `1 + eps` times the true one.
        p : float
            The Minkowski exponent, from 1 to inf.
        distance_upper_bound : float
            The exclusive maximum distance.
        workers : int
            The number of threads, or -1 for every core.

        Returns
        -------
        distances, ids : ndarray of shape (..., k)
            Nearest first, without the last axis for `k=1`. A missing neighbor has distance inf and id `n`.

        Raises
        ------
        ValueError
            If `x` has the wrong shape or is not finite, or a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0, 0], [3, 4]]).query([3, 3], k=2, distance_upper_bound=2)
        (array([ 1., inf]), array([1, 2]))
        """
        count, ranks = (k, None) if type(k) is int else _parse_k(k)
        is_bounded = distance_upper_bound != math.inf
        limit = math.nextafter(_convert_to_float(distance_upper_bound, "bound"), 0) if is_bounded else math.inf
        points = x if type(x) is np.ndarray and x.dtype is _FLOAT64 and x.ndim else self._convert_queries(x)
        try:
            distances, ids = self.index.query(
                points, count, max_distance=limit, p=p, eps=eps, workers=_resolve_workers(workers)
            )
        except ValueError:
            _require_finite(points, "x")
            raise
        if distance_upper_bound == 0:  # no inclusive limit is below 0
            distances[...], ids[...] = np.inf, self.n
        elif is_bounded or count > self.n:
            np.minimum(ids, self.n, out=ids)

        if ranks is not None:
            return distances[..., ranks - 1], ids[..., ranks - 1]
        if count > 1:
            return distances, ids
        if ids.ndim > 1:
            return distances[..., 0], ids[..., 0]
        return distances.item(), ids[0] if isinstance(self, KDTree) else ids.item()

    def query_ball_point(
        self,
        x: ArrayLike,
        r: ArrayLike,
        p: float = 2.0,
        eps: float = 0.0,
        workers: int | None = 1,
        return_sorted: bool | None = None,
        return_length: bool = False,
    ) -> _Usually[NDArray[np.object_]]:
        """Find the points within a radius of each query.

        Parameters
        ----------
        x : array_like of shape (..., m)
        r : float or array_like
            The inclusive radius, which broadcasts to one for each query.
        p, workers : optional
            As in `query`.
        eps : float
            Widens `r` by this fraction, but at most by 1e-12. The search stays exact.
        return_sorted : bool, optional
            Without effect: the ids always ascend.
        return_length : bool
            Whether to return counts in place of lists.

        Returns
        -------
        list of int, or ndarray of shape (...)
            The ids for a single query; otherwise an object array of such lists.

        Raises
        ------
        ValueError
            If `x` has the wrong shape or is not finite, or a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0, 0], [3, 4], [9, 9]]).query_ball_point([0, 0], 5)
        [0, 1]
        """
        points = x if type(x) is np.ndarray and x.dtype is _FLOAT64 and x.ndim else self._convert_queries(x)
        # Only the index can tell the batch shape of a table.
        shape = points.shape[:-1] if type(points) is np.ndarray else self.index.count_radius(points, 0).shape
        radii = r if type(r) is float and eps == 0 else _widen_radius(r, eps, shape)
        workers = _resolve_workers(workers)
        try:
            if return_length:
                return np.asarray(self.index.count_radius(points, radii, p=p, workers=workers))[()]
            _, ids, offsets = self.index.query_radius(points, radii, p=p, workers=workers)
        except ValueError:
            _require_finite(points, "x")
            raise
        if not shape:
            ids.sort()
            return ids.tolist()
        lists = _split_into_lists(_sort_per_query(ids, offsets, self.n), offsets)
        return np.fromiter(lists, dtype=object, count=len(lists)).reshape(shape)

    def query_ball_tree(self, other: cKDTree, r: float, p: float = 2.0, eps: float = 0.0) -> list[list[int]]:
        """Find the points of another tree within a radius of each point of this one.

        Parameters
        ----------
        other : cKDTree
            A tree from `kdstore.scipy` with the same `m`. Distances wrap by this tree's `boxsize`.
        r, p, eps : float
            As in `query_ball_point`.

        Returns
        -------
        list of n lists of int
            The ascending ids in `other`.

        Raises
        ------
        TypeError, ValueError
            If `other` is not such a tree, or a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0], [5]]).query_ball_tree(KDTree([[4], [6]]), 1)
        [[], [0, 1]]
        """
        i, j, _ = self.index.query_pairs(_widen_radius(r, eps), self._get_compatible_index(other), p=p)
        return _split_into_lists(j, np.searchsorted(i, np.arange(self.n + 1)))

    def query_pairs(
        self, r: float, p: float = 2.0, eps: float = 0.0, output_type: _PairsType = "set"
    ) -> _Usually[set[tuple[int, int]]]:
        """Find the pairs of this tree's points within a radius.

        Parameters
        ----------
        r, p, eps : float
            As in `query_ball_point`.
        output_type : {"set", "ndarray"}

        Returns
        -------
        set of tuples, or ndarray of shape (pairs, 2)
            The ids `(i, j)`, with `i < j`.

        Raises
        ------
        ValueError
            If a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0], [1], [5]]).query_pairs(2)
        {(0, 1)}
        """
        _check_output_type(output_type, _PAIRS_TYPES)
        i, j, _ = self.index.query_pairs(_widen_radius(r, eps), p=p)
        return set(zip(i.tolist(), j.tolist())) if output_type == "set" else np.column_stack([i, j])

    def count_neighbors(
        self, other: cKDTree, r: ArrayLike, p: float = 2.0, weights: PairWeights = None, cumulative: bool = True
    ) -> _Usually[NDArray[np.number]]:
        """Count the ordered pairs within each radius. If `other` is this tree, a point pairs with itself.

        Parameters
        ----------
        other, p : cKDTree, float
            As in `query_ball_tree`.
        r : float or array_like of shape (radii,)
            The inclusive radii.
        weights : tuple or array_like, optional
            An array or None for each tree, or one array if `other` is this tree. A pair counts as the
            product of its points' weights.
        cumulative : bool
            If false, each count excludes the pairs within the previous radius, and `r` must not decrease.

        Returns
        -------
        number, or ndarray of shape (radii,)
            Integers, or floats with `weights`.

        Raises
        ------
        TypeError, ValueError
            If `other` is incompatible, `weights` has the wrong shape, or a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0], [5]]).count_neighbors(KDTree([[4], [6]]), [1, 4])
        array([2, 3])
        """
        radii = _convert_to_array(r, "radii", np.float64)
        if radii.ndim > 1:
            raise ValueError(f"r must be a number or a one-dimensional array, not of shape {radii.shape}")
        if not cumulative and (np.diff(radii.ravel()) < 0).any():
            raise ValueError("r must be non-decreasing for non-cumulative counting")
        other_index = self._get_compatible_index(other)
        pair_weights = _resolve_pair_weights(weights, self, other)
        left, right = pair_weights or (None, None)

        if other is self and left is right:  # half the work, since the index visits each pair once
            diagonal = self.n if left is None else left @ left
            counts = 2 * self.index.count_pairs(radii.ravel(), p=p, weights=left) + diagonal
        else:
            counts = self.index.count_pairs(radii.ravel(), other_index, p=p, weights=pair_weights)
        if not cumulative:
            counts = np.diff(counts, prepend=0)
        if radii.ndim:
            return counts
        return int(counts[0]) if left is None else counts[0]

    def sparse_distance_matrix(
        self, other: cKDTree, max_distance: float, p: float = 2.0, output_type: _MatrixType = "dok_matrix"
    ) -> _Usually[sparse.dok_matrix]:
        """Compute the distances between the points of two trees, up to a maximum.

        Parameters
        ----------
        other, p : cKDTree, float
            As in `query_ball_tree`.
        max_distance : float
            The inclusive maximum.
        output_type : {"dok_matrix", "coo_matrix", "dok_array", "coo_array", "dict", "ndarray"}

        Returns
        -------
        sparse matrix or array of shape (n, other.n), dict, or ndarray
            A dict has the keys `(i, j)`, and an ndarray has the fields "i", "j" and "v".

        Raises
        ------
        TypeError, ValueError
            If `other` is incompatible, or a parameter is out of range.

        Examples
        --------
        >>> from kdstore.scipy import KDTree
        >>> KDTree([[0], [5]]).sparse_distance_matrix(KDTree([[4]]), 2, output_type="dict")
        {(1, 0): 1.0}
        """
        _check_output_type(output_type, _MATRIX_TYPES)
        i, j, distances = self.index.query_pairs(max_distance, self._get_compatible_index(other), p=p)
        if output_type == "dict":
            return dict(zip(zip(i.tolist(), j.tolist()), distances.tolist()))
        if output_type == "ndarray":
            records = np.empty(len(i), dtype=_PAIR_RECORD)
            records["i"], records["j"], records["v"] = i, j, distances
            return records
        sparse_format, _, interface = output_type.partition("_")
        container = sparse.coo_array if interface == "array" else sparse.coo_matrix
        return container((distances, (i, j)), shape=(self.n, other.n)).asformat(sparse_format)

    def _convert_queries(self, x: ArrayLike) -> ArrayLike:
        """A table passes through if the index has names to match its columns to, as an opened file may."""
        if not isinstance(x, np.ndarray | list | tuple) and self.index.names:
            return x
        return _convert_to_coordinates(x, "queries")

    def _get_compatible_index(self, other: cKDTree) -> kdstore.Index:
        """Return an index of `other`'s points with this tree's periods, by which SciPy measures pairs."""
        if not isinstance(other, cKDTree):
            type_name = f"{type(other).__module__}.{type(other).__name__}"
            raise TypeError(f"other must be a tree from kdstore.scipy, not a {type_name}")
        if other.m != self.m:
            raise ValueError(f"the trees have different dimensionality: {self.m} and {other.m}")
        return other.index if other.index.period == self.index.period else self._build_index(other.data)


class KDTree(cKDTree):
    """A drop-in for `scipy.spatial.KDTree`: a `cKDTree` whose scalar ids are NumPy integers.

    Parameters
    ----------
    data : array_like of shape (n, m)
    leafsize, compact_nodes, copy_data, balanced_tree, boxsize : optional
        As in `cKDTree`.

    Examples
    --------
    >>> from kdstore.scipy import KDTree
    >>> KDTree([[0, 0], [3, 4]]).query([3, 3])
    (1.0, np.int64(1))
    """

    def __init__(
        self,
        data: ArrayLike,
        leafsize: int = 10,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: ArrayLike | None = None,
    ) -> None:
        super().__init__(data, leafsize, compact_nodes, copy_data, balanced_tree, boxsize)


def _convert_to_array(values: ArrayLike, argument_name: str, dtype: type | None = None) -> NDArray[np.floating]:
    refuse_units(values, argument_name)
    return np.asarray(values, dtype)


def _convert_to_float(value: float, argument_name: str) -> float:
    return float(value if isinstance(value, float | int) else _convert_to_array(value, argument_name))


def _convert_to_coordinates(values: ArrayLike, argument_name: str) -> NDArray[np.floating]:
    """Convert as SciPy does, except that float32 stays, since the index widens it exactly."""
    is_numeric_array = type(values) is np.ndarray and not values.dtype.hasobject
    array = np.asarray(values) if is_numeric_array else _convert_to_array(values, argument_name)
    if array.dtype.kind == "c":
        raise TypeError("a kd-tree does not work with complex data; pass the two parts as separate axes")
    if array.dtype != np.float32:
        array = array.astype(np.float64, copy=False)
    return array if array.ndim else array.reshape(1)


def _make_read_only_view[Scalar: np.generic](array: NDArray[Scalar]) -> NDArray[Scalar]:
    view = array.view()
    view.flags.writeable = False
    return view


def _require_finite(points: ArrayLike, argument_name: str) -> None:
    """Raise SciPy's error. It is called only after the index's, so valid input takes no extra pass."""
    if type(points) is np.ndarray and not (is_finite := np.isfinite(points).all(axis=-1)).all():
        message = f"{argument_name} must be finite, but row {is_finite.argmin()} holds NaN or inf"
        raise ValueError(message) from None


def _validate_boxsize(points: NDArray[np.floating], boxsize: ArrayLike) -> _Floats:
    periods = np.full(points.shape[1], _convert_to_array(boxsize, "box"), dtype=np.float64)
    if np.isnan(periods).any():
        raise ValueError(f"boxsize must not hold NaN, but is {periods}; 0 makes an axis non-periodic")
    if (is_outside := (periods > 0) & ((points < 0) | (points >= periods))).any():
        row, axis = np.argwhere(is_outside)[0]
        raise ValueError(
            f"row {row} has {points[row, axis]} on axis {axis}, outside the periodic box "
            f"[0, {periods[axis]}); wrap the points first"
        )
    return periods


def _parse_k(k: ArrayLike) -> tuple[int, NDArray[np.intp] | None]:
    """Return the number of neighbors to find, and the ranks to return if not all."""
    if isinstance(k, int | np.integer):
        return int(k), None
    ranks = np.asarray(k)
    if ranks.dtype.kind not in "iuf" or ranks.ndim > 1 or not ranks.size or (ranks % 1 != 0).any():
        raise ValueError(f"k must be an integer or a sequence of integers, not {k!r}")
    if ranks.min() < 1:
        raise ValueError(f"k counts from 1, but is {k!r}")
    return int(ranks.max()), ranks.astype(np.intp) if ranks.ndim else None


def _resolve_workers(workers: int | None) -> int:
    if workers == -1 and os.cpu_count() is None:  # SciPy's contract; the index would choose a default
        raise NotImplementedError("Cannot determine the number of cores; give workers a positive number")
    return 1 if workers is None else workers


def _widen_radius(r: ArrayLike, eps: float, shape: tuple[int, ...] | None = None) -> _Usually[float]:
    """Return one radius, or an array with one for each query of a batch of this `shape`."""
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    factor = 1 + min(eps, _ROUNDING_TOLERANCE)
    if isinstance(r, float | int):
        return float(r) * factor
    radii = _convert_to_array(r, "radii", np.float64) * factor
    return np.broadcast_to(radii, shape) if radii.ndim and shape is not None else radii


def _sort_per_query(ids: NDArray[np.int64], offsets: NDArray[np.int64], id_limit: int) -> NDArray[np.integer]:
    """Sort each query's ids with one sort of keys that have the query index in their high bits."""
    query_count, id_bits = len(offsets) - 1, id_limit.bit_length()
    key_dtype = np.uint32 if query_count << id_bits < 1 << 32 else np.int64
    keys = np.repeat((np.arange(query_count) << id_bits).astype(key_dtype), np.diff(offsets))
    np.bitwise_or(keys, ids, out=keys, casting="unsafe")
    keys.sort()
    keys &= (1 << id_bits) - 1
    return keys


def _split_into_lists(ids: NDArray[np.integer], offsets: NDArray[np.integer]) -> list[list[int]]:
    buffer = ids.data  # a memoryview slices faster than an array, and no list of all the ids is made
    return [buffer[start:end].tolist() for start, end in pairwise(offsets.tolist())]


def _check_output_type(output_type: str, choices: tuple[str, ...]) -> None:
    if output_type not in choices:
        raise ValueError(f"Invalid output type {output_type!r}; choose from {', '.join(choices)}")


def _resolve_pair_weights(weights: PairWeights, tree: cKDTree, other: cKDTree) -> tuple[_Floats, _Floats] | None:
    """Return an array for each tree, which is the same object twice if one array was passed."""
    if not isinstance(weights, tuple) and weights is not None and other is not tree:
        raise ValueError("two different trees need weights as a tuple, with an array or None for each")
    left, right = weights if isinstance(weights, tuple) else (weights, weights)
    if left is None and right is None:
        return None
    left_array = _validate_weights(left, tree)
    return left_array, left_array if right is left and other is tree else _validate_weights(right, other)


def _validate_weights(weights: ArrayLike | None, tree: cKDTree) -> _Floats:
    array = np.ones(tree.n) if weights is None else np.asarray(weights, dtype=np.float64)
    if array.shape != (tree.n,):
        raise ValueError(f"weights have shape {array.shape}, but the tree has {tree.n} points")
    return array
