"""The local outlier factor, which scikit-learn's code computes from the index's neighbors."""

from typing import Literal

from sklearn import neighbors
from sklearn.utils.metaestimators import available_if

from ..adapting import refuse_units
from ..type_aliases import PathLike
from .base import Algorithm, Features, select_sklearn_parameters
from .metrics import Floats, MetricName, MetricParams
from .searches import IndexedKNeighborsMixin


class LocalOutlierFactor(IndexedKNeighborsMixin, neighbors.LocalOutlierFactor):
    """A drop-in for `sklearn.neighbors.LocalOutlierFactor` that searches a kdstore index.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbors of each query.
    contamination : "auto" or float
        The expected fraction of outliers, above 0 and at most 0.5, which sets the score threshold.
    novelty : bool
        True to score new points with `predict` and `score_samples`; false to use `fit_predict`.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the points. Scores and neighbor distances stay in the model.

    Examples
    --------
    >>> from kdstore.sklearn import LocalOutlierFactor
    >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [1], [2], [50]]).tolist()
    [1, 1, 1, -1]
    """

    _keeps_features = True

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricName = "minkowski",
        p: float = 2,
        metric_params: MetricParams = None,
        contamination: Literal["auto"] | float = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path

    @available_if(neighbors.LocalOutlierFactor._check_novelty_score_samples)
    def score_samples(self, X: Features) -> Floats:
        """Return the negated local outlier factor of each query, shape (queries,). Needs `novelty=True`.

        Parameters
        ----------
        X : array_like of shape (queries, n_features)
            The queries, without units. An outlier among them gets a lower score.
        """
        if self._is_indexed:
            refuse_units(X, "features")  # scikit-learn drops units before it searches
        return super().score_samples(X)
