"""The cost of a search, and an index or a cache that threads and processes share."""

import errno
import os
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from static_server import record_round_trips

import kdstore
from kdstore.runtime import filesystem
from kdstore.search import prefetch_planner
from kdstore.store.remote import cache

QUERIES = np.random.default_rng(2).random((24, 3))
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, or POSIX permissions")


def test_round_trips_of_the_first_query(server, monkeypatch):
    monkeypatch.setattr(prefetch_planner, "_TOP_RECORD_BYTES", 20_000)
    with record_round_trips() as round_trips:
        index = kdstore.open(server.get_url("towns.h5"))
        assert (round_trips, server.sent_bytes) == ([1], 16_384)
        result = index.query(QUERIES[0], 10)
        assert sum(round_trips) <= 4
        index.table(result.ids)
        assert sum(round_trips) <= 6
        round_trips.clear()
        index.query(QUERIES[1:], 10)
        assert len(round_trips) <= 4
    assert server.sent_bytes < 0.7 * index.describe()["bytes"]


def test_a_download_reports_and_fetches_each_byte_once(server, site):
    reports, size = [], (site / "towns.h5").stat().st_size
    kdstore.open(server.get_url("towns.h5"), progress=lambda *report: reports.append(report)).preload()
    stages, done, totals = zip(*reports)
    assert set(stages) == {"fetching"} and list(done) == sorted(set(done)) and done[-1] == totals[-1]
    assert len(server.requests) < 10 and size * 0.99 < server.sent_bytes <= size + 16_384


def test_threads_share_an_index(server, site, tmp_path):
    remote, local = kdstore.open(server.get_url("fleet"), cache=tmp_path), kdstore.open(site / "fleet")
    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(lambda query: remote.take(remote.query(query, 5).ids, "name").tolist(), QUERIES))
    assert names == local.take(local.query(QUERIES, 5).ids, "name").tolist()


@requires_posix
def test_forked_child_opens_new_connections(server, site, python):
    script = f"""
        import os, signal, kdstore
        remote, local = kdstore.open({server.get_url("towns.h5")!r}), kdstore.open({str(site / "towns.h5")!r})
        matches = lambda x: (remote.query(x, 5).ids == local.query(x, 5).ids).all()
        assert matches([0, 0, 0])
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if matches([1, 1, 1]) else 1)
        print(os.wait()[1], matches([1, 1, 1]))
    """
    assert python(script) == "0 True"


@requires_posix
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_open_works_in_a_child_forked_after_an_obstore_request(server, python, scheme):
    url, options = server.get_url("fleet"), {}
    if scheme == "s3":
        url = "s3://fleet"
        options = {"endpoint": server.get_url(""), "access_key_id": "dummy", "secret_access_key": "dummy"}
    script = f"""
        import os, signal, kdstore, obstore.store
        store = obstore.store.HTTPStore({server.get_url("")!r}, client_options={{"allow_http": True}})
        store.get_range("towns.h5", start=0, end=8)
        if os.fork() == 0:
            signal.alarm(20)
            print(len(kdstore.open({url!r}, storage_options={options!r})), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(script).split() == [str(len(kdstore.open(server.directory / "fleet"))), "0"]


def test_local_index_imports_no_remote_module(site, python):
    script = f"""
        import sys, kdstore
        kdstore.open({str(site / "fleet")!r}).query([0, 0, 0])
        words = "remote", "prefetch_planner", "urllib3"
        print([name for name in sys.modules if any(word in name for word in words)])
    """
    assert python(script) == "[]"


def test_missing_extra_is_named(server, python):
    script = f"""
        import sys, kdstore
        sys.modules["urllib3"] = None
        try:
            kdstore.open({server.get_url("towns.h5")!r})
        except ImportError as error:
            print(error)
    """
    assert "[remote]" in python(script)


def query_names(url, cache_directory, **options):
    index = kdstore.open(url, cache=cache_directory, **options)
    return index.table(index.query(QUERIES[:4], 5).ids, "name")


def test_cache_serves_every_block_but_the_first(server, tmp_path):
    expected = query_names(server.get_url("towns.h5?signature=1"), cache_directory := tmp_path / "new")
    server.reset()
    assert query_names(server.get_url("towns.h5?signature=2"), cache_directory) == expected
    assert len(server.requests) == 1
    if sys.platform != "win32":
        assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, *cache_directory.iterdir())] == [
            0o700,
            0o600,
        ]


def test_processes_fill_one_cache_at_once(server, tmp_path):
    script = (
        "import sys, kdstore; index = kdstore.open(sys.argv[1], cache=sys.argv[2]);"
        f"[index.table(index.query(x, 5).ids, 'name') for x in {QUERIES[:4].tolist()}]"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, server.get_url("towns.h5"), tmp_path]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    server.reset()
    subprocess.run(command, check=True)
    assert len(server.requests) == 1


def test_cache_distinguishes_builds(empty_server, tmp_path, rng):
    for _ in range(2):
        points = rng.random((5000, 3))
        kdstore.build(empty_server.directory / "a.h5", points, overwrite=True).close()
        np.testing.assert_equal(kdstore.open(empty_server.get_url("a.h5"), cache=tmp_path).points(range(5000)), points)


def test_cache_respects_cache_size_while_in_use(server, tmp_path):
    url = server.get_url("towns.h5")
    index = kdstore.open(url, cache=tmp_path)
    expected = index.query(QUERIES, 5)
    for size in (1_000_000, 100_000):
        kdstore.open(url, cache=tmp_path, cache_size=size).preload()
        assert size / 2 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= size
    np.testing.assert_equal(index.query(QUERIES, 5), expected)


def test_corrupt_cache_is_ignored(server, tmp_path):
    expected = query_names(url := server.get_url("towns.h5"), tmp_path)
    with sqlite3.connect(tmp_path / cache.DATABASE_NAME) as database:
        database.execute("UPDATE blocks SET content = zeroblob(16384)")
    database.close()
    assert query_names(url, tmp_path) == expected
    (tmp_path / cache.DATABASE_NAME).write_bytes(b"not a database" * 1000)
    with pytest.warns(UserWarning, match="was skipped"):
        assert query_names(url, tmp_path) == expected
    server.reset()
    assert query_names(url, tmp_path) == expected and len(server.requests) == 1


def test_cache_recovers_from_a_kill_during_a_write(server, tmp_path):
    expected = query_names(url := server.get_url("towns.h5"), tmp_path)
    script = (
        "import os, sqlite3, sys; database = sqlite3.connect(sys.argv[1]);"
        "database.execute('PRAGMA cache_size = 1');"
        "database.execute('UPDATE blocks SET content = zeroblob(16384)'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / cache.DATABASE_NAME]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 2  # with the journal
    server.reset()
    assert query_names(url, tmp_path) == expected and len(server.requests) == 1


def test_a_full_disk(server, tmp_path, monkeypatch):
    expected, connect = query_names(url := server.get_url("towns.h5"), None), sqlite3.connect

    def connect_with_size_limit(*arguments, **options):
        (database := connect(*arguments, **options)).execute("PRAGMA max_page_count = 8")
        return database

    def fail_write(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    with pytest.warns(UserWarning, match="full"):
        assert query_names(url, tmp_path) == expected
    index = kdstore.open(url)
    monkeypatch.setattr(filesystem, "write_at", fail_write)
    with pytest.raises(OSError, match="TMPDIR"):
        index.query(QUERIES)


@requires_posix
def test_cache_writable_by_other_users_is_rejected(server, tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        kdstore.open(server.get_url("towns.h5"), cache=tmp_path)
