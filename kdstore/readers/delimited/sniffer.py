"""Detection of the header, the delimiter and the decimal mark from the first lines of a text file."""

import re
from collections import deque
from typing import NamedTuple

from ...spaces import SPHERES
from ..coordinate_columns import CoordinateRequest, Coordinates, format_names
from .headerless import are_positional_names, sniff_mixed_layout, sniff_numeric_layout
from .sample import Layout, Sample
from .tokenizer import COMMENT, has_numbers_at, is_number
from .value_parsers import find_decimal_marks, infer_decimal_mark, is_coordinate_pair

# Comments can mention the coordinates any number of times, but the header is near the rows.
_MAX_HEADER_CANDIDATES = 8
_INTEGER_PART = re.compile(r"[-+]?([0-9]+)(?:[.,][0-9]*)?")


class _HeaderCandidate(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]


def sniff_layout(sample: Sample, request: CoordinateRequest, *, is_point_cloud: bool) -> Layout:
    """Return the layout. The header is a line with the coordinate names and numbers below them.

    A title may contain the names too, so the last such line before the first numbers is selected. In a point
    cloud without a header, only three columns are coordinates.
    """
    if not sample.nonblank_indices:
        raise ValueError("the file is empty")
    candidates: deque[_HeaderCandidate] = deque(maxlen=_MAX_HEADER_CANDIDATES)
    for line_index in sample.nonblank_indices:
        line = sample.lines[line_index]
        for header in reversed(candidates):
            if _has_numeric_coordinates(header, line, sample, request):
                return _make_layout(header, sample, request)
        splits = _list_header_candidates(line_index, sample)
        candidates += [split for split in splits if request.is_satisfied_by(split.cells)][:1]
        is_first_row = not candidates and [line_index] == sample.uncommented_indices[:1]
        if is_first_row and (layout := sniff_numeric_layout(sample, request, is_point_cloud=is_point_cloud)):
            return layout

    # No row is valid. Report the error against the most likely header, or accept a file with no rows.
    named_header = next((candidate for candidate in candidates if candidate.delimiter != " "), None)
    header = named_header or _guess_header(sample)
    # A comment as wide as the rows may name their columns, so the error lists it as the header.
    is_comment = header.line_index not in sample.uncommented_indices
    may_be_data = not is_comment or is_point_cloud or are_positional_names(request.names)
    if (
        not named_header
        and may_be_data
        and (layout := sniff_mixed_layout(sample, request, is_point_cloud=is_point_cloud))
    ):
        return layout
    for name, cell in zip(header.cells, next(iter(_split_data_rows(header, sample).values()), [])):
        if is_coordinate_pair(cell) and (request.names is None or name in request.names):
            raise ValueError(
                f"column {name!r} seems to hold both coordinates in one field ({cell[:60]!r}). Split it "
                "into two numeric columns, and pass `lat=, lon=` or `coords=`. The columns are: "
                f"{format_names(header.cells)}"
            )
    return _make_layout(header, sample, request)


def sniff_decimal_mark(sample: Sample, layout: Layout) -> str | None:
    """Return the file's decimal mark, or None if the sample does not determine it."""
    rows = sample.split_rows(layout.preamble_line_count, layout.delimiter).values()
    positions = layout.coordinates.positions
    coordinates = [row[position] for row in rows if len(row) > max(positions, default=0) for position in positions]
    if inferred_mark := infer_decimal_mark(coordinates):
        return inferred_mark
    coordinate_marks = [mark for mark in ".," if any(mark in cell and find_decimal_marks(cell) for cell in coordinates)]
    # Degrees never reach a thousand, so a mark in them is a decimal mark.
    if coordinate_marks and layout.coordinates.space != "euclidean":
        return coordinate_marks[0]
    if coordinate_marks == ["."] and layout.delimiter != ";":
        return "."
    cells = [cell for row in rows for cell in row]
    inferred_mark = infer_decimal_mark(cells)
    # Spreadsheets use semicolons in locales whose decimal mark is the comma.
    if inferred_mark is None and layout.delimiter == ";" and "." not in coordinate_marks:
        return "," if any("," in cell and find_decimal_marks(cell) for cell in cells) else None
    # In a comma-separated file, a quoted "1,2" outside the coordinates is more likely a list.
    may_be_list = inferred_mark == layout.delimiter == "," and not coordinate_marks
    return None if may_be_list else inferred_mark


def _list_header_candidates(line_index: int, sample: Sample) -> list[_HeaderCandidate]:
    """Return each way to split a line as a header, which NumPy and others write as a comment."""
    line = sample.lines[line_index]
    comment = COMMENT.match(line)
    text = line[comment.end() :] if comment else line
    candidates = []
    for delimiter in sample.list_delimiters(text):
        # In "#,lat,lon" the "#" is a column name.
        is_name = delimiter != " " and COMMENT.fullmatch(line.split(delimiter)[0])
        cells = sample.split_line(line if is_name else text, delimiter)
        candidates.append(_HeaderCandidate(line_index, delimiter, cells))
    return candidates


