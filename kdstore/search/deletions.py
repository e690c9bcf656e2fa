"""Resolves the delete arguments of an update to ids, in chunks, so that it keeps to the memory budget."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .. import inputs
from ..compiler import get_kernel
from ..kernels.search.filtering import apply_predicates
from ..loader.index_writer import IndexWriter
from ..loader.segment_merger import require_live_ids
from ..store.id_spool import CHUNK_LENGTH, IdSpool, iter_chunks
from ..store.layout import FANOUT, Array
from ..store.snapshot import Snapshot
from .predicates import pack_predicates
from .query_batch import Where, parse_conditions
from .segment_reader import SegmentReader

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..type_aliases import Keys

_CHUNK_LEAF_COUNT = 512


def resolve_deleted_ids(
    writer: IndexWriter, memory: int, *, ids: ArrayLike | None, keys: Keys | None, where: Where | None
) -> Array:
    """Return the ascending, distinct ids of the live points that `ids`, `keys` or `where` select.

    Raises KeyError for an id or a key that no live point has.
    """
    snapshot, scratch_directory = writer.snapshot, writer.scratch_directory
    spool = IdSpool(scratch_directory, memory)
    if ids is not None:
        for chunk in iter_chunks(inputs.to_integer_array(ids, "delete").reshape(-1)):
            spool.append(require_live_ids(snapshot, chunk))
    if keys is not None:
        spool.extend(_iter_key_ids(snapshot, keys))
    if where is not None:
        spool.extend(_iter_matching_ids(snapshot, where, scratch_directory, memory))
    return spool.to_sorted_unique()


def _iter_key_ids(snapshot: Snapshot, keys: Keys) -> Iterator[Array]:
    from ..inputs.keys import flatten_keys
    from ..inputs.tables import slice_column
    from .keys import require_ids

    flat, _ = flatten_keys(keys)
    for start in range(0, max(len(flat), 1), CHUNK_LENGTH):
        chunk = flat if len(flat) <= CHUNK_LENGTH else slice_column(flat, start, start + CHUNK_LENGTH)
        yield require_ids(snapshot, chunk, "delete_keys")


def _iter_matching_ids(snapshot: Snapshot, where: Where, scratch_directory: Path, memory: int) -> Iterator[Array]:
    """A view's mask is not used: it holds several words per leaf in memory."""
    conditions = parse_conditions(SegmentReader(snapshot.segments[0], snapshot.header), where, "delete_where")
    for segment in snapshot.segments if conditions else ():
        arrays, leaf_count = segment.arrays, 1 << segment.arrays.header.depth
        arrays.check_unchanged()
        predicates = pack_predicates(SegmentReader(segment, snapshot.header), conditions)
        starts, all_slots = range(0, leaf_count, _CHUNK_LEAF_COUNT), np.full(_CHUNK_LEAF_COUNT, -1)
        spool = IdSpool(scratch_directory, memory).extend(itertools.repeat(all_slots, len(starts)))
        slots = spool.to_array()[:leaf_count]
        for start in starts:
            stop = min(start + _CHUNK_LEAF_COUNT, leaf_count)
            get_kernel(apply_predicates)(arrays.trees[True], predicates, slots, start // FANOUT, -(-stop // FANOUT))
            ids, _ = arrays.read_leaves(start + np.flatnonzero(slots[start:stop]), 0, slots)
            yield ids[~segment.is_deleted(ids)]
