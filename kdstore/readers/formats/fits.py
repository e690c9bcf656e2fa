"""FITS tables, binary and ASCII."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from astropy.time import Time

from ...inputs.sky import disable_downloads
from ...inputs.sky_frames import DeclaredFrames, parse_frame_keywords
from ..numpy_source import Decoded, Field, deduplicate_fields, expand_field, make_unsupported_field
from ..options import ReadOptions
from ..source import CHUNK_BYTES
from .astropy_table import SkySource, open_astropy_source
from .members import select_member

_TABLE_HDU_TYPES = (fits.BinTableHDU, fits.TableHDU)
_ASTROPY_BITPIX_COMMENT = "array data type"  # CFITSIO and STIL write "8-bit bytes"


def open_fits_source(path: str, member: str | None, options: ReadOptions) -> SkySource:
    """`member` is an extension's name or number."""
    with _open_hdu_list(path) as file:
        hdu_index = _select_table_hdu(file, path, member)
        hdu = file[hdu_index]
        if hdu.header.get("ZTABLE"):
            raise ValueError("tile-compressed tables are not supported; decompress the file with funpack")
        columns = list(hdu.columns)
        keywords = ChainMap(hdu.header, file[0].header)
        column_numbers = {column.name: number for number, column in enumerate(columns, 1)}
        declared = DeclaredFrames(
            {name: str(keywords.get(f"TUCD{number}", "")) for name, number in column_numbers.items()},
            {
                name: parse_frame_keywords(keywords, number)
                for name, number in column_numbers.items()
                if f"RADE{number}" in keywords or f"EQUI{number}" in keywords
            },
            parse_frame_keywords(keywords),
        )
        if isinstance(hdu, fits.TableHDU):
            return open_astropy_source(_read_ascii_table(hdu), options, path, declared)
        row_dtype = _make_row_dtype(hdu)
        read_rows = partial(_read_rows, path, hdu_index, row_dtype, hdu.header["NAXIS2"])
        column_fields = {column.name: _make_field(column, hdu.header, row_dtype, read_rows) for column in columns}
        if _has_mixins(hdu):
            return open_astropy_source(_read_native_table(hdu, column_fields), options, path, declared)
    fields = [
        element
        for name, field in column_fields.items()
        for element in expand_field(name, field, () if field.dtype.kind == "V" else row_dtype[name].shape)
    ]
    return SkySource(path, deduplicate_fields(fields), lambda keys, rows: read_rows(rows), declared, options)


def _read_rows(path: str, hdu_index: int, row_dtype: np.dtype, row_count: int, chunk_rows: int) -> Iterator[np.ndarray]:
    """Read raw rows. astropy's array scales entire columns, loses nulls, and is copied on closing."""
    with _open_hdu_list(path) as file:
        location = file[hdu_index].fileinfo()
        location["file"].seek(location["datLoc"])
        for start in range(0, row_count, chunk_rows):
            size = min(chunk_rows, row_count - start) * row_dtype.itemsize
            if len(content := location["file"].read(size)) < size:
                raise ValueError("the file is truncated; download or copy it again")
            yield np.frombuffer(content, row_dtype)


def _read_native_table(hdu: fits.BinTableHDU, column_fields: Mapping[str, Field]) -> Table:
    """Read the table with its time and sky columns, and correct the masks of its scaled columns."""
    stored, masks = hdu.data.view(np.ndarray), {}
    for column in hdu.columns:
        field = column_fields[column.name]
        if column.null is not None and field.dtype.kind in "iuf" and (column.bzero or column.bscale):
            masks[column.name] = field.decode(stored[column.name])[1]
            column.null = None  # astropy would compare it with the scaled values
    with disable_downloads():
        table = Table.read(hdu, astropy_native=True, unit_parse_strict="silent")
    for name, mask in masks.items():
        if mask is not None and name in table.colnames:
            table[name] = MaskedColumn(table[name], mask=mask)
    return table


def _open_hdu_list(path: str) -> fits.HDUList:
    return fits.open(Path(path).absolute())  # an absolute path is never taken for a URL


def _make_row_dtype(hdu: fits.BinTableHDU) -> np.dtype:
    dtype = hdu.columns.dtype.newbyteorder(">")
    formats, offsets = zip(*(dtype.fields[name] for name in dtype.names))
    return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": hdu.header["NAXIS1"]})


def _select_table_hdu(file: fits.HDUList, path: str, member: str | None) -> int:
    tables = {index: hdu.name for index, hdu in enumerate(file) if type(hdu) in _TABLE_HDU_TYPES}
    if not tables:
        raise ValueError("the file has no table, and images are not supported")
    counts = Counter(tables.values())
    names = [name if name and counts[name] == 1 else str(index) for index, name in tables.items()]
    candidates = [
        str(index) for index, name in tables.items() if member is None or member.upper() in (name.upper(), str(index))
    ]
    return int(select_member(path, member, names, "table", candidates=candidates))


