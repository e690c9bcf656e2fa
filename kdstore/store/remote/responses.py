"""Interprets the HTTP response to a range request, or the exception that came in its place.

A response's body and an exception's message may quote credentials. So neither is raised, chained or quoted:
each becomes a `Failure`, by its status or its type.
"""

import contextlib
import errno
import http.client
import re
import socket
import ssl
import time
from typing import NamedTuple
from xml.etree import ElementTree

from urllib3 import BaseHTTPResponse, Retry, exceptions

from ..checksums import BLOCK_BYTES

_MAX_ERROR_BYTES, _READ_BYTES = 1 << 14, 1 << 20


class RangeResponse(NamedTuple):
    content: bytes
    file_size: int


class Failure(NamedTuple):
    code: int  # as in `errno`; ERANGE for a range beyond the end of the file
    message: str
    is_retryable: bool = False
    retry_after_seconds: float = 0


_TRUNCATED = Failure(errno.ECONNRESET, "the response was truncated", True)
_NO_RANGES = Failure(
    errno.ENOTSUP,
    "the server ignores range requests, so it would send the whole file; "
    "use a server that supports them, or download the index and open the copy",
)
_COMPRESSED = Failure(errno.ENOTSUP, "the server compresses the file; serve it with no Content-Encoding")
_UNTRUSTED = "the server's certificate is not trusted; see root_certificate in client_options"
_EXCEPTION_FAILURES = (  # the first type that is among an exception's causes
    (ssl.SSLCertVerificationError, Failure(errno.ECONNABORTED, _UNTRUSTED)),
    (socket.gaierror, Failure(errno.EHOSTUNREACH, "the host's name was not found", True)),
    (ConnectionRefusedError, Failure(errno.ECONNREFUSED, "the connection was refused", True)),
    (TimeoutError, Failure(errno.ETIMEDOUT, "the request timed out", True)),
    (exceptions.NewConnectionError, Failure(errno.ECONNREFUSED, "no connection could be made", True)),
    (http.client.IncompleteRead, _TRUNCATED),
    (ssl.SSLError, Failure(errno.ECONNABORTED, "the TLS connection failed", True)),
    (exceptions.ProxyError, Failure(errno.ECONNREFUSED, "the proxy refused the connection", True)),
    (ValueError, Failure(errno.EINVAL, "the URL, a header or a credential is malformed")),
    (Exception, Failure(errno.ECONNRESET, "the connection was dropped", True)),
)
_STATUS_ERRNOS = {
    **dict.fromkeys((401, 403, 407), errno.EACCES),
    **dict.fromkeys((404, 410), errno.ENOENT),
    **dict.fromkeys((408, 429, 502, 503, 504), errno.EIO),
    416: errno.ERANGE,
}


def read_range(response: BaseHTTPResponse, start: int, stop: int, deadline: float) -> RangeResponse | Failure:
    """Return bytes `start` to `stop`, or to the end of the file. `deadline` is a `time.monotonic` value."""
    if response.status not in (200, 206):
        return _classify_status(response, deadline)
    if response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate", "br", "zstd"):
        return _COMPRESSED
    if response.status == 200 and "content-range" not in response.headers:
        if (content := read_body(response, max(stop - start, BLOCK_BYTES), deadline)) is None:
            return _NO_RANGES
        if start >= len(content):
            return Failure(errno.ERANGE, f"the file has only {len(content):,} bytes")
        return RangeResponse(content[start:stop], len(content))
    match = re.fullmatch(r"(?i)bytes[ =](\d+)-\d+/(\d+)", response.headers.get("content-range", "").strip())
    if match is None or int(match[1]) != start:
        return Failure(errno.EPROTO, "the Content-Range header lacks the requested range or the file's size")
    size, content = int(match[2]), read_body(response, stop - start, deadline)
    if content is None:
        return Failure(errno.EPROTO, "the response is longer than the requested range")
    return RangeResponse(content, size) if len(content) == min(stop, size) - start else _TRUNCATED


def read_body(response: BaseHTTPResponse, max_bytes: int, deadline: float) -> bytes | None:
    """Return the body, or None as soon as it is known to be longer than `max_bytes`."""
    if (response.length_remaining or 0) > max_bytes:
        return None
    chunks, byte_count = [], 0
    while chunk := response.read1(_READ_BYTES, decode_content=False):
        chunks.append(chunk)
        if (byte_count := byte_count + len(chunk)) > max_bytes:
            return None
        if time.monotonic() > deadline:
            raise TimeoutError
    return b"".join(chunks)


def read_error_code(response: BaseHTTPResponse, deadline: float) -> str:
    """Consume a short body, and return the error code in it if it is an object store's XML."""
    with contextlib.suppress(ElementTree.ParseError, exceptions.HTTPError, OSError, LookupError, ValueError):
        code = ElementTree.fromstring(read_body(response, _MAX_ERROR_BYTES, deadline) or b"").findtext("Code")
        if code and code.isalpha() and len(code) <= 40:
            return code
    return ""


def _classify_status(response: BaseHTTPResponse, deadline: float) -> Failure:
    status, error_code = response.status, read_error_code(response, deadline)
    message = f"the server answered {status} {http.client.responses.get(status, '')}".rstrip()
    message += f" ({error_code})" if error_code else ""
    code = _STATUS_ERRNOS.get(status, errno.EINVAL if 400 <= status < 500 else errno.EPROTO)
    if code == errno.EACCES:
        message += "; check the credentials, and that they have not expired"
    elif status in (301, 400) and "x-amz-request-id" in response.headers:
        message += "; check region in storage_options"
    retry_after_seconds = 0.0
    with contextlib.suppress(exceptions.InvalidHeader, ValueError, OverflowError):
        retry_after_seconds = Retry().get_retry_after(response) or 0
    return Failure(code, message, status >= 500 or status in (408, 429), retry_after_seconds)


def classify_exception(error: BaseException) -> Failure:
    causes = [error]
    for cause in causes:  # urllib3 gives a cause as `__cause__`, as `__context__` or as an argument
        linked = (cause.__cause__, cause.__context__, *cause.args)
        causes += [link for link in linked if isinstance(link, BaseException) and link not in causes]
    return next(
        failure
        for exception_type, failure in _EXCEPTION_FAILURES
        if any(isinstance(cause, exception_type) for cause in causes)
    )
