"""HDF5: a dataset, or a group with one dataset per axis, checked for unwritten rows."""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike

from ...inputs.packing import decode_attribute, get_attributes
from ...inputs.sky import disable_downloads
from ...runtime.extras import require_extra
from ...store.file_reader import has_label
from ..astropy_header import parse_astropy_header
from ..coordinate_columns import CoordinateRequest
from ..options import ReadOptions
from ..source import Source
from . import HDF5_SUFFIXES
from .cf_grid import VariableLookup, open_grid_source
from .cf_variables import Variable, find_declared_coordinates, list_coordinate_candidates
from .members import select_member
from .npy import open_array_source

_ASTROPY_HEADER = ".__table_column_meta__"  # ends the name of a dataset that describes another
_SCALE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")
_NO_VARIABLE = "This is a netCDF dimension but not"  # the name of a dimension scale that has no values
_COPY_HINT = "copy its rows into an ordinary dataset"


def open_hdf5_source(path: str, member: str | None, options: ReadOptions) -> Source:
    if has_label(path):
        raise ValueError("the file is a kdstore index, not a file of points; open it, or merge it")
    if Path(path).suffix.lower() not in HDF5_SUFFIXES.split() and _is_netcdf(path):
        from .netcdf import open_netcdf_source

        return open_netcdf_source(path, member, options)
    header = None
    with h5py.File(path, "r") as file:
        selected = _select_object(file, path, member, options.request)
        name = selected.name
        if isinstance(selected, h5py.Group):
            variables = _describe_variables(selected)
            return open_grid_source(path, variables, lambda: _open_group(path, name), options)
        _require_complete(selected)
        attributes = get_attributes(selected)
        if (fill := _get_nonzero_fill(selected)) is not None:
            attributes["unwritten"] = fill
        if selected.dtype.names and (lines := file.get(name + _ASTROPY_HEADER)) is not None:
            header = parse_astropy_header(b"\n".join(lines).decode())
            attributes["units"] = [
                header.columns.get(field_name, {}).get("unit", "") for field_name in selected.dtype.names
            ]
    source = open_array_source(path, lambda: _open_object(path, name), options, attributes)
    sky_names = source.coordinate_names if source.coordinates.space == "radec" else []
    if header and header.find_unapplied(source.header, sky_names):
        return _read_astropy_table(path, name, options)
    return source


def _is_netcdf(path: str) -> bool:
    """Return whether the NetCDF library wrote the file. Before 4.4.1 it marked only the dimensions."""
    with h5py.File(path, "r") as file:
        members = (file.get(name) for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink))
        return "_NCProperties" in file.attrs or any("_Netcdf4Dimid" in member.attrs for member in members)


def _read_astropy_table(path: str, dataset_name: str, options: ReadOptions) -> Source:
    with require_extra("astro", "reading the frames and masks of an astropy table"):
        from astropy.table import Table
    from .astropy_table import open_astropy_source

    with h5py.File(path, "r") as file, disable_downloads():
        return open_astropy_source(Table.read(file, path=dataset_name, format="hdf5"), options, path)


@contextmanager
def _open_object(path: str, name: str) -> Iterator[h5py.HLObject]:
    with h5py.File(path, "r") as file:
        yield file[name]


@contextmanager
def _open_group(path: str, name: str) -> Iterator[VariableLookup]:
    def get_complete_dataset(key: str) -> h5py.Dataset:
        _require_complete(dataset := group[key])
        return dataset

    with _open_object(path, name) as group:
        yield get_complete_dataset


def _select_object(
    file: h5py.File, path: str, member: str | None, request: CoordinateRequest
) -> h5py.Dataset | h5py.Group:
    """Return `member`, or else the only dataset, or else the only group with a dataset per axis."""
    target = file.get(member) if member else None
    if member and target is None and isinstance(link := file.get(member, getlink=True), h5py.ExternalLink):
        raise ValueError(f"{member} is a link to {link.filename}:{link.path}, which is missing or not a dataset")
    if isinstance(target, h5py.Dataset):
        return target
    names: list[str] = []
    file.visit(lambda name: names.append(f"/{name}"))
    datasets = [name for name in names if isinstance(file[name], h5py.Dataset) and not name.endswith(_ASTROPY_HEADER)]
    members: dict[str, list[str]] = {}
    for name in datasets:
        members.setdefault(posixpath.dirname(name), []).append(posixpath.basename(name))
    if target is not None and len(members.get(target.name, ())) > 1:
        return target
    groups = [group for group, header in members.items() if request.is_satisfied_by(header)]
    if not groups and len(datasets) > 1:
        groups = [group for group in members if _has_declared_coordinates(file[group])]
    if not member and len(datasets) > 1 and len(groups) == 1:
        return file[groups[0]]
    return file[select_member(path, member, groups + datasets if len(datasets) > 1 else datasets, "array")]


def _has_declared_coordinates(group: h5py.Group) -> bool:
    variables = _describe_variables(group)
    return bool(find_declared_coordinates(variables, list_coordinate_candidates(variables, None))[0])


