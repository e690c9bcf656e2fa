"""What `build` accepts, and the tree that it builds."""

import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from files import read_stored_arrays
from search.cases import generate_euclidean_points

import kdstore
from kdstore.loader import tree_builder
from kdstore.store import layout

POINTS = np.random.default_rng(7).random((200, 3))


def make_memmap(directory):
    np.save(directory / "points.npy", POINTS)
    return np.load(directory / "points.npy", mmap_mode="r")


def make_dataset(directory):
    return h5py.File(directory / "points.h5", "w").create_dataset("xyz", data=POINTS, chunks=(7, 3), dtype=">f8")


def iter_reused_buffer(_):
    buffer = np.empty((20, 3))
    for chunk in np.split(POINTS, 10):
        buffer[:] = chunk
        yield buffer


@pytest.mark.parametrize(
    "source",
    [
        lambda _: POINTS.tolist(),
        lambda _: pd.DataFrame(POINTS, index=np.arange(200)[::-1]),
        lambda _: iter(np.split(POINTS, [0, 1, 1, 150])),
        make_memmap,
        make_dataset,
        iter_reused_buffer,
    ],
    ids=["lists", "frame", "uneven chunks", "memmap", "h5py", "reused buffer"],
)
def test_every_input_type_gives_the_same_file(tmp_path, source):
    expected = read_stored_arrays(kdstore.build(tmp_path / "a.h5", POINTS))
    np.testing.assert_equal(read_stored_arrays(kdstore.build(tmp_path / "b.h5", source(tmp_path))), expected)


@pytest.mark.parametrize("distribution", ["uniform", "repeats"])
def test_the_arrays_are_the_same_at_any_thread_count(rng, tmp_path, distribution):
    points = generate_euclidean_points(rng, distribution, 150_001, 3)
    columns = {"number": np.arange(len(points))}
    expected, *others = (
        read_stored_arrays(kdstore.build(tmp_path / f"{workers}.h5", points, columns=columns, workers=workers))
        for workers in (1, 2, 7)
    )
    np.testing.assert_equal(others, [expected, expected])


@pytest.mark.parametrize(
    ("input_dtype", "stored_dtype"), [("f4", "f4"), (">f4", "f4"), ("f2", "f8"), ("i4", "f8"), ("f8", "f8")]
)
def test_only_float32_is_stored_as_float32(input_dtype, stored_dtype):
    points = (POINTS[:20] * 100).astype(input_dtype)
    index = kdstore.build(None, points)
    assert index.dtype == stored_dtype
    oracle.assert_same([index.points(index.ids)], [points.astype(stored_dtype)])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"period": 7}, {"space": "latlon"}, {"space": "radec"}], ids=str)
def test_points_round_trip_exactly(options, dtype):
    points = np.array([(-0.1, 89.9), (90, -90), (12.3, -0.0), (-45, 7)], dtype)
    index = kdstore.build(None, points, **options)
    assert index.points([2, 0, 3, 1]).tobytes() == points[[2, 0, 3, 1]].tobytes()
    np.testing.assert_array_equal(index.bounds, [points.min(axis=0), points.max(axis=0)])


@pytest.mark.parametrize("uint32_limit", [layout.UINT32_ID_LIMIT, 10])
def test_skipped_rows_do_not_shift_ids(monkeypatch, uint32_limit):
    monkeypatch.setattr(layout, "UINT32_ID_LIMIT", uint32_limit)
    points = POINTS[:40].copy()
    points[[0, 17, 39], [0, 1, 2]] = np.nan, np.inf, -np.inf
    is_valid = np.isfinite(points).all(axis=1)
    with pytest.warns(UserWarning, match="3 rows"):
        index = kdstore.build(None, points, columns={"row": np.arange(40)}, invalid="skip", leaf_size=3)
    assert (len(index), index.skipped) == (37, 3)
    oracle.assert_same([index.ids, index.take(index.ids, "row")], [np.flatnonzero(is_valid)] * 2)
    table = oracle.compute_distances(POINTS[:40], POINTS[:40], keep=is_valid)
    oracle.assert_same(index.query_self(2), oracle.find_nearest(table[is_valid], 2, exclude=index.ids))
    with pytest.raises((KeyError, ValueError), match="17"):
        index.points([17])


@pytest.mark.filterwarnings("ignore:skipped")
def test_every_row_can_be_skipped():
    index = kdstore.build(None, np.full((3, 2), np.nan), invalid="skip")
    assert (len(index), index.skipped, index.query([0, 0]).ids[0]) == (0, 3, kdstore.MISSING)


