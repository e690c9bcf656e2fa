"""From the arguments of a search to its result.

An `Index` holds an `IndexView` of a `SnapshotReader`: one `SegmentView` of each segment's `SegmentReader`.
A search validates its arguments once, into a `QueryBatch`, and loops over the segments that
`segment_pruning` selects. For each it makes a collector, which `executor` runs through the traversal kernel.
`single_query` does the same for one point or one box, with less overhead.
"""
