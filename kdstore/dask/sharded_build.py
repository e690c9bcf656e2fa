"""Runs the steps of `Sharding` as Dask graphs: survey, plan, shuffle, write the shards, commit."""

from collections.abc import Sequence

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from ..shards import Shard, ShardedIndex, Sharding, Survey
from ..type_aliases import Columns, InvalidPolicy, PathLike, Period, SpaceName, SplitRule
from .partitions import Partition, partition_input

MAX_SAMPLE_VALUES = 2**23  # coordinates that the client gathers: 64 MiB


def build(
    folder: PathLike,
    points: da.Array | dd.DataFrame,
    *,
    columns: Columns = None,
    coords: Sequence[str] | None = None,
    shards: int | None = None,
    space: SpaceName | None = None,
    period: Period = None,
    crs: object = None,
    metadata: object = None,
    invalid: InvalidPolicy = "raise",
    split: SplitRule = "variance",
    leaf_size: int | None = None,
    memory: int | str = "1GiB",
    overwrite: bool = False,
) -> ShardedIndex:
    """Build a directory index from a Dask collection. A point's id is its row number.

    Parameters
    ----------
    folder : str or path-like
        The output directory, which the client and all workers must see at the same path.
    points : Dask array of shape (n, d), or Dask DataFrame
        Computed more than once, and must give the same rows each time.
    columns : mapping, DataFrame, or list of names in `points`, optional
        Values to store with the points, matched by position. By default, those not in `coords`.
    coords : list of names in `points`, optional
        The coordinates, in order. By default, those not in `columns`.
    shards : int, optional
        The shard count. By default one per 512 MiB of input, but at least one per input block up to eight.
    memory : int or str, default "1GiB"
        The budget for building one shard's tree, in addition to the shard's rows.
    space, period, crs, metadata, invalid, split, leaf_size, overwrite : optional
        As for `kdstore.build`.

    Returns
    -------
    ShardedIndex

    Raises
    ------
    ValueError, TypeError
        If `points` is not a Dask collection, or an option, a point or a column is invalid.
    FileExistsError
        If `folder` holds an index and `overwrite` is false.

    Examples
    --------
    >>> import dask.array as da, kdstore.dask
    >>> index = kdstore.dask.build("index", da.arange(100.0, chunks=25)[:, None], shards=2)
    >>> len(index), len(index.shards)
    (100, 2)
    """
    if shards is not None and (not isinstance(shards, int | np.integer) or shards < 1):
        raise ValueError(f"shards must be an integer of at least 1, got {shards!r}")
    source = partition_input(points, columns, coords)
    options = {"space": space, "period": period, "split": split, "leaf_size": leaf_size, "memory": memory}
    external_columns = None if isinstance(columns, str | list | tuple) else columns
    sharding = Sharding(
        folder, source.ndim, invalid, metadata, columns=external_columns, names=source.names, crs=crs, **options
    )
    partitions = source.convert_points(sharding.door)
    with sharding.publishing(overwrite) as publish:
        shard_count = sharding.plan(_survey_partitions(partitions, source.ndim, sharding), shards)
        publish(_write_shards(partitions, sharding, shard_count))
        return ShardedIndex.open(sharding.folder)


def _survey_partitions(partitions: list[Delayed], ndim: int, sharding: Sharding) -> Sequence[Survey]:
    sample_count = int(np.clip(MAX_SAMPLE_VALUES // (len(partitions) * ndim), 16, 8192))
    shared, survey = dask.delayed(sharding, traverse=False), dask.delayed(_survey_partition)
    return dask.compute(*(survey(shared, *item, sample_count) for item in enumerate(partitions)))


def _survey_partition(sharding: Sharding, index: int, partition: Partition, sample_count: int) -> Survey:
    return sharding.survey(index, *partition, sample_count)


def _write_shards(partitions: list[Delayed], sharding: Sharding, shard_count: int) -> Sequence[Shard]:
    shared = dask.delayed(sharding, traverse=False)
    frames = [dask.delayed(_divide_partition)(shared, *item) for item in enumerate(partitions)]
    batches = dd.from_delayed(frames, meta=_make_shuffle_frame(0, {}), verify_meta=False)
    # With these divisions, partition i is exactly shard i; a hash would put several in one task.
    shuffled = batches.set_index("shard", divisions=list(range(shard_count + 1)))
    return dask.compute(*(dask.delayed(_write_shard)(shared, frame) for frame in shuffled.to_delayed()))


def _make_shuffle_frame(partition_index: int, batches: dict[int, bytes]) -> pd.DataFrame:
    """One row per shard. The rows are serialized by Arrow, so pandas cannot change a column's type."""
    return pd.DataFrame(
        {
            "shard": np.array(list(batches), np.int64),
            "partition": np.full(len(batches), partition_index, np.int64),
            "batch": pd.arrays.ArrowExtensionArray(pa.array(batches.values(), pa.large_binary())),
        }
    )


def _divide_partition(sharding: Sharding, index: int, partition: Partition) -> pd.DataFrame:
    return _make_shuffle_frame(index, sharding.divide(index, *partition))


def _write_shard(sharding: Sharding, frame: pd.DataFrame) -> Shard:
    return sharding.write([batch.as_buffer() for batch in pa.array(frame.sort_values("partition")["batch"])])
