"""The ids, rows and errors of `update`, in both layouts."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pandas as pd
import pytest
from files import read_directory_files
from platforms import requires_replacing_open_files

import kdstore
from kdstore.loader.tree_builder import TreeBuilder

POINTS = np.random.default_rng(0).random((40, 2)).astype("float32")
COLUMNS = {
    "count": np.arange(40, dtype="int16"),
    "weight": np.arange(40, dtype="float32"),
    "name": [f"né {row}" for row in range(40)],
    "seen": np.arange(40).astype("datetime64[s]"),
    "flag": np.arange(40) % 2 == 0,
}
ROW = {"count": [7], "weight": [0.5], "name": ["new"], "seen": np.array([9], "datetime64[s]"), "flag": [True]}


@pytest.fixture(params=["file", "folder"])
def path(tmp_path, request):
    options = {"columns": COLUMNS, "metadata": {"by": "me"}, "leaf_size": 4, "layout": request.param}
    kdstore.build(tmp_path / "index", POINTS, **options).close()
    return tmp_path / "index"


def verify_and_list_ids(path):
    kdstore.verify(path)
    with kdstore.open(path) as index:
        return index.ids.tolist()


def test_adding_and_deleting_keeps_every_other_id_and_value(path):
    added = kdstore.update(path, add=[[0.5, 0.25]], columns=ROW, delete=[0, 17, 39])
    np.testing.assert_array_equal(added, np.array([40]), strict=True)
    live_ids = np.setdiff1d(np.arange(41), [0, 17, 39])
    points = np.vstack([POINTS, np.float32([[0.5, 0.25]])])
    with kdstore.open(path) as index:
        assert (index.ids.tolist(), index.metadata) == (live_ids.tolist(), {"by": "me"})
        np.testing.assert_array_equal(index.points(live_ids), points[live_ids], strict=True)
        for name, values in COLUMNS.items():
            assert index.take(live_ids, name).tolist() == np.concatenate([values, ROW[name]])[live_ids].tolist()
        assert index.columns["count"] == "int16"
        table = oracle.compute_distances(points, POINTS, keep=np.isin(np.arange(41), live_ids))
        oracle.assert_same(index.query(POINTS, k=3), oracle.find_nearest(table, 3))
        with pytest.raises(KeyError, match="17"):
            index.take([17], "name")


def test_ids_are_never_reused_even_after_deleting_everything(path):
    assert kdstore.update(path, delete=np.arange(40)).tolist() == []
    assert verify_and_list_ids(path) == []
    assert kdstore.update(path, add=POINTS[:1], columns=ROW).tolist() == [40]
    assert kdstore.update(path, add=POINTS[:1], columns=ROW, delete=[40]).tolist() == [41]
    assert verify_and_list_ids(path) == [41]


def test_ids_of_skipped_rows_are_not_reused(tmp_path):
    with pytest.warns(UserWarning, match="skipped 1"):
        kdstore.build(tmp_path / "index.h5", [[0.0], [np.nan]], invalid="skip").close()
    assert kdstore.update(tmp_path / "index.h5", add=[[1.0]]).tolist() == [2]


@pytest.mark.parametrize("delete", [[], [3, 3], 3, np.array([[3], [4]], "uint8")])
def test_delete_accepts_any_shape(path, delete):
    kdstore.update(path, delete=delete)
    assert verify_and_list_ids(path) == np.setdiff1d(np.arange(40), delete).tolist()


@pytest.mark.parametrize("layout", ["file", "folder"])
@pytest.mark.parametrize("key", [None, "count"])
def test_small_addition_builds_one_tree(tmp_path, monkeypatch, layout, key):
    kdstore.build(tmp_path / "index", POINTS, columns=COLUMNS, key=key, layout=layout).close()
    calls, build_subtree = [], TreeBuilder.build_subtree
    monkeypatch.setattr(TreeBuilder, "build_subtree", lambda *args: calls.append(build_subtree(*args)))
    assert kdstore.update(tmp_path / "index", add=POINTS[:1], columns=ROW).tolist() == [40]
    assert len(calls) == 1


def test_added_points_may_be_chunks(path):
    chunks = iter([(POINTS[:1], ROW), (POINTS, dict(reversed(COLUMNS.items())))])
    assert kdstore.update(path, add=chunks).tolist() == list(range(40, 81))
    with kdstore.open(path) as index:
        assert index.take([40, 80], "name").tolist() == ["new", "né 39"]


def test_missing_values_may_be_added_to_any_column(path):
    kdstore.update(path, add=POINTS[:1], columns={name: [None] for name in COLUMNS})
    with kdstore.open(path) as index:
        assert [column.null_count for column in index.table([0, 40], list(COLUMNS)).columns] == [1] * 5


def test_an_added_frame_is_matched_by_name(tmp_path):
    kdstore.build(tmp_path / "index.h5", pd.DataFrame({"x": [1.0], "y": [2.0]})).close()
    kdstore.update(tmp_path / "index.h5", add=pd.DataFrame({"y": [4.0], "x": [3.0]}))
    with kdstore.open(tmp_path / "index.h5") as index:
        assert index.points([1]).tolist() == [[3, 4]]
        assert list(index.names) == ["x", "y"]


@pytest.mark.parametrize("options", [{"space": "latlon"}, {"space": "radec"}, {"period": (10, None)}])
def test_space_and_input_coordinates_are_preserved(tmp_path, rng, options):
    points = rng.uniform(-80, 80, (60, 2))
    kdstore.build(tmp_path / "index.h5", points[:50], **options).close()
    kdstore.update(tmp_path / "index.h5", add=points[50:])
    with kdstore.open(tmp_path / "index.h5") as index:
        np.testing.assert_array_equal(index.points(index.ids), points)
        np.testing.assert_array_equal(
            index.query(points[::9], k=4).ids,
            oracle.find_nearest(oracle.compute_distances(points, points[::9], **options), 4)[1],
        )


def make_addition(points=POINTS[:1], **overrides):
    return {"add": points, "columns": ROW | overrides}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"delete": [1, 40]}, "40"),
        ({"delete": [-1]}, "-1"),
        ({"delete": [kdstore.MISSING]}, "MISSING|9223372034707292159"),
        ({"delete": [1.5]}, "integer"),
        ({"delete": np.arange(40) < 2}, "integer"),
        ({"delete": [40], **make_addition()}, "40"),
        ({"add": POINTS[:1]}, "count"),
        ({"columns": ROW}, "add"),
        (make_addition(extra=[1]), "extra"),
        (make_addition(count=[1, 2]), "count"),
        (make_addition(count=[1.5]), "count"),
        (make_addition(count=[40_000]), "count"),
        (make_addition(count=["7"]), "count"),
        (make_addition(weight=[0.1]), "weight"),
        (make_addition(weight=[1e300]), "weight"),
        (make_addition(weight=[2**24 + 1]), "weight"),
        (make_addition(name=[7]), "name"),
        (make_addition(flag=[2]), "flag"),
        (make_addition(seen=np.array([1500], "datetime64[ms]")), "seen"),
        (make_addition([[0.1, 0.2]]), "float32"),
        (make_addition([[1.0, 2.0, 3.0]]), "3"),
        (make_addition([[np.nan, 0.0]]), "row 0"),
    ],
)
def test_rejected_update_raises_and_changes_nothing(path, change, message):
    before = read_directory_files(path.parent)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        kdstore.update(path, **change)
    assert read_directory_files(path.parent) == before


def test_an_id_cannot_be_deleted_twice(path):
    kdstore.update(path, delete=[5])
    with pytest.raises(KeyError, match="5"):
        kdstore.update(path, delete=[5])


def test_updating_a_missing_file_creates_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        kdstore.update(tmp_path / "index.h5", add=POINTS)
    assert os.listdir(tmp_path) == []


def test_concurrent_updates_all_take_effect(path):
    start = threading.Barrier(4)

    def delete_point(point_id):
        start.wait()
        kdstore.update(path, delete=[point_id])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(delete_point, range(4)))
    assert verify_and_list_ids(path) == list(range(4, 40))


def test_a_rebuild_waits_for_an_update_that_has_begun(path):
    options = {"overwrite": True, "layout": "folder" if path.is_dir() else "file"}
    rebuild = threading.Thread(target=lambda: kdstore.build(path, POINTS[:2], **options).close())

    def chunks():
        rebuild.start()
        rebuild.join(0.2)
        yield POINTS[:1], ROW

    assert kdstore.update(path, add=chunks()).tolist() == [40]
    rebuild.join()
    assert verify_and_list_ids(path) == [0, 1]


@requires_replacing_open_files
def test_nested_update_makes_the_outer_one_stale(path):
    def chunks():
        kdstore.update(path, delete=[0])
        yield POINTS[:1], ROW

    with pytest.raises(kdstore.StaleIndexError, match=path.name):
        kdstore.update(path, add=chunks())
    assert verify_and_list_ids(path) == list(range(1, 40))


def test_a_spilled_update_equals_a_linear_scan(tmp_path, rng):
    points = rng.integers(0, 50, (60_000, 3)).astype(float)
    names = np.arange(len(points)).astype(str)
    kdstore.build(tmp_path / "index.h5", points[:50_000], columns={"name": names[:50_000]}).close()
    keep = (np.arange(len(points)) % 3 > 0) | (np.arange(len(points)) >= 50_000)
    change = {"add": points[50_000:], "columns": {"name": names[50_000:]}, "delete": np.flatnonzero(~keep)}
    kdstore.update(tmp_path / "index.h5", **change, memory="1MiB")
    assert verify_and_list_ids(tmp_path / "index.h5") == np.flatnonzero(keep).tolist()
    with kdstore.open(tmp_path / "index.h5") as index:
        assert index.take(index.ids, "name").tolist() == names[keep].tolist()
        oracle.assert_same(
            index.query(points[:9], k=5),
            oracle.find_nearest(oracle.compute_distances(points, points[:9], keep=keep), 5),
        )


def test_a_masked_id_is_not_deleted(path):
    with pytest.raises(KeyError):
        kdstore.update(path, delete=np.ma.masked_equal([1, 2], 2))
    assert verify_and_list_ids(path) == list(range(40))


def test_added_stream_with_swapped_axes_is_rejected(tmp_path):
    path = tmp_path / "index.h5"
    kdstore.build(path, [[1.0, 2.0]], names=["x", "y"]).close()
    (tmp_path / "new.csv").write_text("y,x\n4,3\n")
    with pytest.raises(ValueError, match="axis order"):
        kdstore.update(path, add=kdstore.read_points(tmp_path / "new.csv", coords=["y", "x"]))
    assert verify_and_list_ids(path) == [0]


@pytest.mark.parametrize("step", [2, 50], ids=["sparse ids", "dense ids"])
def test_gaps_in_the_ids_survive_a_rewrite_through_several_windows(rng, tmp_path, step):
    points, path = rng.random((9000, 3)), tmp_path / "index.h5"
    kdstore.build(path, points, columns={"row": np.arange(9000)})
    deleted_ids = np.union1d(np.arange(0, 9000, step), np.arange(1000, 2100))
    kdstore.update(path, delete=deleted_ids)
    kdstore.update(path, delete=[8999], memory="64KiB")
    kdstore.verify(path)
    index, live_ids = kdstore.open(path), np.setdiff1d(np.arange(8999), deleted_ids)
    np.testing.assert_equal(
        [index.ids, index.take(live_ids, "row"), index.points(live_ids)], [live_ids, live_ids, points[live_ids]]
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"delete": []},
        {"delete_where": []},
        {"delete_where": [("count", "<", 0)]},
        {"add": POINTS[:0], "columns": {name: values[:0] for name, values in COLUMNS.items()}},
        {"add": iter([])},
        {"add": [(POINTS[:0], {name: values[:0] for name, values in COLUMNS.items()})] * 2},
    ],
)
def test_empty_update_does_not_rewrite_the_index(path, change):
    with kdstore.open(path) as index:
        np.testing.assert_array_equal(kdstore.update(path, **change), np.empty(0, np.int64), strict=True)
        assert not index.stale
    assert os.listdir(path.parent) == [path.name]


def test_conditions_delete_only_old_points_that_meet_them_all(path):
    kdstore.update(path, delete=[2])
    conditions = [("count", "<", 9), ("flag", "==", True)]
    added = kdstore.update(path, add=POINTS[:1], columns=ROW, delete=[0, 39], delete_where=conditions)
    assert added.tolist() == [40]
    assert verify_and_list_ids(path) == [1, 3, 5, 7, *range(9, 39), 40]


@pytest.mark.parametrize("conditions", [("count", "<", 9), "count<9", [("count", 9)]], ids=str)
def test_malformed_conditions_are_rejected(path, conditions):
    with pytest.raises(TypeError, match=r"list of \(column, op, value\)"):
        kdstore.update(path, delete_where=conditions)


def test_if_build_rejects_another_build(path):
    build_id = kdstore.open(path).build_id
    kdstore.update(path, delete=[0], if_build=build_id)
    with pytest.raises(kdstore.StaleIndexError):
        kdstore.update(path, delete=[1], if_build=build_id)
    assert verify_and_list_ids(path) == list(range(1, 40))


@requires_replacing_open_files
def test_command_evaluates_conditions_on_the_snapshot_that_it_updates(tmp_path):
    def build_index(values):
        points = pd.DataFrame({"x": [0.0, 1, 2], "y": 0.0})
        kdstore.build(tmp_path / "a.h5", points, columns={"v": values}, overwrite=True).close()

    build_index([0, 1, 1])
    os.mkfifo(tmp_path / "input")
    command = [sys.executable, "-m", "kdstore", "update", "a.h5", "--delete-where", "v==0", "--add", "input"]
    with subprocess.Popen(command, cwd=tmp_path) as update, open(tmp_path / "input", "w") as pipe:
        build_index([1, 1, 0])  # the pipe has opened, so the command is waiting for input
        pipe.write("x,y,v\n5,5,1\n")
    assert update.returncode == 0
    assert verify_and_list_ids(tmp_path / "a.h5") == [0, 1, 3]
