"""The estimators with targets: classifiers and regressors."""

import warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import neighbors

from ..type_aliases import PathLike
from .base import Algorithm, Features, select_sklearn_parameters
from .metrics import Floats, MetricName, MetricParams
from .searches import IndexedKNeighborsMixin, IndexedRadiusNeighborsMixin
from .targets import IndexedClassifierMixin, IndexedRegressorMixin, Labels, NeighborTargets, Weights


class KNeighborsClassifier(IndexedKNeighborsMixin, IndexedClassifierMixin, neighbors.KNeighborsClassifier):
    """A drop-in for `sklearn.neighbors.KNeighborsClassifier` that searches a kdstore index.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbors of each query.
    weights : {"uniform", "distance"}, callable or None
        Equal weights, inverse distances, or a function from an array of distances to one of weights.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the points and targets. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import KNeighborsClassifier
    >>> KNeighborsClassifier(1).fit([[0], [1], [3]], ["a", "a", "b"]).predict([[2.5]]).tolist()
    ['b']
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricName = "minkowski",
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path

    def predict(self, X: Features | None) -> Labels:
        if not self._is_indexed:
            return super().predict(X)
        labels = self._predict_labels(self._collect_nonzero_targets(X))
        return np.column_stack(labels) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Features | None) -> Floats | list[Floats]:
        if not self._is_indexed:
            return super().predict_proba(X)
        probabilities = self._predict_probabilities(self._collect_nonzero_targets(X))
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _collect_nonzero_targets(self, X: Features | None) -> NeighborTargets:
        targets = self._collect_nearest_targets(X)
        if targets.weights is None:
            return targets
        if not (has_weight := targets.weights.reshape(-1, targets.offsets[1]).any(axis=1)).all():
            raise ValueError(  # scikit-learn's message, which programs may match
                "All neighbors of some sample is getting zero weights. Please modify 'weights' to avoid this "
                f"case if you are using a user-defined function. The first is query {has_weight.argmin()}."
            )
        return targets


class RadiusNeighborsClassifier(
    IndexedRadiusNeighborsMixin, IndexedClassifierMixin, neighbors.RadiusNeighborsClassifier
):
    """A drop-in for `sklearn.neighbors.RadiusNeighborsClassifier` that searches a kdstore index.

    Parameters
    ----------
    radius : float
        The inclusive search radius, in the unit of the features (radians for "haversine").
    weights : {"uniform", "distance"}, callable or None
        Equal weights, inverse distances, or a function from an array of distances to one of weights.
    outlier_label : label, "most_frequent" or None
        The prediction for a query with no neighbors. With None, such a query raises ValueError.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the points and targets. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(outlier_label="most_frequent").fit([[0], [1], [3]], ["a", "a", "b"])
    >>> model.predict([[2.5], [9]]).tolist()
    ['b', 'a']
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricName = "minkowski",
        outlier_label: ArrayLike | None = None,
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path

    def predict(self, X: Features | None) -> Labels:
        if not self._is_indexed:
            return super().predict(X)
        targets = self._collect_radius_targets(X)
        labels = self._predict_labels(targets)
        if len(outliers := self._find_outliers(targets.sum_weights() == 0)):
            for column, label in zip(labels, self.outlier_label_):
                column[outliers] = label
        return np.column_stack(labels) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Features | None) -> Floats | list[Floats]:
        if not self._is_indexed:
            return super().predict_proba(X)
        targets = self._collect_radius_targets(X)
        probabilities = self._predict_probabilities(targets)
        if len(outliers := self._find_outliers(np.diff(targets.offsets) == 0)):
            for output, classes in self._iter_outputs():
                probabilities[output][outliers] = classes == self.outlier_label_[output]
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _find_outliers(self, is_outlier: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the outliers' query indices, raising and warning where scikit-learn does."""
        if not len(outliers := np.flatnonzero(is_outlier)):
            return outliers
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}; use a larger radius, or an outlier_label"
            )
        for output, classes in self._iter_outputs():
            if not np.any(classes == (label := self.outlier_label_[output])):
                message = f"Outlier label {label} is not in training classes, so outliers have probability 0"
                warnings.warn(message, stacklevel=3)
        return outliers


class KNeighborsRegressor(IndexedKNeighborsMixin, IndexedRegressorMixin, neighbors.KNeighborsRegressor):
    """A drop-in for `sklearn.neighbors.KNeighborsRegressor` that searches a kdstore index.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbors of each query.
    weights : {"uniform", "distance"}, callable or None
        Equal weights, inverse distances, or a function from an array of distances to one of weights.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the points and targets. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [3]], [0, 10, 30]).predict([[2.5]])
    array([20.])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricName = "minkowski",
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path

    def predict(self, X: Features | None) -> Floats:
        if not self._is_indexed:
            return super().predict(X)
        return self._predict_means(self._collect_nearest_targets(X))


class RadiusNeighborsRegressor(IndexedRadiusNeighborsMixin, IndexedRegressorMixin, neighbors.RadiusNeighborsRegressor):
    """A drop-in for `sklearn.neighbors.RadiusNeighborsRegressor` that searches a kdstore index.

    Parameters
    ----------
    radius : float
        The inclusive search radius, in the unit of the features (radians for "haversine").
    weights : {"uniform", "distance"}, callable or None
        Equal weights, inverse distances, or a function from an array of distances to one of weights.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the points and targets. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(2).fit([[0], [1], [3]], [0, 10, 30]).predict([[2.5]])
    array([20.])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: MetricName = "minkowski",
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path

    def predict(self, X: Features | None) -> Floats:
        if not self._is_indexed:
            return super().predict(X)
        targets = self._collect_radius_targets(X)
        if not targets.sum_weights().all():
            message = "One or more samples have no neighbors within specified radius; predicting NaN."
            warnings.warn(message, stacklevel=2)
        with np.errstate(invalid="ignore"):
            return self._predict_means(targets)
