"""One request for a range of bytes, through any redirects. Credentials go only to the index's own origin."""

import errno
import http.client
import string
import time
from typing import NamedTuple
from urllib.parse import quote, urljoin

from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from .credentials import CredentialError
from .endpoints import Headers, create_endpoint
from .options import OptionError, Options, get_flag
from .responses import Failure, RangeResponse, classify_exception, read_error_code, read_range
from .transport import Transport, mute_logging

_MAX_REDIRECTS = 10
_PLAIN_HTTP = Failure(errno.EPROTO, "plain HTTP is not allowed here; see allow_http in client_options")


class _Redirect(NamedTuple):
    url: str
    is_same_origin: bool  # as is every redirect that led to it
    file_size: int = 0


class Client:
    def __init__(self, url: str, options: Options, max_connections: int) -> None:
        client_options = options.add_environment().client
        self._transport = Transport(client_options, max_connections)
        self._endpoint = create_endpoint(url, options, self._transport)
        self._origin = scheme, host, _ = _parse_origin(self._endpoint.url)
        if scheme not in ("http", "https") or not host:
            raise OptionError("the URL or endpoint must have a host, after http:// or https://")
        self._allows_http = get_flag(client_options, "allow_http", scheme == "http")
        user_agent = client_options.get("user_agent", "kdstore")
        self._public_headers = {"accept-encoding": "identity", "user-agent": user_agent}
        self._secret_headers = {
            name.lower(): value.decode("latin-1") if isinstance(value, bytes) else value
            for name, value in client_options.get("default_headers", {}).items()
        }
        self._redirects: dict[str, _Redirect] = {}  # by file name

    def fetch_range(self, name: str, start: int, stop: int) -> RangeResponse | Failure:
        """A range that extends past the end of the file is clipped."""
        if redirect := self._redirects.get(name):
            outcome = self._try_request(name, start, stop, redirect)
            if isinstance(outcome, RangeResponse) and outcome.file_size == redirect.file_size:
                return outcome
            self.forget_redirect(name)  # its signature may have expired
            if isinstance(outcome, Failure) and outcome.is_retryable:
                return outcome
        return self._try_request(name, start, stop, None)

    def forget_redirect(self, name: str) -> None:
        self._redirects.pop(name, None)

    def _try_request(self, name: str, start: int, stop: int, redirect: _Redirect | None) -> RangeResponse | Failure:
        try:
            with mute_logging():
                return self._follow_redirects(name, start, stop, redirect)
        except CredentialError as error:
            hint = "give credentials, or skip_signature=True in storage_options for a public bucket"
            return Failure(errno.EACCES, f"no credentials were found ({error}); {hint}")
        except OptionError as error:
            return Failure(errno.EINVAL, str(error))
        except (HTTPError, http.client.HTTPException, OSError, ValueError) as error:
            return classify_exception(error)

    def _follow_redirects(
        self, name: str, start: int, stop: int, redirect: _Redirect | None
    ) -> RangeResponse | Failure:
        deadline = time.monotonic() + self._transport.total_timeout_seconds
        for _ in range(_MAX_REDIRECTS + 1):
            url, headers = self._prepare_request(name, f"bytes={start}-{stop - 1}", redirect)
            if _parse_origin(url)[0] == "http" and not self._allows_http:
                return _PLAIN_HTTP
            response = self._transport.request("GET", url, headers=headers, preload_content=False, decode_content=False)
            try:
                if not (location := response.get_redirect_location()):
                    outcome = read_range(response, start, stop, deadline)
                    if redirect and isinstance(outcome, RangeResponse):
                        self._redirects[name] = redirect._replace(file_size=outcome.file_size)
                    return outcome
                read_error_code(response, deadline)  # so that the connection can be reused
            finally:
                response.close()  # a fully read response has already returned its connection to the pool
                response.release_conn()
            # http.client decodes a header's bytes as Latin-1.
            url = urljoin(url, quote(location, safe=string.punctuation, encoding="latin-1"))
            if (origin := _parse_origin(url))[0] not in ("http", "https"):
                return Failure(errno.EPROTO, "the server redirected to a URL that is not http or https")
            was_same_origin = redirect is None or redirect.is_same_origin
            redirect = _Redirect(parse_url(url)._replace(auth=None).url, was_same_origin and origin == self._origin)
        return Failure(errno.EPROTO, f"the server redirected more than {_MAX_REDIRECTS} times")

    def _prepare_request(self, name: str, byte_range: str, redirect: _Redirect | None) -> tuple[str, Headers]:
        if redirect and not redirect.is_same_origin:
            return redirect.url, self._public_headers | {"range": byte_range}
        url = f"{self._endpoint.url}/{quote(name)}" if name else self._endpoint.url
        headers = self._public_headers | self._secret_headers | {"range": byte_range}
        url, headers = self._endpoint.authorize_request(url, headers)
        return redirect.url if redirect else url, headers


def _parse_origin(url: str) -> tuple[str | None, str | None, int]:
    """With the parser that urllib3 connects by, so that the two cannot disagree about the host."""
    parts = parse_url(url)
    return parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80)
