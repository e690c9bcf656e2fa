import csv
import gzip
import io
import random

import numpy as np
import pytest

from kdstore.readers import read_points

CLEAN = 'name,lat,lon,size\nZürich,47.25,8.5,421878\n"Bern, BE",46.95,7.44,134794\nLima,-12.04,-77.03,9\n'
POINTS = [[47.25, 8.5], [46.95, 7.44], [-12.04, -77.03]]
COLUMNS = {"name": ["Zürich", "Bern, BE", "Lima"], "size": [421878, 134794, 9]}


def format_with_delimiter(delimiter, **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return buffer.getvalue()


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CR LF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.strip(),
    "semicolons": format_with_delimiter(";"),
    "tabs": format_with_delimiter("\t"),
    "bars": format_with_delimiter("|"),
    "spaces": format_with_delimiter(" "),
    "all quoted": format_with_delimiter(",", quoting=csv.QUOTE_ALL),
    "decimal commas": format_with_delimiter(";").replace(".", ","),
    "quoted decimal commas": format_with_delimiter(",", quoting=csv.QUOTE_ALL).replace(".", ","),
    "grouped thousands": format_with_delimiter(";").replace(".", ",").replace("421878", "421.878"),
    "spaces around cells": CLEAN.replace(", ", "~").replace(",", " , ").replace("~", ", "),
    "empty rows": CLEAN.replace("\nLima", "\n\n  \n,,,\nLima") + ",,,\n,\n",
    "title": "Towns by lat and lon\nExported,2024\n\n" + CLEAN,
    "title that lists the names": "Fields: name, lat, lon, size\n" + CLEAN,
    "separator hint": "sep=;\n" + format_with_delimiter(";"),
    "commented header": "# made by hand\n# " + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows only": CLEAN.replace("\n", ",\n").replace("size,", "size"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("has_many_chunks", [False, True])
def test_variants_give_the_same_table(read, request, variant, has_many_chunks):
    if has_many_chunks and "title" not in variant and "empty" not in variant:
        request.getfixturevalue("tiny_chunks")
    points, table = read(VARIANTS[variant])
    assert points.tolist() == POINTS
    assert table.to_pydict() == COLUMNS


@pytest.mark.parametrize(
    ("header", "names", "space"),
    [
        ("Longitude,LATITUDE,x", ("LATITUDE", "Longitude"), "latlon"),
        ("dec,RA,mag", ("RA", "dec"), "radec"),
        ("Z,Y,X", ("X", "Y", "Z"), "euclidean"),
        ("#,y,x", ("x", "y"), "euclidean"),
    ],
)
def test_standard_coordinate_names_are_detected(tmp_path, header, names, space):
    (tmp_path / "a.csv").write_text(f"{header}\n1,2,3\n")
    stream = read_points(tmp_path / "a.csv")
    assert (stream.names, stream.space) == (names, space)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "the file is empty"),
        ("Title\na;b;c\n1;2;3\n", {}, "`coords=.*The columns are: 'a', 'b', 'c'"),
        ("a,b\n1,2\n", {}, "cannot tell which columns"),
        ("lat,latitude,lon\n1,2,3\n", {}, "'lat', 'latitude' could each be"),
        ("Breite,Laenge\n1,2\n", {"lat": "breit", "lon": "Laenge"}, "Did you mean 'Breite'"),
        ("lat,lon\n1,2\n", {"lat": "lon", "lon": "lat"}, "look swapped"),
        ("x,y\n1,2\n", {"lat": "x"}, "must be given together"),
        ("code\tplace\nAD\t+4230+00131\n", {}, "'place' seems to hold both coordinates"),
        ("0,1\n0.5,1.5\n", {}, "could be a point or a header"),
        ('x,y,n\n1,2,"a\nb"\n\n3,4\n', {}, "line 5 has 2 cells"),
        ("x,y\r1,2\r3,4,5\r", {}, "line 3 has 3 cells"),
        ('x,y,n\n1,2,a\n3,4,"b\n5,6,c\n', {}, "line 3: a quote is never closed"),
        ("Title\nx,y\n1,2\n,\n3,north\n", {}, "line 5, column 'y': 'north' is not"),
        ("x,y,n\n1,2,a\n,,b\n", {}, "line 3, column 'x': the coordinate is empty"),
        ("x,y\n1,2\n3,inf\n", {}, "line 3, column 'y'"),
        ("lat,lon\n1,2\n105,3\n", {}, "line 3, column 'lat'.*swapped"),
        ("x,y\n1,9007199254740993\n", {"invalid": "skip"}, "line 2, column 'y'.*float64"),
        ("x\ty\n1,234\t5\n", {}, "`decimal="),
        ("x;y\n1,5;2,5\n1.25;3\n", {}, "line 3.*decimal mark"),
        ("x,y,n\n1,2,é\n".encode("cp1252"), {}, "line 2 is not UTF-8.*`encoding="),
        ("x,y\n1,2\n".encode("utf-16"), {}, "`encoding="),
        ("x,y\n1,2\n", {"encoding": "klingon"}, "encoding.*klingon"),
    ],
)
def test_error_names_its_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_line_numbers_continue_across_chunks(read, tiny_chunks, ending):
    lines = ["x,y,note", *['1,2,"two', 'lines"'] * 30, "3,oops,z"]
    with pytest.raises(ValueError, match="line 62, column 'y'"):
        read(ending.join(lines))


