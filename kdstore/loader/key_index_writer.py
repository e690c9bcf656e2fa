"""Validates keys as they are ingested, and writes their hash table within the memory budget."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..kernels.key_index import HASH_BITS
from ..store.columns import Values
from ..store.key_index import EncodedKeys, get_bit_fields
from ..store.layout import KEY_TYPES, TEXT, Array, Column, get_column_array_name
from ..store.sinks import Sink
from .external_permute import WindowPartitioner, Windows
from .spill_file import SpillFile, StoredArray, load_array, slice_stored

type HashedKeys = tuple[Array, Array]  # hashes, and the ascending id positions of their keys

_ROW_BYTES = 64  # working memory per key while a window is sorted
_MIN_WINDOW_ROWS = 1 << 13


class KeyIndexWriter:
    def __init__(self, name: str, spill_file: SpillFile, stored: Column | None) -> None:
        """A `stored` key column accepts any values that convert to its type exactly."""
        self.name, self._spill_file, self._type = name, spill_file, stored.type if stored else None
        self._hashes: list[StoredArray] = []

    def append(self, values: Values, first_row: int, selected_rows: Array | None) -> None:
        """`values` are the input's rows from `first_row` on, or only `first_row + selected_rows`."""
        if not (is_valid := values.get_validity()).all():
            index = is_valid.argmin()
            row = first_row + int(index if selected_rows is None else selected_rows[index])
            raise ValueError(f"row {row} has no value for the key {self.name!r}; keys must not be null")
        if values.type and (self._type or values.type) not in KEY_TYPES:
            raise ValueError(f"the key {self.name!r} holds {values.type}; a key must be integers or text")
        if values.length:
            if "float" in str(values.type):
                values = values._replace(data=values.data.astype(self._type))
            hashes = EncodedKeys.from_values(values).compute_hashes()
            self._hashes.append(self._spill_file.store_array(hashes))

    def check_unique(self, keys: Values) -> None:
        """Do the duplicate check of `write` alone. `keys` are all the appended values."""
        hashes = np.concatenate(list(map(load_array, self._hashes)))
        self._reject_duplicates(
            hashes, np.arange(len(hashes)), lambda row: keys.slice_rows(row, row + 1).to_numpy().item()
        )

    def write(self, sink: Sink, max_bytes: int) -> None:
        """Call after the sink's `rows` and columns are written. A window is a range of hash buckets."""
        size, shift = sink.header.size, get_bit_fields(sink.header)[0]
        window_size = max(max_bytes // _ROW_BYTES, _MIN_WINDOW_ROWS)
        window_bits = min((max(size - 1, 0) // window_size).bit_length(), HASH_BITS - shift)
        bucket_count, written_count = 1 << (HASH_BITS - shift - window_bits), 0
        for window, window_batches in enumerate(self._iter_windows(window_bits, window_size)):
            batches, key_count, max_count = [(np.empty(0, np.int64),) * 2], 0, 2 * window_size
            for batch in window_batches:
                batches.append(batch)
                if (key_count := key_count + len(batch[0])) > max_count:
                    self._make_sorted_entries(sink, batches)  # duplicates overfill a window, so fail early
                    max_count *= 2
            entries = self._make_sorted_entries(sink, batches)
            counts = np.bincount((entries >> shift) - window * bucket_count, minlength=bucket_count)
            sink.write("key_buckets", window * bucket_count, written_count + np.cumsum(counts) - counts)
            sink.write("key_entries", written_count, entries.view(np.uint64))
            written_count += len(entries)
            del batches, entries
        sink.write("key_buckets", bucket_count << window_bits, np.array([size]))

    def _iter_batches(self, batch_size: int) -> Iterator[HashedKeys]:
        pending: list[Array] = []
        start = stop = 0
        for chunk_number, stored in enumerate(self._hashes, 1):
            for offset in range(0, stored.shape[0], batch_size):
                count = min(batch_size, stored.shape[0] - offset)
                pending.append(load_array(slice_stored(stored, offset, count)))
                stop += count
                if 2 * (stop - start) >= batch_size or chunk_number == len(self._hashes):
                    yield np.concatenate(pending), np.arange(start, stop)
                    pending, start = [], stop

    def _iter_windows(self, window_bits: int, batch_size: int) -> Iterator[Iterator[HashedKeys]]:
        """Yield the keys for each value of the top `window_bits` bits of the hash."""
        if not window_bits:
            yield self._iter_batches(batch_size)
            return
        shift, indices = HASH_BITS - window_bits, np.arange(1 << window_bits)
        windows = Windows(np.append(indices << shift, (1 << HASH_BITS) - 1), shift, indices.astype(np.uint32))
        with self._spill_file.create_child() as spill_file:
            partitioner = WindowPartitioner(windows, spill_file)
            for hashes, positions in self._iter_batches(batch_size):
                partitioner.add((hashes, [Values(None, positions)]))
            for read_batch in partitioner.iter_readers():
                batches = map(read_batch, range(partitioner.batch_count))
                yield ((hashes, columns[0].data) for hashes, columns in batches)

    def _make_sorted_entries(self, sink: Sink, batches: list[HashedKeys]) -> Array:
        """Raises ValueError for a duplicate key."""
        hashes, positions = map(np.concatenate, zip(*batches))
        position_mask = get_bit_fields(sink.header)[1]
        entries = hashes & ~position_mask
        entries |= positions
        entries.sort()
        collisions = np.flatnonzero((entries[1:] ^ entries[:-1]) <= position_mask)
        if len(collisions):
            indices = positions.searchsorted(entries[np.union1d(collisions, collisions + 1)] & position_mask)
            self._reject_duplicates(hashes[indices], positions[indices], partial(self._read_key, sink))
        return entries

    def _reject_duplicates(self, hashes: Array, positions: Array, read_key: Callable[[int], object]) -> None:
        """Reads only the keys whose full hashes are equal."""
        order = np.argsort(hashes, kind="stable")
        first_positions: dict[object, int] = {}
        for index in np.flatnonzero(np.diff(hashes[order]) == 0):
            for position in positions[order[index : index + 2]].tolist():
                if first_positions.setdefault(key := read_key(position), position) != position:
                    raise ValueError(
                        f"the key {self.name!r} has the value {key!r} more than once; keep one row for each key"
                    )

    def _read_key(self, sink: Sink, position: int) -> int | str:
        column_index = [column.name for column in sink.header.columns].index(self.name)
        values_name, row = (get_column_array_name(column_index, "values"), int(sink.read("rows", position, 1)[0]))
        if sink.header.columns[column_index].type != TEXT:
            return int(sink.read(values_name, row, 1)[0])
        start, stop = sink.read(get_column_array_name(column_index, "offsets"), row, 2).tolist()
        return sink.read(values_name, start, stop - start).tobytes().decode()
