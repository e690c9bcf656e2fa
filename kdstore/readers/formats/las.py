"""LiDAR tiles, as LAS or LAZ."""

import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import laspy
import numpy as np

from ...inputs.numbers import RowLocator
from ...runtime.arrow_bridge import to_arrow
from ...runtime.extras import make_missing_extra_error
from ..coordinate_columns import format_names
from ..coordinate_units import is_angle
from ..numpy_source import get_arrow_type
from ..options import ReadOptions
from ..source import RawChunk, Source, get_chunk_row_count, make_row_locator
from .las_crs import make_compound_crs, read_declared_crs

_LASZIP_SETTINGS = struct.Struct("<H10sI")  # the compressor, its version and options, and the chunk size
_UNCHUNKED_COMPRESSOR, _MAX_CHUNK_SIZE = 1, 2**32 - 2


@contextmanager
def _open_points(path: str) -> Iterator[laspy.LasReader]:
    try:
        with laspy.open(path) as file:
            for record in file.header.vlrs.get("LasZipVlr"):
                compressor, settings, _ = _LASZIP_SETTINGS.unpack_from(record.record_data)
                if compressor == _UNCHUNKED_COMPRESSOR:  # it has no chunks, but lazrs applies the size anyway
                    prefix = _LASZIP_SETTINGS.pack(compressor, settings, _MAX_CHUNK_SIZE)
                    record.record_data = prefix + record.record_data[len(prefix) :]
            yield file
    except BaseException as error:
        # A Rust panic is not an Exception, and its class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"the points cannot be decompressed ({error}); rewrite with laszip") from None


class LasSource(Source):
    has_withheld_rows = True

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path = path
        with laspy.open(path) as file:
            if file.header.are_points_compressed and not laspy.LazBackend.detect_available():
                raise make_missing_extra_error("las", "reading LAZ files", "lazrs")
            record = laspy.ScaleAwarePointRecord.zeros(1, header=file.header)
            self.reference_systems, self.units = read_declared_crs(file.header)
            if not (np.isfinite(file.header.scales) & (file.header.scales != 0)).all():
                raise ValueError(f"the header's scales must be finite and nonzero, got {file.header.scales}")
            self._no_data = {
                extra.format_name(): extra.no_data
                for vlr in file.header.vlrs.get("ExtraBytesVlr")
                for extra in vlr.extra_bytes_structs
                # Type 0 stores its size in the options field.
                if extra.data_type and extra.no_data is not None
            }
        # X, Y and Z are the stored integers; x, y and z have the file's scale and offset applied.
        self._fields: dict[str, tuple[str, int | None]] = {}
        for name in record.point_format.dimension_names:
            name = name.lower() if name in ("X", "Y", "Z") else name
            shape = np.asarray(record[name]).shape
            if len(shape) == 1:
                self._fields[name] = (name, None)
            else:
                self._fields |= {f"{name}_{index + 1}": (name, index) for index in range(shape[1])}
        self.header = list(self._fields)
        is_geographic = is_angle(self.units.get("x", ""))
        compound_crs = make_compound_crs(self.reference_systems, self.units)
        request = options.request
        if request.prefers_columns([name for name in self.header if name not in ("x", "y", "z")]):
            self.coordinates = request.select_by_name(self.header)
        else:
            self.coordinates, self.crs = request.select_geometry_axes(
                self.header, ["x", "y", "z"], compound_crs, is_geographic
            )
        if compound_crs and not self.crs and {"x", "y"} & {*self.coordinate_names}:
            warnings.warn(
                f"dropped the LAS reference system '{self.reference_systems['x']}', which does not describe "
                f"the coordinates {format_names(self.coordinate_names)}",
                stacklevel=1,
            )
        if self.crs and self.coordinates.space != "euclidean" and (is_geographic or request.names is None):
            self.units = {}  # the reference system converts them
        self.types = {name: get_arrow_type(self._get_values(record, name).dtype) for name in self.header}
        if self.coordinates.space == "euclidean":
            self._require_one_unit()

    def _require_one_unit(self) -> None:
        names = self.coordinate_names
        if "z" not in names or "x" not in self.units or not {"x", "y"} & {*names}:
            return
        horizontal_unit, vertical_unit = self.units["x"], self.units.get("z")
        if is_angle(horizontal_unit):
            raise ValueError(
                f"x and y are angles ({horizontal_unit}) but z is a height, so distances are undefined. "
                "Pass `lat='y', lon='x'`, which keeps z as a column, or project the file"
            )
        # The international and US survey foot differ by 2 ppm, and surveys mix them.
        if len({unit.removeprefix("US survey ") for unit in (horizontal_unit, vertical_unit) if unit}) > 1:
            raise ValueError(
                f"x and y are in the unit {horizontal_unit!r} but z in {vertical_unit!r}, so distances are "
                "undefined. Convert z, or pass `coords=['x', 'y']`, which keeps z as a column"
            )

    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        with _open_points(self.path) as file:
            start = withheld_count = 0
            width = max(3 + len(columns), file.header.point_format.size // 8)
            for record in file.chunk_iterator(get_chunk_row_count(width)):
                is_withheld = np.asarray(record["withheld"]) != 0
                yield partial(self._decode_chunk, record, is_withheld, columns, make_row_locator(start))
                start, withheld_count = start + len(record), withheld_count + int(is_withheld.sum())
            if start != file.header.point_count:
                raise ValueError(f"the file is truncated: it has {start} of {file.header.point_count} points")
        if withheld_count:
            warnings.warn(f"{self.label}: skipped {withheld_count:,} of its points, marked as withheld", stacklevel=1)

    def _decode_chunk(
        self,
        record: laspy.ScaleAwarePointRecord,
        is_withheld: np.ndarray,
        columns: Sequence[str],
        locate_row: RowLocator,
    ) -> RawChunk:
        names = self.coordinate_names
        points = np.stack([self._get_values(record, name) for name in names], axis=1, dtype=self.dtype)
        for axis, name in enumerate(names):
            if (missing := self._find_missing(record, name)) is not None:
                points[missing, axis] = np.nan
        cells = [to_arrow(self._get_values(record, name), self._find_missing(record, name)) for name in columns]
        return RawChunk(points, cells, locate_row, is_withheld if is_withheld.any() else None)

    def _get_values(self, record: laspy.ScaleAwarePointRecord, name: str) -> np.ndarray:
        dimension, component = self._fields[name]
        values = np.asarray(record[dimension])
        return values if component is None else values[:, component]

    def _find_missing(self, record: laspy.ScaleAwarePointRecord, name: str) -> np.ndarray | None:
        dimension, component = self._fields[name]
        if dimension not in self._no_data:
            return None
        stored = record.array[dimension]  # the marker is compared before any scale is applied
        no_data = self._no_data[dimension][component or 0]
        return (stored if component is None else stored[:, component]) == no_data
