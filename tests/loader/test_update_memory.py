"""Updates, merges and saves stay within the memory budget."""

import itertools
import tracemalloc

import numpy as np
import pytest

import kdstore
from kdstore.runtime import resources

SIZE, BUDGET = 200_000, 2 << 20
FIXED_BUFFER_BYTES = 2 << 20  # for checksums and gathering text; they do not shrink with the budget


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda path: kdstore.update(path, delete=kdstore.open(path).query([0, 0, 0], k=99).ids, memory=BUDGET),
        lambda path: kdstore.merge(path.with_name("merged.h5"), [path, path], memory=BUDGET, overwrite=True),
    ],
    ids=["update", "merge"],
)
def test_an_index_larger_than_the_budget_is_rewritten_within_it(tmp_path, rng, rewrite):
    path = tmp_path / "index.h5"
    kdstore.build(path, rng.random((SIZE, 3)), columns={"name": np.arange(SIZE).astype(str)}).close()
    assert path.stat().st_size > 4 * BUDGET
    assert measure_peak_bytes(lambda: rewrite(path)) < BUDGET + FIXED_BUFFER_BYTES


def measure_peak_bytes(function):
    function()  # excludes imports and loading the kernels
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


WIDE_COLUMNS = {
    "long texts": lambda: {"text": [f"{row:020000}" for row in range(2000)]},
    "a run of long texts": lambda: {"text": [str(row) * (row > 1800) * 50_000 for row in range(2000)]},
    "many columns": lambda: {f"c{index}": np.arange(30_000.0) + index for index in range(120)},
}


@pytest.mark.parametrize(
    ("columns_name", "write"),
    [*itertools.product(list(WIDE_COLUMNS)[:2], ["update", "merge", "save"]), ("many columns", "update")],
)
def test_wide_rows_are_rewritten_within_the_budget(tmp_path, rng, monkeypatch, columns_name, write):
    path, budget, columns = tmp_path / "index.h5", 8 << 20, WIDE_COLUMNS[columns_name]()
    name, values = list(columns.items())[-1]
    kdstore.build(path, rng.random((len(values), 3)), columns=columns).close()
    assert path.stat().st_size > 3 * budget
    monkeypatch.setattr(resources, "get_available_memory", lambda: 2 * budget)
    target, first_deleted_ids = path if write == "update" else tmp_path / "new.h5", iter([1, 2])
    writes = {
        "update": lambda: kdstore.update(path, delete=np.arange(next(first_deleted_ids), len(values), 100)),
        "merge": lambda: kdstore.merge(target, [path], overwrite=True),
        "save": lambda: kdstore.open(path).subset(range(0, len(values), 2)).save(target, overwrite=True),
    }
    assert measure_peak_bytes(writes[write]) < budget + FIXED_BUFFER_BYTES
    with kdstore.open(target) as index:
        assert len(index) == len(values) * {"update": 98, "merge": 100, "save": 50}[write] // 100
        assert index.take(index.ids, name).tolist() == [values[row] for row in index.ids]


@pytest.mark.parametrize(
    ("layout", "argument_name", "fraction"),
    [
        ("file", "delete_where", 0.5),
        ("folder", "delete_where", 0.9),
        ("folder", "delete_where", 0.19),
        ("folder", "delete", 0.9),
        ("folder", "delete_keys", 0.9),
        ("folder", "add", 0.9),
    ],
)
def test_large_deletions_and_replacements_stay_within_the_budget(tmp_path, rng, layout, argument_name, fraction):
    points, values, keys = rng.random((SIZE, 2)), rng.random(SIZE), 3 * np.arange(SIZE)
    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        kdstore.build(path, points, columns={"k": keys, "v": values}, key="k", layout=layout).close()
    selected_ids = rng.permutation(np.flatnonzero(values < fraction))
    arguments = {
        "delete_where": {"delete_where": [("v", "<", fraction)]},
        "delete": {"delete": np.tile(selected_ids, 2)},
        "delete_keys": {"delete_keys": keys[selected_ids]},
        "add": {"add": points[selected_ids], "columns": {"k": keys[selected_ids], "v": values[selected_ids]}},
    }[argument_name]
    reports = []
    peak_bytes = measure_peak_bytes(
        lambda: kdstore.update(paths.pop(), memory=BUDGET, report=reports.append, **arguments)
    )
    assert peak_bytes < BUDGET + FIXED_BUFFER_BYTES

    added_ids = SIZE + np.arange(len(selected_ids) * (argument_name == "add"))
    np.testing.assert_array_equal(reports[-1].added, added_ids)
    assert reports[-1].deleted + reports[-1].replaced == len(selected_ids)
    kdstore.verify(tmp_path / "first")
    with kdstore.open(tmp_path / "first") as index:
        remaining_ids = np.flatnonzero(values >= fraction)
        np.testing.assert_array_equal(index.ids, np.append(remaining_ids, added_ids))
        np.testing.assert_array_equal(index.points(remaining_ids), points[remaining_ids])
