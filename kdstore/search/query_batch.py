"""The arguments of a search, validated once for all segments."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import inputs
from ..kernels.search.metrics import Metric
from ..kernels.search.traversal import ScoreLimits
from ..kernels.tree_layout import is_in_range
from ..runtime import threads
from ..spaces import find_rows_in_range
from ..store.columns import Values
from ..store.layout import TEXT, Array, Column
from ..type_aliases import Tabular
from .predicates import get_target
from .segment_reader import NO_LIMITS, SegmentReader, new_tuple
from .view import SegmentView

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..inputs.conditions import Condition

Where = Iterable[tuple[str, str, Any]]
_FLOAT64 = np.dtype(np.float64)


class QueryBatch(NamedTuple):
    view: SegmentView  # with the conditions that all the queries share
    rows: Array  # (count, dims)
    shape: tuple[int, ...]  # of the batch
    conditions: Sequence[Condition]  # those with one value per query
    metric: Metric
    skips_invalid: bool
    workers: int
    first_index: int = 0  # of the first query in the caller's batch

    def replace_view(self, view: SegmentView) -> QueryBatch:
        return new_tuple(QueryBatch, (view, *self[1:]))

    def slice_rows(self, start: int, stop: int) -> QueryBatch:
        rows, first_index = self.rows[start:stop], self.first_index + start
        conditions = [condition.slice_queries(start, stop) for condition in self.conditions]
        return self._replace(rows=rows, shape=(len(rows),), conditions=conditions, first_index=first_index)

    def select_rows(self, query_indices: Array, rows: Array | None = None) -> QueryBatch:
        """Return the queries at `query_indices`. `rows` supplies their coordinates, if already read."""
        rows = self.rows.take(query_indices, axis=0) if rows is None else rows
        conditions = [_select_condition_values(condition, query_indices) for condition in self.conditions]
        return QueryBatch(self.view, rows, query_indices.shape, conditions, *self[4:])

    def embed_rows(self) -> Array:
        """Return the coordinates on the tree's axes."""
        rows = np.require(self.rows, np.float64, ["C", "A"])
        return self.view.segment.space.embed_points(rows, workers=self.workers)

    def check_coordinates(self, coordinates: Array, start: int = 0) -> None:
        """Raise for the first invalid row of `coordinates`, which embed the queries from `start` on."""
        if not self.skips_invalid and not is_in_range(coordinates).all():
            row = start + int(find_rows_in_range(coordinates).argmin())
            raise self.view.segment.space.make_point_error(self.rows[row], self.first_index + row, "queries")


def _select_condition_values(condition: Condition, query_indices: Array) -> Condition:
    values, sides = np.frombuffer(condition.values, np.uint8), np.frombuffer(condition.sides, np.uint8)
    condition = condition._replace(sides=sides[query_indices].tobytes())
    if not condition.offsets:
        return condition._replace(values=values.reshape(len(sides), -1)[query_indices].tobytes())
    texts = Values(TEXT, values, np.frombuffer(condition.offsets, np.int64)).take(query_indices)
    assert texts.offsets is not None
    return condition._replace(values=texts.data.tobytes(), offsets=texts.offsets.tobytes())


def select_limits(limits: ScoreLimits, query_indices: Array | slice) -> ScoreLimits:
    return ScoreLimits(limits.shared, limits.per_query[query_indices]) if len(limits.per_query) else limits


def validate_queries(
    view: SegmentView, x: Tabular, where: Where | None, invalid: str, p: float, workers: int
) -> QueryBatch:
    segment = view.segment
    if type(x) is np.ndarray and x.dtype is _FLOAT64 and x.shape[-1:] == segment.point_shapes[0]:
        rows, shape = x if x.ndim == 2 else x.reshape(-1, segment.space.dims), x.shape[:-1]  # the usual case
    else:
        rows, shape = segment.converter.queries(x)
    if invalid not in ("raise", "skip"):
        raise ValueError(f"invalid must be 'raise' or 'skip', not {invalid!r}")
    if workers != -1:
        threads.resolve_thread_count(workers)
    per_query: Sequence[Condition] = ()
    if where is not None:
        conditions = parse_conditions(segment, where, "where", shape)
        view = view.add_conditions(tuple([condition for condition in conditions if not condition.is_per_query]))
        per_query = [condition for condition in conditions if condition.is_per_query]
    metric = segment.get_metric(p)
    return new_tuple(QueryBatch, (view, rows, shape, per_query, metric, invalid == "skip", workers, 0))


