"""Locks, resource limits, and file systems that lack a feature or fail."""

import errno
import multiprocessing
import os
import stat
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from platforms import posix_only

import kdstore
from kdstore.runtime import filesystem, resources, threads


def make_failing_call(error_number, should_fail=lambda descriptor: True, original_call=None):
    def call_or_fail(descriptor, *arguments):
        if should_fail(descriptor):
            raise OSError(error_number, os.strerror(error_number))
        return original_call(descriptor, *arguments)

    return call_or_fail


def is_directory(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def assert_updated_once(path):
    assert len(kdstore.open(path)) == 199
    assert os.listdir(path.parent) == [path.name]


@posix_only
@pytest.mark.parametrize("locked_path", [".", "index.h5"])
def test_user_lock_does_not_block_an_update(path, python, locked_path):
    python(f"""
        import fcntl, os, signal, kdstore
        fcntl.flock(os.open({locked_path!r}, os.O_RDONLY), fcntl.LOCK_EX)
        signal.alarm(30)  # a hang becomes a failure
        kdstore.update("index.h5", delete=[0])
    """)
    assert_updated_once(path)


def test_an_update_checks_and_renames_under_the_lock_of_a_regular_file(path, monkeypatch):
    replace, is_locked = os.replace, []

    def record_lock_and_replace(*names):
        for lock in path.parent.glob("*.lock"):
            with lock.open("rb") as file:
                is_locked.append(lock.is_file() and not filesystem.lock_file(file.fileno(), wait=False))
        replace(*names)

    monkeypatch.setattr(os, "replace", record_lock_and_replace)
    kdstore.update(path, delete=[0])
    assert is_locked == [True]
    assert_updated_once(path)


INCREMENT_SCRIPT = """
import pathlib
from kdstore.store import file_lock
counter = pathlib.Path(directory, "counter")
for _ in range(100):
    with file_lock.hold_lock(counter.with_name("lock")):
        counter.write_text(str(int(counter.read_text()) + 1))
"""


def test_lock_excludes_processes_and_threads_and_is_removed(tmp_path):
    (tmp_path / "counter").write_text("0")
    script = f"directory = {str(tmp_path)!r}{INCREMENT_SCRIPT}"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(exec, ["import kdstore.store.file_lock"] * 4))  # so that they start together
        futures = [pool.submit(exec, script) for _ in range(2)]
        (thread := threading.Thread(target=exec, args=(script, {}))).start()
        exec(script, {})
        thread.join()
        assert [future.exception() for future in futures] == [None, None]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"counter": "400"}


def test_next_write_removes_the_files_of_a_killed_writer(path, python):
    python("""
        import os, kdstore
        os.replace = lambda *names: os._exit(0)
        kdstore.update("index.h5", delete=[1, 2])
    """)
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".draft", ".h5", ".lock"]
    kdstore.update(path, delete=[0])
    assert_updated_once(path)


@posix_only
@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.EOPNOTSUPP, errno.EBADF])
def test_unsupported_directory_fsync_is_ignored(path, monkeypatch, error_number):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "fsync", make_failing_call(error_number, is_directory, os.fsync))
    kdstore.update(path, delete=[0])
    assert_updated_once(path)


@posix_only
def test_fsync_error_after_commit_warns_against_retrying(path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "fsync", make_failing_call(errno.EIO, is_directory, os.fsync))
    with pytest.raises(OSError, match="do not repeat"):
        kdstore.update(path, delete=[0])
    assert_updated_once(path)


@posix_only
@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EOPNOTSUPP])
def test_unsupported_fchmod_keeps_the_file_private(path, monkeypatch, error_number):
    path.chmod(0o600)
    monkeypatch.setattr(os, "fchmod", make_failing_call(error_number))
    kdstore.update(path, delete=[0])
    assert_updated_once(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix_only
@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_uses_full_fsync(path, monkeypatch, is_supported):
    import fcntl

    flushed = []

    def mock_fcntl(descriptor, command):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not on this file system")
        flushed.append((command, is_directory(descriptor)))
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", mock_fcntl)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(("fsync", is_directory(descriptor))))
    kdstore.update(path, delete=[0])
    method = "full" if is_supported else "fsync"
    assert flushed == [(method, False), (method, True)]


@posix_only
def test_thousands_of_files_are_searched_and_merged_with_few_descriptors(path, points, python):
    output = python(f"""
        import resource, kdstore
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        indexes = [kdstore.open("index.h5") for _ in range(2000)]
        print(*{{index.query({points[7].tolist()}).ids[0] for index in indexes[::20]}})
        print(len(kdstore.merge("merged.h5", ["index.h5"] * 365)))
        kdstore.verify("merged.h5")
    """)
    assert output.split() == ["7", "73000"]


def mock_cgroups(directory, monkeypatch, groups, files):
    for name, text in {"cgroup": groups, **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_IS_LINUX", True)
    monkeypatch.setattr(resources, "_PROCESS_CGROUP_PATH", str(directory / "cgroup"))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", str(directory))


@pytest.mark.parametrize(
    ("groups", "files", "expected_cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/container", {"pod/cpu.max": "250000 100000", "pod/container/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_cpu_quota_limits_the_thread_count(tmp_path, monkeypatch, groups, files, expected_cores):
    mock_cgroups(tmp_path, monkeypatch, groups, files)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "_read_cpu_quotas", resources._read_cpu_quotas.__wrapped__)
    assert threads.resolve_thread_count(-1) == expected_cores
    assert threads.resolve_thread_count(5) == 5


@posix_only
@pytest.mark.parametrize(
    ("groups", "files", "expected_bytes"),
    [
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 50\nfile 900\nshmem 800"}, 150),
        ("0::/", {"memory.max": "max", "memory.high": "400", "memory.stat": "anon 50\nshmem 0"}, 350),
        ("0::/pod/container", {"pod/memory.high": "400", "pod/memory.stat": "anon 500\nshmem 0"}, 0),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 50\ntotal_shmem 800"},
            150,
        ),
    ],
)
def test_available_memory_counts_shared_memory_and_the_soft_limit(tmp_path, monkeypatch, groups, files, expected_bytes):
    mock_cgroups(tmp_path, monkeypatch, groups, files)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(data=0, vms=0))
    assert resources.get_available_memory() == expected_bytes
