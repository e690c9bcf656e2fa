"""Conditions match a linear scan in both formats, whether evaluated per row or as a mask."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import oracle
import pyarrow as pa
import pytest
from search.cases import COMPARISONS

import kdstore
from kdstore.search import executor, prediction
from kdstore.search.view import SegmentView

REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_reference.py"))
CASES = REFERENCE["CASES"]
POINTS, COLUMNS, PERIOD = CASES["conditions"].points, CASES["conditions"].columns, (10.0, None)
IS_STORED = np.isfinite(POINTS).all(axis=1)
QUERIES = np.random.default_rng(0).uniform((-15, 0), (25, 10), (150, 2))
DISTANCES = oracle.compute_distances(POINTS, QUERIES, period=PERIOD, keep=IS_STORED)

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]kipped")


@pytest.fixture(scope="module", params=[1, 2], ids="format {}".format)
def get_case_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("conditions")

    def get_path(case):
        if request.param == 1:
            return REFERENCE["REFERENCE_DIRECTORY"] / f"{case}.h5"
        if not (case_path := directory / f"{case}.h5").exists():
            REFERENCE["write"](case_path, CASES[case])
        return case_path

    assert kdstore.open(get_path("conditions")).describe()["format"] == request.param
    return get_path


@pytest.fixture
def index(get_case_path):
    return kdstore.open(get_case_path("conditions"))


@pytest.fixture(params=["per row", "mask"])
def filter_strategy(request, monkeypatch):
    monkeypatch.setattr(SegmentView, "_is_worth_masking", lambda *_: request.param == "mask")


def to_python_values(column):
    """Return Python values, which compare exactly, with None for nulls and integers for times."""
    if pa.types.is_temporal(column.type):
        column = column.cast(f"int{column.type.bit_width}")
    return column.to_pylist()


def evaluate_condition(name, op, operand):
    """Return the mask of rows that match a condition. `operand` comes from `to_python_values`."""
    operators = COMPARISONS | {"in": lambda a, b: a in b, "not in": lambda a, b: a not in b}
    return np.array([value is not None and operators[op](value, operand) for value in to_python_values(COLUMNS[name])])


def sample_column_values(rng, name, count):
    values = COLUMNS[name].drop_null().unique()
    return values.take(rng.integers(0, len(values), count))


def get_scalar(values, position):
    """Use NumPy for naive timestamps, since `as_py` converts nanoseconds through pandas."""
    is_naive = pa.types.is_timestamp(values.type) and not values.type.tz
    return values.to_numpy()[position] if is_naive else values[position].as_py()


def check_nearest(index, mask, k=4, count=40, **options):
    expected = oracle.find_nearest(np.where(mask, DISTANCES, np.nan)[:count], k)
    oracle.assert_same(index.query(QUERIES[:count], k, **options), expected)


@pytest.mark.parametrize("name", COLUMNS.column_names)
def test_every_comparison_on_every_type(index, filter_strategy, name):
    values = COLUMNS[name].drop_null().unique()
    for position, operand in enumerate(to_python_values(values)):
        for op in COMPARISONS:
            view = index.where(name, op, get_scalar(values, position))
            mask = evaluate_condition(name, op, operand) & IS_STORED
            assert view.query_box((-np.inf,) * 2, (np.inf,) * 2).tolist() == np.flatnonzero(mask).tolist()
    for selected in (values[:0], values[:1], values[1::2], values[2:4], values):
        for op in ("in", "not in"):
            check_nearest(
                index.where(name, op, selected), evaluate_condition(name, op, to_python_values(selected)), count=8
            )
    is_null = np.array(COLUMNS[name].is_null())
    check_nearest(index.where(name, "is", None), is_null, count=8)
    check_nearest(index, ~is_null, count=8, where=[(name, "is not", None)])


@pytest.mark.parametrize("name", COLUMNS.column_names)
def test_per_query_operands(index, rng, name):
    values = sample_column_values(rng, name, 40)
    for op in COMPARISONS:
        rows = {operand: evaluate_condition(name, op, operand) for operand in to_python_values(values.unique())}
        expected = oracle.find_nearest(
            np.where([rows[item] for item in to_python_values(values)], DISTANCES[:40], np.nan), 3
        )
        for argument in (values, [get_scalar(values, position) for position in range(40)]):
            oracle.assert_same(index.query(QUERIES[:40], 3, where=[(name, op, argument)]), expected)


@pytest.mark.parametrize(("name", "operands"), [("int8", [0.5, -300, 1, 1e9]), ("uint64", [-1, 2**64, 0.5, 1])])
def test_per_query_operands_outside_the_column_dtype(index, name, operands):
    for op in COMPARISONS:
        mask = [evaluate_condition(name, op, operand) for operand in operands]
        expected = oracle.find_nearest(np.where(mask, DISTANCES[:4], np.nan), 300)
        oracle.assert_same(index.query(QUERIES[:4], 300, where=[(name, op, operands)]), expected)


@pytest.mark.parametrize("case", ["conditions", "latlon"])
def test_coordinate_conditions_use_input_values(get_case_path, filter_strategy, case):
    index, points = kdstore.open(get_case_path(case)), CASES[case].points
    stored, unbounded_box = np.isfinite(points).all(axis=1), ((-np.inf,) * 2, (np.inf,) * 2)
    for name, values in zip(index.names, points.T):
        limits = values[20:26]
        for op, compare in COMPARISONS.items():
            actual = index.query(points[30:36], len(points), where=[(name, op, limits)]).ids
            for limit, ids in zip(limits, actual):
                expected = np.flatnonzero(compare(values, limit) & stored).tolist()
                assert index.where(name, op, limit.item()).query_box(*unbounded_box).tolist() == expected
                assert sorted(ids[ids != kdstore.MISSING]) == expected
        assert index.where(name, "in", limits).count_box(*unbounded_box) == (np.isin(values, limits) & stored).sum()
        assert index.where(name, "is", None).count_box(*unbounded_box) == 0
        assert index.where(name, "is not", None).count_box(*unbounded_box) == stored.sum()


def generate_mixed_conditions(rng, count):
    """Return shared conditions and their mask, then per-query conditions and the combined masks."""
    shared = [("int64", ">", -(2**63)), ("y", "<", 9), ("float64", "not in", [0.1])]
    mask = evaluate_condition(*shared[0]) & (POINTS[:, 1] < 9) & evaluate_condition(*shared[2]) & IS_STORED
    texts = sample_column_values(rng, "text", count).to_pylist()
    times = sample_column_values(rng, "us", count)
    per_query = [("text", ">=", np.array(texts, object)), ("us", "!=", times.to_numpy())]
    per_query_masks = [
        evaluate_condition("text", ">=", a) & evaluate_condition("us", "!=", b)
        for a, b in zip(texts, to_python_values(times))
    ]
    return shared, mask, per_query, np.array(per_query_masks) & mask


@pytest.mark.parametrize("shape", [(), (5,), (150,), (6, 25)])
@pytest.mark.parametrize("split", [1, 3])
def test_every_search_for_points(index, filter_strategy, monkeypatch, rng, shape, split):
    monkeypatch.setattr(executor, "CHUNK_QUERY_COUNT", 64)
    monkeypatch.setattr(prediction, "_CHUNK_NEIGHBOR_COUNT", 5 * 140)
    count = int(np.prod(shape))
    shared, _, per_query, per_query_masks = generate_mixed_conditions(rng, count)
    where = shared[split:] + [(name, op, values.reshape(shape)) for name, op, values in per_query]
    for condition in shared[:split]:
        index = index.where(*condition)
    queries, matrix = QUERIES[:count].reshape(*shape, 2), np.where(per_query_masks, DISTANCES[:count], np.nan)
    radii = rng.uniform(0, 2, shape)
    limited_matrix = np.where(matrix <= np.reshape(radii, (-1, 1)), matrix, np.nan)

    for k in (1, 5):
        expected = [array.reshape(*shape, k) for array in oracle.find_nearest(limited_matrix, k)]
        oracle.assert_same(index.query(queries, k, max_distance=radii, where=where), expected)
    hits = oracle.find_within_radius(matrix, np.ravel(radii))
    oracle.assert_same(index.query_radius(queries, radii, where=where), hits)
    assert np.ravel(index.count_radius(queries, radii, where=where)).tolist() == np.diff(hits[2]).tolist()
    neighbors, options = oracle.find_nearest(limited_matrix, 5), {"max_distance": radii, "where": where}
    labels = np.ravel(np.array(index.classify(queries, "text", **options), object)).tolist()
    assert labels == oracle.predict_labels(*neighbors, COLUMNS["text"].to_pylist())
    means = oracle.predict_means(*neighbors, np.array(COLUMNS["int16"]))
    np.testing.assert_allclose(np.ravel(index.interpolate(queries, "int16", **options)), means, atol=1e-9)
    if not shape:
        distances, ids, _ = oracle.find_within_radius(matrix, np.inf)
        assert list(index.iter_nearest(queries, where=where)) == list(zip(distances, ids))
        assert index.explain(queries, where=where)[-1].best_distance == distances[0]


def test_every_self_search_of_a_view(index, filter_strategy, rng):
    shared, mask, *_ = generate_mixed_conditions(rng, 1)

    def make_view():
        return index.where(*shared[0]).where(*shared[1]).where(*shared[2])

    ids = np.flatnonzero(mask)
    matrix = oracle.compute_distances(POINTS, POINTS, period=PERIOD, keep=mask)
    matrix[~mask] = np.nan
    radii = rng.uniform(0, 2, len(ids))
    limited_matrix = np.where(matrix[ids] <= radii[:, None], matrix[ids], np.nan)
    oracle.assert_same(
        make_view().query_self(3, max_distance=radii), oracle.find_nearest(limited_matrix, 3, exclude=ids)
    )
    pairs = oracle.find_pairs(matrix, 1, same=True)
    oracle.assert_same(make_view().query_pairs(1), pairs)
    assert make_view().count_pairs(1) == sum(len(array[0]) for array in make_view().iter_pairs(1)) == len(pairs[0])
    ids_in_box = oracle.find_in_box(POINTS, (8, 2), (3, 9.5), period=PERIOD, keep=mask)
    assert make_view().query_box((8, 2), (3, 9.5)).tolist() == ids_in_box.tolist()
    assert (make_view().count_box((8, 2), (3, 9.5)), len(make_view())) == (len(ids_in_box), len(ids))


def test_results_are_unchanged_when_a_view_builds_its_mask(index, rng):
    shared, mask, per_query, per_query_masks = generate_mixed_conditions(rng, 150)
    view = index.where(*shared[0]).where(*shared[1])
    for position, query in enumerate(QUERIES):
        where = [shared[2], *((name, op, values[position : position + 1]) for name, op, values in per_query)]
        expected = oracle.find_nearest(
            np.where(per_query_masks[position], DISTANCES[position : position + 1], np.nan), 3
        )
        oracle.assert_same(view.query([query], 3, where=where), expected)
    check_nearest(view.where(*shared[2]), mask)


def test_brute_force_scan_applies_conditions(filter_strategy, monkeypatch, rng):
    monkeypatch.setattr(executor, "_BRUTE_FORCE_COST_RATIO", -1.0)
    points, queries, values = rng.random((2000, 12)), rng.random((100, 12)), rng.integers(0, 50, 2000)
    index, limits = kdstore.build(None, points, columns={"v": values}), rng.integers(0, 55, 100)
    radii = rng.uniform(0.7, 1.2, 100)
    matrix = oracle.compute_distances(points, queries, keep=(values >= limits[:, None]) & (values != 20))
    matrix[matrix > radii[:, None]] = matrix[7] = queries[7, 3] = np.nan
    for k in (1, 6):
        where = [("v", ">=", limits), ("v", "!=", 20)]
        actual = index.query(queries, k, where=where, max_distance=radii, invalid="skip")
        oracle.assert_same(actual, oracle.find_nearest(matrix, k))


@pytest.mark.parametrize("count", [1, 6, 150])
def test_skipped_query_has_no_results(index, monkeypatch, count):
    monkeypatch.setattr(executor, "CHUNK_QUERY_COUNT", 64)
    queries, matrix = np.ma.MaskedArray(QUERIES[:count].copy()), DISTANCES[:count].copy()
    queries[::5, 0], queries[1::5, 1], queries[2::5, 0] = np.nan, np.ma.masked, -np.inf
    matrix[np.arange(count) % 5 < 3] = np.nan
    for k in (1, 3):
        oracle.assert_same(index.query(queries, k, invalid="skip"), oracle.find_nearest(matrix, k))
    hits = oracle.find_within_radius(matrix, 1)
    oracle.assert_same(index.query_radius(queries, 1, invalid="skip"), hits)
    assert index.count_radius(queries, 1, invalid="skip").tolist() == np.diff(hits[2]).tolist()
    assert index.classify(queries, "text", invalid="skip")[0] is None
    assert np.isnan(index.interpolate(queries, "int8", invalid="skip")[0])
    assert list(index.iter_nearest(queries[0], invalid="skip")) == []
    with pytest.raises(ValueError, match="row 0"):
        index.query(queries)


def test_out_of_range_latlon_query_is_skipped(get_case_path):
    index = kdstore.open(get_case_path("latlon"))
    ids = index.query([[91, 0], [10, 20], [0, 1e4]], invalid="skip").ids[:, 0]
    assert ids.tolist() == [kdstore.MISSING, index.query([10, 20]).ids[0], kdstore.MISSING]


@pytest.mark.parametrize("wrap", [np.array, list, pa.array])
def test_a_mask_has_a_boolean_for_each_id(index, filter_strategy, rng, wrap):
    view = index.where("y", ">", 3)
    flags = rng.random(len(view)) < 0.5
    mask = np.isin(np.arange(len(POINTS)), view.ids[flags]) & evaluate_condition("bool", "==", True)
    check_nearest(view.subset(wrap(flags.tolist())).where("bool", "==", True), mask)
    with pytest.raises(ValueError, match="one boolean for each"):
        index.subset(flags)


def test_a_pickled_view_keeps_its_conditions(index, filter_strategy):
    view = index.where("text", "in", ["a", "a\0", "seven by"]).subset(index.ids[::2]).where("y", "<", 8)
    mask = evaluate_condition("text", "in", ["a", "a\0", "seven by"]) & (POINTS[:, 1] < 8)
    check_nearest(pickle.loads(pickle.dumps(view)), mask & np.isin(np.arange(len(mask)), index.ids[::2]))


@pytest.mark.parametrize("count", [0, 1, 5, 64, 700])
def test_table_returns_every_column_type(index, rng, count):
    nearest_ids = index.query(QUERIES[0], 5).ids
    ids = np.concatenate([nearest_ids, rng.choice([*index.ids, *[kdstore.MISSING] * 30], count)])[:count]
    table, expected = index.table(ids), COLUMNS.take(pa.array(ids, mask=ids == kdstore.MISSING))
    table.validate(full=True)
    assert table.cast(expected.schema) == expected
    assert table.schema.field("zoned") == expected.schema.field("zoned")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")
def test_new_view_reads_only_visited_rows(tmp_path, rng):
    def get_resident_bytes():
        areas = Path("/proc/self/smaps").read_text().split(str(path))[1:]
        return sum(int(re.search(r"Rss: +(\d+)", area)[1]) for area in areas) * 1024

    points, texts = rng.random((40_000, 2)), [f"{row % 4:0400}" for row in range(40_000)]
    kdstore.build(path := tmp_path / "a.h5", points, names=["x", "y"], columns={"text": texts}).close()
    index = kdstore.open(path)
    index.query([0, 0])
    before = get_resident_bytes()
    view = index.where("text", "in", texts[:3]).where("x", "<", 0.9).where("text", "is not", None)
    assert get_resident_bytes() == before
    view.query([0.5, 0.5])
    assert before < get_resident_bytes() < path.stat().st_size / 2
    assert len(view) > 0
    assert get_resident_bytes() > path.stat().st_size / 2
