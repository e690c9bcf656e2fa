"""Selection of a table's coordinate columns, by the caller's names or by conventional ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ..inputs import axis_names
from ..inputs.axis_names import find_name_matches as find_name_matches
from ..inputs.axis_names import fold_name as fold_name
from ..inputs.axis_names import has_columns
from ..spaces import SPACES, SPHERES, Euclidean, LatLon, RaDec

if TYPE_CHECKING:
    from ..inputs.converter import IndexDescription
    from ..inputs.crs import Frame

# For each space, the conventional column names of each axis, in order of preference.
AXIS_SPELLINGS = {name: tuple(axis.column_names for axis in space.axes) for name, space in SPACES.items()}
_PARAMETER_HINTS = {Euclidean.name: "`coords=`", LatLon.name: "`lat=, lon=`", RaDec.name: "`ra=, dec=`"}
_MAX_LISTED_NAMES = 40


def get_axis_names(index: IndexDescription) -> list[str]:
    """Return the names of an index's coordinates in results: the stored ones, or the space's defaults."""
    return list(index.names or axis_names.get_default_axis_names(index.space, index.ndim))


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED_NAMES]) or "none"
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def find_column(name: str, header: Sequence[str]) -> int:
    indices = find_name_matches(name, header)
    if len(indices) == 1:
        return indices[0]
    if indices:
        raise ValueError(f"{len(indices)} columns are called {name!r}; rename all but one")
    import difflib

    spellings = {fold_name(column): column for column in header}
    closest = difflib.get_close_matches(fold_name(name), spellings, n=1)
    suggestion = f" Did you mean {spellings[closest[0]]!r}?" if closest else ""
    raise ValueError(f"no column is called {name!r}.{suggestion} The columns are: {format_names(header)}")


def make_positional_name(position: int) -> str:
    return f"column{position + 1}"


def deduplicate_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return `names`, with a numeric suffix on each that repeats an earlier or a reserved one."""
    used = set(reserved)
    unavailable = used | set(names)
    result = []
    for name in names:
        unique_name, suffix = name, 1
        while unique_name in used or (suffix > 1 and unique_name in unavailable):
            suffix += 1
            unique_name = f"{name}_{suffix}"
        used.add(unique_name)
        result.append(unique_name)
    return result


class Coordinates(NamedTuple):
    """Which of a table's columns are its coordinates."""

    positions: tuple[int, ...]
    space: str
    names: tuple[str, ...] | None  # None if the file does not name its columns


