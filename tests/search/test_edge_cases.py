"""Inputs on which spatial indexes are known to fail."""

import itertools

import numpy as np
import oracle
import pytest
from search.cases import SearchCase

import kdstore
from kdstore import MISSING
from kdstore.store import layout


def build_in_memory(points, **options):
    return kdstore.build(None, points, **options)


def count_scanned_leaves(index, x, k):
    return sum(step.action == "scan" for step in index.explain(x, k))


@pytest.mark.parametrize("split", ["variance", "cycle"])
@pytest.mark.parametrize("leaf_size", [1, 2, None])
def test_the_textbook_six_points(tmp_path, split, leaf_size):
    points, labels = [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)], list("abcdef")
    kdstore.build(tmp_path / "six.h5", points, columns={"label": labels}, split=split, leaf_size=leaf_size)
    index = kdstore.open(tmp_path / "six.h5")
    distances, ids = index.query([(2.1, 3.1), (2, 4.5)])
    assert ids.tolist() == [[0], [0]]
    assert distances[:, 0] == pytest.approx([0.02**0.5, 1.5])
    assert index.take(ids, "label").tolist() == [["a"], ["a"]]
    assert index.classify(points, "label", k=1).tolist() == labels


@pytest.mark.parametrize(
    "make_points",
    [
        lambda rng: rng.choice([0.25, 0.75], (300_000, 1)),
        lambda _: np.indices((300, 300)).reshape(2, -1).T / 300,
        lambda _: np.ones((100_000, 3)),
        lambda rng: np.column_stack([rng.random((100_000, 2)), rng.integers(0, 2, 100_000)]),
    ],
    ids=["two values", "sorted grid", "one point", "parallel planes"],
)
def test_degenerate_data_is_searched_in_a_few_leaves(rng, make_points):
    points = make_points(rng)
    index, queries = build_in_memory(points), np.vstack([rng.random((3, points.shape[1])), points[-1]])
    oracle.assert_same(index.query(queries, 10), oracle.find_nearest(oracle.compute_distances(points, queries), 10))
    assert max(count_scanned_leaves(index, x, k) for x in queries for k in (1, 10)) < 40


def test_a_small_patch_is_searched_in_a_few_leaves_from_anywhere_on_the_sphere(rng):
    points = rng.uniform([46, 7], [47, 8], (50_000, 2))
    index = build_in_memory(points, space="latlon")
    queries = [(-46.5, -172.5), (-40, 170), (0, 0), (90, 0), (10, -100)]
    expected = oracle.find_nearest(oracle.compute_distances(points, queries, space="latlon"), 3)
    np.testing.assert_array_equal(index.query(queries, 3).ids, expected[1])
    assert np.median([count_scanned_leaves(index, x, 3) for x in queries]) < 60


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("dims", [300, 1024])
def test_far_more_dimensions_than_points(rng, dims):
    points, queries = rng.normal(size=(50, dims)), rng.normal(size=(2, dims))
    oracle.assert_same(
        build_in_memory(points).query(queries, 5), oracle.find_nearest(oracle.compute_distances(points, queries), 5)
    )


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"space": "latlon"}, {"period": 1}], ids=str)
def test_non_finite_error_names_the_row(rng, tmp_path, invalid_value, options):
    points = rng.random((60, 2))
    index = build_in_memory(points, columns={"value": np.ones(60)}, **options)
    points[37, 1] = invalid_value
    for operation in (
        lambda: kdstore.build(tmp_path / "a.h5", points, **options),
        lambda: index.query(points),
        lambda: index.query(points, 3),
        lambda: index.query_radius(points, 0.1),
        lambda: index.count_radius(points, 0.1),
        lambda: index.interpolate(points, "value"),
    ):
        with pytest.raises(ValueError, match=r"\b37\b"):
            operation()
    assert not list(tmp_path.iterdir())


def test_empty_index(tmp_path):
    kdstore.build(tmp_path / "a.h5", np.empty((0, 2)))
    index = kdstore.open(tmp_path / "a.h5")
    assert (len(index), index.ndim, index.ids.shape) == (0, 2, (0,))
    oracle.assert_same(index.query([[1, 2]], 2), (np.full((1, 2), np.inf), np.full((1, 2), MISSING)))
    assert index.query_self(3).ids.shape == (0, 3)
    assert index.count_pairs(1) == index.count_box([0, 0], [1, 1]) == 0


