"""The celestial frames that tables declare for their angles, and conversion from them to ICRS."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..spaces import RaDec
from .sky import to_icrs_degrees

# astropy.coordinates is slow to import, and a table in ICRS does not need it.
if TYPE_CHECKING:
    from astropy.coordinates import BaseCoordinateFrame
    from astropy.table import Table
    from astropy.time import Time

# As FITS and VOTable spell them, and as astropy does.
_SYSTEMS = {
    "icrs": "icrs",
    "fk5": "fk5",
    "eq_fk5": "fk5",
    "fk4": "fk4",
    "eq_fk4": "fk4",
    "fk4-no-e": "fk4noeterms",
    "galactic": "galactic",
    "supergalactic": "supergalactic",
    "super_galactic": "supergalactic",
    "ecl_fk5": "barycentricmeanecliptic",
    "ecliptic": "barycentricmeanecliptic",
}
# Maps a longitude's name to the prefix of its system's name.
_NAMED_SYSTEMS = {"l": "galactic", "lii": "galactic", "elon": "ecl", "ecl_lon": "ecl"}
_FIRST_FK5_YEAR = "1984"  # FITS takes an earlier equinox to mean FK4


class SkyFrame(NamedTuple):
    system: str
    equinox: str = ""  # a year, perhaps after B or J; by default, the system's usual one
    epoch: str = ""  # when the positions were observed, which matters in FK4

    @property
    def is_near_icrs(self) -> bool:
        """Whether the frame is so close to ICRS that its columns' names still apply after conversion."""
        return _SYSTEMS.get(self.system.lower()) == "fk5" and _parse_year(self.equinox or "2000") == 2000

    def make_icrs_conversion(self) -> IcrsConversion | None:
        if (name := _SYSTEMS.get(self.system.lower())) is None:
            raise ValueError(f"the frame is {self.system!r}, which is not supported; save the positions in ICRS")
        if name == "icrs":
            return None
        from astropy.coordinates import frame_transform_graph

        frame_class = frame_transform_graph.lookup_name(name)
        times = {"equinox": self.equinox, "obstime": self.epoch}
        time_format = "byear" if name.startswith("fk4") else "jyear"
        attributes = {
            key: _parse_time(text, time_format)
            for key, text in times.items()
            if text and key in frame_class.frame_attributes
        }
        return IcrsConversion(frame_class(**attributes))


# The unified content descriptors (UCDs) of each pair of angles, and the frame that they imply.
UCDS = {
    ("pos.eq.ra", "pos.eq.dec"): None,
    ("pos_eq_ra_main", "pos_eq_dec_main"): None,
    ("pos_eq_ra", "pos_eq_dec"): None,
    ("pos.galactic.lon", "pos.galactic.lat"): SkyFrame("galactic"),
    ("pos_gal_lon", "pos_gal_lat"): SkyFrame("galactic"),
    ("pos.ecliptic.lon", "pos.ecliptic.lat"): SkyFrame("ecliptic"),
    ("pos_ec_lon", "pos_ec_lat"): SkyFrame("ecliptic"),
    ("pos.supergalactic.lon", "pos.supergalactic.lat"): SkyFrame("supergalactic"),
}


class IcrsConversion(NamedTuple):
    frame: BaseCoordinateFrame

    def __call__(self, degrees: np.ndarray) -> np.ndarray:
        """Invalid rows are left unchanged, to be rejected or skipped later."""
        from astropy.coordinates import UnitSphericalRepresentation
        from astropy.units import Quantity

        is_valid = (np.abs(degrees) <= RaDec.limits).all(axis=-1)
        angles = UnitSphericalRepresentation(*Quantity(degrees[is_valid].T, "deg", np.float64))
        converted = degrees.astype(np.float64)
        converted[is_valid] = to_icrs_degrees(self.frame.realize_frame(angles))
        return converted


class DeclaredFrames(NamedTuple):
    """A table's metadata about its angles."""

    ucds: Mapping[str, str]  # by column
    frames: Mapping[str, SkyFrame | None]  # by column
    default_frame: SkyFrame | None  # for the other columns

    @classmethod
    def from_table(cls, table: Table) -> DeclaredFrames:
        ucds = {name: str((column.info.meta or {}).get("ucd", "")) for name, column in table.columns.items()}
        return cls(ucds, {}, find_table_frame(table.meta))

    def find_frame(self, names: Sequence[str]) -> SkyFrame | None:
        frames = {self.frames.get(name) for name in names} - {None}
        if len(frames) > 1 and any(frame and frame.system.lower() != "icrs" for frame in frames):
            raise ValueError(f"{names[0]!r} and {names[1]!r} are in different frames; choose a pair in one")
        ucd = self.ucds.get(names[0], "").lower().split(";")[0]
        implied = next((frame for pair, frame in UCDS.items() if pair[0] == ucd), None)
        declared = next(iter(frames), None)
        if implied and implied.system == "ecliptic":
            return _make_ecliptic_frame(declared or self.default_frame)
        return implied or declared or _infer_frame_from_name(names[0], self.default_frame)


