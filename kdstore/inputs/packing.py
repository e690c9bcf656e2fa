"""The CF attributes that describe an array's stored numbers: scale, offset, unit and missing values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

type Attributes = Mapping[str, ArrayLike]

# The CF conventions' names and HDF-EOS's, in lower case and without underscores.
_RANGE_ATTRIBUTES = {"validrange", "validmin", "validmax"}
_VALUE_ATTRIBUTES = {"scalefactor", "addoffset", "offset", "fillvalue", "missingvalue", "unsigned", "units", "unit"}


def get_attributes(value: object) -> dict[str, Any]:
    """Return the recognized attributes of an xarray, h5py, Zarr or pandas object, under normalized names."""
    attrs = getattr(value, "attrs", None)
    if not isinstance(attrs, Mapping):
        return {}
    # xarray and pandas keep a file's valid range after unpacking its numbers, or computing others from them.
    is_unpacked = hasattr(type(value), "coords") or hasattr(value, "iloc")
    keys = _VALUE_ATTRIBUTES if is_unpacked else _VALUE_ATTRIBUTES | _RANGE_ATTRIBUTES
    attributes = {key: attrs[name] for name in attrs if (key := str(name).lower().replace("_", "")) in keys}
    # An empty HDF5 attribute has no shape.
    return {key: item for key, item in attributes.items() if getattr(item, "shape", ()) is not None}


@dataclass(frozen=True)
class Packing:
    """The decoding parameters of one numeric column."""

    stored_dtype: np.dtype
    scale: float
    offset: float
    fill_values: tuple[float, ...]  # stored numbers that mean "missing"
    valid_range: tuple[float, float]
    is_range_scaled: bool

    @property
    def dtype(self) -> np.dtype:
        return self.stored_dtype if (self.scale, self.offset) == (1, 0) else np.dtype(np.float64)

    def unpack(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the decoded values, and a mask of the missing ones."""
        raw = raw.astype(self.stored_dtype, copy=False)
        values = raw if (self.scale, self.offset) == (1, 0) else raw.astype(np.float64) * self.scale + self.offset
        checked = values if self.is_range_scaled else raw
        missing = (checked < self.valid_range[0]) | (checked > self.valid_range[1])
        # As Python numbers, the fill values are rounded to a float column's precision, as its cells were.
        with np.errstate(over="ignore"):
            for fill in self.fill_values:
                missing |= raw == fill
        return values, missing


def parse_packing(
    attributes: Attributes, dtype: np.dtype, name: str, position: int, column_count: int
) -> Packing | None:
    """Return the packing of one of `column_count` columns, or None if its numbers need no decoding."""
    if dtype.kind not in "iuf":
        return None
    stored_dtype = dtype.newbyteorder("=")
    if dtype.kind == "i" and decode_attribute(attributes.get("unsigned", "")).lower() == "true":
        stored_dtype = np.dtype(f"u{dtype.itemsize}")

    def get_numbers(key: str) -> np.ndarray:
        values = np.ravel(attributes.get(key, []))
        if values.dtype.names:
            values = values[name] if name in values.dtype.names else np.empty(0)
        if values.dtype.kind in "SUO":
            try:
                values = values.astype(np.float64)
            except TypeError, ValueError:
                raise ValueError(f"the attribute {key} is {values.tolist()}, but must be a number") from None
        return values.astype(stored_dtype) if values.dtype == dtype else values

    def get_scalar(key: str, default: float) -> float:
        values = get_numbers(key)
        if len(values) not in (0, 1, column_count):
            raise ValueError(f"the attribute {key} has {len(values)} values, not 1 or {column_count}")
        if not len(values):
            return default
        value = values[position % len(values)]
        # Through text, so that a float32 scale of 0.01 does not become 0.009999999776.
        return float(str(value)) if values.dtype.kind == "f" else int(value)

    scale = get_scalar("scalefactor", 1)
    offset = get_scalar("addoffset", get_scalar("offset", 0) if "scalefactor" in attributes else 0)
    if scale == 0 or not np.isfinite([scale, offset]).all():
        raise ValueError(f"invalid scale factor {scale} or offset {offset}: both must be finite, the scale nonzero")
    valid_range = tuple(get_numbers("validrange").tolist()) or (
        get_scalar("validmin", -np.inf),
        get_scalar("validmax", np.inf),
    )
    if len(valid_range) != 2:
        raise ValueError(f"the valid range is {valid_range}, but must be a minimum and a maximum")
    # CF gives limits as stored numbers. Fractional limits on integers can only be meant for the scaled ones.
    range_attributes = [get_numbers(key) for key in _RANGE_ATTRIBUTES if key in attributes]
    is_range_scaled = dtype.kind != "f" and any(array.dtype.kind == "f" for array in range_attributes)
    fill_values = tuple(
        fill for key in ("fillvalue", "missingvalue", "unwritten") for fill in get_numbers(key).tolist()
    )
    if (scale, offset) == (1, 0) and not (fill_values or range_attributes) and stored_dtype.kind == dtype.kind:
        return None
    return Packing(stored_dtype, scale, offset, fill_values, valid_range, is_range_scaled)


def unpack_array(array: np.ndarray, attributes: Mapping[str, ArrayLike]) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode an array whose last axis may be columns. Return the values, and a mask of the missing ones."""
    column_count = array.shape[-1] if array.ndim > 1 else 1
    packings = [parse_packing(attributes, array.dtype, "", position, column_count) for position in range(column_count)]
    if not any(packings):
        return array, None
    if len(set(packings)) == 1 and packings[0]:
        return packings[0].unpack(array)
    columns = [
        packing.unpack(raw) if packing else (raw, np.zeros(raw.shape, bool))
        for packing, raw in zip(packings, np.moveaxis(array, -1, 0))
    ]
    values, missing = (np.stack(arrays, axis=-1) for arrays in zip(*columns))
    return values, missing


def get_unit_attribute(attributes: Attributes, position: int, column_count: int) -> str:
    units = np.ravel(attributes.get("units", attributes.get("unit", "")))
    return decode_attribute(units[position % len(units)]) if len(units) in (1, column_count) else ""


def decode_attribute(value: object) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value)).strip()
