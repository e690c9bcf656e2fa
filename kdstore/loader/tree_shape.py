"""Chooses a tree's depth and leaf occupancy, and estimates the memory needed to build it."""

from collections.abc import Iterable, Iterator

from ..kernels.build.subtree import TreeShape
from ..store.layout import FANOUT, MAX_DEPTH, Header, compute_depth

_MAX_LOW_DIMS = 4


def _get_target_leaf_size(leaf_size: int, tree_dims: int) -> int:
    """The slack up to `leaf_size` lets a cut move to the end of a run of equal values."""
    return min(leaf_size, 48) if tree_dims <= _MAX_LOW_DIMS else leaf_size


def get_balanced_depth(row_count: int, leaf_size: int, tree_dims: int) -> int:
    return compute_depth(row_count, _get_target_leaf_size(leaf_size, tree_dims))


def _count_extra_levels(header: Header) -> int:
    """Return the levels added for data with many duplicates, whose cuts move far from the median.

    In 3-D a leaf's box and plane take 74 bytes, and scattered ids up to 4 per point. Both fit in 40 bytes
    per point only if the leaves average 20 points, or 40 before an extra level.
    """
    if header.tree_dims > _MAX_LOW_DIMS:
        return 2
    return 0 if 5 * header.runs > header.size and header.size < 40 << header.depth else 1


def get_final_depth(header: Header, subtrees: Iterable[tuple[int, int]], *, has_many_duplicates: bool) -> int:
    """`header` has the balanced depth. `subtrees` are the (level, row count) of those already partitioned."""
    depth = header.depth + (_count_extra_levels(header) if has_many_duplicates and header.depth else 0)
    for level, row_count in subtrees:
        depth = max(depth, level + compute_depth(row_count, header.leaf_size))
    if depth > MAX_DEPTH:
        raise ValueError(f"{header.size:,} points need more than 2**{MAX_DEPTH} leaves; increase leaf_size")
    return depth


def get_tree_shape(header: Header) -> TreeShape:
    target_size = _get_target_leaf_size(header.leaf_size, header.tree_dims)
    # With extra levels, a node that is already of the target size is not split further.
    stop_size = target_size if header.depth > compute_depth(header.size, target_size) else 0
    id_size, is_cyclic = 4 if header.id_type == "uint32" else 8, header.split == "cycle"
    return TreeShape(header.depth, header.leaf_size, stop_size, is_cyclic, id_size, header.real.itemsize)


def estimate_build_bytes(header: Header, row_count: int) -> int:
    """Counts the block, its permutation, two scratch axes, and a margin for planes and finished leaves."""
    return row_count * ((header.width + 2) * header.real.itemsize + (10 if header.id_type == "uint32" else 18))


def fits_in_memory(header: Header, level: int, row_count: int, used_bytes: int, memory: int) -> bool:
    """Return whether to build a subtree in memory. One that spans a single record cannot be partitioned."""
    if row_count <= 256 or header.depth - level <= 3:
        return True
    return estimate_build_bytes(header, row_count) + used_bytes <= memory * 7 // 8 and row_count < 1 << 32


def iter_record_batches(header: Header, record_bytes: int, max_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Yield (first child record, child count, first parent record) for all records, bottom up."""
    step = FANOUT * max(1, min(max_bytes, 1 << 22) // (FANOUT * record_bytes))
    for height in range(1, header.height):
        node_count = header.count_nodes(height)
        first_child, first_parent = header.get_first_record(height), header.get_first_record(height + 1)
        for start in range(0, node_count, step):
            yield first_child + start, min(step, node_count - start), first_parent + start // FANOUT
