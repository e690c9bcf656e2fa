"""Streams batches of results to a binary file, looking up and formatting them on several threads."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO, Literal

import pyarrow as pa

from ..join.result_table import ResultFields, ResultRows
from ..runtime.threads import map_in_order
from .control_characters import escape_control_characters

type OutputFormat = Literal["table", "csv", "jsonl", "parquet"]

# The maximum text in a batch. Formatting holds a few copies of it on each thread.
BATCH_TEXT_BYTES = 8 << 20


def write_results(
    file: BinaryIO, output_format: OutputFormat, fields: ResultFields, batches: Iterable[ResultRows], *, raw: bool
) -> None:
    """Write at least one batch, which may be empty. `raw` disables the escaping of formulas in CSV."""
    fields = fields._replace(has_geometry=output_format == "parquet")
    batches = (rows for batch in batches for rows in fields.split_by_text_size(batch, BATCH_TEXT_BYTES))
    # Nothing is written before the first table is ready, so that an early error leaves no partial output.
    first_rows = next(batches)
    first_table = fields.make_table(first_rows)
    if output_format == "parquet":
        import pyarrow.parquet as pq

        with pq.ParquetWriter(file, first_table.schema) as writer:
            for table in chain([first_table], map_in_order(fields.make_table, batches, pa.cpu_count())):
                writer.write_table(table)
        return

    from . import text_formats

    def format_rows(rows: ResultRows) -> memoryview:
        table = first_table if rows is first_rows else fields.make_table(rows)
        if output_format == "csv":
            return text_formats.format_csv_rows(table, raw=raw)
        return text_formats.format_json_lines(table)

    text_formats.check_text_representable(first_table.schema)
    names = first_table.column_names
    chunks: Iterator[bytes | memoryview]
    if output_format == "table":
        # Without ids, a field called "distance" is a label column of that name.
        has_distance = first_rows.ids is not None and "distance" in first_rows.computed.column_names
        distance_index = names.index("distance") if has_distance else None
        formatter = text_formats.AlignedTableFormatter(names, distance_index, fields.source.unit)
        tables = chain([first_table], map(fields.make_table, batches))
        chunks = chain.from_iterable(map(formatter.format_rows, tables))
    else:
        header = text_formats.format_csv_header(names, raw=raw) if output_format == "csv" else b""
        chunks = chain([header], map_in_order(format_rows, chain([first_rows], batches), pa.cpu_count()))
    is_terminal = file.isatty()
    for chunk in chunks:
        if is_terminal:
            chunk = "\n".join(map(escape_control_characters, bytes(chunk).decode().split("\n"))).encode()
        file.write(chunk)
