"""How much of the machine this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
NODES = Path("/sys/devices/system/node")
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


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


def node_cores(local_rank: int, local_ranks: int, root: Path = NODES) -> set[int]:
    """The usable cores of a rank's NUMA node, if the ranks divide evenly among nodes of one size.

    Otherwise, all of them.
    """
    usable = os.sched_getaffinity(0)
    listed = ({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} for node in root.glob("node*"))
    nodes = sorted((own for cores in listed if (own := cores & usable)), key=min)
    if len(set(map(len, nodes))) != 1 or local_ranks % len(nodes):
        return usable
    return nodes[local_rank * len(nodes) // local_ranks]


def free_memory(root: Path = CGROUPS) -> int:
    """Bytes that this process can still fill."""
    rooms = [_room(group, "max", "current", "") for group in _cgroups(root)]
    rooms.append(_room(root / "memory", "limit_in_bytes", "usage_in_bytes", "total_"))  # cgroup v1
    return int(min(psutil.virtual_memory().available, *rooms))


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> float:
    """A cgroup's usage is that of all its processes, and counts caches that it would give up."""
    limit, usage, stat = (_words(group / f"memory.{n}") for n in (limit_file, usage_file, "stat"))
    if not (limit and limit[0].isdigit()):
        return math.inf
    sizes = dict(zip(stat[::2], stat[1::2], strict=False))
    reclaimable = sum(int(sizes.get(prefix + kind, 0)) for kind in RECLAIMABLE)
    used = int(usage[0]) - reclaimable if usage else psutil.Process().memory_info().rss
    return max(int(limit[0]) - max(used, 0), 0)
