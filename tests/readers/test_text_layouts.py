"""Text files as R, survey instruments, gazetteers and astronomical archives write them."""

import csv
import io
import math
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from kdstore.readers import read_points

POINTS = [[46.1, 7.5], [46.2, 7.6], [46.3, 7.7], [46.4, 7.8]]


def make_table_text(names, delimiter="\t", column_index=1):
    """Return four rows with a column of names, written without quoting."""
    rows = [["id", "lat", "lon"], *([str(row), *map(str, point)] for row, point in enumerate(POINTS))]
    for row, name in zip(rows, ["place", *names]):
        row.insert(column_index, name)
    return "".join(delimiter.join(row) + "\n" for row in rows)


NAMES_WITH_QUOTES = ['"Old mill', "Pond", 'Oak of 12"', "Field"]


@pytest.fixture(params=["one chunk", "many chunks"])
def chunking(request):
    if request.param == "many chunks":
        request.getfixturevalue("tiny_chunks")


@pytest.mark.parametrize("names", [NAMES_WITH_QUOTES, ['"Old', 'Oak 12"', '"Pond', "Field"], ["a", "b", "c", '"d']])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_literal_quotes_in_tsv_do_not_merge_rows(read, chunking, names, ending):
    points, table = read(make_table_text(names).replace("\n", ending))
    assert (points.tolist(), table["place"].to_pylist()) == (POINTS, names)


@pytest.mark.parametrize("names", [["Mill", '"', '"', '"'], ['"', "Mill", "Pond", '"']])
@pytest.mark.parametrize("delimiter", "\t,; ")
@pytest.mark.parametrize("column_index", [0, 1, 3])
def test_ditto_marks_do_not_merge_rows(read, chunking, names, delimiter, column_index):
    points, table = read(make_table_text(names, delimiter, column_index))
    assert (points.tolist(), table["place"].to_pylist()) == (POINTS, names)


@pytest.mark.parametrize(("delimiter", "column_index"), [(",", 0), (",", 1), (";", 3), ("\t", 0), ("\t", 3)])
def test_cell_containing_rows_requires_quotes_option(read, chunking, delimiter, column_index):
    text = make_table_text(NAMES_WITH_QUOTES, delimiter, column_index)
    with pytest.raises(ValueError, match=r"line 2: .*`quotes='text'`.*`quotes='cells'`"):
        read(text)
    points, table = read(text, quotes="text")
    assert (points.tolist(), table["place"].to_pylist()) == (POINTS, NAMES_WITH_QUOTES)
    assert read(text, quotes="cells")[0].tolist() == [POINTS[0 if column_index == 3 else 2], POINTS[3]]


def test_quotes_in_different_columns_are_literal(read):
    points, table = read('a,x,y,b\n"p,1,2,q\nr,3,4,s"\n')
    assert (points.tolist(), table.to_pydict()) == ([[1, 2], [3, 4]], {"a": ['"p', "r"], "b": ["q", 's"']})


def test_ambiguous_adjacent_quotes_are_rejected(read):
    text = 'x\ty\ta\tb\n1\t2\t"Old\tw\n3\t4\t"\t12"\n'
    with pytest.raises(ValueError, match="`quotes='text'`"):
        read(text)
    assert read(text, quotes="text")[0].tolist() == [[1, 2], [3, 4]]


def test_literal_quotes_beyond_lookahead(read):
    rows = [f"{row}\t1.5\t{'a' * 40}\n" for row in range(110_000)]
    points, _ = read('x\ty\tnote\n0\t0\t"Old\n' + "".join(rows) + '0\t0\t12"\n')
    assert len(points) == 110_002


@pytest.mark.parametrize("column_index", [0, 1, 3])
@pytest.mark.parametrize("note", ["Main St, 4, rear\nBern, BE, CH, Earth", "see\n2,3,4,5\n6,7,8,9\nend", "\n"])
def test_cells_that_only_resemble_rows_are_preserved(read, note, column_index):
    rows = [["id", "lat", "lon"], ["a", 46.1, 7.5]]
    for row, cell in zip(rows, ["note", note]):
        row.insert(column_index, cell)
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    points, table = read(buffer.getvalue())
    assert (points.tolist(), table["note"].to_pylist()) == (POINTS[:1], [note.strip() or None])


@pytest.mark.parametrize(
    "text",
    [
        '"lat","lon","note"\n"1",46.1,7.5,\n"2",46.2,7.6,\n',
        '"lat" "lon" "note"\n"1" 46.1 7.5 NA\n"2" 46.2 7.6 "a b"\n',
        '"n";"lat";"lon"\n"1";8;46,1;7,5\n"2";9;46,2;7,6\n',
        "name\tlat\tlon\n1\tBern\t46.1\t7.5\n2\tThun\t46.2\t7.6\n",
    ],
)
def test_row_names_are_a_separate_column(read, text):
    points, table = read(text)
    assert (points.tolist(), table["column1"].to_pylist()) == (POINTS[:2], [1, 2])


