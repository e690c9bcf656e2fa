"""The state that every search command shares: the index, its filter, the query source and the output."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import kdstore

from ..join.result_table import ResultFields, ResultRows
from ..output_file import open_output_file
from ..readers.coordinate_columns import find_name_matches, fold_name, get_axis_names
from ..runtime.progress import ProgressCounter
from ..writers.result_writer import OutputFormat, write_results
from .output import check_output_is_not_input, resolve_output_format
from .result_batches import QueryChunk, compute_batch_size
from .shared_options import open_point_files, parse_point, resolve_column_name
from .terminal import format_count, open_progress_bar, print_message
from .where_parser import parse_conditions

if TYPE_CHECKING:
    from ..readers.point_stream import PointStream
    from ..readers.polygons import PolygonTable


class SearchSession:
    """Built from a command's options. `query_points` is None for a command that has no --at."""

    def __init__(
        self,
        path: str,
        *,
        cache: str | None,
        where: Sequence[str],
        output_format: OutputFormat | None,
        output: str | None,
        raw: bool,
        output_columns: Sequence[str] | None = None,
        query_points: Sequence[str] | None = None,
        query_file: str | None = None,
        columns: Sequence[str] | None = None,
        **read_options: Any,
    ) -> None:
        self.output_path = None if output == "-" else output
        self._output_format, self._raw = resolve_output_format(self.output_path, output_format), raw
        if query_points is not None and bool(query_points) == (query_file is not None):
            raise click.UsageError("give either --at with a point or --from with a file")
        if query_points and columns:
            raise click.UsageError("--keep copies columns of the --from file; --columns chooses the index's")
        self._query_points, self._query_file = query_points or (), query_file
        self._query_columns, self._read_options = columns or [], read_options
        self._input_paths = [path]
        self.index = self.view = click.get_current_context().with_resource(kdstore.open(path, cache=cache))
        for condition in parse_conditions(self.index, where, "--where"):
            self.view = self.view.where(*condition)
        self._output_columns = self._resolve_output_columns(output_columns)

    def _resolve_output_columns(self, names: Sequence[str] | None) -> list[str]:
        """Coordinates are always in the output, so their names are accepted and dropped."""
        columns, axes = list(self.index.columns), get_axis_names(self.index)
        if names is None:
            return columns
        names = [n for n in names if find_name_matches(n, columns) or not find_name_matches(n, axes)]
        return list(dict.fromkeys(resolve_column_name(name, self.index, "--columns") for name in names))

    @property
    def batch_size(self) -> int:
        return compute_batch_size(self.index.ndim + len(self._output_columns) + len(self._query_columns))

    def clamp_k(self, k: int) -> int:
        return max(1, min(k, len(self.index)))

    def read_queries(self) -> Iterable[QueryChunk]:
        if self._query_file is None:
            points = np.array([parse_point(text, self.index, "--at") for text in self._query_points])
            return [QueryChunk(0, points, None, invalid="raise")]
        stream = open_point_files([self._query_file], self.index, columns=self._query_columns, **self._read_options)
        index_names = list(map(fold_name, get_axis_names(self.index)))
        if stream.names and list(map(fold_name, stream.names)) != index_names:
            print_message(f"Reading queries from the columns {', '.join(stream.names)}.")
        self._input_paths += stream.paths
        return self._iter_query_chunks(stream)

    def _iter_query_chunks(self, stream: PointStream) -> Iterator[QueryChunk]:
        query_count = skipped_count = 0
        prints_to_terminal = self.output_path is None and sys.stdout.isatty()  # a bar would overlap the rows
        with open_progress_bar() as progress:
            counter = ProgressCounter(None if prints_to_terminal else progress, "searching", None)
            for points, columns in stream:
                yield QueryChunk(query_count, points, columns)
                query_count += len(points)
                skipped_count += int(np.isnan(points[:, 0]).sum())
                counter.add(len(points))
        if invalid_count := skipped_count - stream.withheld_count:  # the reader reports withheld rows
            print_message(f"Left {format_count(invalid_count, 'row')} with invalid coordinates unmatched.")

    def read_polygons(self, path: str) -> PolygonTable:
        from ..readers.polygons import read_polygons

        table = read_polygons(path, self.index.crs, self._query_columns, **self._read_options)
        self._input_paths += table.paths
        return table

    def write_rows(self, batches: Iterable[ResultRows]) -> None:
        if path := self.output_path:
            check_output_is_not_input(path, self._input_paths)
        fields = ResultFields(self.index, self._output_columns)
        with nullcontext(sys.stdout.buffer) if path is None else open_output_file(path) as file:
            write_results(file, self._output_format, fields, batches, raw=self._raw)
            file.flush()
