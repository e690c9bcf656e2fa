"""Options that several commands share, and parsers for their values.

An option's destination is the name of the library parameter that it sets: see `flag_translation`.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import kdstore

from ..adapting import Door
from ..readers.coordinate_columns import find_column, find_name_matches, get_axis_names
from ..readers.options import make_coordinate_request
from .flag_translation import ChoiceFlag

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from kdstore import Index

    from ..readers.point_stream import PointStream

type Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class NameList(click.ParamType):
    name = "A,B"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[str]:
        import csv

        cells = next(csv.reader([value.replace("\n", " ")], skipinitialspace=True), [])
        return [cell.strip() for cell in cells if cell.strip()]


def combine_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def make_skip_invalid_option(help: str) -> Decorator:
    return click.option("--skip-invalid", "invalid", cls=ChoiceFlag, absent="raise", present="skip", help=help)


index_argument = click.argument("path", metavar="INDEX")
index_or_url_options = combine_decorators(
    index_argument,
    click.option("--cache", metavar="DIR", help="If INDEX is a URL, cache fetched data in this directory."),
)

parser_options = combine_decorators(
    click.option("--encoding", metavar="NAME", default="utf-8", help="The text's encoding, if not UTF-8."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if it is ambiguous."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2024."),
    click.option("--quotes", type=click.Choice(["cells", "text"]), help="What quotes mark, if ambiguous."),
    click.option("--missing", metavar="VALUE", multiple=True, help="A missing value, like null. Repeatable."),
)

# Commands collect these in **read_options and pass them to `open_point_files`.
reader_options = combine_decorators(
    click.option("--coords", type=NameList(), help="The coordinate columns."),
    click.option("--lat", metavar="COL", help="The latitude column, in degrees."),
    click.option("--lon", metavar="COL", help="The longitude column, in degrees."),
    click.option("--ra", metavar="COL", help="The right ascension column, in degrees."),
    click.option("--dec", metavar="COL", help="The declination column, in degrees."),
    make_skip_invalid_option("Skip rows with invalid coordinates."),
    parser_options,
)


@contextmanager
def convert_to_usage_error(flag: str | None) -> Iterator[None]:
    """Convert a ValueError to a usage error, which exits with code 2."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        raise (click.BadParameter(message, param_hint=flag) if flag else click.UsageError(message)) from None


def open_point_files(paths: Sequence[str], index: Index | None = None, **options: Any) -> PointStream:
    """Open input files. With `index`, their points are converted to its space and reference system."""
    with convert_to_usage_error(None):
        latlon, radec = (options["lat"], options["lon"]), (options["ra"], options["dec"])
        make_coordinate_request(options["coords"], latlon, radec, options.get("space"))
    return kdstore.read_points(paths, like=index, **options)


def resolve_column_name(name: str, index: Index, flag: str) -> str:
    columns = list(index.columns)
    with convert_to_usage_error(flag):
        if not find_name_matches(name, columns) and find_name_matches(name, get_axis_names(index)):
            raise ValueError(f"{name!r} is a coordinate, not a column")
        return columns[find_column(name, columns)]


def parse_point(text: str, index: Index, flag: str, *, finite: bool = True) -> NDArray[np.float64]:
    cells = re.split(r"\s*,\s*|\s+", text.replace("\N{MINUS SIGN}", "-").strip("()[] "))
    try:
        point = np.array([float(cell) for cell in cells])
    except ValueError:
        point = np.array([])
    if len(point) != index.ndim or np.isnan(point).any() or (finite and np.isinf(point).any()):
        axis_names = ",".join(get_axis_names(index))
        message = f"expected {index.ndim} numbers separated by commas ({axis_names}), not {text!r}"
        raise click.BadParameter(message, param_hint=flag)
    return point


def parse_distance(text: str | None, index: Index, flag: str) -> float:
    """Return a distance in the index's unit, or inf if `text` is None."""
    if text is None or text == "inf":
        return math.inf
    with convert_to_usage_error(flag):
        return float(Door.of(index).distances(text, "distance"))
