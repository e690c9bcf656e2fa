"""Readers that turn files and tables into the chunks that `kdstore.build` and `kdstore.update` accept."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from ..inputs.converter import Door, IndexDescription
from ..runtime.progress import Progress
from ..type_aliases import InvalidPolicy, SpaceName
from .point_source import classify_input, open_stream

if TYPE_CHECKING:
    from . import point_stream

type PointStream = point_stream.PointStream  # a lazy alias: the module imports pyarrow

__all__ = ["read_points"]


def read_points(
    source: object,
    *,
    coords: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    lat: str | None = None,
    lon: str | None = None,
    ra: str | None = None,
    dec: str | None = None,
    space: SpaceName | None = None,
    invalid: InvalidPolicy = "raise",
    encoding: str = "utf-8",
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    quotes: Literal["cells", "text"] | None = None,
    missing: str | float | Iterable[str | float] = (),
    like: IndexDescription | None = None,
    types: Mapping[str, str] | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> PointStream:
    """Stream points and their columns from files or tables, in bounded memory.

    Parameters
    ----------
    source : path, table, or iterable of them
        A file in any format in docs/input-files.md (``"-"`` is standard input), a table in memory, an Arrow
        stream, point geometries or a SkyCoord. Rows are numbered consecutively across the inputs.
    coords : sequence of str, optional
        The coordinate columns, in axis order and in any letter case. By default, they are detected from the
        geometry column or from conventional names such as x and y, or lat and lon.
    columns : sequence of str, optional
        The other columns to keep. By default, all of them.
    lat, lon : str, optional
        The latitude and longitude columns, in place of `coords`. They imply ``space="latlon"``.
    ra, dec : str, optional
        The right ascension and declination columns, in place of `coords`. They imply ``space="radec"``.
    space : {"euclidean", "latlon", "radec"}, optional
        The space of the coordinates. By default, it is inferred from their names or reference system.
    invalid : {"raise", "skip"}, default "raise"
        With "skip", a row with a missing or out-of-range coordinate becomes NaN, which `kdstore.build` omits.
    encoding : str, default "utf-8"
        The encoding of text files.
    decimal : {".", ","}, optional
        The decimal mark. It is needed only if the file is ambiguous.
    date_order : {"dmy", "mdy"}, optional
        How to parse a date such as 01/02/2024. It is needed only if the file is ambiguous.
    quotes : {"cells", "text"}, optional
        Whether double quotes enclose cells or are literal. It is needed only if the file is ambiguous.
    missing : str, float, or iterable of them, optional
        Values that denote missing data in addition to an empty cell, such as ``["null", -999]``.
    like : Index, optional
        The index for which queries or new points are read. Its names select the coordinates, which are
        converted to its space, units and reference system.
    types : mapping of str to str, optional
        The type as which to parse each text column. Pass ``index.columns`` for `kdstore.update`.
    scratch : path, optional
        The directory in which parsed text is spooled during type inference. By default, the temporary one.
    progress : callable, optional
        Called as ``progress(stage, done, total)`` with the number of rows parsed during type inference.

    Returns
    -------
    PointStream
        An iterable with the attributes ``names``, ``space``, ``crs`` and ``ndim``. It yields at least one
        pair of a float array of shape (m, ndim) and an Arrow table of m rows (None without columns).
        Spherical coordinates are in degrees, as (latitude, longitude) or ICRS (right ascension, declination).

    Raises
    ------
    ValueError
        If the options conflict, a column is absent, the coordinates are ambiguous, or a file is malformed.
        An error in a row is raised during iteration, and names the file and the row.
    TypeError
        If `source` is not a path, a table or geometries.
    OSError
        If a file cannot be opened.
    ImportError
        If the format needs an optional dependency that is not installed.

    Examples
    --------
    >>> import pathlib, kdstore
    >>> _ = pathlib.Path("cities.csv").write_text("name,lat,lon\\nBern,46.9,7.4\\nKiel,54.3,10.1\\n")
    >>> stream = kdstore.read_points("cities.csv")
    >>> stream.space, stream.names
    ('latlon', ('lat', 'lon'))
    >>> kdstore.build(None, stream).take(1, "name")
    'Kiel'
    """
    from .options import ReadOptions, make_coordinate_request

    request = make_coordinate_request(coords, (lat, lon), (ra, dec), space)
    directory = None if scratch is None else os.fspath(scratch)
    is_collection = isinstance(missing, Iterable) and not isinstance(missing, str)
    markers = tuple(str(marker).strip() for marker in (missing if is_collection else [missing]))  # type: ignore[union-attr]
    options = ReadOptions(request, invalid, encoding, decimal, date_order, quotes, markers, directory, progress)
    frame = None if like is None else Door.of(like).frame
    return open_stream(classify_input(source), columns, options, frame, types)
