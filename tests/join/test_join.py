import collections

import astropy.coordinates
import astropy.table
import astropy.units as u
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import kdstore
from kdstore.cli import main

RANDOM = np.random.default_rng(7)
POINTS, QUERIES = RANDOM.random((300, 2)), RANDOM.random((40, 2))
COLUMNS = {"name": [f"p{row}" for row in range(300)], "time": RANDOM.integers(100, size=300)}
STOPS = {"name": [f"q{row}" for row in range(40)], "y": QUERIES[:, 1], "x": QUERIES[:, 0], "load": np.arange(40)}
RESULT_NAMES = ["query", "rank", "id", "distance", "x", "y", "name", "time"]
DISTANCES = np.linalg.norm(QUERIES[:, None] - POINTS, axis=2)


@pytest.fixture(scope="module")
def index():
    return kdstore.build(None, POINTS, columns=COLUMNS, names=["x", "y"])


def scan_nearest(k, max_distance=np.inf, allowed=True):
    """Return the expected (query, rank, id) for each row."""
    rows = []
    for query, distances in enumerate(np.where(allowed, DISTANCES, np.nan)):
        ids = [
            point_id
            for point_id in distances.argsort()[:k]
            if distances[point_id] <= np.broadcast_to(max_distance, 40)[query]
        ]
        rows += [(query, rank, point_id) for rank, point_id in enumerate(ids, 1)] or [(query, None, None)]
    return rows


def get_result_keys(joined):
    return list(zip(*(joined[name].to_pylist() for name in ("query", "rank", "id"))))


@pytest.mark.parametrize("k", [1, 3, 10**12])
@pytest.mark.parametrize("max_distance", [np.inf, 0.03, 0, np.linspace(0, 0.1, 40)])
def test_rows_match_linear_scan(index, k, max_distance):
    joined = index.join(pa.table(STOPS), k, max_distance=max_distance)
    joined.validate(full=True)
    assert joined.column_names == [*RESULT_NAMES, "query_name", "query_y", "query_x", "load"]
    assert get_result_keys(joined) == scan_nearest(k, max_distance)
    for row in joined[:200].to_pylist():
        query, point_id = row["query"], row["id"]
        assert (row["query_name"], row["query_x"], row["load"]) == (f"q{query}", QUERIES[query, 0], query)
        actual = [row[name] for name in RESULT_NAMES[3:]]
        if point_id is None:
            assert actual == [None] * 5
        else:
            assert actual == [
                pytest.approx(DISTANCES[query, point_id]),
                *POINTS[point_id],
                f"p{point_id}",
                COLUMNS["time"][point_id],
            ]


def test_per_query_conditions_on_a_segmented_view(tmp_path):
    first = {name: values[:250] for name, values in COLUMNS.items()}
    kdstore.build(tmp_path / "a", POINTS[:250], columns=first, names=["x", "y"], layout="folder").close()
    rest = {name: values[250:] for name, values in COLUMNS.items()}
    kdstore.update(tmp_path / "a", add=POINTS[250:], columns=rest, delete=[0, 1])
    stops, times = pd.DataFrame(STOPS), COLUMNS["time"]
    view = kdstore.open(tmp_path / "a").where("time", ">", 5)
    joined = view.join(stops, 2, where=[("time", "<", stops["load"])], columns="time")
    allowed = (times < STOPS["load"][:, None]) & (times > 5) & (np.arange(300) > 1)
    assert get_result_keys(joined) == scan_nearest(2, allowed=allowed)
    assert joined.column_names[6:8] == ["time", "name"]


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        astropy.table.Table,
        lambda stops: pd.DataFrame(stops).set_index("name"),
        lambda stops: pd.DataFrame(stops, index=np.arange(40)[::-1]).astype({"name": "category"}),
        lambda stops: pd.DataFrame(stops).to_records(index=False),
        lambda stops: pa.table(stops).to_reader(7),
        lambda stops: duckdb.from_arrow(pa.table(stops)),
        lambda stops: kdstore.read_points(pa.table(stops)),
        lambda stops: [pa.table(stops)[:9], pa.table(stops)[9:]],
        lambda stops: pa.table(stops).to_pylist(),
        lambda stops: [*map(collections.namedtuple("Stop", stops), *stops.values())],
        lambda stops: {name: np.reshape(values, (5, 8)) for name, values in stops.items()},
    ],
)
def test_query_columns_are_copied_from_any_table(index, convert):
    joined = index.join(convert(STOPS), 2)
    assert get_result_keys(joined) == scan_nearest(2)
    for name, source_name in [("query_name", "name"), ("query_x", "x"), ("load", "load")]:
        assert joined[name].to_pylist() == np.repeat(STOPS[source_name], 2).tolist()


