"""A serialized view of an in-memory index holds only the view's rows."""

import copy
import pickle

import numpy as np
import pytest

import kdstore

POINTS = np.random.default_rng(0).random((600, 2))
TENANTS = np.array(["a", "b", "c"] * 200)
NOTES = [f"{tenant}-private-{row}" for row, tenant in enumerate(TENANTS)]
VIEWS = {
    "where": lambda index: index.where("tenant", "==", "a"),
    "subset": lambda index: index.subset(np.arange(0, 600, 3)),
    "chained": lambda index: index.where("tenant", "!=", "b").subset(np.arange(0, 300, 3)),
    "empty": lambda index: index.where("tenant", "==", "z"),
}


@pytest.fixture(params=["euclidean", "latlon"])
def index(request):
    columns = {"tenant": TENANTS, "note": NOTES}
    return kdstore.build(None, POINTS, columns=columns, key="note", space=request.param, metadata={"v": 1})


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=list(VIEWS))
def test_a_pickled_view_holds_no_other_rows(index, make_view):
    view = make_view(index)
    pickled = pickle.dumps(view)
    assert b"b-private" not in pickled
    assert b"c-private" not in pickled
    assert not any(value.tobytes() in pickled for value in POINTS[TENANTS != "a"].flat)
    assert pickle.dumps(make_view(index)) == pickled
    for restored in (pickle.loads(pickled), copy.copy(view), copy.deepcopy(view)):
        np.testing.assert_array_equal(restored.ids, view.ids)
        np.testing.assert_array_equal(restored.query(POINTS[:20], 3), view.query(POINTS[:20], 3))
        assert restored.table(view.ids).equals(view.table(view.ids))
        assert (restored.metadata, restored.next_id, restored.key) == ({"v": 1}, 600, "note")
        assert restored.find(NOTES[1]) == kdstore.MISSING


def test_a_view_too_narrow_to_build_can_be_pickled():
    view = kdstore.build(None, [[0.0], [1e-200], [1.0]]).subset([0, 1])
    assert pickle.loads(pickle.dumps(view)).ids.tolist() == [0, 1]
