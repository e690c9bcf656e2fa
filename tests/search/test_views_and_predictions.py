import numpy as np
import pyarrow as pa
import pytest
from search.cases import COMPARISONS

import kdstore

DAYS = np.array(["2020-01-01", "2021-06-01", "NaT", "1960-01-01", "2021-06-01"], "datetime64[s]")


def build_line_index(**columns):
    """Build a 1-D index whose point i has coordinate i."""
    count = len(next(iter(columns.values())))
    return kdstore.build(None, np.arange(count)[:, None], columns=columns, leaf_size=2)


@pytest.mark.parametrize(
    ("column", "operands"),
    [
        (pa.array([2**62, 2**62 + 1, None, -5, 0]), [2**62 + 1, 0, -4.5, 2.0**62, 2**70, np.inf]),
        (pa.array([2**64 - 1, 2**63, None, 5, 0], pa.uint64()), [2**64 - 1, -1, 5]),
        (pa.array([1, 127, None, -128, 0], pa.int8()), [1, 300, 0.5]),
        (pa.array([0.5, np.inf, None, -0.0, 2.0]), [0, 0.5, np.inf]),
        (pa.array(["", "é", None, "NA", "None"]), ["", "NA", "é", "absent"]),
        (pa.array([True, False, None, True, False]), [True, False]),
        (pa.array(DAYS), [DAYS[1].item(), DAYS[1].item().replace(microsecond=5)]),
    ],
    ids=["int64", "uint64", "int8", "float", "text", "bool", "timestamp"],
)
def test_conditions_compare_exactly_and_never_match_a_missing_value(column, operands):
    index = build_line_index(value=column)
    present = [(id, value) for id, value in enumerate(column.to_pylist()) if value is not None]
    for operand in operands:
        for op, compare in COMPARISONS.items():
            expected = [id for id, value in present if compare(value, operand)]
            assert index.where("value", op, operand).ids.tolist() == expected, (op, operand)
    for selected in (operands, operands[:1], []):
        assert index.where("value", "in", selected).ids.tolist() == [id for id, v in present if v in selected]
        assert index.where("value", "not in", selected).ids.tolist() == [id for id, v in present if v not in selected]


def test_nan_is_a_missing_value():
    assert build_line_index(value=[1.0, np.nan, 2.0]).where("value", "!=", 1).ids.tolist() == [2]


def test_chained_filters_intersect_and_leave_their_source_unchanged():
    index = build_line_index(value=np.arange(10))
    large = index.where("value", ">", 3)
    chained = large.subset([9, 5, 5, 7, 1]).where("value", "<", 9)
    assert (len(index), len(large), len(chained)) == (10, 6, 2)
    assert chained.ids.tolist() == [5, 7]
    assert len(index.subset([])) == 0


def test_a_view_is_unchanged_by_later_changes_to_its_arguments():
    index, selected = build_line_index(value=np.arange(10)), np.array([2, 3])
    views = index.subset(selected), index.where("value", "in", selected)
    selected[:] = 0
    assert [view.ids.tolist() for view in views] == [[2, 3], [2, 3]]


def test_a_rare_distant_subset_is_reached_without_scanning_the_rest(rng):
    points = rng.random((20_000, 3))
    view = kdstore.build(None, points).subset(np.argsort(points.sum(axis=1))[-3:])
    assert 1 <= sum(step.action == "scan" for step in view.explain([0, 0, 0], k=3)) <= 3


def test_exact_hits_take_all_the_weight():
    columns = {"label": ["near", "near", "hit", "hit"], "value": [100, 100, 1, 2]}
    index = kdstore.build(None, [[1e-100], [-1e-100], [0], [0]], columns=columns)
    assert index.classify([[0]], "label", k=4, weights="distance").tolist() == ["hit"]
    assert index.interpolate([[0]], "value", k=4).tolist() == [1.5]


def test_distance_weights_let_a_near_point_outvote_two_far_ones():
    index = build_line_index(label=["a", "b", "b"])
    assert index.classify([[0.1]], "label", k=3).tolist() == ["b"]
    assert index.classify([[0.1]], "label", k=3, weights="distance").tolist() == ["a"]


def test_points_with_a_missing_value_do_not_vote():
    index = build_line_index(label=[None, None, "a"], value=[np.nan, None, 4.0])
    for weights in ("uniform", "distance"):
        assert index.classify([[0]], "label", k=3, weights=weights).tolist() == ["a"]
        assert index.interpolate([[0]], "value", k=3, weights=weights).tolist() == [4]


def test_no_neighbor_gives_a_missing_result():
    index, queries = build_line_index(text=["a"], key=[2**62 + 1], flag=[False], real=[0.5]), [[0], [9]]
    for column, label in [("text", "a"), ("key", 2**62 + 1), ("flag", False)]:
        assert index.classify(queries, column, max_distance=1).tolist() == [label, None]
    np.testing.assert_array_equal(index.classify(queries, "real", max_distance=1), [0.5, np.nan])
    np.testing.assert_array_equal(index.interpolate(queries, "real", max_distance=1), [0.5, np.nan])
