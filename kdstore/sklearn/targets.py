"""Stores targets, and computes the weighted votes and means of the neighbors' targets.

Each output is a value or a class index. With `path`, the outputs are columns of the index. Otherwise they
are one array with a row for each point.

`Index.classify` is not used, because it breaks a tie by distance where scikit-learn takes the first class.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ..type_aliases import VoteWeights
from .base import FLOAT_DTYPES, Features, IndexedNeighbors
from .metrics import Floats, Measure, UnsupportedByIndexError
from .searches import Ids, NeighborLists

type Weights = VoteWeights | Callable[..., ArrayLike] | None
type Labels = NDArray[np.generic]
type Numbers = NDArray[np.number]

_VOTE_BATCH_CELLS = 1 << 22  # queries x classes counted in one step of `predict`: 32 MB
_COPY_BLOCK_VALUES = 1 << 15  # targets that stay in the CPU cache between the copy and the check: 256 kB


class NeighborTargets(NamedTuple):
    """The neighbors of query j are at `offsets[j]:offsets[j + 1]` in `rows` and `weights`."""

    targets: Numbers  # shape (any, outputs)
    rows: Ids  # each neighbor's row of `targets`
    weights: Floats | None  # None if uniform
    offsets: Ids

    def sum_weights(self) -> Numbers:
        return np.diff(self.offsets) if self.weights is None else _sum_per_query(self.weights, self.offsets)

    def compute_means(self) -> Floats:
        """Return shape (queries, outputs), with NaN for a query whose weights sum to 0."""
        weights = np.ones(len(self.rows), self.targets.dtype) if self.weights is None else self.weights
        # A sparse product needs no array that holds every output of every neighbor.
        shape = (len(self.offsets) - 1, len(self.targets))
        means = csr_array((weights, self.rows, self.offsets), shape) @ self.targets
        means /= self.sum_weights().astype(means.dtype)[:, None]
        return means

    def compute_probabilities(self, output: int, class_count: int) -> Floats:
        """Return shape (queries, classes), with zeros for a query whose weights sum to 0."""
        votes = self._count_votes(output, class_count, self.offsets)
        totals = votes.sum(axis=1, keepdims=True)
        votes /= np.where(totals == 0, 1, totals)
        return votes

    def predict_class_indices(self, output: int, class_count: int) -> NDArray[np.intp]:
        """Return the index of the first class with the maximum weight, for each query."""
        step = max(_VOTE_BATCH_CELLS // class_count, 1)
        batches = (self.offsets[start : start + step + 1] for start in range(0, len(self.offsets) - 1, step))
        return np.concatenate([self._count_votes(output, class_count, b).argmax(axis=1) for b in batches])

    def _count_votes(self, output: int, class_count: int, offsets: Ids) -> Floats:
        neighbors, cell_count = slice(offsets[0], offsets[-1]), (len(offsets) - 1) * class_count
        cells = np.repeat(np.arange(0, cell_count, class_count), np.diff(offsets))
        np.add(cells, self.targets[:, output][self.rows[neighbors]], out=cells)
        votes = np.bincount(cells, None if self.weights is None else self.weights[neighbors], cell_count)
        return votes.astype(np.float64, copy=False).reshape(-1, class_count)


class _SupervisedNeighbors(IndexedNeighbors):
    weights: Weights
    _targets: Numbers | None = None
    _target_ndim: int

    def _build_with_targets(self, X: Floats, metric: Measure, targets: Numbers) -> None:
        columns = None if self.path is None else {f"target_{n}": values for n, values in enumerate(targets.T)}
        self._build_index(X, metric, columns)
        self._targets = targets if self.path is None else None

    @cached_property
    def _y(self) -> Numbers:
        targets = self._read_targets(self.index_.ids) if self._targets is None else self._targets
        return targets if self._target_ndim > 1 else targets[:, 0]

    def _read_targets(self, ids: Ids) -> Numbers:
        return np.column_stack([self.index_.take(ids, column) for column in self.index_.columns])

    def _collect_targets(self, neighbors: NeighborLists, weights: Floats | None) -> NeighborTargets:
        _, ids, offsets = neighbors
        if self._targets is not None:
            return NeighborTargets(self._targets, ids, weights, offsets)
        if len(ids) >= self.n_samples_fit_:  # reading every target once is then cheaper
            return NeighborTargets(self._read_targets(self.index_.ids), ids, weights, offsets)
        return NeighborTargets(self._read_targets(ids), np.arange(len(ids)), weights, offsets)

    def _collect_nearest_targets(self, X: Features | None) -> NeighborTargets:
        distances, ids = self.kneighbors(X)
        neighbors = NeighborLists.from_dense(distances, ids)
        if not callable(self.weights):
            return self._collect_targets(neighbors, _compute_named_weights(self.weights, neighbors))
        weights = np.broadcast_to(np.asarray(self.weights(distances), np.float64), ids.shape)
        return self._collect_targets(neighbors, weights.ravel())

    def _collect_radius_targets(self, X: Features | None) -> NeighborTargets:
        neighbors = self._find_radius_neighbors(X)
        if not callable(self.weights):
            return self._collect_targets(neighbors, _compute_named_weights(self.weights, neighbors))
        weights, per_query = np.empty(len(neighbors.ids)), self.weights(neighbors.split(neighbors.distances))
        for destination, source in zip(neighbors.split(weights), per_query, strict=True):  # type: ignore[arg-type]
            destination[:] = source
        return self._collect_targets(neighbors, weights)


class IndexedClassifierMixin(_SupervisedNeighbors):
    classes_: Labels | list[Labels]

    def _fit_features(self, X: Features, y: ArrayLike | None, metric: Measure) -> None:
        X, labels = validate_data(self, X, y, dtype=FLOAT_DTYPES, ensure_all_finite=False, multi_output=True)
        if labels.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected; pass y.ravel()"
            warnings.warn(message, DataConversionWarning, stacklevel=6)
        check_classification_targets(labels)
        outputs = labels.reshape(len(labels), -1).T
        classes, class_indices = zip(*(np.unique(output, return_inverse=True) for output in outputs))
        self._build_with_targets(X, metric, np.column_stack(class_indices))
        self.outputs_2d_ = len(classes) > 1
        self.classes_ = list(classes) if self.outputs_2d_ else classes[0]
        self._target_ndim = 1 + self.outputs_2d_

    def _iter_outputs(self) -> Iterator[tuple[int, Labels]]:
        """Yield each output's index and classes."""
        return enumerate(self.classes_ if isinstance(self.classes_, list) else [self.classes_])

    def _predict_labels(self, targets: NeighborTargets) -> list[Labels]:
        outputs = self._iter_outputs()
        return [classes[targets.predict_class_indices(output, len(classes))] for output, classes in outputs]

    def _predict_probabilities(self, targets: NeighborTargets) -> list[Floats]:
        return [targets.compute_probabilities(output, len(classes)) for output, classes in self._iter_outputs()]


