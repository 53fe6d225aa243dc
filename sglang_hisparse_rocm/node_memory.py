"""How much host memory this machine, or its container, can give to pinned pools."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import psutil

# What SGLang leaves to the system when it sizes a host pool.
RESERVE_BYTES = 10 << 30
HUGEPAGE_BYTES = 2 << 20

_CGROUP_LIMITS = ("fs/cgroup/memory.max", "fs/cgroup/memory/memory.limit_in_bytes")


class NodeMemory(NamedTuple):
    ceiling: int  # more than this cannot be pinned, whatever else is running
    available: int
    hugepages_total: int  # bytes in reserved hugepages, which `available` leaves out
    hugepages_free: int


def read_node_memory(sysfs: Path = Path("/sys")) -> NodeMemory:
    memory = psutil.virtual_memory()
    limit = min(_number(sysfs / name) or memory.total for name in _CGROUP_LIMITS)

    def hugepages(counter: str) -> int:
        pools = (sysfs / "kernel/mm/hugepages").glob("hugepages-*kB")
        return sum(_number(pool / counter) * int(pool.name[10:-2]) << 10 for pool in pools)

    reserved = hugepages("nr_hugepages")  # a container's limit does not count these
    ceiling = min(memory.total, limit + reserved)
    return NodeMemory(ceiling, min(memory.available, limit), reserved, hugepages("free_hugepages"))


def _number(path: Path) -> int:
    """0 for a file that is absent, or that says "max"."""
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return 0
