"""The commands that search an index. Each passes the options that it does not name to `SearchSession`."""

from typing import Any

import click
import numpy as np

from ..type_aliases import VoteWeights
from . import result_batches as batches
from .search_session import SearchSession
from .shared_options import (
    Decorator,
    NameList,
    combine_decorators,
    index_or_url_options,
    make_skip_invalid_option,
    parse_distance,
    parse_point,
    parser_options,
    reader_options,
    resolve_column_name,
)
from .terminal import format_count, open_progress_bar, print_message

_keep_option = click.option("--keep", "columns", type=NameList(), help="Columns of that file to copy into the results.")
_query_options = combine_decorators(
    index_or_url_options,
    click.option("--at", "query_points", metavar="A,B", multiple=True, help="A query point. Repeatable."),
    click.option("--from", "query_file", metavar="FILE", help="A file of query points, or - for stdin."),
    _keep_option,
)
_result_options = combine_decorators(
    click.option("--where", metavar="EXPR", multiple=True, help="Only points where this holds. Repeatable."),
    click.option(
        "--format",
        "output_format",
        type=click.Choice(["table", "csv", "jsonl"]),
        help="By default, a table on a terminal and CSV in a pipe.",
    ),
    click.option("-o", "--output", metavar="FILE", help="Write to a .csv, .jsonl or .parquet file."),
    click.option("--raw", is_flag=True, help="Do not escape CSV text that a spreadsheet would evaluate."),
)
_columns_option = click.option(
    "--columns", "output_columns", type=NameList(), help="The index's columns to show. By default, all."
)
_max_distance_option = click.option("--max-distance", metavar="DISTANCE", help="Such as 50km or 2arcsec.")
_radius_option = click.option("-r", "--radius", metavar="DISTANCE", required=True, help="Such as 500m or 2arcsec.")
_count_option = click.option("--count", is_flag=True, help="Only count the points.")


def _make_k_option(default: int) -> Decorator:
    return click.option("-k", type=click.IntRange(1), default=default, show_default=True, help="Neighbours.")


@click.command()
@_query_options
@combine_decorators(_make_k_option(1), _max_distance_option, _columns_option, _result_options, reader_options)
def nearest(k: int, max_distance: str | None, **options: Any) -> None:
    """Find the nearest points to each query.

    \b
    Examples:
      kdstore nearest cities.h5 --at -33.9,151.2 -k 3
      kdstore nearest cities.h5 --at 46.02,7.75 --where 'population>100000'
      kdstore nearest cities.h5 --from stops.csv --keep stop --max-distance 50km -o towns.csv
    """
    session = SearchSession(**options)
    limit = parse_distance(max_distance, session.index, "--max-distance")
    queries, k = session.read_queries(), session.clamp_k(k)
    session.write_rows(batches.iter_nearest_rows(session.view, queries, k, limit, session.batch_size))


@click.command()
@_query_options
@combine_decorators(_radius_option, _count_option, _columns_option, _result_options, reader_options)
def radius(*, radius: str, count: bool, **options: Any) -> None:
    """Find every point within a distance of each query.

    \b
    Examples:
      kdstore radius cities.h5 --at 46.02,7.75 -r 25km
      kdstore radius stars.h5 --from sources.parquet -r 2arcsec --count
    """
    session = SearchSession(**options)
    limit = parse_distance(radius, session.index, "-r")
    queries = session.read_queries()
    if count:
        session.write_rows(batches.iter_radius_counts(session.view, queries, limit))
    else:
        session.write_rows(batches.iter_radius_rows(session.view, queries, limit, session.batch_size))


