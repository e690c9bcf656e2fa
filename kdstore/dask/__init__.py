"""Build and search indexes on a Dask cluster whose machines share a file system."""

from ..shards import ShardedIndex
from .lazy_search import count_radius, query, take
from .sharded_build import build

open = ShardedIndex.open

__all__ = ["ShardedIndex", "build", "count_radius", "open", "query", "take"]
