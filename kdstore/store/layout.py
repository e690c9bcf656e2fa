"""The header of an index, and the arrays that it determines. docs/format.md is the specification."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..kernels.array_types import Array as Array
from ..kernels.tree_layout import MAX_SLOTS

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

FORMAT = 2
UINT32_ID_LIMIT = 2**32 - 1  # smaller ids and rows are stored in 32 bits; this value marks an empty child
MAX_DEPTH, MAX_DIMS = 31, 65_535
PADDING_BYTES = 64  # a vector load may read this far past the end of an array
FANOUT = 8
BUILD_ID_BYTES = 16
TEXT = "text"
ALIGNMENT, _HUGE_PAGE_BYTES = 64, 1 << 21
_UINT8, _UINT16, _INT64 = map(np.dtype, ("u1", "<u2", "<i8"))
_MIN_ALIGNED_BYTES = 1 << 16
KEY_TYPES = {TEXT, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_TIME_UNITS = ("D", "s", "ms", "us", "ns")
COLUMN_TYPES = {*("bool", "float32", "float64", *KEY_TYPES), *(f"datetime64[{unit}]" for unit in _TIME_UNITS)}


class Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    type: str
    timezone: str | None = None
    masked: bool = False  # has a `valid` array; floats and timestamps use NaN and NaT instead
    text_bytes: int = 0
    unit: str | None = None  # of a numeric column, as the input declared it
    is_untyped: bool = False  # every value is missing, so `type` is a placeholder that an update may replace

    @property
    def stored_dtype(self) -> np.dtype:
        if self.type in (TEXT, "bool"):
            return np.dtype("u1")
        return np.dtype("<i8" if self.type.startswith("datetime") else self.type)


@dataclasses.dataclass
class Header:
    build_id: str
    size: int
    next_id: int
    skipped: int
    runs: int
    dims: int
    dtype: str
    space: str
    period: list[float | None] | None
    names: list[str] | None
    split: str
    leaf_size: int
    id_type: str
    columns: list[Column]
    metadata: Any
    depth: int
    format: int = 1  # the default is for format 1's pickles, which lack this field
    key: str | None = None  # the column whose values identify the points
    crs: str | None = None  # the reference system of the coordinates, as text that pyproj reads
    coordinate_units: list[str | None] | None = None  # one per axis of a Euclidean index without a `crs`

    @property
    def height(self) -> int:
        return (self.depth + 2) // 3 or 1

    @property
    def tree_dims(self) -> int:
        """The number of axes on which the tree splits and measures distances."""
        return self.dims if self.space == "euclidean" else 3

    @cached_property
    def width(self) -> int:
        """The number of stored axes: those of the tree, then the input coordinates if they differ."""
        return self.dims if self.space == "euclidean" and not self.period else self.tree_dims + self.dims

    @cached_property
    def real(self) -> np.dtype:
        """The dtype of the stored axes."""
        return np.dtype(self.dtype if self.width == self.dims else "float64")

    def count_nodes(self, height: int) -> int:
        return 1 << max(0, self.depth - 3 * height)

    def get_first_record(self, height: int) -> int:
        """Records are stored from the root down."""
        if height >= self.height:
            return 0
        return 1 + (self.count_nodes(height) - self.count_nodes(self.height - 1)) // (FANOUT - 1)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Every array, in file order."""
        if self.format == 1:
            return _make_format1_specs(self)
        real, id_dtype, leaf_count = self.real, np.dtype(self.id_type), 1 << self.depth
        return {
            "records": Spec(_make_record_dtype(real, self.width, id_dtype), (self.get_first_record(0),)),
            "cuts": Spec(real, (leaf_count,)),
            "axes": Spec(_UINT16, (leaf_count,)),
            "points": Spec(_UINT8, (self.size * (self.width * real.itemsize + id_dtype.itemsize),)),
            "ids": Spec(id_dtype, (self.runs,)),
            "positions": Spec(id_dtype, (self.runs if self.runs < self.size else 0,)),
            "rows": Spec(id_dtype, (self.size,)),
            **_make_column_specs(self),
            **(_make_key_specs(self) if self.key is not None else {}),
        }

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        columns = [dataclasses.asdict(column) for column in self.columns]
        # Earlier releases reject unknown keys in a column's map, but ignore them at the top level.
        fields["column_units"] = {column["name"]: unit for column in columns if (unit := column.pop("unit"))}
        fields["untyped_columns"] = [column["name"] for column in columns if column.pop("is_untyped")]
        return {"format": self.format, **fields, "columns": columns}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Header:
        """Raises ValueError, TypeError or KeyError for a header that no build could have written."""
        fields = {"key": None, "crs": None, "coordinate_units": None, **fields}
        values = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
        units, untyped = dict(fields.get("column_units") or {}), set(fields.get("untyped_columns") or ())
        columns = [
            Column(**column, unit=units.get(column["name"]), is_untyped=column["name"] in untyped)
            for column in fields["columns"]
        ]
        header = cls(**{**values, "columns": columns})
        _validate_header(header)
        return header


