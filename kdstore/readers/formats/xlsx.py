"""Excel workbooks, streamed by openpyxl, which exposes exact integers, number formats and formulas."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape

from ...inputs import MAX_EXACT_INTEGER
from ...inputs.axis_names import find_name_matches
from ..delimited.row_source import SAMPLE_ROW_COUNT, NumberedRow, RowSource, Value, format_values, is_empty_value
from ..delimited.sample import SplitSample
from ..delimited.sniffer import sniff_layout
from ..options import ReadOptions
from .members import select_member

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

_ROWS_PER_READ = 256
_ZERO_PADDED_FORMAT = re.compile("00+")
_RECALCULATE_ON_LOAD = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")


class _UncomputedFormula(str):
    """The coordinate, such as "B2", of a formula cell whose result is not in the file."""


class XlsxSource(RowSource):
    _row_noun = "row"

    def __init__(self, path: str, member: str | None, options: ReadOptions) -> None:
        super().__init__(path, options)
        if not zipfile.is_zipfile(path):
            raise ValueError(
                "not an .xlsx workbook: the file is corrupt, password-protected or in another format. Save "
                "it as .xlsx without a password, or as CSV"
            )
        with closing(_Workbook(path)) as workbook:
            self._sheet_name, rows = self._select_sheet(workbook, member)
        width = max(map(len, rows), default=0)
        rows = [row + [None] * (width - len(row)) for row in rows]
        sample = SplitSample(map(format_values, rows), options)
        layout = sniff_layout(sample, options.request, is_point_cloud=False)
        self._preamble_row_count = layout.preamble_line_count
        if any(layout.headings):
            _require_computed(rows[layout.preamble_line_count - 1])
        self._apply_layout(sample, layout)
        self.decimal = self._sniff_decimal_mark(rows, layout)

    def _select_sheet(self, workbook: _Workbook, member: str | None) -> tuple[str, list[list[Value]]]:
        """Return the name and first rows of sheet `member`, or of the only visible sheet with points."""
        names = workbook.list_sheets(include_hidden=member is not None)
        candidates = names if member is None else [names[index] for index in find_name_matches(member, names)]
        samples = {name: [*islice(workbook.read_rows(name), SAMPLE_ROW_COUNT)] for name in candidates}
        if len(candidates) > 1:
            candidates = [name for name in candidates if any(samples[name])] or candidates[:1]
        if len(candidates) > 1:
            is_header = self._options.request.is_satisfied_by
            candidates = [name for name in candidates if any(map(is_header, map(format_values, samples[name])))]
        noun = "sheet" if member else "sheet with coordinates"
        sheet_name = select_member(self.path, member, names, noun, candidates=candidates)
        return sheet_name, samples[sheet_name]

    def _read_rows(self, columns: Sequence[str]) -> Iterator[NumberedRow]:
        width = len(self.header)
        used_indices = [self.header.index(name) for name in (*self.coordinate_names, *columns)]
        with closing(_Workbook(self.path)) as workbook:
            numbered_rows = enumerate(workbook.read_rows(self._sheet_name), 1)
            for row_number, row in islice(numbered_rows, self._preamble_row_count, None):
                if len(row) > width:
                    raise ValueError(
                        f"cell {get_column_letter(len(row))}{row_number} is outside the table's {width} "
                        "columns. Give its column a heading, or clear the cell"
                    )
                row += [None] * (width - len(row))
                _require_computed([row[index] for index in used_indices])
                yield row_number, row


class _Workbook:
    """openpyxl yields either formulas or their cached results, so formulas need a second reader."""

    def __init__(self, path: str) -> None:
        self._path = path
        with ExitStack() as self._resources:
            self._formulas = self._load_workbook(data_only=False)
            with zipfile.ZipFile(path) as archive:
                # XlsxWriter, which pandas uses, sets this flag and stores 0 as the result of every formula.
                entry_names = (name for name in archive.namelist() if name.endswith("workbook.xml"))
                self._has_placeholders = any(_RECALCULATE_ON_LOAD.search(archive.read(name)) for name in entry_names)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def list_sheets(self, *, include_hidden: bool) -> list[str]:
        sheets = self._formulas.worksheets
        return [sheet.title for sheet in sheets if include_hidden or sheet.sheet_state == "visible"]

    def read_rows(self, sheet_name: str) -> Iterator[list[Value]]:
        """Yield every row from the first, without its trailing empty cells."""
        results: Iterator[Sequence[ReadOnlyCell]] | None = None
        for index, cells in enumerate(_iterate_cells(self._formulas, sheet_name)):
            if results is None and any(cell.data_type == "f" for cell in cells):
                results = islice(_iterate_cells(self._load_workbook(data_only=True), sheet_name), index, None)
            if results is None:
                row = list(map(_convert_cell, cells))
            else:
                row = list(map(self._convert_result, cells, next(results)))
            while row and is_empty_value(row[-1]):
                row.pop()
            yield row

    def _convert_result(self, cell: ReadOnlyCell, result: ReadOnlyCell) -> Value:
        if cell.data_type == "f":
            is_absent = result.value is None and result.data_type != "str"  # "str" is a result of ""
            is_placeholder = self._has_placeholders and result.value in (0, datetime.time())
            if is_absent or is_placeholder:
                return _UncomputedFormula(cell.coordinate)
        return _convert_cell(result)

    def _load_workbook(self, *, data_only: bool) -> openpyxl.Workbook:
        file = self._resources.enter_context(open(self._path, "rb"))  # noqa: SIM115
        with _ignore_feature_warnings():
            return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _iterate_cells(workbook: openpyxl.Workbook, sheet_name: str) -> Iterator[Sequence[ReadOnlyCell]]:
    sheet = workbook[sheet_name]
    sheet.reset_dimensions()  # openpyxl truncates to the declared dimensions, which some writers get wrong
    rows = sheet.iter_rows()
    while True:
        with _ignore_feature_warnings():
            batch = list(islice(rows, _ROWS_PER_READ))
        if not batch:
            return
        yield from batch


@contextmanager
def _ignore_feature_warnings() -> Iterator[None]:
    """openpyxl warns of features that it would drop on saving, such as data validation."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(will be removed|will be lost|default style)", module="openpyxl")
        yield


def _convert_cell(cell: ReadOnlyCell) -> Value:
    value = cell.value
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INTEGER:
        value = int(value)  # a workbook has one number type, however the digits are written
    match value:
        case None | bool() | float():
            return value
        case int():
            # Postal codes and the like keep their leading zeros in the number format.
            is_padded = _ZERO_PADDED_FORMAT.fullmatch(cell.number_format)
            return str(value).zfill(len(cell.number_format)) if is_padded else value
        case str():
            return unescape(value) if "_x00" in value else value
        case datetime.datetime() if value.time() == datetime.time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case _:
            return str(value)


def _require_computed(values: Sequence[Value]) -> None:
    for value in values:
        if isinstance(value, _UncomputedFormula):
            raise ValueError(
                f"cell {value} has a formula with no stored result. Recalculate and save the workbook in a "
                "spreadsheet program, or omit the column with `columns=`"
            )
