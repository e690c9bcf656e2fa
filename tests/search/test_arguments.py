"""The shapes, types and limits that searches accept and return."""

import _thread
import itertools

import numpy as np
import oracle
import pandas as pd
import pytest

import kdstore

POINTS = np.random.default_rng(5).random((80, 2))


@pytest.fixture(scope="module")
def index():
    return kdstore.build(None, POINTS, columns={"value": np.arange(80), "text": ["a"] * 80}, leaf_size=4)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3), (2, 0)])
@pytest.mark.parametrize("k", [1, 4])
def test_results_take_the_shape_of_the_queries(index, rng, shape, k):
    queries = rng.random((*shape, 2))
    table, exclude, radii = (oracle.compute_distances(POINTS, queries), rng.integers(0, 80, shape), rng.random(shape))
    neighbors = index.query(queries, k, exclude=exclude)
    expected = oracle.find_nearest(table, k, exclude=exclude.ravel())
    oracle.assert_same((neighbors.distances, neighbors.ids), [field.reshape(*shape, k) for field in expected])
    assert type(neighbors.ids) is type(neighbors.distances) is np.ndarray
    oracle.assert_same(index.query_radius(queries, radii), oracle.find_within_radius(table, radii.ravel()))
    assert np.shape(index.count_radius(queries, radii)) == shape
    assert np.shape(index.classify(queries, "text")) == np.shape(index.interpolate(queries, "value")) == shape
    assert index.take(neighbors.ids, "text").shape == (*shape, k)
    assert index.points(neighbors.ids).shape == (*shape, k, 2)


def test_a_missing_id_never_selects_a_row(index):
    ids = index.query([9, 9], max_distance=1).ids
    assert ids.tolist() == [kdstore.MISSING] == [0x7FFFFFFF7FFFFFFF]
    for cast in (ids, ids.astype(np.int32)):
        with pytest.raises(IndexError):
            POINTS[cast]
    with pytest.raises((KeyError, ValueError), match="fill"):
        index.take(ids, "value")
    assert index.take([3, ids[0]], "value", fill=-1).tolist() == [3, -1]
    assert index.take([3, ids[0]], "text", fill=None).tolist() == ["a", None]


def test_queries_are_not_narrowed_to_a_float32_index():
    index = kdstore.build(None, np.array([[1.0]], np.float32))
    assert index.query([1 + 2.0**-40]).distances.tolist() == [2.0**-40]
    assert index.count_box([1 + 2.0**-40], [2]) == 0


def test_the_columns_of_a_frame_of_queries_are_matched_by_name():
    frame = pd.DataFrame(POINTS, columns=["east", "north"])
    index = kdstore.build(None, frame)
    assert list(index.names) == ["east", "north"]
    for queries in (frame[["north", "east"]], frame.assign(note="ignored")):
        assert index.query(queries[:5]).ids.ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("space", "names"), [("latlon", ["Longitude", "lat"]), ("latlon", ["lon_deg", "lat_deg"]), ("radec", ["dec", "RA"])]
)
def test_names_that_show_swapped_axes_are_rejected(space, names):
    frame = pd.DataFrame(POINTS, columns=names)
    with pytest.raises(ValueError, match=names[0]):
        kdstore.build(None, frame, space=space)
    with pytest.raises(ValueError, match=names[0]):
        kdstore.build(None, POINTS, space=space).query(frame)


@pytest.mark.parametrize("arcseconds", [1e-3, 1, 3600, 120 * 3600, 648_000 - 1e-3, 648_000])
def test_arcs_are_accurate_from_a_milliarcsecond_to_the_antipode(arcseconds):
    index = kdstore.build(None, [(33, -90), (0, 0)], space="radec")
    assert index.unit.startswith("arcsec")
    along_meridian = index.subset([0]).query((33, arcseconds / 3600 - 90)).distances
    along_equator = index.subset([1]).query((arcseconds / 3600, 0)).distances
    assert [*along_meridian, *along_equator] == pytest.approx([arcseconds] * 2, abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("west", "east", "inside"),
    [
        (170, -170, [0, 1, 2]),
        (170, 190, [0, 1, 2]),
        (-180, -180, [1]),
        (-20, 0, [3, 4]),
        (350, 10, [3, 4]),
        (-180, 180, [0, 1, 2, 3, 4]),
        (10, 370, [0, 1, 2, 3, 4]),
        (-np.inf, np.inf, [0, 1, 2, 3, 4]),
        (-np.inf, 10, [0, 1, 2, 3, 4]),
    ],
)
def test_boxes_wrap_in_longitude(west, east, inside):
    index = kdstore.build(None, [(0, 175), (0, 180), (0, -175), (0, 0), (0, 355), (50, 0)], space="latlon")
    assert index.query_box((-10, west), (10, east)).tolist() == inside


