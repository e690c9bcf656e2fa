"""Parsing of timestamps, and conversion from local time to UTC."""

import datetime
import re

import numpy as np

from ..store.layout import Array

_OFFSET = r"[-+]\d\d(?::?\d\d)?"
_ISO = re.compile(
    r"(?P<year>\d{4})(?:(?P<dash>-?)(?P<month>\d\d)(?:(?P=dash)(?P<day>\d\d)"
    r"(?:[T ](?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    rf" ?(?P<zone>Z|UTC|{_OFFSET})?)?)?)?",
    re.ASCII | re.IGNORECASE,
)
Time = str | datetime.date | np.datetime64


def to_datetime64(value: Time) -> tuple[np.datetime64, bool]:
    """Return the time, and whether it has a time zone, in which case it is converted to UTC."""
    if isinstance(value, str):
        return _parse_iso_time(value)
    if isinstance(value, np.datetime64):
        return value, False
    offset = value.utcoffset() if isinstance(value, datetime.datetime) else None
    if hasattr(value, "to_datetime64"):  # pandas keeps nanoseconds
        return value.to_datetime64(), offset is not None
    if isinstance(value, datetime.datetime) and offset is not None:
        return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset), True
    return np.datetime64(value), False


def _parse_iso_time(text: str) -> tuple[np.datetime64, bool]:
    """NumPy's parser is not used, since it would read "20240131" and "1706659200" as years."""
    match = _ISO.fullmatch(text.strip())
    try:
        if not match or (match["month"] and not match["dash"] and not match["day"]):
            raise ValueError(text)
        year, month, day = (int(match[group] or 1) for group in ("year", "month", "day"))
        hour, minute, second = (int(match[group] or 0) for group in ("hour", "minute", "second"))
        time = np.datetime64(datetime.datetime(year, month, day, hour, minute, second))
    except ValueError:
        raise ValueError(
            f"{text!r} is not a time such as '2024-01-31' or '2024-01-31T12:00+01:00'; "
            "use ISO 8601, also for seconds since 1970"
        ) from None
    microseconds, nanoseconds = divmod(int((match["fraction"] or "").ljust(9, "0")), 1000)
    time = time + np.timedelta64(microseconds, "us") - np.timedelta64(_parse_offset(match["zone"] or "Z"))
    if nanoseconds:
        time = cast_times(np.array([time]), np.dtype("M8[ns]"))[0] + np.timedelta64(nanoseconds, "ns")
    return time, match["zone"] is not None


def _parse_offset(zone: str) -> datetime.timedelta:
    digits = zone.replace(":", "")
    if digits[0] not in "+-":
        return datetime.timedelta(0)
    return int(digits[0] + "1") * datetime.timedelta(hours=int(digits[1:3]), minutes=int(digits[3:] or 0))


def cast_times(times: Array, dtype: np.dtype[np.datetime64]) -> Array:
    """Cast to a finer unit, raising ValueError where older versions of NumPy would overflow silently."""
    try:
        result = times.astype(dtype)
    except OverflowError:  # from NumPy 2.6 on
        raise ValueError(f"some of the times are out of range for times held as {dtype}") from None
    if (has_overflowed := (result.astype(times.dtype) != times) & (times == times)).any():
        raise ValueError(f"{times[has_overflowed.argmax()]} is out of range for times held as {dtype}")
    return result


def is_utc(zone: str) -> bool:
    return zone.upper() in ("UTC", "ETC/UTC", "Z", "+00:00")


def to_utc(times: Array, zone: str) -> Array:
    """Convert local `times` in `zone` to UTC."""
    if is_utc(zone):
        return times
    if re.fullmatch(_OFFSET, zone):
        return times - np.timedelta64(_parse_offset(zone)).astype("m8[s]")
    import zoneinfo

    zone_info = zoneinfo.ZoneInfo(zone)
    seconds, inverse = np.unique(times.astype("M8[s]"), return_inverse=True)
    offsets = []
    for local_time in seconds.clip(np.datetime64("0001-01-02"), np.datetime64("9999-12-30")).tolist():
        offsets.append(zone_info.utcoffset(local_time))
        if offsets[-1] != zone_info.utcoffset(local_time.replace(fold=1)):
            raise ValueError(f"clocks in {zone} show {local_time} twice or never; give the time with its UTC offset")
    return np.asarray(times - np.array(offsets, "m8[s]")[inverse])
