"""Every kernel that Python calls, and the specialized variants that are worth their build time.

A kernel's general variant accepts any arguments that match its annotations. Each other variant *pins* some
arguments to constants, and serves the calls that match. A kernel adds about a second to the build, and a
variant less.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernels import columns, eigenvectors, embedding, id_mapping, invariants, key_index, simd_self_test, tree_layout
from ..kernels.build import bucket_partition, node_split, permutation, point_block, subtree
from ..kernels.search import (
    boxes,
    brute_force,
    dbscan,
    density,
    filtering,
    knn,
    metrics,
    moments,
    packet_search,
    pairs,
    point_in_polygon,
    polygon_validity,
    polygons,
    prefetch_planning,
    query_order,
    radius,
    segments,
    traversal,
    votes,
)
from ..kernels.search.traversal import LeafProbes, PointProbes
from .signatures import Pins


class KernelEntry(NamedTuple):
    kernel: Callable[..., Any]
    variants: Sequence[Pins] = ()
    protocol_types: Mapping[str, type] = {}  # the class of each parameter that is annotated with a protocol


def _pin_tree(float_size: int, path: str = "context.tree") -> Pins:
    return {f"{path}.float_size": float_size, f"{path}.id_size": 4}


def _pin_metric(type_code: int, **fields: int) -> Pins:
    return {f"context.metric.{name}": value for name, value in {"type_code": type_code, "periods": 0, **fields}.items()}


def _pin_euclidean(float_size: int, dims: int | None = None) -> Pins:
    shape = {"context.metric.dims": dims, "context.tree.width": dims} if dims else {}
    if dims:
        stride = tree_layout.make_record_layout(0, dims, float_size, 4).box_stride
        shape |= {"context.tree.records.box_stride": stride, "context.tree.records.id_stride": stride}
    return {**_pin_tree(float_size), **_pin_metric(metrics.EUCLIDEAN), **shape}


def _make_search(
    collector: type, variants: Sequence[Pins], metric: type = metrics.Metric, probes: type = PointProbes
) -> KernelEntry:
    protocol_types = {"context.metric": metric, "probes": probes, "collector": collector}
    return KernelEntry(traversal.search_tree, variants, protocol_types)


def _make_join(collector: type, variants: Sequence[Pins]) -> KernelEntry:
    return _make_search(collector, variants, probes=LeafProbes)


def _pin_blocks(float_size: int, width: int | None, *paths: str) -> Pins:
    pins: Pins = {"values": f"f{float_size}", "ids": "u4", **({"width": width} if width else {})}
    return {f"{path}.{field}": value for path in paths for field, value in pins.items()}


def _pin_build(float_size: int, dims: int | None = None) -> Pins:
    floats = dict.fromkeys(("workspace.split_scratch.axis_values", "workspace.split_scratch.band"), f"f{float_size}")
    axes = {"block.dims": dims, "workspace.dense_block.dims": dims} if dims else {}
    sizes = {"shape.float_size": float_size, "shape.id_size": 4}
    return {**_pin_blocks(float_size, dims, "block", "workspace.dense_block"), **floats, **axes, **sizes}


def _pin_no_predicates(*variants: Pins) -> list[Pins]:
    """Restrict `variants` to trees without leaf padding, and to searches without predicates."""
    return [{**pins, "context.filter.predicates.words": 0, "context.tree.padding.slot_count": 0} for pins in variants]


def _pin_probe_tree(pins: Pins, *uint32_fields: str) -> Pins:
    """Pin the probe tree to the searched tree's layout, and the collector's `uint32_fields` to uint32."""
    shape = {path.removeprefix("context."): pin for path, pin in pins.items() if path.startswith("context.tree.")}
    probes = {**shape, "is_per_point": 0}
    probe_pins = {f"{owner}.{path}": pin for owner in ("probes", "collector.probes") for path, pin in probes.items()}
    return {**pins, **probe_pins, **{f"collector.{field}": "u4" for field in uint32_fields}}


_SPHERE = {**_pin_tree(8), **_pin_metric(metrics.SPHERE, dims=3)}
_LOW_DIMS = _pin_no_predicates(
    _pin_euclidean(8, 3), _pin_euclidean(8, 2), _pin_euclidean(4, 3), _pin_euclidean(4, 2), _SPHERE
)
_HIGH_DIMS = _pin_no_predicates(_pin_euclidean(8), _pin_euclidean(4))
_ANY_3D = {**_pin_tree(8), "context.metric.dims": 3}
_OTHER_3D = _pin_no_predicates(
    *({**_ANY_3D, **_pin_metric(type_code)} for type_code in (metrics.MANHATTAN, metrics.CHEBYSHEV)),
    {**_ANY_3D, "context.metric.type_code": metrics.EUCLIDEAN},
)
_FALLBACKS = [*_HIGH_DIMS, _pin_euclidean(8), _ANY_3D]
_PAIRS = _pin_no_predicates(
    {**_pin_euclidean(8, 3), **_pin_tree(8, "collector.probes.tree"), **_pin_tree(8, "probes.tree")}, {}
)
_BOXES = _pin_no_predicates(
    *({**_pin_tree(8), "context.metric.dims": dims, "context.metric.interval_count": 1} for dims in (2, 3)),
    _pin_tree(8),
)
_UNION_FIND_ARRAYS = ("parents", "probe_sets.subtree_roots", "searched_sets.subtree_roots")

KERNELS = [  # slowest to compile first, to balance the workers
    _make_search(knn.KnnCollector, [*_LOW_DIMS, *_OTHER_3D, *_FALLBACKS]),
    _make_search(knn.NearestCollector, [*_LOW_DIMS, *_FALLBACKS]),
    KernelEntry(packet_search.search_packets, _LOW_DIMS),
    KernelEntry(query_order.compute_morton_codes, [{"points.dims": 2}, {"points.dims": 3}]),
    KernelEntry(
        subtree.build_subtree, [_pin_build(8, 3), _pin_build(8, 2), _pin_build(4, 3), _pin_build(8), _pin_build(4)]
    ),
    _make_search(radius.RadiusCollector, [*_LOW_DIMS, *_HIGH_DIMS]),
    _make_search(radius.CountCollector, [*_LOW_DIMS, *_HIGH_DIMS]),
    _make_join(pairs.PairCountCollector, _PAIRS),
    _make_join(pairs.PairCollector, _PAIRS),
    _make_join(dbscan.UnionFindCollector, [_pin_probe_tree(pins, *_UNION_FIND_ARRAYS) for pins in _LOW_DIMS]),
    _make_join(dbscan.NeighborCountCollector, [_pin_probe_tree(pins, "counts") for pins in _LOW_DIMS]),
    _make_search(moments.MomentsCollector, _LOW_DIMS),
    _make_search(
        density.DensityCollector,
        _pin_no_predicates(_pin_euclidean(8, 2), _pin_euclidean(8, 3), _SPHERE, _pin_euclidean(4)),
    ),
    _make_search(polygons.PolygonCollector, _BOXES[::2], metrics.BoxMetric),
    _make_search(boxes.BoxCollector, _BOXES, metrics.BoxMetric),
    _make_search(prefetch_planning.RadiusEstimator, []),
    _make_search(prefetch_planning.PrefetchCollector, []),
    _make_join(prefetch_planning.PrefetchCollector, []),
    _make_search(prefetch_planning.PrefetchCollector, [], metrics.BoxMetric),
    KernelEntry(brute_force.scan_all_leaves, _HIGH_DIMS, {"collector": knn.KnnCollector}),
    KernelEntry(brute_force.scan_all_leaves, _HIGH_DIMS, {"collector": knn.NearestCollector}),
    KernelEntry(brute_force.scan_all_leaves, _HIGH_DIMS, {"collector": radius.CountCollector}),
    KernelEntry(brute_force.scan_all_leaves, _HIGH_DIMS, {"collector": radius.RadiusCollector}),
    _make_search(radius.CountCollector, _pin_no_predicates(_pin_tree(8)), metrics.BoxMetric),
    _make_search(radius.IdCollector, _pin_no_predicates(_pin_tree(8)), metrics.BoxMetric),
    KernelEntry(query_order.find_start_leaves, [{"cuts": "f8"}]),
    KernelEntry(segments.advance_cursors, [], {"metric": metrics.Metric}),
    KernelEntry(segments.advance_cursors, [], {"metric": metrics.BoxMetric}),
    KernelEntry(polygon_validity.check_polygons),
    KernelEntry(point_in_polygon.build_edge_index),
    KernelEntry(boxes.copy_id_slices),
    KernelEntry(boxes.sort_id_slices),
    KernelEntry(dbscan.mark_core_points),
    KernelEntry(dbscan.read_roots),
    KernelEntry(dbscan.relabel_roots),
    KernelEntry(moments.deduplicate_ids),
    KernelEntry(moments.sum_neighbors, [{"metric.dims": dims, "metric.periods": 0} for dims in (3, 2)]),
    KernelEntry(moments.convert_sums_to_covariances, [{"dims": 3}, {"dims": 2}]),
    KernelEntry(moments.project_covariances),
    KernelEntry(eigenvectors.compute_normals, [{"dims": 3}, {"dims": 2}]),
    KernelEntry(segments.merge_nearest),
    KernelEntry(segments.merge_radius_results),
    KernelEntry(pairs.compute_max_box_score),
    KernelEntry(pairs.group_pairs),
    KernelEntry(pairs.sort_groups),
    KernelEntry(metrics.compute_max_score),
    KernelEntry(metrics.compute_max_scores),
    KernelEntry(votes.find_majority_neighbors),
    KernelEntry(embedding.embed_on_sphere),
    KernelEntry(embedding.wrap_points),
    KernelEntry(point_block.are_all_in_range),
    KernelEntry(bucket_partition.assign_buckets, [_pin_blocks(size, None, "block") for size in (8, 4)]),
    KernelEntry(node_split.has_many_duplicates),
    KernelEntry(subtree.write_parent_records),
    KernelEntry(subtree.read_ids),
    KernelEntry(columns.compute_text_sort_keys),
    KernelEntry(invariants.find_violation, [_pin_tree(8, "tree"), _pin_tree(4, "tree")]),
    KernelEntry(invariants.compute_leaves_checksum, [{"tree.id_size": 4}]),
    KernelEntry(invariants.compute_rows_checksum, [{"rows": "u4"}]),
    KernelEntry(tree_layout.convert_leaves_to_rows),
    KernelEntry(
        id_mapping.find_positions, [dict.fromkeys(("runs.first_ids", "runs.first_positions", "directory"), "u4")]
    ),
    KernelEntry(id_mapping.find_rows),
    KernelEntry(id_mapping.fill_row_map),
    KernelEntry(id_mapping.convert_rows_to_leaf_slots),
    KernelEntry(id_mapping.read_leaf_slots),
    KernelEntry(id_mapping.read_leaves),
    KernelEntry(columns.compute_zone_map),
    KernelEntry(columns.copy_texts),
    KernelEntry(columns.fill_arrow_buffers),
    KernelEntry(key_index.hash_keys),
    KernelEntry(key_index.find_keys),
    KernelEntry(filtering.fill_hash_table),
    KernelEntry(filtering.apply_predicates),
    KernelEntry(bucket_partition.group_by_bucket, [_pin_blocks(size, 3, "block", "grouped") for size in (8, 4)]),
    KernelEntry(permutation.scatter_items, [{"size": 4}, {"size": 8}]),
    KernelEntry(permutation.argsort_by_window),
    KernelEntry(subtree.compute_max_extent),
    KernelEntry(simd_self_test.run_float64_operations),
    KernelEntry(simd_self_test.run_float32_operations),
]