def validate_k(k: object, argument_name: str = "k") -> int:
    if not isinstance(k, int | np.integer) or isinstance(k, bool):
        raise TypeError(f"{argument_name} must be an integer, not {k!r}")
    if k < 1:
        raise ValueError(f"{argument_name} must be at least 1, not {k}")
    return operator.index(k)


def check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and zero or more, not {eps}")


def validate_max_distance(queries: QueryBatch, distance: ArrayLike, argument_name: str = "max_distance") -> ScoreLimits:
    if distance is math.inf:
        return NO_LIMITS
    segment = queries.view.segment
    return segment.make_limits(queries.metric, distance, queries.shape, argument_name, queries.workers)


def validate_exclude(queries: QueryBatch, exclude: ArrayLike) -> Array:
    ids = inputs.to_integer_array(exclude, "exclude")
    if ids.shape not in ((), queries.shape):
        raise ValueError(f"exclude must be one id per query, of shape {queries.shape}, not {ids.shape}")
    return np.full(queries.shape, ids).reshape(-1)


def validate_corners(converter: inputs.Door, lo: Tabular, hi: Tabular, *, is_batch: bool) -> tuple[Array, Array]:
    """Return the corners of one box or of a batch, as float64 arrays of shape (boxes, dims)."""
    dims = converter.space.dims
    lows = converter.coordinates(lo, "box corners").astype(np.float64)
    highs = converter.coordinates(hi, "box corners").astype(np.float64)
    if is_batch and (lows.shape != highs.shape or (lows.shape[-1:] != (dims,) and lows.shape != (0,))):
        raise ValueError(f"lows and highs must both have the shape (boxes, {dims}), not {lows.shape} and {highs.shape}")
    prefix = "box {}: " if is_batch else ""
    for name, corners in (("lo", lows), ("hi", highs)):
        if not (is_batch or corners.shape == (dims,)) or np.isnan(corners).any():
            box_index = np.isnan(corners).argmax() // dims if is_batch else 0
            corner = corners.reshape(-1, dims)[box_index] if is_batch else corners
            raise ValueError(
                f"{prefix.format(box_index)}{name} must be {dims} numbers, none of them NaN, not {corner.tolist()}"
            )
    lows, highs = lows.reshape(-1, dims), highs.reshape(-1, dims)
    if violation := converter.space.find_invalid_box(lows, highs):
        raise ValueError(prefix.format(violation[0]) + violation[1])
    return lows, highs


@functools.cache  # an import statement would be a large share of the time to create a view
def _import_conditions() -> ModuleType:
    from ..inputs import conditions

    return conditions


def _get_column(segment: SegmentReader, name: str) -> Column:
    """Return the column or coordinate `name`, with the unit that the whole index has for it."""
    if (column := segment.column_cache.get(("column", name))) is None:
        header, column = segment.index_header, get_target(segment, name).column
        units = {index_column.name: index_column.unit for index_column in header.columns}
        if name not in units and header.coordinate_units:
            units = dict(zip(header.names or (), header.coordinate_units))
        column = segment.column_cache["column", name] = dataclasses.replace(column, unit=units.get(name))
    return column


def parse_conditions(
    segment: SegmentReader, where: Where, argument_name: str, shape: tuple[int, ...] | None = None
) -> tuple[Condition, ...]:
    make_condition, conditions = _import_conditions().make_condition, []
    for clause in where:
        if not isinstance(clause, (tuple, list)) or len(clause) != 3:
            actual = f"is {where!r}" if isinstance(clause, str) else f"holds {clause!r}"
            raise TypeError(
                f"{argument_name} must be a list of (column, op, value), such as "
                f"[('population', '>', 1000)], but {argument_name} {actual}"
            )
        conditions.append(make_condition(_get_column(segment, clause[0]), clause[1], clause[2], shape))
    return tuple(conditions)
