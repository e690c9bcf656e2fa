"""Chunks of points in id order, in memory or spilled, and their concatenation into a block."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..kernels.build.point_block import PointBlock
from ..runtime import threads
from ..store.layout import Array
from .spill_file import StoredArray, load_array, read_into, slice_stored


class PointChunk(NamedTuple):
    values: StoredArray  # of shape (size, width)
    ids: StoredArray | int  # an int is the first of consecutive ids
    size: int

    @property
    def bytes_in_memory(self) -> int:
        return sum(array.nbytes for array in (self.values, self.ids) if isinstance(array, np.ndarray))

    def slice_rows(self, start: int, count: int) -> PointChunk:
        ids = self.ids + start if isinstance(self.ids, int) else slice_stored(self.ids, start, count)
        return PointChunk(slice_stored(self.values, start, count), ids, count)

    def copy_to(self, block: PointBlock, first_row: int) -> None:
        read_into(self.values, get_block_points(block)[first_row : first_row + self.size])
        ids = block.ids[first_row : first_row + self.size]
        if not isinstance(self.ids, int):
            read_into(self.ids, ids)
            return
        for start in range(0, self.size, 1 << 16):  # bounds the temporary array
            target = ids[start : start + (1 << 16)]
            target[:] = np.arange(self.ids + start, self.ids + start + len(target), dtype=ids.dtype)


def allocate_block(size: int, template: PointChunk, id_type: str, dims: int) -> PointBlock:
    width, dtype = template.values.shape[1], template.values.dtype
    return PointBlock(np.empty(size * width, dtype), np.empty(size, id_type), 0, size, width, dims)


def get_block_points(block: PointBlock) -> Array:
    return block.values.reshape(block.point_count, block.width)


def iter_with_first_rows(chunks: list[PointChunk]) -> Iterator[tuple[PointChunk, int]]:
    return zip(chunks, itertools.accumulate((chunk.size for chunk in chunks), initial=0))


def concatenate_chunks(chunks: list[PointChunk], id_type: str, dims: int, workers: int) -> PointBlock:
    """Empties the list `chunks`, so that each chunk is freed once it is copied."""
    if len(chunks) == 1 and isinstance(values := chunks[0].values, np.ndarray):
        _, ids, size = chunks.pop()
        if isinstance(ids, int):
            return PointBlock(values.ravel(), np.empty(0, id_type), ids, size, values.shape[1], dims)
        ids = load_array(ids).astype(id_type, copy=False)
        return PointBlock(values.ravel(), ids, 0, size, values.shape[1], dims)
    block = allocate_block(sum(chunk.size for chunk in chunks), chunks[0], id_type, dims)
    pending = list(iter_with_first_rows(chunks))[::-1]
    chunks.clear()
    thread_count = threads.resolve_thread_count(workers) if block.values.nbytes > 1 << 22 else 1
    tasks = (pending.pop() for _ in range(len(pending)))
    threads.run_for_each(tasks, lambda task: task[0].copy_to(block, task[1]), thread_count)
    return block
