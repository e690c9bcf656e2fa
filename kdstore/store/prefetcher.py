"""How a reader announces what it will read from `Arrays.resident`."""

from collections.abc import Iterable

from .layout import Array


class Prefetcher:
    """Local bytes are all resident, so this does nothing. A remote file has a `BlockPrefetcher`."""

    is_partial = False  # whether some bytes are absent
    scan_cost_factor = 1.0  # the cost of reading a whole array, relative to a local file

    def fetch_arrays(self, names: Iterable[str]) -> None:
        """Fetch these whole arrays, where the file has them."""

    def fetch_entries(self, name: str, indices: Array) -> None:
        """Fetch `indices` along the first axis of an array."""

    def fetch_column_rows(self, rows: Array, columns: Iterable[str], *, with_text: bool = True) -> None:
        """Fetch `rows` of `columns`. The row -1 stands for 0."""

    def fetch_row_ancestors(self, rows: Array) -> None:
        """Fetch the records that lead from the root to each of `rows`."""

    def fetch_leaf_starts(self, leaves: Array) -> None:
        """Fetch the records that give the first row of each of `leaves`."""

    def fetch_leaves(self, positions: Array, shift: int = 0) -> None:
        """Fetch the points and ids of the leaves `positions >> shift`."""

    def fetch_children(self, node: int, height: int) -> None:
        """Fetch what entering the children of `node` reads. The root is a child of the height above it."""

    def find_rows(self, ids: Array) -> Array | None:
        """Return each id's row or -1, fetching as little as possible; None if the id map is resident."""
        return None

    def find_keys(self, content: Array, offsets: Array) -> Array | None:
        """Return each encoded key's id or MISSING, in the same way; None if the key table is resident."""
        return None
