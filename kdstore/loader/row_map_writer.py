"""Computes the `rows` array, from id position to tree row, while the leaves are still in memory."""

import numpy as np

from ..compiler import get_kernel
from ..kernels.build import subtree
from ..store.columns import Values
from ..store.id_runs import Runs
from ..store.layout import Array, Header
from ..store.sinks import Sink
from .external_permute import WindowPartitioner, plan_windows, scatter_items
from .spill_file import SpillFile
from .tree_shape import get_tree_shape


class RowMapWriter:
    def __init__(self, header: Header, runs: Runs, memory: int, parent_spill_file: SpillFile) -> None:
        self._header, self._shape, self._runs = header, get_tree_shape(header), runs
        self._rows: Array | WindowPartitioner
        if (nbytes := header.size * self._shape.id_size) <= memory // 12:  # the tree build needs the rest
            self._rows = np.empty(header.size, header.id_type)
        else:
            windows = plan_windows(header.size, nbytes, memory // 3)
            self._rows = WindowPartitioner(windows, parent_spill_file.create_child())

    def record_leaves(self, leaves: Array, records: Array, first_row: int) -> None:
        """Thread-safe."""
        edges = np.append(0, records["ends"].astype(np.int64) - first_row)
        ids = np.empty(edges[-1], np.int64)
        get_kernel(subtree.read_ids)(leaves, edges, self._shape, self._header.width, ids)
        positions = ids if self._runs.is_identity else self._runs.find_positions(ids)
        rows = np.arange(first_row, first_row + len(ids), dtype=self._header.id_type)
        if isinstance(self._rows, WindowPartitioner):
            self._rows.add((positions, [Values(None, rows)]))
        else:
            scatter_items(rows, positions, 0, self._rows)

    def write(self, sink: Sink, thread_count: int) -> None:
        rows, self._rows = self._rows, np.empty(0)
        if isinstance(rows, WindowPartitioner):
            # A generator expression would keep each window alive while the next is assembled.
            windows = map(lambda window: window[0].data, rows.iter_windows(thread_count))  # noqa: C417
            sink.write_chunks("rows", windows)
        else:
            sink.write("rows", 0, rows)
