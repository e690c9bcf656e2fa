"""Responses that real servers give: whole files, redirects, Retry-After and unusual headers."""

import asyncio
import email.utils
import itertools
import threading
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import tornado.httpserver
import tornado.netutil
import tornado.web
from static_server import StaticServer

import kdstore
from kdstore.store import manifest
from kdstore.store.remote import range_reader

SECRET = "s3cr3t"
SECRET_OPTIONS = {"client_options": {"default_headers": {"X-Api-Key": SECRET, "Cookie": SECRET}}}


def add_secrets(url):
    return url.replace("//", f"//ann:{SECRET}@") + f"?sig={SECRET}"


def has_secret(request):
    headers = request.headers
    return SECRET in request.target + str(headers) or "Authorization" in headers or "Referer" in headers


@pytest.fixture
def tornado_url(tmp_path):
    (listener,), loop = tornado.netutil.bind_sockets(0, "127.0.0.1"), asyncio.new_event_loop()
    application = tornado.web.Application([("/(.*)", tornado.web.StaticFileHandler, {"path": tmp_path})])
    server = tornado.httpserver.HTTPServer(application)
    loop.call_soon(server.add_socket, listener)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop.call_soon_threadsafe(server.stop)
    asyncio.run_coroutine_threadsafe(server.close_all_connections(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize(("layout", "point_count"), [("file", 3), ("file", 9000), ("folder", 9000)])
def test_status_200_is_accepted_for_a_range_that_covers_the_file(tornado_url, tmp_path, rng, layout, point_count):
    points = rng.random((point_count, 2))
    kdstore.build(tmp_path / "index", points, layout=layout).close()
    kdstore.update(tmp_path / "index", delete=[0])
    index = kdstore.open(f"{tornado_url}/index")
    np.testing.assert_equal(index.query(points[:3], 2), kdstore.open(tmp_path / "index").query(points[:3], 2))
    assert not index.stale


@pytest.mark.parametrize("status", [400, 405, 406, 422, 500, 501])
@pytest.mark.parametrize(("name", "layout"), [("index", "file"), ("index.v2", "folder")])
def test_an_error_for_the_wrong_layout_is_ignored(empty_server, status, name, layout):
    kdstore.build(empty_server.directory / name, [[0.0], [1.0]], layout=layout).close()
    empty_server.fault = lambda target: None if (empty_server.directory / target[1:]).is_file() else status
    assert len(kdstore.open(empty_server.get_url(name))) == 2


def test_a_missing_file_is_reported_despite_an_error_for_the_wrong_layout(server):
    server.fault = lambda target: 400 if target.endswith(manifest.FILE_NAME) else None
    with pytest.raises(FileNotFoundError, match="404"):
        kdstore.open(server.get_url("absent.h5"))


def test_a_chunked_response_is_read(server, assert_matches_local):
    server.fault = lambda target: "chunked"
    assert_matches_local(kdstore.open(server.get_url("towns.h5")))


@pytest.mark.parametrize("header", ["Content-Disposition", "ETag", "Last-Modified"])
def test_a_non_ascii_header_is_ignored(server, assert_matches_local, header):
    server.extra_headers = {header: 'attachment; filename="Århus.h5"'.encode().decode("latin-1")}
    assert_matches_local(kdstore.open(server.get_url("towns.h5")))


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"Content-Range": "bytes 0-9/*"}, "Content-Range"),
        ({"Content-Range": "bytes 5-9/10"}, "Content-Range"),
        ({"Content-Encoding": "gzip"}, "compresses"),
    ],
)
def test_an_unusable_partial_response_is_rejected(server, headers, message):
    server.fault = lambda target: (206, headers)
    with pytest.raises(OSError, match=message):
        kdstore.open(server.get_url("towns.h5"))


@pytest.mark.parametrize("layout", ["file", "folder"])
def test_a_file_url_may_have_spaces(tmp_path, layout):
    kdstore.build(path := tmp_path / "my índex", [[0.0], [1.0]], layout=layout).close()
    for url in (path.as_uri(), f"file://{path.as_posix()}", path.as_uri().replace("file", "FILE", 1)):
        assert kdstore.open(url).query([0.9]).ids.tolist() == [1]


@pytest.fixture
def delays(monkeypatch):
    """Records the seconds of each delay between attempts, and skips the delay."""
    recorded = []

    class RecordingEvent(threading.Event):
        def wait(self, timeout=None):
            recorded.append(timeout)
            return False

    monkeypatch.setattr(range_reader, "threading", mock.Mock(wraps=threading, Event=RecordingEvent))
    return recorded


@pytest.mark.parametrize(("status", "is_date"), [(429, False), (503, True)])
def test_retry_after_sets_the_delay(server, delays, monkeypatch, status, is_date):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    value = email.utils.formatdate(time.time() + 5, usegmt=True) if is_date else "5"
    server.fault = lambda target: None if delays else (status, {"Retry-After": value})
    assert len(kdstore.open(server.get_url("towns.h5"))) == 60_000
    assert delays == [pytest.approx(5, abs=0.01)]


def test_retry_after_is_limited_by_max_backoff(server, delays):
    server.fault = lambda target: None if delays else (429, {"Retry-After": "3600"})
    with pytest.raises(OSError, match=r"Retry-After of 3,600 s, but max_backoff .* is 60 s"):
        kdstore.open(server.get_url("towns.h5"))
    options = {"retry_config": {"backoff": {"max_backoff": timedelta(hours=1)}}}
    assert len(kdstore.open(server.get_url("towns.h5"), storage_options=options)) == 60_000


