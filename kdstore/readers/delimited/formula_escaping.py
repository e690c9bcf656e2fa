"""The apostrophe that stops a spreadsheet from evaluating text in kdstore's CSV output, and its removal."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

# Text that already looks escaped gets one more apostrophe, which makes the escape reversible.
_ESCAPED_TEXT = "'*(?:[\t\r]|[ \t\r\n]*[-=+@\uff0d\uff1d\uff0b\uff20])"
_ESCAPED_CELL = re.compile(f"'{_ESCAPED_TEXT}")
_FIRST_OUTPUT_COLUMNS = ("query", "id")


def escape_formulas(cells: pa.Array) -> pa.Array:
    needs_escape = pc.match_substring_regex(cells, f"^{_ESCAPED_TEXT}")
    if not pc.any(needs_escape).as_py():
        return cells
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", cells, ""), cells)


def unescape_formulas(cells: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    has_escape = pc.match_substring_regex(cells, f"^{_ESCAPED_CELL.pattern}")
    return pc.if_else(has_escape, pc.utf8_slice_codeunits(cells, 1), cells)


def is_escaped(cell: str) -> bool:
    return _ESCAPED_CELL.match(cell) is not None


def is_command_output(headings: Sequence[str], delimiter: str) -> bool:
    """Return whether a header starts as the commands' CSV does. In other files an apostrophe is data."""
    return delimiter == "," and headings[0] in _FIRST_OUTPUT_COLUMNS
