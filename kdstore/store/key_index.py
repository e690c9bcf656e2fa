"""Maps keys to ids, through each segment's hash table."""

from typing import NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..kernels import key_index as kernel
from ..kernels.id_mapping import MISSING
from .arrays import Arrays
from .columns import Values, locate_column
from .layout import Array, Header
from .snapshot import Snapshot

_PADDING = np.zeros(8, np.uint8)  # a kernel reads whole words


class EncodedKeys(NamedTuple):
    """The bytes of each key, as kernels read them."""

    content: Array
    offsets: Array

    @classmethod
    def from_values(cls, values: Values) -> EncodedKeys:
        """`values` are text or integers."""
        if values.offsets is not None:
            return cls(np.concatenate([values.data, _PADDING]), np.ascontiguousarray(values.offsets, np.int64))
        content = np.concatenate([values.data.astype("<i8").view(np.uint8), _PADDING])
        return cls(content, np.arange(0, len(content), 8))

    def compute_hashes(self) -> Array:
        hashes = np.empty(len(self.offsets) - 1, np.int64)
        get_kernel(kernel.hash_keys)(*self, hashes)
        return hashes


def get_bit_fields(header: Header) -> tuple[int, int]:
    """Return the shift that gives an entry's bucket index, and the mask that gives its position."""
    bucket_count = header.specs["key_buckets"].size - 1
    return kernel.HASH_BITS + 1 - bucket_count.bit_length(), (1 << header.size.bit_length()) - 1


def make_key_table(arrays: Arrays, *, is_sequential: bool) -> kernel.KeyTable:
    return kernel.KeyTable(
        arrays.get_array("key_buckets", is_sequential),
        arrays.get_array("key_entries", is_sequential).view(np.int64),
        *get_bit_fields(arrays.header),
        arrays.get_bytes(is_sequential),
        np.array(locate_column(arrays, str(arrays.header.key))),
        arrays.get_array("rows", is_sequential),
        arrays.runs,
    )


def find_ids(snapshot: Snapshot, values: Values) -> Array:
    """Return the id of each key's live point, or MISSING. `values` has the type of the key column."""
    keys, ids = EncodedKeys.from_values(values), None
    for segment in snapshot.segments:
        arrays = segment.arrays
        if (segment_ids := arrays.prefetcher.find_keys(*keys)) is None:
            segment_ids, is_sequential = (np.empty(values.length, np.int64), arrays.is_sequential(values.length))
            if is_sequential not in segment.key_tables:
                segment.key_tables[is_sequential] = make_key_table(arrays, is_sequential=is_sequential)
            arrays.check_unchanged()
            get_kernel(kernel.find_keys)(segment.key_tables[is_sequential], *keys, segment_ids)
            arrays.check_unchanged()
        if segment.deleted_count:
            segment_ids[segment.is_deleted(segment_ids)] = MISSING
        ids = segment_ids if ids is None else np.minimum(ids, segment_ids)  # MISSING exceeds every id
    assert ids is not None
    return ids if values.valid is None else np.where(values.valid, ids, MISSING)
