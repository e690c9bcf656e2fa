"""Reads a kernel's parameters from its annotations, and flattens them into a *frame* of 64-bit words."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# By parameter path: an integer's value, an array's dtype code, or 0 for an empty array.
Pins = Mapping[str, int | str]


class Parameter(NamedTuple):
    path: str  # as in "tree.padding.slot_count"
    python_type: Any  # int, float, a NamedTuple class, or None for an array
    dtype_codes: tuple[str, ...] = ()  # the dtypes that an array may have
    fields: tuple[Parameter, ...] = ()


def get_parameters(owner: Any, protocol_types: Mapping[str, type], prefix: str = "") -> list[Parameter]:
    """`owner` is a kernel or a NamedTuple. `protocol_types` gives each protocol parameter's class."""
    hints = typing.get_type_hints(owner, include_extras=True)
    parameters = []
    for name in getattr(owner, "_fields", None) or [name for name in hints if name != "return"]:
        path = prefix + name
        hint = protocol_types.get(path, hints[name])
        if codes := getattr(hint, "__metadata__", None):
            parameters.append(Parameter(path, None, codes))
        elif hint in (int, bool, float):
            parameters.append(Parameter(path, float if hint is float else int))
        elif isinstance(hint, type) and issubclass(hint, tuple):
            parameters.append(Parameter(path, hint, (), tuple(get_parameters(hint, protocol_types, f"{path}."))))
        else:
            raise TypeError(f"{path} is annotated as {hint}, which is not a kernel parameter type")
    return parameters


def iterate_words(parameters: typing.Sequence[Parameter]) -> Iterator[tuple[Parameter, str]]:
    """Yield the parameter and the role of each word of the frame, in numba's argument order."""
    for parameter in parameters:
        if parameter.fields:
            yield from iterate_words(parameter.fields)
        elif parameter.dtype_codes:
            yield from ((parameter, role) for role in ("data", "length", "type")[: 1 + len(parameter.dtype_codes)])
        else:
            yield parameter, "value"


def resolve_pins(parameters: list[Parameter], pins: Pins) -> dict[int, int]:
    """Return the value of each pinned word, by its index in the frame."""
    values = {}
    for word_index, (parameter, role) in enumerate(iterate_words(parameters)):
        pin = pins.get(parameter.path)
        if isinstance(pin, str) and role == "type":
            values[word_index] = parameter.dtype_codes.index(pin)
        elif isinstance(pin, int) and role in ("value", "length"):
            values[word_index] = pin
    if len(values) != len(pins):
        raise ValueError(f"pins {list(pins)} include a path that is not a kernel parameter")
    return values
