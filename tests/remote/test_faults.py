"""Servers that fail, deny access or change their files, and the redaction of errors."""

import _thread
import itertools
import pickle
import shutil
import socket
import traceback
from pathlib import Path

import numpy as np
import pytest
from static_server import StaticServer

import kdstore
from kdstore.runtime.paths import redact_url
from kdstore.store import manifest
from kdstore.store.remote import range_reader

QUERY, SECRET = [0.5, 0.5, 0.5], "s3cr3t"
SHORT_TIMEOUT_OPTIONS = {"client_options": {"read_timeout": "150ms"}, "retry_config": {"max_retries": 1}}


def add_secrets(url):
    return url.replace("//", f"//ann:{SECRET}@") + f"?signature={SECRET}%2F"


def assert_no_secret(caught):
    error = caught.value
    while error is not None:
        assert SECRET not in repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__


def build_index(path, seed, count=20_000, **options):
    kdstore.build(path, np.random.default_rng(seed).random((count, 3)), overwrite=True, **options).close()


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "truncated", "short body", "short range"])
def test_transient_fault_is_retried(server, site, fault):
    request_counter = itertools.count()
    server.fault = lambda target: fault if next(request_counter) in (0, 1, 3, 5, 6) else None
    actual = kdstore.open(server.get_url("towns.h5")).query(QUERY, 5)
    np.testing.assert_equal(actual, kdstore.open(site / "towns.h5").query(QUERY, 5))


@pytest.mark.parametrize(
    ("fault", "error_type", "message", "attempt_count"),
    [
        (429, OSError, "429 Too Many Requests", 5),
        (503, OSError, "503 Service Unavailable", 5),
        ("drop", ConnectionError, "dropped", 5),
        ("truncated", ConnectionError, "truncated", 5),
        ("short body", ConnectionError, "truncated", 5),
        ("short range", ConnectionError, "truncated", 5),
        (400, OSError, "400 Bad Request", 1),
        (401, PermissionError, "401 Unauthorized; check the credentials", 1),
        (403, PermissionError, "403 Forbidden; check the credentials", 1),
        (404, FileNotFoundError, "404 Not Found", 1),
        ("no ranges", OSError, "ignores range requests", 1),
    ],
)
def test_persistent_fault_is_named(server, fault, error_type, message, attempt_count):
    server.fault = lambda target: fault
    with pytest.raises(error_type, match=message) as caught:
        kdstore.open(add_secrets(server.get_url("towns.h5")))
    assert caught.value.filename == server.get_url("towns.h5")
    assert sum(request.target.startswith("/towns.h5?") for request in server.requests) == attempt_count
    assert_no_secret(caught)


def test_directory_on_a_server_that_ignores_ranges_is_rejected(server):
    server.fault = lambda target: "no ranges"
    with pytest.raises(OSError, match="ignores range requests"):
        kdstore.open(server.get_url("fleet"))


def test_hung_request_times_out(server):
    server.fault = lambda target: "hang"
    with pytest.raises(TimeoutError, match="2 attempt") as caught:
        kdstore.open(add_secrets(server.get_url("towns.h5")), storage_options=SHORT_TIMEOUT_OPTIONS)
    assert_no_secret(caught)


def test_connection_error_has_no_secret():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError) as caught:
            kdstore.open(add_secrets(f"http://127.0.0.1:{closed_socket.getsockname()[1]}/a.h5"))
    assert_no_secret(caught)


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_index_is_usable_after_an_error_and_ctrl_c(server, site, name):
    index, request_counter = kdstore.open(server.get_url(name)), itertools.count()
    for status, error_type in ((503, OSError), (403, PermissionError)):
        server.fault = lambda target, status=status: status
        with pytest.raises(error_type, match=str(status)):
            index.query(QUERY)
    server.fault = lambda target: (next(request_counter) or _thread.interrupt_main(), "hang")[1]
    with pytest.raises(KeyboardInterrupt):
        index.query(QUERY)
    server.fault = lambda target: None
    np.testing.assert_equal(index.query(QUERY, 5), kdstore.open(site / name).query(QUERY, 5))


