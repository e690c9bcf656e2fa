"""Variables on shared dimensions, as NetCDF and HDF5 hold them, flattened to rows in C order."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from ...inputs.axis_names import fold_name, infer_axis
from ...inputs.crs import normalize_crs
from ...spaces import LatLon
from ..coordinate_columns import deduplicate_names, format_names
from ..numpy_source import NumpySource, RecordChunk, prefer_declared_coordinates
from ..options import ReadOptions
from . import cf_variables
from .cf_crs import convert_projected_field, read_grid_mapping
from .cf_variables import Variable

type DimensionSizes = dict[str, int]  # the length of each dimension of a grid, slowest first


class SliceableArray(Protocol):
    def __getitem__(self, selection: tuple[slice, ...], /) -> np.ndarray: ...


type VariableLookup = Callable[[str], SliceableArray]  # the values of an open file's variable


def open_grid_source(
    path: str,
    variables: Mapping[str, Variable],
    open_lookup: Callable[[], AbstractContextManager[VariableLookup]],
    options: ReadOptions,
    target_name: str | None = None,
) -> NumpySource:
    """Return a source with one row per cell of the coordinates' grid, or of variable `target_name`."""
    candidates = cf_variables.list_coordinate_candidates(variables, target_name)
    listed_names = cf_variables.find_listed_coordinates(variables, target_name) if target_name else []
    if _contains_coordinates(variables, [name for name in candidates if name in listed_names], options):
        # A staggered grid has several pairs of coordinates on the same dimensions.
        candidates = [name for name in candidates if name in listed_names or variables[name].dims == (name,)]
    request = prefer_declared_coordinates(
        options.request, candidates, *cf_variables.find_declared_coordinates(variables, candidates)
    )
    header = list(variables) if request.names else candidates
    coordinates = request.select_by_name(header)
    axes = [header[position] for position in coordinates.positions]
    has_named_dims = {name: "" not in variable.dims for name, variable in variables.items()}
    variables = _name_anonymous_dims(variables, axes)
    sizes = _find_grid_sizes(variables, axes, target_name)
    varying_dims = {dim for dim, size in sizes.items() if size != 1}
    metadata_names = cf_variables.find_metadata_variables(variables)

    def is_column(name: str, variable: Variable) -> bool:
        if target_name and variable.dims == (name,) and name in sizes:  # such as the time of each row
            return True
        dims = {*variable.varying_dims}
        if len(dims) < len(variable.varying_dims) or not dims <= varying_dims:
            return False
        if dims == varying_dims:
            return bool(variable.dims) or not variables[axes[0]].dims  # a scalar describes the entire grid
        # The variable is broadcast along its missing dimensions, as a station's name is for each time.
        is_storable = variable.dtype.kind != "V" and name not in metadata_names
        return has_named_dims[name] and is_storable and (bool(dims) or name in listed_names)

    column_names = [name for name, variable in variables.items() if name in axes or is_column(name, variable)]
    _warn_omitted_variables(path, [name for name in variables if name not in {*column_names, *metadata_names}])

    def iter_chunks(keys: Sequence[str], chunk_rows: int) -> Iterator[RecordChunk]:
        with open_lookup() as lookup:
            arrays = {key: lookup(key) for key in keys}
            for slab in _iterate_hyperslabs(sizes, chunk_rows):
                yield {key: _read_flattened(arrays[key], variables[key], slab) for key in keys}

    fields = {name: cf_variables.make_field(name, variables[name]) for name in column_names}
    crs = read_grid_mapping(variables, column_names, axes, coordinates.space)
    if crs and coordinates.space == "euclidean":
        fields |= {name: convert_projected_field(fields[name], crs) for name in axes}
    elif crs and crs.is_derived:  # the stream turns them into true latitudes and longitudes
        latlon_names = deduplicate_names(["lat", "lon"], map(fold_name, column_names))
        coordinates = coordinates._replace(names=tuple(latlon_names))
    coordinates = coordinates._replace(positions=tuple(map(column_names.index, axes)))
    source = NumpySource(path, fields, coordinates, iter_chunks)
    source.crs = normalize_crs(crs)
    return source


def _contains_coordinates(variables: Mapping[str, Variable], names: Sequence[str], options: ReadOptions) -> bool:
    """Return whether `names` include a pair of coordinates, by their attributes or by their names."""
    has_latlon_names = {*LatLon.axes} <= {*map(infer_axis, names)}
    return (
        has_latlon_names
        or bool(cf_variables.find_declared_coordinates(variables, names)[0])
        or options.request.is_satisfied_by(names)
    )


def _warn_omitted_variables(path: str, omitted: Sequence[str]) -> None:
    if omitted:
        warnings.warn(
            f"{path}: omitted the variables {format_names(omitted)}, which have no value for each point. To "
            f"get a row for each cell of a NetCDF variable with more dimensions, read {path}:NAME",
            stacklevel=1,
        )


