"""Parsers for numbers (either decimal mark, thousands separators) and for dates in common formats."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...inputs import MAX_EXACT_INTEGER
from ...inputs.numbers import RowLocator, require_exact_integer
from ...runtime.arrow_bridge import NULL, make_string_array
from ..source import SKIP_HINT

_MINUS = "\N{MINUS SIGN}"
_GROUP_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
# The patterns below are for both Python's re and Arrow's RE2.
_PLAIN_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_COORDINATE_PAIR = re.compile(
    r"[-+][0-9.]{2,}[-+][0-9.]{2,}/?|(?i:point)\s*\(.*\)|[(\[]?-?\d+\.\d+[,; ]\s*-?\d+\.\d+[)\]]?"
)

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NAME = f"(?P<month>(?i:{'|'.join(_MONTHS)}))(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\\.?"
_YEAR, _MONTH, _DAY = "(?P<year>[0-9]{4})", "(?P<month>[0-9]{1,2})", "(?P<day>[0-9]{1,2})"
_OPTIONAL_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]?"
_TIME = (
    "(?:,?[ T](?P<hour>[0-9]{1,2})(?P<minutes_seconds>:[0-9][0-9:.]*)?"
    f"(?:{_OPTIONAL_SPACE}(?P<meridiem>[AaPp])\\.?[Mm]\\.?)?(?: ?(?P<zone>Z|UTC|GMT|[-+][0-9][0-9:]+))?)?"
)

# Formats other than ISO 8601. Only "dmy" and "mdy" can both match one cell.
DATE_FORMATS = {
    "ymd": f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    "dots": f"{_DAY}\\.{_MONTH}\\.{_YEAR}",
    "dmy": f"{_DAY}[-/]{_MONTH}[-/]{_YEAR}",
    "mdy": f"{_MONTH}[-/]{_DAY}[-/]{_YEAR}",
    "day, month name": f"{_DAY}[- ]{_MONTH_NAME}[- ]{_YEAR}",
    "month name, day": f"{_MONTH_NAME} {_DAY},? {_YEAR}",
}
_EMPTY, _DASH, _T, _Z = make_string_array("", "-", "T", "Z")
_TIME_UNITS = ("s", "ms", "us", "ns")
_LOCAL_TYPES = [pa.date32(), *(pa.timestamp(unit) for unit in _TIME_UNITS)]
_UTC_TYPES = [pa.timestamp(unit, "UTC") for unit in _TIME_UNITS]
DATE_TYPES = _LOCAL_TYPES + _UTC_TYPES


def _get_group_separators(decimal: str | None) -> str:
    """Return the thousands separators. "." or "," is one only if the other is the `decimal` mark."""
    return _GROUP_SEPARATORS + {".": ",", ",": ".", None: ""}[decimal]


def _make_number_pattern(decimal: str | None) -> str:
    mark = re.escape(decimal or ".")
    integer_part = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_get_group_separators(decimal)}][0-9]{{3}})+)"
    return rf"[-+{_MINUS}]?(?:{integer_part}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+{_MINUS}]?[0-9]+)?"


_NUMBER_PATTERNS = {mark: re.compile(_make_number_pattern(mark)) for mark in ".,"}


def find_decimal_marks(cell: str) -> set[str]:
    """Return the decimal marks with which `cell` parses as a number: none, one or both."""
    return {mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)}


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the most frequent unambiguous mark: 1,5 implies a comma, but 1,500 and 15 imply nothing."""
    unambiguous_marks = [marks.pop() for cell in cells if len(marks := find_decimal_marks(cell)) == 1]
    return max(".,", key=unambiguous_marks.count) if unambiguous_marks else None


def is_coordinate_pair(cell: str) -> bool:
    return _COORDINATE_PAIR.fullmatch(cell) is not None


