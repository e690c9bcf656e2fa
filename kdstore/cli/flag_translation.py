"""Translates the Python parameters that library messages name into a command's flags.

A message names a parameter in backticks: `columns=`, `decimal=','` or `lat='y', lon='x'`. An option stands
for the parameter that has its destination name, so click's option table is the only mapping.
"""

import ast
import re
import shlex
from collections.abc import Sequence

import click

_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A string literal outside backticks is the user's data, such as a column name, and is matched to skip it.
_SPAN_OR_LITERAL = rf"`(?P<span>(?:{_STRING_LITERAL}|[^`'\"])+)`|(?<!\w)b?(?:{_STRING_LITERAL})"


class ChoiceFlag(click.Option):
    """A flag for a library parameter that has two string values, such as `invalid`."""

    def __init__(self, declarations: Sequence[str], *, absent: str, present: str, help: str) -> None:
        def choose_value(_context: click.Context, _option: click.Parameter, is_present: bool) -> str:
            return present if is_present else absent

        # Releases of click disagree on what a flag_value with a default means, but not on a plain flag.
        super().__init__(declarations, is_flag=True, help=help, callback=choose_value)
        self.present = present


def translate_parameters(message: str, command: click.Command, arguments: Sequence[str]) -> str:
    """Return `message` with each backtick span replaced by the equivalent flags of `command`.

    A span stays if `command` has no equivalent, or if it occurs in the user's command-line `arguments`.
    """
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def translate_span(match: re.Match[str]) -> str:
        if match["span"] is None or any(match[0] in argument for argument in arguments):
            return match[0]
        flags = [
            _format_flag(options[name], value) if name in options else None
            for name, value in _parse_keywords(match["span"])
        ]
        return " ".join(filter(None, flags)) if flags and all(flags) else match[0]

    return re.sub(_SPAN_OR_LITERAL, translate_span, message)


def _parse_keywords(span: str) -> list[tuple[str | None, ast.expr | None]]:
    """Return the keyword arguments in `span`, with None for an omitted value; [] if it has other syntax."""
    if re.fullmatch(r"\w+=?(, \w+=?)*", span):
        return [(name, None) for name in re.findall(r"\w+", span)]
    try:
        call = ast.parse(f"call({span})", mode="eval").body
    except SyntaxError:
        return []
    if not isinstance(call, ast.Call) or call.args:
        return []
    return [(keyword.arg, keyword.value) for keyword in call.keywords]


def _format_flag(option: click.Option, value: ast.expr | None) -> str | None:
    """Return the command-line text that gives `option` this value, or None if there is none."""
    flag = max(option.opts, key=len)
    if value is None:
        return flag
    if option.is_flag:
        enabled_value = option.present if isinstance(option, ChoiceFlag) else True
        return flag if isinstance(value, ast.Constant) and value.value == enabled_value else None
    elements = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
    texts = [_format_element(element) for element in elements]
    arguments = texts if option.multiple else [",".join(texts)]
    return " ".join(f"{flag} {shlex.quote(argument)}" for argument in arguments)


def _format_element(element: ast.expr) -> str:
    is_string = isinstance(element, ast.Constant) and isinstance(element.value, str)
    return ast.literal_eval(element) if is_string else ast.unparse(element)