def _make_ecliptic_frame(declared: SkyFrame | None) -> SkyFrame:
    """Return the ecliptic frame at the equinox of `declared`, which may be an equatorial system."""
    if declared is None:
        return SkyFrame("ecliptic")
    if "fk4" in declared.system.lower():
        return declared._replace(system="ecl_FK4")
    return declared._replace(system="ecliptic") if declared.system.lower() in _SYSTEMS else declared


def infer_system(equinox: str) -> str:
    """Return the equatorial system that an equinox implies where none is declared."""
    equinox = equinox.strip().upper()
    return "FK4" if equinox.startswith("B") or equinox < _FIRST_FK5_YEAR else "FK5"


def convert_to_icrs(degrees: np.ndarray, table: Table, names: Sequence[str]) -> np.ndarray:
    """Convert `degrees`, which come from the two columns `names` of an astropy table."""
    frame = DeclaredFrames.from_table(table).find_frame(names)
    return convert(degrees) if frame and (convert := frame.make_icrs_conversion()) else degrees


def _parse_year(text: str) -> float:
    if not (match := re.fullmatch(r"[BJ]?(\d{4}(?:\.\d*)?)", text.strip().upper())):
        raise ValueError(f"the equinox or epoch is {text!r}, but must be a year such as J2000")
    return float(match[1])


def _parse_time(text: str, time_format: str) -> Time:
    from astropy.time import Time

    year = _parse_year(text)
    time_format = {"B": "byear", "J": "jyear"}.get(text.strip().upper()[0], time_format)
    return Time(year, format=time_format, scale="tt")


def find_table_frame(meta: Mapping[str, object]) -> SkyFrame | None:
    """Return the frame that an astropy table's metadata declares with FITS keywords, in any letter case."""
    nested = meta.get("keywords")  # astropy keeps an IPAC header as {"keywords": {name: {"value": value}}}
    entries = nested.items() if isinstance(nested, Mapping) else ()
    keywords = {key: value.get("value") for key, value in entries if isinstance(value, Mapping)} | dict(meta)
    return parse_frame_keywords({str(key).upper(): value for key, value in keywords.items()})


def parse_frame_keywords(keywords: Mapping[str, object], column: int | str = "") -> SkyFrame | None:
    """Apply the FITS standard's keywords and defaults. A column's keyword, such as RADE3, has priority."""

    def get_first(*keys: str) -> str:
        return next((str(keywords[key]).strip() for key in keys if keywords.get(key) not in (None, "")), "")

    system = get_first(f"RADE{column}", "RADESYS", "RADECSYS")
    equinox = get_first(f"EQUI{column}", "EQUINOX")
    if not equinox and (legacy := get_first("EPOCH")) and re.fullmatch(r"[BJ]?(1950|2000)(\.0*)?", legacy):
        equinox = legacy  # any other value is the date of the observations
    if not system and equinox:
        system = infer_system(equinox)
    mjd = keywords.get("MJD-OBS")
    epoch = f"J{2000 + (mjd - 51544.5) / 365.25}" if isinstance(mjd, int | float) else ""
    return SkyFrame(system, equinox, epoch) if system else None


def _infer_frame_from_name(name: str, default_frame: SkyFrame | None) -> SkyFrame | None:
    """Return the frame that a longitude's name implies, which has priority over the table's default."""
    name = name.lower().strip("_")
    if name == "glon":
        return SkyFrame("galactic")
    if "icrs" in name:
        return None
    if system := _NAMED_SYSTEMS.get(name):  # a table's equatorial frame does not apply to these
        return default_frame if default_frame and system in default_frame.system.lower() else None
    if "1950" in name:
        return default_frame if default_frame and "fk4" in default_frame.system.lower() else SkyFrame("fk4")
    if "2000" in name and default_frame and not default_frame.is_near_icrs:
        return None
    return default_frame
