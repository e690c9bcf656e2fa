"""Splitting single lines into cells, for the sample and for lines with ambiguous quotes."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from .value_parsers import find_decimal_marks

# Commas come late because they are also decimal marks. A space stands for any run of whitespace.
DELIMITERS = "\t;|, "
COMMENT = re.compile(r"\s*(?:#+|//)\s*")
QUOTED = r'"(?:[^"]++|"")*+'  # up to the closing quote
LF, CR = b"\n\r"
_NON_FINITE_LITERALS = ("nan", "inf", "-inf")


def count_lines(data: bytes) -> int:
    text = np.frombuffer(data, np.uint8)
    line_end_count = np.count_nonzero(text == LF)
    if b"\r" in data:
        line_end_count += np.count_nonzero((text[:-1] == CR) & (text[1:] != LF)) + data.endswith(b"\r")
    return int(line_end_count)


def split_line(line: str, delimiter: str, *, quoted: bool = True) -> list[str]:
    """Return the trimmed cells. A quote that does not enclose an entire cell is literal."""
    line = line.replace("\t", " ").strip() if delimiter == " " else line.rstrip("\r\n")
    if not quoted or '"' not in line:
        return line.split() if delimiter == " " else [cell.strip() for cell in line.split(delimiter)]
    cells = _compile_cell_pattern(delimiter).findall(delimiter + line)
    return [(enclosed[1:].replace('""', '"') or unquoted).strip() for enclosed, unquoted in cells]


@cache
def _compile_cell_pattern(delimiter: str) -> re.Pattern[str]:
    separator = re.escape(delimiter)
    return re.compile(rf'{separator} *+(?:({QUOTED})" *?(?={separator}|\Z)|([^{separator}]*))')


def is_blank(line: str) -> bool:
    return not line.strip(DELIMITERS + '"\r\n')


def find_delimiters(line: str) -> list[str]:
    text = line.strip()
    text += " " * ("\t" in text)  # a tab also counts as whitespace
    return [delimiter for delimiter in DELIMITERS if delimiter in text] or [","]


def is_number(cell: str) -> bool:
    return bool(find_decimal_marks(cell)) or cell.lower() in _NON_FINITE_LITERALS


def has_numbers_at(row: Sequence[str], positions: Iterable[int]) -> bool:
    return all(position < len(row) and is_number(row[position]) for position in positions)
