"""An open index apart from its searches: its source, its properties and its lifetime."""

import copy
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Self, cast

import numpy as np
from numpy.typing import NDArray

from .errors import IndexFileError, StaleIndexError
from .runtime.paths import check_index_suffix, require_local_path
from .search.index_view import IndexView, SnapshotReader
from .search.view import Conditions
from .spaces import SPACES
from .store.arrays import Arrays
from .store.layout import Header
from .store.open_index import open_snapshot
from .store.snapshot import Snapshot
from .type_aliases import PathLike, SpaceName

if TYPE_CHECKING:
    from .store.remote import location

type Location = location.Location  # a lazy alias: only URLs import the module


def check_after_read[Owner: IndexBase, **Parameters, Result](
    method: Callable[Concatenate[Owner, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Make `method` raise StaleIndexError, and not return, if a file is overwritten while it runs.

    Only the segments that were read are checked, so the cost does not grow with their number.
    """

    @functools.wraps(method)
    def call_and_check(self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        reader = (self._view or self._open()).reader
        if len(reader.segments) == 1:  # a read set would add 10% to a small call
            try:
                return method(self, *args, **kwargs)
            finally:
                reader.first_arrays.check_unchanged()
        read_set = {reader.first_arrays}
        reader.read_sets[key := id(read_set)] = read_set
        try:
            return method(self, *args, **kwargs)
        finally:  # an overwritten file can cause any exception, which StaleIndexError replaces
            del reader.read_sets[key]
            while read_set:
                read_set.pop().check_unchanged()

    return call_and_check


class IndexBase:
    def __init__(
        self, source: IndexView | Snapshot | Arrays | tuple[Path | Location, str], conditions: Conditions = ()
    ) -> None:
        self._view: IndexView | None = None
        # An unpickled index has only this, until its first use.
        self._reference: tuple[Path | Location, str, Conditions] | None = None
        if isinstance(source, IndexView):
            self._view = source
        elif isinstance(source, Snapshot | Arrays):
            snapshot = Snapshot.from_arrays(source) if isinstance(source, Arrays) else source
            self._view = IndexView(SnapshotReader(snapshot), conditions)
        elif isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], str):
            self._reference = (*source, conditions)
        else:
            raise TypeError(
                f"an Index cannot be constructed from a {type(source).__name__}; use kdstore.open(path) "
                "for an existing index, or kdstore.build(path, points) for a new one"
            )

    def _get_view(self) -> IndexView:
        """Return the view after checking that segment 0 is unchanged. `IndexView.get_view` checks the others."""
        index_view = self._view or self._open()
        index_view.reader.first_arrays.check_unchanged()
        return index_view

    @check_after_read
    def _call_checked[Result](self, function: Callable[[], Result]) -> Result:
        self._get_view()
        return function()

    def _make_checked_caller[Result](self, other: IndexBase | None = None) -> Callable[[Callable[[], Result]], Result]:
        """Return `_call_checked` for the files of this index and `other`. It still works after `close`."""
        call = IndexBase(self._view or self._open())._call_checked
        if other is None:
            return call
        call_other: Callable[[Callable[[], Result]], Result] = other._make_checked_caller()
        return lambda function: call(lambda: call_other(function))

    def _iter_checked[Item](self, items: Iterator[Item], other: IndexBase | None = None) -> Iterator[Item]:
        """Check the files after each of `items`, none of which may be None, is computed."""
        call: Callable[[Callable[[], Item | None]], Item | None] = self._make_checked_caller(other)

        def iter_items() -> Iterator[Item]:
            while (item := call(lambda: next(items, None))) is not None:
                yield item

        return iter_items()

    def _open(self) -> IndexView:
        if (reference := self._reference) is None:
            raise ValueError("the index is closed")
        path, build_id, conditions = reference
        try:
            snapshot = open_snapshot(path)
        except FileNotFoundError:
            raise StaleIndexError(f"{path}, to which this index was pickled as a reference, is gone") from None
        if snapshot.header.build_id != build_id:
            raise StaleIndexError(f"{path} was rebuilt or updated after this index was pickled; open it again")
        index_view = self._view = IndexView(SnapshotReader(snapshot), conditions)
        return index_view

    @property
    def _header(self) -> Header:
        return self._get_view().reader.header

    # Properties

    @check_after_read
    def __len__(self) -> int:
        return self._get_view().size

    @property
    @check_after_read
    def ids(self) -> NDArray[np.int64]:
        """Every id, ascending."""
        return self._get_view().read_ids()

    @property
    def ndim(self) -> int:
        """The number of coordinates per point."""
        return self._header.dims

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored type of the coordinates: float32 or float64."""
        return np.dtype(self._header.dtype)

    @property
    def space(self) -> SpaceName:
        """The space, which fixes coordinate order and `unit`."""
        return cast(SpaceName, self._header.space)

    @property
    def unit(self) -> str | None:
        """The unit of distances: "km", "arcsec", or None for the data's own."""
        return SPACES[self.space].unit

    @property
    def crs(self) -> str | None:
        """The coordinate reference system, as text that pyproj reads, if the input declared one."""
        return self._header.crs

    @property
    def coordinate_units(self) -> tuple[str | None, ...] | None:
        """The unit of each Euclidean coordinate, if the input declared any and there is no `crs`."""
        return tuple(units) if (units := self._header.coordinate_units) else None

    @property
    def column_units(self) -> dict[str, str]:
        """The unit of each column whose input declared one."""
        return {column.name: column.unit for column in self._header.columns if column.unit}

    @property
    def period(self) -> tuple[float | None, ...] | None:
        """Each axis's period, or None for an axis that does not wrap; None if no axis does."""
        return tuple(period) if (period := self._header.period) else None

    @property
    def names(self) -> tuple[str, ...] | None:
        """The coordinates' names, if the input had any."""
        return tuple(names) if (names := self._header.names) else None

    @property
    @check_after_read
    def bounds(self) -> NDArray[np.float64]:
        """The lowest and the highest of each coordinate as given, of shape (2, d); NaN with no points."""
        from .search.tree_nodes import compute_bounds

        return compute_bounds(self._get_view())

    @property
    def columns(self) -> dict[str, str]:
        """Each column's name and type."""
        return {column.name: column.type for column in self._header.columns}

    @property
    def key(self) -> str | None:
        """The column whose values name the points, if any."""
        return self._header.key

    @property
    def timezones(self) -> dict[str, str]:
        """The zone of each column of times that has one. `take` gives such times in UTC."""
        return {column.name: column.timezone for column in self._header.columns if column.timezone}

    @property
    def metadata(self) -> Any:
        """A copy of the `metadata` that was passed to `build`."""
        return copy.deepcopy(self._header.metadata)

    @property
    def skipped(self) -> int:
        """The rows that `invalid="skip"` left out of the build."""
        return self._header.skipped

    @property
    def next_id(self) -> int:
        """One more than the highest id ever used."""
        return self._header.next_id

    @property
    def depth(self) -> int:
        """The levels below the root. Several trees show as one, whose top levels only group them."""
        from .search.tree_nodes import get_depth

        return get_depth(self._get_view().reader)

    @property
    def build_id(self) -> str:
        """The identifier of this version, which every write changes."""
        return self._header.build_id

    @property
    def path(self) -> Path | str | None:
        """Where it is stored. A URL is a string, without any password or query."""
        if self._view:
            return self._view.reader.snapshot.path
        source = self._reference[0] if self._reference else None
        return source if source is None or isinstance(source, os.PathLike) else str(source)

    @property
    def stale(self) -> bool:
        """Whether the path now holds something other than this build."""
        try:
            return self._get_view().reader.snapshot.is_stale()
        except IndexFileError:
            return True

    def describe(self) -> dict[str, Any]:
        """Summarize the index.

        Returns
        -------
        dict
            Its attributes, as plain values.

        Examples
        --------
        >>> index = kdstore.build(None, [(0, 0), (3, 4), (6, 8)])
        >>> index.describe()["points"]
        3
        """
        header, snapshot = self._header, self._get_view().reader.snapshot
        return {
            "path": self.path and str(self.path),
            "layout": self.path and snapshot.layout,
            "bytes": self.path and snapshot.stored_bytes,
            "format": header.format,
            "build_id": header.build_id,
            "points": len(self),
            "skipped": header.skipped,
            "ndim": header.dims,
            "dtype": header.dtype,
            "space": header.space,
            "unit": self.unit,
            "crs": header.crs,
            "coordinate_units": copy.copy(header.coordinate_units),
            "period": copy.copy(header.period),
            "names": copy.copy(header.names),
            "bounds": self.bounds.tolist() if len(self) else None,
            "split": header.split,
            "leaf_size": header.leaf_size,
            "depth": self.depth,
            "columns": self.columns,
            "column_units": self.column_units,
            "key": header.key,
            "metadata": self.metadata,
        }

    def __repr__(self) -> str:
        source = repr(str(self.path)) if self.path else "in memory"
        if self._view is None:
            return f"<kdstore.Index {f'{source}, not yet opened' if self._reference else 'closed'}>"
        header, conditions = self._view.reader.header, self._view.conditions
        view = f", filtered by {len(conditions)} condition(s)" if conditions else ""
        columns = f", columns {[column.name for column in header.columns]}" if header.columns else ""
        count = f"{header.size:,}"
        if conditions and self._view.reader.snapshot.location:  # counting them would download a column
            count = f"some of {count}"
        elif conditions:
            try:
                count = f"{len(self):,} of {count}"
            except IndexFileError:
                count = f"some of {count}"
        points = f"{count} points, {header.dims}-D {header.dtype}, {header.space}"
        return f"<kdstore.Index {source}: {points}{columns}{view}>"

    # Lifetime

    def preload(self) -> None:
        """Read the whole index into the page cache sequentially, or download all of a remote one.

        Examples
        --------
        >>> kdstore.build("preloaded.h5", [(0, 0)]).preload()
        """
        self._get_view().reader.snapshot.preload()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the index to one file. A view writes only its own points, with their ids.

        Parameters
        ----------
        path : str or path-like
            A local file.
        overwrite : bool
            Whether to replace an existing index.

        Raises
        ------
        FileExistsError
            If `path` exists and `overwrite` is false.

        Examples
        --------
        >>> kdstore.build(None, [(0, 0)]).save("saved.h5")
        """
        from .loader.segment_merger import save_snapshot

        require_local_path(path)
        check_index_suffix(path)
        index_view = self._get_view()
        save_snapshot(
            index_view.reader.snapshot,
            index_view.read_ids() if index_view.conditions else None,
            path,
            overwrite=overwrite,
        )

    def close(self) -> None:
        """Release the files. They are unmapped once running searches and other views have finished.

        Examples
        --------
        >>> kdstore.build("closed.h5", [(0, 0)]).close()
        """
        self._view = self._reference = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        if self._view is None and self._reference:
            return type(self), (self._reference[:2], self._reference[2])
        index_view = self._view or self._open()
        snapshot = index_view.reader.snapshot
        path, build_id = snapshot.location or snapshot.path, snapshot.header.build_id
        if path:
            return type(self), ((path, build_id), index_view.conditions)
        if not index_view.conditions:
            return type(self), (index_view.first_view.segment.arrays, ())
        from .loader.segment_merger import copy_rows

        return type(self), (copy_rows(snapshot, index_view.read_ids()), ())  # only the view's rows
