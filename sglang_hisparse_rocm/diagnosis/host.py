"""The checks that need neither torch nor SGLang: memory, limits and network cards."""

from __future__ import annotations

import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from sglang_hisparse_rocm.diagnosis.finding import Finding, Status
from sglang_hisparse_rocm.node_memory import RESERVE_BYTES, NodeMemory, read_node_memory

_RESERVE_HUGEPAGES = "sysctl vm.nr_hugepages=N on the host, with N from `hisparse-rocm plan`"


def check_host(env: Mapping[str, str], sysfs: Path = Path("/sys")) -> Iterator[Finding]:
    memory, nics = read_node_memory(sysfs), _ionic_nics(sysfs)
    yield _free_memory(memory)
    yield _hugepages(memory, env)
    yield check_memlock(*resource.getrlimit(resource.RLIMIT_MEMLOCK))
    yield _ionic(nics, memory, env)


def check_memlock(soft: int, hard: int) -> Finding:
    if soft == resource.RLIM_INFINITY:
        return Finding("memlock", "ok", "unlimited")
    fix = "ulimit -l unlimited"
    if hard != resource.RLIM_INFINITY:
        fix = "start the container with --ulimit memlock=-1:-1, or raise memlock in limits.conf"
    detail = f"{soft / 2**20:,.0f} MiB; without CAP_IPC_LOCK, RDMA cannot register a larger pool"
    return Finding("memlock", "warning", detail, fix)


def _free_memory(memory: NodeMemory) -> Finding:
    detail = f"{memory.available / 1e9:,.0f} GB available of {memory.ceiling / 1e9:,.0f} GB"
    if memory.available > RESERVE_BYTES or memory.hugepages_free:
        return Finding("host memory", "ok", detail)
    detail += "; SGLang keeps 10 GiB free, which leaves nothing for the host pool"
    return Finding("host memory", "blocker", detail, "free memory, or raise the container's limit")


def _hugepages(memory: NodeMemory, env: Mapping[str, str]) -> Finding:
    wanted = env.get("SGLANG_HUGEPAGE_SIZE", "").strip().upper()
    detail = f"{memory.hugepages_free / 1e9:,.0f} GB free of {memory.hugepages_total / 1e9:,.0f} GB"
    fix = ""
    if wanted not in ("", "2MB", "1GB"):
        detail, fix = f"SGLang ignores SGLANG_HUGEPAGE_SIZE={wanted}", "set it to 2MB or 1GB"
    elif wanted and env.get("HSA_USERPTR_FOR_PAGED_MEM") == "0":
        detail = "HSA_USERPTR_FOR_PAGED_MEM=0 makes SGLang 0.5.23 and later ignore hugepages"
        fix = "unset HSA_USERPTR_FOR_PAGED_MEM"
    elif wanted and not memory.hugepages_free:
        detail, fix = f"{detail}, but SGLANG_HUGEPAGE_SIZE asks for them", _RESERVE_HUGEPAGES
    elif memory.hugepages_free and not wanted:
        detail += ", which SGLang uses only if asked"
        fix = "set SGLANG_HUGEPAGE_SIZE=2MB; the DeepSeek-V4 recipes do"
    return Finding("hugepages", "warning" if fix else "ok", detail, fix)


def _ionic(nics: list[str], memory: NodeMemory, env: Mapping[str, str]) -> Finding:
    if not nics:
        return Finding("ionic NICs", "ok", "none")
    needs = {
        _RESERVE_HUGEPAGES: not memory.hugepages_free,
        "set SGLANG_HUGEPAGE_SIZE=2MB": not env.get("SGLANG_HUGEPAGE_SIZE"),
        "unset HSA_USERPTR_FOR_PAGED_MEM": env.get("HSA_USERPTR_FOR_PAGED_MEM") == "0",
    }
    fix = "; ".join(step for step, needed in needs.items() if needed)
    status: Status = "warning" if fix else "ok"
    why = "; on 4 KiB pages they register about 4 GiB, too little for a decode server's host pool"
    return Finding("ionic NICs", status, ", ".join(nics) + why * bool(fix), fix)


def _ionic_nics(sysfs: Path) -> list[str]:
    """By driver too, since udev rules often rename them."""
    return sorted(
        nic.name
        for nic in (sysfs / "class/infiniband").glob("*")
        if nic.name.startswith("ionic") or (nic / "device/driver").resolve().name == "ionic"
    )
