"""astropy tables and sky coordinates, and the source that FITS, ECSV, IPAC and VOTable files share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.table import Table
from astropy.time import Time, TimeDelta
from astropy.utils.data import get_readable_fileobj

from ...inputs import sky
from ...inputs.axis_names import find_unique_pair, fold_name
from ...inputs.numbers import RowLocator
from ...inputs.sky_frames import UCDS, DeclaredFrames, SkyFrame
from ..coordinate_columns import deduplicate_names, format_names
from ..coordinate_units import convert_to_degrees, get_angle_units
from ..numpy_source import (
    Decoded,
    Field,
    NumpySource,
    RecordChunk,
    deduplicate_fields,
    expand_field,
    make_unsupported_field,
    prefer_declared_coordinates,
)
from ..options import ReadOptions
from ..source import TABLE_LABEL, RawChunk

if TYPE_CHECKING:
    from astropy.coordinates import SkyCoord

_ICRS = SkyFrame("icrs")
_HOUR_UNITS = ("h", "hr", "hour", "hours")  # catalogs use this unit of time for right ascension
_SEXAGESIMAL_UNITS = {
    **dict.fromkeys((*_HOUR_UNITS, "hourangle", "hms", "h:m:s", "h:m", "hh:mm:ss"), "hourangle"),
    **dict.fromkeys(("d", "deg", "degree", "degrees", "dms", "d:m:s", "d:m", "dd:mm:ss"), "deg"),
}


class SkySource(NumpySource):
    """Converts sky positions from the table's frame to ICRS degrees."""

    def __init__(
        self,
        path: str,
        fields: Mapping[str, Field],
        iter_chunks: Callable[[Sequence[str], int], Iterator[RecordChunk]],
        declared: DeclaredFrames,
        options: ReadOptions,
    ) -> None:
        header = list(fields)
        has_known_names = options.request.is_satisfied_by(header)
        position_columns = _find_position_columns(fields, declared.ucds, has_known_names=has_known_names)
        request = prefer_declared_coordinates(options.request, header, position_columns, "radec")
        coordinates = request.select_by_name(header)
        if coordinates.space == "radec":
            # A longitude as text may be in hours or in degrees, so it has no default unit.
            for position, default_unit in zip(coordinates.positions, (None, "deg")):
                if (field := fields[name := header[position]]).dtype.kind in "SUO":
                    fields = {**fields, name: _make_angle_field(field, name, default_unit)}
        super().__init__(path, fields, coordinates, iter_chunks)
        self._missing_markers, self._to_icrs = options.missing, None
        if self.coordinates.space != "radec":
            return
        names = self.coordinate_names
        self.units = {**self.units} | {name: "hourangle" for name in names if fields[name].unit in _HOUR_UNITS}
        frame = declared.find_frame(names)
        if frame and (conversion := frame.make_icrs_conversion()):
            self._to_icrs, self._angle_units = conversion, get_angle_units(self)
            self.units = {name: unit for name, unit in self.units.items() if name not in names}
            self.dtype = np.dtype(np.float64)
            if not frame.is_near_icrs:
                reserved_names = (fold_name(name) for name in header if name not in names)
                icrs_names = deduplicate_names(["ra", "dec"], reserved_names)
                self.coordinates = self.coordinates._replace(names=tuple(icrs_names))

    def _read_chunk(self, stored: RecordChunk, columns: Sequence[str], locate_row: RowLocator) -> RawChunk:
        chunk = super()._read_chunk(stored, columns, locate_row)
        if self._to_icrs is None:
            return chunk
        if self._missing_markers:  # after conversion, markers are indistinguishable from positions
            from ..missing_values import mask_missing_values

            chunk = mask_missing_values(chunk, self._missing_markers, self.decimal)
        degrees = convert_to_degrees(chunk.points, self._angle_units) if self._angle_units else chunk.points
        return chunk._replace(points=self._to_icrs(degrees))


