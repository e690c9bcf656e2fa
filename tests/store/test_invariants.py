"""Files whose checksums are valid, but which violate an invariant of docs/format.md."""

import numpy as np
import pytest
from store import independent_reader
from store.corruption import overwrite_array_and_checksums

import kdstore
from kdstore.integrity import file_checks


@pytest.fixture(autouse=True, params=["one task", "many tasks"])
def task_size(request, monkeypatch):
    if request.param == "many tasks":
        monkeypatch.setattr(file_checks, "_TASK_BYTES", 1)


def assert_verify_fails(path, name, change, message):
    kdstore.verify(path)
    overwrite_array_and_checksums(path, name, change)
    with pytest.raises(kdstore.IndexFileError, match=message) as caught:
        kdstore.verify(path)
    assert "checksum" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("rows", 5, 2**31, "rows"),
        ("ids", 0, 1, "ids"),
        ("axes", 1, 3, "axes"),
        ("axes", 0, 1, "axes"),
        ("cuts", 0, 0.5, "cuts"),
        ("cuts", 1, 0.25, "cuts"),
        ("cuts", 1, np.inf, "cuts"),
        ("cuts", 31, np.nan, "cuts"),
        ("column_0_offsets", 0, 1, "name"),
        ("column_0_valid", 1, 2, "name"),
        ("column_1_valid", 199, 2, "rank"),
        ("column_0_values", 0, 0xFF, "name"),
        ("column_0_offsets", 5, 2**40, "name"),
        ("column_0_offsets", 200, 2**40, "name"),
        ("column_1_values", [0, 1], 500, "column_1_ranges"),
        ("column_0_ranges", 0, 0, "column_0_ranges"),  # of the root
        ("column_1_ranges", 15, 0, "column_1_ranges"),  # of an absent child
        ("column_1_ranges", -1, 500, "column_1_ranges"),  # of the last leaf
    ],
)
def test_invalid_value_is_named(path, name, position, value, message):
    assert_verify_fails(path, name, lambda values: values.put(position, value), f"'{message}'")


@pytest.mark.parametrize(("record", "lane"), [(0, 0), (0, 3), (0, 7), (1, 0), (2, 7), (4, 7)])
@pytest.mark.parametrize("field", ["lows", "highs", "least_ids", "ends"])
def test_invalid_record_is_named(path, field, record, lane):
    def corrupt_records(records):
        records[field][record, ..., lane] = 7 if field in ("lows", "highs") else 201

    assert_verify_fails(path, "records", corrupt_records, "'records'|of the records|'points'")


def test_leaf_larger_than_leaf_size_is_named(path):
    def corrupt_records(records):
        records["ends"][1, :2] = records["ends"][1, 2]

    assert_verify_fails(path, "records", corrupt_records, "'ends'")


def make_first_leaf_change(path, change):
    """Return a change to `points` that applies `change` to the coordinates and ids of the first leaf."""
    count = len(independent_reader.read_leaves(*independent_reader.load_datasets(path))[0][0])
    width = independent_reader.load_datasets(path)[1]["records"]["lows"].shape[1]
    ids_offset = 8 * width * count
    return lambda content: change(content[:ids_offset].view("f8"), content[ids_offset:][: 4 * count].view("u4"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda points, ids: points.put(0, 7), "'boxes'"),
        (lambda points, ids: points.put(-1, np.nan), "not finite"),
        (lambda points, ids: points.put(1, -np.inf), "not finite"),
        (lambda points, ids: ids.put([1, 2], ids[[2, 1]]), "do not ascend"),
        (lambda points, ids: ids.put(2, ids[1]), "do not ascend"),
        (lambda points, ids: ids.put(-1, 199), "'rows'"),  # which another leaf has
        (lambda points, ids: ids.put(-1, 200), "'rows'"),  # which no run has
    ],
)
def test_invalid_leaf_is_named(path, change, message):
    assert_verify_fails(path, "points", make_first_leaf_change(path, change), message)


@pytest.mark.parametrize("positions", [[0, 1], [7, 150], [198, 199]])
def test_swapped_rows_are_named(path, positions):
    assert_verify_fails(path, "rows", lambda rows: rows.put(positions, rows[positions[::-1]]), "'rows'")


@pytest.mark.parametrize(
    ("gap", "name", "position", "value"),
    [
        (50, "ids", 1, 50),  # a run adjacent to the previous one
        (50, "ids", -1, 190),  # one that exceeds next_id
        (50, "positions", 0, 1),
        (50, "positions", 2, 49),
        (50, "positions", -1, 2**31),
        (2, "ids", 1, 1),  # in the plain list
        (2, "ids", -1, 200),
    ],
)
def test_invalid_id_runs_are_named(path, gap, name, position, value):
    with kdstore.open(path) as index:
        index.subset(index.ids % gap > 0).save(path := path.with_name("gaps.h5"))
    assert len(independent_reader.load_datasets(path)[1]["positions"]) == (4 if gap == 50 else 0)
    assert_verify_fails(path, name, lambda values: values.put(position, value), "runs of ids")


@pytest.mark.parametrize("node", [1, 2, 7, 12, 31])
@pytest.mark.parametrize("name", ["cuts", "axes"])
def test_smallest_change_to_a_split_is_named(path, name, node):
    def perturb_values(values):
        values[node] = np.nextafter(values[node], 2) if name == "cuts" else (values[node] + 1) % 3

    assert_verify_fails(path, name, perturb_values, f"'{name}'")


@pytest.mark.parametrize("options", [{"space": "latlon"}, {"period": 1}])
def test_coordinates_that_differ_from_the_tree_axes_are_named(tmp_path, options):
    kdstore.build(path := tmp_path / "index.h5", [[0.1, 0.1], [0.2, 0.2], [0.3, 0.3]], **options).close()
    change = make_first_leaf_change(path, lambda points, ids: points.put(-2, 0.25))
    assert_verify_fails(path, "points", change, "disagrees with itself")
