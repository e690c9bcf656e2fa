"""The bytes of an index, mapped from a file or held in memory, and the arrays in them."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..compiler import get_kernel
from ..errors import IndexFileError, StaleIndexError
from ..kernels import id_mapping
from ..kernels.array_types import EMPTY_INT64
from ..kernels.tree_layout import LeafPadding, RecordLayout, Tree, convert_leaves_to_rows, make_record_layout
from ..runtime import filesystem
from .id_runs import Runs
from .layout import FANOUT, Array, Header, allocate_bytes, compute_array_offsets
from .prefetcher import Prefetcher

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import ArrayLike

_UNPADDED = LeafPadding(0, 0)
_ROOT_RECORD = np.zeros(1, np.int64)


class Arrays:
    """Every method returns valid bytes, even if it must first download all of a remote file.

    To read less, call `prefetcher`, and then read only those parts of `resident`.
    """

    header: Header
    offsets: dict[str, int]
    path: Path | str | None = None  # a string is a URL, without its secrets
    prefetcher = Prefetcher()

    def get_bytes(self, is_sequential: bool = False) -> Array:
        """Return all the bytes, from a map with or without read-ahead."""
        raise NotImplementedError

    def get_array(self, name: str, is_sequential: bool = False) -> Array:
        spec = self.header.specs[name]
        return np.ndarray(spec.shape, spec.dtype, self.get_bytes(is_sequential), self.offsets[name])

    def is_sequential(self, lookup_count: int) -> bool:
        """Whether read-ahead is faster for so many random lookups, each of which touches about 32 kB."""
        return int(lookup_count) > 16 and int(lookup_count) * 4096 > self.header.size

    @property
    def resident(self) -> Arrays:
        """The same bytes, of which only the prefetched ones are valid."""
        return self

    @cached_property
    def trees(self) -> tuple[Tree, Tree]:
        """The kernels' view of the tree, indexed by `is_sequential`."""
        header = self.header
        sizes = (header.real.itemsize, 4 if header.id_type == "uint32" else 8, header.size)
        fields = (*sizes, header.depth, header.height, header.width, self.offsets["points"], *self.get_tree_layout())
        return Tree(self.get_bytes(), *fields), Tree(self.get_bytes(is_sequential=True), *fields)

    def get_tree_layout(self) -> tuple[RecordLayout, LeafPadding]:
        header = self.header
        if header.format == 1:
            from . import format1

            return format1.make_tree_layout(header, self.offsets)
        id_size = 4 if header.id_type == "uint32" else 8
        return make_record_layout(self.offsets["records"], header.width, header.real.itemsize, id_size), _UNPADDED

    @cached_property
    def runs(self) -> Runs:
        """The ids, as runs of consecutive numbers."""
        fields = self.get_array("runs") if self.has_columns_by_id else map(self.get_array, ("ids", "positions"))
        return Runs(*fields, self.header.size)  # type: ignore[call-arg]

    @property
    def has_columns_by_id(self) -> bool:
        """Whether the columns are in order of id, and not of row."""
        return self.header.format == 1

    def count_rows_before(self, leaves: ArrayLike) -> Array:
        """Return the number of points in the leaves before each of `leaves`."""
        counts = np.array(leaves, np.int64, order="C")
        self.prefetcher.fetch_leaf_starts(counts)
        get_kernel(convert_leaves_to_rows)(self.resident.trees[self.is_sequential(counts.size >> 6)], counts)
        return counts

    def read_leaves(self, leaves: Array, axis_count: int, slots: Array = EMPTY_INT64) -> tuple[Array, Array]:
        """Return the ids and the last `axis_count` stored axes of the points that a mask's `slots` select."""
        capacity = len(leaves) * min(self.header.leaf_size, self.header.size)
        ids, points = np.empty(capacity, np.int64), np.empty((capacity, axis_count), self.header.real)
        self.prefetcher.fetch_leaves(leaves)
        tree = self.resident.trees[self.is_sequential(len(leaves))]
        count = get_kernel(id_mapping.read_leaves)(tree, slots, np.ascontiguousarray(leaves), axis_count, ids, points)
        return ids[:count], points[:count]

    def get_boxes(self, records: Array, *, is_sequential: bool = False) -> Array:
        """Return an array of shape (records, 2, width, 8), in which at least `records` are valid."""
        header, dtype, (start, stride, *_) = self.header, self.header.real, self.trees[False].records
        shape, lanes_size = (header.get_first_record(0), 2, header.width, FANOUT), FANOUT * dtype.itemsize
        strides = (stride, header.width * lanes_size, lanes_size, dtype.itemsize)
        return np.ndarray(shape, dtype, self.get_bytes(is_sequential), start, strides)

    def get_extent(self) -> Array:
        """Return the lows and highs of all points, on the stored axes."""
        lows, highs = self.get_boxes(_ROOT_RECORD)[0]
        return np.array([lows.min(axis=1), highs.max(axis=1)], np.float64)

    @property
    def stored_file(self) -> StoredArrays | None:
        """The file that holds the arrays, as it was written."""
        return None

    def check_unchanged(self) -> None:
        """Raise StaleIndexError if the file has been overwritten or truncated."""

    def get_signature_reader(self) -> Callable[[], bytes]:
        """Return a function whose result changes if the file is overwritten. It makes no system call."""
        return bytes

    def is_stale(self) -> bool:
        return False

    def preload(self) -> None:
        pass

    def close(self) -> None:
        """Unmap the file, so that its sole owner can replace it on Windows."""

    def make_corruption_error(self, reason: str) -> IndexFileError:
        return IndexFileError(f"{self.path or 'the index'} is damaged: {reason}; rebuild or restore it")


