"""Delimited text: CSV, TSV and space-separated columns, from a file, a pipe or standard input."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import PurePath

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ...inputs import MAX_EXACT_INTEGER
from ...runtime.arrow_bridge import to_numpy
from ..delimited.cell_source import CellSource, flag_last_chunk, trim_cells
from ..delimited.chunker import TextChunk, collapse_spaces, read_text_chunks
from ..delimited.formula_escaping import is_command_output, is_escaped, unescape_formulas
from ..delimited.quoting import LITERAL_QUOTES_HINT, Dialect
from ..delimited.sample import Layout, Sample
from ..delimited.sniffer import sniff_decimal_mark, sniff_layout
from ..delimited.summary_rows import MAX_FOOTER_BYTES, may_contain_summary_rows
from ..delimited.text_file import ENCODING_HINT, TextFile
from ..delimited.tokenizer import count_lines
from ..options import ReadOptions
from ..source import RawChunk, Source
from .json_lines import JsonLinesSource, is_json_object

_POINT_CLOUD_SUFFIXES = {".xyz", ".pts"}
_COUNT_LINE = re.compile(rb"(?m)^ *[0-9]+ *(?=\r?$)")


def open_text_source(path: str, options: ReadOptions) -> Source:
    """Open delimited text, or JSON Lines that arrive on a pipe or under another suffix."""
    text = TextFile(path, options.encoding)
    if is_json_object(next(filter(bytes.strip, text.lines), b"")):
        return JsonLinesSource(path, options, text)
    return DelimitedTextSource(path, options, text)


class DelimitedTextSource(CellSource):
    def __init__(self, path: str, options: ReadOptions, text: TextFile) -> None:
        super().__init__(path, options)
        # Files are closed until they are read, since there may be thousands.
        self._is_pipe = text.is_pipe
        self._unread_pipe = text if self._is_pipe else None
        if not self._is_pipe:
            text.close()

        head = b"".join(text.lines)
        _require_utf8(TextChunk(head, 1))
        sample = Sample(head.decode(), options)
        suffixes = {suffix.lower() for suffix in PurePath(path).suffixes}
        layout = sniff_layout(sample, options.request, is_point_cloud=bool(suffixes & _POINT_CLOUD_SUFFIXES))
        self._delimiter = layout.delimiter
        self._preamble = "".join(sample.lines[: layout.preamble_line_count]).encode()
        self._has_count_lines = ".pts" in suffixes and len(layout.headings) > 1
        self.decimal = options.decimal or sniff_decimal_mark(sample, layout)
        self._has_escapes = is_command_output(layout.headings, layout.delimiter)
        if self._has_escapes:
            self._apply_escaped_layout(sample, layout)
        else:
            self._apply_layout(sample, layout)

    def _apply_escaped_layout(self, sample: Sample, layout: Layout) -> None:
        headings = [heading[is_escaped(heading) :] for heading in layout.headings]
        self._apply_layout(sample, layout._replace(headings=headings))
        # Only text is escaped, so '-2 declares that its column is not numeric.
        for row in sample.split_rows(layout.preamble_line_count, layout.delimiter).values():
            self.types |= {name: pa.string() for name, cell in zip(self.header, row) if is_escaped(cell)}

    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        text = self._unread_pipe if self._is_pipe else TextFile(self.path, self._options.encoding)
        if text is None:
            raise ValueError("a pipe can be read only once")
        self._unread_pipe = None
        try:
            start, first_line = text.head[len(self._preamble) :], count_lines(self._preamble) + 1
            dialect = Dialect(self._delimiter, len(self.header), self.coordinates.positions, self._options.quotes)
            chunks = read_text_chunks(start, text.read, dialect, first_line)
            for chunk, is_last_chunk in flag_last_chunk(chunks, _is_short_chunk, _concatenate_chunks):
                yield partial(self._parse_chunk, chunk, columns, is_last_chunk=is_last_chunk)
        finally:
            text.close()

    def _parse_chunk(self, chunk: TextChunk, columns: Sequence[str], *, is_last_chunk: bool) -> RawChunk:
        _require_utf8(chunk)

        def locate_row(row: int) -> str:
            records = islice(chunk.iterate_records(self._delimiter), row, None)
            line_number, _ = next(records, (chunk.first_line, b""))
            return f"line {line_number}"

        parsed = self._try_parse_fast(chunk, columns)
        if parsed is None and self._delimiter == " ":
            chunk = chunk._replace(data=collapse_spaces(chunk.data))
            parsed = self._try_parse_fast(chunk, columns)
        if parsed is None and self._has_count_lines:  # each scan in the file has a count line
            chunk = chunk._replace(data=_COUNT_LINE.sub(b"", chunk.data))
            parsed = self._try_parse_fast(chunk, columns)
        has_other_columns = len(self.header) > len(self.coordinates.positions)
        if parsed is None or (has_other_columns and may_contain_summary_rows(chunk.data, is_last_chunk=is_last_chunk)):
            cells = self._read_cells(chunk)
            parsed = self._parse_cells(cells, columns, locate_row, is_last_chunk=is_last_chunk)
        points, arrays = parsed
        if self._has_escapes:
            arrays = list(map(unescape_formulas, arrays))
        return RawChunk(points, arrays, locate_row)

    def _try_parse_fast(self, chunk: TextChunk, columns: Sequence[str]) -> tuple[np.ndarray, list[pa.Array]] | None:
        """Let Arrow convert the coordinates. Return None if any row needs the cell-by-cell path."""
        names = self.coordinate_names
        types = dict.fromkeys(names, pa.float64()) | dict.fromkeys(columns, pa.string())
        # Two spaces would be read as an empty cell, and a coordinate cannot be read as two types.
        if (self._delimiter == " " and self._has_extra_whitespace(chunk)) or set(names) & set(columns):
            return None
        if not names:  # a file of polygons has no coordinate columns
            return None
        try:
            table = self._read_table(chunk.data, types)
        except pa.ArrowInvalid:
            return None
        points = np.column_stack([to_numpy(table[name]) for name in names])
        if points.size and not -MAX_EXACT_INTEGER < points.min() <= points.max() < MAX_EXACT_INTEGER:
            return None
        return points, [trim_cells(table[name]) for name in columns]

    def _has_extra_whitespace(self, chunk: TextChunk) -> bool:
        is_whitespace = np.frombuffer(chunk.data, np.uint8) <= ord(" ")
        adjacent_pair_count = int(np.count_nonzero(is_whitespace[1:] & is_whitespace[:-1]))
        crlf_count = chunk.data.count(b"\r\n") if b"\r" in chunk.data else 0
        return bool(is_whitespace[0]) or adjacent_pair_count > crlf_count

    def _read_cells(self, chunk: TextChunk) -> dict[str, pa.Array]:
        types = dict.fromkeys(self.header, pa.string())
        try:
            table = self._read_table(chunk.data, types)
        except pa.ArrowInvalid:
            table = self._read_table(b"".join(self._iterate_complete_records(chunk)), types)
        return {name: trim_cells(table[name]) for name in self.header}

    def _iterate_complete_records(self, chunk: TextChunk) -> Iterator[bytes]:
        for line_number, record in chunk.iterate_records(self._delimiter):
            width = re.sub(rb'"[^"]*"', b"", record).count(self._delimiter.encode()) + 1
            if width != len(self.header):
                hint = f", or {LITERAL_QUOTES_HINT}" if b'"' in record else ""
                raise ValueError(
                    f"line {line_number} has {width} cell{'s' * (width != 1)}, not {len(self.header)}: "
                    f"{record.decode().strip()[:80]!r}. Complete or remove the line, and quote any cell "
                    f"that contains {self._delimiter!r}{hint}"
                )
            yield record

    def _read_table(self, data: bytes, types: dict[str, pa.DataType]) -> pa.Table:
        # Arrow gets a copy: its I/O thread may release the buffer late, and releasing a Python object
        # during interpreter shutdown aborts the process. The newline keeps the buffer non-empty.
        buffer = pa.allocate_buffer(len(data) + 1)
        view = memoryview(buffer).cast("B")
        view[:-1], view[-1] = data, ord("\n")
        return csv.read_csv(
            pa.BufferReader(buffer),
            csv.ReadOptions(column_names=self.header, use_threads=False, block_size=buffer.size),
            csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=b'"' in data),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[],
                decimal_point=self.decimal or ".",
                check_utf8=False,
            ),
        )


def _is_short_chunk(chunk: TextChunk) -> bool:
    return len(chunk.data) <= MAX_FOOTER_BYTES


def _concatenate_chunks(first: TextChunk, second: TextChunk) -> TextChunk:
    return first._replace(data=first.data + second.data)


def _require_utf8(chunk: TextChunk) -> None:
    try:
        if not chunk.data.isascii():
            chunk.data.decode()
    except UnicodeDecodeError as error:
        line_number = chunk.first_line + count_lines(chunk.data[: error.start])
        raise ValueError(f"line {line_number} is not UTF-8 text. {ENCODING_HINT}") from None
