"""The first lines of a text file, from which its layout is detected."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..coordinate_columns import Coordinates
from ..options import ReadOptions
from .tokenizer import COMMENT, DELIMITERS, QUOTED, find_delimiters, is_blank, is_number, split_line

_SAMPLE_CELLS = 5_000
_JOINED_LINE = re.compile(rf'(?:(?<![^,;\t|\r\n]){QUOTED}"(?![^,;\t|\r\n])|[^"\r\n]++|")*+(?:\r\n|\r|\n|\Z)')
_NEEDS_QUOTES = re.compile(r'["\t\r\n]')
_LINE = re.compile(r"[^\r\n]*+(?:\r\n|\r|\n)|[^\r\n]++")


class Layout(NamedTuple):
    delimiter: str
    headings: list[str]  # as written: they may repeat or be blank
    preamble_line_count: int
    coordinates: Coordinates


class Sample:
    def __init__(self, text: str, options: ReadOptions) -> None:
        self._has_quoting = options.quotes != "text"
        self.missing = options.missing
        self.lines = list(_iterate_logical_lines(text, options.quotes))
        self.nonblank_indices = [index for index, line in enumerate(self.lines) if not is_blank(line)]
        self.uncommented_indices = [index for index in self.nonblank_indices if not COMMENT.match(self.lines[index])]

    def list_delimiters(self, line: str) -> list[str]:
        return find_delimiters(line)

    def split_line(self, line: str, delimiter: str) -> list[str]:
        return split_line(line, delimiter, quoted=self._has_quoting)

    def split_rows(self, start_index: int, delimiter: str) -> dict[int, list[str]]:
        """Return the cells of a bounded number of non-blank lines, by line index."""
        rows, cell_count = {}, 0
        for line_index in self.nonblank_indices:
            if line_index >= start_index and cell_count <= _SAMPLE_CELLS:
                rows[line_index] = self.split_line(self.lines[line_index], delimiter)
                cell_count += len(rows[line_index])
        return rows

    def find_modal_shape(self, line_indices: Iterable[int]) -> tuple[str, int]:
        """Return the most frequent pair of delimiter and cell count among `line_indices`."""
        shapes = Counter(
            (delimiter, width)
            for line_index in line_indices
            for delimiter in self.list_delimiters(self.lines[line_index])
            if (width := len(self.split_line(self.lines[line_index], delimiter))) > 1
        )
        # Spaces have the lowest priority, since text cells often contain them.
        min_count = max(shapes.values(), default=0) / 2
        return max(
            shapes,
            key=lambda shape: (shape[0] != " " and shapes[shape] > min_count, shapes[shape]),
            default=(self.list_delimiters("")[0], 1),
        )


class SplitSample(Sample):
    """Rows that are already split into cells, presented as lines with one known delimiter."""

    DELIMITER = "\t"

    def __init__(self, rows: Iterable[Sequence[str]], options: ReadOptions) -> None:
        text = "".join(self.DELIMITER.join(map(_quote_cell, row)) + "\n" for row in rows)
        super().__init__(text, replace(options, quotes="cells"))

    def list_delimiters(self, line: str) -> list[str]:
        return [self.DELIMITER]


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _iterate_logical_lines(text: str, quotes: str | None) -> Iterator[str]:
    """Yield lines, joined where a quoted cell contains a line break, as in wrapped headings."""
    for logical_line in _JOINED_LINE.findall(text):
        lines = _LINE.findall(logical_line)
        if len(lines) > 1 and quotes != "cells" and (quotes == "text" or _are_data_rows(lines[0], lines[-1])):
            yield from lines
        else:
            yield logical_line


def _are_data_rows(first: str, last: str) -> bool:
    for delimiter in DELIMITERS:
        first_row, last_row = split_line(first, delimiter), split_line(last, delimiter)
        numeric_count = sum(is_number(left) and is_number(right) for left, right in zip(first_row, last_row))
        if len(first_row) == len(last_row) and numeric_count > 1:
            return True
    return False