def _describe_variables(group: h5py.Group) -> dict[str, Variable]:
    """Name each dimension after its first dimension scale. One without a scale is matched by size."""
    datasets = {
        name: dataset
        for name, dataset in group.items()
        if isinstance(dataset, h5py.Dataset) and dataset.shape is not None and not name.endswith(_ASTROPY_HEADER)
    }
    axes = {
        name: [[scale.name for scale in axis.values()] for axis in dataset.dims] for name, dataset in datasets.items()
    }
    primary_scales = {scale: scales[0] for scales in chain.from_iterable(axes.values()) for scale in scales}
    variables = {}
    for name, dataset in datasets.items():
        if decode_attribute(dataset.attrs.get("NAME", "")).startswith(_NO_VARIABLE):
            continue
        axis_scales = [[dataset.name]] if dataset.name in primary_scales and dataset.ndim == 1 else axes[name]
        dims = tuple(primary_scales[scales[0]] if scales else "" for scales in axis_scales)
        attributes = {key: dataset.attrs[key] for key in dataset.attrs if key not in _SCALE_ATTRIBUTES}
        attributes = {key: value for key, value in attributes.items() if not isinstance(value, h5py.Empty)}
        is_supported = dataset.dtype.kind != "O" or h5py.check_string_dtype(dataset.dtype)
        dtype = dataset.dtype if is_supported else np.dtype("V1")
        variables[name] = Variable(dims, dataset.shape, dtype, attributes, _get_nonzero_fill(dataset))
    return variables


def _get_nonzero_fill(dataset: h5py.Dataset) -> ArrayLike | None:
    """Return the fill value of unwritten cells, or None if it is zero, which is also valid data."""
    if dataset.dtype.kind in "iuf" and dataset.fillvalue != 0:
        return dataset.fillvalue
    return None


def _require_complete(dataset: h5py.Dataset, ancestors: tuple[h5py.Dataset, ...] = ()) -> None:
    """HDF5 reads missing data as zeros. `ancestors` are the virtual datasets that refer to `dataset`."""
    if dataset.external:
        raise ValueError(f"{dataset.name} takes its bytes from other files, which are not followed; {_COPY_HINT}")
    if dataset in ancestors:
        raise ValueError(f"{dataset.name} takes its rows from itself; correct its sources")
    if dataset.is_virtual:
        is_complete = _count_mapped_cells(dataset, ancestors) >= dataset.size
    elif dataset.chunks:
        chunk_count = math.prod(-(-length // step) for length, step in zip(dataset.shape, dataset.chunks))
        is_complete = dataset.id.get_num_chunks() >= chunk_count
    else:
        is_complete = not dataset.size or dataset.id.get_storage_size() > 0
    if not is_complete and _get_nonzero_fill(dataset) is None:
        raise ValueError(
            f"part of {dataset.name} was never written and would be read as zeros; write the entire dataset"
        )


def _count_mapped_cells(virtual: h5py.Dataset, ancestors: tuple[h5py.Dataset, ...]) -> int:
    cell_count = 0
    for dataspace, file_name, name, selection in virtual.virtual_sources():
        context = f"{virtual.name} takes rows from {file_name}:{name}"
        if (path := _resolve_source_path(file_name, virtual.file.filename)) is None:
            raise ValueError(f"{context}, which is missing; restore that file")
        with h5py.File(path, "r") as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise ValueError(f"{context}, which is missing; restore that dataset")
            _require_complete(source, (*ancestors, virtual))
            if _is_unlimited(dataspace):  # it grows and shrinks with its source
                cell_count += source.size
                continue
            if selection.get_select_type() == h5py.h5s.SEL_ALL:
                is_in_bounds = source.size >= dataspace.get_select_npoints()
            else:
                is_in_bounds = np.less(selection.get_select_bounds()[1], source.shape).all()
            if not is_in_bounds:
                raise ValueError(f"{context}, which is now too short; restore it")
            virtual_attributes = get_attributes(virtual)
            for key, value in get_attributes(source).items():
                if str(virtual_attributes.get(key)) != str(value):
                    raise ValueError(
                        f"{context}, whose {key} of {value!s} it does not share; name the sources as inputs"
                    )
            cell_count += dataspace.get_select_npoints()
    return cell_count


def _is_unlimited(dataspace: h5py.h5s.SpaceID) -> bool:
    if dataspace.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not dataspace.is_regular_hyperslab():
        return False
    _, _, count, block = dataspace.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (*count, *block)


def _resolve_source_path(name: str, virtual_path: str) -> Path | None:
    """Return the path of a virtual dataset's source file, in HDF5's search order."""
    if name == ".":
        return Path(virtual_path)
    source_path, directory = Path(name), Path(virtual_path).parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(directory)).split(os.pathsep)
    relative_path = source_path.name if source_path.is_absolute() else name
    candidates = [source_path] if source_path.is_absolute() else []
    directories = [*map(Path, filter(None, prefixes)), directory, Path(), Path(virtual_path).resolve().parent]
    candidates += [prefix / relative_path for prefix in directories]
    return next((candidate for candidate in candidates if candidate.is_file()), None)
