"""Verifies one index file against its checksums and its invariants, in one pass on several threads.

Each invariant check first verifies the checksums of the bytes that it needs, which also reads them from disk.
The bytes that no check needs are verified last.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from .. import spaces
from ..compiler import get_kernel
from ..errors import IndexFileError
from ..kernels import invariants
from ..kernels.columns import MAX_SORT_KEY, MIN_SORT_KEY, compute_zone_map
from ..runtime import threads
from ..runtime.progress import Progress
from ..store.arrays import StoredArrays
from ..store.checksum_verifier import ChecksumVerifier
from ..store.checksums import READ_CHUNK_BYTES
from ..store.columns import locate_column, map_column
from ..store.layout import FANOUT, TEXT, Array, get_column_array_name, reduce_children

type Task = Callable[[], None]

_TASK_BYTES = 1 << 23
_VIOLATION_MESSAGES = {
    invariants.BAD_ROW_ENDS: "the 'ends' of the 'records' do not fit the leaves",
    invariants.BAD_PADDING: "'points' or 'ids' has a leaf of the wrong size",
    invariants.NOT_FINITE: "'points' holds a value that is not finite",
    invariants.BAD_ID_ORDER: "the 'ids' do not ascend in a leaf of 'points'",
    invariants.BAD_BOXES: "the 'boxes' of the records do not fit the 'points'",
    invariants.BAD_MIN_IDS: "the 'least_ids' of the records disagree with the 'ids'",
    invariants.BAD_AXES: "'axes' names an axis that does not exist",
    invariants.BAD_SIDES: "'points' lie on the wrong side of a plane that 'cuts' and 'axes' give",
    invariants.BAD_CUTS: "'cuts' or 'axes' does not fit the points",
}


def verify_file(arrays: StoredArrays, progress: Progress | None) -> None:
    verifier = ChecksumVerifier(arrays, progress)
    try:
        _InvariantChecker(arrays, verifier).check_all()
    except IndexFileError:
        verifier.verify_remaining(_TASK_BYTES)  # a checksum mismatch is the likelier cause
        raise
    verifier.verify_remaining(_TASK_BYTES)


class _InvariantChecker:
    """A `start` and `stop` are a range of the nodes of `height`, or of height 1, unless stated otherwise."""

    def __init__(self, arrays: StoredArrays, verifier: ChecksumVerifier) -> None:
        self._arrays, self._header, self._verify_entries = arrays, arrays.header, verifier.verify_entries
        self._row_checksums: list[int] = []  # those of 'rows' and of the leaves cancel in a valid file

    def check_all(self) -> None:
        header, file_size = self._header, len(self._arrays.get_bytes())
        thread_count = min(threads.resolve_thread_count(-1), 1 + file_size // READ_CHUNK_BYTES)
        row_bytes = header.width * header.real.itemsize + 4
        # The runs go first, since the other checks use them to map positions to ids.
        threads.run_for_each(_iter_tasks(self._check_runs, header.runs, 16), operator.call, thread_count)
        tasks = [_iter_tasks(self._check_leaves, header.count_nodes(1), FANOUT * header.leaf_size * row_bytes)]
        for height in range(2, header.height + 1):
            check = partial(self._check_records, height)
            tasks.append(_iter_tasks(check, header.count_nodes(height), 2 * FANOUT * FANOUT * row_bytes))
        tasks.append(_iter_tasks(self._sum_rows, header.size, 16))
        tasks += map(self._iter_column_tasks, range(len(header.columns)))
        threads.run_for_each(itertools.chain(*tasks), operator.call, thread_count)
        self._require(sum(self._row_checksums) == 0, "'rows' disagrees with the 'ids' in 'points'")
        for name in ("axes", "cuts"):
            self._require(self._arrays.get_array(name)[0] == 0, f"{name!r} does not start with zero")

    def _require(self, condition: object, message: str) -> None:
        if not condition:
            raise self._arrays.make_corruption_error(message)

    def _check_runs(self, start: int, stop: int) -> None:
        """Takes a range of runs."""
        runs, header = self._arrays.runs, self._header
        for name in ("ids", "positions") if header.format > 1 else ():
            self._verify_entries(name, start, stop)
        has_positions = len(runs.first_positions) > 0
        ids = _slice_with_next(runs.first_ids, start, stop, header.next_id + has_positions)
        is_valid = ids.min() >= 0 and (np.diff(ids) > 0).all()
        if has_positions:  # then runs are maximal, so a gap follows each
            positions = _slice_with_next(runs.first_positions, start, stop, header.size)
            lengths = np.diff(positions)
            is_valid &= positions.min() >= 0 and ((lengths > 0) & (np.diff(ids) > lengths)).all()
            is_valid &= runs.first_positions[0] == 0
        names = "'ids' or 'positions'" if header.format > 1 else "'runs'"
        self._require(is_valid, f"the runs of ids are out of order in {names}")

    def _sum_rows(self, start: int, stop: int) -> None:
        """Takes a range of id positions."""
        self._verify_entries("rows", start, stop)
        ids, rows = self._arrays.runs.get_ids(start, stop), self._arrays.get_array("rows", is_sequential=True)
        self._row_checksums.append(-get_kernel(invariants.compute_rows_checksum)(ids, rows[start:stop]))

    def _check_records(self, height: int, start: int, stop: int) -> None:
        arrays, header = self._arrays, self._header
        cuts, axes = arrays.get_array("cuts", is_sequential=True), arrays.get_array("axes", is_sequential=True)
        violation = get_kernel(invariants.find_violation)(
            arrays.trees[True], cuts, axes, header.tree_dims, header.leaf_size, height, start, stop
        )
        self._require(violation == invariants.NO_VIOLATION, _VIOLATION_MESSAGES.get(violation, ""))

    def _check_leaves(self, start: int, stop: int) -> None:
        arrays, header = self._arrays, self._header
        leaf_range = FANOUT * start, min(FANOUT * stop, 1 << header.depth)
        self._verify_entries("records", header.get_first_record(1) + start, header.get_first_record(1) + stop)
        if header.format > 1:
            row_bytes = header.specs["points"].nbytes // max(1, header.size)
            self._verify_entries("points", *(arrays.count_rows_before(leaf_range) * row_bytes).tolist())
        self._check_records(1, start, stop)
        self._row_checksums.append(get_kernel(invariants.compute_leaves_checksum)(arrays.trees[True], *leaf_range))
        if header.width > header.dims:
            self._check_embedding(arrays.read_leaves(np.arange(*leaf_range), header.width)[1])

    def _check_embedding(self, stored: Array) -> None:
        """The tree's axes must follow from the input coordinates, and those must fit their dtype."""
        header = self._header
        with np.errstate(over="ignore"):
            points = stored[:, -header.dims :].astype(header.dtype)
        space = spaces.make_space(header.space, header.dims, header.period)
        errors = space.embed_points(points, with_originals=True, workers=1)
        errors -= stored
        tolerance = 0 if header.period else 1e-14  # another writer may round sines differently
        self._require(np.abs(errors, out=errors).max(initial=0) <= tolerance, "'points' disagrees with itself")

    def _iter_column_tasks(self, column_index: int) -> Iterator[Task]:
        header = self._header
        row_bytes = 8 + header.columns[column_index].text_bytes // max(1, header.size)
        check = partial(self._check_column, column_index)
        yield from _iter_tasks(check, header.count_nodes(1), FANOUT * header.leaf_size * row_bytes)
        for height in range(2, header.height + 1) if header.format > 1 else ():
            check = partial(self._check_upper_zone_map, column_index, height)
            yield from _iter_tasks(check, header.count_nodes(height), 16 * FANOUT * FANOUT)

    def _check_column(self, column_index: int, start: int, stop: int) -> None:
        arrays, column = self._arrays, self._header.columns[column_index]
        values, label = map_column(arrays, column.name, is_sequential=True), f"the column {column.name!r}"
        leaves = np.minimum(np.arange(FANOUT * start, FANOUT * stop + 1), 1 << self._header.depth)
        edges = arrays.count_rows_before(leaves)
        first_row, end_row = edges[[0, -1]].tolist()
        self._require((np.diff(edges) >= 0).all(), _VIOLATION_MESSAGES[invariants.BAD_ROW_ENDS])
        for suffix in ("offsets" if column.type == TEXT else "values", "valid"):
            self._verify_entries(get_column_array_name(column_index, suffix), first_row, end_row + 1)
        for flags in (values.valid, values.data if column.type == "bool" else None):
            if flags is not None:
                max_flag = flags[first_row:end_row].view(np.uint8).max(initial=0)
                self._require(max_flag <= 1, f"{label} has a flag that is not 0 or 1")
        if values.offsets is not None:
            span = values.offsets[[0, -1]].tolist()
            self._require(span == [0, column.text_bytes], f"{label} has offsets that do not span its text")
            byte_range = values.offsets[[first_row, end_row]].tolist()
            self._verify_entries(get_column_array_name(column_index, "values"), *byte_range)
            try:
                values.slice_rows(first_row, end_row).to_arrow()
            except ValueError:
                raise arrays.make_corruption_error(f"{label} is not valid text") from None
        if self._header.format > 1:
            ranges, location = np.empty((len(edges) - 1, 2), np.int64), locate_column(arrays, column.name)
            get_kernel(compute_zone_map)(arrays.get_bytes(is_sequential=True), np.array(location), edges, ranges)
            self._require_zone_map(column_index, 1, start, ranges)

    def _check_upper_zone_map(self, column_index: int, height: int, start: int, stop: int) -> None:
        header = self._header
        zone_map = self._arrays.get_array(get_column_array_name(column_index, "ranges"), is_sequential=True)
        child_level = zone_map[header.get_first_record(height - 1) : header.get_first_record(height - 2)]
        children = child_level[FANOUT * start : FANOUT * stop]
        ranges = np.tile([MAX_SORT_KEY, MIN_SORT_KEY], (FANOUT * (stop - start), 1))
        ranges[: len(children), 0] = reduce_children(np.minimum, children[:, 0])
        ranges[: len(children), 1] = reduce_children(np.maximum, children[:, 1])
        self._require_zone_map(column_index, height, start, ranges)

    def _require_zone_map(self, column_index: int, height: int, start: int, ranges: Array) -> None:
        """`ranges` are the expected (minimum, maximum) of each child of the nodes from `start` on."""
        name, first = (get_column_array_name(column_index, "ranges"), self._header.get_first_record(height) + start)
        expected = ranges.reshape(-1, FANOUT, 2).swapaxes(1, 2)
        self._verify_entries(name, first, first + len(expected))
        actual = self._arrays.get_array(name, is_sequential=True)[first : first + len(expected)]
        column_name = self._header.columns[column_index].name
        self._require(np.array_equal(actual, expected), f"{name!r} does not fit the column {column_name!r}")


def _iter_tasks(check: Callable[[int, int], None], item_count: int, item_bytes: int) -> Iterator[Task]:
    step = max(1, _TASK_BYTES // item_bytes)
    return (partial(check, start, min(start + step, item_count)) for start in range(0, item_count, step))


def _slice_with_next(values: Array, start: int, stop: int, end_value: int) -> Array:
    """Return `values[start : stop + 1]`, as if `end_value` followed the last element."""
    next_value = int(values[stop]) if stop < len(values) else end_value
    return np.append(values[start:stop].astype(np.int64), next_value)
