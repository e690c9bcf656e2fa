"""The base class of delimited text, worksheets and JSON Lines, whose rows are split into text cells."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...inputs.numbers import RowLocator
from ...runtime.arrow_bridge import NULL
from ..coordinate_columns import deduplicate_names, make_positional_name
from ..options import ReadOptions
from ..source import Source
from .column_metadata import read_column_metadata
from .sample import Layout, Sample
from .summary_rows import find_summary_rows
from .value_parsers import parse_coordinate


class CellSource(Source):
    """A source whose cells are text. `PointStream` infers the column types."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path = path
        self._options = options

    def _apply_layout(self, sample: Sample, layout: Layout) -> None:
        self.coordinates = layout.coordinates
        names = [heading or make_positional_name(index) for index, heading in enumerate(layout.headings)]
        self.header = deduplicate_names(names)
        self.unnamed_columns = frozenset(compress(self.header, map(operator.not_, layout.headings)))
        units, text_columns = read_column_metadata(sample, layout)
        self.units = {name: unit for name, unit in zip(self.header, units) if unit}
        self.types = dict.fromkeys(text_columns, pa.string())

    def _parse_cells(
        self, cells: Mapping[str, pa.Array], columns: Sequence[str], locate_row: RowLocator, *, is_last_chunk: bool
    ) -> tuple[np.ndarray, list[pa.Array]]:
        """Return the points and `columns` of the non-empty rows. `cells` has each column, trimmed."""
        is_nonempty = reduce(pc.or_, (column.is_valid() for column in cells.values()))
        cells = {name: column.filter(is_nonempty) for name, column in cells.items()}
        names, skip_invalid = self.coordinate_names, self._options.skip_invalid
        axes = [
            parse_coordinate(cells[name], name, self.decimal, locate_row, skip_invalid=skip_invalid) for name in names
        ]
        if not axes:  # a file of polygons has no coordinate columns
            return np.empty((is_nonempty.true_count, 0)), [cells[name] for name in columns]
        points = np.column_stack(axes)
        label_columns = (column for name, column in cells.items() if name not in names)
        summary_rows = find_summary_rows(points, label_columns, is_last_chunk=is_last_chunk)
        if summary_rows and not skip_invalid:
            row = min(summary_rows)
            raise ValueError(
                f"{locate_row(row)}: the row labeled {summary_rows[row][:60]!r} looks like totals, not a "
                "point. Remove the row, or pass `invalid='skip'` to skip it. If it is a point, move it "
                "above the other rows"
            )
        points[list(summary_rows)] = np.nan
        return points, [cells[name] for name in columns]


def trim_cells(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Strip surrounding whitespace, and replace empty cells with null."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    cells = pc.utf8_trim_whitespace(column)
    lengths = pc.binary_length(cells)
    return cells if pc.min(lengths).as_py() else pc.if_else(lengths.cast(pa.bool_()), cells, NULL)


def flag_last_chunk[Chunk](
    chunks: Iterable[Chunk], is_short: Callable[[Chunk], bool], concatenate: Callable[[Chunk, Chunk], Chunk]
) -> Iterator[tuple[Chunk, bool]]:
    """Yield `(chunk, is_last)`. A short last chunk is merged so that a footer has preceding rows."""
    pending: list[Chunk] = []
    for chunk in chunks:
        pending.append(chunk)
        while len(pending) > 1 + is_short(chunk):
            yield pending.pop(0), False
    if pending:
        yield reduce(concatenate, pending), True