def test_ambiguous_row_numbers_are_rejected(read):
    with pytest.raises(ValueError, match="has 5 cells, but the header has 4"):
        read("n,lat,lon,note\n1,8,46.1,7.5,\n2,9,46.2,7.6,\n")


@pytest.mark.parametrize(
    "text",
    [
        "lat,lon,note\n1,46.1,7.5,\n2,46.2,7.6,\n",
        "lat,lon,note\n17,46.1,7.5,\n3,46.2,7.6,\n",
        '"n","lat","lon","note"\n"1",8,46.1,7.5,\n"2",9,46.2,7.6,\n',
        "n,lat,lon,note\n1,8,46.1,7.5,\n2,9,46.2,7.6,a\n",
    ],
)
def test_ambiguous_row_names_are_rejected(read, text):
    with pytest.raises(ValueError, match=r"line 2 has .* Add a heading"):
        read(text)


def make_ecsv(ra, dec, body, names=("ra", "dec")):
    return (
        "# %ECSV 1.0\n# ---\n# datatype:\n"
        f"# - {{name: {names[0]}, unit: {ra}, datatype: float64}}\n"
        f"# - name: {names[1]}\n#   unit: {dec}\n#   datatype: float64\n#   meta: !!omap\n#   - {{a: 1}}\n"
        "# - {name: code, datatype: string}\n# schema: astropy-2.0\n"
        f"{names[0]} {names[1]} code\n{body}\n"
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (make_ecsv("rad", "rad", f"{math.pi / 4} {math.pi / 6} 12"), {}),
        (make_ecsv("hourangle", "arcmin", "3 1800 12"), {}),
        (make_ecsv("deg", "deg", "45 30 12"), {}),
        (f"ra,dec\nrad,[rad]\n{math.pi / 4},{math.pi / 6}\n", {"invalid": "skip"}),
        ("ra|dec\nh|deg\n--|---\n3|30\n", {"invalid": "skip"}),
        (f"a (rad),b [arcsec]\n{math.pi / 4},108000\n", {"ra": "a (rad)", "dec": "b [arcsec]"}),
        ("a (J2000),b (ICRS)\n45,30\n", {"ra": "a (J2000)", "dec": "b (ICRS)"}),
    ],
)
def test_declared_angles_become_degrees(read, text, options):
    assert read(text, **options)[0][-1].tolist() == pytest.approx([45, 30])


def test_column_declared_as_text_stays_text(read):
    assert read(make_ecsv("deg", "deg", "45 30 12"))[1]["code"].to_pylist() == ["12"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_ecsv("km / s", "deg", "1 2 a"), "'ra' .*'km / s'"),
        (make_ecsv("m", "ft", "1 2 a", names="xy"), "different units"),
        ("x,y,z\nm,m,ft\n1,2,3\n", "different units"),
        (make_ecsv("[rad", "rad", "1 2 a"), "units are unknown"),
        ("ra,dec\nmrad,mrad\n1,2\n", "'mrad'"),
    ],
)
def test_unsupported_units_are_rejected(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, invalid="skip")


def test_skipped_rows_do_not_affect_type_inference(read, chunking):
    text = "ra\tdec\tn\tmag\tseen\ndeg\tdeg\t\tmag\td\n---\t---\t--\t---\t-\n"
    text += "1\t2\t3\t4.5\t2024-01-31\n\t\t7\t\t\n"
    table = read(text, invalid="skip")[1]
    assert table.schema.types == [pa.int64(), pa.float64(), pa.date32()]
    assert table["n"].to_pylist() == [None, None, 3, 7]
    assert read(text, invalid="skip", types={"mag": "float32"})[1]["mag"].to_pylist() == [None, None, 4.5, None]


@pytest.mark.parametrize("invalid", ["raise", "skip"])
@pytest.mark.parametrize(
    ("name", "text", "data_columns"),
    [
        ("a.pts", "2\n1.5 2.5 3.5\n4.5 5.5 6.5\n", []),
        ("a.txt", "2\n1.5,2.5,3.5\n4.5,5.5,6.5\n", []),
        ("a.PTS", "1\r\n1.5 2.5 3.5 -9 255\r\n1\r\n4.5 5.5 6.5 -8 0\r\n", ["column4", "column5"]),
        ("a.xyz", "1.5 2.5 3.5 tree\n4.5 5.5 6.5 roof\n", ["column4"]),
        ("a.xyz", "# scan\nC 1.5 2.5 3.5\nO 4.5 5.5 6.5\n", ["column1"]),
        ("a.xyz", "2\nstep 1 at 300 K, relaxed\nC 1.5 2.5 3.5\nO 4.5 5.5 6.5\n", ["column1"]),
    ],
)
def test_point_clouds(read, name, text, data_columns, invalid):
    points, table = read(text, name=name, invalid=invalid)
    assert (points.tolist(), table.column_names) == ([[1.5, 2.5, 3.5], [4.5, 5.5, 6.5]], data_columns)