def _find_position_columns(fields: Mapping[str, Field], ucds: Mapping[str, str], *, has_known_names: bool) -> list[str]:
    """Return the position columns, by their UCDs or names. Numeric columns are preferred to text."""
    numeric = [name for name, field in fields.items() if field.dtype.kind in "iuf"]
    if (ucd_pair := _find_ucd_pair(numeric, ucds, has_known_names=has_known_names)) is not None or has_known_names:
        return ucd_pair or []
    galactic = [name for word in ("glon", "glat") for name in numeric if fold_name(name).strip("_") == word]
    if len(galactic) == 2:
        return galactic
    if positions := find_unique_pair(numeric, "radec"):
        return [numeric[position] for position in positions]
    text_columns = [name for name, field in fields.items() if field.dtype.kind in "SUO"]
    return _find_ucd_pair(text_columns, ucds, has_known_names=has_known_names) or []


def _find_ucd_pair(names: Sequence[str], ucds: Mapping[str, str], *, has_known_names: bool) -> list[str] | None:
    """Return the pair among `names` that UCDs mark: None if there is none, [] if it is not to be used."""
    words = {name: ucds[name].lower().split(";") for name in names if name in ucds}
    for pair, frame in UCDS.items():
        axes = [[name for name, ucd_words in words.items() if ucd_words[0] == ucd] for ucd in pair]
        axes = [[name for name in matches if "meta.main" in words[name]] or matches for matches in axes]
        if all(len(matches) == 1 for matches in axes) and not (frame and has_known_names):
            return [matches[0] for matches in axes]
        if all(axes):
            return []
    return None


def open_astropy_source(
    table: Table | SkyCoord, options: ReadOptions, path: str = TABLE_LABEL, declared: DeclaredFrames | None = None
) -> SkySource:
    if sky.is_sky(table):
        from astropy.coordinates import SkyCoord

        table = Table([SkyCoord(table).reshape(-1)], names=["position"])
    declared = declared or DeclaredFrames.from_table(table)
    sky_columns = [name for name, column in table.columns.items() if sky.is_sky(column)]
    if len(sky_columns) > 1 and not options.request.names:
        raise ValueError(
            f"the columns {format_names(sky_columns)} all hold sky coordinates; choose one, as with "
            f"`ra='{sky_columns[0]}.ra', dec='{sky_columns[0]}.dec'`"
        )
    other_names = {*map(fold_name, table.colnames)} - {*map(fold_name, sky_columns)}
    uses_plain_names = len(sky_columns) == 1 and other_names.isdisjoint({"ra", "dec"})
    arrays: dict[str, np.ndarray] = {}
    fields: list[tuple[str, Field]] = []
    for name, column in table.columns.items():
        if name not in sky_columns:
            arrays[name] = _convert_to_array(column)
            fields += _make_fields(name, arrays[name], getattr(column, "unit", None))
            continue
        if column.ndim != 1:
            raise ValueError(f"the column {name!r} has several positions in each row; keep one")
        pair = ["ra", "dec"] if uses_plain_names else [f"{name}.ra", f"{name}.dec"]
        arrays |= zip(pair, sky.to_icrs_degrees(column).T)
        fields += [(axis_name, Field(axis_name, np.dtype(np.float64))) for axis_name in pair]
        ucds = {**declared.ucds} | dict(zip(pair, ("pos.eq.ra;meta.main", "pos.eq.dec;meta.main")))
        declared = DeclaredFrames(ucds, {**declared.frames} | dict.fromkeys(pair, _ICRS), declared.default_frame)
        if len(column.data.components) > 2 and (distance := column.spherical.distance).unit != "":
            arrays[key := f"{name}.distance"] = _convert_to_array(distance)
            fields += _make_fields(key, arrays[key], distance.unit)

    def iter_chunks(keys: Sequence[str], chunk_rows: int) -> Iterator[RecordChunk]:
        for start in range(0, len(table), chunk_rows):
            yield {key: arrays[key][start : start + chunk_rows] for key in keys}

    return SkySource(path, deduplicate_fields(fields), iter_chunks, declared, options)


