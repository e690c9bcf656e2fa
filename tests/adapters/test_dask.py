"""Sharded builds and lazy searches, on Dask's in-process scheduler."""

import pickle

import astropy.units as u
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import pytest
import xarray as xr

import kdstore
import kdstore.dask as kd


@pytest.fixture(autouse=True)
def use_sync_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


def make_dask_array(values, rows=50):
    return da.from_array(values, chunks=(rows, *values.shape[1:]))


@pytest.mark.parametrize(
    ("p", "period", "dtype"), [(2, None, "f8"), (1, 7, "f4"), (np.inf, (None, 7), "f8"), (2, 7, "i2")]
)
def test_ties_across_shards_equal_a_scan(tmp_path, rng, p, period, dtype):
    points, queries = rng.integers(-2, 8, (200, 2)).astype(dtype), rng.integers(-6, 20, (25, 2)) / 2
    index = kd.build(tmp_path, make_dask_array(points), shards=7, period=period)
    table, radii = oracle.compute_distances(points, queries, p=p, period=period), rng.integers(0, 4, 25)
    assert index.dtype == ("f4" if dtype == "f4" else "f8")
    oracle.assert_same(index.query(queries, 6, p=p), oracle.find_nearest(table, 6))
    oracle.assert_same(index.query(queries, 9, p=p, max_distance=1), oracle.find_nearest(table, 9, max_distance=1))
    oracle.assert_same(index.query(queries[:2], 205, p=p), oracle.find_nearest(table[:2], 205))
    oracle.assert_same(index.query_radius(queries, radii, p=p), oracle.find_within_radius(table, radii))
    assert index.count_radius(queries, 2, p=p).tolist() == (table <= 2).sum(axis=1).tolist()
    for lo, hi in [((1, 2), (4, 2)), ((-np.inf, 3), (np.inf, 9)), ((0, 6), (5, 1 if period else 6))]:
        expected = oracle.find_in_box(points, lo, hi, period=period)
        assert index.query_box(lo, hi).tolist() == expected.tolist()
        assert index.count_box(lo, hi) == len(expected)
    np.testing.assert_array_equal(index.points(np.arange(200)), points)


@pytest.mark.parametrize(("space", "radius", "order"), [("latlon", 2500, 1), ("radec", 80_000, -1)])
def test_a_sphere_equals_a_single_index(tmp_path, rng, space, radius, order):
    angles = (rng.integers([-6, -12], [7, 25], (240, 2)) * 15.0)[:, ::order]
    points, queries = angles[:200], angles[200:]
    index, single = (
        kd.build(tmp_path, make_dask_array(points), shards=8, space=space),
        kdstore.build(None, points, space=space),
    )
    oracle.assert_same(index.query(queries, 4), single.query(queries, 4))
    oracle.assert_same(index.query_radius(queries, radius), single.query_radius(queries, radius))
    for lo, hi in [((-30, 165), (90, -150)), ((0, -180), (45, 180)), ((-90, -15), (0, 0))]:
        box = lo[::order], hi[::order]
        assert index.query_box(*box).tolist() == oracle.find_in_box(points, *box, space=space).tolist()


def test_searches_open_only_the_shards_in_range(tmp_path):
    index = kd.build(tmp_path, make_dask_array(np.arange(400.0)[:, None]), shards=4)
    assert index.shards_touched([[10], [99.5], [250]], 2).tolist() == [1, 2, 1]
    index = kd.open(tmp_path)
    assert index.query([10.2], 2).ids.tolist() == [10, 11]
    assert index.count_radius([10], 2) == index.count_box([8], [12]) == 5
    assert index.points([10]).tolist() == [[10]]
    assert len(index) == 400
    assert sum("header" in vars(part.arrays) for part in index._get_view().reader.segments) == 1
    index.shards[2].unlink()
    with pytest.raises(kdstore.IndexFileError, match="is missing"):
        kd.open(tmp_path)


