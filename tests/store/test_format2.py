"""Format 2's reference files and directories open, match a linear scan, and can be updated."""

import shutil

import numpy as np
import pytest
from store.test_format import CASES, REFERENCE, get_indexed_rows
from store.test_format1 import assert_matches_scan

import kdstore
from kdstore.store import manifest

DIRECTORY, KEYED = REFERENCE["REFERENCE_DIRECTORY"] / "format-2", REFERENCE["KEYED"]
ALL_CASES = {f"{name}.h5": case for name, case in CASES.items()} | {"sharded": REFERENCE["SHARDED"]}


@pytest.mark.parametrize("name", ALL_CASES)
def test_every_search_and_lookup_equals_a_scan(name):
    kdstore.verify(DIRECTORY / name)
    with kdstore.open(DIRECTORY / name) as index:
        assert index.describe()["format"] == 2
        assert_matches_scan(index, ALL_CASES[name], get_indexed_rows(ALL_CASES[name]))


@pytest.mark.parametrize("name", KEYED)
def test_update_preserves_keys_deletions_and_crs(name, tmp_path):
    case, keep, path = KEYED[name], get_indexed_rows(KEYED[name]), tmp_path / name
    if (DIRECTORY / name).is_dir():
        shutil.copytree(DIRECTORY / name, path, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(DIRECTORY / name, path)
    keys = case.columns[case.options["key"]].to_pylist()
    for deleted_id in (5, 7):
        kdstore.verify(path)
        with kdstore.open(path) as index:
            assert (index.crs, index.key) == (case.options.get("crs"), case.options["key"])
            assert index.find(keys).tolist() == np.where(keep, np.arange(len(keep)), kdstore.MISSING).tolist()
            np.testing.assert_array_equal(index.points(index.ids), case.points[keep])
            assert index.table(index.ids).to_pylist() == case.columns.filter(keep).to_pylist()
            assert index.query_box(*index.bounds).tolist() == np.flatnonzero(keep).tolist()
        kdstore.update(path, delete_keys=[keys[deleted_id]])
        keep[deleted_id] = False


def test_reference_directories_contain_every_entry_type():
    largest, _ = manifest.read_manifest(DIRECTORY / "updated").entries
    assert largest.id_files and largest.inline_deleted_ids
    assert [entry.is_shard for entry in manifest.read_manifest(DIRECTORY / "sharded").entries] == [True] * 3
