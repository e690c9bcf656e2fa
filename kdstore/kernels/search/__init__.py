"""The tree traversal, and the metrics, probes and collectors that parameterize it."""
