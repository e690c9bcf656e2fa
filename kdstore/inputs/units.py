"""The unit that an array declares, and conversion between units."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import numpy as np

from ..spaces import UnitScale
from ..store.layout import Array
from .packing import get_attributes, unpack_array

# Patterns for the unit names in files. astropy, pint and unyt convert any other unit themselves.
_SPELLINGS = {
    "mm|millimet(er|re)s?": UnitScale(meters=1e-3),
    "cm|centimet(er|re)s?": UnitScale(meters=1e-2),
    "ft|(international[ _])?f(oo|ee)t": UnitScale(meters=0.3048),
    "yd|yards?": UnitScale(meters=0.9144),
    "(us[ _-]?)?survey[ _-]?f(oo|ee)t|foot_us|ft[ _-]?us|us[ _-]?ft": UnitScale(meters=1200 / 3937),
    "m|met(er|re)s?": UnitScale(meters=1.0),
    "kms?|kilomet(er|re)s?": UnitScale(meters=1e3),
    "mi|miles?": UnitScale(meters=1609.344),
    "nmi|nautical[ _]miles?": UnitScale(meters=1852.0),
    "mas|milliarcseconds?": UnitScale(arcseconds=1e-3),
    "arc[ _-]?sec(ond)?s?": UnitScale(arcseconds=1.0),
    "arc[ _-]?min(ute)?s?": UnitScale(arcseconds=60.0),
    "grad|gon": UnitScale(arcseconds=3240.0),
    "°|((decimal|arc)[ _]?)?deg(ree)?s?([ _]?(north|east|n|e))?": UnitScale(arcseconds=3600.0),
    "hourangle": UnitScale(arcseconds=54_000.0),
    "microrad(ian)?s?|urad|µrad": UnitScale(arcseconds=0.648 / math.pi),
    "millirad(ian)?s?": UnitScale(arcseconds=648 / math.pi),
    "rad(ian)?s?": UnitScale(arcseconds=648_000 / math.pi),
}
_NO_UNIT = ("", "1", "dimensionless", "None")
# A suffix is a unit only in these spellings: "_h", "_mi" or "_grad" often mean something else.
_HEADING_AND_UNIT = (
    r"(.+?)\s*(?:[(\[]([^()\[\]]+)[)\]]|/ ?(\w+)"
    r"|[_ ]([mck]?m|ft|feet|miles|(?:kilo)?met(?:er|re)s|deg(?:rees)?|rad(?:ians)?|arcsec|arcmin))"
)
_RARE_LENGTHS = ("nm", "um", "µm", "au", "pc", "kpc", "mpc")
_NUMBER_AND_UNIT = r"\s*((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(.*?)\s*"

type UnitConverter = Callable[[Array, object, str], Array]  # of (values, their unit, the argument's name)


def get_unit(value: Any) -> Any:
    """Return the unit of an array or a number, as text or as its library's object, or None."""
    if hasattr(value, "iloc"):  # on a pandas object, `.unit` could be a column or a row label
        unit = getattr(getattr(value, "dtype", None), "units", None)
    else:
        quantity = value.data if hasattr(type(value), "coords") else value  # xarray can wrap a quantity
        unit = getattr(quantity, "unit", None)
        unit = getattr(quantity, "units", None) if unit is None else unit
    if unit is None:
        attributes = get_attributes(value)
        unit = attributes.get("units", attributes.get("unit"))
    if isinstance(unit, Mapping):  # a DataFrame's attribute, which pandas propagates to each column
        unit = unit.get(getattr(value, "name", None))
    return normalize_unit(unit)


def is_dataset(value: object) -> bool:
    """Whether `value` is an HDF5 or Zarr dataset, whose unit the caller cannot remove."""
    return hasattr(type(value), "chunks") and not hasattr(value, "coords")


def normalize_unit(unit: Any) -> Any:
    """Return `unit` with bytes decoded, or None if it is blank or dimensionless."""
    unit = unit.decode() if isinstance(unit, bytes) else unit
    return None if str(unit).strip() in _NO_UNIT else unit


def identify_unit(text: str) -> UnitScale | str | None:
    """Return a value that is equal for all spellings of a known angle or length, and None for other text."""
    if any(scale := parse_unit(text)):
        return scale
    return text.lower() if text.lower() in _RARE_LENGTHS else None


def split_heading(name: str) -> tuple[str, str | None]:
    """Split a name such as "x [km]" or "x_km" into its stem and its unit, if that is an angle or a length."""
    if match := re.fullmatch(_HEADING_AND_UNIT, name.strip()):
        unit = str(match[match.lastindex or 0]).strip()
        if identify_unit(unit):
            return match[1], unit
    return name, None


def get_heading_unit(name: str) -> str | None:
    return split_heading(name)[1]


def parse_distance(text: str, argument_name: str) -> tuple[float, str | None]:
    """Split text such as "5km" or "30 arcsec" into its number and its unit, if it has one."""
    match = re.fullmatch(_NUMBER_AND_UNIT, text)
    if match is None or not re.fullmatch(r"[^\d.,]*", match[2]):
        raise ValueError(f"{text!r} is not a distance; give the {argument_name} as a number, or as in '2.5km'")
    return float(match[1]), (match[2] if match[2].startswith("Mm") else match[2].lower()) or None


