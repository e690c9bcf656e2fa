"""Column units and types that a text file declares in an ECSV header, its headings or a row of units."""

import re
from itertools import takewhile

from ...inputs.axis_units import require_one_unit
from ...inputs.units import get_heading_unit, identify_unit
from ..astropy_header import AstropyHeader, parse_astropy_header
from .sample import Layout, Sample
from .tokenizer import COMMENT, is_number

# Abbreviations in sky catalogs. For other columns they would be units of time.
_ANGLE_ABBREVIATIONS = {"d": "deg", "dd": "deg", "h": "hourangle", "hr": "hourangle", "hours": "hourangle"}
# Angle units, recognized so that they are rejected instead of being read as degrees.
_UNSUPPORTED_UNITS = ("mrad", "urad", "µrad", "mdeg", "uas", "µas", "cycle", "turn", "rev", "semicircles")
_HEADING_UNIT = re.compile(r".*?(?:[(\[]([^()\[\]]*)[)\]]|/ ?(\w+)|_(radians))")


def read_column_metadata(sample: Sample, layout: Layout) -> tuple[list[str], list[str]]:
    """Return the unit of each column ("" if it has none), and the names of the columns declared as text."""
    positions, space, _ = layout.coordinates
    names = [layout.headings[position] for position in positions]
    header = _read_ecsv_header(sample)
    declared_columns = header.columns if header else {}
    if header:
        header.require_applied(declared_columns, names if space == "radec" else [])
    units = [
        declared_columns.get(name, {}).get("unit") or row_unit
        for name, row_unit in zip(layout.headings, _find_unit_row(sample, layout))
    ]
    # Only for coordinates: in a heading such as "people/km" the last word is not the column's unit.
    for name, position in zip(names, positions):
        units[position] = units[position] or _parse_heading_unit(name)
    text_columns = [name for name, column in declared_columns.items() if column.get("datatype") == "string"]
    if space == "euclidean":
        require_one_unit(names, [units[position] for position in positions])
    else:
        for position in positions:
            units[position] = _ANGLE_ABBREVIATIONS.get(units[position], units[position])
    return units, text_columns


def _is_unit(cell: str) -> bool:
    return cell in _ANGLE_ABBREVIATIONS or cell in _UNSUPPORTED_UNITS or identify_unit(cell) is not None


def _parse_heading_unit(name: str) -> str:
    match = _HEADING_UNIT.fullmatch(name)
    unit = next(filter(None, match.groups()), "").strip() if match else ""
    return unit if _is_unit(unit) else get_heading_unit(name) or ""


def _find_unit_row(sample: Sample, layout: Layout) -> list[str]:
    """Return the row of units between the header and the first point, or empty strings."""
    positions, width = layout.coordinates.positions, len(layout.headings)
    for line_index in sample.split_rows(layout.preamble_line_count, layout.delimiter):
        line = sample.lines[line_index]
        comment = COMMENT.match(line)
        row = sample.split_line(line[comment.end() :] if comment else line, layout.delimiter)
        cells = [row[position].strip("[]()") if position < len(row) else "" for position in range(width)]
        if any(is_number(cells[position]) for position in positions):
            break
        if any(_is_unit(cells[position]) for position in positions):
            return [cell if cell.strip("-") else "" for cell in cells]
    return [""] * width


def _read_ecsv_header(sample: Sample) -> AstropyHeader | None:
    if not sample.lines[0].startswith("# %ECSV"):
        return None
    comments = takewhile(lambda line: line.startswith("#") or not line.strip(), sample.lines[1:])
    lines = (line.removeprefix("#").removeprefix(" ") for line in comments if not line.startswith("##"))
    return parse_astropy_header("".join(lines))
