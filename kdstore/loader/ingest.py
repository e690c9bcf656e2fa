"""The first stage of a build: converts and validates chunks, and buffers their points and columns."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import spaces
from ..compiler import get_kernel
from ..inputs import FLOAT_DTYPES, Door, axis_names, tables
from ..inputs.axis_units import require_one_heading_unit, strip_converted_units
from ..inputs.chunks import Chunk
from ..inputs.converter import merge_declared_units
from ..kernels.build.point_block import are_all_in_range
from ..runtime import threads
from ..spaces import Space
from ..store.layout import Array, Column, select_id_type, select_rows
from .options import BuildOptions
from .point_buffer import PointBuffer
from .point_chunks import PointChunk
from .spill_file import SpillFile

if TYPE_CHECKING:
    from .column_writer import ColumnWriter
    from .key_index_writer import KeyIndexWriter

_VALIDATION_BATCH_SIZE = 1 << 19  # coordinates


class Ingester:
    def __init__(self, options: BuildOptions, spill_file: SpillFile) -> None:
        self._options, self._spill_file = options, spill_file
        self.space: Space | None = None
        self.dtype: np.dtype[np.floating] | None = options.dtype
        self.names: list[str] | None = options.names
        self.coordinate_units = options.coordinate_units
        self._input_names: list[str] | None = None  # of the first chunk, which `names` may rename
        self.buffer = PointBuffer(options, spill_file)
        self.column_writers: dict[str, ColumnWriter] = {}
        self.key_writer: KeyIndexWriter | None = None
        if options.columns is not None:
            self._create_writers({column.name: column for column in options.columns})
        self.size = self.next_id = self.skipped_count = self._row_count = 0
        self._last_id = -2
        self._run_starts: list[Array] = []

    def pop_run_starts(self) -> list[Array]:
        """Return the runs of ids begun since the last call, as rows of first ids and first positions."""
        run_starts, self._run_starts = self._run_starts, []
        return run_starts

    def add(self, chunk: Chunk) -> None:
        columns, (row_count, dims) = chunk.columns or {}, tables.get_shape(chunk.points)
        labels = tables.get_column_names(chunk.points)
        if self.space is None:
            self.space = self._create_space(labels, dims)
            if self._options.columns is None:
                self._create_writers(dict.fromkeys(columns))
        if columns.keys() != self.column_writers.keys():
            raise ValueError(
                f"these rows have the columns {list(columns)}, but the index has {list(self.column_writers)}"
            )
        self.next_id = max(self.next_id, chunk.next_id)
        if chunk.is_whole_input and self._try_borrow(chunk.points, self.space):
            self._add_columns(columns, 0, row_count, None)
            return

        # An array that fits in memory is converted in one step, and then serves as the builder's block.
        row_bytes = 8 * (dims + self.space.tree_dims) + 16
        fits = type(chunk.points) is np.ndarray and row_count * row_bytes <= self._spill_file.free_memory_bytes
        step = max(1, row_count if fits else min(self._options.memory // 16, 1 << 26) // row_bytes)
        converter = self._make_converter(chunk.points, labels, self.space)
        for start in range(0, max(row_count, 1), step):
            rows = slice(start, start + step)
            points = converter.coordinates(chunk.points, "points", rows, self._row_count)
            valid_mask = self._add_points(points, None if chunk.ids is None else chunk.ids[rows], self.space)
            self._add_columns(columns, start, len(points), valid_mask)

    def _create_space(self, labels: list[str] | None, dims: int) -> Space:
        """Fix the space and the names from the first chunk, and validate them."""
        options, names = self._options, self.names or labels
        if names and len(names) != dims:
            raise ValueError(f"there are {len(names)} names for {dims} coordinates")
        if options.space is None:
            axis_names.reject_spherical_names(names)
        space = spaces.make_space(options.space or spaces.Euclidean.name, dims, options.period)
        has_fixed_units = space.is_sphere or options.crs
        if names and options.is_new_index:
            axis_names.reject_swapped_angles(names, space, "points")
            if not has_fixed_units:
                require_one_heading_unit(names)
        if names and not options.names and has_fixed_units:
            names = strip_converted_units(names, options.crs, is_sphere=space.is_sphere)
        if options.crs and options.is_new_index:
            from ..inputs import crs

            crs.validate_frame(crs.Frame(space.name, dims, options.crs, names))
        self.names = names
        return space

    def _make_converter(self, points: object, labels: list[str] | None, space: Space) -> Door:
        """Return the converter for a chunk, after recording any unit that it is the first to declare."""
        options = self._options
        is_first_chunk = options.is_new_index and self._row_count == 0
        if is_first_chunk and self.names and labels:
            indices = axis_names.match_columns(labels, self.names, space, "points")
            self._input_names = [labels[index] for index in indices]
        is_renamed = labels and self._input_names and set(self._input_names) <= set(labels)
        converter = Door(space, self._input_names if is_renamed else self.names, options.crs, self.coordinate_units)
        if type(points) is not np.ndarray and not space.is_sphere and not options.crs:
            self.coordinate_units = merge_declared_units(converter, points, include_quantities=is_first_chunk)
            converter.coordinate_units = self.coordinate_units
        return converter

    def _create_writers(self, stored_columns: dict[str, Column | None]) -> None:
        key = self._options.key
        if not stored_columns and key is None:
            return
        from .column_writer import ColumnWriter
        from .key_index_writer import KeyIndexWriter

        spill_file = self._spill_file.create_child(self._options.memory // 16)
        self.column_writers = {
            name: ColumnWriter(name, spill_file, column, self._options.column_units.get(name))
            for name, column in stored_columns.items()
        }
        if key is not None:
            if key not in stored_columns:
                raise ValueError(f"key must name one of the columns, {list(stored_columns)}, and not {key!r}")
            self.key_writer = KeyIndexWriter(key, spill_file, stored_columns[key])

    def _add_columns(self, columns: dict[str, Any], start: int, count: int, valid_mask: Array | None) -> None:
        if not self.column_writers:
            return
        from ..inputs.column_conversion import iter_value_batches

        max_bytes = min(self._options.memory // 8, 1 << 26)
        for name, writer in self.column_writers.items():
            unit = tables.get_column_unit(columns[name])
            for first, values in iter_value_batches(name, columns[name], start, start + count, max_bytes):
                offset = first - start
                indices = None if valid_mask is None else np.flatnonzero(valid_mask[offset:][: values.length])
                values = writer.convert_unit(values if indices is None else values.take(indices), unit)
                writer.append(values)
                if self.key_writer and name == self.key_writer.name:
                    self.key_writer.append(values, self._row_count - count + offset, indices)

    def _try_borrow(self, points: Any, space: Space) -> bool:
        """Buffer `points` without a copy, if they are valid and have the builder's dtype and layout."""
        if type(points) not in (np.ndarray, np.memmap) or not space.is_identity:
            return False
        is_stored_type = points.dtype in FLOAT_DTYPES if self.dtype is None else points.dtype == self.dtype
        has_layout = points.flags.c_contiguous and points.flags.aligned and points.shape[1] == space.dims
        if not (is_stored_type and has_layout and len(points) and self._is_valid(np.asarray(points))):
            return False
        self.dtype = points.dtype
        first_id, count = self.next_id, len(points)
        self._row_count, self.next_id = self._row_count + count, first_id + count
        self.buffer.add_borrowed(PointChunk(np.asarray(points), first_id, count), select_id_type(self.next_id))
        self._record_ids(count, first_id)
        return True

    def _add_points(self, input_points: Array, ids: Array | None, space: Space) -> Array | None:
        """Buffer the points. Return the mask of valid rows, or None if no row was skipped."""
        first_row, first_id = self._row_count, self.next_id
        if input_points.shape[1] != space.dims:
            raise ValueError(f"row {first_row} of the points has {input_points.shape[1]} coordinates, not {space.dims}")
        points = self._cast_points(input_points)
        if ids is None:
            self._row_count, self.next_id = first_row + len(points), first_id + len(points)
        elif len(ids):
            self.next_id = int(ids[-1]) + 1

        embedded = space.embed_points(points, with_originals=True, workers=self._options.workers)
        valid_mask = None
        if not self._is_valid(embedded):
            may_skip = self._options.invalid == "skip"
            valid_mask = ~space.find_invalid_rows(points) if may_skip else np.ones(len(points), bool)
            embedded = select_rows(embedded, valid_mask)
            if not self._is_valid(embedded):
                row = int(np.flatnonzero(valid_mask)[spaces.find_rows_in_range(embedded).argmin()])
                raise space.make_point_error(points[row], first_row + row, "points")
            ids = first_id + np.flatnonzero(valid_mask)
            self.skipped_count += len(points) - len(ids)
        if len(embedded):
            chunk = PointChunk(embedded, first_id if ids is None else ids, len(embedded))
            needs_copy = np.may_share_memory(embedded, input_points)  # the caller may refill its buffer
            self.buffer.add(chunk, select_id_type(self.next_id), space.tree_dims, needs_copy=needs_copy)
            self._record_ids(len(embedded), first_id if ids is None else ids)
        return valid_mask

    def _cast_points(self, points: Array) -> Array:
        """Cast to the stored dtype, which the first points of a new index determine."""
        if self.dtype is None or (self.size == 0 and self._options.dtype is None):
            self.dtype = points.dtype
        with np.errstate(over="ignore"):
            stored = np.require(points, self.dtype, ["C", "A"])
        if stored.itemsize < points.itemsize and (rounded := (stored != points) & (points == points)).any():
            row = int(rounded.any(axis=1).argmax())
            raise ValueError(
                f"the index holds float32, which would round row {self._row_count + row} of the points, "
                f"{tuple(points[row].tolist())}; convert them to float32 first, or build with float64"
            )
        return stored

    def _is_valid(self, embedded: Array) -> bool:
        flat, kernel = embedded.ravel(), get_kernel(are_all_in_range)
        if flat.size <= _VALIDATION_BATCH_SIZE:
            return kernel(flat, 0, flat.size)
        results = []

        def check_slice(start: int, stop: int) -> None:
            results.append(kernel(flat, start, stop))

        threads.run_in_slices(0, flat.size, lambda: check_slice, self._options.workers, _VALIDATION_BATCH_SIZE)
        return all(results)

    def _record_ids(self, count: int, ids: Array | int) -> None:
        """Record where runs start among the next `count` points. An int is the first of consecutive ids."""
        first, last = (ids, ids + count - 1) if isinstance(ids, int) else (int(ids[0]), int(ids[-1]))
        if first != self._last_id + 1:
            self._run_starts.append(np.array([[first], [self.size]]))
        if not isinstance(ids, int) and last - first >= count:
            starts = np.flatnonzero(np.diff(ids) != 1) + 1
            self._run_starts.append(np.array([ids[starts], self.size + starts]))
        self._last_id, self.size = last, self.size + count