def test_empty_query_batch():
    index, empty_queries = build_in_memory([[1, 2]], columns={"value": [1]}), np.empty((0, 2))
    oracle.assert_same(index.query(empty_queries, 3), (np.empty((0, 3)), np.empty((0, 3), np.int64)))
    assert [array.tolist() for array in index.query_radius(empty_queries, 1)] == [[], [], [0]]
    assert index.count_radius(empty_queries, 1).shape == (0,)
    assert index.classify(empty_queries, "value").shape == index.interpolate(empty_queries, "value").shape == (0,)


def test_padding_follows_the_neighbors():
    distances, ids = build_in_memory([[5], [1]]).query([0], k=4)
    assert (distances.tolist(), ids.tolist()) == ([1, 5, np.inf, np.inf], [1, 0, MISSING, MISSING])


@pytest.mark.parametrize("leaf_size", [1, 2, 3, 4, 1000])
def test_tie_at_rank_k_goes_to_the_lower_id(leaf_size):
    index = build_in_memory([(1, 0), (0, 1), (-1, 0), (0, -1)], leaf_size=leaf_size)
    assert index.query((0, 0), k=2).ids.tolist() == [0, 1]


@pytest.mark.parametrize("k", [2, 4, 10])
def test_order_follows_the_reported_distance_where_different_squares_share_a_root(k):
    grid = np.indices((25, 25)).reshape(2, -1).T * 0.1
    oracle.assert_same(
        build_in_memory(grid).query(grid, k), oracle.find_nearest(oracle.compute_distances(grid, grid), k)
    )


def test_limits_are_inclusive():
    index = build_in_memory([(3, 4)])
    assert index.query_radius((0, 0), 5).ids.tolist() == [0]
    assert index.query((0, 0), max_distance=5).ids.tolist() == [0]
    assert index.query_box((3, 4), (3, 4)).tolist() == [0]


def test_a_reported_distance_finds_its_point_as_a_radius():
    index = build_in_memory([(1, 1, 1)])
    (distance,), _ = index.query((0, 0, 0))
    assert distance**2 < 3
    assert index.count_radius((0, 0, 0), distance) == 1
    assert index.count_radius((0, 0, 0), np.nextafter(distance, 0)) == 0


def test_a_duplicate_is_a_neighbor_but_the_point_itself_is_not():
    assert build_in_memory([(0, 0), (0, 0), (5, 5)]).query_self().ids.tolist() == [[1], [0], [0]]


def test_a_large_offset_costs_no_precision():
    distances, ids = build_in_memory(1e9 + np.arange(100)[:, None]).query([1e9 + 41.25])
    assert (distances[0], ids[0]) == (0.25, 41)


def test_a_high_power_does_not_overflow():
    distances, ids = build_in_memory([(100, 0), (90, 90)]).query((0, 0), k=2, p=200)
    assert ids.tolist() == [1, 0]
    assert distances == pytest.approx([90 * 2 ** (1 / 200), 100])


def test_magnitudes_whose_squares_overflow_or_underflow_are_rejected():
    with pytest.raises(ValueError, match=r"beyond ±1e\+148"):
        build_in_memory([(2e200, 0), (1e200, 0)])
    with pytest.raises(ValueError, match=r"beyond ±1e\+148"):
        build_in_memory([(1, 0)]).query((1e200, 0))
    with pytest.raises(ValueError, match=r"span only 1e-200.*1e-153"):
        build_in_memory([(2e-200, 1), (1e-200, 1)])


@pytest.mark.parametrize("dims", [1, 2])
def test_the_tails_of_a_gaussian_are_ordinary_points(dims):
    along = np.linspace(-39, 39, 700)
    points = np.column_stack([np.exp(-(along**2) / 2), along])[:, :dims]
    queries = np.vstack([points[::50], np.full((1, dims), 1e-200)])
    oracle.assert_same(
        build_in_memory(points).query(queries, 3), oracle.find_nearest(oracle.compute_distances(points, queries), 3)
    )


def test_small_integers_do_not_overflow():
    index = build_in_memory(np.array([[0], [255]], np.uint8))
    assert index.query(np.array([1], np.uint8), k=2).distances.tolist() == [1, 254]


@pytest.mark.parametrize(
    "inexact", [np.array([[2**53 + 1]]), np.array([[2**63 - 1]]), np.array([[2**64 - 1]], np.uint64), [[-(2**53) - 1]]]
)
def test_integers_that_float64_would_round_are_rejected(inexact):
    index = build_in_memory(np.array([[2**60]]))
    assert index.points([0]).tolist() == [[2**60]]
    for operation in (build_in_memory, index.query):
        with pytest.raises(ValueError, match="float64"):
            operation(inexact)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("view", [None, "where", "subset"])
