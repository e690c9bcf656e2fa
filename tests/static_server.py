"""A static HTTP server with ranges on 127.0.0.1, which logs its requests and can inject faults."""

import contextlib
import http.client
import http.server
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import unquote, urlsplit

from kdstore.store.remote import range_reader


class Request(NamedTuple):
    target: str
    headers: http.client.HTTPMessage
    length: int  # of the response body


class StaticServer(http.server.ThreadingHTTPServer):
    """`fault(target)` gives None, a status, (status, headers), a URL to redirect to, or a fault name."""

    request_queue_size = 256

    def __init__(self, directory, latency=0.0, tls_context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme, self.extra_headers = "https" if tls_context else "http", {}
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.directory, self.latency, self.fault = Path(directory), latency, lambda target: None
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.in_flight = 0
        self.reset()

    def reset(self):
        self.requests, self.max_in_flight = [], 0

    def get_url(self, name):
        return f"{self.scheme}://127.0.0.1:{self.server_port}/{name}"

    @property
    def sent_bytes(self):
        return sum(request.length for request in self.requests)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests disconnect clients deliberately."""


@contextlib.contextmanager
def record_round_trips():
    """Yield a list that receives the number of sequential round trips of each `read_ranges` call."""
    round_trips, read_ranges = [], range_reader.RangeReader.read_ranges

    def record_and_read(self, name, ranges, add_progress=None):
        round_trips.append(-(-len(ranges) // range_reader.MAX_CONCURRENT_REQUESTS))
        return read_ranges(self, name, ranges, add_progress)

    with mock.patch.object(range_reader.RangeReader, "read_ranges", record_and_read):
        yield round_trips


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        with server.lock:
            fault = server.fault(self.path)
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        status, headers, body = self._build_response(fault)
        time.sleep(server.latency)
        with server.lock:
            server.requests.append(Request(self.path, self.headers, len(body)))
            server.in_flight -= 1
        if fault == "hang":
            server.closing.wait()
        if fault in ("drop", "hang"):
            self.close_connection = True
            return
        self.send_response(status)
        framing = {"Content-Length": len(body)}
        if fault == "chunked":
            framing, body = {"Transfer-Encoding": "chunked"}, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        for name, value in (framing | headers | server.extra_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if fault == "no ranges" and status == 200 and not body:  # a client that reads this body would hang
            server.closing.wait()
        self.close_connection = fault == "truncated"
        with contextlib.suppress(ConnectionError):
            self.wfile.write(
                b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "truncated" else body
            )

    do_HEAD = do_GET

    def _build_response(self, fault):
        if isinstance(fault, int):
            return fault, {}, f"rejected {self.path} for {self.headers['Authorization']}".encode()
        if isinstance(fault, tuple):
            return *fault, b""
        if fault and "/" in fault:
            return 302, {"Location": fault}, b""
        path = self.server.directory / unquote(urlsplit(self.path).path).lstrip("/")
        if path.is_dir():
            return 200, {}, b"<html>A listing</html>"
        if not path.is_file():
            return 404, {}, b""
        size, range_match = (path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""))
        if fault == "no ranges" and size < 16_384:
            return 200, {}, path.read_bytes()
        if self.command == "HEAD" or fault == "no ranges":
            return 200, {"Content-Length": size}, b""
        start, stop = int(range_match[1]), min(int(range_match[2]) + 1, size)
        if start >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        stop -= fault == "short range"
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(stop - start - (fault == "short body"))
        body = bytes([body[0] ^ 1]) + body[1:] if fault == "bit flip" else body
        return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, body