def test_quoted_text_spans_chunk_boundaries(read, tiny_chunks):
    generator = random.Random(0)
    notes = ["<" + "".join(generator.choices('a,"\n\r é', k=generator.randrange(12))) + ">" for _ in range(200)]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("x", "y", "note"), *((index, 0, note) for index, note in enumerate(notes))])
    points, table = read(buffer.getvalue())
    assert points[:, 0].tolist() == list(range(200))
    assert table["note"].to_pylist() == notes


def test_unmatched_quotes_are_literal(read):
    notes = ['5" pipe', '"Big" Ben', '"open', "plain"]
    text = "x\ty\tnote\n" + "".join(f"1\t2\t{note}\n" for note in notes) + '1\t2\t"a" and "b"\n'
    assert read(text)[1]["note"].to_pylist() == [*notes, '"a" and "b"']


def test_skipped_rows_keep_their_index(read):
    points, table = read("lat,lon,n\n1,2,a\n,2,b\nx,2,c\n95,2,d\n1,nan,e\n3,4,f\n", invalid="skip")
    assert np.isnan(points).all(axis=1).tolist() == [False, True, True, True, True, False]
    assert table["n"].to_pylist() == list("abcdef")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x\ty\n1,234\t5\n", {"decimal": ","}, [1.234, 5]),
        ("x\ty\n1,234\t5\n", {"decimal": "."}, [1234, 5]),
        ("x\ty\n1,234\t5.5\n", {}, [1234, 5.5]),
        ("x;y\n1,234;5\n", {}, [1.234, 5]),
        ("x;y\n1.234;5,5\n", {}, [1234, 5.5]),
        ("lat\tlon\n1,234\t5\n", {}, [1.234, 5]),
        ("x,y\n+1e3,9007199254740992\n", {}, [1000, 2**53]),
    ],
)
def test_decimal_mark_detection(read, text, options, expected):
    assert read(text, **options)[0].tolist() == [expected]


def test_files_without_a_header(read):
    points, table = read("  1.5   2  3\t255 \r\n4 5 6 0\n", name="scan.xyz")
    assert points.tolist() == [[1.5, 2, 3], [4, 5, 6]]
    assert table.to_pydict() == {"column4": [255, 0]}
    assert read("1,2,3,4\n5,6,7,8\n")[0].shape == (2, 4)
    assert read("10,20\n", lat="column2", lon="column1")[0].tolist() == [[20, 10]]


def test_headings_that_are_numbers_blank_repeated_or_wrapped(read):
    points, table = read(',1,2,tag,tag,"a long\nname"\n0,7,8,a,b,c\n', coords=["1", "2"])
    assert points.tolist() == [[7, 8]]
    assert table.column_names == ["column1", "tag", "tag_2", "a long\nname"]


def test_header_alone_gives_one_empty_chunk(read):
    points, table = read("x,y,name")
    assert (points.shape, table.column_names, len(table)) == ((0, 2), ["name"], 0)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_other_encodings_on_request(read, tiny_chunks, encoding):
    assert read(CLEAN.encode(encoding), encoding=encoding)[1].to_pydict() == COLUMNS


def test_complete_and_truncated_gzip(read):
    compressed = gzip.compress(CLEAN.encode())
    assert read(compressed, name="a.CSV.GZ")[0].tolist() == POINTS
    with pytest.raises(ValueError, match=r"a\.csv\.gz"):
        read(compressed[:-12], name="a.csv.gz")


def test_standard_input_is_read_once(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    stream = read_points("-")
    assert [points.tolist() for points, _ in stream] == [POINTS]
    with pytest.raises(ValueError, match="only once"):
        list(stream)