def _validate_header(header: Header) -> None:
    def require(is_valid: bool, name: str, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"invalid header: {name} must be {expected}, got {getattr(header, name)!r:.200}")

    def require_range(name: str, low: int, high: int) -> None:
        if type(value := getattr(header, name)) is not int or not low <= value <= high:
            require(False, name, f"from {low} to {high}")

    require(header.dtype in ("float32", "float64"), "dtype", "'float32' or 'float64'")
    require(header.id_type in ("uint32", "int64"), "id_type", "'uint32' or 'int64'")
    require(header.split in ("variance", "cycle"), "split", "'variance' or 'cycle'")
    require(header.space in ("euclidean", "latlon", "radec"), "space", "'euclidean', 'latlon' or 'radec'")
    require(isinstance(header.crs, str | None), "crs", "a string")
    require_range("leaf_size", 1, MAX_SLOTS)
    require_range("depth", 0, MAX_DEPTH)
    require_range("size", 0, header.leaf_size << header.depth)
    require_range("runs", min(header.size, 1), header.size)
    require_range("next_id", header.size, 2**32 - 1 if header.id_type == "uint32" else 2**53)
    require_range("skipped", 0, 2**64 - 1)
    require_range("dims", *((1, MAX_DIMS) if header.space == "euclidean" else (2, 2)))
    if (period := header.period) is not None:
        is_valid = all(length is None or 0 < length < math.inf for length in period)
        is_valid &= (header.space, len(period)) == ("euclidean", header.dims)
        require(is_valid, "period", "a positive length or None per Euclidean axis")
    if header.names is not None:
        require([*map(type, header.names)] == [str] * header.dims, "names", "a string per axis")
    if (units := header.coordinate_units) is not None:
        is_valid = len(units) == header.dims and all(isinstance(unit, str | None) for unit in units)
        require(is_valid, "coordinate_units", "a string or None per axis")
    if header.key is not None:
        is_valid = any(column.name == header.key and column.type in KEY_TYPES for column in header.columns)
        require(is_valid, "key", "the name of an integer or text column")
    for column in header.columns:
        if not (
            isinstance(column.name, str)
            and column.type in COLUMN_TYPES
            and isinstance(column.timezone, str | None)
            and isinstance(column.unit, str | None)
            and type(column.text_bytes) is int
            and column.text_bytes >= 0
        ):
            raise ValueError(f"invalid header: a field of {column!r:.200} has an unsupported value")


@functools.cache
def _make_record_dtype(real: np.dtype, width: int, id_dtype: np.dtype) -> np.dtype:
    boxes = [(side, real, (width, FANOUT)) for side in ("lows", "highs")]
    return np.dtype([*boxes, ("least_ids", id_dtype, (FANOUT,)), ("ends", id_dtype, (FANOUT,))])


