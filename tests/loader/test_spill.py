"""Builds whose input is many times their memory budget."""

import errno
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import oracle
import pyarrow as pa
import pytest
from files import read_stored_arrays
from search.cases import DISTRIBUTIONS, generate_euclidean_points, generate_sphere_points

import kdstore
from kdstore.loader import bucket_partitioner
from kdstore.loader.spill_file import SpillFile
from kdstore.runtime import filesystem
from kdstore.store import layout

ROW_COUNT, BUDGET = 12_345, "64KiB"


def assert_spilling_changes_nothing(directory, points, source=None, memory=BUDGET, **options):
    spilled = kdstore.build(directory / "a.h5", points if source is None else source, memory=memory, **options)
    assert os.listdir(directory) == ["a.h5"]
    kdstore.verify(spilled.path)
    expected = kdstore.build(None, points, **options)
    oracle.assert_same([spilled.ids, spilled.bounds], [expected.ids, expected.bounds])
    np.testing.assert_array_equal(spilled.points(expected.ids), points[expected.ids])
    queries = points[expected.ids[::97]]
    oracle.assert_same(spilled.query(queries, 5), expected.query(queries, 5))
    return spilled


@pytest.mark.parametrize("split", ["variance", "cycle"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_any_order_or_repetition_of_points(rng, tmp_path, distribution, split):
    points = generate_euclidean_points(rng, distribution, ROW_COUNT, 3)
    index = assert_spilling_changes_nothing(tmp_path, points, split=split)
    oracle.assert_same(
        index.query(points[:9], 20), oracle.find_nearest(oracle.compute_distances(points, points[:9]), 20)
    )
    for level in range(index.depth):
        parents, children = index.nodes(level), index.nodes(level + 1)
        left = 2 * np.arange(2**level)
        is_cut = children.counts[left + 1] > 0
        np.testing.assert_array_equal(children.highs[left, parents.axes][is_cut], parents.cuts[is_cut])
        assert (parents.cuts <= children.lows[left + 1, parents.axes]).all()


@pytest.mark.parametrize("leaf_size", [1, 63])
def test_the_smallest_and_largest_leaves(rng, tmp_path, leaf_size):
    assert_spilling_changes_nothing(tmp_path, rng.random((ROW_COUNT, 3)), leaf_size=leaf_size)


def test_the_arrays_are_the_same_at_any_thread_count(rng, tmp_path):
    points = generate_euclidean_points(rng, "grid", 100_000, 3)
    expected, actual = (
        read_stored_arrays(kdstore.build(tmp_path / f"{workers}.h5", points, memory="1MiB", workers=workers))
        for workers in (1, 5)
    )
    np.testing.assert_equal(actual, expected)


def test_a_sphere(rng, tmp_path):
    assert_spilling_changes_nothing(tmp_path, generate_sphere_points(rng, "grid", ROW_COUNT, "latlon"), space="latlon")


def test_float32_in_many_dimensions(rng, tmp_path):
    assert_spilling_changes_nothing(tmp_path, rng.random((3000, 40), np.float32))


def test_wide_ids(monkeypatch, rng, tmp_path):
    monkeypatch.setattr(layout, "UINT32_ID_LIMIT", ROW_COUNT // 2)
    points = generate_euclidean_points(rng, "grid", ROW_COUNT, 3)
    assert_spilling_changes_nothing(tmp_path, points, iter(np.array_split(points, 9)))


@pytest.mark.filterwarnings("ignore:skipped")
def test_columns_stay_aligned_after_skipped_rows(rng, tmp_path):
    points, rows = rng.random((ROW_COUNT, 3)), np.arange(ROW_COUNT)
    points[(rows % 11 == 0) | ((rows > 3000) & (rows < 6000)), 1] = np.nan
    table = pa.table(
        {
            "key": pa.array(rows + 2**62, mask=rows % 1000 == 999),
            "text": pa.array(["é" * (row % 50) + str(row) for row in rows], mask=rows % 7 == 0),
            "flag": rows % 3 == 0,
            "time": rows.astype("datetime64[s]"),
        }
    )
    chunks = ((points[at : at + 777], table[at : at + 777]) for at in range(0, ROW_COUNT, 777))
    index = assert_spilling_changes_nothing(tmp_path, points, chunks, invalid="skip")
    assert index.skipped == np.isnan(points[:, 1]).sum()
    assert index.table(index.ids, table.column_names).to_pydict() == table.take(index.ids).to_pydict()
    np.testing.assert_array_equal(index.where("flag", "==", True).ids, index.ids[index.ids % 3 == 0])


def test_budget_bounds_the_allocations_of_all_threads(rng, tmp_path):
    points = rng.random((1_000_000, 3))
    kdstore.build(tmp_path / "a.h5", points[:ROW_COUNT], memory=BUDGET)  # excludes loading the kernels
    tracemalloc.start()
    try:
        kdstore.build(tmp_path / "b.h5", points, memory="8MiB", workers=8)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failure_at_any_stage_leaves_no_file(rng, tmp_path, error):
    points, stages = rng.random((ROW_COUNT, 3)), set()
    kdstore.build(tmp_path / "a.h5", points, memory=BUDGET, progress=lambda stage, *_: stages.add(stage))
    assert len(stages) > 1
    for failing_stage in sorted(stages):

        def fail(stage, *_, failing_stage=failing_stage):
            if stage == failing_stage:
                raise error

        with pytest.raises(error):
            kdstore.build(tmp_path / "b.h5", points, memory=BUDGET, progress=fail)
        assert os.listdir(tmp_path) == ["a.h5"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can write a file before it has a name")
@pytest.mark.parametrize("condition", ["done > 6000", "done == total"])
def test_killed_build_leaves_no_file(tmp_path, condition):
    script = f"""if True:
        import signal, kdstore, numpy
        chunks = (numpy.random.default_rng(seed).random((1000, 3)) for seed in range(12))
        def progress(stage, done, total):
            if {condition}:
                signal.raise_signal(signal.SIGKILL)
        kdstore.build("a.h5", chunks, memory="{BUDGET}", progress=progress)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("shuffled", "copies"), [(100_000, 1), (60_000, 3), (0, 2.1)])
def test_shuffled_points_spill_once_and_sorted_points_are_repartitioned(rng, tmp_path, monkeypatch, shuffled, copies):
    points, written, start_writing = rng.random((100_000, 3)), [], SpillFile.start_writing
    points[shuffled:] = np.sort(points[shuffled:] / 8, axis=0)

    def record_write(self, arrays, **options):
        written.extend(len(array) for array in arrays if array.ndim == 2)
        return start_writing(self, arrays, **options)

    monkeypatch.setattr(SpillFile, "start_writing", record_write)
    monkeypatch.setattr(bucket_partitioner, "_MIN_RUN_BYTES", 1 << 13)
    index = assert_spilling_changes_nothing(tmp_path, points, iter(np.split(points, 50)), "1MiB")
    assert len(points) <= sum(written) <= copies * len(points)
    assert index.depth == kdstore.build(None, points).depth


def test_a_write_that_fails_on_another_thread_fails_the_build(rng, tmp_path, monkeypatch):
    write_at = filesystem.write_at

    def fail_in_background(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(*arguments)

    monkeypatch.setattr(filesystem, "write_at", fail_in_background)
    with pytest.raises(OSError, match="No space"):
        kdstore.build(tmp_path / "a.h5", iter(rng.random((8, 2**16, 3))), memory="16MiB", workers=2)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("distribution", ["uniform", "repeats", "sorted"])
def test_the_interpreter_spills_to_the_same_arrays(rng, tmp_path, request, distribution):
    points, columns = (generate_euclidean_points(rng, distribution, 1500, 2), {"small": np.arange(1500, dtype="i2")})

    def build_arrays(name):
        chunks = iter(np.split(points, 5))
        return read_stored_arrays(kdstore.build(tmp_path / name, chunks, columns=columns, memory="32KiB"))

    expected = build_arrays("compiled.h5")
    request.getfixturevalue("interpreted")
    np.testing.assert_equal(build_arrays("interpreted.h5"), expected)
