"""Layout detection for text files without a header row."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ..coordinate_columns import CoordinateRequest, format_names, make_positional_name
from .sample import Layout, Sample
from .tokenizer import find_delimiters, has_numbers_at, is_number, split_line

_POINT_CLOUD_DIMENSIONS = 3
_SHAPE_SAMPLE_LINES = 50


def sniff_numeric_layout(sample: Sample, request: CoordinateRequest, *, is_point_cloud: bool) -> Layout | None:
    """Return the layout of a file that starts with a numeric row, optionally after a row count."""
    line_indices = sample.uncommented_indices[_has_count_line(sample, is_point_cloud=is_point_cloud) :]
    if not line_indices or _starts_with_single_number(sample, line_indices):
        return None
    line_index = line_indices[0]
    for delimiter in sample.list_delimiters(sample.lines[line_index]):
        cells = sample.split_line(sample.lines[line_index], delimiter)
        values = cells if cells[-1] else cells[:-1]
        if not all(is_number(cell) or cell in sample.missing for cell in values):
            continue
        is_consecutive = delimiter == "," and len(cells) > 1 and cells == list(map(str, range(len(cells))))
        next_line = "".join(sample.lines[line_index + 1 : line_index + 2])
        if is_consecutive and request.names is None and "." in next_line:
            raise ValueError(
                f"line {line_index + 1} could be a point or a header of column numbers. If it is a header, "
                "pass `coords=['0', '1', ...]`; if it is a point, `coords=['column1', 'column2', ...]`"
            )
        dimension_count = _POINT_CLOUD_DIMENSIONS if is_point_cloud else None
        coordinates = request.select_by_position(len(values), dimension_count)
        return Layout(delimiter, [""] * len(cells), line_index, coordinates)
    return None


def sniff_mixed_layout(sample: Sample, request: CoordinateRequest, *, is_point_cloud: bool) -> Layout | None:
    """Return the layout of a file with text columns or a title, or None if it has a header."""
    has_count = _has_count_line(sample, is_point_cloud=is_point_cloud)
    line_indices = sample.uncommented_indices[has_count:]
    # In the .xyz files of chemistry, free text comes between the count and the rows.
    if has_count and sample.lines[sample.uncommented_indices[0]].strip() == str(len(line_indices) - 1):
        line_indices = line_indices[1:]
    line_indices = line_indices[:_SHAPE_SAMPLE_LINES]
    delimiter, width = sample.find_modal_shape(line_indices)
    rows = {index: sample.split_line(sample.lines[index], delimiter) for index in line_indices}
    complete_indices = [index for index, row in rows.items() if len(row) >= width]
    if not complete_indices:
        return None
    data_rows = [rows[index] for index in complete_indices[1:] or complete_indices]
    number_counts = [sum(map(is_number, cells)) for cells in zip(*data_rows)][:width]
    numeric_columns = [column for column, count in enumerate(number_counts) if 2 * count >= len(data_rows)]
    while len(complete_indices) > 1 and _is_padded_title(rows[complete_indices[0]], numeric_columns):
        del complete_indices[0]
    if not _is_data_row(rows[complete_indices[0]], data_rows, numeric_columns, sample.missing):
        return None
    for first_index in line_indices:  # an incomplete row must be reported, not skipped as a title
        row = split_line(sample.lines[first_index], delimiter, quoted=False)
        if first_index == complete_indices[0] or any(has_numbers_at(row, [column]) for column in numeric_columns):
            break

    axes = numeric_columns[:_POINT_CLOUD_DIMENSIONS]
    if request.names is not None:
        coordinates = request.select_by_position(width)
    elif is_point_cloud and len(axes) > 1 and axes[-1] - axes[0] < len(axes):
        coordinates = request.select_by_position(len(axes))._replace(positions=tuple(axes))
    else:
        raise ValueError(
            f"cannot tell which columns are the coordinates. Line {complete_indices[0] + 1} is a data row, "
            "not a header, so name the columns by position, as in `lat='column3', lon='column4'` or "
            "`coords=['column1', 'column2']`. The numeric columns are: "
            f"{format_names([*map(make_positional_name, numeric_columns)])}"
        )
    return Layout(delimiter, [""] * width, first_index, coordinates)


def are_positional_names(names: Sequence[str] | None) -> bool:
    return names is not None and all(re.fullmatch(r"column\d+", name.strip().lower()) for name in names)


def _is_padded_title(row: list[str], numeric_columns: list[int]) -> bool:
    """Spreadsheets pad a title with empty cells to the width of the table."""
    is_mostly_empty = 2 * sum(map(bool, row)) <= len(row)
    return is_mostly_empty and not any(map(is_number, row)) and any(row[column] for column in numeric_columns)


def _is_data_row(
    row: list[str], data_rows: list[list[str]], numeric_columns: list[int], missing: Sequence[str]
) -> bool:
    cells = [row[column] for column in numeric_columns]
    numeric_cells = [cell for cell in cells if is_number(cell)]
    words = [cell for cell in cells if cell and cell not in missing and not is_number(cell)]
    # Headings such as 0, 1, 2 or 2020, 2021, above numbers that are not integers.
    if len(numeric_cells) > 1 and all(map(str.isdecimal, numeric_cells)):
        is_consecutive = all(int(right) - int(left) == 1 for left, right in pairwise(numeric_cells))
        if is_consecutive and not all(data_rows[0][column].isdecimal() for column in numeric_columns):
            return False
    return 2 * len(words) < len(cells) and (bool(numeric_cells) or not words)


def _has_count_line(sample: Sample, *, is_point_cloud: bool) -> bool:
    """Return whether the first line is the row count, as is common in point clouds."""
    line_indices = sample.uncommented_indices
    count = sample.lines[line_indices[0]].strip() if line_indices else ""
    if not (count.isdecimal() and len(count) < 20 and _starts_with_single_number(sample, line_indices)):
        return False
    return is_point_cloud or int(count) >= len(line_indices) - 1


def _starts_with_single_number(sample: Sample, line_indices: Sequence[int]) -> bool:
    """Return whether the first of `line_indices` is one number, and most others have several cells."""
    first_line, *other_lines = (sample.lines[index].strip() for index in line_indices[:_SHAPE_SAMPLE_LINES])
    multi_cell_count = sum(
        not is_number(line) and any(delimiter in line for delimiter in find_delimiters(line)) for line in other_lines
    )
    return is_number(first_line) and "," not in first_line and 2 * multi_cell_count > len(other_lines)
