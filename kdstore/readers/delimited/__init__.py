"""Text tables: layout detection, chunking, value parsing and type inference."""