def read_text(path: str, encoding: str) -> str:
    """Return a file's text, decompressed and without a byte-order mark."""
    with get_readable_fileobj(Path(path).absolute(), encoding="binary") as file:  # never taken for a URL
        text = file.read().decode(encoding).removeprefix("\ufeff")
    if not text:
        raise ValueError("the file is empty")
    return text


def _convert_to_array(column: object) -> np.ndarray:
    """Return the values of `column`, as a masked array if it has a mask."""
    if isinstance(column, Time):
        return _convert_to_timestamps(column)
    if isinstance(column, TimeDelta):
        column = column.to("s")
    values = np.asarray(getattr(column, "unmasked", column))
    missing = getattr(column, "mask", None)
    return values if missing is None or values.dtype.names else np.ma.MaskedArray(values, np.asarray(missing))


def _convert_to_timestamps(times: Time) -> np.ndarray:
    """Return UTC microseconds. `Time.datetime64` converts through text, and fails on a leap second."""
    with sky.disable_downloads():
        components = times.unmasked.utc.ymdhms
    months = ((components["year"] - 1970) * 12 + components["month"] - 1).astype("M8[M]")
    minutes = ((components["day"] - 1) * 24 + components["hour"]) * 60 + components["minute"]
    microseconds = np.rint((minutes * 60 + components["second"]) * 1e6).astype(np.int64).astype("m8[us]")
    return np.ma.MaskedArray(months + microseconds, np.broadcast_to(times.mask, times.shape))


def _make_fields(name: str, values: np.ndarray, unit: object) -> list[tuple[str, Field]]:
    if values.dtype.hasobject and not {*map(type, np.ma.compressed(values))} <= {str, bytes, np.str_}:
        return [(name, make_unsupported_field(name))]
    return expand_field(name, Field(name, values.dtype, str(unit or ""), _decode_masked), values.shape[1:])


def _decode_masked(values: np.ndarray) -> Decoded:
    return np.ma.getdata(values), np.ma.getmaskarray(values) if np.ma.is_masked(values) else None


def _make_angle_field(field: Field, name: str, default_unit: str | None) -> Field:
    """Return the text column `field` as degrees, with NaN for a cell that is not an angle.

    `default_unit` applies if the column declares no unit. If it is None, each cell must name its own.
    """
    declared_unit = field.unit.strip("\"'").lower()
    if declared_unit and declared_unit not in _SEXAGESIMAL_UNITS:
        raise ValueError(
            f"column {name!r} holds text in the unit {field.unit!r}, but angles as text need the unit "
            "'h:m:s' or 'd:m:s'; correct the unit, or convert the column to degrees"
        )
    unit = _SEXAGESIMAL_UNITS.get(declared_unit, default_unit)
    return Field(field.key, np.dtype(np.float64), "deg", partial(_parse_angles, field, name, unit))


def _parse_angles(field: Field, name: str, unit: str | None, stored: np.ndarray) -> Decoded:
    from astropy.coordinates import Angle
    from astropy.units import UnitsError

    def parse_angle(text: str) -> float:
        try:
            angle = Angle(text, unit)
        except UnitsError:
            raise ValueError(
                f"column {name!r} declares no unit, so {text!r} could be hours or degrees; "
                "give it the unit 'h:m:s' or 'd:m:s'"
            ) from None
        except ValueError:
            return np.nan
        # astropy's factor from hours to degrees is not exactly 15.
        return angle.value * 15 if angle.unit == "hourangle" else angle.degree

    texts, missing = field.decode(stored)
    return np.array([parse_angle(text.strip()) for text in texts.astype(str).tolist()], np.float64), missing