def _make_format1_specs(header: Header) -> dict[str, Spec]:
    """Format 1 pads every leaf to the same number of slots."""
    real, id_dtype, record_count = header.real, np.dtype(header.id_type), header.get_first_record(0)
    leaf_count, slot_count = 1 << header.depth, max(1, -(-header.size >> header.depth))
    return {
        "boxes": Spec(real, (record_count, 2, header.width, FANOUT)),
        "least_ids": Spec(id_dtype, (record_count, FANOUT)),
        "cuts": Spec(real, (leaf_count,)),
        "axes": Spec(_UINT16, (leaf_count,)),
        "points": Spec(real, (leaf_count, header.width, slot_count)),
        "ids": Spec(id_dtype, (leaf_count, slot_count)),
        "rows": Spec(id_dtype, (header.size,)),
        "runs": Spec(_INT64, (2, header.runs)),
        **_make_column_specs(header),
    }


def _make_column_specs(header: Header) -> dict[str, Spec]:
    specs = {}
    for index, column in enumerate(header.columns):
        length = column.text_bytes if column.type == TEXT else header.size
        specs[get_column_array_name(index, "values")] = Spec(column.stored_dtype, (length,))
        if column.type == TEXT:
            specs[get_column_array_name(index, "offsets")] = Spec(_INT64, (header.size + 1,))
        if column.masked:
            specs[get_column_array_name(index, "valid")] = Spec(_UINT8, (header.size,))
        if header.format > 1:
            zone_map_shape = header.get_first_record(0), 2, FANOUT
            specs[get_column_array_name(index, "ranges")] = Spec(_INT64, zone_map_shape)
    return specs


def _make_key_specs(header: Header) -> dict[str, Spec]:
    bucket_count = 1 << max(1, header.size.bit_length() - 4)  # of 8 to 16 keys each
    return {
        "key_buckets": Spec(np.dtype(header.id_type), (bucket_count + 1,)),
        "key_entries": Spec(np.dtype("<u8"), (header.size,)),
    }


def get_column_array_name(column_index: int, suffix: str) -> str:
    return f"column_{column_index}_{suffix}"


def compute_depth(size: int, leaf_size: int) -> int:
    return max(0, -(-size // leaf_size) - 1).bit_length()


def select_id_type(next_id: int) -> str:
    return "uint32" if next_id <= UINT32_ID_LIMIT else "int64"


def reduce_children(combine: np.ufunc, values: Array) -> Array:
    """Reduce the last axis, of length 8. NumPy's own reduction is slow over so short an axis."""
    for _ in range(3):
        values = combine(values[..., 0::2], values[..., 1::2])
    return values[..., 0]


def view_rows_as_items(rows: Array) -> Array:
    """View each row of a contiguous 2-D array as one item, which NumPy copies several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def select_rows(rows: Array, selection: Array) -> Array:
    return np.asarray(view_rows_as_items(rows)[selection].view(rows.dtype).reshape(-1, rows.shape[1]))


def compute_array_offsets(lengths: Iterable[int]) -> list[int]:
    """Return the aligned offset of each padded array, given the lengths in bytes, and then the total size."""
    offsets = [end := ALIGNMENT]  # so that offset 0 can mean "no array"
    for length in lengths:
        offsets.append(end := end + (length + PADDING_BYTES + ALIGNMENT - 1 & -ALIGNMENT))
    return offsets


def allocate_bytes(length: int) -> Array:
    """Return uninitialized memory. A large allocation is aligned for huge pages, to reduce page faults."""
    if length < _MIN_ALIGNED_BYTES:
        return np.empty(length, np.uint8)
    alignment = _HUGE_PAGE_BYTES if length >= 4 * _HUGE_PAGE_BYTES else ALIGNMENT
    memory = np.empty(length + 2 * alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:length]


def allocate_arrays(*arrays: tuple[int, DTypeLike]) -> list[Array]:
    """Return a flat array per (count, dtype), padded by one SIMD vector. Large ones share an allocation."""
    if arrays[0][0] < _MIN_ALIGNED_BYTES:
        return [np.empty(count + FANOUT, dtype) for count, dtype in arrays]
    offsets = compute_array_offsets(count * np.dtype(dtype).itemsize for count, dtype in arrays)
    memory = allocate_bytes(max(offsets[-1], _MIN_ALIGNED_BYTES))
    return [np.ndarray(count + FANOUT, dtype, memory, start) for start, (count, dtype) in zip(offsets, arrays)]
