"""The rules by which column names are matched to each other and to axes.

A table is matched to an index's names by spelling, and then by meaning. Names that match in neither way
are rejected. Columns are taken in order only where one side has no names, or default labels.
"""

import re
import unicodedata
from collections.abc import Sequence

from ..spaces import SPACES, SPHERES, Axis, Euclidean, LatLon, RaDec, Space
from .units import split_heading

_AXES = {word: axis for space in SPACES.values() for axis in space.axes for word in axis.column_names}
# Includes words that identify an axis, but are too rare or vague to select a column from among many.
_SYNONYMS = _AXES | {
    word: axis
    for axis, words in (
        (LatLon.axes[0], "lats latitudes glat elat"),
        (LatLon.axes[1], "lons longitudes glon elon"),
        (RaDec.axes[0], "ascension raj radeg"),
        (RaDec.axes[1], "de decl declination dej decj dedeg decdeg"),
        (Euclidean.axes[0], "east easting"),
        (Euclidean.axes[1], "north northing"),
    )
    for word in words.split()
}

# The labels that pandas, Polars, NumPy, DuckDB, Spark, R, astropy and kdstore give to unnamed columns.
_DEFAULT_LABEL = r"(column|col|field|unnamed:|f|v|_c|_)?[ _]?[0-9]+"
_DEGREE_WORDS = {"deg", "degree", "degrees", "dd", "decimal"}
# Beside an axis's name, these denote an uncertainty or a motion, which is never a position.
_DERIVED_QUANTITY = (
    "err(or)?s?|unc(ert(ainty)?)?|sig(ma)?|std(dev)?|sd|var(iance)?|rms|acc(uracy)?|prec(ision)?"
    "|pm|vel(ocity)?|speed|rate|delta|diff"
)
# These may denote something other than a position in degrees, on the Earth or in ICRS.
_OTHER_QUANTITY = (
    f"{_DERIVED_QUANTITY}|e|d|u|off(set)?|span|range|res(olution)?|step|size|bin|idx|index"
    "|ref|dir|sign|flag|sin|cos|min(utes)?|max|sec(onds)?"
    "|rad(ians?)?|h|hrs?|hours?|hms|dms|dm|arcmin|arcsec|mas|grad|gon|m|km"
    "|gal(actic)?|ecl(iptic)?|glat|glon|elat|elon|mag(netic)?|rot(ated)?|fk|b|1[89][0-9][0-9]"
)


def fold_name(name: str) -> str:
    """Return the form in which two spellings of one name are equal."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def find_name_matches(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns called `name`. An exact match outranks one in another case."""
    exact = [index for index, column in enumerate(header) if column == name]
    folded = fold_name(name)
    return exact or [index for index, column in enumerate(header) if fold_name(column) == folded]


def has_columns(header: Sequence[str], names: Sequence[str] | None) -> bool:
    """Whether `names` is not empty, and `header` has each of them."""
    return bool(names) and all(find_name_matches(name, header) for name in names or ())


def prefers_columns(header: Sequence[str], names: Sequence[str] | None, *, has_crs: bool) -> bool:
    """Whether an index with `names` takes its coordinates from a table's columns, and not its geometry."""
    return has_columns(header, names) and not (has_crs and all(map(infer_axis, names or ())))


def get_default_axis_names(space: str, dims: int) -> tuple[str, ...]:
    if dims > len(axes := SPACES[space].axes):
        return tuple(f"x{axis + 1}" for axis in range(dims))
    return tuple(axis.column_names[0] for axis in axes[:dims])


def infer_axis(name: str) -> Axis | None:
    """Return the axis that a name such as "lon_deg" or "RAJ2000" refers to, if there is exactly one."""
    words = [word for word in _split_words(name) if not word.isdigit()]
    if "de" in words[1:]:  # as in "point_de_vue", and unlike "DE_ICRS"
        words.remove("de")
    axes = {_SYNONYMS[word] for word in words if word in _SYNONYMS}
    axes = axes - set(Euclidean.axes) or axes  # a merge of two DataFrames leaves names such as "lat_x"
    return axes.pop() if len(axes) == 1 else None


