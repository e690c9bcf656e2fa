"""The YAML header that astropy writes in ECSV, Parquet and HDF5 files, read without astropy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..inputs.sky_frames import DeclaredFrames, SkyFrame, find_table_frame

_TIMESTAMP_FORMATS = ("iso", "isot", "fits", "datetime", "datetime64")  # of Time; their text is read as UTC


class AstropyHeader(NamedTuple):
    columns: dict[str, dict[str, str]]  # each column's attributes, such as "unit" and "datatype"
    frames: DeclaredFrames
    # By column, a description of each serialization whose stored values alone would be misread.
    serializations: dict[str, str]

    def find_unapplied(self, column_names: Iterable[str], sky_names: Sequence[str]) -> str | None:
        """Describe a declaration that only astropy can apply to these columns, if there is one.

        `sky_names` are the two coordinate columns for the radec space, and empty for any other space.
        """
        frame = self.frames.find_frame(sky_names) if sky_names else None
        # FK5 at J2000 counts as ICRS, as the name RAJ2000 does. A SkyCoord's equinox is not parsed.
        is_j2000 = frame and sky_names[0] not in self.frames.frames and frame.is_near_icrs
        if frame and frame.system.lower() != "icrs" and not is_j2000:
            return f"column {sky_names[0]!r} is in the frame {frame.system}, not ICRS"
        name = next((name for name in column_names if name in self.serializations), None)
        return None if name is None else f"column {name!r} {self.serializations[name]}"

    def require_applied(self, column_names: Iterable[str], sky_names: Sequence[str]) -> None:
        """Raise ValueError for a declaration that `find_unapplied` reports."""
        if declaration := self.find_unapplied(column_names, sky_names):
            raise ValueError(
                f"{declaration}, which is converted only in FITS, HDF5 and .ecsv files; give an ECSV file "
                "the extension .ecsv, save the table as .fits, or pass astropy's Table.read(path)"
            )


def parse_astropy_header(text: str) -> AstropyHeader:
    import yaml

    try:
        # This loader ignores tags, and builds nothing but lists, dicts and strings.
        document = yaml.load(text, yaml.BaseLoader)
        columns = {column["name"]: dict(column) for column in document["datatype"]}
        meta = _merge_ordered_map(document.get("meta"))
        ucds = {name: str(_merge_ordered_map(column.get("meta")).get("ucd", "")) for name, column in columns.items()}
        frames: dict[str, SkyFrame] = {}
        serializations: dict[str, str] = {}
        for name, mixin in meta.get("__serialized_columns__", {}).items():
            stored_names = [column for column in columns if column == name or column.startswith(f"{name}.")]
            if "frame" in mixin:
                frames |= dict.fromkeys(stored_names, SkyFrame(mixin["frame"]))
            if description := _describe_serialization(mixin, stored_names):
                serializations |= dict.fromkeys(stored_names, description)
        return AstropyHeader(columns, DeclaredFrames(ucds, frames, find_table_frame(meta)), serializations)
    except yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError:
        raise ValueError(
            "the astropy header cannot be parsed, so the columns' units are unknown; write the file again"
        ) from None


def _merge_ordered_map(entries: dict | list[dict] | None) -> dict:
    """YAML writes an ordered map as a list of one-entry maps."""
    if isinstance(entries, list):
        return {key: value for entry in entries for key, value in entry.items()}
    return entries or {}


def _describe_serialization(mixin: dict, stored_names: Sequence[str]) -> str | None:
    if mask_name := next((name for name in stored_names if name.endswith(".mask")), None):
        return f"has its missing values marked in column {mask_name!r}"
    if "scale" in mixin and mixin["scale"] != "utc" and mixin.get("format") in _TIMESTAMP_FORMATS:
        return f"holds times in the scale {mixin['scale']}, not UTC"
    return None