def test_corrupt_response_is_fetched_again(server, site):
    index, request_counter = kdstore.open(server.get_url("towns.h5")), itertools.count()
    server.fault = lambda target: "bit flip" if next(request_counter) < 2 else None
    np.testing.assert_equal(index.query(QUERY, 5), kdstore.open(site / "towns.h5").query(QUERY, 5))


def test_corrupt_block_is_never_used(empty_server, tmp_path):
    build_index(path := empty_server.directory / "a.h5", 0)
    with kdstore.open(path) as local:
        point = local.points(local.query(QUERY).ids)[0]
    content = bytearray(path.read_bytes())
    content[content.rindex(point[0].tobytes())] ^= 1
    path.write_bytes(content)
    for call in (lambda url: kdstore.open(url, cache=tmp_path / "c").query(QUERY),) * 2 + (kdstore.verify,):
        with pytest.raises(kdstore.IndexFileError, match="damaged: the checksum fails") as caught:
            call(add_secrets(empty_server.get_url("a.h5")))
        assert not isinstance(caught.value, kdstore.StaleIndexError)
        assert_no_secret(caught)


@pytest.mark.parametrize("count", [20_000, 30_000, 100, None])  # the same length, longer, shorter, removed
def test_a_replaced_file_is_stale(empty_server, count):
    build_index(path := empty_server.directory / "a.h5", 0)
    index = kdstore.open(add_secrets(empty_server.get_url("a.h5")), pickle_secrets=True)
    expected, pickled = index.query([0, 0, 0], 3), pickle.dumps(index)
    assert not index.stale
    build_index(path, 1, count) if count else path.unlink()
    for call in (lambda: index.query([1, 1, 1]), index.preload, lambda: len(pickle.loads(pickled))):
        with pytest.raises(kdstore.StaleIndexError) as caught:
            call()
        assert_no_secret(caught)
    assert index.stale
    np.testing.assert_equal(index.query([0, 0, 0], 3), expected)


def test_directory_keeps_its_version_while_its_files_exist(empty_server):
    build_index(path := empty_server.directory / "a", 0, layout="folder")
    index, expected = kdstore.open(empty_server.get_url("a")), kdstore.open(path).query([0, 0, 0], 3)
    kdstore.update(path, delete=expected.ids)
    assert index.stale
    np.testing.assert_equal(index.query([0, 0, 0], 3), expected)
    kdstore.compact(path)
    with pytest.raises(kdstore.StaleIndexError):
        index.query([1, 1, 1])


def test_corrupt_or_missing_id_file_is_reported(empty_server, site):
    path = shutil.copytree(site / "fleet", empty_server.directory / "a", copy_function=shutil.copyfile)
    (ids,) = path.glob("*.ids")
    ids.write_bytes(bytes(ids.stat().st_size))
    with pytest.raises(kdstore.IndexFileError, match="fails its checksum"):
        kdstore.open(empty_server.get_url("a")).query(QUERY)
    ids.unlink()
    with pytest.raises(kdstore.IndexFileError, match="is missing"):
        kdstore.open(empty_server.get_url("a")).query(QUERY)


def test_manifest_cannot_name_a_file_outside_its_directory(empty_server):
    build_index(path := empty_server.directory / "a", 0, 100, layout="folder")
    header, (entry,) = manifest.read_manifest(path)
    (path / entry.name).rename(empty_server.directory / entry.name)
    (path / manifest.FILE_NAME).write_bytes(
        manifest.Manifest(header, [entry._replace(name=f"../{entry.name}")]).to_bytes()
    )
    with pytest.raises(kdstore.IndexFileError, match="in its own directory"):
        kdstore.open(empty_server.get_url("a"))
    assert [request.target for request in empty_server.requests] == [f"/a/{manifest.FILE_NAME}"]


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"x,y\n1,2\n", "not a kdstore index")])
def test_non_index_file_is_rejected(empty_server, content, message):
    (empty_server.directory / "a.h5").write_bytes(content)
    with pytest.raises(kdstore.IndexFileError, match=message):
        kdstore.open(empty_server.get_url("a.h5"))


