"""Type inference: the one type that represents every cell of a text column without loss."""

import re
import warnings
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...inputs import MAX_EXACT_INTEGER
from ...inputs.numbers import RowLocator
from .value_parsers import DATE_FORMATS, DATE_TYPES, convert_to_iso, find_date_types, match_cells, normalize_numbers


class ColumnParser(NamedTuple):
    """A type, and the notation in which a column's cells are parsed as that type."""

    type: pa.DataType
    notation: str  # "number", "word", "iso" or a key of DATE_FORMATS

    def parse(self, cells: pa.Array, decimal: str | None) -> pa.Array:
        if self.notation == "number":
            cells = normalize_numbers(cells, decimal)
        elif self.notation != "word":
            cells = convert_to_iso(cells, self.notation)
        return cells.cast(self.type)

    def parse_lossless(
        self, cells: pa.Array, is_skipped: pa.Array | None, decimal: str | None, target: pa.DataType
    ) -> pa.Array:
        """Parse `cells`, and raise ValueError if a cast to `target` would lose information."""
        cells = cells if is_skipped is None else self._mask_unparsable(cells, is_skipped, decimal)
        values = _narrow_to_float32(self.parse(cells, decimal), target)
        _require_midnight(values, target)
        return values

    def _mask_unparsable(self, cells: pa.Array, is_skipped: pa.Array, decimal: str | None) -> pa.Array:
        """Return `cells`, with null for those in skipped rows that this parser rejects."""
        if self.type == pa.string():
            return cells
        if self.notation == "number":
            pattern = _DECIMAL if self == _FLOAT else _INTEGER
            is_match = match_cells(normalize_numbers(cells, decimal), pattern)
        else:
            is_match = match_cells(cells, _BOOLEAN if self == _BOOL else _WITH_YEAR)
        is_retained = pc.and_(is_skipped, is_match.fill_null(False))
        is_parsable = self in _find_parsers(cells.filter(is_retained), decimal)
        return pc.if_else(pc.and_not(is_skipped, is_retained) if is_parsable else is_skipped, None, cells)


_INT, _UINT, _FLOAT = (ColumnParser(dtype, "number") for dtype in (pa.int64(), pa.uint64(), pa.float64()))
_BOOL, TEXT_PARSER = ColumnParser(pa.bool_(), "word"), ColumnParser(pa.string(), "word")
_DATES = [ColumnParser(datatype, notation) for notation in ("iso", *DATE_FORMATS) for datatype in DATE_TYPES]
_PARSERS_BY_PRIORITY = [_INT, _UINT, _FLOAT, _BOOL, *_DATES, TEXT_PARSER]

_PYTHON_MATCH_LIMIT = 32
_BOOLEAN = "(?i:true|false)"
_WITH_YEAR = ".*[0-9]{4}.*"
# Codes that only resemble numbers are excluded: 007, +41, 1E2, and more digits than a float holds.
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_EXPONENT = "(?:[0-9]{1,2}|[0-2][0-9]{2}|30[0-7])"
_DECIMAL = (
    rf"-?(?:0|[1-9][0-9]{{0,14}})(?:[eE][-+]{_EXPONENT})?"
    rf"|[-+]?(?:(?:0|[1-9][0-9]{{0,16}})\.[0-9]*|\.[0-9]+)(?:[eE][-+]?{_EXPONENT})?"
    "|NaN|nan|[-+]?(?:inf|Inf|Infinity)"
)
_EXTREME_DECIMAL = r"-?[1-9](?:\.[0-9]+)?e[-+]3[0-9]{2}"


class TypeInferrer:
    """Tracks the parsers that accept every cell so far. `expected_type` limits them to its category."""

    def __init__(self, name: str, expected_type: pa.DataType | None, date_order: str | None) -> None:
        self.name = name
        self.has_values = False
        self._expected_type = expected_type
        category = None if expected_type is None else _get_type_category(expected_type)
        self._candidates = set(_list_candidate_parsers(category, date_order))

    def observe_cells(
        self, cells: pa.Array, is_skipped: pa.Array | None, decimal: str | None, locate_row: RowLocator
    ) -> None:
        """Thread-safe: the only mutation is one in-place set intersection."""
        cells = cells if is_skipped is None else pc.if_else(is_skipped, None, cells)
        if cells.null_count == len(cells):
            return
        self.has_values = True
        if self._candidates == {TEXT_PARSER}:
            return
        previous_candidates = self._candidates.copy()
        self._candidates.intersection_update(_find_parsers(cells, decimal))
        if not self._candidates:
            row = _find_first_mismatch(cells, decimal, previous_candidates)
            raise ValueError(
                f"{locate_row(row)}, column {self.name!r}: {cells[row].as_py()!r} cannot be read as "
                f"{self._expected_type}, the column's existing type"
            )

    def select_parser(self) -> ColumnParser:
        if not self.has_values:
            return ColumnParser(self._expected_type or pa.string(), "word")
        best = next(parser for parser in _PARSERS_BY_PRIORITY if parser in self._candidates)
        if best.notation != "dmy" or best._replace(notation="mdy") not in self._candidates:
            return best
        message = (
            f"the dates in column {self.name!r} could be day first or month first; pass `date_order='dmy'` "
            "or `date_order='mdy'`"
        )
        if self._expected_type is not None:
            raise ValueError(message)
        warnings.warn(f"{message}. They are kept as text.", stacklevel=2)
        return TEXT_PARSER