class IndexedRegressorMixin(_SupervisedNeighbors):
    def _fit_features(self, X: Features, y: ArrayLike | None, metric: Measure) -> None:
        with config_context(assume_finite=True):  # the values are checked as they are copied
            points, values = validate_data(self, X, y, dtype=FLOAT_DTYPES, multi_output=True)
        if values.dtype.kind not in "biufO":
            raise UnsupportedByIndexError(f"an index requires numeric targets, but y has dtype {values.dtype}")
        outputs = values.reshape(len(values), -1)
        self._build_with_targets(points, metric, _convert_to_finite_floats(outputs, copy=self.path is None))
        self._target_ndim = values.ndim

    def _predict_means(self, targets: NeighborTargets) -> Floats:
        return targets.compute_means() if self._target_ndim > 1 else targets.compute_means()[:, 0]


def _convert_to_finite_floats(values: Numbers, *, copy: bool) -> Numbers:
    """Copy and check `values` in one pass over memory."""
    dtype = values.dtype if values.dtype in FLOAT_DTYPES else np.dtype(np.float64)
    floats = np.empty(values.shape, dtype) if copy or dtype != values.dtype else values
    step = max(_COPY_BLOCK_VALUES // values.shape[1], 16)  # fewer rows waste a transposed array's cache lines
    for start in range(0, len(values), step):
        block = floats[start : start + step]
        if floats is not values:
            block[:] = values[start : start + step]
        if not np.isfinite(block).all():
            assert_all_finite(block, input_name="y")
    return floats


def _compute_named_weights(name: str | None, neighbors: NeighborLists) -> Floats | None:
    """For "distance", return 1 / distance, except that neighbors at distance 0 share all of the weight."""
    if name in ("uniform", None):
        return None
    if name != "distance":
        raise ValueError(f"weights must be 'uniform', 'distance', None or a function, not {name!r}")
    with np.errstate(divide="ignore"):
        weights = 1 / neighbors.distances
    if (is_exact := np.isinf(weights)).any():
        has_exact = np.repeat(_sum_per_query(is_exact, neighbors.offsets) > 0, np.diff(neighbors.offsets))
        weights[has_exact] = is_exact[has_exact]
    return weights


def _sum_per_query(values: Floats | NDArray[np.bool_], offsets: Ids) -> Floats:
    sums, is_nonempty = np.zeros(len(offsets) - 1), offsets[:-1] < offsets[1:]
    sums[is_nonempty] = np.add.reduceat(values, offsets[:-1][is_nonempty])
    return sums