def detect_axes(header: Sequence[str], spaces: Sequence[str]) -> tuple[str, list[list[int]]] | None:
    """Return a space, and the candidate columns for each of its axes.

    The space is the first whose axes have conventional names, or else that of the only pair of angles.
    """
    folded = [fold_name(column) for column in header]
    for space in spaces:
        candidates = [
            [index for index, name in enumerate(folded) if name in axis.column_names] for axis in SPACES[space].axes
        ]
        if candidates[0] and candidates[1]:
            return space, [indices for indices in candidates if indices]
    pairs = find_angle_pairs(header, spaces)
    return (pairs[0][0], [[index] for index in pairs[0][1]]) if len(pairs) == 1 else None


def find_angle_pairs(header: Sequence[str], spaces: Sequence[str]) -> list[tuple[str, tuple[int, int]]]:
    """Find columns such as "stop_lat" and "stop_lon", whose names differ only in a sphere's two axes."""
    stems: dict[Axis, dict[tuple[str, ...], list[int]]] = {}
    for index, name in enumerate(header):
        axis, words = infer_axis(name), _split_words(name)
        if axis and not any(re.fullmatch(_OTHER_QUANTITY, word) for word in words):
            stem = tuple(word for word in words if _SYNONYMS.get(word) != axis and word not in _DEGREE_WORDS)
            stems.setdefault(axis, {}).setdefault(stem, []).append(index)
    pairs = []
    for space in spaces:
        if space in SPHERES:
            first, second = (stems.get(axis, {}) for axis in SPHERES[space].axes)
            for stem, indices in first.items():  # two candidates suffice to report an ambiguity
                pairs += [(space, (left, right)) for left in indices[:2] for right in second.get(stem, [])[:2]]
    return pairs


def find_unique_pair(header: Sequence[str], sphere: str) -> list[int] | None:
    """Return the two columns that hold a sphere's angles, or None if they are absent or ambiguous."""
    detected = detect_axes(header, [sphere])
    is_unique = detected and all(len(indices) == 1 for indices in detected[1])
    return [indices[0] for indices in detected[1]] if detected and is_unique else None


def match_columns(header: Sequence[str], names: Sequence[str] | None, space: Space, argument_name: str) -> list[int]:
    """Return the column in `header` for each axis of an index whose coordinates have `names`."""
    if list(header) == list(names or ()):
        return list(range(len(header)))
    if names:
        by_folded_name: dict[str, list[int]] = {}
        for index, column in enumerate(header):
            by_folded_name.setdefault(fold_name(column), []).append(index)
        matches = []
        for name in names:
            candidates = by_folded_name.get(fold_name(name), [])
            best = find_name_matches(name, [header[index] for index in candidates])
            matches.append([candidates[index] for index in best] or _find_synonyms(name, header, names))
        order = [indices[0] for indices in matches if len(indices) == 1]
        if len(set(order)) == len(names):
            return order
    if len(header) != space.dims:
        if space.is_sphere and (pair := find_unique_pair(header, space.name)):
            return pair
        expected = f"the coordinates {list(names)}" if names else f"{space.dims} coordinates"
        raise ValueError(
            f"the {argument_name} have the columns {list(header)}, but the index has {expected}; select those"
        )
    reject_swapped_angles(header, space, argument_name)
    require_same_order(names, header, argument_name)
    return list(range(len(header)))


def are_unnamed(names: Sequence[str] | None) -> bool:
    """Whether there are no names, or only default labels such as "0" and "column1"."""
    return all(re.fullmatch(_DEFAULT_LABEL, fold_name(name)) for name in names or ())


