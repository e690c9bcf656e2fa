import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import kdstore
from kdstore.cli import result_batches

pytestmark = pytest.mark.usefixtures("towns")

KM_PER_DEGREE = 111.19508


def select_fields(result, *names):
    return [tuple(row[name] for name in names) for row in result.rows]


def test_nearest_gives_the_fields_in_order(run):
    header, row = run("nearest towns.h5 --at -33.5,151.25").stdout.splitlines()
    assert header == "query,rank,id,distance,lat,lon,name,country,population,founded,capital"
    assert row == "0,1,3,0,-33.5,151.25,Delta,NA,,2019-03-01,"


def test_a_huge_k_lists_every_point_once(run):
    result = run("nearest towns.h5 --at 0,0 -k 999999999999")
    assert select_fields(result, "rank", "id") == [("1", "0"), ("2", "1"), ("3", "2"), ("4", "3")]
    assert float(result.rows[1]["distance"]) == pytest.approx(KM_PER_DEGREE)


def test_queries_from_a_file_keep_their_rows(run):
    result = run("nearest towns.h5 --from stops.csv -k 2 --max-distance 150km --keep name --columns NAME")
    assert select_fields(result, "query", "rank", "name", "query_name") == [
        ("0", "1", "Alpha", "west"),
        ("0", "2", "Beta", "west"),
        ("1", "", "", "far"),
        ("2", "1", "Gamma", "east"),
    ]


@pytest.mark.parametrize("command", ["nearest", "radius -r 1km", "radius -r 1km --count", "classify --label name"])
def test_invalid_and_empty_queries(run, command):
    command += " towns.h5 --from -"
    queries = "lat,lon\n0,north\n0,0\n"
    assert "line 2, column 'lon'" in run(command, stdin=queries, code=1).stderr
    skipped, matched = run(command, "--skip-invalid", stdin=queries).rows
    assert [value for value in skipped.values() if value] == ["0"]
    assert matched["query"] == "1"
    assert run(command, stdin="lat,lon\n").stdout.count("\n") == 1


@pytest.mark.parametrize(("radius", "count"), [("111", 1), ("112km", 2), ("112000m", 2), ("69mi", 1), ("70MI", 2)])
def test_units(run, radius, count):
    assert run("radius towns.h5 --at 0,0 --count -r", radius).rows == [{"query": "0", "count": str(count)}]


def test_radec_radii_are_angles(run):
    run("build - -o sky.h5", stdin="ra,dec\n10,0\n10,0.5\n")
    assert select_fields(run("radius sky.h5 --at 10,0 -r 29arcmin"), "id") == [("0",)]
    assert select_fields(run("radius sky.h5 --at 10,0 -r 1deg"), "id") == [("0",), ("1",)]
    assert "arcsec" in run("radius sky.h5 --at 10,0 -r 1km", code=2).stderr


@pytest.mark.parametrize("command", ["radius -r 400km", "nearest -k 3 --max-distance 400km"])
def test_results_do_not_depend_on_the_batch_size(run, monkeypatch, command):
    command += " towns.h5 --from stops.csv --keep name"
    unbatched = run(command)
    monkeypatch.setattr(result_batches, "BATCH_CELLS", 13)
    assert run(command).stdout == unbatched.stdout
    assert [row["query"] for row in unbatched.rows] == list("0001222")


def test_box(run):
    assert select_fields(run("box towns.h5 --lo -1,0.5 --hi inf,3"), "id", "name") == [("1", "Beta"), ("2", "Gamma")]
    assert run("box towns.h5 --lo -40,150 --hi 1,0 --count").stdout == "2\n"
    assert json.loads(run("box towns.h5 --lo 5,5 --hi 6,6 --count --format jsonl").stdout) == {"count": 0}
    assert run("box towns.h5 --lo 5,5 --hi 6,6 --columns name").stdout == "id,lat,lon,name\n"


