"""Formats Arrow tables as text, a column at a time: CSV, JSON Lines, and aligned columns."""

import json
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..readers.delimited.formula_escaping import escape_formulas
from .control_characters import escape_control_characters
from .timezones import convert_to_local_time

# Semicolons and tabs are quoted too, because some spreadsheets split on them.
_NEEDS_QUOTES = '[",;\t\r\n]'
# JSON has no infinity, but parsers read a number this large as one.
_JSON_INFINITY = "1e999"
_JSON_ESCAPES = {char: json.dumps(char)[1:-1] for char in ["\\", '"', *map(chr, range(0x20))]}


def format_csv_header(names: Sequence[str], *, raw: bool) -> memoryview:
    return format_csv_rows(pa.table([[name] for name in names], names=names), raw=raw)


def format_csv_rows(table: pa.Table, *, raw: bool) -> memoryview:
    cells = [
        _format_csv_strings(column, raw=raw) if _is_text(column.type) else _cast_to_text(column)
        for column in _get_contiguous_columns(table)
    ]
    cells[-1] = pc.binary_join_element_wise(cells[-1], "\n", "", null_handling="replace")
    return _get_string_buffer(pc.binary_join_element_wise(*cells, ",", null_handling="replace"))


def format_json_lines(table: pa.Table) -> memoryview:
    tokens: list[str | pa.Array] = []
    for name, column in zip(table.column_names, _get_contiguous_columns(table)):
        key = f"{',' if tokens else '{'}{json.dumps(name, ensure_ascii=False)}:"
        tokens += key, _format_json_values(column)
    return _get_string_buffer(
        pc.binary_join_element_wise(*tokens, "}\n", "", null_handling="replace", null_replacement="null")
    )


class AlignedTableFormatter:
    """Aligns columns for a terminal. Widths grow as batches arrive, so that no batch waits for the next."""

    def __init__(self, names: Sequence[str], distance_index: int | None, unit: str | None) -> None:
        """The column at `distance_index` is rounded, and its header shows `unit`."""
        self._distance_index = distance_index
        self._headers = list(names)
        if distance_index is not None and unit:
            self._headers[distance_index] += f" ({unit})"
        self._widths = [0] * len(names)
        self._needs_header = True

    def format_rows(self, table: pa.Table) -> Iterator[bytes]:
        """Yield one line at a time, since one long cell widens every line."""
        columns = []
        for index, (header, values) in enumerate(zip(self._headers, _get_contiguous_columns(table))):
            if index == self._distance_index:
                texts = [None if value is None else f"{value:.6g}" for value in values.to_pylist()]
            else:
                texts = _cast_to_text(values).to_pylist()
            texts = [header, *texts] if self._needs_header else texts
            cells = [escape_control_characters(text or "") for text in texts]
            widths = list(map(_measure_display_width, cells))
            self._widths[index] = max_width = max([self._widths[index], *widths])
            paddings = map(" ".__mul__, [max_width - width for width in widths])
            is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
            left, right = (paddings, cells) if is_number else (cells, paddings)
            columns.append(map(str.__add__, left, right))
        self._needs_header = False
        return (("  ".join(row).rstrip() + "\n").encode() for row in zip(*columns))


def _measure_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def check_text_representable(schema: pa.Schema) -> None:
    predicates = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null, _is_text)
    for field in schema:
        if not any(predicate(field.type) for predicate in predicates):
            raise ValueError(f"column {field.name!r} holds {field.type}, which has no text form; write a .parquet file")


def _get_contiguous_columns(table: pa.Table) -> list[pa.Array]:
    return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]


def _is_text(arrow_type: pa.DataType) -> bool:
    return pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type)


def _get_string_buffer(lines: pa.Array) -> memoryview:
    """Arrow stores strings contiguously, so their data buffer is the concatenated text."""
    if not len(lines):
        return memoryview(b"")
    _, offsets, data = lines.buffers()
    return memoryview(data)[: np.frombuffer(offsets, np.int32)[len(lines)]]


def _cast_to_text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type) and pc.any(is_nan := pc.is_nan(column)).as_py():
        column = pc.if_else(is_nan, None, column)
    if timezone := getattr(column.type, "tz", None):
        times, suffixes, suffix_indices = convert_to_local_time(column.to_numpy(zero_copy_only=False), timezone)
        offsets = pa.array(suffixes, pa.string()).take(suffix_indices)
        return pc.binary_join_element_wise(_cast_to_text(pa.array(times)), offsets, "")
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring(column.cast(pa.string()), " ", "T")
    return column.cast(pa.string())


def _format_csv_strings(column: pa.Array, *, raw: bool) -> pa.Array:
    cells = column.cast(pa.string())
    if not raw:
        cells = escape_formulas(cells)
    if pc.any(needs_quotes := pc.match_substring_regex(cells, _NEEDS_QUOTES)).as_py():
        cells = pc.if_else(needs_quotes, _add_quotes(pc.replace_substring(cells, '"', '""')), cells)
    return cells


def _format_json_values(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        texts = _cast_to_text(column.cast(pa.float64()))
        has_infinity = pc.any(pc.is_inf(column)).as_py()
        return pc.replace_substring(texts, "inf", _JSON_INFINITY) if has_infinity else texts
    texts = _cast_to_text(column)
    if _is_text(column.type):
        data = texts.buffers()[2].to_pybytes() if texts.buffers()[2] else b""
        for char, escape in _JSON_ESCAPES.items():
            if char.encode() in data:
                texts = pc.replace_substring(texts, char, escape)
    return _add_quotes(texts) if _is_text(column.type) or pa.types.is_temporal(column.type) else texts


def _add_quotes(cells: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', cells, '"', "")
