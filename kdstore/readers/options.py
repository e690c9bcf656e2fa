"""The options of `read_points`, validated once."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..runtime.progress import Progress
from ..spaces import SPACES
from ..type_aliases import InvalidPolicy
from .coordinate_columns import CoordinateRequest

type NamePair = tuple[str | None, str | None]


@dataclass(frozen=True)
class ReadOptions:
    request: CoordinateRequest
    invalid: InvalidPolicy = "raise"
    encoding: str = "utf-8"
    decimal: str | None = None
    date_order: str | None = None
    quotes: str | None = None
    missing: tuple[str, ...] = ()
    scratch: str | None = None
    progress: Progress | None = None
    keeps_all_columns: bool = False  # `columns` is None, so no data may be dropped silently

    def __post_init__(self) -> None:
        _require_one_of("invalid", self.invalid, ("raise", "skip"))
        _require_one_of("decimal", self.decimal, (None, ".", ","))
        _require_one_of("date_order", self.date_order, (None, "dmy", "mdy"))
        _require_one_of("quotes", self.quotes, (None, "cells", "text"))
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"unknown `encoding={self.encoding!r}`; try cp1252 or utf-16") from None

    @property
    def skip_invalid(self) -> bool:
        return self.invalid == "skip"


def make_coordinate_request(
    coords: Sequence[str] | None,
    latlon: NamePair = (None, None),
    radec: NamePair = (None, None),
    space: str | None = None,
) -> CoordinateRequest:
    """Reduce the three mutually exclusive ways of naming coordinates to one."""
    _require_one_of("space", space, (None, *SPACES))
    names = None if coords is None else tuple([coords] if isinstance(coords, str) else coords)
    if names == ():
        raise ValueError("`coords=` needs at least one column name")
    for implied_space, parameters, (first, second) in (
        ("latlon", "`lat=` and `lon=`", latlon),
        ("radec", "`ra=` and `dec=`", radec),
    ):
        if first is None and second is None:
            continue
        if first is None or second is None:
            raise ValueError(f"{parameters} must be given together")
        if names is not None:
            raise ValueError("give only one of `coords=`, `lat=` with `lon=`, or `ra=` with `dec=`")
        if space not in (None, implied_space):
            raise ValueError(f"{parameters} do not apply to the {space} space; use `coords=`")
        names, space = (first, second), implied_space
    return CoordinateRequest(names, space, ())


def _require_one_of(name: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