def test_retry_config_sets_the_backoff(server, delays):
    server.fault = lambda target: (503, {"Retry-After": "invalid"})
    retry_config = {"max_retries": 9, "retry_timeout": "1min 20s", "backoff": {"init_backoff": 2, "base": 5}}
    retry_config["backoff"]["max_backoff"] = "1h"
    with pytest.raises(OSError, match="4 attempt"):
        kdstore.open(server.get_url("towns.h5"), storage_options={"retry_config": retry_config})
    assert all(limit / 2 <= delay <= limit for delay, limit in zip(delays, (2, 10, 50), strict=True))


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_secrets_do_not_cross_origins(server, site, assert_matches_local, status):
    with StaticServer(site) as front:
        front.fault = lambda target: (status, {"Location": server.get_url("towns.h5")})
        assert_matches_local(kdstore.open(add_secrets(front.get_url("a.h5")), storage_options=SECRET_OPTIONS))
    assert [request.headers["X-Api-Key"] for request in front.requests] == [SECRET]
    assert not any(map(has_secret, server.requests))


def test_secrets_stay_removed_when_a_redirect_returns_to_the_origin(server, site, assert_matches_local):
    with StaticServer(site) as other:
        server.fault = lambda target: other.get_url("b.h5") if target.startswith("/a.h5") else None
        other.fault = lambda target: server.get_url("towns.h5")
        assert_matches_local(kdstore.open(add_secrets(server.get_url("a.h5")), storage_options=SECRET_OPTIONS))
    assert not any(map(has_secret, other.requests + server.requests[1:]))


def test_headers_follow_a_redirect_within_the_origin(empty_server):
    kdstore.build(empty_server.directory / "Å b.h5", [[0.0]]).close()
    location = "./Å b.h5".encode().decode("latin-1")
    empty_server.fault = lambda target: location if target.startswith("/a.h5") else None
    assert len(kdstore.open(add_secrets(empty_server.get_url("a.h5")), storage_options=SECRET_OPTIONS)) == 1
    assert all(request.headers["X-Api-Key"] == SECRET for request in empty_server.requests)


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_a_redirect_is_reused_until_it_expires(server, site, assert_matches_local, name):
    with StaticServer(site) as front:
        front.fault = lambda target: server.get_url(f"{target[1:]}?token=1")
        assert_matches_local(index := kdstore.open(front.get_url(name)), name)
        assert len(front.requests) == len({request.target for request in server.requests})
        front.fault = lambda target: server.get_url(f"{target[1:]}?token=2")
        server.fault = lambda target: 403 if target.endswith("1") else None
        index.preload()
        assert server.requests[-1].target.endswith("token=2")


def test_stale_follows_the_current_redirect(empty_server, site):
    for version in (1, 2):
        kdstore.build(empty_server.directory / f"v{version}.h5", [[0.0]]).close()
    with StaticServer(site) as front:
        front.fault = lambda target: empty_server.get_url("v1.h5")
        assert not (index := kdstore.open(front.get_url("latest.h5"))).stale
        front.fault = lambda target: empty_server.get_url("v2.h5")
        assert index.stale


@pytest.mark.parametrize(("location", "message"), [("/a.h5", "more than 10"), ("file:///a.h5", "not http")])
def test_an_invalid_redirect_is_rejected(server, location, message):
    server.fault = lambda target: location
    with pytest.raises(OSError, match=message):
        kdstore.open(server.get_url("a.h5"))


def test_timeout_applies_before_a_longer_read_timeout(server):
    server.fault = lambda target: "hang"
    options = {"client_options": {"timeout": 0.1, "read_timeout": "1h"}, "retry_config": {"max_retries": 0}}
    with pytest.raises(TimeoutError):
        kdstore.open(server.get_url("towns.h5"), storage_options=options)


def test_connections_are_reused(server, monkeypatch):
    connection_count, process_request = itertools.count(), server.process_request
    monkeypatch.setattr(server, "process_request", lambda *args: (next(connection_count), process_request(*args)))
    server.fault = lambda target: "/towns.h5" if target == "/a" else 404 if target.startswith("/a/") else None
    assert not kdstore.open(server.get_url("a")).stale
    assert (len(server.requests), next(connection_count)) == (5, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_options": {"http2_only": True}}, "'http2_only' is not an option"),
        ({"client_options": {"read_timeout": "soon"}}, "read_timeout must be"),
        ({"client_options": {"allow_http": "perhaps"}}, "allow_http must be"),
        ({"retry_config": {"retries": 1}}, "'retries' is not an option"),
        ({"credential_provider": dict}, "'credential_provider' is not an option"),
    ],
)
def test_an_unsupported_option_is_rejected(server, options, message):
    with pytest.raises(ValueError, match=message):
        kdstore.open(server.get_url("towns.h5"), storage_options=options)
    assert not server.requests


def test_a_malformed_header_is_not_quoted(server):
    options = {"client_options": {"default_headers": {"X-Api-Key": f"{SECRET}\n"}}}
    with pytest.raises(OSError, match="malformed") as caught:
        kdstore.open(server.get_url("towns.h5"), storage_options=options)
    assert SECRET not in str(caught.value)
