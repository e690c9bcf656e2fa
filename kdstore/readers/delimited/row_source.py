"""The base of formats that a library decodes into rows of Python values: worksheets and JSON Lines."""

import operator
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ...runtime.arrow_bridge import make_string_array
from ..source import CHUNK_BYTES, RawChunk
from .cell_source import CellSource, flag_last_chunk, trim_cells
from .sample import Layout, SplitSample
from .sniffer import sniff_decimal_mark
from .summary_rows import MAX_FOOTER_ROWS
from .value_parsers import find_decimal_marks

type Value = str | bool | int | float | None
type NumberedRow = tuple[int, Sequence[Value]]

SAMPLE_ROW_COUNT = 1_000
_CELL_OVERHEAD_BYTES = 64


class RowSource(CellSource):
    """Values are formatted as text without loss, so that the rules of delimited text apply to them."""

    _row_noun: str  # "row" or "line", for error messages

    @abstractmethod
    def _read_rows(self, columns: Sequence[str]) -> Iterator[NumberedRow]:
        """Yield each data row, as wide as `header`, with its 1-based number in the file."""

    def _sniff_decimal_mark(self, rows: Sequence[Sequence[Value]], layout: Layout) -> str | None:
        """Return the decimal mark of numbers stored as text. Native numbers are no evidence of it."""
        if self._options.decimal:
            return self._options.decimal
        strings = [
            [value if isinstance(value, str) and name not in self.types else "" for name, value in pairs]
            for pairs in map(partial(zip, self.header), rows)
        ]
        decimal = sniff_decimal_mark(SplitSample(strings, self._options), layout)
        if decimal is None:
            for name, column in zip(self.header, zip(*strings[layout.preamble_line_count :])):
                cells = [cell for cell in column if cell]
                is_ambiguous = all(map(find_decimal_marks, cells)) and any("," in cell for cell in cells)
                if is_ambiguous and name not in self.coordinate_names:
                    warnings.warn(
                        f"{self.label}: the comma in column {name!r} could be a decimal mark or a thousands "
                        "separator; pass `decimal='.'` or `decimal=','` to read numbers. The column is "
                        "kept as text.",
                        stacklevel=1,
                    )
        return decimal

    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        batches = _batch_rows(self._read_rows(columns))
        for rows, is_last_chunk in flag_last_chunk(batches, _is_short_batch, operator.add):
            yield partial(self._parse_rows, rows, columns, is_last_chunk=is_last_chunk)

    def _parse_rows(self, rows: list[NumberedRow], columns: Sequence[str], *, is_last_chunk: bool) -> RawChunk:
        row_numbers, values = zip(*rows)

        def locate_row(row: int) -> str:
            return f"{self._row_noun} {row_numbers[row]}"

        cells = {
            name: trim_cells(make_string_array(*format_values(column, self.decimal)))
            for name, column in zip(self.header, zip(*values))
        }
        points, arrays = self._parse_cells(cells, columns, locate_row, is_last_chunk=is_last_chunk)
        return RawChunk(points, arrays, locate_row)


def format_values(values: Iterable[Value], decimal: str | None = None) -> list[str]:
    """Format values as the cells of a delimited file whose decimal mark is `decimal`."""
    mark = decimal or "."
    return [value if type(value) is str else _format_value(value, mark) for value in values]


def _format_value(value: Value, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)


def is_empty_value(value: Value) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_short_batch(rows: list[NumberedRow]) -> bool:
    return len(rows) <= MAX_FOOTER_ROWS


def _batch_rows(rows: Iterable[NumberedRow]) -> Iterator[list[NumberedRow]]:
    """Group the non-empty rows into batches of about `CHUNK_BYTES`."""
    batch: list[NumberedRow] = []
    batch_bytes = 0
    for row_number, values in rows:
        if all(map(is_empty_value, values)):
            continue
        batch.append((row_number, values))
        text_bytes = sum(len(value) for value in values if type(value) is str)
        batch_bytes += text_bytes + _CELL_OVERHEAD_BYTES * len(values)
        if batch_bytes >= CHUNK_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
