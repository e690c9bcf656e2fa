"""Builds a directory index whose shards are written by many processes, under any scheduler."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from . import api, opening
from .index import Index
from .inputs import Door
from .inputs.chunks import Chunk
from .inputs.column_conversion import find_column_units, promote_arrow_types
from .inputs.tables import get_named_columns
from .loader.bulk_load import build_segment
from .loader.index_writer import commit_segments
from .loader.options import BuildOptions, resolve_memory_budget
from .loader.shard_partitioner import SplitPlane, assign_shards, choose_split_planes
from .runtime.arrow_bridge import to_arrow
from .search.knn import count_searched_segments
from .spaces import find_rows_in_range
from .store.arrays import FileArrays
from .store.layout import Array
from .store.manifest import SegmentEntry as Shard
from .store.transaction import Transaction, begin_build, generate_segment_path
from .type_aliases import Distance, InvalidPolicy, PathLike

__all__ = ["Shard", "ShardedIndex", "Sharding", "Survey"]

SHARD_BYTES = 2**29  # of input; a task holds about three copies of its shard


class Survey(NamedTuple):
    """The size, types and a sample of one input partition, from `Sharding.survey`."""

    length: int
    nbytes: int
    is_float32: bool
    schema: pa.Schema  # of the columns
    rows: Array  # the sample's row numbers within the partition
    positions: Array  # the sample's coordinates on the tree's axes


class Sharding:
    """The steps of a distributed build: `survey` each partition, `plan`, `divide` each, `write` each shard.

    An instance pickles, so `survey`, `divide` and `write` can run in any process that sees the directory.
    A point's id is its row number in the concatenated partitions.

    Parameters
    ----------
    folder : str or path-like
        The output directory.
    ndim : int
        The number of coordinates.
    invalid, metadata : as for `kdstore.build`
    columns : mapping or table, optional
        Read only for the units that its columns declare.
    **options : optional
        `space`, `period`, `names`, `crs`, `split`, `leaf_size` and `memory`, as for `kdstore.build`.

    Raises
    ------
    ValueError, TypeError
        If an option is invalid.

    Examples
    --------
    >>> import numpy as np, pyarrow as pa
    >>> from kdstore.shards import Sharding
    >>> points = np.arange(16.0).reshape(8, 2)
    >>> sharding = Sharding("index", 2, "raise", None)
    >>> with sharding.publishing(overwrite=False) as publish:
    ...     shard_count = sharding.plan([sharding.survey(0, points, {}, 100)], shards=2)
    ...     batches = sharding.divide(0, points, {})
    ...     publish([sharding.write([pa.py_buffer(batch)]) for batch in batches.values()])
    >>> len(kdstore.open("index"))
    8
    """

    split_planes: list[SplitPlane]
    first_ids: NDArray[np.int64]  # of each partition, and then the total row count
    shuffle_schema: pa.Schema  # of the rows sent to a shard: coordinates, id, and then the user's columns

    def __init__(
        self,
        folder: PathLike,
        ndim: int,
        invalid: InvalidPolicy,
        metadata: object,
        *,
        columns: object = None,
        **options: Any,
    ) -> None:
        # Building an empty index validates and normalizes the options.
        empty = api.build(None, np.empty((0, ndim)), invalid=invalid, metadata=metadata, **options)
        self.folder, self.door = Path(folder).resolve(), Door.of(empty)
        self._skips_invalid, self._metadata = invalid == "skip", empty.metadata
        self._memory = options.pop("memory", None)
        normalized = {"space": empty.space, "period": empty.period, "crs": empty.crs}
        self._options: dict[str, Any] = options | normalized | {"column_units": find_column_units(columns)}

    def _embed_points(self, points: Array) -> tuple[Array, NDArray[np.bool_]]:
        """Return the coordinates on the tree's axes, and the mask of valid rows."""
        space = self.door.space
        stored = space.embed_points(np.require(points, np.float64, ["C", "A"]), with_originals=True)
        return stored[:, : space.tree_dims], find_rows_in_range(stored)

    def survey(self, partition_index: int, points: Array, columns: Mapping[str, pa.Array], sample_count: int) -> Survey:
        """Measure and sample one partition.

        Parameters
        ----------
        partition_index : int
            The partition's position in the input, from 0.
        points : float ndarray of shape (n, ndim)
            As returned by `self.door.coordinates`.
        columns : mapping of str to pyarrow.Array of length n
        sample_count : int
            The maximum number of rows to sample.

        Returns
        -------
        Survey
        """
        row_count, table = len(points), pa.table(dict(columns))
        rng = np.random.default_rng(partition_index)
        rows = rng.choice(row_count, min(sample_count, row_count), replace=False)
        positions, is_valid = self._embed_points(points[rows])
        nbytes, is_float32 = points.nbytes + table.nbytes, points.dtype == np.float32
        return Survey(row_count, nbytes, is_float32, table.schema, rows[is_valid], positions[is_valid])

    def plan(self, surveys: Sequence[Survey], shards: int | None) -> int:
        """Partition space into shards. Call this before the instance is pickled for `divide` or `write`.

        Parameters
        ----------
        surveys : sequence of Survey
            One per partition, in order.
        shards : int or None
            The shard count. None is one per 512 MiB of input, but at least one per partition up to eight.

        Returns
        -------
        int
            The shard count.
        """
        nbytes = sum(survey.nbytes for survey in surveys)
        shard_count = shards or max(math.ceil(nbytes / SHARD_BYTES), min(len(surveys), 8))
        self.first_ids = np.cumsum([0, *(survey.length for survey in surveys)])
        sample_counts = np.array([len(survey.rows) for survey in surveys])
        self.split_planes = choose_split_planes(
            np.concatenate([survey.positions for survey in surveys]),
            np.concatenate([first_id + survey.rows for first_id, survey in zip(self.first_ids, surveys)]),
            np.repeat(np.diff(self.first_ids) / np.maximum(sample_counts, 1), sample_counts),
            shard_count,
        )
        float_type = pa.float32() if all(survey.is_float32 for survey in surveys) else pa.float64()
        fields = [("", pa.list_(float_type, self.door.space.dims)), ("", pa.int64())]
        for name in surveys[0].schema.names:
            types = (survey.schema.field(name).type for survey in surveys)
            fields.append((name, reduce(partial(promote_arrow_types, name), types)))
        self.shuffle_schema = pa.schema(fields)
        return shard_count

    def divide(self, partition_index: int, points: Array, columns: Mapping[str, pa.Array]) -> dict[int, bytes]:
        """Split one partition's rows among the shards.

        Parameters
        ----------
        partition_index, points, columns : the same as were passed to `survey`

        Returns
        -------
        dict of int to bytes
            A serialized Arrow record batch for each shard that receives any row.

        Raises
        ------
        ValueError
            If the row count differs from the survey, or a point is invalid and `invalid` is "raise".
        """
        first_id, end_id = self.first_ids[partition_index : partition_index + 2]
        if len(points) != end_id - first_id:
            raise ValueError(
                f"block {partition_index} had {end_id - first_id} rows and now has {len(points)}; "
                "persist an input that changes each time it is computed"
            )
        space, (positions, is_valid) = self.door.space, self._embed_points(points)
        is_rejected = ~is_valid & ~space.find_invalid_rows(points) if self._skips_invalid else ~is_valid
        if is_rejected.any():  # raised here, where the row's number in the whole input is known
            row = int(is_rejected.argmax())
            raise space.make_point_error(points[row], first_id + row, "points")
        rows, (points_field, _, *fields) = np.flatnonzero(is_valid), self.shuffle_schema
        coordinates = to_arrow(points[rows].ravel()).cast(points_field.type.value_type)
        values = [columns[field.name].cast(field.type).take(rows) for field in fields]
        arrays = [pa.FixedSizeListArray.from_arrays(coordinates, points.shape[1]), first_id + rows, *values]
        batch = pa.record_batch(arrays, schema=self.shuffle_schema)
        assignments = assign_shards(self.split_planes, positions[rows], first_id + rows)
        return {shard: batch.take(indices).serialize().to_pybytes() for shard, indices in assignments}

    def write(self, batches: Sequence[pa.Buffer]) -> Shard:
        """Build one shard's file. Each call uses a new file name, so retries are safe.

        Parameters
        ----------
        batches : sequence of pyarrow.Buffer
            The results of `divide` for this shard, in partition order.

        Returns
        -------
        Shard
            The file's manifest entry, for the function that `publishing` yields.
        """
        schema = self.shuffle_schema
        table = pa.Table.from_batches([pa.ipc.read_record_batch(batch, schema) for batch in batches], schema)
        points = table.column(0).combine_chunks().flatten().to_numpy().reshape(-1, self.door.space.dims)
        columns = get_named_columns(table.remove_column(0).remove_column(0), keep_units=True)
        chunk = Chunk(points, columns, table.column(1).to_numpy())
        options = BuildOptions(resolve_memory_budget(self._memory), workers=1, check_extent=False, **self._options)
        with contextlib.closing(build_segment(generate_segment_path(self.folder), [chunk], options)) as file:
            return Shard.from_arrays(file, is_shard=True)

    @contextlib.contextmanager
    def publishing(self, overwrite: bool) -> Iterator[Callable[[Sequence[Shard]], None]]:
        """Create the directory and hold its write lock. Enter this context before any `write`.

        Parameters
        ----------
        overwrite : bool
            Whether to replace an index that the directory already holds.

        Yields
        ------
        callable
            Takes the results of `write`, and commits them as the index. Other shard files are removed.

        Raises
        ------
        FileExistsError
            If the directory holds an index and `overwrite` is false.
        """
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with begin_build(self.folder, overwrite=overwrite) as transaction:
            yield partial(self._commit_shards, transaction)

    def _commit_shards(self, transaction: Transaction, shards: Sequence[Shard]) -> None:
        next_id = int(self.first_ids[-1])
        skipped = next_id - sum(shard.size for shard in shards)
        with contextlib.closing(FileArrays(transaction.directory / shards[0].name)) as file:
            header = dataclasses.replace(file.header, next_id=next_id, skipped=skipped, metadata=self._metadata)
        commit_segments(transaction, [shard for shard in shards if shard.size] or shards[:1], header)


