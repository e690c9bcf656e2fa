"""The parameters of a build, other than its rows."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .. import spaces
from ..runtime import resources, threads
from ..runtime.progress import Progress
from ..store.layout import Column, Header


@dataclasses.dataclass(repr=False, eq=False)
class BuildOptions:
    """Validated on construction, so that a bad option fails before any row is read."""

    memory: int  # the budget, in bytes
    space: str | None = None  # None is Euclidean, but rejects coordinate names such as lat and lon
    period: float | Sequence[float | None] | None = None
    names: list[str] | None = None
    crs: str | None = None
    # Where these give no unit, the first unit that the input declares is stored.
    coordinate_units: list[str | None] | None = None
    column_units: dict[str, str] = dataclasses.field(default_factory=dict)
    metadata: object = None
    key: str | None = None
    invalid: str = "raise"
    split: str = "variance"
    leaf_size: int | None = None
    workers: int = -1
    progress: Progress | None = None
    check_extent: bool = True  # False for a subset of an index, whose extent is validated as a whole
    is_new_index: bool = True  # False if `names`, `crs` and the units were validated by an earlier build
    dtype: np.dtype[np.floating] | None = None  # of the stored coordinates; None infers it from the input
    columns: list[Column] | None = None  # the stored column types; None infers them from the input
    skipped_count: int = 0  # rows that were skipped before this build, to count in its header

    def __post_init__(self) -> None:
        if self.space is not None:
            spaces.check_space_name(self.space)
        if type(self.workers) is not int or self.workers != -1:
            threads.resolve_thread_count(self.workers)
        if self.invalid not in ("raise", "skip"):
            raise ValueError(f"invalid must be 'raise' or 'skip', got {self.invalid!r}")
        if self.split not in ("variance", "cycle"):
            raise ValueError(f"split must be 'variance' or 'cycle', got {self.split!r}")
        if self.leaf_size is not None and not (isinstance(self.leaf_size, int | np.integer) and self.leaf_size >= 1):
            raise ValueError(f"leaf_size must be an integer of at least 1, got {self.leaf_size}")
        if self.metadata is None:
            self.metadata = {}
        else:
            from ..store.file_reader import normalize_metadata

            self.metadata = normalize_metadata(self.metadata)


def resolve_memory_budget(memory: int | str | None, input_bytes: int | None = None) -> int:
    if memory is not None:
        return resources.parse_byte_count(memory)
    if input_bytes is not None and input_bytes < 1 << 24:
        return 1 << 28  # sufficient, and querying the system would dominate a build this small
    return max(resources.get_available_memory() // 2, 1 << 20)


def inherit_options(header: Header, memory: int | str | None, progress: Progress | None = None) -> BuildOptions:
    """Return the options for rewriting the index that `header` describes."""
    inherited = ("space", "period", "names", "crs", "metadata", "key", "split", "leaf_size")
    options = BuildOptions(
        memory=resolve_memory_budget(memory),
        progress=progress,
        is_new_index=False,
        dtype=np.dtype(header.dtype),
        **{name: getattr(header, name) for name in inherited},
    )
    return inherit_schema(options, header)


def inherit_schema(options: BuildOptions, header: Header) -> BuildOptions:
    """Return a copy of `options` with the column types and the units of `header`."""
    column_units = {column.name: column.unit for column in header.columns if column.unit}
    return dataclasses.replace(
        options, columns=header.columns, coordinate_units=header.coordinate_units, column_units=column_units
    )
