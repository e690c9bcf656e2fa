"""Input that a kd-tree does not support falls back to scikit-learn, or raises if `path=` is set."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.metrics import DistanceMetric, pairwise_distances

import kdstore.sklearn
from kdstore.sklearn import KNeighborsRegressor, NearestNeighbors, RadiusNeighborsRegressor

rng = np.random.default_rng(5)
X, Y = rng.random((60, 2)), rng.random(60)
UNSUPPORTED_CASES = [
    ({"metric": "cosine"}, X, "cosine"),
    ({"metric": lambda a, b: np.abs(a - b).sum()}, X, "lambda"),
    ({"metric": DistanceMetric.get_metric("canberra")}, X, "Canberra"),
    ({"metric": "precomputed"}, pairwise_distances(X), "precomputed"),
    ({"metric_params": {"w": np.array([1.0, 5.0])}}, X, "scale the features"),
    ({"p": 0.5}, X, "p=0.5"),
    ({"metric": "haversine"}, X * 3, "radians"),
    ({}, sparse.csr_array(X), "sparse"),
    ({}, X * 1e150, "rescale"),
]


def test_every_public_name_is_exported():
    assert sorted(kdstore.sklearn.__all__) == sorted(neighbors.__all__)
    assert all(hasattr(kdstore.sklearn, name) for name in neighbors.__all__)


@pytest.mark.filterwarnings("ignore:Mind that", "ignore:haversine takes")
@pytest.mark.parametrize(
    ("parameters", "features", "cause"), UNSUPPORTED_CASES, ids=[case[2] for case in UNSUPPORTED_CASES]
)
def test_fit_falls_back_unless_there_is_a_path(parameters, features, cause, tmp_path):
    expected = neighbors.KNeighborsRegressor(**parameters).fit(features, Y).predict(features)
    model = KNeighborsRegressor().fit(X[:9], Y[:9]).set_params(**parameters).fit(features, Y)
    assert not hasattr(model, "index_")
    assert_array_equal(model.predict(features), expected)
    with pytest.raises(ValueError, match=cause):
        KNeighborsRegressor(**parameters, path=tmp_path / "model.h5").fit(features, Y)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.coo_matrix, sparse.dok_array])
@pytest.mark.parametrize("estimator_class", [KNeighborsRegressor, RadiusNeighborsRegressor])
def test_sparse_queries_fall_back_unless_there_is_a_path(estimator_class, sparse_class, tmp_path):
    model, queries = estimator_class(weights="distance").fit(X, Y), X[:7] + 0.01
    size = len(pickle.dumps(model))
    assert_allclose(model.predict(sparse_class(queries)), model.predict(queries))
    assert len(pickle.dumps(model)) == size
    with pytest.raises(ValueError, match=r"sparse.*path="):
        estimator_class(path=tmp_path / "model.h5").fit(X, Y).predict(sparse_class(queries))


def test_refit_discards_the_previous_state():
    model, queries = KNeighborsRegressor(1).fit(sparse.csr_array(X), Y), sparse.csr_array(X)
    for order in (np.arange(60)[::-1], np.arange(60)):
        assert_array_equal(model.fit(X[order], Y).predict(queries), Y[order])


def test_out_of_range_queries_fall_back():
    queries = [[1e150, 0]]
    expected = neighbors.NearestNeighbors().fit(X).kneighbors(queries)[0]
    assert_allclose(NearestNeighbors().fit(X).kneighbors(queries)[0], expected)


@pytest.mark.parametrize("metric", ["euclidean", "haversine"])
@pytest.mark.parametrize("in_file", [False, True])
def test_nan_is_rejected(metric, in_file, tmp_path):
    model = NearestNeighbors(metric=metric, path=tmp_path / "model.h5" if in_file else None)
    for call in (model.fit(X).kneighbors, model.radius_neighbors, model.fit):
        with pytest.raises(ValueError, match="NaN"):
            call([[0, 0], [0, np.nan]])


def test_fitted_models_are_features_to_either_library():
    indexed, reference = NearestNeighbors().fit(X), neighbors.NearestNeighbors().fit(X)
    refitted = NearestNeighbors().fit(indexed)
    assert len(refitted.index_) == len(X)
    for model in (refitted, NearestNeighbors().fit(reference), neighbors.NearestNeighbors().fit(indexed)):
        assert_array_equal(model.kneighbors(X)[1], reference.kneighbors(X)[1])
