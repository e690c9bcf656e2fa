"""Index files and directories: their layout, reading, atomic writing, and access by URL."""
