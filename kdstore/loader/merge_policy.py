"""The tiered merge policy of a directory index: low write amplification, and few segments per search."""

from collections.abc import Sequence

import xxhash

from ..runtime import filesystem
from ..store import atomic_file
from ..store.directory_reader import ManifestSegment
from ..store.id_spool import IdSpool
from ..store.layout import Array
from ..store.manifest import ID_DTYPE, IdFile, SegmentEntry
from ..store.transaction import Transaction

# A segment has at least _TIER_RATIO times the rows of all later ones, so a row is rewritten about that many
# times per tier. Three segments then hold over 140,000 rows, and each further one nine times as many.
_TIER_RATIO = 8
_SMALL_SEGMENT_ROWS = 2048  # rewriting fewer rows costs less than creating the file
_MAX_DELETED_FRACTION = 0.2  # keeps a directory within 1.25 times the size of a fresh build
_MAX_INLINE_TOMBSTONES = 4096  # in the manifest, for all segments together
_MIN_INLINE_TOMBSTONES = 64  # per segment
_ID_FILE_RATIO = 4


def needs_compaction(size: int, live_count: int) -> bool:
    return size - live_count > _MAX_DELETED_FRACTION * size


def find_merge_start(sizes: Sequence[int], live_counts: Sequence[int], added_count: int) -> int:
    """Given segments from oldest to newest, return the index of the first to merge with the added rows."""
    later_count = sum(live_counts) + added_count
    for index, (size, live_count) in enumerate(zip(sizes, live_counts)):
        later_count -= live_count
        is_too_small = later_count and live_count < max(_TIER_RATIO * later_count, _SMALL_SEGMENT_ROWS)
        if is_too_small or needs_compaction(size, live_count):
            return index
    return len(sizes)


def add_tombstones(
    transaction: Transaction, segment: ManifestSegment, ids: Array, segment_count: int, memory: int
) -> SegmentEntry:
    """Tombstones accumulate in the manifest, and then move to id files, which are merged in tiers too."""
    entry = segment.entry
    if not len(ids):
        return entry
    id_files, count = list(entry.id_files), len(ids) + len(entry.inline_deleted_ids) // ID_DTYPE.itemsize
    is_inline = count <= max(_MAX_INLINE_TOMBSTONES // segment_count, _MIN_INLINE_TOMBSTONES)
    while not is_inline and id_files and id_files[-1].length < _ID_FILE_RATIO * count:
        count += id_files.pop().length
    merged_arrays = [ids, *segment.list_deleted_arrays(len(id_files))]
    ids = IdSpool(transaction.directory, memory).extend(merged_arrays).to_sorted_unique()
    if is_inline:
        return entry._replace(inline_deleted_ids=ids.tobytes())
    path = transaction.generate_file_path(".ids")
    with atomic_file.create_index_file(path, overwrite=False) as output:
        filesystem.write_at(output.file, 0, ids)
        output.commit()
    id_files.append(IdFile(path.name, count, xxhash.xxh3_64_intdigest(ids.data)))
    return entry._replace(id_files=tuple(id_files), inline_deleted_ids=b"")
