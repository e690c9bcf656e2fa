"""The commands that write an index."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import kdstore

from ..readers.coordinate_columns import AXIS_SPELLINGS, find_column, find_name_matches
from ..runtime.paths import check_index_suffix, require_local_path
from ..type_aliases import Layout
from .flag_translation import ChoiceFlag
from .output import check_output_is_not_input
from .shared_options import (
    NameList,
    combine_decorators,
    convert_to_usage_error,
    index_argument,
    open_point_files,
    reader_options,
)
from .terminal import format_count, open_progress_bar, print_message
from .where_parser import parse_conditions

if TYPE_CHECKING:
    from kdstore import Index

    from ..readers.point_stream import PointStream

_memory_option = click.option("--memory", metavar="SIZE", help="The memory limit, such as 2GiB.")
_columns_option = click.option("--columns", type=NameList(), help="The other columns to keep. By default, all.")
_new_index_options = combine_decorators(
    click.option("-o", "--output", metavar="INDEX", required=True, help="The index to write."),
    click.option("--overwrite", is_flag=True, help="Replace that index if it exists."),
    _memory_option,
)
_SPACE_DESCRIPTIONS = {
    "euclidean": "straight-line distances",
    "latlon": "latitude and longitude, distances in km",
    "radec": "right ascension and declination, distances in arcsec",
}


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@combine_decorators(_new_index_options, _columns_option, reader_options)
@click.option("--space", type=click.Choice(list(AXIS_SPELLINGS)), help="What unnamed coordinates mean.")
@click.option("--crs", metavar="CRS", help="The index's reference system, such as EPSG:27700.")
@click.option("--key", metavar="COL", help="A column that identifies each point in updates.")
@click.option(
    "--folder",
    "layout",
    cls=ChoiceFlag,
    absent="file",
    present="folder",
    help="Write a directory, whose updates write only what changes.",
)
def build(
    *,
    inputs: Sequence[str],
    output: str,
    overwrite: bool,
    memory: str | None,
    crs: str | None,
    key: str | None,
    layout: Layout,
    **read_options: Any,
) -> None:
    """Build an index from files of points.

    INPUT is delimited text (- for stdin), Parquet, Feather, NumPy, HDF5, NetCDF, a GIS file such as
    GeoPackage, a catalogue such as FITS, or a point cloud such as LAZ. Point geometry, and columns called
    lat and lon, ra and dec, or x, y and z, are found without flags.

    \b
    Examples:
      kdstore build cities.csv.gz -o cities.h5
      kdstore build stations.csv --lat Breite --lon Laenge -o stations.h5
      kdstore build tiles/*.laz --columns intensity --memory 2GiB -o survey.h5
      kdstore build vehicles.csv --key plate --folder -o fleet
    """
    _check_destination(output, inputs, overwrite=overwrite or (layout == "folder" and os.path.isdir(output)))
    columns = read_options["columns"]
    if key is not None and columns is not None and not find_name_matches(key, columns):
        columns.append(key)
    with open_progress_bar() as progress:
        scratch = _get_parent_directory(output)
        points = open_point_files(inputs, scratch=scratch, progress=progress, **read_options)
        check_output_is_not_input(output, points.paths)
        with convert_to_usage_error("--key"):
            key = None if key is None else points.columns[find_column(key, points.columns)]
        if crs is None:
            _report_coordinates(points)
        index = kdstore.build(
            output,
            points,
            crs=crs,
            key=key,
            layout=layout,
            invalid=read_options["invalid"],
            memory=memory,
            overwrite=overwrite,
            progress=progress,
        )
    if crs is not None:  # reprojection may have changed the coordinates
        _report_coordinates(index)
    _report_written(index, output)


@click.command()
@index_argument
@click.option("--add", metavar="FILE", multiple=True, help="A file of points to add. Repeatable.")
@click.option("--delete", metavar="ID,ID", type=NameList(), help="The ids of points to delete.")
@click.option("--delete-keys", metavar="KEY,KEY", type=NameList(), help="The keys of points to delete.")
@click.option(
    "--delete-where", metavar="EXPR", multiple=True, help="Delete points where this holds. If repeated, all must."
)
@combine_decorators(_memory_option, _columns_option, reader_options)
def update(
    path: str,
    add: Sequence[str],
    delete: list[str] | None,
    delete_keys: list[str] | None,
    delete_where: Sequence[str],
    memory: str | None,
    **read_options: Any,
) -> None:
    """Add points to an index, delete some, or both. Ids never change.

    If the index has a key, an added row replaces the point that has its key.

    \b
    Examples:
      kdstore update cities.h5 --add new-towns.csv
      kdstore update cities.h5 --delete-where 'population<1000'
      kdstore update fleet --add moves.csv --delete-keys V17,V23
    """
    from ..readers.point_source import get_column_types

    if not (add or delete or delete_keys or delete_where):
        raise click.UsageError("nothing to do: give --add, --delete, --delete-keys or --delete-where")
    require_local_path(path)
    with convert_to_usage_error("--delete"):
        if not all(text.isdecimal() and int(text) < 2**63 for text in delete or ()):
            raise ValueError(f"expected ids from 0 to 2**63 - 1, separated by commas, not {','.join(delete or ())!r}")
    with open_progress_bar() as progress:
        with kdstore.open(path) as index:  # invalid options are reported before any input is read
            keys = _parse_keys(index, delete_keys) if delete_keys else None
            conditions = parse_conditions(index, delete_where, "--delete-where")
            read_options |= {"types": get_column_types(index._header), "scratch": _get_parent_directory(path)}
            points = open_point_files(add, index, progress=progress, **read_options) if add else None
        if points is not None:
            _report_coordinates(points)
        reports: list[Any] = []
        added_ids = kdstore.update(
            path,
            add=points,
            delete=list(map(int, delete or ())),
            delete_keys=keys,
            delete_where=conditions,
            invalid=read_options["invalid"],
            memory=memory,
            progress=progress,
            report=reports.append,
        )
    deleted, replaced = reports[0].deleted, reports[0].replaced
    if points is None and not deleted:
        print_message(f"No point matches, so {path} is unchanged.")
        return
    message = f"Added {format_count(len(added_ids), 'point')}"
    message += f" (ids {added_ids[0]} to {added_ids[-1]})" if len(added_ids) else ""
    message += f", replacing {replaced:,}," if replaced else ""
    print_message(f"{message} and deleted {deleted:,} in {path}.")


def _parse_keys(index: Index, texts: list[str]) -> list[str] | list[int]:
    with convert_to_usage_error("--delete-keys"):
        if index.key is None:
            raise ValueError("the index has no key; rebuild the index with --key, or use --delete-where")
        if index.columns[index.key] == "text":
            return texts
        if non_integers := [text for text in texts if not re.fullmatch("[-+]?[0-9]+", text)]:
            raise ValueError(f"the key {index.key!r} holds integers, and {non_integers[0]!r} is not one")
        return [int(text) for text in texts]


@click.command()
@index_argument
@_memory_option
def compact(path: str, memory: str | None) -> None:
    """Merge a directory index's segments into one, without deleted rows. Ids never change.

    \b
    Example:
      kdstore compact fleet
    """
    with open_progress_bar() as progress:
        kdstore.compact(path, memory=memory, progress=progress)
    print_message(f"{path} is now one tree.")


@click.command()
@click.argument("sources", metavar="INDEX...", nargs=-1, required=True)
@_new_index_options
def merge(*, sources: Sequence[str], output: str, overwrite: bool, memory: str | None) -> None:
    """Combine indexes into a new one.

    \b
    Example:
      kdstore merge north.h5 south.h5 -o all.h5
    """
    _check_destination(output, sources, overwrite=overwrite)
    with open_progress_bar() as progress:
        index = kdstore.merge(output, list(sources), memory=memory, overwrite=overwrite, progress=progress)
    _report_written(index, output)


def _check_destination(output: str, inputs: Sequence[str], *, overwrite: bool) -> None:
    """Fail before any input is opened. `kdstore.build` checks whether an existing directory is empty."""
    require_local_path(output)
    check_output_is_not_input(output, inputs)
    check_index_suffix(output)
    if os.path.exists(output) and not overwrite:
        raise FileExistsError(f"{output} already exists; pass --overwrite to replace it")


def _get_parent_directory(path: str) -> str:
    return os.path.dirname(os.path.realpath(path))


def _report_coordinates(points: PointStream | Index) -> None:
    names = ", ".join(points.names) if points.names else format_count(points.ndim, "unnamed column")
    print_message(f"Coordinates: {names} ({_SPACE_DESCRIPTIONS[points.space]}).")


def _report_written(index: Index, path: str) -> None:
    with index:
        points, columns = format_count(len(index), "point"), format_count(len(index.columns), "column")
    print_message(f"Wrote {points} with {columns} to {path}.")
