"""The commands that describe, check or draw an index."""

import json
import os
from typing import TYPE_CHECKING

import click

import kdstore

from ..output_file import open_output_file
from ..readers.coordinate_columns import find_column, get_axis_names
from ..runtime.paths import is_url, redact_url, require_local_path
from ..writers.control_characters import escape_control_characters
from .output import check_output_is_not_input
from .shared_options import (
    NameList,
    convert_to_usage_error,
    index_argument,
    index_or_url_options,
    parse_point,
    resolve_column_name,
)
from .terminal import open_progress_bar, print_message

if TYPE_CHECKING:
    from kdstore import Index


@click.command()
@index_or_url_options
@click.option("--json", "as_json", is_flag=True, help="Print every detail as JSON.")
def info(path: str, cache: str | None, *, as_json: bool) -> None:
    """Show what an index holds.

    \b
    Example:
      kdstore info cities.h5 --json
    """
    with kdstore.open(path, cache=cache) as index:
        if as_json:
            click.echo(json.dumps(index.describe(), indent=2, default=repr))
            return
        for label, text in _summarize_index(index, path):
            click.echo(escape_control_characters(f"{label:<12} {text}"))


def _redact_path(path: str) -> str:
    return redact_url(path) if is_url(path) else path


def _get_crs_name(crs: str) -> str:
    """Return an authority code unchanged, or the quoted name with which WKT starts."""
    return crs.split('"')[1] if '"' in crs else crs


def _summarize_index(index: Index, path: str) -> list[tuple[str, str]]:
    axes, description, units = get_axis_names(index), index.describe(), index._header.coordinate_units
    if len(index):
        axes = [f"{name}: {low} to {high}" for name, low, high in zip(axes, *index.bounds)]
    sections = {
        description["layout"]: [f"{_redact_path(path)} ({description['bytes']:,} bytes)"],
        "points": [f"{len(index):,} in {index.ndim} dimensions, {index.dtype}"],
        "space": [index.space + (f", distances in {index.unit}" if index.unit else "")],
        "crs": [_get_crs_name(index.crs)] if index.crs else [],
        "units": [", ".join(unit or "none" for unit in units)] if units else [],
        "period": [] if index.period is None else [str(index.period)],
        "coordinates": axes,
        "columns": [
            f"{column.name}: {column.type}"
            + f" [{column.unit}]" * bool(column.unit)
            + " (the key)" * (column.name == index.key)
            for column in index._header.columns
        ],
        "metadata": [repr(index.metadata)] if index.metadata else [],
    }
    return [("" if i else label, line) for label, lines in sections.items() for i, line in enumerate(lines)]


@click.command()
@index_argument
def verify(path: str) -> None:
    """Read a whole index and check it for corruption.

    \b
    Example:
      kdstore verify cities.h5
    """
    with open_progress_bar() as progress:
        kdstore.verify(path, progress=progress)
    click.echo(escape_control_characters(f"{_redact_path(path)}: OK"))


@click.command()
@index_or_url_options
@click.option("-o", "--output", metavar="IMAGE", required=True, help="A .png, .svg or .pdf file to write.")
@click.option("--at", metavar="A,B", help="Draw the search from this point.")
@click.option("-k", type=click.IntRange(1), default=1, help="Neighbours for that search.")
@click.option("--axes", type=NameList(), help="The two coordinates to draw. By default, the first two.")
@click.option("--color", metavar="COL", help="Colour the points by this column.")
def plot(
    path: str, cache: str | None, output: str, at: str | None, k: int, axes: list[str] | None, color: str | None
) -> None:
    """Draw how the tree divides the points, or one search.

    \b
    Examples:
      kdstore plot cities.h5 --color population -o tree.png
      kdstore plot cities.h5 --at 46.02,7.75 -k 3 -o search.png
    """
    if at is not None and color is not None:
        raise click.UsageError("--color applies to the plot of the tree, not to a search with --at")
    require_local_path(output)
    from ..plot import partition, search  # first, since it reports a missing extra

    # isort: split
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 7), dpi=150, layout="constrained")
    image_format = os.path.splitext(output)[1][1:].lower()
    if image_format not in figure.canvas.get_supported_filetypes():
        raise click.UsageError(f"end the name {output} with .png, .svg or .pdf")
    check_output_is_not_input(output, [path])
    with kdstore.open(path, cache=cache) as index:
        axis_indices = _resolve_plot_axes(index, axes)
        if at is None:
            column = None if color is None else resolve_column_name(color, index, "--color")
            partition(index, ax=figure.subplots(), axes=axis_indices, color=column)
        else:
            search(index, parse_point(at, index, "--at"), k, ax=figure.subplots(), axes=axis_indices)
    with open_output_file(output) as file:
        figure.savefig(file, format=image_format)
    print_message(f"Wrote {output}.")


def _resolve_plot_axes(index: Index, names: list[str] | None) -> tuple[int, int]:
    if names is None:
        return 0, 1
    with convert_to_usage_error("--axes"):
        if len(names) != 2:
            raise ValueError(f"name two of the coordinates: {', '.join(get_axis_names(index))}")
        return find_column(names[0], get_axis_names(index)), find_column(names[1], get_axis_names(index))