def _has_numeric_coordinates(header: _HeaderCandidate, line: str, sample: Sample, request: CoordinateRequest) -> bool:
    if COMMENT.match(line) and COMMENT.match(sample.lines[header.line_index]):
        return False
    positions = request.select_by_name(header.cells).positions
    row = sample.split_line(line, header.delimiter)
    may_have_name = len(row) == len(header.cells) + 1
    return has_numbers_at(row, positions) or (may_have_name and has_numbers_at(row[1:], positions))


def _split_data_rows(header: _HeaderCandidate, sample: Sample) -> dict[int, list[str]]:
    return sample.split_rows(header.line_index + 1, header.delimiter)


def _make_layout(header: _HeaderCandidate, sample: Sample, request: CoordinateRequest) -> Layout:
    coordinates = request.select_by_name(header.cells)
    rows, headings = _split_data_rows(header, sample), header.cells
    cells = next(iter(rows.values()), [])
    wider_rows = {line_index: row for line_index, row in rows.items() if len(row) == len(headings) + 1}
    common_width = min(len(cells), len(headings))
    if 2 * len(wider_rows) > len(rows) and _has_row_names(wider_rows, coordinates, sample):
        headings = ["", *headings]
        positions = tuple(position + 1 for position in coordinates.positions)
        coordinates = coordinates._replace(positions=positions)
    # Some programs write a trailing delimiter only on the rows, and some only on the header.
    elif cells and not any(cells[common_width:] + headings[common_width:]):
        headings = headings[:common_width] + cells[common_width:]
    return Layout(header.delimiter, headings, header.line_index + 1, coordinates)


def _has_row_names(rows: dict[int, list[str]], coordinates: Coordinates, sample: Sample) -> bool:
    """Return whether the extra cell of `rows` is a leading row name, as R writes them."""
    positions = coordinates.positions
    if not any(has_numbers_at(row[1:], positions) for row in rows.values()):
        return False
    names = [row[0] for row in rows.values()]
    are_unique = len(set(names)) == len(names)
    are_integers = are_unique and all(map(str.isdecimal, names))
    # R quotes the names even if they are numbers, and no other number.
    are_quoted = are_unique and all(
        sample.lines[line_index].startswith('"') and sample.lines[line_index].count('"') < 2 * len(row[1:])
        for line_index, row in rows.items()
        if has_numbers_at(row[1:], positions)
    )
    if not any(has_numbers_at(row, positions) for row in rows.values()):
        return are_quoted or are_integers
    has_last_cell = any(row[-1] for row in rows.values())
    if are_quoted and (has_last_cell or 0 in positions):
        return True
    # An empty last cell could also be a trailing delimiter. A fraction is not a row name.
    could_be_names = are_unique and all(name.isdecimal() or (name and not is_number(name)) for name in names)
    in_range_count = sum(_is_in_range(row[1:], coordinates) for row in rows.values())
    fits_with_names = could_be_names and 2 * in_range_count >= len(rows)
    if are_quoted or has_last_cell or fits_with_names:
        line_index, row = next(iter(rows.items()))
        raise ValueError(
            f"line {line_index + 1} has {len(row)} cells, but the header has {len(row) - 1}. Add a heading "
            "at the start of the header if the rows begin with a row name, or else at its end"
        )
    return False


def _is_in_range(row: list[str], coordinates: Coordinates) -> bool:
    """Return False if a coordinate of `row` is an angle beyond the limit of its axis."""
    sphere = SPHERES.get(coordinates.space)
    integer_parts = (_INTEGER_PART.fullmatch(row[position]) for position in coordinates.positions)
    return sphere is None or all(
        match is None or float(match[1]) <= limit for match, limit in zip(integer_parts, sphere.limits)
    )


def _guess_header(sample: Sample) -> _HeaderCandidate:
    """Return the first line that is as wide as most rows, ignoring all comments but the last."""
    line_indices = sample.uncommented_indices or sample.nonblank_indices[-1:]
    delimiter, width = sample.find_modal_shape(line_indices[:50])
    candidates = (
        candidate
        for line_index in [max(line_indices[0] - 1, 0), *line_indices]
        for candidate in _list_header_candidates(line_index, sample)
        if candidate.delimiter == delimiter and len(candidate.cells) >= width and any(candidate.cells)
    )
    first_row = sample.split_line(sample.lines[line_indices[0]], delimiter)
    return next(candidates, _HeaderCandidate(line_indices[0], delimiter, first_row))