@dataclass(frozen=True)
class CoordinateRequest:
    """The caller's choice of coordinates. `names` and `space` are detected if they are None."""

    names: tuple[str, ...] | None
    space: str | None
    # These describe the index for which the points are read, if there is one.
    defaults: tuple[str, ...]  # its names
    default_space: str | None = None
    has_crs: bool = True

    def with_index_defaults(self, frame: Frame) -> CoordinateRequest:
        names = tuple(frame.names or ())
        return replace(self, defaults=names, default_space=frame.space, has_crs=frame.crs is not None)

    def prefers_columns(self, header: Sequence[str]) -> bool:
        """Whether the coordinates are in `header`, although the table has a geometry too."""
        if self.names is not None:
            return self.is_satisfied_by(header)
        return axis_names.prefers_columns(header, self.defaults, has_crs=self.has_crs)

    def choose_geometry_space(self, is_geographic: bool, crs: str | None) -> str:
        if is_geographic:
            will_be_projected = self.default_space == Euclidean.name and self.has_crs
            return self.space or (Euclidean.name if will_be_projected else LatLon.name)
        return self.space or (self.default_space if crs is None else None) or Euclidean.name

    def select_geometry_axes(
        self, header: Sequence[str], axes: Sequence[str], crs: str | None, is_geographic: bool
    ) -> tuple[Coordinates, str | None]:
        """Return the coordinates, and `crs` if it describes them. `axes` name a geometry's x, y and any z."""
        from ..inputs.crs import is_geocentric

        def order_axes(space: str) -> tuple[str, ...]:
            return (axes[1], axes[0]) if space == LatLon.name else tuple(axes)

        if self.names is not None:
            coordinates = self.select_by_name(header)
            names = coordinates.names or ()
            is_described = len(names) > 1 and names == order_axes(coordinates.space)[: len(names)]
            return coordinates, crs if is_described else None
        space = self.choose_geometry_space(is_geographic, crs)
        expected_dims = len(self.defaults) or (2 if is_geographic else 3)
        is_planar = space in SPHERES or (expected_dims == 2 and not is_geocentric(crs))
        names = order_axes(space)[: 2 if is_planar else None]
        return _validate_coordinates(Coordinates(tuple(map(header.index, names)), space, names)), crs

    def is_satisfied_by(self, header: Sequence[str]) -> bool:
        if self.names is not None:
            return all(find_name_matches(name, header) for name in self.names)
        return has_columns(header, self.defaults) or bool(axis_names.detect_axes(header, self._candidate_spaces))

    def select_by_name(self, header: Sequence[str]) -> Coordinates:
        space = self._fallback_space
        if self.names is not None or has_columns(header, self.defaults):
            positions = tuple(find_column(name, header) for name in self.names or self.defaults)
        elif detected := axis_names.detect_axes(header, self._candidate_spaces):
            space, candidates = detected
            for indices in candidates:
                if len(indices) > 1:
                    names = format_names([header[index] for index in indices])
                    raise ValueError(f"{names} could each be the same coordinate. {self._format_hint()}")
            positions = tuple(indices[0] for indices in candidates)
        elif pairs := axis_names.find_angle_pairs(header, self._candidate_spaces):
            choices = " or ".join(format_names([header[index] for index in pair]) for _, pair in pairs)
            raise ValueError(f"the coordinates could be {choices}. {self._format_hint()}")
        else:
            expected = f" (expected {format_names(self.defaults)})" if self.defaults else ""
            raise ValueError(
                f"cannot tell which columns are the coordinates{expected}. {self._format_hint()} "
                f"The columns are: {format_names(header)}"
            )
        return _validate_coordinates(Coordinates(positions, space, tuple(header[index] for index in positions)))

    def select_by_position(self, column_count: int, max_dims: int | None = None) -> Coordinates:
        """Select among unnamed columns: the requested ones, or else the first `max_dims`."""
        if self.names is None:
            positions = tuple(range(min(column_count, max_dims or column_count)))
        else:
            header = [make_positional_name(position) for position in range(column_count)]
            positions = tuple(find_column(name, header) for name in self.names)
        return _validate_coordinates(Coordinates(positions, self._fallback_space, None))

    @property
    def _fallback_space(self) -> str:
        return self.space or self.default_space or Euclidean.name

    @property
    def _candidate_spaces(self) -> list[str]:
        """Includes latlon for any index with a reference system, into which the angles can be projected."""
        if self.space or not self.default_space:
            return [self.space] if self.space else [*SPACES]
        return [*dict.fromkeys([self.default_space, *[LatLon.name] * self.has_crs])]

    def _format_hint(self) -> str:
        space = self.space or self.default_space
        return f"Name them with {_PARAMETER_HINTS[space] if space else ' or '.join(_PARAMETER_HINTS.values())}."


def _validate_coordinates(coordinates: Coordinates) -> Coordinates:
    positions, space, names = coordinates
    if len(set(positions)) < len(positions):
        raise ValueError("one column is named as two coordinates; each coordinate needs a separate column")
    if space in SPHERES:
        if len(positions) != 2:
            raise ValueError(f"the {space} space has 2 coordinates, not {len(positions)}; name two in `coords=`")
        axis_names.reject_swapped_angles(names or (), SPHERES[space], "points")
    return coordinates
