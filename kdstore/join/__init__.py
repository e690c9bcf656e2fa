"""Queries joined with their results, as Arrow tables: `Index.join`, and the rows that the commands write."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..inputs import Door
from ..search import arrow_table, knn, query_batch
from .result_table import ResultFields, make_nearest_rows

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import ArrayLike

    from ..index_base import IndexBase
    from ..type_aliases import InvalidPolicy


def join_nearest(
    index: IndexBase,
    table: object,
    k: int,
    max_distance: ArrayLike,
    where: query_batch.Where | None,
    columns: Sequence[str] | str | None,
    invalid: InvalidPolicy,
    p: float,
    workers: int,
) -> pa.Table:
    from .query_table import read_query_table  # deferred: it imports the readers

    index_view = index._get_view()
    k = min(query_batch.validate_k(k), max(1, index_view.reader.header.size))
    points, query_columns, invalid = read_query_table(Door.of(index), table, invalid)
    queries = query_batch.validate_queries(index_view.first_view, points, where, invalid, p, workers)
    distances, ids = knn.query_nearest(index_view, queries, k, query_batch.validate_max_distance(queries, max_distance))
    rows = make_nearest_rows(distances.reshape(-1, k), ids.reshape(-1, k), query_columns)
    return arrow_table.declare_null_columns(ResultFields(index, columns).make_table(rows))
