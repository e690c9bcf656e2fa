"""The Point Cloud Library's files.

The header is parsed here because pypcd4 truncates its lines at punctuation, and rejects what PCL accepts.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import lzf
import numpy as np

from ..numpy_source import Decoded, Field, NumpySource, RecordChunk, deduplicate_fields, make_unsupported_field
from ..options import ReadOptions
from .packed_records import PackedRecords, make_record_dtype, read_header_lines

_PADDING = "_"
_CHANNELS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}  # bit offsets in a packed color
_DATA_FORMATS = ("ascii", "binary", "binary_compressed", "binaryscompressed")
_TYPE_CODES = ["I1", "I2", "I4", "I8", "U1", "U2", "U4", "U8", "F4", "F8"]
_BLOCK_SIZES = struct.Struct("<II")  # compressed, then uncompressed
_MAX_LZF_RATIO = 88  # a back reference of 3 bytes copies at most 264
_MAX_VALUES_PER_POINT = 1 << 16


class _HeaderField(NamedTuple):
    name: str
    dtype: np.dtype
    value_count: int


def open_pcd_source(path: str, options: ReadOptions) -> NumpySource:
    lines, offset = read_header_lines(path, "DATA", options.encoding)
    entries = {words[0].upper(): words[1:] for words in map(str.split, lines) if words}
    header_fields, point_count = _parse_fields(entries), _parse_point_count(entries)
    if (data_format := " ".join(entries["DATA"]).lower()) not in _DATA_FORMATS:
        raise ValueError(f"DATA is {data_format[:40]!r}, not ascii, binary or binary_compressed")
    is_compressed = data_format.endswith("compressed")
    dtype = make_record_dtype([(field.name, field.dtype) for field in header_fields for _ in range(field.value_count)])

    def iter_chunks(_: Sequence[str], chunk_rows: int) -> Iterator[RecordChunk]:
        if not is_compressed:
            records = PackedRecords(path, offset, point_count, dtype, is_text=data_format == "ascii")
            yield from records.read_chunks(chunk_rows)
        elif point_count:
            arrays = _decompress_columns(path, offset, point_count, dtype)
            for start in range(0, point_count, chunk_rows):
                yield {key: values[start : start + chunk_rows] for key, values in arrays.items()}

    columns = deduplicate_fields(list(_iterate_columns(header_fields, dtype, is_compressed=is_compressed)))
    return NumpySource(path, columns, options.request.select_by_name(list(columns)), iter_chunks)


def _parse_fields(entries: dict[str, list[str]]) -> list[_HeaderField]:
    """Return the fields that occupy bytes. As in PCL, SIZE, TYPE and COUNT default to one float32."""
    if not (names := entries.get("FIELDS") or entries.get("COLUMNS")):
        raise ValueError("the header has no FIELDS line; correct it")
    defaults = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}
    values = {keyword: entries.get(keyword, [default] * len(names)) for keyword, default in defaults.items()}
    for keyword, words in values.items():
        if len(words) != len(names):
            raise ValueError(f"the header has {len(names)} FIELDS but {len(words)} in {keyword}; correct it")
    fields = []
    for name, size, type_letter, count in zip(names, *values.values()):
        if (code := type_letter.upper() + size) not in _TYPE_CODES or not count.isdecimal():
            raise ValueError(
                f"field {name!r} has the invalid TYPE {type_letter}, SIZE {size} or COUNT {count}; correct it"
            )
        fields.append(_HeaderField(name, np.dtype(f"<{code.lower()}"), int(count)))
    if (value_count := sum(field.value_count for field in fields)) > _MAX_VALUES_PER_POINT:
        raise ValueError(f"the COUNT line totals {value_count}, over the limit of {_MAX_VALUES_PER_POINT}")
    return [field for field in fields if field.value_count]


def _parse_point_count(entries: dict[str, list[str]]) -> int:
    numbers = {}
    for keyword in entries.keys() & {"POINTS", "WIDTH", "HEIGHT"}:
        if not (text := " ".join(entries[keyword][:1])).isdecimal():
            raise ValueError(f"{keyword} is {text[:40]!r}, not a count; correct it")
        numbers[keyword] = int(text)
    if not numbers.keys() & {"POINTS", "WIDTH"}:
        raise ValueError("the header has neither POINTS nor WIDTH; correct it")
    grid_size = numbers.get("WIDTH", 0) * numbers.get("HEIGHT", 1)
    point_count = numbers.get("POINTS", grid_size)
    if grid_size > point_count:
        raise ValueError(f"WIDTH and HEIGHT give {grid_size} points, but POINTS is {point_count}; correct it")
    return point_count


def _iterate_columns(
    header_fields: list[_HeaderField], dtype: np.dtype, *, is_compressed: bool
) -> Iterator[tuple[str, Field]]:
    keys = iter(dtype.names or ())
    for name, value_dtype, value_count in header_fields:
        fields = [Field(next(keys), value_dtype) for _ in range(value_count)]
        if name == _PADDING:
            continue
        if name in ("rgb", "rgba") and value_count == 1 and value_dtype.itemsize == 4:
            for channel, bit in list(_CHANNELS.items())[: len(name)]:
                yield channel, Field(fields[0].key, np.dtype("u1"), "", partial(_decode_channel, bit))
        elif value_count == 1:
            yield name, fields[0]
        elif is_compressed:
            # PCL and pypcd4 use different layouts for such a field, and the file does not record which.
            yield name, make_unsupported_field(fields[0].key)
        else:
            yield from ((f"{name}_{index + 1}", field) for index, field in enumerate(fields))


def _decompress_columns(path: str, offset: int, point_count: int, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Return the values of each field of `dtype`, which the LZF block stores one field after another."""
    with open(path, "rb") as file:
        file.seek(offset)
        compressed_size, size = _BLOCK_SIZES.unpack(file.read(_BLOCK_SIZES.size).ljust(_BLOCK_SIZES.size, b"\0"))
        block = file.read(compressed_size)
    if size != (expected_size := point_count * dtype.itemsize):
        raise ValueError(f"the compressed block holds {size} bytes, but the header describes {expected_size}")
    is_complete = len(block) == compressed_size and size <= _MAX_LZF_RATIO * compressed_size
    if not is_complete or len(content := lzf.decompress(block, size) or b"") != size:
        raise ValueError("the compressed block is truncated or corrupt")
    return {
        key: np.frombuffer(content, field_dtype, point_count, point_count * field_offset)
        for key, (field_dtype, field_offset, *_) in (dtype.fields or {}).items()
    }


def _decode_channel(bit: int, packed: np.ndarray) -> Decoded:
    """A color is four bytes, whether the header declares a float or an integer."""
    return (packed.view(np.uint32) >> bit).astype(np.uint8), None
