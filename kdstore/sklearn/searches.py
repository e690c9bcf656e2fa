"""The k-nearest and radius searches, with scikit-learn's result types."""

from itertools import pairwise
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.neighbors._base import KNeighborsMixin, RadiusNeighborsMixin
from sklearn.utils import check_scalar

from ..adapting import refuse_units
from .base import Features, IndexedNeighbors, Sparse

type Distances = NDArray[np.float64]
type Ids = NDArray[np.int64]
type RaggedArray = NDArray[np.object_]  # an array for each query
type GraphMode = Literal["connectivity", "distance"]

_GRAPH_MODES = ("connectivity", "distance")


class NeighborLists(NamedTuple):
    """Neighbors in CSR layout: those of query j are at `offsets[j]:offsets[j + 1]`, nearest first."""

    distances: Distances
    ids: Ids
    offsets: Ids

    @classmethod
    def from_dense(cls, distances: Distances, ids: Ids) -> NeighborLists:
        return cls(distances.ravel(), ids.ravel(), np.arange(0, ids.size + 1, ids.shape[1]))

    def split(self, values: Distances | Ids) -> RaggedArray:
        """Split `values`, which has an element for each neighbor, into an array for each query."""
        arrays = (values[start:end] for start, end in pairwise(self.offsets.tolist()))
        return np.fromiter(arrays, dtype=object, count=len(self.offsets) - 1)

    def to_graph(self, mode: GraphMode, point_count: int) -> Sparse:
        values = self.distances if mode == "distance" else np.ones(len(self.ids))
        # csr_matrix narrows the ids to 32 bits where they fit, as SciPy's graph routines prefer.
        graph = csr_matrix((values, self.ids, self.offsets), shape=(len(self.offsets) - 1, point_count))
        return csr_array(graph) if get_config().get("sparse_interface") == "sparray" else graph


class IndexedKNeighborsMixin(KNeighborsMixin, IndexedNeighbors):
    def kneighbors(
        self, X: Features | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Distances, Ids] | Ids:
        if not self._is_indexed:
            return super().kneighbors(X, n_neighbors, return_distance)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        check_scalar(k, "n_neighbors", Integral, min_val=1)
        queries, point_count = None if X is None else self._validate_queries(X), self.n_samples_fit_
        if k > point_count - (X is None):
            query_count = point_count if queries is None else queries.shape[0]
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {point_count}, n_samples = {query_count}"
            )
        p, workers = self._metric.p, self._get_worker_count()
        try:
            if queries is None:
                distances, ids = self.index_.query_self(k, p=p, workers=workers)
            else:
                distances, ids = self.index_.query(self._convert_queries(queries), k, p=p, workers=workers)
            return (self._metric.convert_distances(distances), ids) if return_distance else ids
        except ValueError as error:
            self._check_fallback_allowed(error)
        return super().kneighbors(X, k, return_distance)

    def kneighbors_graph(
        self, X: Features | None = None, n_neighbors: int | None = None, mode: GraphMode = "connectivity"
    ) -> Sparse:
        if not self._is_indexed or mode not in _GRAPH_MODES:
            return super().kneighbors_graph(X, n_neighbors, mode)
        return NeighborLists.from_dense(*self.kneighbors(X, n_neighbors)).to_graph(mode, self.n_samples_fit_)


class IndexedRadiusNeighborsMixin(RadiusNeighborsMixin, IndexedNeighbors):
    def radius_neighbors(
        self,
        X: Features | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[RaggedArray, RaggedArray] | RaggedArray:
        if not self._is_indexed:
            return super().radius_neighbors(X, radius, return_distance, sort_results)
        neighbors = self._find_radius_neighbors(X, radius)
        ids = neighbors.split(neighbors.ids)
        return (neighbors.split(neighbors.distances), ids) if return_distance else ids

    def radius_neighbors_graph(
        self,
        X: Features | None = None,
        radius: ArrayLike | None = None,
        mode: GraphMode = "connectivity",
        sort_results: bool = False,
    ) -> Sparse:
        if not self._is_indexed or mode not in _GRAPH_MODES:
            return super().radius_neighbors_graph(X, radius, mode, sort_results)
        return self._find_radius_neighbors(X, radius).to_graph(mode, self.n_samples_fit_)

    def _find_radius_neighbors(self, X: Features | None, radius: ArrayLike | None = None) -> NeighborLists:
        radius = self.radius if radius is None else radius
        refuse_units(radius, "radii")
        queries = None if X is None else self._validate_queries(X)
        try:
            return self._query_index_radius(queries, radius)
        except ValueError as error:
            if np.ndim(radius):  # scikit-learn's brute-force search takes only one radius
                raise
            self._check_fallback_allowed(error)
        distances, ids = super().radius_neighbors(X, radius, sort_results=True)
        return NeighborLists(np.concatenate(distances), np.concatenate(ids), np.cumsum([0, *map(len, ids)]))

    def _query_index_radius(self, queries: Features | None, radius: ArrayLike) -> NeighborLists:
        points = self.index_.points(self.index_.ids) if queries is None else self._convert_queries(queries)
        distances, ids, offsets = self.index_.query_radius(
            points, self._metric.convert_radius(radius), p=self._metric.p, workers=self._get_worker_count()
        )
        if queries is None:  # every point found itself exactly once
            is_other = ids != np.repeat(np.arange(len(points)), np.diff(offsets))
            distances, ids, offsets = distances[is_other], ids[is_other], offsets - np.arange(len(offsets))
        return NeighborLists(self._metric.convert_distances(distances), ids, offsets)
