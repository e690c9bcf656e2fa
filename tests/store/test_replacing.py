"""The effect of replacing an index on its readers, its permissions and its directory."""

import gc
import os
import pickle
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from platforms import requires_permission_bits, requires_replacing_open_files, requires_symlinks, windows_only

import kdstore
from kdstore.store import memory_map

REPLACEMENTS = {
    "build": lambda path: kdstore.build(path, np.zeros((3, 3)), overwrite=True).close(),
    "save": lambda path: kdstore.build(None, np.zeros((3, 3))).save(path, overwrite=True),
    "update": lambda path: kdstore.update(path, delete=np.arange(3, 200)),
    "merge": lambda path: kdstore.merge(path, [kdstore.build(None, np.zeros((3, 3)))], overwrite=True).close(),
}
each_replacement = pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=list(REPLACEMENTS))

CALLS = {
    "query": lambda index: index.query([0.5, 0.5, 0.5]),
    "query_radius": lambda index: index.query_radius([0.5, 0.5, 0.5], 0.2),
    "count_radius": lambda index: index.count_radius([0.5, 0.5, 0.5], 0.2),
    "query_box": lambda index: index.query_box([0, 0, 0], [1, 1, 1]),
    "count_box": lambda index: index.count_box([0, 0, 0], [1, 1, 1]),
    "iter_nearest": lambda index: next(index.iter_nearest([0.5, 0.5, 0.5])),
    "query_self": lambda index: index.query_self(),
    "query_pairs": lambda index: index.query_pairs(0.01),
    "count_pairs": lambda index: index.count_pairs(0.01),
    "as_other": lambda index: kdstore.build(None, np.zeros((1, 3))).query_pairs(0.5, index),
    "where": lambda index: index.where("rank", ">", 3).query([0.5, 0.5, 0.5]),
    "subset": lambda index: index.subset([1, 2]).query([0.5, 0.5, 0.5]),
    "points": lambda index: index.points([1]),
    "take": lambda index: index.take([1], "name"),
    "table": lambda index: index.table([1], ["name"]),
    "classify": lambda index: index.classify([0.5, 0.5, 0.5], "name"),
    "explain": lambda index: index.explain([0.5, 0.5, 0.5]),
    "nodes": lambda index: index.nodes(1),
    "ids": lambda index: index.ids,
    "preload": lambda index: index.preload(),
    "save": lambda index: index.save(f"{index.path}.copy"),
}


@pytest.fixture
def disabled_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["with a descriptor", "without one"])
def descriptor_limit(request, monkeypatch):
    monkeypatch.setattr(memory_map, "_MAX_DESCRIPTORS", 0 if request.param == "without one" else 10**6)


@windows_only
@each_replacement
def test_replacement_blocked_by_a_reader_raises_and_leaves_no_file(path, points, replace):
    with kdstore.open(path) as old:
        with pytest.raises(PermissionError, match="close the index"):
            replace(path)
        assert not old.stale
        assert old.query(points[150]).ids.tolist() == [150]
    assert os.listdir(path.parent) == [path.name]
    replace(path)
    assert len(kdstore.open(path)) == 3


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="the maps cannot be listed")
@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_file_is_unmapped_without_the_garbage_collector(path, call, disabled_gc):
    with kdstore.open(path) as index:
        results = [call(index)]
    for replace in ("update", "merge", "build", "save"):
        results.append(REPLACEMENTS[replace](path))
    assert not [entry.path for entry in psutil.Process().memory_maps() if path.parent.name in entry.path]


@requires_replacing_open_files
@each_replacement
def test_reader_keeps_its_version_and_becomes_stale(path, points, replace, descriptor_limit):
    with kdstore.open(path) as old:
        assert not old.stale
        replace(path)
        assert old.stale
        assert old.query(points[150]).ids.tolist() == [150]
        assert old.take([150], "name").tolist() == ["né 150"]
    with kdstore.open(path) as new:
        assert (len(new), new.stale) == (3, False)
    assert os.listdir(path.parent) == [path.name]


@requires_replacing_open_files
def test_reader_works_after_its_file_is_removed(path, points, descriptor_limit):
    with kdstore.open(path) as index:
        path.unlink()
        assert index.stale
        assert index.query(points[5]).ids.tolist() == [5]


def test_a_pickle_of_a_replaced_index_raises_on_first_use(path):
    with kdstore.open(path) as index:
        pickled = pickle.dumps(index)
    REPLACEMENTS["build"](path)
    restored = pickle.loads(pickled)
    with pytest.raises(kdstore.StaleIndexError):
        restored.query([0, 0, 0])


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_a_file_copied_over_an_open_index_raises_at_the_next_call(path, call, descriptor_limit):
    with kdstore.open(path) as index:
        columns = {name: index.take(index.ids, name) for name in index.columns}
        other_path = path.with_name("other.h5")
        kdstore.build(other_path, 1 - index.points(index.ids), columns=columns, leaf_size=12).close()
        assert other_path.stat().st_size == path.stat().st_size
        with path.open("r+b") as file:
            file.write(other_path.read_bytes())
        assert index.stale
        with pytest.raises(kdstore.StaleIndexError):
            call(index)


