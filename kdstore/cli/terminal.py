"""Messages and progress on standard error."""

import re
import sys
from contextlib import AbstractContextManager

import click

from ..runtime.paths import redact_url
from ..runtime.progress import Progress, open_progress
from ..writers.control_characters import escape_control_characters

_PROGRESS_DELAY_SECONDS = 0.7
_URL = re.compile(r"""(?i)\b[a-z][a-z0-9+.-]{1,20}://\S*[^\s:;,.)'"]""")  # without trailing punctuation


def sanitize_message(message: str) -> str:
    """Escape control characters, and redact credentials in URLs, which even click's messages can repeat."""
    return escape_control_characters(_URL.sub(lambda url: redact_url(url[0]), message))


def print_message(message: str) -> None:
    click.echo(sanitize_message(message), err=True)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def open_progress_bar() -> AbstractContextManager[Progress | None]:
    """Yield a callback that draws a bar after a delay, or None if standard error is not a terminal."""
    return open_progress(sys.stderr.isatty(), _PROGRESS_DELAY_SECONDS)
