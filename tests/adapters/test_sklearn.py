"""The estimators against scikit-learn's checks, its brute-force answers and its other estimators."""

import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from kdstore.sklearn import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
    targets,
)

ESTIMATORS = [
    NearestNeighbors,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    LocalOutlierFactor,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    RadiusNeighborsTransformer,
]
rng = np.random.default_rng(11)
X, QUERIES = rng.random((120, 2)), rng.random((25, 2))
LABELS, VALUES = rng.choice(["ash", "elm", "oak"], (120, 2)), rng.normal(size=(120, 2))


def fit_with_reference(estimator_class, y=None, **parameters):
    sklearn_class = getattr(neighbors, estimator_class.__name__)
    # scikit-learn 1.6 fails to classify text labels by brute force.
    algorithm = "kd_tree" if "Classifier" in estimator_class.__name__ else "brute"
    actual = estimator_class(**parameters).fit(X, y)
    assert len(actual.index_) == len(X)
    return actual, sklearn_class(algorithm=algorithm, **parameters).fit(X, y)


def assert_same_graph(actual, reference):
    assert (type(actual), actual.nnz) == (type(reference), reference.nnz)
    assert_allclose(actual.toarray(), reference.toarray(), atol=1e-7)  # brute force expands the square


@parametrize_with_checks([estimator_class() for estimator_class in ESTIMATORS])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_parameters_are_scikit_learns_and_path(estimator_class):
    sklearn_class = getattr(neighbors, estimator_class.__name__)
    assert issubclass(estimator_class, sklearn_class)
    *actual, path = ((p.name, p.kind, p.default) for p in inspect.signature(estimator_class).parameters.values())
    assert actual == [(p.name, p.kind, p.default) for p in inspect.signature(sklearn_class).parameters.values()]
    assert path == ("path", inspect.Parameter.KEYWORD_ONLY, None)
    parameters = {name: object() for name in estimator_class().get_params()}
    assert estimator_class(**parameters).get_params() == parameters


@pytest.mark.parametrize("queries", [QUERIES, None], ids=["queries", "itself"])
@pytest.mark.parametrize("metric", [{}, {"p": 1}, {"p": 3}, {"metric": "chebyshev"}, {"metric": "haversine"}], ids=str)
def test_searches_match_brute_force(metric, queries):
    actual, reference = fit_with_reference(NearestNeighbors, radius=0.12, **metric)
    assert actual.effective_metric_ == reference.effective_metric_
    assert actual.effective_metric_params_ == reference.effective_metric_params_
    assert_allclose(actual.kneighbors(queries), reference.kneighbors(queries), atol=1e-9)
    results, expected = (model.radius_neighbors(queries, sort_results=True) for model in (actual, reference))
    for actual_row, expected_row in zip(np.concatenate(results), np.concatenate(expected), strict=True):
        assert_allclose(actual_row, expected_row, atol=1e-9, strict=True)
    for mode in ("connectivity", "distance"):
        assert_same_graph(*(model.kneighbors_graph(queries, 3, mode) for model in (actual, reference)))
        assert_same_graph(*(model.radius_neighbors_graph(queries, mode=mode) for model in (actual, reference)))


def test_self_query_includes_duplicates_and_excludes_the_point():
    model = NearestNeighbors(n_neighbors=1).fit([[0, 0], [0, 0], [5, 5]])
    assert model.kneighbors(return_distance=False).tolist() == [[1], [0], [0]]
    assert [ids.tolist() for ids in model.radius_neighbors(return_distance=False)] == [[1], [0], []]


def test_a_reported_haversine_distance_finds_its_point():
    model = NearestNeighbors(metric="haversine").fit(X)
    distances, ids = model.kneighbors(QUERIES)
    assert_array_equal(np.stack(model.radius_neighbors(QUERIES, distances[:, -1])[1]), ids)


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one output", "two outputs"])
def test_predictions_match_brute_force(weights, outputs, monkeypatch):
    monkeypatch.setattr(targets, "_VOTE_BATCH_CELLS", 20)
    for queries in (np.vstack([QUERIES, X[:3]]), None):
        # p=1 keeps brute force's distance from a point to itself at exactly 0; k=4 makes votes tie.
        actual, reference = fit_with_reference(
            KNeighborsClassifier, LABELS[:, outputs], n_neighbors=4, weights=weights, p=1
        )
        assert_array_equal(actual.predict(queries), reference.predict(queries), strict=True)
        assert_allclose(actual.predict_proba(queries), reference.predict_proba(queries), strict=True)
        actual, reference = fit_with_reference(KNeighborsRegressor, VALUES[:, outputs], weights=weights, p=1)
        assert_allclose(actual.predict(queries), reference.predict(queries), strict=True)


@pytest.mark.filterwarnings("ignore:Outlier label", "ignore:One or more samples", "ignore:divide by zero")
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one output", "two outputs"])
@pytest.mark.parametrize("outlier_label", ["most_frequent", "fir"])
def test_radius_predictions_match_scikit_learns(weights, outputs, outlier_label, monkeypatch):
    monkeypatch.setattr(targets, "_VOTE_BATCH_CELLS", 20)
    options, outlier = {"radius": 0.12, "weights": weights, "p": 1}, [[9, 9]]
    for queries in (np.vstack([outlier, QUERIES, X[:3], outlier]), outlier, None):
        actual, reference = fit_with_reference(
            RadiusNeighborsClassifier, LABELS[:, outputs], outlier_label=outlier_label, **options
        )
        assert_array_equal(actual.predict(queries), reference.predict(queries), strict=True)
        assert_allclose(actual.predict_proba(queries), reference.predict_proba(queries), strict=True)
        actual, reference = fit_with_reference(RadiusNeighborsRegressor, VALUES[:, outputs], **options)
        assert_allclose(actual.predict(queries), reference.predict(queries), strict=True)


