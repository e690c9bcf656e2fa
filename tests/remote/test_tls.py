"""TLS and proxies, against servers on 127.0.0.1 with a certificate authority made for the test."""

import contextlib
import http.server
import select
import socket
import ssl

import pytest
import trustme
from static_server import StaticServer

import kdstore

pytestmark = pytest.mark.usefixtures("clean_environment")
AUTHORITY = trustme.CA()
AUTHORITY_PEM = AUTHORITY.cert_pem.bytes()


def create_tls_context(host="127.0.0.1"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert(host).configure_cert(context)
    return context


def open_index(url, **client_options):
    return kdstore.open(url, storage_options={"client_options": client_options})


@pytest.fixture
def tls_server(site):
    with StaticServer(site, tls_context=create_tls_context()) as server:
        yield server


@pytest.mark.parametrize(
    "client_options",
    [
        {"root_certificate": AUTHORITY_PEM},
        {"root_certificate": AUTHORITY_PEM.decode()},
        {"allow_invalid_certificates": True},
    ],
)
def test_client_options_configure_trust(tls_server, assert_matches_local, client_options):
    assert_matches_local(open_index(tls_server.get_url("towns.h5"), **client_options))


def test_ssl_cert_file_configures_trust(tls_server, assert_matches_local, monkeypatch, tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert_matches_local(kdstore.open(tls_server.get_url("towns.h5")))


@pytest.mark.parametrize(("host", "pem"), [("127.0.0.1", None), ("other.invalid", AUTHORITY_PEM)])
def test_an_untrusted_certificate_is_rejected(site, host, pem):
    with StaticServer(site, tls_context=create_tls_context(host)) as server:
        with pytest.raises(OSError, match="certificate is not trusted"):
            open_index(server.get_url("towns.h5"), root_certificate=pem)
        assert not server.requests


def test_a_redirect_to_http_needs_allow_http_and_has_no_secrets(tls_server, server, assert_matches_local):
    tls_server.fault = lambda target: server.get_url("towns.h5")
    url = tls_server.get_url("a.h5?sig=s3cr3t").replace("//", "//ann:s3cr3t@")
    options = {"root_certificate": AUTHORITY_PEM, "default_headers": {"X-Api-Key": "s3cr3t"}}
    with pytest.raises(OSError, match="allow_http"):
        open_index(url, **options)
    assert not server.requests
    assert_matches_local(open_index(url, allow_http=True, **options))
    header_names = {name.lower() for request in server.requests for name in request.headers}
    assert header_names == {"host", "accept-encoding", "user-agent", "range"}


@pytest.mark.parametrize("source", ["proxy_url", "HTTP_PROXY", "all_proxy"])
def test_a_proxy_receives_http_requests(server, empty_server, assert_matches_local, monkeypatch, source):
    proxy_url = server.get_url("").replace("//", "//ann:p%40ss@")
    monkeypatch.setenv(source, proxy_url)
    options = {"proxy_url": proxy_url} if source == "proxy_url" else {}
    assert_matches_local(open_index(empty_server.get_url("towns.h5"), **options))
    assert {request.target for request in server.requests} == {empty_server.get_url("towns.h5")}
    assert server.requests[0].headers["Proxy-Authorization"] == "Basic YW5uOnBAc3M="


@pytest.mark.parametrize("excludes", ["127.0.0.1", "a.invalid, 127.0.0.0/8", "*"])
def test_an_excluded_host_bypasses_the_proxy(server, empty_server, monkeypatch, excludes):
    open_index(server.get_url("towns.h5"), proxy_url=empty_server.get_url(""), proxy_excludes=excludes)
    monkeypatch.setenv("HTTP_PROXY", empty_server.get_url(""))
    monkeypatch.setenv("NO_PROXY", excludes)
    kdstore.open(server.get_url("towns.h5"))
    assert (len(server.requests), empty_server.requests) == (2, [])


@pytest.mark.parametrize("is_tls_proxy", [False, True])
def test_a_proxy_tunnels_https_requests(tls_server, site, is_tls_proxy):
    tunnel_headers = []

    class TunnelHandler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            tunnel_headers.append(self.headers)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(tls_server.server_address) as upstream, contextlib.suppress(OSError):
                peers = {self.connection: upstream, upstream: self.connection}
                while content := (source := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                    peers[source].sendall(content)

    with StaticServer(site, tls_context=create_tls_context() if is_tls_proxy else None) as proxy:
        proxy.RequestHandlerClass = TunnelHandler
        options = {
            "proxy_url": proxy.get_url("").replace("//", "//ann:pass@"),
            "proxy_ca_certificate": AUTHORITY_PEM.decode(),
        }
        assert len(open_index(tls_server.get_url("towns.h5"), **options)) == 60_000
    assert "Proxy-Authorization" in tunnel_headers[0]
    assert "Proxy-Authorization" not in tls_server.requests[0].headers
