"""Writes a column's zone map: the minimum and maximum sort key under each node of the tree."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..compiler import get_kernel
from ..kernels import columns as kernel
from ..store import layout
from ..store.columns import COLUMN_ARRAYS, make_kernel_column
from ..store.layout import FANOUT, TEXT, Array, Column
from ..store.sinks import Sink
from .tree_shape import iter_record_batches

_RECORD_VALUES = 2 * FANOUT  # a minimum and a maximum per child


def write_zone_map(sink: Sink, column_index: int, max_bytes: int) -> None:
    header, name = sink.header, layout.get_column_array_name(column_index, "ranges")
    for first_node, ranges in _iter_leaf_ranges(sink, column_index, max_bytes):
        sink.write(name, (header.get_first_record(1) + first_node) * _RECORD_VALUES, ranges)
    for first_child, child_count, first_parent in iter_record_batches(header, 8 * _RECORD_VALUES, max_bytes):
        children = sink.read(name, first_child * _RECORD_VALUES, child_count * _RECORD_VALUES)
        sink.write(name, first_parent * _RECORD_VALUES, _merge_ranges(children))


def _merge_ranges(ranges: Array) -> Array:
    """Return the zone map records of the parents of the records `ranges`."""
    lows, highs = ranges.reshape(-1, 2, FANOUT).swapaxes(0, 1)
    bounds = np.tile([[kernel.MAX_SORT_KEY], [kernel.MIN_SORT_KEY]], len(lows) + -len(lows) % FANOUT)
    bounds[0, : len(lows)] = layout.reduce_children(np.minimum, lows)
    bounds[1, : len(lows)] = layout.reduce_children(np.maximum, highs)
    return bounds.reshape(2, -1, FANOUT).swapaxes(0, 1)


def _iter_leaf_ranges(sink: Sink, column_index: int, max_bytes: int) -> Iterator[tuple[int, Array]]:
    """Yield (first node, zone map records) for batches of the nodes of height 1."""
    header = sink.header
    column, node_count = header.columns[column_index], header.count_nodes(1)
    values_name, offsets_name, valid_name = (
        layout.get_column_array_name(column_index, suffix) for suffix in COLUMN_ARRAYS
    )
    row_bytes = 24 + 2 * column.text_bytes // max(1, header.size)
    step = max(1, min(max_bytes, 1 << 24) // (FANOUT * header.leaf_size * row_bytes))
    for first_node in range(0, node_count, step):
        edges = _read_leaf_edges(sink, first_node, min(step, node_count - first_node))
        start, count = int(edges[0]), int(edges[-1] - edges[0])
        valid = sink.read(valid_name, start, count) if column.masked else None
        if column.type == TEXT:
            values = _read_text_sort_keys(sink, values_name, sink.read(offsets_name, start, count + 1), max_bytes)
        else:
            values = sink.read(values_name, start, count)
        ranges = np.empty((len(edges) - 1, 2), np.int64)
        get_kernel(kernel.compute_zone_map)(*_pack_column(column, values, valid), edges - start, ranges)
        yield first_node, ranges.reshape(-1, FANOUT, 2).swapaxes(1, 2)


def _read_leaf_edges(sink: Sink, first_node: int, node_count: int) -> Array:
    """Return the first row of each leaf under a range of the nodes of height 1, and then the end."""
    overlap = min(first_node, 1)  # the previous record ends where the first leaf starts
    records = sink.read("records", sink.header.get_first_record(1) + first_node - overlap, node_count + overlap)
    return np.append(np.zeros(1 - overlap, np.int64), records["ends"].reshape(-1)[overlap * (FANOUT - 1) :])


def _read_text_sort_keys(sink: Sink, name: str, offsets: Array, max_bytes: int) -> Array:
    """A sort key is the first 8 bytes of a text. About `max_bytes` of text is read at a time."""
    sort_keys, start = np.empty(len(offsets) - 1, np.int64), 0
    while start < len(sort_keys):
        stop = int(np.searchsorted(offsets[:-1], offsets[start] + max_bytes, "right"))
        byte_count = int(min(offsets[stop], offsets[stop - 1] + 8) - offsets[start])
        text = np.append(sink.read(name, int(offsets[start]), byte_count), np.zeros(8, np.uint8))
        text_offsets = offsets[start : stop + 1] - offsets[start]
        get_kernel(kernel.compute_text_sort_keys)(text, text_offsets, sort_keys[start:stop])
        start = stop
    return sort_keys


def _pack_column(column: Column, values: Array, valid: Array | None) -> tuple[Array, Array]:
    """Return a buffer that holds `values` and `valid`, and the kernel's descriptor of it."""
    arrays = [values.view(np.uint8), (values[:0] if valid is None else valid).view(np.uint8)]
    offsets = layout.compute_array_offsets(map(len, arrays))
    buffer = np.empty(offsets[-1], np.uint8)
    for offset, array in zip(offsets, arrays):
        buffer[offset : offset + len(array)] = array
    column = dataclasses.replace(column, type="int64") if column.type == TEXT else column
    return buffer, np.array(make_kernel_column(column, offsets[0], 0, 0 if valid is None else offsets[1]))