def match_cells(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def normalize_numbers(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Rewrite numbers in the syntax that Arrow parses. Other cells are unchanged or become null."""
    data = cells.buffers()[2]
    content = b"" if data is None else data.to_pybytes()
    rewrites = (
        dict.fromkeys(_get_group_separators(decimal), "") | {_MINUS: "-"} | ({",": "."} if decimal == "," else {})
    )
    replacements = {old: new for old, new in rewrites.items() if old.encode() in content}
    if replacements:
        cells = pc.if_else(match_cells(cells, _make_number_pattern(decimal)), cells, None)
    for old, new in replacements.items():
        cells = pc.replace_substring(cells, old, new)
    return cells


def parse_numbers(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Return `cells` as float64, with null for those that are not numbers."""
    return _mask_non_numbers(cells, decimal).cast(pa.float64())


def _mask_non_numbers(cells: pa.Array, decimal: str | None) -> pa.Array:
    normalized = normalize_numbers(cells, decimal)
    return pc.if_else(match_cells(normalized, _PLAIN_NUMBER), normalized, None)


def parse_coordinate(
    cells: pa.Array, name: str, decimal: str | None, locate_row: RowLocator, *, skip_invalid: bool
) -> np.ndarray:
    """Parse the trimmed `cells` of one axis. With `skip_invalid`, a non-numeric cell becomes NaN."""
    numbers = _mask_non_numbers(cells, decimal)
    if numbers.null_count and not skip_invalid:
        row = pc.index(numbers.is_null(), True).as_py()
        raise ValueError(f"{locate_row(row)}, column {name!r}: {_describe_invalid_coordinate(cells[row].as_py())}")
    values = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
    for row in np.flatnonzero(np.isfinite(values) & (np.abs(values) >= MAX_EXACT_INTEGER)).tolist():
        if (text := numbers[row].as_py()).lstrip("+-").isdigit():
            require_exact_integer(int(text), name, locate_row, row)
    return values


def _describe_invalid_coordinate(cell: str | None) -> str:
    if not cell:
        return f"the coordinate is empty. {SKIP_HINT}"
    if is_coordinate_pair(cell):
        return f"{cell[:60]!r} holds both coordinates in one field; split it into two columns."
    if find_decimal_marks(cell):
        return (
            f"the decimal mark of {cell[:60]!r} is ambiguous or differs from the rest of the file. Correct "
            "the cell, or pass `decimal='.'` or `decimal=','`"
        )
    return f"{cell[:60]!r} is not a decimal number. {SKIP_HINT}"


def convert_to_iso(cells: pa.Array, notation: str) -> pa.Array:
    """Return `cells` as ISO 8601 text, with null for those that do not match `notation`."""
    if notation == "iso":
        return cells
    groups = pc.extract_regex(cells, f"^{DATE_FORMATS[notation]}{_TIME}$")
    year, month, day, hour, minutes_seconds, meridiem, zone = (
        pc.struct_field(groups, name)
        for name in ("year", "month", "day", "hour", "minutes_seconds", "meridiem", "zone")
    )
    if "name" in notation:
        month = pc.index_in(pc.ascii_lower(month), make_string_array("", *_MONTHS)).cast(pa.string())
    date = pc.binary_join_element_wise(year, pc.ascii_lpad(month, 2, "0"), pc.ascii_lpad(day, 2, "0"), _DASH)
    zone = pc.if_else(pc.is_in(zone, make_string_array("UTC", "GMT")), _Z, zone)
    timestamp = pc.binary_join_element_wise(
        date, _T, _convert_to_24_hour(hour, minutes_seconds, meridiem), minutes_seconds, zone, _EMPTY
    )
    return pc.if_else(pc.equal(hour, _EMPTY), date, timestamp)


def _convert_to_24_hour(hour: pa.Array, minutes_seconds: pa.Array, meridiem: pa.Array) -> pa.Array:
    """Return the hour as two digits. Null for 13 PM, and for a number without minutes or AM/PM."""
    padded = pc.ascii_lpad(hour, 2, "0")
    hours_24 = pc.if_else(pc.equal(minutes_seconds, _EMPTY), NULL, padded)
    if not pc.any(pc.not_equal(meridiem, _EMPTY)).as_py():
        return hours_24
    labels = make_string_array(*(f"{index % 12 or 12:02}{'ap'[index // 12]}" for index in range(24)))
    hours = pc.index_in(pc.binary_join_element_wise(padded, pc.ascii_lower(meridiem), _EMPTY), labels)
    return pc.if_else(pc.equal(meridiem, _EMPTY), hours_24, pc.ascii_lpad(hours.cast(pa.string()), 2, "0"))


def find_date_types(cells: pa.Array, notation: str) -> list[pa.DataType]:
    """Return the types that can represent all the non-null `cells`, parsed with `notation`."""
    for types in (_LOCAL_TYPES, _UTC_TYPES):
        for index, coarsest in enumerate(types):
            # Arrow is slow to reject a full column, so test one cell first.
            if _try_parse(cells[:1], notation, coarsest) is None:
                continue
            if (timestamps := _try_parse(cells, notation, coarsest)) is not None:
                # Nanoseconds, the last type, cover only 1677 to 2262.
                return types[index:] if _try_cast(timestamps, types[-1]) is not None else types[index:-1]
    return []


def _try_parse(cells: pa.Array, notation: str, target: pa.DataType) -> pa.Array | None:
    iso = convert_to_iso(cells, notation)
    return None if iso.null_count else _try_cast(iso, target)


def _try_cast(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        return values.cast(target)
    except pa.ArrowInvalid:
        return None