def test_many_shards_form_an_ordinary_directory(tmp_path, rng):
    points, queries = rng.integers(0, 30, (2000, 2)) * 1.0, rng.integers(-10, 70, (300, 2)) / 2
    sharded = kd.build(tmp_path, make_dask_array(points, 1000), shards=70, columns={"n": np.arange(2000)})
    assert sharded.shards_touched(queries, 3).mean() < 3
    added = kdstore.update(tmp_path, add=queries[:9], columns={"n": 2000 + np.arange(9)}, delete=range(50))
    points, is_live = np.vstack([points, queries[:9]]), np.arange(2009) >= 50
    index, table = kdstore.open(tmp_path), oracle.compute_distances(points, queries, keep=is_live)
    assert added.tolist() == list(range(2000, 2009))
    for k in (1, 4, 500):
        oracle.assert_same(index.query(queries, k), oracle.find_nearest(table, k))
    oracle.assert_same(index.query_radius(queries, 4), oracle.find_within_radius(table, 4))
    rare = index.where("n", "in", [60, 2003]).query(queries, 3)
    oracle.assert_same(rare, oracle.find_nearest(np.where(np.isin(range(2009), [60, 2003]), table, np.nan), 3))
    pair_distances = oracle.compute_distances(points, points, keep=is_live)
    pair_distances[~is_live] = np.nan
    oracle.assert_same(index.query_pairs(1), oracle.find_pairs(pair_distances, 1, same=True))
    for _ in range(2):  # the second time, by a table of each id's shard
        assert index.take(index.ids, "n").tolist() == list(range(50, 2009))
        with pytest.raises(KeyError, match="id 3"):
            index.take([60, 3], "n")
    kdstore.verify(tmp_path)


def test_duplicate_points_spread_evenly(tmp_path):
    index = kd.build(tmp_path, make_dask_array(np.ones((200, 2))), shards=4)
    assert [len(kdstore.open(path)) for path in index.shards] == [50] * 4
    assert index.query([0, 0], 3).ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [0, 2])
def test_more_shards_than_points(tmp_path, count):
    points = np.arange(2.0 * count).reshape(-1, 2)
    index = kd.build(tmp_path, make_dask_array(points), shards=5, columns={"n": np.arange(count)})
    oracle.assert_same(index.query([[9, 9]], 3), oracle.find_nearest(oracle.compute_distances(points, [[9, 9]]), 3))
    assert len(index) == index.count_box([0, 0], [9, 9]) == count
    assert index.query(np.empty((0, 2)), 3).ids.shape == (0, 3)
    assert index.query_radius(np.empty((0, 2)), 1).offsets.tolist() == [0]


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "x": rng.random(60),
            "y": rng.random(60),
            "name": [None] * 25 + [f"é{row}" for row in range(35)],
            "key": pd.array([None, *range(2**60, 2**60 + 59)], "Int64"),
            "kind": pd.Categorical(["a", "b", "c"] * 20),
            "seen": pd.date_range("2020", periods=60, unit="ms"),
        }
    )


@pytest.mark.parametrize("form", ["coords", "names", "dask frame", "pandas"])
def test_columns_match_a_single_index(tmp_path, rng, frame, form):
    dask_frame, names = dd.from_pandas(frame, npartitions=3), ["name", "key", "kind", "seen"]
    points, options = {
        "coords": (dask_frame, {"coords": ["x", "y"]}),
        "names": (dask_frame, {"columns": names}),
        "dask frame": (dask_frame[["x", "y"]], {"columns": dask_frame[names]}),
        "pandas": (dask_frame[["x", "y"]], {"columns": frame[names]}),
    }[form]
    index = kd.build(tmp_path, points, metadata={"survey": 3}, **options)
    single = kdstore.build(None, frame[["x", "y"]], columns=frame[names])
    assert (index.columns, index.names, index.metadata) == (single.columns, single.names, {"survey": 3})
    ids = rng.permutation(60).reshape(6, 10)
    for name in names:
        assert index.take(ids, name).tolist() == single.take(ids, name).tolist()
        assert kd.take(index, make_dask_array(ids, 2), name).compute().tolist() == single.take(ids, name).tolist()
    swapped = frame[["y", "x"]]
    assert index.query(swapped).ids.ravel().tolist() == list(range(60))
    assert kd.query(index, dd.from_pandas(swapped, npartitions=2)).ids.compute().ravel().tolist() == list(range(60))


