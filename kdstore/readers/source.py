"""The interface that every file format and in-memory table implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..inputs.crs import Frame
from ..inputs.numbers import RowLocator
from ..store.layout import Array
from .coordinate_columns import Coordinates

CHUNK_BYTES = 16 << 20
TEXT_CHUNK_ROWS = 2048  # for files that do not give the length of their strings
TABLE_LABEL = "the table"  # stands for the path of an in-memory table in error messages
SKIP_HINT = "Correct the value, or pass `invalid='skip'` to omit such rows."


class RawChunk(NamedTuple):
    """Rows as a source reads them: the points are not validated, and text columns are not typed."""

    points: Array
    columns: list[pa.Array]
    locate_row: RowLocator
    withheld: Array | None = None  # a mask of the rows that the file flags as not to be used


class Source(ABC):
    """One input: a file, or a table in memory."""

    path: str
    header: list[str]  # a distinct name for each column
    coordinates: Coordinates
    types: dict[str, pa.DataType]  # a column that is absent here is text whose type must be inferred
    dtype: np.dtype = np.dtype(np.float64)
    decimal: str | None = "."
    unnamed_columns: frozenset[str] = frozenset()  # those with a blank heading, dropped if they are empty
    # By column, as the file declares them. A reference system need only support == and str.
    units: Mapping[str, str] = {}
    reference_systems: Mapping[str, object] = {}
    crs: str | None = None  # of the coordinates, which have north first for latlon and otherwise east first
    is_file = True
    has_geometry = False  # whether the coordinates are a geometry's axes, whose names the input did not give
    has_withheld_rows = False  # whether a chunk may have any

    @abstractmethod
    def iter_jobs(self, columns: Sequence[str]) -> Iterator[Callable[[], RawChunk]]:
        """Read sequentially, and yield for each chunk a job with the work that may run on another thread."""

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def frame(self) -> Frame:
        positions, space, names = self.coordinates
        return Frame(space, len(positions), self.crs, names)

    @property
    def coordinate_names(self) -> list[str]:
        return [self.header[position] for position in self.coordinates.positions]


@contextmanager
def error_context(label: str) -> Iterator[None]:
    """Re-raise errors as ValueError prefixed with `label`, since each library has its own exception types."""
    try:
        yield
    except MemoryError, ImportError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise ValueError(f"{label}: {error}") from error


def make_row_locator(first_row: int) -> RowLocator:
    return lambda row: f"row {first_row + row}"


def get_chunk_row_count(column_count: int) -> int:
    return max(1, CHUNK_BYTES // (8 * column_count))


def choose_point_dtype(dtypes: Sequence[np.dtype], names: Sequence[str]) -> np.dtype:
    """Return float32 if every coordinate is float32, and otherwise float64."""
    for dtype, name in zip(dtypes, names):
        if dtype.kind not in "iuf":
            raise ValueError(f"column {name!r} holds {dtype}, but coordinates must be real numbers")
    is_float32 = all(dtype.kind == "f" and dtype.itemsize == 4 for dtype in dtypes)
    return np.dtype(np.float32 if is_float32 else np.float64)
