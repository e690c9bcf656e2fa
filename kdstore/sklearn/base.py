"""What the estimators share: fitting to an index or falling back to scikit-learn, and pickling.

Each of scikit-learn's `fit` methods validates the parameters and calls `_fit`, which is overridden here. A
model with `index_` answers from that index. A model without it runs scikit-learn's code in every method.
Overrides of scikit-learn's public methods have no docstring, so that they inherit scikit-learn's.
"""

import contextlib
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse, sparray, spmatrix
from sklearn.neighbors import BallTree, KDTree
from sklearn.neighbors._base import NeighborsBase
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

import kdstore

from ..adapting import refuse_units
from ..type_aliases import PathLike
from .metrics import Floats, Measure, UnsupportedByIndexError, resolve_metric

type Sparse = sparray | spmatrix
type Features = ArrayLike | Sparse
type Algorithm = Literal["auto", "ball_tree", "kd_tree", "brute"]

FLOAT_DTYPES = [np.float64, np.float32]  # any other dtype is converted to the first
_SPARSE_INPUT_MESSAGE = "a kd-tree does not support sparse input; pass a dense array"
_METADATA_KEY = "kdstore.sklearn"  # marks the files that `fit` wrote, and so may replace
# scikit-learn's copies of the training data, which a model with an index reads from it on demand.
_LAZY_ATTRIBUTES = ("_fit_X", "_y")


def select_sklearn_parameters(constructor_locals: Mapping[str, object]) -> dict[str, object]:
    """Return the parameters in a constructor's `locals()` that scikit-learn's constructor takes."""
    excluded = ("self", "path", "__class__")
    return {name: value for name, value in constructor_locals.items() if name not in excluded}


class IndexedNeighbors(NeighborsBase):
    """A model's file holds both its points and its targets, so they cannot come from different fits.

    Released pickles hold the instance attributes of this class and its subclasses, so their names are fixed.
    """

    path: PathLike | None = None
    index_: kdstore.Index
    _metric: Measure
    _keeps_features = False  # true where scikit-learn's code always reads `_fit_X`

    def _fit(self, X: Features, y: ArrayLike | None = None) -> Self:
        try:
            self._fit_index(X._fit_X if isinstance(X, IndexedNeighbors) and X._is_indexed else X, y)
            return self
        except UnsupportedByIndexError as error:
            if self.path is not None:
                raise error.add_path_hint() from None
        self._delete_attributes("index_", "_metric", "_targets", "n_samples_fit_")
        return super()._fit(X, y)

    def _fit_index(self, X: Features, y: ArrayLike | None) -> None:
        metric = resolve_metric(self.metric, self.p, self.metric_params)
        if isinstance(X, KDTree | BallTree | NeighborsBase):
            raise UnsupportedByIndexError(f"X must be an array of features, not a {type(X).__name__}")
        if issparse(X) or issparse(y):
            raise UnsupportedByIndexError(_SPARSE_INPUT_MESSAGE)
        refuse_units(X, "features")
        self._fit_features(X, y, metric)
        if "p" in (self.metric_params or ()) and self.p is not None:
            message = "Parameter p is found in metric_params, so p= is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=5)

    def _fit_features(self, X: Features, y: ArrayLike | None, metric: Measure) -> None:
        # The index detects NaN and inf as it reads the points, here and in each search.
        self._build_index(validate_data(self, X, dtype=FLOAT_DTYPES, ensure_all_finite=False), metric)

    def _build_index(self, X: Floats, metric: Measure, columns: Mapping[str, NDArray[np.number]] | None = None) -> None:
        # On a sphere, `build` rejects names that put longitude first.
        names = list(getattr(self, "feature_names_in_", ())) if metric.space == "latlon" else None
        points = metric.convert_to_coordinates(X)
        if self.path is not None:
            _check_replaceable(self.path)
        try:
            self.index_ = kdstore.build(
                self.path,
                points,
                columns=columns,
                space=metric.space,
                names=names or None,
                metadata={_METADATA_KEY: type(self).__name__},
                overwrite=True,
                workers=self._get_worker_count(),
            )
        except ValueError as error:
            if names or self.path is not None:
                raise
            raise UnsupportedByIndexError(error) from None
        self._delete_attributes(*_LAZY_ATTRIBUTES)
        if self._keeps_features:
            self._fit_X = X
        self._metric = metric
        self._fit_method, self._tree = "brute", None  # scikit-learn's method for queries that fall back to it
        self.effective_metric_ = metric.name
        self.effective_metric_params_ = {"p": metric.p, "w": None} if metric.name == "minkowski" else {}
        self.n_samples_fit_ = len(X)

    def _delete_attributes(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    @property
    def _is_indexed(self) -> bool:
        return "index_" in vars(self)

    @cached_property
    def _fit_X(self) -> Floats:
        return self._metric.convert_to_features(self.index_.points(self.index_.ids))

    def _get_worker_count(self) -> int:
        return int(effective_n_jobs(self.n_jobs))

    def _validate_queries(self, X: Features) -> Floats | Sparse:
        refuse_units(X, "features")
        return validate_data(self, X, accept_sparse=True, dtype=FLOAT_DTYPES, ensure_all_finite=False, reset=False)

    def _convert_queries(self, queries: Floats | Sparse) -> Floats:
        if not isinstance(queries, np.ndarray):
            raise UnsupportedByIndexError(_SPARSE_INPUT_MESSAGE)
        return self._metric.convert_to_coordinates(queries)

    def _check_fallback_allowed(self, error: ValueError) -> None:
        """Raise `error` for a model in a file, which is never read into memory for scikit-learn to scan."""
        if self.index_.path is not None:
            raise (error.add_path_hint() if isinstance(error, UnsupportedByIndexError) else error) from None

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy with `path=None`, so that a grid search cannot replace a model's file."""
        estimator: Self = super().__sklearn_clone__()
        estimator.path = None
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_samples_fit_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse &= self.path is None
        return tags

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if not self._is_indexed:
            return state
        state = {name: value for name, value in state.items() if name not in _LAZY_ATTRIBUTES}
        # After another fit has replaced the file, a reference could never be opened, so the data is pickled.
        # If the file was replaced before it was ever mapped, there is no data to pickle.
        with contextlib.suppress(OSError, kdstore.IndexFileError):
            if self.index_.stale:
                state["index_"] = _copy_to_memory(self.index_, self._metric)
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # Mapping the file now keeps this copy valid after a later fit. A failure recurs on first use.
        with contextlib.suppress(OSError, kdstore.IndexFileError):
            if self._is_indexed:
                self.index_.describe()


def _check_replaceable(path: PathLike) -> None:
    try:
        with kdstore.open(path) as existing:
            if _METADATA_KEY in existing.metadata:
                return
    except FileNotFoundError:
        return
    except kdstore.IndexFileError:
        pass
    raise FileExistsError(f"{path} exists and is not an estimator's index; remove it or choose another path")


def _copy_to_memory(index: kdstore.Index, metric: Measure) -> kdstore.Index:
    ids = index.ids
    columns = {name: index.take(ids, name) for name in index.columns}
    return kdstore.build(None, index.points(ids), columns=columns, space=metric.space)
