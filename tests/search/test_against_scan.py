"""Every search, in every space, metric and filter, equals a linear scan."""

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from search.cases import DISTRIBUTIONS, SearchCase

import kdstore

METRICS = [(space, p) for space in ("euclidean", "periodic") for p in (2, 1, np.inf, 3.5)]
METRICS += [("latlon", 2), ("radec", 2)]

edge_case_options = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**32),
        "distribution": st.sampled_from(DISTRIBUTIONS),
        "count": st.sampled_from([21, 33, 9, 17, 2, 1, 0]),
        "dims": st.sampled_from([2, 3, 1, 5]),
        "dtype": st.sampled_from(["f8", "f4"]),
        "leaf_size": st.sampled_from([3, 9, 1, 2, None]),
        "split": st.sampled_from(["variance", "cycle"]),
    }
)


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("view", [None, "where", "subset"])
@pytest.mark.parametrize(("space", "p"), METRICS)
@settings(max_examples=settings().max_examples // 2)
@given(data=edge_case_options)
def test_every_search(space, p, view, data):
    SearchCase(space=space, p=p, view=view, **data).check_everything()


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("space", "view"), [("euclidean", None), ("periodic", "subset"), ("latlon", "where")])
@settings(max_examples=settings().max_examples // 2)
@given(data=edge_case_options)
def test_every_search_interpreted(space, view, data):
    SearchCase(space=space, view=view, **data).check_everything()


_coordinates = st.one_of(
    st.sampled_from([0.0, -0.0, 0.1, 0.3, 1.0, 1e-145, 1e145, -1e145]), st.floats(1e-145, 1e145), st.floats(-8, -1e-3)
)


@settings(max_examples=settings().max_examples * 20)
@given(
    rows=arrays(np.float64, st.tuples(st.integers(3, 30), st.integers(1, 3)), elements=_coordinates),
    k=st.integers(1, 8),
    p=st.sampled_from([2, 1, np.inf]),
)
def test_any_supported_magnitudes_can_be_mixed(rows, k, p):
    queries, points = rows[:2], rows[2:]
    index = kdstore.build(None, points, leaf_size=2)
    matrix = oracle.compute_distances(points, queries, p=p)
    distances, _ = actual = index.query(queries, k, p=p)
    oracle.assert_same(actual, oracle.find_nearest(matrix, k))
    oracle.assert_same(
        index.query_radius(queries, distances[:, -1], p=p), oracle.find_within_radius(matrix, distances[:, -1])
    )


# Each registered kernel variant, and each metric, appears at least once.
DEEP_TREE_CASES = [
    (
        {"space": "euclidean", "dims": 3},
        ["query", "approximate", "radius", "iteration", "box", "predictions", "pairs_with_other"],
    ),
    ({"space": "euclidean", "dims": 3, "dtype": "f4"}, ["query", "radius"]),
    ({"space": "euclidean", "dims": 2, "dtype": "f4"}, ["query"]),
    ({"space": "euclidean", "dims": 5}, ["query"]),
    ({"space": "euclidean", "dims": 5, "dtype": "f4"}, ["query"]),
    ({"space": "periodic", "dims": 3}, ["query"]),
    ({"space": "euclidean", "dims": 2}, ["query", "radius", "self_pairs", "pairs_with_other"]),
    ({"space": "latlon", "view": "where"}, ["query", "box"]),
    ({"space": "radec"}, ["radius"]),
    ({"space": "periodic", "p": 1, "dims": 5, "dtype": "f4", "view": "subset"}, ["radius"]),
    ({"space": "periodic", "p": np.inf, "dims": 2, "view": "where"}, ["pairs_with_other"]),
    ({"space": "euclidean", "p": 3.5, "dims": 5, "dtype": "f4"}, ["query"]),
]


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("options", "checks"), DEEP_TREE_CASES, ids=[" ".join(map(str, k.values())) for k, _ in DEEP_TREE_CASES]
)
@settings(max_examples=settings().max_examples // 3)
@given(seed=st.integers(0, 2**32), leaf_size=st.sampled_from([None, 1, 5, 63]))
def test_deep_trees(options, checks, distribution, seed, leaf_size):
    count = (200 if "pairs_with_other" in checks else 2500) + seed % 200
    case = SearchCase(seed, distribution, count, query_count=12, leaf_size=leaf_size, **options)
    for check in checks:
        getattr(case, f"check_{check}")()
    if "query" in checks:
        case.check_query(ks=(2, 10, 33, 700))