def test_classify(run):
    result = run("classify towns.h5 --from stops.csv --label country -k 3 --max-distance 400km")
    assert select_fields(result, "query", "country") == [("0", "AA"), ("1", ""), ("2", "AA")]
    assert select_fields(run("classify towns.h5 --at 0,2.9 --label country --weights distance"), "country") == [("BB",)]


@pytest.mark.parametrize(
    ("conditions", "ids"),
    [
        (["population>100"], "12"),
        (["Population >= 1e2", "country != AA"], "2"),
        (["country=NA"], "3"),
        (["name in (Beta, 'Delta')"], "13"),
        (["population not in 100,5000"], "2"),
        (["founded < 2021-01-01"], "03"),
        (["founded > 2020-01-14T23:30"], "01"),
        (["capital == TRUE"], "0"),
        (["LAT < 0"], "3"),
        (["lon in 1,3", "lon != 3"], "1"),
        (["population is missing"], "3"),
        (["founded IS NOT null", "capital is not None"], "01"),
        (["name != this is missing"], "0123"),
    ],
)
def test_where(run, conditions, ids):
    flags = [argument for condition in conditions for argument in ("--where", condition)]
    assert "".join(row["id"] for row in run("box towns.h5 --lo -90,-180 --hi 90,180", *flags).rows) == ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --at"),
        (["--at", "1,2,3"], "expected 2 numbers"),
        (["--at", "0,0", "--keep", "name"], "--from"),
        (["--at", "0,0", "--columns", "nmae"], "Did you mean 'name'"),
        (["--at", "0,0", "--max-distance", "-1"], "not a distance"),
        (["--at", "0,0", "--where", "population"], "the shell"),
        (["--at", "0,0", "--where", "population>many"], "holds int64"),
        (["--at", "0,0", "--where", "country>5"], "is text"),
        (["--at", "0,0", "--where", "country!=AA and population>5"], "more than one condition"),
        (["--at", "0,0", "-o", "out.txt"], "--format"),
        (["--from", "stops.csv", "--lat", "Latitude"], "together"),
    ],
)
def test_usage_errors(run, arguments, message):
    assert message in run("nearest towns.h5", *arguments, code=2).stderr


def test_out_of_range_at_query_is_rejected(run):
    assert "latitude" in run("nearest towns.h5 --at 95,0", code=1).stderr


def test_a_coordinate_needs_a_name_to_be_in_a_condition(run):
    kdstore.build("a.h5", [[0, 1]]).close()
    assert "no names" in run("nearest a.h5 --at 0,0 --where x<1", code=2).stderr


def test_queries_are_matched_by_name_and_checked(run):
    run("build - --coords north,east -o grid.h5", stdin="north,east,id\n0,10,a\n10,0,b\n")
    assert select_fields(run("nearest grid.h5 --from -", stdin="EAST,NORTH\n9,1\n"), "id", "id_2") == [("0", "a")]
    np.save("wide.npy", np.zeros((1, 3)))
    assert "the index has 2" in run("nearest grid.h5 --from wide.npy", code=1).stderr
    Path("other.csv").write_text("a,b\n1,2\n")
    assert "expected 'north', 'east'" in run("nearest grid.h5 --from other.csv", code=1).stderr


@pytest.mark.parametrize("time", ["2024-01-31T05:00", "2024-01-31T05:00+09:00", "2024-01-30T20:00Z"])
def test_condition_time_defaults_to_the_column_timezone(run, time):
    instants = pa.array(np.array(["2024-01-30T20:00", "2024-01-31T05:00"], "M8[s]"))
    kdstore.build("a.h5", [[0], [1]], columns={"t": instants.cast(pa.timestamp("s", "Asia/Tokyo"))}).close()
    (row,) = run("box a.h5 --lo 0 --hi 1 --where", f"t == {time}").rows
    assert (row["id"], row["t"]) == ("0", "2024-01-31T05:00:00+09:00")
