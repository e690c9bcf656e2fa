"""Indexes on HTTP servers and in object stores, read by range. docs/remote.md describes the behavior."""
