"""The swap-in kernels on tensors: resolve a selection, then fetch what it misses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_hisparse_rocm.limits import check_shape
from sglang_hisparse_rocm.ops import jit, shapes
from sglang_hisparse_rocm.ops.host_memory import device_address
from sglang_hisparse_rocm.ops.jit import Target, indices_fields, table_fields
from sglang_hisparse_rocm.ops.rows import RowLayout

COUNTERS = ("hits", "misses", "bad_positions")


@dataclass(frozen=True)
class Buffers:
    """One layer's hot buffers, with a row for each request."""

    slots: int  # B; slot B, past these, holds the newest position
    positions: torch.Tensor  # int32: the position in each slot, or -1
    rows: torch.Tensor  # int32: each slot's row in the device pool
    usage: torch.Tensor  # int16: the eviction policy's state; 0, 1, 2, ... is the empty state
    host_rows: torch.Tensor  # int64: each position's row in the host pool


@dataclass(frozen=True)
class Selection:
    """What attention will read in one layer, with a row for each request of the batch."""

    top_k: int
    positions: torch.Tensor  # int32
    requests: torch.Tensor  # int32 or int64: rows of the buffers
    lengths: torch.Tensor  # int32 or int64
    real_batch: torch.Tensor | None = None  # int32 [1]: the rows from here on are padding


class Plan(NamedTuple):
    """The rows that each request of the batch must fetch."""

    host_rows: torch.Tensor  # int64
    device_rows: torch.Tensor  # int32
    counts: torch.Tensor  # int32

    @classmethod
    def empty(cls, batch: int, capacity: int, device: torch.device | str) -> Plan:
        return cls(
            torch.zeros(batch, capacity, dtype=torch.int64, device=device),
            torch.zeros(batch, capacity, dtype=torch.int32, device=device),
            torch.zeros(batch, dtype=torch.int32, device=device),
        )

    def first(self, batch: int) -> Plan:
        return Plan(*(tensor[:batch] for tensor in self))


def build_resolve(target: Target, top_k: int, slots: int, context: int) -> jit.Library:
    check_shape(top_k, slots, context)
    threads = shapes.resolve_threads(target, slots)
    granule = 1024 * threads  # a directory word for each thread; contexts within it share a build
    context = context if context <= 32 * top_k else -(-context // granule) * granule
    return jit.load(
        "resolve.cu",
        target,
        HS_TOP_K=top_k,
        HS_SLOTS=slots,
        HS_CONTEXT=max(context, 32 * top_k),
        HS_THREADS=threads,
    )


def build_fetch(target: Target, layout: RowLayout) -> jit.Library:
    return jit.load("fetch.cu", target, **layout.defines())


def trial_build(target: Target | None = None) -> jit.Library:
    """Build and load the kernels in their usual shape, for this machine's GPU or else its CPU."""
    target = target or jit.target_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    build_fetch(target, RowLayout(576))
    return build_resolve(target, top_k=2048, slots=4096, context=1 << 17)


def resolve(
    selection: Selection,
    buffers: Buffers,
    selected_rows: torch.Tensor,
    plan: Plan,
    counters: torch.Tensor,
    target: Target | None = None,
) -> None:
    """Write each position's device row, or -1; update the buffers, the plan and the counters."""
    device, batch = selection.positions.device, len(selection.positions)
    top_k, slots, context = selection.top_k, buffers.slots, buffers.host_rows.shape[1]
    library = build_resolve(target or jit.target_of(device), top_k, slots, context)
    batch_wide = (selected_rows, selection.requests, selection.lengths, *plan)
    if any(len(tensor) < batch or tensor.device != device for tensor in batch_wide):
        raise ValueError(f"Every per-request tensor needs {batch} rows and must be on {device}")
    if batch == 0:
        return
    library.launch(
        "resolve",
        device,
        *table_fields(selection.positions, torch.int32, top_k),
        *table_fields(selected_rows, torch.int32, top_k),
        *indices_fields(selection.requests),
        *indices_fields(selection.lengths),
        _int32_address(selection.real_batch),
        *table_fields(buffers.positions, torch.int32, slots),
        *table_fields(buffers.rows, torch.int32, slots + 1),
        *table_fields(buffers.usage, torch.int16, slots),
        *table_fields(buffers.host_rows, torch.int64),
        context,
        *_plan_fields(plan, top_k),
        counters.data_ptr(),
        batch,
    )


def fetch(
    plan: Plan,
    host_pool: torch.Tensor,
    device_pool: torch.Tensor,
    layout: RowLayout,
    real_batch: torch.Tensor | None = None,
    beside_compute: bool = False,
    target: Target | None = None,
) -> None:
    """Copy the plan's rows. `beside_compute` keeps to a few compute units."""
    device, batch = device_pool.device, len(plan.host_rows)
    target = target or jit.target_of(device)
    library = build_fetch(target, layout)
    pools = device_address(host_pool, device), device_pool.data_ptr()
    if any(address % 16 for address in pools):
        raise ValueError("The host and device KV pools must be aligned to 16 bytes")
    if batch == 0:
        return
    shape = shapes.background_fetch if beside_compute else shapes.foreground_fetch
    library.launch(
        "fetch",
        device,
        *_plan_fields(plan, 1),
        _int32_address(real_batch),
        *pools,
        batch,
        *shape(target, batch),
    )


def _plan_fields(plan: Plan, capacity: int) -> tuple[int, ...]:
    return (
        *table_fields(plan.host_rows, torch.int64, capacity),
        *table_fields(plan.device_rows, torch.int32, capacity),
        _int32_address(plan.counts),
        min(plan.host_rows.shape[1], plan.device_rows.shape[1]),
    )


def _int32_address(vector: torch.Tensor | None) -> int:
    if vector is None:
        return 0
    if vector.dtype != torch.int32 or not vector.is_contiguous():
        raise TypeError(f"Expected a contiguous int32 vector, got {vector.dtype}")
    return vector.data_ptr()