def test_single_number_above_wider_rows_is_not_a_point(read):
    assert read("2024\nlat,lon\n46.1,7.5\n", invalid="skip")[0].tolist() == POINTS[:1]
    with pytest.raises(ValueError, match="line 1 has 1 cell"):
        read("0.5\n1 2\n3 4\n", invalid="skip", coords=["column1"])


@pytest.mark.parametrize(
    "text",
    [
        "101\tAlphaby\t46.1\t7.5\tP\n102\tBetaton\t46.2\t7.6\tP\n",
        '101,"Alphaby",46.1,7.5,\\N\n102,"Betaton, BE",46.2,7.6,3\n',
        "# id name north east\n101 Alphaby 46.1 7.5\n102 Betaton 46.2 7.6\n",
        "Towns,,,\n,,,\n101,Alphaby,46.1,7.5\n102,Betaton,46.2,7.6\n",
        "101\tAlphaby Vale\t46.1\t7.5\n102\tBetaton Hill\t46.2\t7.6\n",
        "Towns\n101;Alphaby;46,1;7,5\n102;Betaton;46,2;7,6\n",
    ],
)
def test_rows_with_text_and_no_header(read, text):
    points, table = read(text, lat="column3", lon="column4")
    assert (points.tolist(), table["column1"].to_pylist()) == (POINTS[:2], [101, 102])
    for options in ({}, {"lat": "a", "lon": "b"}):
        with pytest.raises(ValueError, match=r"'north'|'column3'") as raised:
            read(text, **options)
        assert "Alphaby" not in str(raised.value)


@pytest.mark.parametrize("first", ["101,Alphaby,46.1", '"101,Alphaby,46.1,7.5"'])
def test_incomplete_first_row_is_not_a_title(read, first):
    with pytest.raises(ValueError, match="line 1 has"):
        read(first + "\n102,Betaton,46.2,7.6" * 3, lat="column3", lon="column4")


def test_first_row_without_coordinates_is_still_a_row(read):
    points, _ = read("101,Alphaby,,\n102,Betaton,46.2,7.6\n", lat="column3", lon="column4", invalid="skip")
    assert np.isnan(points[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("comment_prefix", ["#", "%"])
def test_thousands_of_comments_above_the_header(read, comment_prefix):
    comments = f"{comment_prefix} a long line of remarks on ra dec and on their errors {'.' * 200}\n" * 3_000
    assert read(comments + "id,ra,dec\n1,46.1,7.5\n")[0].tolist() == POINTS[:1]


@pytest.mark.parametrize(("suffix", "codec"), [("zst", "zstd"), ("lz4", "lz4")])
def test_complete_and_truncated_zstd_and_lz4(read, suffix, codec):
    text = make_table_text("abcd")
    compressed = b"".join(pa.compress(part.encode(), codec, asbytes=True) for part in (text[:30], text[30:]))
    assert read(compressed, name=f"a.csv.{suffix}")[0].tolist() == POINTS
    with pytest.raises(ValueError, match=rf"a\.csv\.{suffix}"):
        read(compressed[:-6], name=f"a.csv.{suffix}")


@pytest.mark.parametrize(("start", "line", "max_mebibytes"), [(b"", 1, 32), (b"x,y\n1,2\n", 3, 128)])
def test_oversized_line_is_rejected_in_bounded_memory(tmp_path, start, line, max_mebibytes):
    with open(tmp_path / "a.csv", "wb") as file:
        file.write(start)
        file.truncate(140 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"line {line} is over \d+ MiB long"):
            list(read_points(tmp_path / "a.csv"))
        assert tracemalloc.get_traced_memory()[1] < max_mebibytes << 20
    finally:
        tracemalloc.stop()


def test_names_are_matched_in_linear_time(tmp_path, monkeypatch):
    import unicodedata

    calls, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda *arguments: calls.append(1) or normalize(*arguments))
    names = [f"c{index}" for index in range(500)]
    (tmp_path / "a.csv").write_text(f"x,y,{','.join(names).upper()}\n{'1,' * 501}1\n")
    assert read_points(tmp_path / "a.csv", types=dict.fromkeys(names, "int8")).columns == names
    assert len(calls) < 40 * len(names)


def test_unit_suffix_of_a_coordinate_heading_is_applied(read):
    points, _ = read(f"lat_rad,lon_rad\n{math.pi / 4},{math.pi / 2}\n", lat="lat_rad", lon="lon_rad")
    np.testing.assert_allclose(points, [[45, 90]])