def test_layout_is_detected_regardless_of_the_suffix(empty_server):
    build_index(empty_server.directory / "a file", 0, 10)
    build_index(empty_server.directory / "directory.v2", 0, 20, layout="folder")
    assert [len(kdstore.open(empty_server.get_url(name))) for name in ("a%20file", "directory.v2")] == [10, 20]


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_credentials_are_sent_and_never_displayed(server, tmp_path, name, caplog):
    caplog.set_level(0)
    options = {"client_options": {"default_headers": {"X-Token": SECRET}}}
    index = kdstore.open(
        add_secrets(server.get_url(name)), storage_options=options, cache=tmp_path, pickle_secrets=True
    )
    view = index.where("size", ">", 5)
    copy = pickle.loads(pickle.dumps(view))
    displayed = [repr(copy), copy.path, repr(index), repr(view), index.describe(), index.__reduce__(), caplog.text]
    np.testing.assert_equal(copy.query(QUERY, 3), view.query(QUERY, 3))
    assert SECRET not in str(displayed) + str([(file, file.read_bytes()) for file in tmp_path.iterdir()])
    assert (copy.path, copy.build_id) == (server.get_url(name), index.build_id)
    for target, headers, _ in server.requests:
        headers = {name.lower(): value for name, value in headers.items()}
        assert target.endswith(f"?signature={SECRET}%2F")
        assert (headers["authorization"], headers["x-token"]) == ("Basic YW5uOnMzY3IzdA==", SECRET)


def test_a_redirect_is_followed_without_the_password(server, site):
    with StaticServer(site) as front:
        front.fault = lambda target: server.get_url(f"towns.h5?token={SECRET}")
        index = kdstore.open(add_secrets(front.get_url("latest.h5")))
        np.testing.assert_equal(index.query(QUERY, 5), kdstore.open(site / "towns.h5").query(QUERY, 5))
        assert not any("authorization" in map(str.lower, request.headers) for request in server.requests)
        server.fault = lambda target: 403
        with pytest.raises(PermissionError) as caught:
            index.preload()
        assert_no_secret(caught)


@pytest.mark.parametrize(
    ("url", "displayed"),
    [
        ("https://host:8080/a@b/c.h5?to=x@y#z", "https://host:8080/a@b/c.h5"),
        ("https://ann:p@ss@host/c.h5", "https://host/c.h5"),
        ("https://ann:p/ss@host/c.h5?x", "https://host/c.h5"),
        ("https://ann:p#ss@host/c.h5", "https://host/c.h5"),
        ("https:/token@host/c.h5", "https:/host/c.h5"),
        ("http://[::1]:80/a@b.h5", "http://[::1]:80/a@b.h5"),
    ],
)
def test_redact_url(url, displayed):
    assert redact_url(url) == displayed


@pytest.mark.parametrize(
    ("url", "options"), [("gopher://127.0.0.1/a.h5", {}), ("http://127.0.0.1:1/a.h5", {"secret_key": SECRET})]
)
def test_invalid_scheme_or_option_is_rejected(url, options):
    with pytest.raises(ValueError, match="cannot be opened") as caught:
        kdstore.open(add_secrets(url), storage_options=options)
    assert_no_secret(caught)


def test_a_url_cannot_be_written(server):
    url, index = add_secrets(server.get_url("towns.h5")), kdstore.build(None, [[0.0]])
    for write in (
        lambda: kdstore.build(url, [[0.0]]),
        lambda: kdstore.update(url, delete=[0]),
        lambda: kdstore.compact(Path(url)),
        lambda: kdstore.merge(url, [index]),
        lambda: index.save(url),
    ):
        with pytest.raises(OSError, match="locally and upload") as caught:
            write()
        assert_no_secret(caught)
    assert not server.requests


def test_requests_in_flight_are_bounded(site, monkeypatch):
    monkeypatch.setattr(range_reader, "MAX_CONCURRENT_REQUESTS", 3)
    with StaticServer(site, latency=0.01) as server:
        kdstore.open(server.get_url("towns.h5")).query(np.random.default_rng(0).random((12, 3)))
    assert 1 < server.max_in_flight <= 3