def test_a_filtered_frame_is_numbered_by_position(tmp_path, frame):
    dask_frame = dd.from_pandas(frame, npartitions=3)
    index = kd.build(tmp_path, dask_frame[dask_frame.seen > "2020-01-25"], coords=["x", "y"], columns=["key"])
    np.testing.assert_array_equal(index.points(np.arange(len(index))), frame[["x", "y"]][25:])


def test_invalid_rows_are_reported_or_skipped(tmp_path, rng):
    points = rng.random((120, 2))
    points[77, 1] = np.nan
    with pytest.raises(ValueError, match="77"):
        kd.build(tmp_path, make_dask_array(points))
    assert not list(tmp_path.glob("[!.]*"))
    index = kd.build(tmp_path, da.from_array(points, (50, 1)), invalid="skip", columns={"n": da.arange(120, chunks=7)})
    assert (len(index), index.skipped) == (119, 1)
    assert index.query(points[78]).ids.tolist() == [78]
    assert index.take([78, kdstore.MISSING, 3], "n", fill=-1).tolist() == [78, -1, 3]
    for unknown in 77, -1, 120, kdstore.MISSING:
        with pytest.raises(KeyError):
            index.take([unknown], "n")


@pytest.mark.parametrize(
    ("points", "options", "error", "message"),
    [
        (np.ones((4, 2)), {}, TypeError, "not a Dask"),
        (da.ones(4), {}, ValueError, r"\(n, d\)"),
        (da.ones((4, 2)), {"shards": 0}, ValueError, "shards must be .* got 0"),
        (da.ones((4, 2)), {"columns": {"n": [1]}}, ValueError, "1 values for 4"),
        (da.full((4, 2), 2**60 + 1), {}, ValueError, "float64"),
        (da.full((4, 2), 105.0), {"space": "latlon"}, ValueError, "105"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, points, options, error, message):
    with pytest.raises(error, match=message):
        kd.build(tmp_path, points, **options)
    assert not list(tmp_path.glob("[!.]*"))


def test_lazy_results_have_the_shape_of_the_queries(rng):
    points, queries = rng.random((50, 3)), rng.random((4, 5, 3))
    index = kdstore.build(None, points)
    result = kd.query(index, da.from_array(queries, 2), 2, p=1)
    assert result.ids.chunks == ((2, 2), (2, 2, 1), (2,))
    oracle.assert_same(dask.compute(*result), index.query(queries, 2, p=1))
    counts = kd.count_radius(index, da.from_array(queries, 2), 0.4)
    np.testing.assert_array_equal(counts.compute(), index.count_radius(queries, 0.4), strict=True)
    with pytest.raises(ValueError, match=r"needs \(\.\.\., 3\)"):
        kd.query(index, da.ones((4, 2)))


def test_rebuilding(tmp_path):
    points = np.arange(100.0)[:, None]
    (tmp_path / "build-notes").mkdir()
    old = kd.build(tmp_path, make_dask_array(points))
    reference = pickle.dumps(old)
    assert len(reference) < 1000
    assert pickle.loads(reference).query([3]).ids == old.query([3]).ids == [3]
    with pytest.raises(FileExistsError, match="overwrite"):
        kd.build(tmp_path, make_dask_array(points))
    assert kd.build(tmp_path, make_dask_array(points[::-1]), overwrite=True).query([3]).ids == [96]
    assert len(list(tmp_path.glob("*.h5"))) == 2
    assert (tmp_path / "build-notes").exists()
    assert old.stale
    assert old.query([[3], [90]]).ids.tolist() == [[3], [90]]
    with pytest.raises(kdstore.StaleIndexError):
        pickle.loads(reference).query([90])


def test_queries_and_corners_are_matched_by_name_in_any_letter_case(tmp_path, rng):
    points = pd.DataFrame(rng.random((200, 2)) * [1, 100], columns=["x", "y"])
    index = kd.build(tmp_path, dd.from_pandas(points, npartitions=4), shards=4)
    reordered = points.rename(columns=str.upper)[["Y", "X"]]
    assert kd.query(index, dd.from_pandas(reordered, npartitions=2)).ids.compute()[:, 0].tolist() == list(range(200))
    assert (
        index.count_box(pd.Series({"y": 50.0, "x": 0.0}), pd.Series({"y": 100.0, "x": 1.0})) == (points.y >= 50).sum()
    )


def test_units_are_converted_by_builds_and_searches(tmp_path, rng):
    points = rng.uniform(-1, 1, (100, 2))
    single, radians = kdstore.build(None, points, space="latlon"), np.radians(points) * u.rad
    index = kd.build(tmp_path, da.from_array(radians, (50, 2), asarray=False), space="latlon", shards=4)
    counts = single.count_radius(points, 30.0).tolist()
    assert index.count_radius(radians, 30_000 * u.m).tolist() == counts
    assert index.query_radius(radians, 30_000 * u.m).ids.tolist() == single.query_radius(points, 30).ids.tolist()
    result = index.query(radians, 9, max_distance=30_000 * u.m).ids
    assert result.tolist() == single.query(points, 9, max_distance=30).ids.tolist()
    assert index.count_box([0, 0] * u.arcmin, [30, 30] * u.arcmin) == single.count_box([0, 0], [0.5, 0.5])
    for queries in (radians, xr.DataArray(make_dask_array(radians.value), attrs={"units": "rad"})):
        assert kd.count_radius(index, queries, 30_000 * u.m).compute().tolist() == counts


def test_names_follow_the_rule_of_a_single_index(tmp_path):
    frame = pd.DataFrame({"lat": [46.9, 7.4, -999], "lon": [7.4, 46.9, -999]})
    with pytest.raises(ValueError, match=r"space='latlon'.*space='euclidean'"):
        kd.build(tmp_path, dd.from_pandas(frame, npartitions=1))
    index = kd.build(tmp_path, dd.from_pandas(frame, npartitions=1), space="latlon", invalid="skip")
    queries = pd.DataFrame({"longitude": [7.4], "latitude": [46.9]})
    for dask_or_pandas in (queries, dd.from_pandas(queries, npartitions=1)):
        assert kd.query(index, dask_or_pandas).ids.compute().tolist() == [[0]]
    with pytest.raises(ValueError, match="look swapped"):
        kd.query(index, dd.from_pandas(queries.set_axis(["x", "y"], axis=1), npartitions=1))


def test_extent_check_applies_to_the_index_and_not_to_each_shard(tmp_path):
    tails = np.exp(-(np.linspace(0, 35, 200)[:, None] ** 2) / 2)
    assert kd.build(tmp_path / "a", make_dask_array(tails), shards=16).query([1.0]).ids.tolist() == [0]
    with pytest.raises(ValueError, match="span only"):
        kd.build(tmp_path / "b", make_dask_array(tails[-20:]), shards=2)


def test_a_shard_with_only_missing_values_keeps_the_types(tmp_path):
    rows = np.arange(40)
    columns = {"text": ["a"] * 20 + [None] * 20, "n": pd.array([1] * 20 + [None] * 20, "Int16"), "none": [None] * 40}
    index = kd.build(tmp_path, make_dask_array(rows[:, None] * 1.0, 10), columns=columns, shards=2)
    assert index.table(rows).equals(kdstore.build(None, rows[:, None], columns=columns).table(rows))
    kdstore.verify(tmp_path)


def test_shards_keep_the_reference_system(tmp_path, rng):
    points = rng.random((200, 2)) * 1e4 + [2.6e6, 1.2e6]
    index = kd.build(tmp_path / "index", make_dask_array(points), crs=2056, shards=3)
    assert {index.crs, *(kdstore.open(shard).crs for shard in index.shards)} == {"EPSG:2056"}
