"""Resolves a command's output path and format, and protects its inputs from being overwritten."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from ..runtime.paths import require_local_path

if TYPE_CHECKING:
    from ..writers.result_writer import OutputFormat

_FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
}


def resolve_output_format(path: str | None, requested: OutputFormat | None) -> OutputFormat:
    """Choose the format from --format and the suffix of `path`, which is None for standard output."""
    if path is None:
        return requested or ("table" if sys.stdout.isatty() else "csv")
    require_local_path(path)
    implied = _FORMAT_BY_SUFFIX.get(os.path.splitext(path)[1].lower())
    if requested and implied and requested != implied:
        raise click.UsageError(f"--format {requested} contradicts the name {path}")
    if output_format := requested or implied:
        return output_format
    raise click.UsageError(f"end the name {path} with .csv, .jsonl or .parquet, or pass --format")


def check_output_is_not_input(output: str, inputs: Iterable[str]) -> None:
    for path in inputs:
        # A path that cannot be examined is not the same file, and is reported by the code that opens it.
        with suppress(OSError):
            if os.path.samestat(os.stat(output), os.stat(sys.stdin.fileno() if path == "-" else path)):
                raise click.UsageError(f"-o {output} is also an input; choose another name")
