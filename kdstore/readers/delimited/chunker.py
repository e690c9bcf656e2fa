"""Splitting delimited text into chunks of complete records, which threads can parse independently."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .quoting import LITERAL_QUOTES_HINT, QUOTE, Dialect, normalize_quotes
from .tokenizer import CR, LF, count_lines

TEXT_CHUNK_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
# Each column has a fixed cost per chunk, so chunks grow for files with more columns than this.
_COLUMNS_PER_CHUNK = 4_096
_SPACE = ord(" ")


class TextChunk(NamedTuple):
    """Complete records in which every quote opens a cell, closes one, or is doubled inside one."""

    data: bytes
    first_line: int

    def iterate_records(self, delimiter: str) -> Iterator[tuple[int, bytes]]:
        """Yield each non-blank record with its line number. Slow: only for irregular chunks and errors."""
        padding = b' \t\r\n"' + delimiter.encode()
        lines: list[bytes] = []
        quote_count = 0
        for line_number, line in enumerate(self.data.splitlines(keepends=True), self.first_line):
            lines.append(line)
            quote_count += line.count(b'"')
            if quote_count % 2 == 0:
                record = b"".join(lines)
                if record.strip(padding):
                    yield line_number - len(lines) + 1, record
                lines.clear()


def read_text_chunks(
    head: bytes, read: Callable[[int], bytes], dialect: Dialect, first_line: int
) -> Iterator[TextChunk]:
    """Yield chunks of the text that begins with `head` and continues through `read`."""
    size = max(TEXT_CHUNK_BYTES, TEXT_CHUNK_BYTES * dialect.width // _COLUMNS_PER_CHUNK)
    pending = head
    while True:
        block, is_too_long = _read_until_newline(read, size, MAX_RECORD_BYTES - len(pending))
        if is_too_long:
            raise ValueError(
                f"line {first_line + count_lines(pending)} is over {MAX_RECORD_BYTES >> 20} MiB long. Write "
                "one row per line"
            )
        data = pending + block
        end = _find_last_line_end(data, len(data) - 1) if block else len(data)
        data, pending = data[:end], data[end:]
        if dialect.delimiter == " ":
            data = data.replace(b"\t", b" ")
        if b'"' in data:
            data = normalize_quotes(data, dialect, first_line, is_last_chunk=not block)
            data, remainder = _split_at_open_quote(data)
            pending = remainder + pending
        if data:
            yield TextChunk(data, first_line)
            first_line += count_lines(data)
        if len(pending) > MAX_RECORD_BYTES or (pending and not block):
            raise ValueError(f"line {first_line}: a quote is never closed. Close it, or {LITERAL_QUOTES_HINT}")
        if not block:
            return


def _read_until_newline(read: Callable[[int], bytes], size: int, max_bytes: int) -> tuple[bytes, bool]:
    """Read until a line end or the end of the file. The flag is True if `max_bytes` has no line end."""
    blocks = [read(size)]
    while blocks[-1] and b"\n" not in blocks[-1] and b"\r" not in blocks[-1]:
        if sum(map(len, blocks)) > max_bytes:
            return b"", True
        blocks.append(read(size))
    return b"".join(blocks), False


def collapse_spaces(data: bytes) -> bytes:
    """Return aligned columns with exactly one space between cells."""
    text = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    is_space = text == _SPACE
    if b'"' in data:
        is_space &= ~np.logical_xor.accumulate(text == QUOTE)
    is_retained = np.ones(len(text), bool)
    is_retained[1:] = ~(is_space[1:] & (is_space[:-1] | (text[:-1] == LF) | (text[:-1] == CR)))
    text, is_space = text[is_retained], is_space[is_retained]
    is_trailing = is_space[:-1] & ((text[1:] == LF) | (text[1:] == CR))
    return text[:-1][~is_trailing][1:].tobytes()


def _find_last_line_end(data: bytes, stop: int) -> int:
    """Return the offset after the last line end before `stop`. A CR LF pair is never split."""
    return data.rfind(b"\n", 0, stop + 1) + 1 or data.rfind(b"\r", 0, stop) + 1


def _split_at_open_quote(data: bytes) -> tuple[bytes, bytes]:
    """Return the complete records of `data`, and a last record that ends inside a quoted cell."""
    end = len(data)
    quote_count = data.count(b'"')
    while quote_count % 2:
        line_start = _find_last_line_end(data, data.rfind(b'"', 0, end))
        quote_count -= data.count(b'"', line_start, end)
        end = line_start
    return data[:end], data[end:]