def are_equivalent(left: object, right: object) -> bool:
    """Whether two units are known to be the same, however they are spelled."""
    if re.sub(r"\s*/\s*", "/", str(left).strip()) == re.sub(r"\s*/\s*", "/", str(right).strip()):
        return True
    return any(scale := _get_scale(left)) and scale == _get_scale(right)


def convert_to_unit(values: Array, unit: object, target_unit: str | None, argument_name: str) -> Array:
    """Convert `values` from `unit`, which is text or a library's object, to a unit that an index stores."""
    if target_unit is None:
        raise make_unitless_error(unit, argument_name)
    if are_equivalent(unit, target_unit):
        return values
    if any(target_scale := _get_scale(target_unit)):
        return convert_to_scale(values, unit, target_scale, argument_name)
    # Temperatures and magnitudes convert by an offset or a logarithm, and not by a factor.
    factor = _measure_unit(unit, target_unit)
    if not factor or _measure_unit(unit, target_unit, 2.0) != 2 * factor:
        raise ValueError(
            f"the unit of the {argument_name} is '{unit}', which has no known conversion factor to the "
            f"index's unit '{target_unit}'; convert the values to '{target_unit}' first"
        )
    return values if factor == 1 else values.astype(np.float64) * factor


def get_magnitude(value: Any) -> Any:
    """Return the array that xarray or pint wraps."""
    value = value.data if hasattr(type(value), "coords") else value
    return value.magnitude if hasattr(type(value), "magnitude") else value


def strip_metadata(value: Any, attributes: Mapping[str, Any]) -> Array:
    """Return the values without a unit, masked where missing, and unpacked by the CF `attributes`."""
    value = get_magnitude(value)
    missing = getattr(value, "mask", None) if isinstance(value, np.ndarray) else None
    array = np.asarray(getattr(value, "unmasked", value) if missing is not None else value)
    if attributes:
        values, is_fill = unpack_array(array, attributes)
        array = np.asarray(values)
        if is_fill is not None:
            missing = is_fill if missing is None else missing | is_fill
    return np.ma.MaskedArray(array, missing) if missing is not None and missing.any() else array


def make_unitless_error(unit: object, argument_name: str) -> ValueError:
    return ValueError(
        f"the unit of the {argument_name} is '{unit}', but the index has no unit to convert that to; "
        "pass plain numbers in the unit of the indexed values"
    )


def convert_to_scale(values: Array, unit: object, target: UnitScale, argument_name: str) -> Array:
    """Convert floats from `unit` to the length or angle `target`."""
    if not any(target):
        raise make_unitless_error(unit, argument_name)
    for source_size, target_size in zip(_get_scale(unit), target):
        if source_size == target_size and target_size:
            return values
        if source_size and target_size:
            # Dividing by 1000 is exact where multiplying by 0.001 is not.
            doubles, ratio = values.astype(np.float64), target_size / source_size
            factor = source_size / target_size
            result = np.asarray(doubles / ratio if ratio.is_integer() else doubles * factor)
            if target_size == 3600:  # a pole in radians can round to just beyond 90 degrees
                excess = np.abs(result) - 90
                is_pole = (excess > 0) & (excess <= 180 * np.finfo(values.dtype).eps)
                result = np.where(is_pole, np.copysign(90, result), result)
            return result
    dimensions = " or ".join(compress(("a length", "an angle"), target))
    examples = ", ".join(compress(("m, km, mi", "mas, arcsec, arcmin, deg"), target))
    raise ValueError(
        f"the unit of the {argument_name} is '{unit}', which is not known as {dimensions}; convert to one of {examples}"
    )


def parse_unit(text: str) -> UnitScale:
    """Return the scale of a unit name in any letter case. Both fields are None for an unknown name."""
    if scaled := re.fullmatch(_NUMBER_AND_UNIT, text):  # as in "0.3048 meter"
        return UnitScale(*(size and size * float(scaled[1]) for size in _get_scale(scaled[2])))
    if typed := re.fullmatch(r"Angle\[(.+)\]", text):  # the Gaia archive's form
        return parse_unit(typed[1])
    return next((scale for pattern, scale in _SPELLINGS.items() if re.fullmatch(pattern, text.lower())), UnitScale())


def _get_scale(unit: object) -> UnitScale:
    text = str(unit).strip()
    scale = parse_unit(text) if len(text) > 2 or text == text.lower() else UnitScale()  # "Mm" is not "mm"
    if any(scale) or isinstance(unit, str):
        return scale
    return UnitScale(_measure_unit(unit, "m"), _measure_unit(unit, "arcsec"))


def _measure_unit(unit: Any, target_unit: str, amount: float = 1.0) -> float | None:
    try:
        return float(strip_metadata((amount * unit).to(target_unit), {}))
    except Exception:  # each library has its own error for incompatible dimensions
        return None
