"""NumPy files and HDF5 datasets: a matrix with a point in each row, or records with named fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numpy.typing import ArrayLike

from ...inputs.numbers import RowLocator
from ...inputs.packing import get_unit_attribute, parse_packing
from ..coordinate_columns import make_positional_name
from ..coordinate_units import is_angle
from ..numpy_source import Field, NumpySource, RecordChunk, decode_identity
from ..options import ReadOptions
from .members import select_member

_MATRIX_KEY = ""  # the key of a matrix itself, among those of its columns


class _MatrixSource(NumpySource):
    """A float matrix whose rows are already the points, so no column is copied."""

    def _read_points(self, stored: RecordChunk, locate_row: RowLocator) -> np.ndarray:
        return stored[_MATRIX_KEY].astype(self.dtype, copy=False)


def open_array_source(
    path: str,
    open_array: Callable[[], AbstractContextManager[np.ndarray]],
    options: ReadOptions,
    attributes: Mapping[str, ArrayLike],
) -> NumpySource:
    with open_array() as array:
        shape, dtype = tuple(array.shape or ()), array.dtype
    if dtype.names and len(shape) == 1:
        dtypes = {name: dtype[name] for name in dtype.names}
        coordinates = options.request.select_by_name(list(dtypes))
    elif len(shape) in (1, 2) and 0 not in shape[1:]:
        width = shape[1] if len(shape) == 2 else 1
        dtypes = dict.fromkeys(map(make_positional_name, range(width)), dtype)
        coordinates = options.request.select_by_position(width)
    else:
        raise ValueError(f"the array has shape {shape}, but points need the shape (n, d)")
    fields = {name: Field(name, field_dtype) for name, field_dtype in dtypes.items()}
    for position, name in enumerate(dtypes if attributes else ()):
        field = Field(name, dtypes[name], get_unit_attribute(attributes, position, len(dtypes)))
        fields[name] = field.with_packing(parse_packing(attributes, dtypes[name], name, position, len(dtypes)))

    def iter_chunks(keys: Sequence[str], chunk_rows: int) -> Iterator[RecordChunk]:
        with open_array() as array:
            for start in range(0, len(array), chunk_rows):
                chunk = np.asarray(array[start : start + chunk_rows])
                if dtype.names:
                    yield chunk
                else:
                    matrix = chunk.reshape(len(chunk), -1)
                    yield dict(zip(dtypes, matrix.T)) | {_MATRIX_KEY: matrix}

    is_raw_float = dtype.kind == "f" and all(field.decode is decode_identity for field in fields.values())
    is_matrix = is_raw_float and coordinates.positions == tuple(range(len(fields)))
    source = (_MatrixSource if is_matrix else NumpySource)(path, fields, coordinates, iter_chunks)
    are_angles = [is_angle(source.units.get(name, "")) for name in source.coordinate_names]
    if are_angles == [True, True] and not coordinates.names and not options.request.space:
        raise ValueError("both coordinates are angles; pass `space='latlon'`, `space='radec'` or `space='euclidean'`")
    return source


def open_numpy_source(path: str, member: str | None, options: ReadOptions) -> NumpySource:
    return open_array_source(path, lambda: _open_array(path, member), options, {})


@contextmanager
def _open_array(path: str, member: str | None) -> Iterator[np.ndarray]:
    """Neither call can unpickle, so a file never runs code."""
    if not path.lower().endswith(".npz"):
        yield np.lib.format.open_memmap(path, mode="r")
    else:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive[select_member(path, member, archive.files, "array")]