class MemoryArrays(Arrays):
    def __init__(self, header: Header, arrays: dict[str, Array] | None = None) -> None:
        """Without `arrays`, the caller fills all but "rows", which is computed only if a lookup needs it."""
        starts = compute_array_offsets([spec.nbytes for spec in header.specs.values()])
        self.header, self.offsets = header, dict(zip(header.specs, starts))
        self._bytes, self._lacks_rows = allocate_bytes(starts[-1]), arrays is None
        for name, array in (arrays or {}).items():
            self.get_array(name).reshape(-1)[:] = array[: header.specs[name].size]

    def get_bytes(self, is_sequential: bool = False) -> Array:
        return self._bytes

    def get_array(self, name: str, is_sequential: bool = False) -> Array:
        array = super().get_array(name)
        if self._lacks_rows and name == "rows":
            get_kernel(id_mapping.fill_row_map)(self.trees[False], self.runs, array, 0, 1 << self.header.depth)
            self._lacks_rows = False
        return array

    def __reduce__(self) -> tuple[object, ...]:
        """Array by array, since the padding between them is uninitialized memory."""
        arrays = {name: self.get_array(name).reshape(-1) for name in self.header.specs}
        return MemoryArrays, (self.header, arrays)


class StoredArrays(Arrays):
    @property
    def stored_file(self) -> StoredArrays:
        return self

    @property
    def file_size(self) -> int:
        raise NotImplementedError

    def find_corrupt_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the byte ranges that start from `start` to `stop` and fail their checksums."""
        raise NotImplementedError


class FileArrays(StoredArrays):
    path: Path

    def __init__(self, path: str | os.PathLike[str], unpublished_file: BinaryIO | None = None) -> None:
        """`unpublished_file` is an open file that is about to be published at `path`."""
        from pathlib import Path  # an index in memory needs none of these

        from . import file_reader
        from .memory_map import MappedFile

        self.path = Path(path).absolute()
        if unpublished_file is None and not stat.S_ISREG(os.stat(self.path).st_mode):
            raise IndexFileError(f"{self.path} is a directory or a device, not an index file")
        with (
            contextlib.nullcontext(unpublished_file) if unpublished_file else open(self.path, "rb", buffering=0) as file
        ):
            status, read = os.fstat(file.fileno()), functools.partial(filesystem.read_at, file)
            filesystem.advise_file(file, "POSIX_FADV_RANDOM")
            self._contents = layout = file_reader.read_file_layout(read, status.st_size, str(self.path))
            filesystem.advise_file(file, "POSIX_FADV_NORMAL")
            self.header, self.offsets = layout.header, layout.offsets
            signature = bytes.fromhex(self.header.build_id)
            self._file = MappedFile(file, self.path, status, signature, layout.build_id_offset)

    def get_bytes(self, is_sequential: bool = False) -> Array:
        return self._file.sequential_map if is_sequential else self._file.random_map

    @property
    def file_size(self) -> int:
        return self._file.size

    def check_unchanged(self) -> None:
        if not self._file.is_intact():
            raise StaleIndexError(f"{self.path} was overwritten or truncated while it was open; open it again")

    def get_signature_reader(self) -> Callable[[], bytes]:
        return self._file.get_signature_reader()

    def is_stale(self) -> bool:
        try:
            return not (self._file.is_intact() and self._file.is_at_path())
        except OSError:
            return True

    def preload(self) -> None:
        from . import checksums

        for start in range(0, self._file.size, checksums.READ_CHUNK_BYTES):
            self._file.load_range(start, min(start + checksums.READ_CHUNK_BYTES, self._file.size))

    def find_corrupt_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        from . import file_reader

        return file_reader.find_corrupt_ranges(self._file, self._contents, start, stop)

    def close(self) -> None:
        for attribute in ("_file", "runs", "trees"):
            vars(self).pop(attribute, None)