@requires_replacing_open_files
@pytest.mark.parametrize("size_fraction", [0, 0.5, 0.9999])
def test_truncating_an_open_index_raises_at_the_next_call(path, size_fraction, descriptor_limit):
    with kdstore.open(path) as index:
        view = index.where("rank", ">", 3)
        neighbors = index.iter_nearest([0, 0, 0])
        next(neighbors)
        os.truncate(path, int(path.stat().st_size * size_fraction))
        assert index.stale
        for call in CALLS.values():
            for reader in (index, view):
                with pytest.raises(kdstore.StaleIndexError):
                    call(reader)
        with pytest.raises(kdstore.StaleIndexError):
            list(neighbors)


@requires_permission_bits
@each_replacement
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(path, replace, mode):
    path.chmod(mode)
    replace(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_read_only_index_is_not_updated(path):
    expected_content = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        kdstore.update(path, delete=[0])
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {path.name: expected_content}


@requires_permission_bits
def test_a_read_only_index_may_be_overwritten_and_stays_read_only(path):
    path.chmod(0o444)
    REPLACEMENTS["build"](path)
    assert (len(kdstore.open(path)), stat.S_IMODE(path.stat().st_mode)) == (3, 0o444)


@pytest.mark.parametrize("name", ["out.las", "OUT.CSV", "out.csv.gz", "out.parquet", "out.npy", "out.pkl"])
def test_an_index_is_not_written_under_the_name_of_another_format(path, points, name):
    target, index = path.with_name(name), kdstore.open(path)
    for write in (
        lambda: kdstore.build(target, points),
        lambda: kdstore.merge(target, [path]),
        lambda: index.save(target),
        lambda: index.subset([1]).save(target),
    ):
        with pytest.raises(ValueError, match=r"HDF5.*\.h5"):
            write()
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", ["out", "out.hdf5", "out.kd", "out.2024", "out.csv.h5"])
def test_an_index_may_have_any_other_name(tmp_path, points, name):
    assert len(kdstore.build(tmp_path / name, points)) == len(points)


@requires_permission_bits
def test_a_private_index_is_never_readable_while_it_is_rebuilt(path, points):
    path.chmod(0o600)
    modes = set()

    def record_modes(*_):
        modes.update(stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir() if file.stat().st_size)

    kdstore.build(path, points, overwrite=True, progress=record_modes).close()
    assert modes == {0o600}


@requires_permission_bits
def test_a_new_file_follows_the_umask(tmp_path, points):
    previous = os.umask(0o027)
    try:
        kdstore.build(tmp_path / "new.h5", points).close()
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "new.h5").stat().st_mode) == 0o640


@requires_symlinks
@each_replacement
def test_a_symbolic_link_keeps_pointing_at_the_index(path, tmp_path_factory, replace):
    link = tmp_path_factory.mktemp("links") / "current.h5"
    link.symlink_to(path)
    replace(link)
    assert link.readlink() == path
    with kdstore.open(path) as index:
        assert len(index) == 3


@requires_symlinks
def test_reader_is_stale_after_its_link_is_retargeted(path):
    link, other = path.with_name("current.h5"), path.with_name("other.h5")
    link.symlink_to(path)
    kdstore.build(other, np.zeros((3, 3))).close()
    with kdstore.open(link) as index:
        link.unlink()
        link.symlink_to(other)
        assert index.stale


def test_an_existing_file_is_preserved_without_overwrite(path, points):
    expected_content = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        kdstore.build(path, points)
    with pytest.raises(FileExistsError, match="overwrite"):
        kdstore.build(None, points).save(path)
    assert path.read_bytes() == expected_content


def test_a_file_that_appears_during_a_build_is_preserved(tmp_path, points):
    def iter_chunks():
        yield points
        (tmp_path / "new.h5").write_text("other content")
        yield points

    with pytest.raises(FileExistsError):
        kdstore.build(tmp_path / "new.h5", iter_chunks())
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"new.h5": "other content"}


def test_exactly_one_concurrent_build_succeeds(tmp_path, points):
    sizes = [10, 20, 30, 40]
    barrier = threading.Barrier(len(sizes))

    def build_index(size):
        barrier.wait()
        kdstore.build(tmp_path / "new.h5", points[:size]).close()

    with ThreadPoolExecutor(len(sizes)) as pool:
        errors = [future.exception() for future in [pool.submit(build_index, size) for size in sizes]]
    assert sum(isinstance(error, FileExistsError) for error in errors) == len(sizes) - 1
    with kdstore.open(tmp_path / "new.h5") as index:
        assert len(index) == sizes[errors.index(None)]
    assert os.listdir(tmp_path) == ["new.h5"]
