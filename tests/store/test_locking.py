"""The write lock when locking fails, and when the writer forks."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from platforms import posix_only, requires_fork

import kdstore

each_layout = pytest.mark.parametrize("layout", ["file", "folder"])


def make_locking_fail(monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_error)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@posix_only
@each_layout
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EIO])
def test_updates_are_rejected_when_locking_fails(tmp_path, points, monkeypatch, layout, error_number):
    make_locking_fail(monkeypatch, error_number)
    path = tmp_path / "index"
    kdstore.build(path, points[:9], layout=layout).close()
    kdstore.build(path, points, layout=layout, overwrite=True).close()
    expected_files = read_files(tmp_path)
    for write in (
        lambda: kdstore.update(path, delete=[0]),
        lambda: kdstore.compact(path),
        lambda: kdstore.merge(path, [path, path], overwrite=True),
    ):
        with pytest.raises(OSError, match=r"cannot lock.*local disk") as caught:
            write()
        assert caught.value.errno == error_number
    assert read_files(tmp_path) == expected_files
    assert len(kdstore.open(path)) == len(points)


@posix_only
@each_layout
def test_only_one_of_two_builds_succeeds_when_locking_fails(tmp_path, points, monkeypatch, layout):
    make_locking_fail(monkeypatch, errno.ENOLCK)

    def iter_chunks():
        kdstore.build(tmp_path / "index", points[:9], layout=layout).close()
        yield points

    with pytest.raises((FileExistsError, kdstore.StaleIndexError)):
        kdstore.build(tmp_path / "index", iter_chunks(), layout=layout)
    kdstore.verify(tmp_path / "index")
    assert len(kdstore.open(tmp_path / "index")) == 9


@each_layout
def test_concurrent_updates_from_threads_are_all_stored(tmp_path, points, layout):
    kdstore.build(tmp_path / "index", points, layout=layout).close()
    with ThreadPoolExecutor(4) as pool:
        added_ids = pool.map(lambda _: kdstore.update(tmp_path / "index", add=points[:1]).item(), range(16))
        assert sorted(added_ids) == list(range(200, 216))
    assert len(kdstore.open(tmp_path / "index")) == 216


@requires_fork
@each_layout
def test_a_forked_worker_does_not_hold_the_lock_of_a_killed_writer(tmp_path, points, python, layout):
    kdstore.build(tmp_path / "index", points, layout=layout).close()
    output = python("""
        import os, signal, kdstore, numpy
        from kdstore.runtime import filesystem
        filesystem.open_unnamed_file = lambda *_: None
        read_end, write_end = os.pipe()

        def iter_chunks():
            yield numpy.zeros((1, 3))
            if os.fork() == 0:
                os.close(write_end)
                os.read(read_end, 1)  # the orphan lives until this script exits
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

        if (writer_id := os.fork()) == 0:
            kdstore.update("index", add=iter_chunks())
        print(os.waitstatus_to_exitcode(os.waitpid(writer_id, 0)[1]))
        signal.alarm(20)  # a hang becomes a failure
        kdstore.update("index", delete=[0])
    """)
    assert int(output) == -signal.SIGKILL
    assert len(kdstore.open(tmp_path / "index")) == 199
    assert not list(tmp_path.rglob(".kdstore-*"))


@requires_fork
@each_layout
def test_a_forked_child_that_exits_leaves_the_writers_lock_and_files(tmp_path, points, python, layout):
    kdstore.build(tmp_path / "index", points, layout=layout).close()
    output = python("""
        import os, pathlib, sys, kdstore, numpy
        from kdstore.runtime import filesystem

        def iter_chunks():
            yield numpy.zeros((1, 3))
            if (child_id := os.fork()) == 0:
                sys.exit()
            os.waitpid(child_id, 0)
            lock_paths = pathlib.Path().rglob("*.lock")
            print([filesystem.lock_file(os.open(path, os.O_RDWR), wait=False) for path in lock_paths])

        kdstore.update("index", add=iter_chunks())
    """)
    assert output == "[False]"
    assert len(kdstore.open(tmp_path / "index")) == 201