def test_every_search_with_wide_ids(monkeypatch, view):
    monkeypatch.setattr(layout, "UINT32_ID_LIMIT", 10)
    case = SearchCase(3, "grid", 45, space="euclidean", view=view, leaf_size=4)
    case.check_everything()
    np.testing.assert_array_equal(case.unfiltered_index.points(np.arange(45)), case.points)


def test_a_periodic_axis_wraps_and_reports_each_point_once():
    index = build_in_memory([[0.5], [7]], period=10)
    assert [array.tolist() for array in index.query([9.75])] == [[0.75], [0]]
    assert index.query_radius([9.75], 8).ids.tolist() == [0, 1]


def test_both_ends_of_a_period_are_zero():
    index = build_in_memory([[-1e-20], [1.0]], period=1)
    assert index.query([0], k=2).distances.tolist() == [0, 0]
    assert index.query_box([0], [0]).tolist() == [0, 1]


def test_search_crosses_the_antimeridian_and_rejects_swapped_axes():
    index = build_in_memory([(0, 179.9), (0, -179)], space="latlon")
    distances, ids = index.query((0, -179.9))
    assert (ids[0], distances[0]) == (0, pytest.approx(22.24, abs=0.005))
    for operation in (index.query, lambda x: build_in_memory([x], space="latlon")):
        with pytest.raises(ValueError, match=r"105.*swap"):
            operation((105, 0))


def make_read_only(array):
    return np.frombuffer(array.tobytes()).reshape(array.shape)


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "change_layout",
    [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(">f8"),
        make_read_only,
        make_unaligned,
    ],
    ids=["transposed", "strided", "reversed", "big-endian", "read-only", "unaligned"],
)
@pytest.mark.parametrize("count", [5, 2000])
def test_memory_layout_does_not_matter(rng, change_layout, count):
    points, queries = rng.random((count, 3)), rng.random((count // 4, 3))
    actual = build_in_memory(change_layout(points)).query(change_layout(queries), 3)
    oracle.assert_same(actual, oracle.find_nearest(oracle.compute_distances(points, queries), 3))


@pytest.mark.parametrize("name", [None, "a.h5"])
def test_results_outlive_the_input_and_the_index(rng, tmp_path, name):
    points, values = rng.random((40, 2)), np.arange(40)
    original = points.copy()
    index = kdstore.build(name and tmp_path / name, points, columns={"value": values})
    np.testing.assert_array_equal(points, original)
    points[:], values[:] = 0, 0
    results = [index.query(original).ids[:, 0], index.ids, index.take(index.ids, "value"), index.points(index.ids)]
    index.close()
    oracle.assert_same(results, [np.arange(40)] * 3 + [original])
    with pytest.raises(ValueError, match="closed"):
        index.query(original)


@pytest.mark.parametrize("labels", list(itertools.permutations("ab")))
def test_a_tied_vote_goes_to_the_nearer_point(labels):
    index = build_in_memory([[1], [-2]], columns={"label": list(labels)})
    assert index.classify([[0]], "label", k=2).tolist() == [labels[0]]


def test_k_can_be_every_point(rng):
    points, queries = rng.random((20_000, 3)), rng.random((2, 3))
    oracle.assert_same(
        build_in_memory(points).query(queries, 20_000),
        oracle.find_nearest(oracle.compute_distances(points, queries), 20_000),
    )


@pytest.mark.parametrize("k", [2, 10, 40])
@pytest.mark.parametrize("max_distance", [np.inf, 0.3])
def test_bound_estimated_from_the_previous_query_preserves_results(rng, k, max_distance):
    """Density varies sharply between consecutive queries, from exact duplicates to a sparse grid."""
    lattice = np.indices((9, 9, 9)).reshape(3, -1).T * 0.1
    duplicates = rng.choice(lattice, 20).repeat(30, axis=0)
    points = np.vstack([lattice, duplicates, duplicates + rng.normal(0, 1e-4, duplicates.shape)])
    actual = kdstore.build(None, points).query(points, k, max_distance=max_distance)
    oracle.assert_same(
        actual, oracle.find_nearest(oracle.compute_distances(points, points), k, max_distance=max_distance)
    )
