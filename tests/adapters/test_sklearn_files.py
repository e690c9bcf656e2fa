"""`path=`: a model answers from its own fit or raises, whatever else is fitted to the same file."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.neighbors
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import kdstore
import kdstore.sklearn
from kdstore.sklearn import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer, NearestNeighbors

X = np.random.default_rng(3).random((400, 2))
Y = np.arange(400) % 7


@pytest.fixture
def model(tmp_path):
    return KNeighborsClassifier(1, path=tmp_path / "model.h5").fit(X, Y)


@pytest.mark.parametrize(
    "estimator_class", [NearestNeighbors, KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer]
)
def test_a_fitted_model_pickles_as_a_reference(estimator_class, tmp_path):
    fitted = estimator_class(path=tmp_path / "model.h5").fit(X, Y)
    saved = pickle.dumps(fitted)
    assert len(saved) < 1500
    assert_array_equal(pickle.loads(saved).kneighbors(X[:5]), estimator_class().fit(X, Y).kneighbors(X[:5]))
    assert_array_equal(kdstore.open(fitted.path).points(np.arange(len(X))), X)


@pytest.mark.parametrize(
    ("name", "call", "parameters"),
    [
        ("RadiusNeighborsClassifier", "predict", {"radius": 0.03, "outlier_label": "most_frequent"}),
        ("RadiusNeighborsRegressor", "predict", {"radius": 0.2}),
        ("LocalOutlierFactor", "score_samples", {"novelty": True}),
    ],
)
def test_a_pickle_holds_neither_points_nor_targets(name, call, parameters, tmp_path):
    fitted = getattr(kdstore.sklearn, name)(path=tmp_path / "model.h5", **parameters).fit(X, Y)
    saved = pickle.dumps(fitted)
    assert X[:4].tobytes() not in saved
    assert Y[:20].tobytes() not in saved
    expected = getattr(getattr(sklearn.neighbors, name)(**parameters).fit(X, Y), call)(X[:50] + 0.03)
    np.testing.assert_allclose(getattr(pickle.loads(saved), call)(X[:50] + 0.03), expected)


def test_live_models_keep_their_data_when_the_path_is_refitted(model):
    copies = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    other = clone(model).set_params(path=model.path).fit(X[::-1], Y + 10)
    assert_array_equal(other.predict(X[:9]), Y[::-1][:9] + 10)
    for model_copy in copies:
        assert_array_equal(model_copy.predict(X[:9]), Y[:9])


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{prefix}Neighbors{role}"
            for prefix in ("K", "Radius")
            for role in ("Classifier", "Regressor", "Transformer")
        ),
        "NearestNeighbors",
        "LocalOutlierFactor",
    ],
)
def test_fitting_clones_leaves_the_file_of_a_fitted_model(name, tmp_path):
    path, estimator_class = tmp_path / "model.h5", getattr(kdstore.sklearn, name)
    fitted = estimator_class(path=path).fit(X, Y)
    expected_bytes, saved = path.read_bytes(), pickle.dumps(fitted)
    options = {"cv": 2, "scoring": lambda *_: 0.0, "error_score": "raise"}
    for estimator in (fitted, estimator_class(path=path)):
        clone(estimator).fit(X[:50], Y[:50])
        cross_val_score(make_pipeline(estimator), X, Y, **options)
        GridSearchCV(estimator, {"p": [1, 2]}, **options).fit(X, Y)
        assert estimator.path == path
    assert path.read_bytes() == expected_bytes
    assert len(pickle.loads(saved).index_) == len(X)


def test_a_pickle_from_before_the_refit_raises(model):
    saved = pickle.dumps(model)
    model.fit(X, Y[::-1])
    outdated = pickle.loads(saved)
    for attempt in (outdated, copy.deepcopy(outdated)):
        with pytest.raises(kdstore.StaleIndexError):
            attempt.predict(X[:9])


def test_a_model_that_lost_its_file_pickles_its_data(model):
    clone(model).set_params(path=model.path).fit(X[:50], Y[:50] + 10)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X[-9:]), Y[-9:])


def test_simultaneous_fits_each_answer_from_their_own_data(tmp_path):
    def fit(value):
        return KNeighborsRegressor(1, path=tmp_path / "model.h5").fit(X[:20], np.full(20, value))

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(fit, range(24)))
    assert [fitted.predict(X[:1])[0] for fitted in models] == list(range(24))
    assert [path.name for path in tmp_path.iterdir()] == ["model.h5"]


@pytest.mark.parametrize("write", [lambda path: path.write_text("notes"), lambda path: kdstore.build(path, X)])
def test_fit_never_replaces_a_file_that_no_estimator_wrote(tmp_path, write):
    path = tmp_path / "precious"
    write(path)
    before, unfitted = path.read_bytes(), NearestNeighbors(path=path)
    with pytest.raises(FileExistsError, match="choose another path"):
        unfitted.fit(X)
    assert path.read_bytes() == before
    with pytest.raises(NotFittedError):
        unfitted.kneighbors(X)


@pytest.mark.parametrize("queries", [3, 200])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(
    "name", ["KNeighborsClassifier", "KNeighborsRegressor", "RadiusNeighborsClassifier", "RadiusNeighborsRegressor"]
)
def test_many_outputs_are_the_same_from_a_file_and_from_memory(tmp_path, rng, name, weights, queries):
    points, targets, query_points = (
        rng.random((100, 2)),
        rng.integers(0, 3, (100, 30)) * 1.0,
        rng.random((queries, 2)),
    )
    expected = getattr(sklearn.neighbors, name)(weights=weights).fit(points, targets).predict(query_points)
    estimator = getattr(kdstore.sklearn, name)
    models = [estimator(weights=weights, path=path).fit(points, targets) for path in (None, tmp_path / "a.h5")]
    targets[:] = 7
    for model in models:
        np.testing.assert_allclose(model.predict(query_points), expected, strict=True)
