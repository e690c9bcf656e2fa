"""Whichever step of a write fails, the path holds the old index or the new one, and nothing else is left."""

import errno
import inspect
import itertools
import multiprocessing
import os
import signal
import tempfile
import traceback

import numpy as np
import pytest
from platforms import posix_only

import kdstore
from kdstore.loader import bucket_partitioner
from kdstore.runtime import filesystem

pytestmark = posix_only

STEPS = [(os, name) for name in ("pwrite", "preadv", "posix_fallocate", "fchmod", "fsync", "link", "replace")]
STEPS += [(tempfile, "TemporaryFile")]
SPILL_BUDGET = "1MiB"


def make_rows(size):
    return np.random.default_rng(0).random((size, 3)), {"name": np.arange(size).astype(str).astype("T")}


SMALL, LARGE = make_rows(100), make_rows(25_000)


def build_index(path, data, **options):
    kdstore.build(path, data[0], columns=data[1], overwrite=True, **options).close()


# Each write, with the row count that it leaves in an index of SMALL.
WRITES = {
    "build in memory": (lambda path: build_index(path, make_rows(70)), 70),
    "spilled build": (lambda path: build_index(path, LARGE, memory=SPILL_BUDGET, workers=1), 25_000),
    "update": (lambda path: kdstore.update(path, add=SMALL[0], columns=SMALL[1], delete=[1]), 199),
    "merge": (lambda path: kdstore.merge(path, [path, path], overwrite=True).close(), 200),
    "save": (lambda path: kdstore.build(None, SMALL[0][:70]).save(path, overwrite=True), 70),
}


@pytest.fixture
def path(tmp_path):
    build_index(tmp_path / "index.h5", SMALL)
    return tmp_path / "index.h5"


@pytest.fixture(params=["unnamed file", "named file"])
def temporary_file_mode(request, monkeypatch):
    if request.param == "named file":
        monkeypatch.setattr(filesystem, "open_unnamed_file", lambda directory, mode: None)


def patch_step(patch, step_index, action):
    """Run `action` before step `step_index`. Return a list that collects the names of the steps.

    A step is a system call from a call stack that has not been seen before.
    """
    calls, stacks = [], set()

    def wrap_call(name, function):
        def call_with_hook(*arguments, **options):
            stack = tuple((id(frame.f_code), line) for frame, line in traceback.walk_stack(inspect.currentframe()))
            if stack not in stacks:
                stacks.add(stack)
                calls.append(name)
                if len(calls) == step_index + 1:
                    action()
            return function(*arguments, **options)

        return call_with_hook

    for module, name in STEPS:
        patch.setattr(module, name, wrap_call(name, getattr(module, name)))
    return calls


def verify_and_count_rows(path):
    kdstore.verify(path)
    with kdstore.open(path) as index:
        return len(index)


def fail_each_step(path, write, error):
    (write, new_size), old = WRITES[write], path.read_bytes()

    def fail():
        raise error.with_traceback(None)

    for step in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            calls = patch_step(patch, step, fail)
            try:
                write(path)
            except type(error) as caught:
                assert caught is error
            else:
                assert len(calls) == step, f"the failure of {calls[step]} was swallowed"
                break
        assert os.listdir(path.parent) == [path.name], calls[step]
        if path.read_bytes() != old:
            assert "replace" in calls[:step]
            assert verify_and_count_rows(path) == new_size
            path.write_bytes(old)
    assert verify_and_count_rows(path) == new_size
    return calls


@pytest.mark.parametrize("write", ["build in memory", "update", "merge", "save"])
def test_failure_at_any_step_leaves_a_valid_index(path, write, temporary_file_mode):
    calls = fail_each_step(path, write, OSError(errno.ENOSPC, "No space left on device"))
    commit_step = calls.index("replace")
    assert "fsync" in calls[len(calls) - calls[::-1].index("pwrite") : commit_step]
    assert "fsync" in calls[commit_step:]


def test_failure_at_any_step_of_a_spilled_build_leaves_a_valid_index(path, monkeypatch):
    calls, list_chunks = [], bucket_partitioner.BucketPartitioner.list_chunks
    monkeypatch.setattr(
        bucket_partitioner.BucketPartitioner,
        "list_chunks",
        lambda *arguments: calls.append(1) or list_chunks(*arguments),
    )
    fail_each_step(path, "spilled build", OSError(errno.ENOSPC, "No space left on device"))
    assert calls


def test_interrupt_at_any_step_leaves_a_valid_index(path, temporary_file_mode):
    assert fail_each_step(path, "update", KeyboardInterrupt())


def test_failing_input_leaves_no_file(tmp_path, temporary_file_mode):
    def iter_chunks():
        yield LARGE
        raise ConnectionError

    with pytest.raises(ConnectionError):
        kdstore.build(tmp_path / "index.h5", iter_chunks(), memory=SPILL_BUDGET)
    assert os.listdir(tmp_path) == []


def test_short_writes_are_completed(path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:100], offset))
    WRITES["update"][0](path)
    assert verify_and_count_rows(path) == 199


def run_in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("write", WRITES)
def test_file_size_limit_raises_os_error(path, write):
    def run_child():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match="too large"):
            WRITES[write][0](path)

    assert run_in_fork(run_child) == 0
    assert verify_and_count_rows(path) == 100
    assert os.listdir(path.parent) == [path.name]


def test_kill_at_any_step_leaves_a_valid_index_and_bounded_temporary_files(path, temporary_file_mode):
    write, new_size = WRITES["build in memory"]
    for step in itertools.count():

        def run_child(step=step):
            patch_step(pytest.MonkeyPatch(), step, lambda: signal.raise_signal(signal.SIGKILL))
            write(path)

        if (code := run_in_fork(run_child)) == 0:
            break
        assert code == -signal.SIGKILL
        assert verify_and_count_rows(path) in (100, new_size)
        assert len(os.listdir(path.parent)) <= 3  # one temporary file, and the lock
    assert step > 10
    assert os.listdir(path.parent) == [path.name]


def test_temporary_file_of_a_running_build_is_not_removed(path, temporary_file_mode):
    def iter_chunks():
        yield SMALL[0]
        build_index(path, make_rows(70))
        yield SMALL[0]

    kdstore.build(path, iter_chunks(), overwrite=True).close()
    assert verify_and_count_rows(path) == 200


def test_writing_and_reading_work_without_the_optional_system_calls(path, monkeypatch):
    for name in ("pwrite", "preadv", "posix_fallocate", "posix_fadvise", "fchown", "fchmod"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(filesystem, "_IS_LINUX", False)
    WRITES["spilled build"][0](path)
    kdstore.update(path, delete=[0])
    assert verify_and_count_rows(path) == 24_999
    with kdstore.open(path) as index:
        assert index.query(LARGE[0][7]).ids.tolist() == [7]
    assert os.listdir(path.parent) == [path.name]
