"""Connections through urllib3: TLS, proxies and timeouts. It follows no redirect and makes no retry."""

import contextlib
import contextvars
import ipaddress
import logging
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import urllib3

from .options import OptionError, get_flag, get_seconds

_is_logging_muted = contextvars.ContextVar("is_logging_muted", default=False)
for _logger_name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.response", "botocore.auth"):
    logging.getLogger(_logger_name).addFilter(lambda record: not _is_logging_muted.get())


@contextlib.contextmanager
def mute_logging() -> Iterator[None]:
    """Drop this thread's log records of requests, since they quote signatures and headers."""
    token = _is_logging_muted.set(True)
    try:
        yield
    finally:
        _is_logging_muted.reset(token)


class Transport:
    def __init__(self, client_options: Mapping[str, Any], max_connections: int) -> None:
        self._options, self._max_connections = client_options, max_connections
        self.total_timeout_seconds = get_seconds(client_options, "timeout", 600)
        self._timeout = urllib3.Timeout(
            total=self.total_timeout_seconds,  # urllib3 applies it only until the response's headers
            connect=get_seconds(client_options, "connect_timeout", 10),
            read=get_seconds(client_options, "read_timeout", 20),
        )
        self._verifies_certificates = not get_flag(client_options, "allow_invalid_certificates")
        self._proxies = urllib.request.getproxies_environment()
        if proxy_url := client_options.get("proxy_url"):
            self._proxies = {"all": proxy_url, "no": client_options.get("proxy_excludes", "")}
        self._managers: dict[tuple[str | None, str | None], urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def request(self, method: str, url: str, **arguments: Any) -> urllib3.BaseHTTPResponse:
        """As `urllib3.PoolManager.request`, which is also what google-auth calls."""
        parts = urllib3.util.parse_url(url)
        key = parts.scheme, self._select_proxy(parts)
        with self._lock:
            if key not in self._managers:
                self._managers[key] = self._create_manager(*key)
        return self._managers[key].request(method, url, redirect=False, retries=False, **arguments)

    def _select_proxy(self, url: urllib3.util.Url) -> str | None:
        host = (url.host or "").strip("[]")
        for pattern in self._proxies.get("no", "").split(","):
            with contextlib.suppress(ValueError):  # urllib matches names, but not CIDR blocks
                if ipaddress.ip_address(host) in ipaddress.ip_network(pattern.strip(), strict=False):
                    return None
        if urllib.request.proxy_bypass_environment(url.netloc, self._proxies):  # type: ignore[attr-defined]
            return None
        return self._proxies.get(url.scheme or "") or self._proxies.get("all")

    def _create_manager(self, scheme: str | None, proxy_url: str | None) -> urllib3.PoolManager:
        arguments: dict[str, Any] = {"maxsize": self._max_connections, "timeout": self._timeout}
        if scheme == "https":
            arguments["ssl_context"] = self._create_tls_context()
        if proxy_url is None:
            return urllib3.PoolManager(**arguments)
        proxy = urllib3.util.parse_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.scheme not in ("http", "https"):
            raise OptionError("proxy_url and the *_PROXY variables must start with http:// or https://")
        if proxy.scheme == "https":
            arguments["proxy_ssl_context"] = self._create_tls_context()
        if proxy.auth:
            arguments["proxy_headers"] = {"Proxy-Authorization": encode_basic_auth(proxy.auth)}
        return urllib3.ProxyManager(proxy._replace(auth=None).url, **arguments)

    def _create_tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many private CAs omit extensions that it requires
        for name in ("root_certificate", "proxy_ca_certificate"):
            if pem := self._options.get(name):
                try:
                    context.load_verify_locations(cadata=pem.decode() if isinstance(pem, bytes) else pem)
                except ssl.SSLError, TypeError, ValueError:
                    raise OptionError(f"{name} must be the PEM text of a certificate") from None
        if not self._verifies_certificates:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def encode_basic_auth(userinfo: str) -> str:
    """Return the header value for a URL's percent-encoded `user:password`."""
    pair = unquote(userinfo if ":" in userinfo else f"{userinfo}:")
    return urllib3.make_headers(basic_auth=pair.encode().decode("latin-1"))["authorization"]
