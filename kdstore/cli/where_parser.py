"""Parses conditions such as ``population>100000`` into the arguments of `Index.where`."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, cast

import numpy as np

from ..readers.coordinate_columns import find_column, find_name_matches, get_axis_names
from ..type_aliases import Operator
from .shared_options import convert_to_usage_error

if TYPE_CHECKING:
    from kdstore import Index

type _Value = str | float | Decimal

_OPERATOR = re.compile(
    r"[=!<>]=|[=<>]|(?<=\s)(?:(?:not\s+)?in(?=[\s(\[])|is(?:\s+not)?(?=\s+(?:missing|null|none)\s*$))", re.IGNORECASE
)
_QUOTED = re.compile(r"""(["']).*\1""", re.DOTALL)
_LIST_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]+?)\s*(?:,|$)""")


def parse_conditions(
    index: Index, expressions: Sequence[str], flag: str
) -> list[tuple[str, Operator, _Value | list[_Value] | None]]:
    """Return a (column, operator, value) that `index` accepts for each expression."""
    conditions = []
    types = dict.fromkeys(index.names or (), index.dtype.name) | index.columns
    columns = list(types)
    for expression in expressions:
        with convert_to_usage_error(flag):
            name, operator, text = _split_condition(expression, columns)
            if not find_name_matches(name, columns) and find_name_matches(name, get_axis_names(index)):
                raise ValueError(f"the index's coordinates have no names; select by {name!r} with kdstore box")
            column = columns[find_column(name, columns)]
            value: _Value | list[_Value] | None = None
            if operator.endswith("in"):
                items = _LIST_ITEM.findall(text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text)
                value = [_parse_value(item, column, types[column], operator) for item in items]
            elif not operator.startswith("is"):
                value = _parse_value(text, column, types[column], operator)
            index.where(column, operator, value)  # validates the condition
            conditions.append((column, operator, value))
    return conditions


def _split_condition(expression: str, columns: list[str]) -> tuple[str, Operator, str]:
    """Return the name, operator and value text. A name may contain an operator, as "area in km2" does."""
    splits = [
        (_strip_quotes(expression[: match.start()].strip()), match[0], expression[match.end() :].strip())
        for match in _OPERATOR.finditer(expression)
    ]
    if not splits:
        raise ValueError(
            f"{expression!r} is not a condition such as 'population>100000' or 'country in CH,IT'. "
            "Quote the condition, or the shell treats < and > as redirection"
        )
    name, operator, text = next((split for split in splits if find_name_matches(split[0], columns)), splits[0])
    if not text:
        raise ValueError(f"{expression!r} has no value to compare with")
    return name, cast(Operator, "==" if operator == "=" else " ".join(operator.lower().split())), text


def _strip_quotes(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) and text[0] not in text[1:-1] else text


def _parse_value(text: str, column: str, type_name: str, operator: str) -> _Value:
    literal = _strip_quotes(text)
    is_quoted = literal != text
    if not is_quoted and re.search("[<>=]", text):
        raise ValueError(f"{text!r} looks like more than one condition. Repeat the flag for each, or quote the value")
    if type_name == "text":
        # As text, "9" is greater than "100", which is never the intent.
        if not is_quoted and operator[0] in "<>" and re.fullmatch(r"[-+]?[0-9][-0-9.,_e/]*", text):
            raise ValueError(
                f"column {column!r} is text, because not all of its cells are numbers or dates of one type. "
                f'To compare alphabetically, quote the value: "{text}"'
            )
        return literal
    if type_name.startswith("datetime"):
        return literal  # `where` parses it, in the column's time zone unless it has an offset
    try:
        if type_name == "bool":
            return {"true": True, "false": False, "1": True, "0": False}[literal.lower()]
        if re.fullmatch(r"[-+]?[0-9_]+", literal):
            return int(literal)
        with np.errstate(over="ignore"):  # 0.1 must equal the float32 that is printed as 0.1
            rounded = float(np.float32(literal) if type_name == "float32" else np.float64(literal))
        # The exact value matters for an integer column, and where the float overflows or underflows.
        return rounded if type_name.startswith("float") and 0 < abs(rounded) < np.inf else Decimal(literal)
    except KeyError, ValueError:
        example = "true" if type_name == "bool" else "2.5"
        raise ValueError(f"column {column!r} holds {type_name}, such as {example}, not {literal!r}") from None
