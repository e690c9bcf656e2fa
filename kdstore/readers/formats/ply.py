"""The vertices of a PLY cloud or mesh.

The header is parsed here because the permissively licensed readers load all faces and misread comments.
"""

from typing import NamedTuple

import numpy as np

from ..numpy_source import Field, NumpySource
from ..options import ReadOptions
from .packed_records import PackedRecords, make_record_dtype, read_header_lines

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_CODES = {np.dtype(code).name: code for code in "bBhHiIqQefd"} | {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}


class _Element(NamedTuple):
    name: str
    row_count: int
    properties: list[tuple[str, str | None]]  # the name and the NumPy type code, which is None for a list


def open_ply_source(path: str, options: ReadOptions) -> NumpySource:
    lines, offset = read_header_lines(path, "end_header", options.encoding)
    data_format, elements = _parse_header(lines)
    element_names = [element.name for element in elements]
    if "vertex" not in element_names:
        raise ValueError(f"the file has no vertices, only the elements {element_names}")
    *preceding, vertices = elements[: element_names.index("vertex") + 1]
    is_text, byte_order = data_format == "ascii", _BYTE_ORDERS[data_format]
    skipped_line_count = 0
    for element in preceding:
        if is_text:  # blank lines are not counted
            skipped_line_count += element.row_count if element.properties else 0
        elif element.row_count:
            offset += element.row_count * _make_dtype(element, byte_order).itemsize
    dtype = _make_dtype(vertices, byte_order)
    records = PackedRecords(path, offset, vertices.row_count, dtype, is_text, skipped_line_count)
    fields = {name: Field(name, dtype[name]) for name in dtype.names or ()}
    coordinates = options.request.select_by_name(list(fields))
    return NumpySource(path, fields, coordinates, lambda _, chunk_rows: records.read_chunks(chunk_rows))


def _parse_header(lines: list[str]) -> tuple[str, list[_Element]]:
    """Return the format and the elements. An unknown line is ignored only before the first element."""
    if lines[0].lower() != "ply":
        raise ValueError("the first line is not 'ply', so this is not a PLY file")
    formats: list[str] = []
    elements: list[_Element] = []
    for line in lines[1:-1]:
        match line.split():
            case ["format", data_format, *_] if data_format.lower() in _BYTE_ORDERS:
                formats.append(data_format.lower())
            case ["element", name, row_count] if row_count.isdecimal():
                elements.append(_Element(name, int(row_count), []))
            case ["property", "list", _, _, name] if elements:
                elements[-1].properties.append((name, None))
            case ["property", type_name, *words] if elements and words and type_name in _TYPE_CODES:
                elements[-1].properties.append((" ".join(words), _TYPE_CODES[type_name]))
            case [keyword, *_] if elements or keyword.lower().startswith(("format", "element", "property")):
                raise ValueError(f"the header has the invalid line {line[:80]!r}; correct it")
    if len(formats) != 1:
        raise ValueError(f"the header has {len(formats)} format lines, not 1; correct it")
    return formats[0], elements


def _make_dtype(element: _Element, byte_order: str) -> np.dtype:
    if lists := [name for name, code in element.properties if code is None]:
        raise ValueError(
            f"the {element.name} property {lists[0]!r} is a list, so the vertices have no fixed offsets; "
            "save the file without it"
        )
    return make_record_dtype([(name, np.dtype(f"{byte_order}{code}")) for name, code in element.properties])