@click.command()
@index_or_url_options
@click.option("--lo", metavar="A,B", required=True, help="The lowest corner; -inf leaves a side open.")
@click.option("--hi", metavar="A,B", required=True, help="The highest corner; inf leaves a side open.")
@combine_decorators(_count_option, _columns_option, _result_options)
def box(*, lo: str, hi: str, count: bool, **options: Any) -> None:
    """Find every point in a box, edges included.

    \b
    Examples:
      kdstore box cities.h5 --lo 45,5 --hi 48,11 --columns name
      kdstore box cities.h5 --lo -25,170 --hi -10,-170 --count    (across the date line)
    """
    session = SearchSession(**options)
    low = parse_point(lo, session.index, "--lo", finite=False)
    high = parse_point(hi, session.index, "--hi", finite=False)
    if not count:
        session.write_rows(batches.iter_point_rows(session.view.query_box(low, high), session.batch_size))
    elif options["output_format"] or session.output_path:
        session.write_rows(batches.make_count_rows(count=np.array([session.view.count_box(low, high)])))
    else:
        click.echo(session.view.count_box(low, high))


@click.command()
@index_or_url_options
@click.option("--polygons", metavar="FILE", required=True, help="A file of polygons, such as GeoJSON.")
@_keep_option
@make_skip_invalid_option("Skip and count geometries that are not valid polygons.")
@combine_decorators(_count_option, _columns_option, _result_options, parser_options)
def within(*, polygons: str, count: bool, **options: Any) -> None:
    """Find every point in each polygon, boundaries included.

    \b
    Examples:
      kdstore within cities.h5 --polygons cantons.geojson --keep canton -o cities.csv
      kdstore within cities.h5 --polygons cantons.gpkg --keep canton --count
    """
    session = SearchSession(**options)
    table = session.read_polygons(polygons)
    with open_progress_bar() as progress:
        try:
            ids, offsets = session.view.query_polygons(table.polygons, progress=progress)
        except (TypeError, ValueError) as error:
            if not table.has_invalid_polygons():
                raise
            raise ValueError(f"{error}. To skip invalid polygons, pass --skip-invalid") from None
    if table.skipped_count:
        print_message(f"Skipped {format_count(table.skipped_count, 'invalid polygon')}.")
    if count:
        counts = np.diff(offsets)
        session.write_rows(batches.make_count_rows(table.columns, query=np.arange(len(counts)), count=counts))
    else:
        session.write_rows(batches.iter_match_rows(ids, offsets, None, table.columns, session.batch_size))


@click.command()
@index_or_url_options
@_radius_option
@click.option(
    "--min-samples",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="The points, itself included, that a core point has within the radius.",
)
@combine_decorators(_columns_option, _result_options)
def cluster(radius: str, min_samples: int, **options: Any) -> None:
    """Group the points by DBSCAN. Noise is in cluster -1.

    \b
    Examples:
      kdstore cluster quakes.h5 -r 20km --min-samples 10 -o swarms.csv
      kdstore cluster survey.h5 -r 0.3 --where 'z>2' --columns intensity -o objects.parquet
    """
    session = SearchSession(**options)
    limit = parse_distance(radius, session.index, "-r")
    with open_progress_bar() as progress:
        labels = session.view.cluster(limit, min_samples, progress=progress)
    session.write_rows(batches.iter_point_rows(session.view.ids, session.batch_size, cluster=labels))
    clusters = format_count(int(labels.max(initial=-1)) + 1, "cluster")
    print_message(f"Found {clusters}, and {format_count(int((labels < 0).sum()), 'point')} of noise.")


@click.command()
@_query_options
@click.option("--label", metavar="COL", required=True, help="The column to vote on.")
@click.option(
    "--weights",
    type=click.Choice(["uniform", "distance"]),
    default="uniform",
    help="With 'distance', nearer points have more weight.",
)
@combine_decorators(_make_k_option(5), _max_distance_option, _result_options, reader_options)
def classify(label: str, weights: VoteWeights, k: int, max_distance: str | None, **options: Any) -> None:
    """Label each query by a vote of its nearest points.

    \b
    Example:
      kdstore classify cities.h5 --from stops.csv --label country -k 5 --keep stop
    """
    session = SearchSession(**options)
    column = resolve_column_name(label, session.index, "--label")
    limit = parse_distance(max_distance, session.index, "--max-distance")
    queries, k = session.read_queries(), session.clamp_k(k)
    session.write_rows(batches.iter_label_rows(session.view, queries, column, k, weights, limit))
