"""Builds one segment: ingests the rows, builds the tree, writes columns and key index, and commits."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .. import spaces
from ..compiler import get_kernel
from ..inputs.chunks import Chunk
from ..kernels.build import node_split
from ..kernels.tree_layout import MAX_SLOTS, MIN_EXTENT
from ..runtime import threads
from ..store import layout
from ..store.arrays import Arrays
from ..store.id_runs import Runs
from ..store.id_spool import RunSpool
from ..store.layout import Header
from ..store.sinks import MemorySink, Sink
from ..type_aliases import PathLike
from . import tree_shape
from .ingest import Ingester
from .options import BuildOptions
from .point_buffer import PointBuffer
from .point_chunks import PointChunk, concatenate_chunks
from .spill_file import SpillFile
from .tree_builder import TreeBuilder

if TYPE_CHECKING:
    from pathlib import Path


def build_segment(
    path: PathLike | None,
    chunks: Iterable[Chunk],
    options: BuildOptions,
    *,
    overwrite: bool = False,
    precondition: Callable[[], None] | None = None,
    source_paths: Sequence[Path] = (),
) -> Arrays:
    """Build a file at `path`, or in memory if `path` is None.

    `precondition` runs under the write lock just before the commit, and raises to abort it. The file grants
    no access that any of the indexes at `source_paths` denies.
    """
    if path is None:
        return _build_into_sink(chunks, options, None, MemorySink)
    from ..store.atomic_file import create_index_file
    from ..store.file_sink import FileSink

    with create_index_file(path, overwrite=overwrite, source_paths=source_paths) as file:
        return _build_into_sink(
            chunks, options, file.target.parent, lambda header: FileSink(header, file, path, precondition)
        )


def _build_into_sink(
    chunks: Iterable[Chunk], options: BuildOptions, output_directory: Path | None, create_sink: Callable[[Header], Sink]
) -> Arrays:
    with SpillFile(output_directory, options.memory * 7 // 16) as spill_file:
        ingester, runs, header = ingest_chunks(chunks, options, spill_file)
        build_tree = _partition_and_set_depth(header, ingester.buffer, options)

        sink, row_map = create_sink(header), None
        if output_directory:  # an in-memory index computes its row map on first use
            from .row_map_writer import RowMapWriter

            row_map = RowMapWriter(header, runs, options.memory, spill_file)
        builder = TreeBuilder(sink, options, row_map.record_leaves if row_map else None)
        build_tree(builder)
        del build_tree  # frees the points
        if options.check_extent and (extent := builder.get_extent()) < MIN_EXTENT:
            spaces.check_extent(np.zeros(1), np.array([extent]))

        sink.write("ids", 0, runs.first_ids)
        if len(runs.first_positions):
            sink.write("positions", 0, runs.first_positions)
        if row_map:
            row_map.write(sink, threads.resolve_thread_count(options.workers))
        for index, writer in enumerate(ingester.column_writers.values()):
            writer.write(sink, index, options.memory // 3, threads.resolve_thread_count(options.workers))
        if ingester.key_writer:
            ingester.key_writer.write(sink, options.memory // 3)
        return sink.finish()


def ingest_chunks(
    chunks: Iterable[Chunk], options: BuildOptions, spill_file: SpillFile
) -> tuple[Ingester, Runs, Header]:
    """Validate and buffer all rows. The header's depth is provisional: that of a balanced tree."""
    ingester, run_spool = Ingester(options, spill_file), RunSpool(spill_file.directory, options.memory)
    for chunk in chunks:
        ingester.add(chunk)
        run_spool.extend(ingester.pop_run_starts())
        if options.progress:
            options.progress("reading", ingester.size + ingester.skipped_count, None)
        del chunk  # before the next one is read
    ingester.buffer.finish()
    if ingester.space is None or ingester.dtype is None:
        raise ValueError("points has no chunks, so the dimension is unknown; pass a chunk of shape (0, d)")
    runs = run_spool.to_runs(ingester.size, ingester.next_id)
    leaf_size = min(int(options.leaf_size or MAX_SLOTS), MAX_SLOTS)
    header = Header(
        build_id=os.urandom(layout.BUILD_ID_BYTES).hex(),
        size=ingester.size,
        next_id=ingester.next_id,
        skipped=ingester.skipped_count + options.skipped_count,
        runs=len(runs.first_ids),
        dims=ingester.space.dims,
        dtype=ingester.dtype.type.__name__,
        space=ingester.space.name,
        period=ingester.space.period,
        names=ingester.names,
        split=options.split,
        leaf_size=leaf_size,
        id_type=layout.select_id_type(ingester.next_id),
        columns=[writer.describe() for writer in ingester.column_writers.values()],
        metadata=options.metadata,
        depth=tree_shape.get_balanced_depth(ingester.size, leaf_size, ingester.space.tree_dims),
        format=layout.FORMAT,
        key=options.key,
        crs=options.crs,
        coordinate_units=ingester.coordinate_units,
    )
    return ingester, runs, header


def _partition_and_set_depth(
    header: Header, buffer: PointBuffer, options: BuildOptions
) -> Callable[[TreeBuilder], None]:
    """Set the final `header.depth`, and return the function that builds the tree, in memory or externally."""
    used_bytes = sum(chunk.bytes_in_memory for chunk in buffer.chunks) if len(buffer.chunks) > 1 else 0
    if buffer.partitioner or not tree_shape.fits_in_memory(header, 0, header.size, used_bytes, options.memory):
        from .external_build import ExternalBuild

        return ExternalBuild(header, buffer, options).build_tree
    chunks = buffer.chunks or [PointChunk(np.empty((0, header.width), header.real), 0, 0)]
    block = concatenate_chunks(chunks, header.id_type, header.tree_dims, options.workers)
    has_many_duplicates = get_kernel(node_split.has_many_duplicates)(block)
    header.depth = tree_shape.get_final_depth(header, (), has_many_duplicates=has_many_duplicates)

    def build_tree(builder: TreeBuilder) -> None:
        builder.build_subtree(block, 0, 0, 0, options.workers)
        builder.write_upper_records()

    return build_tree


def copy_segment(arrays: Arrays, path: PathLike, *, overwrite: bool, source_paths: Sequence[Path]) -> None:
    """Write `arrays` to a file unchanged."""
    from ..store.atomic_file import create_index_file
    from ..store.file_sink import FileSink

    with create_index_file(path, overwrite=overwrite, source_paths=source_paths) as file:
        sink = FileSink(arrays.header, file, path, arrays.check_unchanged)
        for name in arrays.header.specs:
            values = arrays.get_array(name, is_sequential=True).reshape(-1)
            step = 1 + (1 << 24) // values.itemsize
            sink.write_chunks(name, (values[start : start + step] for start in range(0, len(values), step)))
        sink.finish()
