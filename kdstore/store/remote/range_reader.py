"""Reads byte ranges of an index's files concurrently, and retries each a bounded number of times."""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...runtime import threads
from ...runtime.extras import require_extra
from .cache import BlockCache
from .location import Location
from .options import OptionError, get_seconds, parse_options

with require_extra("remote", "opening a URL"):
    from .client import Client
    from .responses import Failure, RangeResponse

MAX_CONCURRENT_REQUESTS = 64  # for all the threads that share an index
DEFAULT_MAX_RETRIES = 4
INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 60


class _RetryPolicy:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.max_retries = int(options.get("max_retries", DEFAULT_MAX_RETRIES))
        self.base = float(options.get("base", 2))
        self.timeout_seconds = get_seconds(options, "retry_timeout", math.inf)
        self.initial_backoff_seconds = get_seconds(options, "init_backoff", INITIAL_BACKOFF_SECONDS)
        self.max_backoff_seconds = get_seconds(options, "max_backoff", _MAX_BACKOFF_SECONDS)

    def compute_backoff(self, attempt_count: int) -> float:
        seconds = self.initial_backoff_seconds * self.base ** min(attempt_count - 1, 32)
        # Not the global generator, which the user may have seeded.
        return min(seconds, self.max_backoff_seconds) * random.SystemRandom().uniform(0.5, 1)


class _Session(NamedTuple):
    """The state that a forked child cannot share with its parent."""

    client: Client
    retry_policy: _RetryPolicy
    request_semaphore: threading.Semaphore
    download_lock: threading.Lock

    def fetch_with_retries(
        self, name: str, start: int, stop: int, cancelled: threading.Event
    ) -> RangeResponse | Failure:
        policy, attempt_count = self.retry_policy, 0
        deadline = time.monotonic() + policy.timeout_seconds
        while True:
            with self.request_semaphore:
                outcome, attempt_count = self.client.fetch_range(name, start, stop), attempt_count + 1
            if isinstance(outcome, RangeResponse) or not outcome.is_retryable:
                return outcome
            if outcome.retry_after_seconds > policy.max_backoff_seconds:
                return outcome._replace(
                    message=f"{outcome.message} with a Retry-After of {outcome.retry_after_seconds:,.0f} s, "
                    f"but max_backoff in retry_config's backoff is {policy.max_backoff_seconds:g} s"
                )
            delay_seconds = outcome.retry_after_seconds + policy.compute_backoff(attempt_count)
            is_last = attempt_count > policy.max_retries or time.monotonic() + delay_seconds > deadline
            if is_last or cancelled.wait(delay_seconds):
                message = f"{outcome.message}, in the last of {attempt_count} attempt(s)"
                return outcome._replace(message=message)


def _create_session(location: Location) -> _Session:
    try:
        options = parse_options(location.url, location.options)
        client = Client(location.url, options, MAX_CONCURRENT_REQUESTS)
        semaphore = threading.Semaphore(MAX_CONCURRENT_REQUESTS)
        return _Session(client, _RetryPolicy(options.retry), semaphore, threading.Lock())
    except OptionError as error:
        reason = str(error)
    except ValueError, TypeError, AttributeError:  # the message may quote a secret
        reason = "the URL or a value in storage_options is malformed"
    raise ValueError(f"{location} cannot be opened: {reason}")


class RangeReader:
    """A file's `name` is relative to the index's URL, and empty for the URL itself."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.cache = None if location.cache is None else BlockCache(location.cache, location.cache_size)
        self._sessions: dict[int, _Session] = {}  # by process id

    def _get_session(self) -> _Session:
        if (process_id := os.getpid()) not in self._sessions:
            self._sessions.setdefault(process_id, _create_session(self.location))
        return self._sessions[process_id]

    @property
    def download_lock(self) -> threading.Lock:
        """Held during a large download, so that other threads do not repeat it."""
        return self._get_session().download_lock

    def read_range(self, name: str, start: int, stop: int) -> RangeResponse:
        return self.read_ranges(name, [(start, stop)])[0]

    def read_current_range(self, name: str, start: int, stop: int) -> RangeResponse:
        """As `read_range`, but without using a cached redirect."""
        self._get_session().client.forget_redirect(name)
        return self.read_range(name, start, stop)

    def read_ranges(
        self, name: str, ranges: Sequence[tuple[int, int]], add_progress: Callable[[int], None] | None = None
    ) -> list[RangeResponse]:
        """`add_progress` is called with the length of each response."""
        session, cancelled = self._get_session(), threading.Event()

        def fetch_range(byte_range: tuple[int, int]) -> RangeResponse | Failure:
            return session.fetch_with_retries(name, *byte_range, cancelled)

        responses: dict[int, RangeResponse] = {}
        try:
            for index, outcome in threads.map_as_completed(fetch_range, ranges, MAX_CONCURRENT_REQUESTS, cancelled):
                if isinstance(outcome, Failure):
                    raise OSError(outcome.code, outcome.message, self.location.get_display_url(name))
                responses[index] = outcome
                if add_progress:
                    add_progress(len(outcome.content))
        finally:
            cancelled.set()
        return [responses[index] for index in range(len(ranges))]


def is_not_found(error: OSError) -> bool:
    """Return whether a file or range may be absent. S3 answers 403 to users who cannot list the bucket."""
    return error.errno in (errno.ENOENT, errno.ERANGE, errno.EACCES)
