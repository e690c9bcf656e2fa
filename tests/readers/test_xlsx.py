import zipfile
from datetime import date, datetime, time

import numpy as np
import pytest

import kdstore
from kdstore.readers.delimited import row_source as row_sources

openpyxl = pytest.importorskip("openpyxl")

HEADER = ["Name", "LAT", "Lon"]
ROWS = [["Bern", 46.125, 7.5], ["Lima", -12, -77.25]]
POINTS = [[46.125, 7.5], [-12, -77.25]]


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(rows=None, *, edit=lambda workbook: None, **sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, sheet_rows in (sheets or {"Data": rows}).items():
            sheet = workbook.create_sheet(name)
            for row in sheet_rows:
                sheet.append(row)
        edit(workbook)
        workbook.save(tmp_path / "points.xlsx")
        return tmp_path / "points.xlsx"

    return write_sheets


def replace_in_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert old in entries["xl/worksheets/sheet1.xml"]
    entries["xl/worksheets/sheet1.xml"] = entries["xl/worksheets/sheet1.xml"].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def add_column(values):
    return [["x", "y", "value"], *([row, 0.5, value] for row, value in enumerate(values))]


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Towns, by lat, lon"], ["Exported", 2024], [], HEADER, *ROWS],
        [['A "title"\non two lines'], HEADER, [], ROWS[0], [" ", None], ROWS[1]],
        [[], *([None, *row] for row in [HEADER, *ROWS])],
        [HEADER, [" Bern ", "46.125", 7.5], ["Lima", "-12", "-77.25"]],
        [HEADER, ["Bern", 46.125, "7,5"], ["Lima", -12, "-77,25"]],
    ],
)
def test_layouts_give_the_same_table(read, write_workbook, rows):
    points, table = read(write_workbook(rows))
    assert (points.tolist(), table.to_pydict()) == (POINTS, {"Name": ["Bern", "Lima"]})


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, "2", None, 3.0], [1, 2, None, 3]),
        ([1.234, 1e-7, 5], [1.234, 1e-7, 5.0]),
        (["007", 12], ["007", "12"]),
        ([True, False], [True, False]),
        ([date(2024, 1, 31), "2024-02-01"], [date(2024, 1, 31), date(2024, 2, 1)]),
        ([datetime(2024, 1, 31), datetime(2024, 1, 31, 9, 30, 0, 250_000)], None),
        ([time(9, 30)], ["09:30:00"]),
        ([1, "#N/A"], ["1", "#N/A"]),
        (["a\nb", 'say "hi"', "'-A7"], None),
    ],
)
def test_column_types_follow_delimited_text(read, write_workbook, values, expected):
    actual = read(write_workbook(add_column(values)))[1]["value"].to_pylist()
    assert list(map(repr, actual)) == list(map(repr, expected or values))


def test_number_format_keeps_leading_zeros(read, write_workbook):
    def set_format(workbook):
        workbook["Data"]["C2"].number_format = "00000"

    assert read(write_workbook(add_column([1067]), edit=set_format))[1]["value"].to_pylist() == ["01067"]


def test_64_bit_integers_are_exact_and_declared_dimensions_are_ignored(read, write_workbook):
    path = write_workbook(add_column([77, str(2**63 - 1)]))
    replace_in_sheet(path, b"<v>77</v>", b"<v>4000000000000000001</v>")
    replace_in_sheet(path, b'ref="A1:C3"', b'ref="A1:B2"')
    assert read(path)[1]["value"].to_pylist() == [4000000000000000001, 2**63 - 1]


def test_ambiguous_comma_in_text_is_not_guessed(read, write_workbook):
    with pytest.warns(UserWarning, match="`decimal="):
        assert read(write_workbook(add_column(["1,234"])))[1]["value"].to_pylist() == ["1,234"]
    points, table = read(write_workbook(add_column(["1,234"])), decimal=",")
    assert (points.tolist(), table["value"].to_pylist()) == ([[0, 0.5]], [1.234])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Total", 34.125, -69.75], "row 5: .*totals"),
        (["Quito", "#DIV/0!", 1], "row 5, column 'LAT': '#DIV/0!'"),
        (["Quito", True, 1], "row 5, column 'LAT': 'true'"),
        (["Quito", None, 1], "row 5, column 'LAT': the coordinate is empty"),
    ],
)
def test_invalid_row_is_rejected_or_skipped(read, write_workbook, row, message):
    path = write_workbook([HEADER, *ROWS, [], row])
    with pytest.raises(ValueError, match=message):
        read(path)
    np.testing.assert_array_equal(read(path, invalid="skip")[0], [*POINTS, [np.nan, np.nan]])


def test_units_in_headings_are_applied(read, write_workbook):
    path = write_workbook([["ra [rad]", "dec [rad]"], [np.pi, np.pi / 4]])
    np.testing.assert_allclose(read(path, ra="ra [rad]", dec="dec [rad]")[0], [[180, 45]])


def test_formula_without_a_result_is_rejected_unless_excluded(read, write_workbook):
    path = write_workbook(add_column([1, "=A3*2"]))
    with pytest.raises(ValueError, match="cell C3 has a formula with no stored result"):
        read(path, invalid="skip")
    assert len(read(path, columns=[])[0]) == 2


def test_formula_results_are_read_and_placeholders_rejected(read, tmp_path):
    xlsxwriter = pytest.importorskip("xlsxwriter")
    for name, result in (("computed.xlsx", 2), ("placeholder.xlsx", 0)):
        with xlsxwriter.Workbook(tmp_path / name) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(add_column([5, None, 6])):
                sheet.write_row(index, 0, row)
            sheet.write_formula("C3", "=A3*2", None, result)
    assert read(tmp_path / "computed.xlsx")[1]["value"].to_pylist() == [5, 2, 6]
    with pytest.raises(ValueError, match="cell C3 has a formula"):
        read(tmp_path / "placeholder.xlsx")


def test_sheet_is_selected_by_content_or_by_name(read, write_workbook):
    notes, first, second = [["lat"], ["lon"], [1, 2]], [HEADER, ROWS[0]], [HEADER, ROWS[1]]
    assert read(write_workbook(Notes=notes, Empty=[], North=first))[0].tolist() == POINTS[:1]
    path = write_workbook(North=first, South=second)
    assert read(f"{path}:south")[0].tolist() == POINTS[1:]
    for source in (path, f"{path}:West"):
        with pytest.raises(ValueError, match=r"points\.xlsx:NAME from 'North', 'South'"):
            read(source)


def test_rows_after_the_sample_are_streamed_and_checked(read, write_workbook, monkeypatch):
    monkeypatch.setattr(row_sources, "CHUNK_BYTES", 20_000)
    rows = add_column([*range(1_100), 0.5])
    assert read(write_workbook(rows))[1]["value"].to_pylist() == [*range(1_100), 0.5]
    with pytest.raises(ValueError, match="cell D1103 is outside"):
        read(write_workbook([*rows, [1, 2, 3, "note"]]))


def test_workbook_serves_as_additions_and_queries(write_workbook, tmp_path):
    path, index_path = write_workbook([HEADER, *ROWS]), tmp_path / "towns.h5"
    with kdstore.build(index_path, kdstore.read_points(path)) as index:
        assert index.join(path)["query_Name"].to_pylist() == ["Bern", "Lima"]
        additions = kdstore.read_points(path, like=index, types=index.columns)
    kdstore.update(index_path, add=additions)
    with kdstore.open(index_path) as index:
        assert index.points([2, 3]).tolist() == POINTS
