"""A text file as UTF-8 bytes, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from .chunker import MAX_RECORD_BYTES
from .tokenizer import count_lines

ENCODING_HINT = "Pass the file's encoding, such as `encoding='cp1252'` or `encoding='utf-16'`"
_HEAD_BYTES = 1 << 18
_HEAD_LINES = 1_000
_MAX_HEADER_BYTES = 4 << 20
_MAX_PREAMBLE_BYTES = 16 << 20
_PREAMBLE = re.compile(rb'(?:[ \t"]*+(?:(?:[#%!\\*]|//)[^\r\n]*+)?[\r\n])*+')
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n|\r|\n)|[^\r\n]++")
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": partial(pa.CompressedInputStream, compression="lz4"),
}


class TextFile:
    """An open file. `head` is the bytes read so far, and `lines` are its first complete lines."""

    def __init__(self, path: str, encoding: str) -> None:
        self._encoding = codecs.lookup(encoding).name
        self.is_pipe = path == "-" or not os.path.isfile(path)  # a pipe cannot be opened twice
        with ExitStack() as resources:
            stream = sys.stdin.buffer if path == "-" else resources.enter_context(open(path, "rb"))
            if decompress := _DECOMPRESSORS.get(PurePath(path).suffix.lower()):
                stream = resources.enter_context(decompress(stream))
            self._stream = stream
            self._decoder = codecs.getincrementaldecoder(encoding)()
            self.head = self.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
            self.lines = self._read_head_lines()
            self.close = resources.pop_all().close

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        if self._encoding == "utf-8":
            return data
        try:
            return self._decoder.decode(data, final=len(data) < size).encode()
        except UnicodeError as error:
            raise ValueError(f"the text is not {self._encoding} ({error}). {ENCODING_HINT}") from None

    def _read_head_lines(self) -> list[bytes]:
        """Read all leading comments, and enough lines after them to detect the layout."""
        while True:
            block = self.read(min(len(self.head), _MAX_HEADER_BYTES) // 4 * 4 + 4)
            self.head += block
            comments = _PREAMBLE.match(self.head, 0, _MAX_PREAMBLE_BYTES)
            start = comments.end() if comments else 0
            body = self.head[start:]
            line_count = count_lines(body)
            first_line = _LINE.match(body, 0, _MAX_HEADER_BYTES + 1)
            if first_line and first_line.end() > _MAX_HEADER_BYTES:
                raise ValueError(
                    f"line {count_lines(self.head[:start]) + 1} is over {_MAX_HEADER_BYTES >> 20} MiB long, "
                    "so this is not a table with a row on each line. Save it as CSV or Parquet"
                )
            is_sufficient = line_count > 3 and len(body) >= _HEAD_BYTES
            if not block or is_sufficient or len(body) > MAX_RECORD_BYTES // 4:
                lines = body.splitlines(keepends=True)
                complete_lines = lines[:-1] if block else lines
                return self.head[:start].splitlines(keepends=True) + complete_lines[:_HEAD_LINES]
