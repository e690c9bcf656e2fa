"""Converts UTC instants to local time. Arrow's time zone rules end in 2037, and Windows lacks them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)  # on Windows, fromtimestamp rejects earlier times
_SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Seconds since 1970, a few days inside the range of a datetime, and of 64 bits of nanoseconds.
_YEARS_1_TO_9999 = (-62_135_000_000, 253_402_000_000)
_YEARS_1678_TO_2261 = (-9_223_000_000, 9_223_000_000)


def convert_to_local_time(
    instants: NDArray[np.datetime64], timezone_name: str
) -> tuple[NDArray[np.datetime64], list[str], NDArray[np.intp]]:
    """Return the local times, their distinct offset suffixes such as "+09:00", and each time's suffix index.

    A time stays in UTC, with the suffix "Z", where its offset is unknown or is not a number of minutes.
    """
    unit = np.datetime_data(instants.dtype)[0]
    seconds = instants.view(np.int64) // _TICKS_PER_SECOND[unit]
    min_seconds, max_seconds = _YEARS_1678_TO_2261 if unit == "ns" else _YEARS_1_TO_9999
    is_in_range = (seconds > min_seconds) & (seconds < max_seconds) & ~np.isnat(instants)
    offsets = np.zeros(len(instants), np.int64)
    if timezone := _load_timezone(timezone_name):
        offsets[is_in_range] = _compute_utc_offsets(seconds[is_in_range], timezone)
    offsets[offsets % 60 != 0] = 0  # local mean time, from before standard time zones
    distinct_offsets, suffix_indices = np.unique(offsets, return_inverse=True)
    suffixes = list(map(_format_utc_offset, distinct_offsets.tolist()))
    return instants + offsets.view("m8[s]"), suffixes, suffix_indices


def _load_timezone(name: str) -> tzinfo | None:
    try:
        if re.match("[-+]", name):
            return datetime.strptime(name, "%z").tzinfo
        return None if name == "UTC" else ZoneInfo(name)
    except ValueError, OSError, ZoneInfoNotFoundError:
        return None


def _compute_utc_offsets(seconds: NDArray[np.int64], timezone: tzinfo) -> NDArray[np.int64]:
    def look_up_offsets(timestamps: NDArray[np.int64]) -> NDArray[np.int64]:
        times = (_EPOCH + timedelta(seconds=timestamp) for timestamp in timestamps.tolist())
        deltas = (time.astimezone(timezone).utcoffset() for time in times)
        return np.array([delta.total_seconds() if delta else 0 for delta in deltas], np.int64)

    # Only on the few days with a transition must each time be looked up.
    days, day_indices = np.unique(seconds // _SECONDS_PER_DAY, return_inverse=True)
    start_offsets = look_up_offsets(days * _SECONDS_PER_DAY)
    has_transition = (start_offsets != look_up_offsets((days + 1) * _SECONDS_PER_DAY))[day_indices]
    offsets = start_offsets[day_indices]
    offsets[has_transition] = look_up_offsets(seconds[has_transition])
    return offsets


def _format_utc_offset(offset_seconds: int) -> str:
    hours, minutes = divmod(abs(offset_seconds) // 60, 60)
    return f"{'-' if offset_seconds < 0 else '+'}{hours:02}:{minutes:02}" if offset_seconds else "Z"
