"""The CPU cores and memory that this process may use, under the limits of its machine and container."""

import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Iterator

_IS_LINUX = sys.platform == "linux"
_PROCESS_CGROUP_PATH, _CGROUP_ROOT = "/proc/self/cgroup", "/sys/fs/cgroup"
_QUOTA_CACHE_SECONDS = 10  # a quota is too slow to read per batch, but can change while a container runs
_MAX_BYTES = 1 << 56  # more than any machine has, and small multiples of it fit int64
_UNIT_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNIT_BYTES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def count_usable_cores() -> int:
    return min((os.process_cpu_count() or 1, *_read_cpu_quotas(time.monotonic() // _QUOTA_CACHE_SECONDS)))


@functools.lru_cache(1)
def _read_cpu_quotas(_cache_key: float) -> list[int]:
    """Return the CPU quota of each enclosing cgroup, rounded up to whole cores."""
    quotas = []
    for directory, is_v1 in _iter_cgroups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for name in names for word in _read_text(directory, name).split())
            if quota > 0:
                quotas.append(-(-quota // period))
    return quotas


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, under machine, cgroup and resource limits."""
    import psutil

    free_bytes = [psutil.virtual_memory().available]
    if _IS_LINUX:
        import resource

        usage = psutil.Process().memory_info()
        for limit, used_bytes in ((resource.RLIMIT_DATA, usage.data), (resource.RLIMIT_AS, usage.vms)):
            if (soft_limit := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                free_bytes.append(soft_limit - used_bytes)
        free_bytes += _iter_cgroup_free_bytes()
    return int(max(0, min(free_bytes)))


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Page cache counts as free, since it can be reclaimed. Shared memory and tmpfs files cannot be."""
    for directory, is_v1 in _iter_cgroups("memory"):
        anonymous_key, shared_key = ("total_rss", "total_shmem") if is_v1 else ("anon", "shmem")
        for limit_name in ("memory.limit_in_bytes",) if is_v1 else ("memory.max", "memory.high"):
            with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                max_bytes = int(_read_text(directory, limit_name))
                usage = dict(map(str.split, _read_text(directory, "memory.stat").splitlines()))
                yield max_bytes - int(usage[anonymous_key]) - int(usage.get(shared_key, 0))


def _iter_cgroups(controller: str) -> Iterator[tuple[str, bool]]:
    """Yield the directory of each Linux cgroup that encloses this process, and whether it has version 1."""
    with contextlib.suppress(OSError):
        for line in _read_text(_PROCESS_CGROUP_PATH).splitlines() if _IS_LINUX else ():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUP_ROOT + (controllers and f"/{controller}")
                components = [root, *filter(None, group.split("/"))]
                for depth in range(len(components)):
                    yield "/".join(components[: depth + 1]), bool(controllers)


def _read_text(*components: str) -> str:
    with open(os.path.join(*components), "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def parse_byte_count(memory: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?(?:e\+?\d+)?)\s*([kmgt]i?)?b?\s*", str(memory).lower())
    byte_count = float(match[1]) * _UNIT_BYTES[match[2] or ""] if match else 0
    if not 1 <= byte_count < math.inf:
        raise ValueError(f"memory must be a finite number of bytes or a size such as '512MiB', not {memory!r}")
    return min(int(byte_count), _MAX_BYTES)


def require_memory(required_bytes: int, description: str, hint: str) -> None:
    """Raise MemoryError for a result that cannot fit, before the machine runs out of memory."""
    if required_bytes > 1 << 26 and required_bytes > 0.9 * (free_bytes := get_available_memory()):
        required_mb = (required_bytes + 500_000) // 10**6  # `required_bytes` may overflow a float
        raise MemoryError(
            f"{description} would need {required_mb:,} MB, and {free_bytes / 1e6:,.0f} MB is free; {hint}"
        )
