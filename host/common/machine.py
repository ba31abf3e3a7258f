"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup and its parents, any of which may set a limit."""
    own = next((line[4:] for line in _words(Path("/proc/self/cgroup")) if line[:4] == "0::/"), "")
    yield root / own
    yield from (root / parent for parent in Path(own).parents)


def usable_cores(root: Path = CGROUPS) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_words(group / "cpu.max") for group in _cgroups(root)]
    quotas.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    limits = [math.ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]
    return min([cores or 1, *limits])


def free_memory(root: Path = CGROUPS) -> int:
    """Bytes that this process can still fill."""
    limits = [word for group in _cgroups(root) for word in _words(group / "memory.max")]
    limits += _words(root / "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    room = [max(int(limit) - used, 0) for limit in limits if limit.isdigit()]
    return min([psutil.virtual_memory().available, *room])
