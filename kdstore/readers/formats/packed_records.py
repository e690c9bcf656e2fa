"""The text header of a PLY or PCD file, and the fixed-size records that follow it."""

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..coordinate_columns import deduplicate_names

_MAX_HEADER_BYTES = 1 << 22
_COMMENT_PREFIXES = (b"#", b"comment", b"obj_info")


def read_header_lines(path: str, last_keyword: str, encoding: str) -> tuple[list[str], int]:
    """Return the header's lines without comments, and the offset in bytes at which the data starts.

    The header ends with the first line whose first word is `last_keyword`. Comments may be in any encoding.
    """
    lines = []
    with open(path, "rb") as file:
        while line := file.readline(_MAX_HEADER_BYTES - file.tell()):
            if not (line := line.removeprefix(codecs.BOM_UTF8).strip()).startswith(_COMMENT_PREFIXES):
                lines.append(line)
                if line.split()[:1] == [last_keyword.encode()]:
                    break
        else:
            raise ValueError(f"the header has no {last_keyword} line, so the file is truncated or in another format")
        try:
            return [line.decode("ascii" if line.isascii() else encoding) for line in lines], file.tell()
        except UnicodeDecodeError:
            raise ValueError(f"the header is not {encoding} text; pass its encoding as `encoding=`") from None


def make_record_dtype(fields: Sequence[tuple[str, np.dtype]]) -> np.dtype:
    """Return the packed record type of `fields`, with a numeric suffix on each repeated name."""
    return np.dtype(list(zip(deduplicate_names([name for name, _ in fields]), (dtype for _, dtype in fields))))


class PackedRecords(NamedTuple):
    path: str
    offset: int  # in bytes
    row_count: int
    dtype: np.dtype
    is_text: bool
    skipped_line_count: int = 0  # of text, after the offset

    def read_chunks(self, chunk_rows: int) -> Iterator[np.ndarray]:
        read_count = 0
        read = self._parse_text_chunks if self.is_text else self._map_binary_chunks
        for chunk in read(chunk_rows):
            read_count += len(chunk)
            yield chunk
        if read_count < self.row_count:
            raise ValueError(f"the file is truncated: it has {read_count} of {self.row_count} points")

    def _map_binary_chunks(self, chunk_rows: int) -> Iterator[np.ndarray]:
        stored_count = min(self.row_count, (os.path.getsize(self.path) - self.offset) // self.dtype.itemsize)
        if stored_count > 0:
            records = np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (stored_count,)))
            yield from (records[start : start + chunk_rows] for start in range(0, stored_count, chunk_rows))

    def _parse_text_chunks(self, chunk_rows: int) -> Iterator[np.ndarray]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            nonblank_lines = filter(str.strip, io.TextIOWrapper(file, "utf-8", "replace"))
            lines = islice(nonblank_lines, self.skipped_line_count, self.skipped_line_count + self.row_count)
            start = 0
            while batch := list(islice(lines, chunk_rows)):
                try:
                    chunk = np.loadtxt(batch, self.dtype, comments=None, ndmin=1)
                except ValueError as error:
                    problem = str(error).partition("; use `usecols`")[0]
                    context = f"counting from point {start}, " if start else ""
                    raise ValueError(f"the points do not match the header: {context}{problem}") from None
                start += len(chunk)
                yield chunk
