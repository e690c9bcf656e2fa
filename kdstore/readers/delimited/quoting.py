"""Distinguishing quotes that enclose a cell from literal quotes in its text."""

import re
from typing import NamedTuple

import numpy as np

from .tokenizer import CR, LF, QUOTED, count_lines, has_numbers_at, is_blank, is_number, split_line

QUOTE = ord('"')
LITERAL_QUOTES_HINT = "pass `quotes='text'` if the file's quotes are literal characters"
# A quote that is still open after this many bytes is classified without reading to its end.
_MAX_LOOKAHEAD_BYTES = 1 << 20
_MAX_INSPECTED_LINES = 50
_IS_LETTER = np.array([bytes([byte]).isalpha() for byte in range(256)])


class Dialect(NamedTuple):
    """The structure of a file's records."""

    delimiter: str
    width: int
    positions: tuple[int, ...]  # of the coordinates
    quotes: str | None  # the `quotes` option


def normalize_quotes(data: bytes, dialect: Dialect, first_line: int, *, is_last_chunk: bool) -> bytes:
    """Rewrite cells such as ``5" pipe``, ``"Big" Ben``, ``  "a, b"`` and a ditto mark in standard quoting.

    Otherwise Arrow would drop their quotes, or merge the following rows into the cell.
    """
    if dialect.quotes != "text" and _has_standard_quoting(data, dialect, is_last_chunk=is_last_chunk):
        return data
    terminators = re.escape(dialect.delimiter) + r"\r\n"
    padding = "" if dialect.delimiter == " " else " *+"
    enclosed = rf'{padding}(?P<enclosed>{QUOTED}(?:(?P<closed>")|\Z)){padding}(?![^{terminators}])'
    literal = rf'[^{terminators}"]*+"[^{terminators}]*+'
    any_cell_pattern, literal_pattern = (
        re.compile(rf"(?<![^{terminators}])(?:{cell})".encode()) for cell in (f"{enclosed}|{literal}", literal)
    )
    pattern = literal_pattern if dialect.quotes == "text" else any_cell_pattern
    fragments: list[bytes] = []
    offset = 0
    while cell := pattern.search(data, offset):
        quoted_cell = cell["enclosed"] if pattern is any_cell_pattern else None
        if (
            quoted_cell
            and dialect.quotes is None
            and _is_literal_quote(cell, dialect, first_line, is_last_chunk=is_last_chunk)
        ):
            cell, quoted_cell = literal_pattern.match(data, cell.start()) or cell, None
        fragments += data[offset : cell.start()], quoted_cell or b'"' + cell[0].replace(b'"', b'""') + b'"'
        offset = cell.end()
    return b"".join([*fragments, data[offset:]])


def _has_standard_quoting(data: bytes, dialect: Dialect, *, is_last_chunk: bool) -> bool:
    """Return whether every quote is at a cell boundary, and no quoted cell could contain records."""
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == QUOTE)
    is_boundary = np.zeros(256, bool)
    is_boundary[[QUOTE, LF, CR, ord(dialect.delimiter)]] = True
    # Clipping makes a quote at either end its own neighbor, which counts as a boundary.
    before, after = text.take(quotes[0::2] - 1, mode="clip"), text.take(quotes[1::2] + 1, mode="clip")
    if not (is_boundary[before].all() and is_boundary[after].all()) or (is_last_chunk and len(quotes) % 2):
        return False
    line_ends = np.flatnonzero((text == LF) | (text == CR) if b"\r" in data else text == LF)
    is_inside = np.searchsorted(quotes, line_ends) % 2 == 1
    if dialect.quotes == "cells" or not is_inside.any():
        return True
    delimiters = np.flatnonzero(text == ord(dialect.delimiter))
    delimiter_counts = np.diff(np.searchsorted(delimiters, line_ends), prepend=0, append=len(delimiters))
    record_indices = np.concatenate([[0], np.cumsum(~is_inside)])
    if np.diff(record_indices[delimiter_counts >= dialect.width - 1]).all():
        return True
    # Addresses have as many commas as rows do, but only words between them.
    separators = np.sort(np.concatenate([delimiters, line_ends]), kind="stable")
    quote_ranks = np.searchsorted(quotes, separators)
    is_enclosed = (quote_ranks[:-1] == quote_ranks[1:]) & (quote_ranks[1:] % 2 == 1)
    starts, stops = separators[:-1][is_enclosed], separators[1:][is_enclosed]
    first, last = text[starts + 1], text[stops - 1]
    is_word = (_IS_LETTER[first] | _IS_LETTER[last]) & ~np.isin(first, list(b"nN"))  # NA, NaN or null
    is_line_end = (text[starts] == CR) & (first == LF)
    return bool((is_word | is_line_end).all())


