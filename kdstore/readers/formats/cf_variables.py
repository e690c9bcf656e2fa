"""A variable's role, packing and calendar under the CF conventions."""

import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...inputs.packing import decode_attribute, get_attributes, get_unit_attribute, parse_packing
from ..numpy_source import Field, make_unsupported_field
from .cf_time import make_time_field

# In order of preference, a space with the standard name of each axis, and the units that also mark it.
_AXIS_ATTRIBUTES = [
    ("latlon", ("latitude", "degrees?_?n(orth)?"), ("longitude", "degrees?_?e(ast)?")),
    ("latlon", ("grid_latitude", None), ("grid_longitude", None)),
    ("euclidean", ("projection_x_coordinate", None), ("projection_y_coordinate", None)),
    ("euclidean", ("projection_x_angular_coordinate", None), ("projection_y_angular_coordinate", None)),
]


class Variable(NamedTuple):
    dims: tuple[str, ...]  # "" for an anonymous dimension
    shape: tuple[int, ...]
    dtype: np.dtype
    attrs: Mapping[str, ArrayLike]
    default_fill: ArrayLike | None  # the library's value for a cell that was never written

    @property
    def varying_dims(self) -> list[str]:
        """The dimensions whose size is not 1."""
        return [dim for dim, size in zip(self.dims, self.shape) if size != 1]

    def get_text_attribute(self, attribute: str) -> str:
        return " ".join(map(decode_attribute, np.ravel(self.attrs.get(attribute, ""))))


def list_coordinate_candidates(variables: Mapping[str, Variable], target_name: str | None) -> list[str]:
    """Return the possible coordinates: neither cell bounds nor variables of another grid."""
    bounds_names = {variable.get_text_attribute("bounds") for variable in variables.values()}
    names = [name for name in variables if name not in bounds_names]
    if target_name is None:
        return names
    return [name for name in names if {*variables[name].varying_dims} <= {*variables[target_name].dims}]


def find_listed_coordinates(variables: Mapping[str, Variable], target_name: str) -> list[str]:
    """Return the variables that the `coordinates` attribute of `target_name` lists."""
    return [name for name in variables[target_name].get_text_attribute("coordinates").split() if name in variables]


def find_metadata_variables(variables: Mapping[str, Variable]) -> set[str]:
    """Return the variables that describe others: cell bounds and grid mappings."""
    attributes = ("bounds", "climatology", "grid_mapping")
    names = {
        word.rstrip(":")
        for variable in variables.values()
        for key in attributes
        for word in variable.get_text_attribute(key).split()
    }
    return names | {name for name, variable in variables.items() if "grid_mapping_name" in variable.attrs}


def find_declared_coordinates(variables: Mapping[str, Variable], names: Sequence[str]) -> tuple[list[str], str]:
    """Return the unique pair in `names` whose attributes declare coordinates, if any, and its space."""
    for space, *axis_attributes in _AXIS_ATTRIBUTES:
        axes = [
            [name for name in names if _has_axis_attributes(variables[name], *attributes)]
            for attributes in axis_attributes
        ]
        if all(len(matches) == 1 for matches in axes):
            return [matches[0] for matches in axes], space
        if all(axes):
            break
    return [], "euclidean"


def _has_axis_attributes(variable: Variable, standard_name: str, units: str | None) -> bool:
    if declared_name := variable.get_text_attribute("standard_name"):
        return declared_name == standard_name
    return bool(units and re.fullmatch(units, variable.get_text_attribute("units"), re.IGNORECASE))


def make_field(name: str, variable: Variable) -> Field:
    attributes = get_attributes(SimpleNamespace(attrs=variable.attrs))
    if variable.default_fill is not None:
        attributes["unwritten"] = variable.default_fill
    field = Field(name, variable.dtype, get_unit_attribute(attributes, 0, 1))
    field = field.with_packing(parse_packing(attributes, variable.dtype, name, 0, 1))
    if field.dtype.kind == "V":
        return make_unsupported_field(name)
    if "month_lengths" in variable.attrs:  # a calendar that the file defines itself
        return field
    return make_time_field(field, variable.get_text_attribute("calendar").lower() or "standard")