def _read_ascii_table(hdu: fits.TableHDU) -> Table:
    """astropy returns zero for a null or blank integer, so the mask is derived from the text."""
    strings, table = hdu.data.view(np.ndarray), Table()
    for column in hdu.columns:
        missing = np.isin(np.strings.strip(strings[column.name]), [b"", (column.null or "").strip().encode()])
        values = np.asarray(hdu.data[column.name])
        values = np.strings.rstrip(values) if values.dtype.kind in "SU" else values
        table[column.name] = MaskedColumn(values, mask=missing, unit=column.unit or None)
    return table


def _has_mixins(hdu: fits.BinTableHDU) -> bool:
    """Return whether `hdu` has mixin columns, such as times and sky coordinates, that need a Table."""
    is_serialized = any("__serialized_columns__" in line for line in hdu.header.get("COMMENT", ()))
    return is_serialized or any(str(column.coord_type).lower() in Time.SCALES for column in hdu.columns)


def _make_field(
    column: fits.Column, header: fits.Header, row_dtype: np.dtype, read_rows: Callable[[int], Iterator[np.ndarray]]
) -> Field:
    name, code, unit = column.name, column.format.format, (column.unit or "").strip()
    stored_dtype = row_dtype[name].base
    if code in "PQXCM":  # lists, bits and complex numbers
        return make_unsupported_field(name)
    if code == "L":
        return Field(name, np.dtype(bool), unit, lambda cells: (cells == ord("T"), cells == 0))
    if code == "A":
        return Field(name, stored_dtype, unit, _decode_strings)
    scale = 1 if column.bscale in (None, "") else column.bscale
    zero = 0 if column.bzero in (None, "") else column.bzero
    dtype = _get_scaled_dtype(stored_dtype, scale, zero)
    cells = (rows[name] for rows in read_rows(1 + CHUNK_BYTES // row_dtype.itemsize))
    null = _resolve_stored_null(column, header, stored_dtype, dtype, cells)
    return Field(name, dtype, unit, partial(_decode_numbers, dtype, scale, zero, null))


def _resolve_stored_null(
    column: fits.Column,
    header: fits.Header,
    stored_dtype: np.dtype,
    value_dtype: np.dtype,
    chunks: Iterator[np.ndarray],
) -> int | None:
    """Return the stored integer that means "missing", or None. `chunks` lazily yields the stored column.

    The FITS standard compares TNULL with the stored integer, but astropy writes it as the value after TZERO
    is added. The two differ in unsigned columns, which FITS stores as signed ones with an offset.
    """
    if stored_dtype.kind not in "iu" or not isinstance(null := column.null, int):
        return None
    if value_dtype.kind in ("f", stored_dtype.kind):
        return null
    limits = np.iinfo(stored_dtype)
    is_extreme = null in (limits.min, limits.max)  # the usual choices of writers that follow the standard
    # astropy casts its fill value to int64.
    value = null % 2**64 if value_dtype == np.uint64 else null
    astropy_null = value - int(column.bzero)
    if not limits.min <= astropy_null <= limits.max:
        return null
    if not limits.min <= null <= limits.max:
        return astropy_null
    if header.comments["BITPIX"] != _ASTROPY_BITPIX_COMMENT:
        return null
    if not is_extreme:
        return astropy_null
    # astropy also writes the headers of tables that it copies or that are defined by the standard.
    present = {marker for cells in chunks for marker in (null, astropy_null) if (cells == marker).any()}
    if len(present) > 1:
        raise ValueError(
            f"column {column.name!r} has TNULL={null} and holds both {value} and "
            f"{null + int(column.bzero)}, which mark a missing value for astropy and for the FITS standard "
            "respectively; remove TNULL and pass the marker as `missing=`"
        )
    return next(iter(present), null)


def _get_scaled_dtype(dtype: np.dtype, scale: float, zero: float) -> np.dtype:
    if (scale, zero) == (1, 0):
        return dtype
    # FITS writes an integer of the other signedness as an offset of half its range.
    if dtype.kind in "iu" and (scale, zero) == (1, -128 if dtype.kind == "u" else -np.iinfo(dtype).min):
        return np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
    return np.dtype(np.float64)


def _decode_numbers(dtype: np.dtype, scale: float, zero: float, null: int | None, cells: np.ndarray) -> Decoded:
    missing = None if null is None else cells == null
    if (scale, zero) == (1, 0):
        return cells, missing
    if dtype.kind == "f":
        return cells.astype(dtype) * scale + zero, missing
    return cells.astype(dtype) ^ dtype.type(int(zero)), missing


def _decode_strings(cells: np.ndarray) -> Decoded:
    """Strip the padding. An empty cell is missing."""
    strings = np.strings.rstrip(cells)
    return strings, strings == b""
