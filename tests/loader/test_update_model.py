"""Any sequence of updates leaves an index that behaves as a dictionary of points does."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import oracle
import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from platforms import WINDOWS

import kdstore
from kdstore.loader import merge_policy

POINT = st.tuples(st.integers(-3, 3), st.integers(-3, 3))  # few positions, so that ties are common
KEYS = range(60)
ROW = st.tuples(POINT, st.none() | st.text(max_size=3), st.sampled_from(KEYS))
ROWS = st.lists(ROW, max_size=20, unique_by=lambda row: row[2])


def make_arrays(rows, key_type=int):
    points, names, keys = zip(*rows) if rows else ((), (), ())
    columns = {"name": pa.array(names, pa.string()), "key": np.array(keys, int).astype(key_type)}
    return np.array(points, float).reshape(-1, 2), pa.table(columns)


def meets_condition(row, op, name):
    return row[1] is not None and (row[1] < name) == (op == "<")


class UpdateMachine(RuleBasedStateMachine):
    """`model` mirrors the index, and `reader_model` the snapshot that the reader opened."""

    def __init__(self, layout, key_type):
        """`key_type` is the type of the keys, or None if their column is an ordinary one."""
        super().__init__()
        self.layout, self.is_keyed, self.key_type = layout, key_type is not None, key_type or int
        self.blocks_updates = WINDOWS and layout == "file"
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name, "index")
        self.copies = itertools.count()

    def teardown(self):
        self.reader = None
        self.directory.cleanup()

    @initialize(rows=ROWS, leaf_size=st.sampled_from([1, 3, None]), period=st.sampled_from([None, 4]))
    def build(self, rows, leaf_size, period):
        rows = [((key % 7 - 3, key % 5 - 2), str(key), key + 100) for key in range(30)] + rows
        points, columns = make_arrays(rows, self.key_type)
        options = {"key": "key" if self.is_keyed else None, "layout": self.layout, "period": period}
        kdstore.build(self.path, points, columns=columns, leaf_size=leaf_size, **options).close()
        self.model, self.next_id, self.period = dict(enumerate(rows)), len(rows), period
        self.reopen()

    @rule(rows=ROWS)
    def add(self, rows):
        self.add_and_delete(rows, [])

    @rule(choices=st.lists(st.integers(0, 99)))
    def delete(self, choices):
        kdstore.update(self.path, delete=self.pop_model_ids(choices))

    @precondition(lambda self: self.is_keyed)
    @rule(choices=st.lists(st.integers(0, 99), max_size=3))
    def delete_keys(self, choices):
        keys = {id_: self.key_type(row[2]) for id_, row in self.model.items()}
        kdstore.update(self.path, delete_keys=[keys[id_] for id_ in self.pop_model_ids(choices)])

    @rule()
    def compact(self):
        kdstore.compact(self.path)

    @rule(rows=ROWS, choices=st.lists(st.integers(0, 99)))
    def add_and_delete(self, rows, choices):
        points, columns = make_arrays(rows, self.key_type)
        added = kdstore.update(self.path, add=points, columns=columns, delete=self.pop_model_ids(choices)).tolist()
        assert added == list(range(self.next_id, self.next_id + len(rows)))
        replaced = {row[2] for row in rows if self.is_keyed}
        self.model = {id_: row for id_, row in self.model.items() if row[2] not in replaced}
        self.model |= zip(added, rows)
        self.next_id += len(rows)

    @rule(name=st.text(max_size=1), op=st.sampled_from(["<", ">="]))
    def delete_where(self, name, op):
        kdstore.update(self.path, delete_where=[("name", op, name)])
        self.model = {id_: row for id_, row in self.model.items() if not meets_condition(row, op, name)}

    def pop_model_ids(self, choices):
        ids = sorted(self.model)
        deleted_ids = sorted({ids[choice % len(ids)] for choice in choices} if ids else ())
        for id_ in deleted_ids:
            del self.model[id_]
        return deleted_ids

    @rule(choice=st.integers(0, 99))
    def delete_an_unknown_id(self, choice):
        unknown = sorted(set(range(self.next_id + 1)) - set(self.model))
        with pytest.raises(KeyError):
            kdstore.update(self.path, delete=[*self.model, unknown[choice % len(unknown)]])

    @rule()
    def reopen(self):
        kdstore.verify(self.path)
        self.reader, self.reader_model = kdstore.open(self.path), dict(self.model)
        assert not self.reader.stale
        if self.blocks_updates:  # so it reads a copy
            copy = shutil.copyfile(self.path, self.path.with_name(f"{next(self.copies)}.h5"))
            self.reader = kdstore.open(copy)

    @rule(point=POINT, corner=POINT, k=st.integers(1, 8), radius=st.integers(0, 4), name=st.text(max_size=1))
    def search(self, point, corner, k, radius, name):
        for full_index, model in ((self.reader, self.reader_model), (kdstore.open(self.path), self.model)):
            points = np.zeros((self.next_id, 2))
            points[list(model)] = make_arrays(model.values())[0]
            matching_ids, subset_ids = (
                [id_ for id_, row in model.items() if meets_condition(row, ">=", name)],
                list(model)[::2],
            )
            views = [
                (full_index, model),
                (full_index.where("name", ">=", name), matching_ids),
                (full_index.subset(subset_ids), subset_ids),
            ]
            for index, ids in views:
                self.check_searches(index, points, np.isin(range(self.next_id), list(ids)), point, corner, k, radius)

    def check_searches(self, index, points, keep, point, corner, k, radius):
        table = oracle.compute_distances(points, [point], period=self.period, keep=keep)
        oracle.assert_same(index.query([point], k), oracle.find_nearest(table, k))
        oracle.assert_same(index.query_radius([point], radius), oracle.find_within_radius(table, radius))
        lo, hi = (point, corner) if self.period else np.sort([point, corner], axis=0)
        inside = oracle.find_in_box(points, lo, hi, period=self.period, keep=keep)
        oracle.assert_same([index.query_box(lo, hi)], [inside])
        table = np.where(keep[:, None], oracle.compute_distances(points, points, period=self.period, keep=keep), np.nan)
        oracle.assert_same(index.query_pairs(radius), oracle.find_pairs(table, radius, same=True))

    @invariant()
    def check_rows(self):
        with kdstore.open(self.path) as current:
            for index, model in ((current, self.model), (self.reader, self.reader_model)):
                points, keys = index.points(index.ids).tolist(), index.take(index.ids, "key")
                rows = zip(map(tuple, points), index.take(index.ids, "name"), map(int, keys))
                assert list(zip(index.ids.tolist(), rows)) == sorted(model.items())
                if self.is_keyed:
                    ids = dict.fromkeys(KEYS, kdstore.MISSING) | {row[2]: id_ for id_, row in model.items()}
                    assert index.find(map(self.key_type, ids)).tolist() == list(ids.values())
        assert self.blocks_updates or self.reader.stale or self.reader_model == self.model


@pytest.mark.parametrize(
    ("layout", "key_type"), [("file", None), ("file", str), ("folder", None), ("folder", int), ("folder", str)]
)
def test_updates_behave_as_a_dictionary(layout, key_type, monkeypatch):
    # So that a few rows make several segments and id files.
    constants = {"_TIER_RATIO": 1, "_SMALL_SEGMENT_ROWS": 2, "_MAX_DELETED_FRACTION": 0.6}
    constants |= {"_MAX_INLINE_TOMBSTONES": 0, "_MIN_INLINE_TOMBSTONES": 2}
    for name, value in constants.items():
        monkeypatch.setattr(merge_policy, name, value)
    run_state_machine_as_test(lambda: UpdateMachine(layout, key_type), settings=settings(stateful_step_count=15))