def test_iterators_do_only_the_work_that_is_consumed():
    index = kdstore.build(None, np.zeros((1_000_000, 2)))  # 5e11 pairs
    assert list(itertools.islice(index.iter_nearest((3, 4)), 3)) == [(5, 0), (5, 1), (5, 2)]
    i, j, _ = next(index.iter_pairs(1))
    assert len(i) and (i < j).all()


def test_weights_between_two_indexes_are_indexed_by_each_ones_ids(index, rng):
    points = rng.random((30, 2))
    weights = rng.random(80), rng.random(30)
    i, j, _ = oracle.find_pairs(oracle.compute_distances(points, POINTS), 0.3, same=False)
    total = index.count_pairs(0.3, kdstore.build(None, points), weights=weights)
    assert total == pytest.approx(weights[0][i] @ weights[1][j])


def test_an_index_paired_with_itself_as_the_other_gives_both_orders(index):
    oracle.assert_same(
        index.query_pairs(0.1, index), oracle.find_pairs(oracle.compute_distances(POINTS, POINTS), 0.1, same=False)
    )


def test_answers_do_not_depend_on_threads_or_batch_size(rng):
    points, queries = rng.integers(0, 30, (20_000, 3)) * 0.1, rng.integers(0, 60, (30_000, 3)) * 0.05
    index = kdstore.build(None, points)
    for k in (1, 7):
        neighbors = index.query(queries, k, workers=1)
        oracle.assert_same(index.query(queries, k, workers=5), neighbors)
        oracle.assert_same(index.query(queries[:9], k), [field[:9] for field in neighbors])
        oracle.assert_same(
            [field[-99:] for field in neighbors],
            oracle.find_nearest(oracle.compute_distances(points, queries[-99:]), k),
        )
    oracle.assert_same(index.query_radius(queries, 0.1, workers=5), index.query_radius(queries, 0.1, workers=1))


def test_pair_searches_do_not_depend_on_threads(rng):
    index, weights = kdstore.build(None, rng.random((30_000, 2))), rng.normal(size=30_000)
    serial, parallel = (
        [*index.query_pairs(0.01, workers=workers), index.count_pairs([0.01, 0.03], weights=weights, workers=workers)]
        for workers in (1, 5)
    )
    oracle.assert_same(parallel, serial)


@pytest.fixture
def no_threads(monkeypatch):
    monkeypatch.setattr(_thread, "start_new_thread", lambda *_: pytest.fail("a thread was started"))


@pytest.mark.usefixtures("no_threads")
def test_a_small_call_starts_no_thread(index):
    assert index.query(POINTS[:3], workers=64).ids.ravel().tolist() == [0, 1, 2]