@pytest.mark.parametrize("metric", ["manhattan", "haversine"])
def test_outlier_factors_match_brute_force(metric):
    actual, reference = fit_with_reference(LocalOutlierFactor, novelty=True, contamination=0.1, metric=metric)
    assert_allclose(actual.negative_outlier_factor_, reference.negative_outlier_factor_)
    assert_allclose(actual.decision_function(QUERIES), reference.decision_function(QUERIES))


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize(("function", "k_or_radius"), [(kneighbors_graph, 3), (radius_neighbors_graph, 0.1)])
def test_the_graph_functions_match_scikit_learns(function, k_or_radius, include_self):
    options = {"mode": "distance", "metric": "haversine", "include_self": include_self}
    expected = getattr(neighbors, function.__name__)(X, k_or_radius, **options)
    for argument in (X, NearestNeighbors(metric="haversine").fit(X)):
        assert_same_graph(function(argument, k_or_radius, **options), expected)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("in_file", [False, True])
def test_every_target_is_checked(invalid_value, in_file, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "_COPY_BLOCK_VALUES", 20)
    values = VALUES.copy()
    values[-1, -1] = invalid_value
    with pytest.raises(ValueError, match="Input y contains"):
        KNeighborsRegressor(path=tmp_path / "model.h5" if in_file else None).fit(X, values)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("estimator_class", [KNeighborsTransformer, RadiusNeighborsTransformer])
def test_the_transformers_match_brute_force(estimator_class, mode):
    actual, reference = fit_with_reference(estimator_class, mode=mode)
    assert_same_graph(actual.transform(X), reference.transform(X))
    assert_array_equal(actual.get_feature_names_out(), reference.get_feature_names_out())


@pytest.mark.filterwarnings("error")
def test_the_graph_feeds_dbscan_and_isomap():
    clusters = make_pipeline(KNeighborsTransformer(n_neighbors=20), DBSCAN(eps=0.09, metric="precomputed"))
    assert_array_equal(clusters.fit_predict(X), DBSCAN(eps=0.09).fit_predict(X))
    isomap = make_pipeline(KNeighborsTransformer(n_neighbors=8), Isomap(n_neighbors=8, metric="precomputed"))
    assert_allclose(isomap.fit_transform(X), Isomap(n_neighbors=8).fit_transform(X), atol=1e-8)


def test_a_grid_search_over_a_pipeline_scores_as_scikit_learn_does(tmp_path):
    def run_grid_search(model):
        grid = {"kneighborsregressor__n_neighbors": [1, 4]}
        return GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3).fit(X, VALUES)

    actual, reference = (
        run_grid_search(KNeighborsRegressor(path=tmp_path / "m.h5")),
        run_grid_search(neighbors.KNeighborsRegressor()),
    )
    assert_allclose(actual.cv_results_["mean_test_score"], reference.cv_results_["mean_test_score"])
    assert_allclose(actual.predict(QUERIES), reference.predict(QUERIES))


def test_reordered_feature_names_are_rejected():
    frame = pd.DataFrame(X, columns=["east", "north"])
    with pytest.raises(ValueError, match="feature names"):
        NearestNeighbors().fit(frame).kneighbors(frame[["north", "east"]])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"metric": "nearness"}, "metric"),
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"n_neighbors": 121}, "n_neighbors <= n_samples_fit"),
        ({"weights": "rank"}, "weights"),
        ({"weights": np.zeros_like}, "query 0"),
        ({"algorithm": "fast"}, "algorithm"),
    ],
)
def test_invalid_parameters_name_the_cause(parameters, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(**parameters).fit(X, LABELS).predict(QUERIES)


def test_the_documented_dbscan_recipe_finds_scikit_learns_clusters():
    page = (Path(__file__).parents[2] / "docs" / "sklearn.md").read_text(encoding="utf-8")
    (recipe,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "DBSCAN(" in block]
    centers = np.repeat([[0, 0], [0, 1], [1, 0]], 100, axis=0)
    names = {"X": centers + np.random.default_rng(0).normal(0, 0.04, centers.shape)}
    exec(recipe, names)
    expected = DBSCAN(eps=0.06, min_samples=20).fit_predict(names["X"])
    assert set(expected) == {-1, 0, 1, 2}
    assert_array_equal(names["clusters"], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_haversine_accepts_a_pole_rounded_to_float32(dtype):
    points = np.radians([[90, 0], [-90, 180], [0, 360], [0, -180]]).astype(np.float32).astype(dtype)
    model = NearestNeighbors(n_neighbors=4, metric="haversine").fit(points)
    assert_allclose(model.kneighbors(points[:2])[0], [[0, np.pi / 2, np.pi / 2, np.pi]] * 2, atol=1e-6)
    with pytest.warns(UserWarning, match="90"):
        model.kneighbors([[np.pi / 2 + 1e-6, 0]])


def test_haversine_rejects_a_frame_with_longitude_first():
    frame = pd.DataFrame(X, columns=["longitude", "latitude"])
    with pytest.raises(ValueError, match="look swapped"):
        NearestNeighbors(metric="haversine").fit(frame)
    assert NearestNeighbors().fit(frame).kneighbors(frame[:1], 1)[1] == [[0]]
