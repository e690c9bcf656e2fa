"""CF time coordinates: counts since a reference time, in a calendar."""

import datetime
import re
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..numpy_source import Decoded, Field

if TYPE_CHECKING:
    import cftime

_ATOMIC_CALENDARS = ("utc", "tai")  # their counts include leap seconds
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", "julian", *_ATOMIC_CALENDARS)
_TIME_UNIT = re.compile(r"(\w+)\s+since\s+(.+)", re.IGNORECASE)
_NANOSECONDS = re.compile(r"ns|nsecs?|nanosec(ond)?s?")
# cftime ignores whatever follows the part of a reference time that it recognizes, so it gets only the date.
_REFERENCE_TIME = re.compile(
    r"""
    (?: (?P<year>[-+]?\d+)-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?
      | (?P<packed_year>\d{4})(?:(?P<packed_month>\d\d)(?P<packed_day>\d\d))? )
    (?: (?:[T_:]|\s+)
        (?: (?P<hour>\d\d?)(?::\s?(?P<minute>[0-5]?\d)(?::\s?(?P<second>[0-5]?\d))?)?
          | (?P<packed_hour>\d\d)(?P<packed_minute>[0-5]\d)(?P<packed_second>[0-5]\d)? )
        (?:\.(?P<fraction>\d*))? )?
    \s*(?:Z|\(?(?:UTC?|GMT)\)?)?
    (?: (?:\s*(?P<sign>[-+])|\s+)(?P<zone_hour>[01]?\d)(?::?(?P<zone_minute>[0-5]\d))? )?
    (?:\s*(?:Z|UTC))?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LEAP_SECOND_EPOCH = np.datetime64("1972-01-01")  # before it, UTC's second was not the SI second


class _TimeAxis(NamedTuple):
    field: Field  # of the counts
    step_name: str
    reference_text: str
    calendar: str


def make_time_field(field: Field, calendar: str) -> Field:
    """Return `field` as timestamps or, for a model's calendar, as ISO text.

    It is returned unchanged if its unit is not a time, or has no fixed length in `calendar`, like months.
    """
    if field.dtype.kind not in "iuf" or not (match := _TIME_UNIT.fullmatch(field.unit)):
        return field
    axis = _TimeAxis(field, match[1].lower(), match[2], calendar)
    if calendar in _REAL_CALENDARS and _NANOSECONDS.fullmatch(axis.step_name):
        return Field(field.key, np.dtype("M8[ns]"), "", partial(_decode_timestamps, axis, "ns", 1))
    if (step := _find_step(axis)) is None:
        return field
    if calendar in _REAL_CALENDARS:
        step_ticks = step // datetime.timedelta(microseconds=1)
        return Field(field.key, np.dtype("M8[us]"), "", partial(_decode_timestamps, axis, "us", step_ticks))
    return Field(field.key, np.dtype("U26"), "", partial(_decode_date_texts, axis))


def _find_step(axis: _TimeAxis) -> datetime.timedelta | None:
    try:
        first, second = _decode_dates(axis, np.arange(2), axis.step_name, "2000-01-01")
    except ValueError:
        return None
    return second - first


def _decode_dates(axis: _TimeAxis, counts: np.ndarray, step_name: str, date: str) -> np.ndarray:
    import cftime

    calendar = "proleptic_gregorian" if axis.calendar in _ATOMIC_CALENDARS else axis.calendar
    return cftime.num2date(counts, f"{step_name} since {date}", calendar)


def _parse_reference_time(text: str) -> tuple[str, int]:
    """Return the date as cftime reads it, and the nanoseconds from its midnight in UTC."""
    match = _REFERENCE_TIME.fullmatch(text)
    captures = match.groupdict() if match else {}
    groups = {key.removeprefix("packed_"): value for key, value in captures.items() if value}
    hour, minute, second, zone_hour, zone_minute = (
        int(groups.get(key, 0)) for key in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    zone_minutes = (zone_hour * 60 + zone_minute) * (-1 if groups.get("sign") == "-" else 1)
    fraction = groups.get("fraction", "")
    if (
        not match
        or hour > 24
        or (fraction.strip("0") and "second" not in groups)
        or (zone_minutes and "hour" not in groups)  # UDUNITS reads a signed number there as the time of day
        or (zone_minutes and "sign" not in groups and "zone_minute" not in groups)
    ):
        raise ValueError("the reference time must have the form '2000-01-31 12:00:00 +01:00'")
    seconds = (hour * 60 + minute - zone_minutes) * 60 + second
    date = f"{groups['year']}-{groups.get('month', 1)}-{groups.get('day', 1)}"
    return date, seconds * 10**9 + int(fraction[:9].ljust(9, "0"))


def _decode_counts(field: Field, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, missing = field.decode(stored)
    missing = ~np.isfinite(values) | (False if missing is None else missing)
    if values.dtype == np.int64:  # xarray writes "not a time" as it is in memory
        missing |= values == np.iinfo(np.int64).min
    return np.where(missing, 0, values), missing


def _decode_timestamps(axis: _TimeAxis, resolution: str, step_ticks: int, stored: np.ndarray) -> Decoded:
    """Return UTC timestamps. cftime gives only the origin, as it is slow to give each date."""
    counts, missing = _decode_counts(axis.field, stored)
    try:
        date, nanoseconds = _parse_reference_time(axis.reference_text)
        nanoseconds += _count_days_since_epoch(_decode_dates(axis, np.zeros(1), "days", date)[0]) * 86_400 * 10**9
        origin = nanoseconds if resolution == "ns" else (nanoseconds + 500) // 1000
        if abs(origin) + float(np.abs(counts.astype(np.float64)).max()) * step_ticks >= 2.0**63:
            raise ValueError("some counts overflow a timestamp, and may be undeclared fill values")
        integer_counts = counts.astype(np.int64)
        ticks = integer_counts * step_ticks + origin
        if counts.dtype.kind == "f":
            ticks += np.rint((counts - integer_counts) * float(step_ticks)).astype(np.int64)
        times = ticks.view(f"M8[{resolution}]")
        if axis.calendar in _ATOMIC_CALENDARS:
            utc_origin = np.int64(origin).astype(times.dtype) if axis.calendar == "utc" else None
            times[~missing] = _subtract_leap_seconds(times[~missing], utc_origin)
    except ValueError as error:
        raise _make_date_error(axis.field, error) from None
    return times, missing


def _count_days_since_epoch(date: cftime.datetime) -> int:
    import cftime

    epoch = cftime.datetime(1970, 1, 1, calendar="proleptic_gregorian")
    return (date.change_calendar("proleptic_gregorian", has_year_zero=True) - epoch).days


def _subtract_leap_seconds(times: np.ndarray, utc_origin: np.datetime64 | None) -> np.ndarray:
    """Convert to UTC from TAI or, given `utc_origin`, from that time plus the elapsed seconds."""
    import erfa

    table = erfa.leap_seconds.get()
    starts = ((table["year"] - 1970) * 12 + table["month"] - 1).astype("M8[M]").astype(times.dtype)
    offsets = table["tai_utc"].astype(np.int64).astype("m8[s]")
    if (times < _LEAP_SECOND_EPOCH).any() or (utc_origin is not None and utc_origin < _LEAP_SECOND_EPOCH):
        raise ValueError(f"leap seconds are not defined before {_LEAP_SECOND_EPOCH}")
    if utc_origin is not None:
        times = times + offsets[np.searchsorted(starts, utc_origin, "right") - 1]
    return times - offsets[np.searchsorted(starts + offsets, times, "right") - 1]


def _decode_date_texts(axis: _TimeAxis, stored: np.ndarray) -> Decoded:
    """A model's calendar has days, such as 30 February, that no timestamp holds."""
    counts, missing = _decode_counts(axis.field, stored)
    unique_counts, inverse = np.unique(counts, return_inverse=True)
    try:
        date, nanoseconds = _parse_reference_time(axis.reference_text)
        dates = _decode_dates(axis, unique_counts, axis.step_name, date)
        dates = dates + datetime.timedelta(microseconds=(nanoseconds + 500) // 1000)
    except (ValueError, OverflowError) as error:
        raise _make_date_error(axis.field, error) from None
    return np.array([value.isoformat() for value in dates])[inverse], missing


def _make_date_error(field: Field, reason: Exception) -> ValueError:
    return ValueError(
        f"{field.key!r}, in {field.unit!r}, cannot be converted to dates ({reason}); correct the variable, "
        "or omit it with `columns=`"
    )
