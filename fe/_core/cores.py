"""How many processor cores this process may use."""

import math
import os
from pathlib import Path

from fe._core.errors import check_count

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def cpu_count(limit: int | None = None) -> int:
    """The number of cores that this process may use, within its affinity and its container's quota.

    Args:
        limit: The most to report.
    """
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for names in _QUOTA_FILES:
        try:
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
        except (OSError, ValueError):  # No such version of cgroups, or a quota of "max".
            continue
        if quota > 0:
            counts.append(math.ceil(quota / period))
    return min(counts if limit is None else [*counts, check_count("limit", limit)])
