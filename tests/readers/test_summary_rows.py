"""Rows that could be misread as points: totals, and rows that may start with a row name."""

import numpy as np
import pytest

TABLE = "name,x,y\na,1,2\nb,3,4\n"


@pytest.mark.parametrize(
    "footer", ["Total,4,6", "TOTAL:,4,6", '"Grand Total",0,0', "Summe,9,9", "North total,4,6", "Average,2,3"]
)
@pytest.mark.parametrize("ending", ["", "\r\n,,\r\n"])
def test_total_row_is_rejected_or_skipped(read, footer, ending):
    with pytest.raises(ValueError, match=r"line 4: .*totals.*`invalid='skip'`"):
        read(TABLE + footer + ending, columns=[])
    points, _ = read(TABLE + footer + ending, invalid="skip")
    np.testing.assert_array_equal(points, [[1, 2], [3, 4], [np.nan, np.nan]])


def test_subtotals_and_a_total_above_a_note_are_skipped(read):
    text = TABLE + "North Total,4,6\nc,5,1\nd,1,1\nSouth Total,6,2\nTotal,10,8\nSource: survey,,\n"
    points, _ = read(text, invalid="skip")
    assert points[~np.isnan(points[:, 0])].tolist() == [[1, 2], [3, 4], [5, 1], [1, 1]]


def test_total_row_is_found_in_the_last_of_many_chunks(read, tiny_chunks):
    with pytest.raises(ValueError, match=r"line 202: .*totals"):
        read("name x y\n" + "a  1 2\n" * 200 + "Sum 200 400\n")


@pytest.mark.parametrize(
    "names", [["Total", "a", "b"], ["Total", "Shell", "Total"], ["a", "b", "Total Wine"], ["a", "b", "Average"]]
)
def test_point_named_like_a_total_is_preserved(read, names):
    points, table = read("name,x,y\n" + "".join(f"{name},{row},7\n" for row, name in enumerate(names)))
    assert (points[:, 0].tolist(), table["name"].to_pylist()) == ([0, 1, 2], names)


@pytest.mark.parametrize(
    "text",
    [
        "site,x,y,note\n9,101,10.5,20.5,\n",
        "site,x,y,note\n9,101,10.5,20.5,\n4,102,11.5,21.5,\n",
        "site;x;y;note\nfirst;101;10,5;20,5;\nsecond;102;11,5;21,5;\n",
        "site\tlat\tlon\tnote\n9\t11\t10.5\t20.5\t\n",
    ],
)
def test_row_that_fits_with_and_without_a_row_name_is_rejected(read, text):
    with pytest.raises(ValueError, match=r"line 2 has 5 cells.*Add a heading"):
        read(text)


@pytest.mark.parametrize(
    "text", ["x,y,n\n10.5,20.5,3,\n", "site,x,y\n9,10.5,20.5,\n", "site,lat,lon,n\n9,10.5,20.5,5000,\n"]
)
def test_trailing_separator_is_accepted_if_a_row_name_does_not_fit(read, text):
    assert read(text)[0].tolist() == [[10.5, 20.5]]