def _name_anonymous_dims(variables: Mapping[str, Variable], axes: Sequence[str]) -> Mapping[str, Variable]:
    """Name each anonymous HDF5 dimension by its size, where the size identifies it."""
    dims_by_size: dict[int, list[str]] = {}
    for name in axes:
        for dim, size in zip(variables[name].dims, variables[name].shape):
            if dim and dim not in dims_by_size.setdefault(size, []):
                dims_by_size[size].append(dim)

    def resolve_dims(variable: Variable) -> tuple[str, ...]:
        dims = []
        for axis, (dim, size) in enumerate(zip(variable.dims, variable.shape)):
            occurrence, named_dims = variable.shape[:axis].count(size), dims_by_size.get(size, [])
            is_unambiguous = len(named_dims) == variable.shape.count(size)
            dims.append(dim or (named_dims[occurrence] if is_unambiguous else f"{size} #{occurrence}"))
        return tuple(dims)

    shapes = [variables[name].shape for name in axes]
    if any("" in variables[name].dims for name in axes) and all(len(shape) == 1 for shape in shapes):
        lengths = [shape[0] for shape in shapes]
        is_grid = len(axes) > 1 and sorted(lengths) in (sorted(variable.shape) for variable in variables.values())
        if len({*lengths}) != (len(lengths) if is_grid else 1):
            raise ValueError(
                f"{format_names(axes)} have the lengths {lengths}, so it is ambiguous whether they list "
                "points or span a grid; give them equal lengths, or attach them as dimension scales"
            )
    return {name: variable._replace(dims=resolve_dims(variable)) for name, variable in variables.items()}


def _find_grid_sizes(variables: Mapping[str, Variable], axes: Sequence[str], target_name: str | None) -> DimensionSizes:
    """Return the coordinates' dimensions, in the order of a variable that has them all, if any."""
    sizes = {dim: size for name in axes for dim, size in zip(variables[name].dims, variables[name].shape)}
    varying_dims = {dim for dim, size in sizes.items() if size != 1}
    candidates = (*(variables[name] for name in axes), *variables.values())
    templates = [variable for variable in candidates if varying_dims <= {*variable.dims}]
    if target_name:
        if not varying_dims <= {*variables[target_name].dims}:
            raise ValueError(f"{target_name!r} does not lie on the dimensions of {format_names(axes)}")
        return _get_dimension_sizes(variables[target_name])
    if templates:
        template = min(templates, key=lambda variable: {*variable.varying_dims} != varying_dims)
        return {dim: size for dim, size in _get_dimension_sizes(template).items() if dim in varying_dims}
    if any(len(variables[name].varying_dims) > 1 for name in axes):
        shapes = ", ".join(str(variables[name].shape) for name in axes)
        raise ValueError(f"{format_names(axes)} have the shapes {shapes}, which do not make one grid")
    return sizes


def _get_dimension_sizes(variable: Variable) -> DimensionSizes:
    return dict(zip(variable.dims, variable.shape))


def _iterate_hyperslabs(sizes: DimensionSizes, chunk_rows: int) -> Iterator[dict[str, slice]]:
    """Yield consecutive hyperslabs of at most `chunk_rows` cells, in C order."""
    shape = tuple(sizes.values())
    if 0 in shape:
        return
    if not shape:
        yield {}
        return
    split_axis = next(index for index in range(len(shape)) if math.prod(shape[index + 1 :]) <= chunk_rows)
    step = chunk_rows // math.prod(shape[split_axis + 1 :])
    for outer in np.ndindex(shape[:split_axis]):
        for start in range(0, shape[split_axis], step):
            bounds = [(index, index + 1) for index in outer] + [(start, min(start + step, shape[split_axis]))]
            bounds += [(0, size) for size in shape[split_axis + 1 :]]
            yield {dim: slice(*limits) for dim, limits in zip(sizes, bounds)}


def _read_flattened(array: SliceableArray, variable: Variable, slab: Mapping[str, slice]) -> np.ndarray:
    """Return one value per cell of `slab`, broadcast along the dimensions that `variable` lacks."""
    values = np.asarray(array[tuple(slab.get(dim, slice(None)) for dim in variable.dims)])
    variable_dims = [dim for dim in variable.dims if dim in slab]
    values = values.reshape([slab[dim].stop - slab[dim].start for dim in variable_dims])
    values = values.transpose([variable_dims.index(dim) for dim in slab if dim in variable_dims])
    values = np.expand_dims(values, tuple(axis for axis, dim in enumerate(slab) if dim not in variable_dims))
    return np.broadcast_to(values, [bounds.stop - bounds.start for bounds in slab.values()]).reshape(-1)