def test_arrays_and_single_queries(index):
    assert index.join(QUERIES.reshape(4, 10, 2)).column_names == RESULT_NAMES
    assert get_result_keys(index.join(QUERIES.reshape(4, 10, 2))) == scan_nearest(1)
    assert get_result_keys(index.join(QUERIES[0].tolist(), 3)) == scan_nearest(3)[:3]
    for row in (pd.DataFrame(STOPS).iloc[0], {name: values[0] for name, values in STOPS.items()}):
        assert index.join(row, 2)["query_name"].to_pylist() == ["q0", "q0"]


def test_named_tuple_that_starts_with_text_is_not_a_path(index):
    stop = collections.namedtuple("Stop", "label x y")("a", 0.5, 0.5)
    assert index.join(stop)["label"].to_pylist() == ["a"]


def test_coordinates_are_detected_if_index_has_no_names():
    index = kdstore.build(None, [[0, 179.5], [50, 0]], space="latlon")
    joined = index.join(pd.DataFrame({"stop": ["a"], "stop_lon": [-179.5], "stop_lat": [0.0]}))
    assert joined.column_names == [*RESULT_NAMES[:4], "lat", "lon", "stop", "stop_lon", "stop_lat"]
    assert joined["distance"].to_pylist() == [pytest.approx(111.195, abs=1e-3)]
    with pytest.raises(ValueError, match="which columns are the coordinates"):
        index.join(pd.DataFrame({"a": [1], "b": [2], "c": [3]}))


def test_sky_coordinates_are_copied_as_icrs_degrees():
    positions = astropy.coordinates.SkyCoord([10, 200] * u.deg, [-5, 40] * u.deg)
    index = kdstore.build(None, [[200, 40], [10, -5]], space="radec")
    assert index.join(positions.galactic)["id"].to_pylist() == [1, 0]
    joined = index.join(astropy.table.Table({"star": ["a", "b"], "place": positions.galactic}))
    assert (joined["id"].to_pylist(), joined.column_names[6:]) == ([1, 0], ["star", "place_ra", "place_dec"])
    assert joined["place_dec"].to_pylist() == pytest.approx([-5, 40])


def test_result_names_are_distinct():
    index = kdstore.build(None, [[0, 0]], columns={"id": ["own"], "query_rank": [5]})
    joined = index.join({"x": [1], "y": [2], "ID": [3], "rank": [4]})
    assert joined.column_names[6:] == ["id_2", "query_rank", "query_x", "query_y", "query_ID", "query_rank_2"]
    assert [column[0].as_py() for column in joined.columns[6:]] == ["own", 5, 1, 2, 3, 4]


def test_unstorable_column_types_are_copied(index):
    frame = pd.DataFrame({"x": [0.5], "y": [0.5], "tags": [["a", "b"]], "wait": pd.to_timedelta(["90s"])})
    (row,) = index.join(frame).to_pylist()
    assert (row["tags"], row["wait"].total_seconds()) == (["a", "b"], 90)
    stars = astropy.table.Table({"x": [0, 1], "y": [0, 1], "flux": np.array([[1, 2], [3, 4]], ">f4") * u.Jy})
    stars["class"] = np.ma.masked_array(np.array([3, 4], ">i2"), [True, False])
    joined = index.join(stars)
    assert (joined["flux"].to_pylist(), joined["class"].to_pylist()) == ([[1, 2], [3, 4]], [None, 4])
    assert joined.field("flux").metadata == {b"unit": b"Jy"}
    with pytest.raises(ValueError, match="column 'mixed' cannot be copied"):
        index.join(frame.assign(mixed=[object()]))


@pytest.mark.parametrize("is_file", [False, True])
def test_invalid_query_is_rejected_or_unmatched(index, tmp_path, is_file):
    table = pa.table({"x": [0.5, None], "y": [0.5, 0.5], "stop": ["a", "b"]})
    pq.write_table(table, tmp_path / "q.parquet")
    queries = tmp_path / "q.parquet" if is_file else table
    with pytest.raises(ValueError, match=r"missing|finite"):
        index.join(queries)
    joined = index.join(queries, invalid="skip")
    assert (joined["rank"].to_pylist(), joined["stop"].to_pylist()) == ([1, None], ["a", "b"])


@pytest.mark.parametrize("k", [1, 2])
def test_no_queries_and_no_points(index, k):
    empty = index.join(pa.table(STOPS)[:0], k)
    assert (len(empty), empty.schema) == (0, index.join(pa.table(STOPS), k).schema)
    assert get_result_keys(kdstore.build(None, np.empty((0, 2))).join([[0, 0]], k)) == [(0, None, None)]


def test_the_command_gives_the_same_table(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index.save("a.h5")
    pd.DataFrame(STOPS).to_csv("stops.csv", index=False)
    command = "nearest a.h5 --from stops.csv -k 3 --max-distance 0.04 --keep x,y,name,load -o out.parquet"
    assert CliRunner().invoke(main, command.split()).exit_code == 0
    assert index.join("stops.csv", 3, max_distance=0.04).equals(pq.read_table("out.parquet"))