@pytest.mark.usefixtures("no_threads")
def test_one_worker_starts_no_thread_for_many_radii(index, rng):
    radii = rng.random(500_000) * 1e-9
    assert (index.count_radius(np.tile(POINTS[:1], (len(radii), 1)), radii, workers=1) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.query([1, 2, 3]), r"shape \(..., 2\), not \(3,\)"),
        (lambda index: index.query(1.5), r"shape \(..., 2\), not \(\)"),
        (lambda index: index.query([1j, 2]), "real numbers, not complex"),
        (lambda index: index.query(["1", "2"]), "real numbers, not <U1"),
        (lambda index: index.query([0, 0], 0), "k must be at least 1, not 0"),
        (lambda index: index.query([0, 0], 2.5), "k must be an integer, not 2.5"),
        (lambda index: index.query([0, 0], p=0.5), "p must be from 1 to inf, not 0.5"),
        (lambda index: index.query([0, 0], p=np.nan), "p must be from 1 to inf, not nan"),
        (lambda index: index.query([0, 0], eps=-1), "eps must be finite and zero or more"),
        (lambda index: index.query([0, 0], max_distance=np.nan), "max_distance must be zero or more, not nan"),
        (lambda index: index.query([0, 0], max_distance=-1), "max_distance must be zero or more, not -1"),
        (lambda index: index.query([0, 0], workers=0), "workers must be -1 .* not 0"),
        (lambda index: index.query(POINTS, exclude=[1, 2]), "exclude must be one id per query"),
        (lambda index: index.query([0, 0], exclude=1.5), "exclude must be integers"),
        (lambda index: index.query_radius([0, 0], -1), "r must be zero or more, not -1"),
        (lambda index: index.count_radius([0, 0], np.nan), "r must be zero or more, not nan"),
        (lambda index: index.count_radius(POINTS, [1, 2]), "one number, or one per query"),
        (lambda index: index.query_box([1, 0], [0, 1]), "lo is above hi on axis 0"),
        (lambda index: index.query_box([np.nan, 0], [1, 1]), "lo must be 2 numbers, none of them NaN"),
        (lambda index: index.count_box([0], [1]), "lo must be 2 numbers"),
        (lambda index: next(index.iter_nearest(POINTS)), "iter_nearest takes one point"),
        (lambda index: index.query_pairs(1, kdstore.build(None, [[1, 2, 3]])), "same space.*'euclidean', 3"),
        (lambda index: index.query_pairs(1, kdstore.build(None, POINTS, space="latlon")), "same space.*'latlon'"),
        (lambda index: index.query_pairs(1, kdstore.build(None, POINTS, period=1)), r"and period.*\[1.0, 1.0\]"),
        (lambda index: index.query_pairs(1, POINTS), "other must be an Index"),
        (lambda index: index.count_pairs(1, weights=[1, 2]), "weights are indexed by id"),
        (lambda index: index.take([80], "value"), "no point with id 80"),
        (lambda index: index.take([-1], "value"), "no point with id -1"),
        (lambda index: index.take([0.5], "value"), "ids must be integers"),
        (lambda index: index.take([0], "colour"), "no column 'colour'.*'value'"),
        (lambda index: index.points([80]), "no point with id 80"),
        (lambda index: index.subset([80]), "no point with id 80"),
        (lambda index: index.where("value", "=~", 1), "op must be one of .* not '=~'"),
        (lambda index: index.where("colour", "==", 1), "no column 'colour'"),
        (lambda index: len(index.where("value", ">", "many")), "holds int64, which cannot be compared with 'many'"),
        (lambda index: len(index.where("text", "==", 7)), "holds text, which cannot be compared with 7"),
        (lambda index: index.classify([0, 0], "text", weights="heavy"), "weights must be .* not 'heavy'"),
        (lambda index: index.interpolate([0, 0], "text"), "holds text, which cannot be averaged"),
        (lambda _: kdstore.build(None, POINTS, space="latlon").query([0, 0], p=1), "p=1 does not apply"),
    ],
)
def test_an_invalid_argument_is_named(index, call, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call(index)


def test_a_row_of_a_frame_is_matched_by_name():
    index = kdstore.build(None, pd.DataFrame({"lat": [10, 50], "lon": [50, 10]}), space="latlon")
    assert index.query(pd.Series({"lon": 50, "lat": 10})).ids.tolist() == [0]


def test_a_masked_id_is_missing(index):
    assert index.take(np.ma.masked_equal([5, 1], 1), "value", fill=-1).tolist() == [5, -1]


def test_a_table_takes_one_name_or_no_columns(index):
    assert index.table([3, 1], "value").to_pydict() == {"value": [3, 1]}
    assert kdstore.build(None, POINTS).table([3, kdstore.MISSING, 1]).shape == (3, 0)


def test_a_view_shows_its_own_count(index):
    assert "5 of 80 points" in repr(index.where("value", "<", 5))
