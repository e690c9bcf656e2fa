"""Detection of summary rows, whose sums or averages would otherwise be read as coordinates."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .value_parsers import match_cells

_SUM_WORDS = "(?:sub-?)?totals?|sum|summe|gesamt|gesamtsumme|insgesamt"
_MEAN_WORDS = "average|mean"
_FOOTER_LABEL = re.compile(rf"(?:grand )?(?:{_SUM_WORDS})\b\W*(?:\(.*\))?", re.IGNORECASE)
_UNAMBIGUOUS_LABEL = re.compile(r"(?:sub-?|grand )total\W*", re.IGNORECASE)
_MEAN_LABEL = re.compile(rf"(?:{_MEAN_WORDS})\W*", re.IGNORECASE)
_ANY_LABEL = rf"(?i:.*\b(?:{_SUM_WORDS}|{_MEAN_WORDS})\b.*)"
_LABEL_BYTES = re.compile(rf"\b(?:{_SUM_WORDS}|{_MEAN_WORDS})\b".encode(), re.IGNORECASE)
MAX_FOOTER_BYTES = 1 << 14
MAX_FOOTER_ROWS = 8
_RELATIVE_TOLERANCE = 1e-9


def may_contain_summary_rows(data: bytes, *, is_last_chunk: bool) -> bool:
    """Prefilter on unparsed text: a substring search for subtotals, and a regex for the footer only."""
    if b"otal" in data or b"OTAL" in data:
        return True
    return is_last_chunk and _LABEL_BYTES.search(data[-MAX_FOOTER_BYTES:]) is not None


def find_summary_rows(points: np.ndarray, columns: Iterable[pa.Array], *, is_last_chunk: bool) -> dict[int, str]:
    """Return the label of each summary row by row index.

    A point can be named "Total", so the label needs corroboration. Either the coordinates are the sums of
    the preceding rows, or the row follows the last point of the file and no other point has that label.
    """
    is_valid = np.isfinite(points).all(axis=1)
    labels = {row: label for row, label in _find_labels(columns) if is_valid[row]}
    if not labels:
        return {}
    rows = sorted(labels)
    is_point = is_valid.copy()
    is_point[rows] = False
    sums, counts = np.cumsum(np.where(is_point[:, None], points, 0), axis=0), np.cumsum(is_point)

    summary_rows: dict[int, str] = {}
    group_sum, group_count = np.zeros(points.shape[1]), 0  # cumulative values at the previous total
    for row in rows:
        min_group_size = 1 if summary_rows else 2  # a repeated location is not evidence of a sum
        is_subtotal = counts[row] - group_count >= min_group_size and _is_close(points[row], sums[row] - group_sum)
        is_grand_total = counts[row] > 1 and _is_close(points[row], sums[row])
        if is_subtotal or is_grand_total or _UNAMBIGUOUS_LABEL.fullmatch(labels[row]):
            summary_rows[row] = labels[row]
            group_sum, group_count = sums[row], int(counts[row])

    if is_last_chunk and counts[-1]:
        other_labels = [labels[row] for row in rows if row not in summary_rows]
        for row in rows[-MAX_FOOTER_ROWS:]:
            label = labels[row]
            is_mean = _MEAN_LABEL.fullmatch(label) and _is_close(points[row], sums[row] / counts[-1])
            is_footer = counts[row] == counts[-1] and other_labels.count(label) == 1
            if is_footer and (is_mean or _FOOTER_LABEL.fullmatch(label)):
                summary_rows[row] = label
    return summary_rows


def _find_labels(columns: Iterable[pa.Array]) -> Iterator[tuple[int, str]]:
    for cells in columns:
        rows = pc.indices_nonzero(match_cells(cells, _ANY_LABEL))
        yield from zip(rows.to_pylist(), cells.take(rows).to_pylist())


def _is_close(point: np.ndarray, expected: np.ndarray) -> bool:
    return bool(expected.any()) and np.allclose(point, expected, rtol=_RELATIVE_TOLERANCE, atol=0)
