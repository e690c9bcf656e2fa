"""Kernels give bit-identical results interpreted, and compiled for each instruction set."""

import numpy as np
import pytest
from files import read_stored_arrays
from search.cases import SearchCase, generate_euclidean_points

import kdstore
from kdstore.compiler import library_loader


@pytest.fixture
def assert_identical():
    def compare_levels(compute_arrays):
        results = []
        for level in (library_loader.INTERPRETER, *library_loader.list_usable_levels()):
            library_loader.set_level(level)
            results.append([(array.dtype, array.shape, array.tobytes()) for array in map(np.asarray, compute_arrays())])
            assert results[-1] == results[0], level

    yield compare_levels
    library_loader.set_level(None)


@pytest.mark.parametrize("distribution", ["uniform", "grid", "repeats", "scales"])
@pytest.mark.parametrize(("dims", "dtype"), [(3, "f8"), (5, "f4")])
def test_builds(assert_identical, rng, tmp_path, distribution, dims, dtype):
    points = generate_euclidean_points(rng, distribution, 1300, dims).astype(dtype)
    assert_identical(lambda: read_stored_arrays(kdstore.build(tmp_path / "a.h5", points, overwrite=True)).values())


def test_builds_on_a_sphere(assert_identical, rng, tmp_path):
    points = rng.uniform([-90, -720], [90, 720], (300, 2))
    options = {"space": "latlon", "overwrite": True}
    assert_identical(lambda: read_stored_arrays(kdstore.build(tmp_path / "a.h5", points, **options)).values())


@pytest.mark.parametrize("distribution", ["uniform", "grid", "repeats", "one place"])
@pytest.mark.parametrize(
    "options",
    [
        {"space": "euclidean", "dims": 3},
        {"space": "latlon", "view": "where"},
        {"space": "euclidean", "p": 3.5, "dims": 5, "dtype": "f4"},
    ],
    ids=["euclidean", "latlon", "minkowski"],
)
def test_nearest_neighbors_in_a_deep_tree(assert_identical, options, distribution):
    case = SearchCase(1, distribution, 2100, leaf_size=4, **options)
    for k, eps in [(1, 0), (10, 0), (10, 0.5), (300, 0)]:
        assert_identical(lambda k=k, eps=eps: case.index.query(case.queries[1:], k, p=case.p, eps=eps))


@pytest.mark.parametrize("distribution", ["uniform", "grid"])
@pytest.mark.parametrize(
    "options",
    [{"space": "radec"}, {"space": "periodic", "p": 1, "dims": 5, "dtype": "f4", "view": "subset"}],
    ids=["radec", "periodic"],
)
def test_radius_searches(assert_identical, options, distribution):
    case = SearchCase(2, distribution, 1000, leaf_size=7, **options)
    radii = case.sample_radii(case.distance_matrix, len(case.queries))
    assert_identical(lambda: case.index.query_radius(case.queries, radii, p=case.p))


def test_pairs_and_their_weighted_sums(assert_identical, rng):
    index, weights = kdstore.build(None, rng.random((300, 2)), leaf_size=9), rng.normal(size=300)
    assert_identical(lambda: [*index.query_pairs(0.1), index.count_pairs([0.05, 0.2, 0.7], weights=weights)])
