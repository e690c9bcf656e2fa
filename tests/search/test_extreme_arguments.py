"""Huge counts are capped or rejected at once, and a misused constructor names the function to call."""

import os
from pathlib import Path

import numpy as np
import pytest

import kdstore
from kdstore.runtime import threads

POINTS = np.random.default_rng(0).random((300, 2))


@pytest.fixture(params=["memory", "segments"])
def index(request, tmp_path):
    if request.param == "memory":
        return kdstore.build(None, POINTS, columns={"label": np.ones(300)})
    points = np.tile(POINTS, (10, 1))
    kdstore.build(tmp_path / "index", points, columns={"label": np.ones(3000)}, layout="folder").close()
    kdstore.update(tmp_path / "index", add=POINTS[:1], columns={"label": [1.0]})
    return kdstore.open(tmp_path / "index")


@pytest.mark.parametrize("workers", [10**9, 10**30])
def test_workers_are_capped(workers):
    assert threads.resolve_thread_count(workers) <= max(32, os.cpu_count())
    points = np.random.default_rng(0).random((100_000, 2))
    index = kdstore.build(None, points, workers=workers)
    np.testing.assert_array_equal(index.query(points, workers=workers).ids.ravel(), np.arange(len(points)))
    assert index.count_pairs(0.001, workers=workers) == len(index.query_pairs(0.001, workers=workers).i)
    np.testing.assert_array_equal(index.cluster(0.002, workers=workers), index.cluster(0.002))
    np.testing.assert_array_equal(index.normals(k=4, workers=workers), index.normals(k=4))


@pytest.mark.parametrize("memory", ["1e400", "1e305TiB", 10**400, "0.5"], ids=lambda value: str(value)[:9])
def test_an_impossible_memory_budget_is_rejected(memory):
    with pytest.raises(ValueError, match="memory must be a finite"):
        kdstore.build(None, POINTS, memory=memory)


def test_a_huge_memory_budget_is_capped(tmp_path):
    kdstore.build(tmp_path / "index.h5", POINTS, columns={"k": range(300)}, key="k", memory="1e300").close()
    assert kdstore.update(tmp_path / "index.h5", add=POINTS[:1], columns={"k": [0]}, memory="1e300") == [300]


@pytest.mark.parametrize("k", [10**12, 10**30, 10**400], ids=["1e12", "1e30", "1e400"])
def test_a_huge_k_is_capped_or_rejected(index, k):
    for search in (
        lambda: index.query(POINTS[0], k),
        lambda: index.query(POINTS, k),
        lambda: index.query_self(k),
        lambda: next(index.iter_self(k)),
        lambda: index.explain(POINTS[0], k),
    ):
        with pytest.raises(MemoryError, match="neighbours would need"):
            search()
    assert index.classify(POINTS[0], "label", k) == 1
    assert index.interpolate(POINTS[0], "label", k, weights="uniform") == 1
    assert index.join(POINTS[:1], k).num_rows == len(index)


@pytest.mark.parametrize("argument", ["cities.h5", Path("cities.h5"), POINTS, ((0, 1), (2, 3)), None])
def test_constructing_an_index_names_open_and_build(argument):
    with pytest.raises(TypeError, match=r"kdstore\.open.*kdstore\.build"):
        kdstore.Index(argument)