class ShardedIndex(Index):
    """An `Index` in a directory, which also describes its shards."""

    @classmethod
    def open(cls, folder: PathLike) -> Self:
        """Open an index, as `kdstore.open` does.

        Parameters
        ----------
        folder : str or path-like
            The index's directory.

        Returns
        -------
        ShardedIndex

        Examples
        --------
        >>> import kdstore.dask
        >>> kdstore.build("index", [[0], [1]], layout="folder").close()
        >>> len(kdstore.dask.open("index").shards)
        1
        """
        return cls(opening.open(folder)._get_view())

    @property
    def shards(self) -> list[Path | str]:
        """The paths of the segment files, largest first. Each is an ordinary index."""
        return [path for segment in self._get_view().reader.segments if (path := segment.arrays.path)]

    def shards_touched(
        self, x: ArrayLike, k: int = 1, *, max_distance: Distance = math.inf, p: float = 2
    ) -> NDArray[np.int64]:
        """Count the shards that could hold one of each query's `k` nearest neighbours.

        Parameters
        ----------
        x : array_like of shape (..., d)
            The queries.
        k, max_distance, p : optional
            As for `Index.query`.

        Returns
        -------
        ndarray of int64, of shape (...)

        Examples
        --------
        >>> import dask.array as da, kdstore.dask
        >>> index = kdstore.dask.build("index", da.arange(100.0)[:, None], shards=2)
        >>> index.shards_touched([[10], [49.5]], k=2)
        array([1, 2])
        """
        farthest = self.query(x, k, max_distance=max_distance, p=p).distances[..., -1]
        return count_searched_segments(*self._validate_queries(x, None, "raise", p, -1), farthest, max_distance)
