"""Fault injection for scripts/stress.py. Each experiment returns counts by label."""

import multiprocessing
from collections import Counter
from typing import Any

FORK = multiprocessing.get_context("fork")
VIOLATION = "VIOLATION: "  # prefix of the label of a violated guarantee
READER_COUNT = 2
SPILL_BUDGET = "1MiB"


def stop_readers(readers: list[Any], stop: Any, result_queue: Any) -> Counter[str]:
    """Stop the reader processes and return the sum of their counts."""
    counts: Counter[str] = Counter()
    stop.set()
    for reader in readers:
        reader.join()
        counts[VIOLATION + "readers that failed"] += reader.exitcode != 0
        if reader.exitcode == 0:
            counts.update(result_queue.get())
    return counts
