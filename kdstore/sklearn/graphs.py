"""The estimators without targets, which return neighbor lists and neighbor graphs."""

from typing import Literal

from sklearn import neighbors
from sklearn.neighbors import kneighbors_graph as _kneighbors_graph
from sklearn.neighbors import radius_neighbors_graph as _radius_neighbors_graph
from sklearn.neighbors._base import KNeighborsMixin, RadiusNeighborsMixin

from ..type_aliases import PathLike
from .base import Algorithm, Features, Sparse, select_sklearn_parameters
from .metrics import MetricName, MetricParams
from .searches import GraphMode, IndexedKNeighborsMixin, IndexedRadiusNeighborsMixin


class NearestNeighbors(IndexedKNeighborsMixin, IndexedRadiusNeighborsMixin, neighbors.NearestNeighbors):
    """A drop-in for `sklearn.neighbors.NearestNeighbors` that searches a kdstore index.

    Neighbors always come nearest first, and equal distances in order of row number. Input that a kd-tree
    does not support, such as sparse features or the "cosine" metric, falls back to scikit-learn.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbors of each query.
    radius : float
        The inclusive search radius, in the unit of the features (radians for "haversine").
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}
    leaf_size : int
        These two affect only a fit that falls back to scikit-learn.
    metric : str or callable
        The index supports "minkowski", "euclidean", "l2", "manhattan", "cityblock", "l1", "chebyshev",
        "infinity" and "haversine", whose features are latitude, then longitude, in radians.
    p : float
        The exponent of "minkowski". The index supports 1 or more.
    metric_params : dict, optional
        Further parameters of the metric. The index supports only "p".
    n_jobs : int, optional
        The number of threads: None for one, and -1 for every core.
    path : path-like, optional
        The file to which `fit` writes the index. The model then pickles as a reference to it.

    Attributes
    ----------
    index_ : kdstore.Index
        The index of the training points. It is absent if the fit fell back to scikit-learn.

    Raises
    ------
    ValueError
        From `fit` or a search, if `path` is set and the input would need the fallback.
    FileExistsError
        From `fit`, if `path` holds a file that no estimator wrote.

    Examples
    --------
    >>> from kdstore.sklearn import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2, path="model.h5").fit([[0], [1], [3]])
    >>> model.kneighbors([[2.5]])
    (array([[0.5, 1.5]]), array([[2, 1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricName = "minkowski",
        p: float = 2,
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path


class KNeighborsTransformer(IndexedKNeighborsMixin, neighbors.KNeighborsTransformer):
    """A drop-in for `sklearn.neighbors.KNeighborsTransformer` that searches a kdstore index.

    Parameters
    ----------
    mode : {"distance", "connectivity"}
        Whether the graph's entries are distances or ones.
    n_neighbors : int
        The number of neighbors of each query. "distance" adds one, as a sample is its own neighbor.
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the index. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [3]]).transform([[2.5]]).toarray()
    array([[0. , 1.5, 0.5]])
    """

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        n_neighbors: int = 5,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricName = "minkowski",
        p: float = 2,
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path


class RadiusNeighborsTransformer(IndexedRadiusNeighborsMixin, neighbors.RadiusNeighborsTransformer):
    """A drop-in for `sklearn.neighbors.RadiusNeighborsTransformer` that searches a kdstore index.

    Parameters
    ----------
    mode : {"distance", "connectivity"}
        Whether the graph's entries are distances or ones.
    radius : float
        The inclusive search radius, in the unit of the features (radians for "haversine").
    algorithm, leaf_size, metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    path : path-like, optional
        The file to which `fit` writes the index. The model then pickles as a reference to it.

    Examples
    --------
    >>> from kdstore.sklearn import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2).fit([[0], [1], [3]]).transform([[2.5]]).toarray()
    array([[0. , 1.5, 0.5]])
    """

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        radius: float = 1.0,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricName = "minkowski",
        p: float = 2,
        metric_params: MetricParams = None,
        n_jobs: int | None = None,
        path: PathLike | None = None,
    ) -> None:
        super().__init__(**select_sklearn_parameters(locals()))
        self.path = path


class _GraphEstimator(NearestNeighbors):
    _keeps_features = True


def kneighbors_graph(
    X: Features | KNeighborsMixin,
    n_neighbors: int,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricName = "minkowski",
    p: float = 2,
    metric_params: MetricParams = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
) -> Sparse:
    """Return the graph that links each point to its nearest neighbors, as scikit-learn's function does.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features), or a fitted estimator
        The points.
    n_neighbors : int
        The number of neighbors of each point.
    mode : {"connectivity", "distance"}
        Whether the graph's entries are ones or distances.
    metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    include_self : bool or "auto"
        Whether each point is its own neighbor. "auto" is true only for "connectivity".

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Raises
    ------
    ValueError
        If a parameter is out of range, or differs from that of the estimator `X`.

    Examples
    --------
    >>> from kdstore.sklearn import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [3]], 1, mode="distance").toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params, "n_jobs": n_jobs}
    if not isinstance(X, KNeighborsMixin):
        X = _GraphEstimator().set_params(n_neighbors=n_neighbors, **options).fit(X)
    return _kneighbors_graph(X, n_neighbors, mode=mode, include_self=include_self, **options)


def radius_neighbors_graph(
    X: Features | RadiusNeighborsMixin,
    radius: float,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricName = "minkowski",
    p: float = 2,
    metric_params: MetricParams = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
) -> Sparse:
    """Return the graph that links each point to those within `radius`, as scikit-learn's function does.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features), or a fitted estimator
        The points.
    radius : float
        The inclusive search radius, in the unit of the features (radians for "haversine").
    mode : {"connectivity", "distance"}
        Whether the graph's entries are ones or distances.
    metric, p, metric_params, n_jobs : optional
        As in `NearestNeighbors`.
    include_self : bool or "auto"
        Whether each point is its own neighbor. "auto" is true only for "connectivity".

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Raises
    ------
    ValueError
        If a parameter is out of range, or differs from that of the estimator `X`.

    Examples
    --------
    >>> from kdstore.sklearn import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [3]], 1.5).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """
    options = {"metric": metric, "p": p, "metric_params": metric_params, "n_jobs": n_jobs}
    if not isinstance(X, RadiusNeighborsMixin):
        X = _GraphEstimator().set_params(radius=radius, **options).fit(X)
    return _radius_neighbors_graph(X, radius, mode=mode, include_self=include_self, **options)