def test_an_index_in_memory_saves_as_the_same_index(tmp_path):
    options = {"columns": {"text": POINTS[:, 0].astype(str)}, "metadata": {"source": ["survey", 2]}}
    in_memory = kdstore.build(None, POINTS, **options)
    assert in_memory.path is None
    in_memory.save(tmp_path / "a.h5")
    with kdstore.open(tmp_path / "a.h5") as saved:
        saved.preload()
        assert saved.metadata == options["metadata"]
        np.testing.assert_equal(
            read_stored_arrays(saved), read_stored_arrays(kdstore.build(tmp_path / "b.h5", POINTS, **options))
        )


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "a.h5"
    path.write_text("existing")
    for write in (lambda: kdstore.build(path, POINTS), lambda: kdstore.build(None, POINTS).save(path)):
        with pytest.raises(FileExistsError, match="overwrite"):
            write()
    assert path.read_text() == "existing"
    assert len(kdstore.build(path, POINTS, overwrite=True)) == 200


def test_progress_is_monotonic_and_reaches_the_total():
    calls = []
    kdstore.build(None, POINTS, progress=lambda *call: calls.append(call))
    for stage in {stage for stage, _, _ in calls}:
        done = [done for name, done, _ in calls if name == stage]
        assert done == sorted(done)
    assert calls[-1][1] == calls[-1][2]


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([1.0, 2.0], {}, "shape"),
        (np.zeros((2, 2, 2)), {}, "shape"),
        (np.zeros((2, 0)), {}, "shape"),
        ([[1, 2], [3]], {}, "shape|length"),
        ([[1j, 2]], {}, "complex"),
        ([["1", "2"]], {}, "number"),
        (np.ma.masked_equal([[1.0, 2.0], [-999.0, 2.0]], -999), {}, "row 1|mask"),
        ([np.zeros((2, 2)), np.zeros((2, 3))].__iter__, {}, "3"),
        ([np.zeros((5, 2)), np.array([[0, 0], [0, np.nan]])].__iter__, {}, r"\b6\b"),
        (POINTS, {"space": "latlon"}, "3"),
        ([[0, 721]], {"space": "latlon"}, "721"),
        ([[0, 91]], {"space": "radec"}, "91"),
        ([[0, 0]], {"space": "latlon", "period": 360}, "period"),
        (POINTS, {"space": "flat"}, "flat"),
        (POINTS, {"period": 0}, "period"),
        (POINTS, {"period": np.nan}, "period"),
        (POINTS, {"period": [1, 2]}, "period"),
        (POINTS, {"split": "random"}, "random"),
        (POINTS, {"invalid": "ignore"}, "ignore"),
        (POINTS, {"leaf_size": 0}, "leaf_size"),
        (POINTS, {"memory": "plenty"}, "plenty"),
        (POINTS, {"workers": 0}, "workers"),
        (POINTS, {"names": ["x"]}, "names"),
        (POINTS, {"metadata": {"function": print}}, "metadata"),
    ],
)
def test_invalid_input_raises_and_leaves_no_file(tmp_path, points, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kdstore.build(tmp_path / "a.h5", points() if callable(points) else points, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_building_from_dense_copies_gives_the_same_tree(monkeypatch, rng, tmp_path, dtype):
    points = generate_euclidean_points(rng, "grid", 20_000, 3).astype(dtype)
    direct = read_stored_arrays(kdstore.build(tmp_path / "direct.h5", points))
    monkeypatch.setattr(tree_builder, "_SHARED_CACHE_BYTES", 0)
    monkeypatch.setattr(tree_builder, "_DENSE_VALUES", 3000)
    np.testing.assert_equal(read_stored_arrays(kdstore.build(tmp_path / "dense.h5", points)), direct)


@pytest.mark.parametrize("memory", [None, "64KiB"])
def test_input_array_is_neither_modified_nor_referenced(rng, memory):
    points = rng.random((5000, 3))
    input_points = points.copy()
    index = kdstore.build(None, input_points, memory=memory)
    np.testing.assert_array_equal(input_points, points)
    input_points[:] = 0
    np.testing.assert_array_equal(index.points(index.ids), points)


def test_chunks_may_share_one_buffer(rng):
    points, buffer = rng.random((4, 50, 3)), np.empty((50, 3))
    index = kdstore.build(None, (np.add(chunk, 0, out=buffer) for chunk in points))
    np.testing.assert_array_equal(index.points(index.ids), points.reshape(-1, 3))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_non_finite_point_is_rejected_in_either_precision(level, dtype, bad):
    with pytest.raises(ValueError, match=r"row 1 .* not finite"):
        kdstore.build(None, np.array([[0, 0], [1, bad]], dtype))


def test_a_plain_array_in_memory_imports_nothing_for_files_or_columns(python):
    script = """
        import sys, numpy, kdstore
        kdstore.build(None, numpy.eye(3)).query([0, 0, 0])
        slow_modules = {"msgpack", "xxhash", "psutil", "decimal"}
        slow_modules |= {"kdstore.loader.column_writer", "kdstore.loader.external_build"}
        print(sorted(slow_modules & set(sys.modules)))
    """
    assert python(script) == "[]"
