"""Conversion of astropy's sky coordinates to ICRS degrees. astropy is imported only if one is passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ..spaces import RaDec, Space
from ..store.layout import Array
from .tables import Table

if TYPE_CHECKING:
    from astropy.coordinates import SkyCoord


def is_sky(value: object) -> bool:
    """Whether `value` is a SkyCoord, or a frame that holds coordinates."""
    return hasattr(type(value), "transform_to")


def find_sky_column(table: Table) -> SkyCoord | None:
    """Return the only SkyCoord among the columns of an astropy table, or the cells of its row."""
    if table.astropy_table is None:
        return None
    columns = {label: column for label, column in zip(table.labels, table.columns) if is_sky(column)}
    if len(columns) > 1:
        raise ValueError(f"the columns {list(columns)} all hold sky coordinates; pass one of them")
    return next(iter(columns.values()), None)


def convert_sky_coordinates(sky: SkyCoord, space: Space, argument_name: str) -> Array:
    if not isinstance(space, RaDec):
        raise TypeError(f"the {argument_name} are sky coordinates, which need space='radec', not {space.name!r}")
    return to_icrs_degrees(sky)


def to_icrs_degrees(sky: SkyCoord) -> Array:
    """Return right ascension and declination along a new last axis, with NaN where they are masked."""
    if getattr(sky, "frame", sky).name != "icrs":
        from astropy.coordinates import ICRS

        with disable_downloads():
            sky = sky.transform_to(ICRS())
    # The frame's own `ra` and `dec` would copy, wrap and check every angle again.
    angles = sky.data if hasattr(sky.data, "lat") else sky.represent_as("unitspherical")
    points = np.empty((*angles.shape, 2))
    for axis, angle in enumerate((angles.lon, angles.lat)):
        points[..., axis] = getattr(angle, "unmasked", angle).astype(np.float64, copy=False).to_value("deg")
        if hasattr(angle, "mask"):
            points[..., axis][angle.mask] = np.nan
    # A pole in single-precision radians lies just beyond 90 degrees.
    np.clip(points[..., 1], -90, 90, out=points[..., 1])
    return points


@contextmanager
def disable_downloads() -> Iterator[None]:
    """Make frames and time scales that depend on the Earth's rotation use astropy's bundled tables."""
    from astropy.utils import data, iers

    with iers.conf.set_temp("auto_download", False), data.conf.set_temp("allow_internet", False):
        yield