def require_matching_names(
    expected: Sequence[str] | None, actual: Sequence[str] | None, axes: Sequence[Axis], argument_name: str
) -> None:
    """Raise ValueError unless each name in `actual` matches the one at its position, by spelling or meaning.

    `axes` are the index's axes where a sphere or a reference system fixes them, and otherwise empty.
    """
    if not actual or list(actual) == list(expected or ()) or are_unnamed(actual):
        return
    require_same_order(expected, actual, argument_name)
    if not expected or are_unnamed(expected):
        expected = [axis.column_names[0] for axis in axes[: len(actual)]]
    directions: Sequence[str | None] = [axis.direction for axis in axes] or _infer_directions(expected)
    for name, column, direction in zip(expected, actual, directions):
        if fold_name(name) == fold_name(column) or _differ_only_in_unit(name, column):
            continue
        has_same_axis = direction and [direction] == _infer_directions([column]) and directions.count(direction) == 1
        if not has_same_axis or (_is_derived_quantity(column) and not _is_derived_quantity(name)):
            raise ValueError(
                f"the {argument_name} have the coordinates {list(actual)}, but the index has "
                f"{list(expected)}, and {column!r} matches none of those by spelling or meaning. Rename the "
                "columns, or state their order: pass an array, or select them with `coords=` when reading"
            )


def reject_swapped_angles(names: Sequence[str], space: Space | type[Space], argument_name: str) -> None:
    if space.is_sphere and _is_permuted([axis.direction for axis in space.axes], _infer_directions(names)):
        first, second = (axis.title for axis in space.axes)
        raise ValueError(
            f"the columns {list(names)} of the {argument_name} look swapped: `space={space.name!r}` takes "
            f"{first}, then {second}. Select them as {list(names)[::-1]}, or rename them"
        )


def require_same_order(expected: Sequence[str] | None, actual: Sequence[str] | None, argument_name: str) -> None:
    """Raise ValueError if the names show that pairing the coordinates by position would permute them."""
    if not expected or not actual or list(expected) == list(actual):
        return
    is_permuted = any(_is_permuted([*map(fold, expected)], [*map(fold, actual)]) for fold in (fold_name, _fold_stem))
    if is_permuted or _is_permuted(_infer_directions(expected), _infer_directions(actual)):
        raise ValueError(
            f"the {argument_name} have the axis order {list(actual)}, but the index has {list(expected)}; "
            "reorder them, or rename them if the order is right"
        )


def reject_spherical_names(names: Sequence[str] | None) -> None:
    """Raise ValueError if `names` are a sphere's angles, alone or with a height, so need a stated space."""
    if not names or len(names) > 3:
        return
    for sphere in SPHERES.values():
        if set(sphere.axes) <= set(map(infer_axis, names)):
            first, second = (axis.title for axis in sphere.axes)
            raise ValueError(
                f"the coordinates {list(names)} look like {first} and {second}. Pass `space={sphere.name!r}` "
                f"with those two for distances in {sphere.unit}, or `space='euclidean'` for planar distances"
            )


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name)]


def _is_derived_quantity(name: str) -> bool:
    """VizieR's prefix "e_" denotes an error, whereas a later "E" denotes east."""
    return name.startswith("e_") or any(re.fullmatch(_DERIVED_QUANTITY, word) for word in _split_words(name))


def _find_synonyms(name: str, header: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the columns that mean what `name` does. With extra columns, only conventional names count."""
    if (axis := infer_axis(name)) is None:
        return [index for index, column in enumerate(header) if _differ_only_in_unit(name, column)]
    get_axis = infer_axis if len(header) == len(names) else lambda column: _AXES.get(fold_name(column))
    return [index for index, column in enumerate(header) if get_axis(column) == axis]


def _differ_only_in_unit(left: str, right: str) -> bool:
    (left_stem, left_unit), (right_stem, right_unit) = split_heading(left), split_heading(right)
    return bool(left_unit and right_unit) and fold_name(left_stem) == fold_name(right_stem)


def _fold_stem(name: str) -> str:
    return fold_name(split_heading(name)[0])


def _infer_directions(names: Sequence[str]) -> list[str | None]:
    return [axis.direction if axis else None for axis in map(infer_axis, names)]


def _is_permuted(expected: Sequence[str | None], actual: Sequence[str | None]) -> bool:
    """Whether an item of `expected` occurs in `actual`, but not at the same index."""
    present = set(actual) - {None}
    return any(item != other and item in present for item, other in zip(expected, actual))
