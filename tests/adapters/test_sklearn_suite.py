"""scikit-learn's own neighbor tests, loaded from the installed package and run on kdstore's estimators."""

import importlib.util
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sklearn.neighbors
import sklearn.utils.estimator_checks  # so that it binds scikit-learn's classes, before they are replaced

import kdstore.sklearn

EXPECTED_DIFFERENCES = {
    r"test_k_and_radius_neighbors_(duplicates|train_is_not_query)": "expects radius hits in row order",
    r"test_radius_neighbors_sort_results\[\w+-euclidean": "expects sorting without distances to be refused",
    r"test_predict_sparse_ball_kd_tree": "expects sparse queries to be refused because of `algorithm`",
    r"test_neighbors_metrics\[haversine": "expects haversine to be refused with algorithm='kd_tree'",
    r"test_auto_algorithm\[.*kd_tree": "expects the private `_fit_method` to name scikit-learn's own tree",
}


def load_test_module(name):
    path = Path(sklearn.neighbors.__file__).parent / "tests" / f"test_{name}.py"
    spec = importlib.util.spec_from_file_location(f"sklearn_test_{name}", path)
    module = importlib.util.module_from_spec(spec)
    replacements = {name: getattr(kdstore.sklearn, name) for name in kdstore.sklearn.__all__}
    with mock.patch.multiple(sklearn.neighbors, **replacements), warnings.catch_warnings():
        warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)  # marks from its own plugins
        spec.loader.exec_module(module)
    module.neighbors = kdstore.sklearn  # the tests look most names up as they run
    return module


MODULES = {name: load_test_module(name) for name in ("neighbors", "lof", "graph", "neighbors_pipeline")}
for name, module in MODULES.items():
    tests = {test: staticmethod(item) for test, item in vars(module).items() if test.startswith("test_")}
    globals()[f"Test_{name}"] = type(f"Test_{name}", (), tests)


@pytest.fixture(autouse=True)
def _expect_differences(request):
    for pattern, reason in EXPECTED_DIFFERENCES.items():
        if re.match(pattern, request.node.name):
            raises = (AssertionError, pytest.fail.Exception)
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=raises))


@pytest.fixture
def global_dtype():
    return np.float64


@pytest.fixture
def global_random_seed():
    return 42


def test_suite_uses_kdstore_classes_and_scikit_learn_is_restored():
    assert MODULES["neighbors"].KNeighborsRegressor is kdstore.sklearn.KNeighborsRegressor
    assert MODULES["neighbors"].neighbors.NearestNeighbors().fit([[0], [1]]).index_.ndim == 1
    assert sklearn.neighbors.KNeighborsRegressor is not kdstore.sklearn.KNeighborsRegressor
    assert sklearn.neighbors.kneighbors_graph.__module__.startswith("sklearn.")
