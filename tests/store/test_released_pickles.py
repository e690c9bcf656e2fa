"""Pickles written by each release load, and give the same results as a newly built object."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy.sparse import issparse

import kdstore

CASES = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_reference_pickles.py"))
QUERIES = CASES["POINTS"][:20] * 0.9 + 0.03

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(params=sorted(CASES["DIRECTORY"].iterdir()), ids=lambda directory: directory.name)
def load_pickle(request):
    return lambda name: pickle.loads((request.param / f"{name}.pickle").read_bytes())


def assert_indexes_equal(actual, expected):
    ids, queries = expected.ids, QUERIES[:, : expected.ndim]
    np.testing.assert_array_equal(actual.ids, ids)
    np.testing.assert_array_equal(actual.points(ids), expected.points(ids))
    np.testing.assert_array_equal(actual.query(queries, 4), expected.query(queries, 4))
    assert actual.table(ids).equals(expected.table(ids))
    for attribute in ("space", "period", "names", "crs", "key", "dtype"):
        assert getattr(actual, attribute) == getattr(expected, attribute)


def test_indexes_and_views(load_pickle):
    for name, expected in CASES["build_indexes"]().items():
        assert_indexes_equal(load_pickle(name), expected)
    assert load_pickle("index").find(["point 7"]).tolist() == [7]


def test_references_to_files(load_pickle, monkeypatch):
    """These two hold a path relative to the reference directory, in place of an absolute one."""
    monkeypatch.chdir(CASES["DIRECTORY"].parent)
    assert_indexes_equal(load_pickle("file_reference"), kdstore.open("format-2/text_key.h5"))
    directory_index = kdstore.open("format-2/updated")
    assert_indexes_equal(load_pickle("directory_view_reference"), directory_index.subset(directory_index.ids[:9]))


def test_reference_to_a_url(load_pickle):
    assert load_pickle("url_reference").path == "http://127.0.0.1:9/index.h5"


def test_scipy_trees(load_pickle):
    for name, expected in CASES["build_scipy_trees"]().items():
        actual = load_pickle(name)
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual.data, expected.data)
        np.testing.assert_array_equal(actual.query(QUERIES, 3), expected.query(QUERIES, 3))


def test_estimators(load_pickle):
    for name, expected in CASES["fit_estimators"]().items():
        actual, queries = load_pickle(name), QUERIES[:, : expected.n_features_in_]
        methods = ("predict", "predict_proba", "score_samples", "transform", "kneighbors")
        for method in [method for method in methods if hasattr(expected, method)]:
            results = (getattr(estimator, method)(queries) for estimator in (actual, expected))
            np.testing.assert_array_equal(*(r.toarray() if issparse(r) else r for r in results), err_msg=name)
        assert actual.get_params() == expected.get_params()
        assert len(actual.index_) == len(CASES["POINTS"])


def test_xarray_dataset(load_pickle):
    targets = {"lat": xr.DataArray([10.0, -45.0]), "lon": xr.DataArray([20.0, 170.0]), "method": "nearest"}
    xr.testing.assert_equal(load_pickle("dataset").sel(**targets), CASES["build_xarray_dataset"]().sel(**targets))