def _is_literal_quote(cell: re.Match[bytes], dialect: Dialect, first_line: int, *, is_last_chunk: bool) -> bool:
    """Return whether a quote that appears to enclose several lines is a literal in the first line."""
    data, body, is_closed = cell.string, cell["enclosed"], bool(cell["closed"])
    if is_closed and b"\n" not in body and b"\r" not in body:
        return False
    if not (is_closed or is_last_chunk or len(body) > _MAX_LOOKAHEAD_BYTES):
        return False
    delimiter, width, positions, _ = dialect
    lines = _get_spanned_lines(cell)
    rows = [_split_single_line(line, dialect) for line in lines]
    if min(len(rows[0]), len(rows[-1])) < width:
        return False

    inner = body[1 : len(body) - is_closed]
    separator = delimiter.encode()
    separators = separator + b"\r\n"
    is_ditto = inner[:1] in separators and (not is_closed or inner[-1:] in separators)
    # Records pasted into a cell do not begin and end in the middle.
    is_interior = delimiter in lines[0].partition('"')[0] and delimiter in lines[-1].rpartition('"')[2]
    # Cells rarely contain tabs, and tab-separated files are often written without quoting.
    is_unquoted_tsv = delimiter == "\t" and (is_interior or not is_closed or len(body) > _MAX_LOOKAHEAD_BYTES)
    are_complete = all(len(row) == width for row in rows)
    if are_complete and (is_ditto or is_unquoted_tsv):
        return True
    if not is_closed and is_last_chunk:
        return False

    merged_row = split_line("\n".join(lines), delimiter)
    point_count = sum(len(row) >= width and has_numbers_at(row, positions) for row in rows)
    could_be_points = all(
        not row[position] or is_number(row[position]) for row in (rows[0], rows[-1]) for position in positions
    )
    if point_count <= has_numbers_at(merged_row, positions) and not (is_interior and could_be_points):
        return False
    if is_closed and are_complete and len(merged_row) != width and len(lines) <= _MAX_INSPECTED_LINES:
        return True
    line_number = first_line + count_lines(data[: cell.start()])
    raise ValueError(
        f"line {line_number}: a quote opens a cell that appears to contain complete rows. Remove the quote, "
        f"or {LITERAL_QUOTES_HINT}, or `quotes='cells'` if they enclose cells"
    )


def _split_single_line(line: str, dialect: Dialect) -> list[str]:
    """Split one line, ignoring quotes if two literal ones would merge cells."""
    cells = split_line(line, dialect.delimiter)
    if len(cells) < dialect.width:
        unquoted_cells = split_line(line, dialect.delimiter, quoted=False)
        return unquoted_cells if len(unquoted_cells) == dialect.width else cells
    return cells


def _get_spanned_lines(cell: re.Match[bytes]) -> list[str]:
    """Return the non-blank lines that `cell` spans, omitting the middle of a long span."""
    data = cell.string
    start = cell.start()
    while start and data[start - 1] not in (LF, CR):
        start -= 1
    rest = re.compile(rb"[^\r\n]*").match(data, cell.end()) or cell
    lines = data[start : rest.end()].splitlines()
    del lines[_MAX_INSPECTED_LINES:-1]
    decoded = (line.decode(errors="replace") for line in lines)
    return [line for line in decoded if '"' in line or not is_blank(line)]