def is_date_column(cells: pa.Array) -> bool:
    """Return whether all non-null `cells` are dates in one format."""
    return not _find_parsers(cells, None).isdisjoint(_DATES)


def _require_midnight(values: pa.Array, target: pa.DataType) -> None:
    if pa.types.is_date(target) and pa.types.is_timestamp(values.type):
        non_midnight = values.filter(pc.not_equal(pc.floor_temporal(values, unit="day"), values))
        if len(non_midnight):
            raise ValueError(f"{non_midnight[0]} would lose its time of day")


def _narrow_to_float32(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Return `values` as float32 if that is `target`. Text such as 0.1 must round-trip through float32."""
    if target != pa.float32() or values.type != pa.float64():
        return values
    narrowed = values.cast(target)
    round_tripped = narrowed.cast(pa.string()).cast(pa.float64())
    is_exact = pc.or_(pc.or_(pc.equal(round_tripped, values), pc.equal(narrowed, values)), pc.is_nan(values))
    if len(rounded := values.filter(pc.invert(is_exact))):
        raise ValueError(f"{rounded[0]} would be rounded")
    return narrowed


@cache
def _list_candidate_parsers(category: str | None, date_order: str | None) -> frozenset[ColumnParser]:
    excluded_notation = {"dmy": "mdy", "mdy": "dmy", None: None}[date_order]
    return frozenset(
        candidate
        for candidate in _PARSERS_BY_PRIORITY
        if candidate.notation != excluded_notation and category in (None, _get_type_category(candidate.type))
    )


def _get_type_category(datatype: pa.DataType) -> str:
    if pa.types.is_integer(datatype) or pa.types.is_floating(datatype):
        return "number"
    return "date" if pa.types.is_temporal(datatype) else str(datatype)


def _find_parsers(cells: pa.Array, decimal: str | None) -> set[ColumnParser]:
    cells = cells.drop_null()
    if not len(cells):
        return set(_PARSERS_BY_PRIORITY)
    if numbers := _find_number_parsers(cells[:1], decimal) and _find_number_parsers(cells, decimal):
        return {*numbers, TEXT_PARSER}
    if _matches_all(cells, _BOOLEAN):
        return {_BOOL, TEXT_PARSER}
    notations = ("iso", *DATE_FORMATS) if _matches_all(cells[:1], _WITH_YEAR) else ()
    date_parsers = (
        ColumnParser(datatype, notation) for notation in notations for datatype in find_date_types(cells, notation)
    )
    return {*date_parsers, TEXT_PARSER}


def _find_number_parsers(cells: pa.Array, decimal: str | None) -> list[ColumnParser]:
    if _are_small_unsigned_integers(cells):
        return [_INT, _UINT, _FLOAT]
    normalized = normalize_numbers(cells, decimal)
    if normalized.null_count:
        return []
    if not _matches_all(normalized, _INTEGER):
        return [_FLOAT] if _matches_all(normalized, _DECIMAL) or _are_floats_with_extremes(normalized) else []
    for parser in (_INT, _UINT):
        try:
            low, high = pc.min_max(normalized.cast(parser.type)).as_py().values()
        except pa.ArrowInvalid:
            continue
        is_unsigned = not pc.any(pc.starts_with(normalized, "-")).as_py()
        return [parser] + [_UINT] * is_unsigned + [_FLOAT] * (max(-low, high) <= MAX_EXACT_INTEGER)
    return []


def _are_floats_with_extremes(cells: pa.Array) -> bool:
    """Accept exponents at the limits of float64, as in no-data values, if the digits round-trip."""
    if not _matches_all(cells, f"{_DECIMAL}|{_EXTREME_DECIMAL}"):
        return False
    extremes = pc.unique(cells.filter(pc.invert(match_cells(cells, _DECIMAL)))).to_pylist()
    return all(repr(float(cell)) == cell for cell in extremes)


def _are_small_unsigned_integers(cells: pa.Array) -> bool:
    """A fast path for the most common column type, several times faster than a regular expression."""
    if not pc.all(pc.ascii_is_decimal(cells)).as_py():
        return False
    lengths = pc.binary_length(cells)
    leading_zero_lengths = lengths.filter(pc.starts_with(cells, "0"))
    return pc.max(lengths).as_py() <= 15 and (pc.max(leading_zero_lengths).as_py() or 1) == 1


def _matches_all(cells: pa.Array, pattern: str) -> bool:
    # Arrow compiles the pattern on every call, which costs more than Python takes for a few cells.
    match = re.compile(pattern).fullmatch
    if not all(match(cell) for cell in cells[:_PYTHON_MATCH_LIMIT].to_pylist()):
        return False
    return len(cells) <= _PYTHON_MATCH_LIMIT or pc.all(match_cells(cells, pattern)).as_py()


def _find_first_mismatch(cells: pa.Array, decimal: str | None, parsers: set[ColumnParser]) -> int:
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        if parsers & _find_parsers(cells[:middle], decimal):
            low = middle
        else:
            high = middle
    return low
