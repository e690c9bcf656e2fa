"""NetCDF 3 and 4."""

import math
import os
import posixpath
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import netCDF4
import numpy as np

from ..coordinate_columns import format_names
from ..options import ReadOptions
from ..source import Source
from .cf_grid import VariableLookup, open_grid_source
from .cf_variables import Variable
from .members import select_member

_NETCDF_LOCK = threading.RLock()  # the library releases the GIL, but is not thread-safe


def open_netcdf_source(path: str, member: str | None, options: ReadOptions) -> Source:
    """`member` is a group, or a variable with one row per cell."""
    with _open_dataset(path) as file, _NETCDF_LOCK:
        _require_untruncated(file, path)
        group, target_name = _select_group(file, path, member)
        # A group inherits the variables of its ancestors, which often hold its coordinates.
        visible: dict[str, netCDF4.Variable] = {}
        ancestor: netCDF4.Dataset | None = group
        while ancestor is not None:
            visible |= {name: ancestor.variables[name] for name in ancestor.variables if name not in visible}
            ancestor = ancestor.parent
        variable_paths = {name: posixpath.join(visible[name].group().path, name) for name in visible}
        variables = {name: _describe_variable(variable) for name, variable in visible.items()}
        if member is None and group.groups:
            omitted = format_names([child.path for child in group.groups.values()])
            warnings.warn(f"{path}: omitted the groups {omitted}; to read one, pass {path}:/GROUP", stacklevel=1)

    @contextmanager
    def open_lookup() -> Iterator[VariableLookup]:
        with _open_dataset(path) as file:
            yield lambda name: _LockedVariable(file[variable_paths[name]], variables[name])

    return open_grid_source(path, variables, open_lookup, options, target_name)


@contextmanager
def _open_dataset(path: str) -> Iterator[netCDF4.Dataset]:
    with _NETCDF_LOCK:
        try:
            file = netCDF4.Dataset(os.path.abspath(path))  # an absolute path is never taken for a URL
        except OSError as error:
            if (error.errno or 0) > 0:
                raise
            raise ValueError(error.strerror) from None  # the library's error codes are negative
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
    try:
        yield file
    finally:
        with _NETCDF_LOCK:
            file.close()


def _select_group(file: netCDF4.Dataset, path: str, member: str | None) -> tuple[netCDF4.Dataset, str | None]:
    """Return the group that `member` names or is in, and the variable's name if `member` is a variable."""
    groups = [file]
    for group in groups:
        groups.extend(group.groups.values())
    nonempty = {group.path: group for group in groups if group.variables}
    targets: dict[str, tuple[netCDF4.Dataset, str | None]] = {
        posixpath.join(group.path, name): (group, name) for group in groups for name in group.variables
    }
    targets |= {group_path: (group, None) for group_path, group in nonempty.items()}
    if member is None:
        noun, candidates = "group with variables", ["/"] if file.variables else [*nonempty]
    else:
        noun, candidates = "group or variable", [*targets.keys() & {posixpath.join("/", member)}]
    return targets[select_member(path, member, [*nonempty, *file.variables], noun, candidates=candidates)]


def _require_untruncated(file: netCDF4.Dataset, path: str) -> None:
    """The library reads the missing part of a truncated NetCDF 3 file as zeros."""
    if file.data_model.startswith("NETCDF3") and os.path.getsize(path) < _compute_min_file_size(file):
        raise ValueError("the file is truncated; download or copy it again")


def _compute_min_file_size(file: netCDF4.Dataset) -> int:
    """Return the size of a NetCDF 3 file, in which all but the last variable is padded to four bytes."""
    count_bytes = 8 if file.data_model == "NETCDF3_64BIT_DATA" else 4
    offset_bytes = 4 if file.data_model == "NETCDF3_CLASSIC" else 8

    def pad_size(size: int) -> int:
        return size + -size % 4

    def measure_list(sizes: Mapping[str, int]) -> int:
        entry_sizes = (count_bytes + pad_size(len(name.encode())) + size for name, size in sizes.items())
        return 4 + count_bytes + sum(entry_sizes)

    def measure_attributes(owner: netCDF4.Dataset | netCDF4.Variable) -> int:
        sizes = {}
        for name in owner.ncattrs():
            value = owner.getncattr(name, "latin-1")
            value_bytes = len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes
            sizes[name] = 4 + count_bytes + pad_size(value_bytes)
        return measure_list(sizes)

    entry_sizes, fixed_sizes, record_sizes, record_count = {}, [], [], 0
    for name, variable in file.variables.items():
        entry_sizes[name] = (2 + variable.ndim) * count_bytes + 4 + offset_bytes + measure_attributes(variable)
        if variable.ndim and file.dimensions[variable.dimensions[0]].isunlimited():
            record_sizes.append(math.prod(variable.shape[1:]) * variable.dtype.itemsize)
            record_count = variable.shape[0]
        else:
            fixed_sizes.append(math.prod(variable.shape) * variable.dtype.itemsize)
    size = 4 + count_bytes + measure_list(dict.fromkeys(file.dimensions, count_bytes))
    size += measure_attributes(file) + measure_list(entry_sizes) + sum(map(pad_size, fixed_sizes))
    if record_count and len(record_sizes) == 1:  # the records of a single variable are not padded
        return size + record_count * record_sizes[0]
    last_size = record_sizes[-1] if record_count else fixed_sizes[-1] if fixed_sizes else 0
    return size + record_count * sum(map(pad_size, record_sizes)) - -last_size % 4


def _describe_variable(variable: netCDF4.Variable) -> Variable:
    attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
    dims, shape = variable.dimensions, variable.shape
    if variable.dtype is str:
        return Variable(dims, shape, np.dtype(object), attrs, None)
    if isinstance(variable.datatype, netCDF4.VLType):
        return Variable(dims, shape, np.dtype("V1"), attrs, None)
    if variable.dtype == "S1" and len(dims) > 1:  # NetCDF 3 stores characters along the last dimension
        return Variable(dims[:-1], shape[:-1], np.dtype(f"S{shape[-1]}"), attrs, None)
    # All 256 byte values are valid, so a byte has a fill value only if it declares one.
    has_default = "_FillValue" not in attrs and variable.dtype.kind in "iuf" and variable.dtype.itemsize > 1
    fill = variable.dtype.type(netCDF4.default_fillvals[variable.dtype.str[1:]]) if has_default else None
    return Variable(dims, shape, variable.dtype, attrs, fill)


class _LockedVariable:
    def __init__(self, variable: netCDF4.Variable, metadata: Variable) -> None:
        self._variable, self._metadata = variable, metadata

    def __getitem__(self, selection: tuple[slice, ...]) -> np.ndarray:
        with _NETCDF_LOCK:
            values = np.asarray(self._variable[(*selection, ...)])
        if values.ndim == len(self._metadata.dims):
            return values
        return np.ascontiguousarray(values).view(self._metadata.dtype)[..., 0]
