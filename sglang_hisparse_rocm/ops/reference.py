"""What the swap-in kernels do, said plainly. The tests hold the kernels to it, bit for bit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_hisparse_rocm.layout.limits import MAP_PAGE
from sglang_hisparse_rocm.ops.swap_in import Buffers, Outputs, Plan, Pools, Selection

_RUN = 64  # neighbouring slots in a paged window
_GOLDEN_RATIO = 2654435769  # its fraction, in 32 bits

# Each position's slot, and the (host row, slot) to fetch.
_Placed = tuple[dict[int, int], list[tuple[int, int]]]


@dataclass(frozen=True)
class _Usage:
    burst: int = 0
    steady: int = 0

    @classmethod
    def decode(cls, stored: int, slot: int = 0) -> _Usage:
        steady, burst = divmod((stored & 0xFFFF) ^ slot, 32)
        return cls(burst, steady)

    def encode(self, slot: int = 0) -> int:
        bits = (self.steady * 32 + self.burst) ^ slot
        return bits - 0x10000 if bits >= 0x8000 else bits

    def after_step(self, used: bool) -> _Usage:
        steady = self.steady - (self.steady + 30) // 32
        return _Usage(self.burst * 3 // 4 + 7 * used, steady + 63 * used)

    def worth(self) -> int:
        total = self.steady + 36 * self.burst
        dropped = max(total.bit_length() - 3, 0)
        return total >> dropped << dropped


class PagedLayer(NamedTuple):
    """`PagedTables` as one anchor sees them."""

    window: int
    sizes: torch.Tensor
    slot_rows: torch.Tensor
    map_pages: torch.Tensor
    host_rows: torch.Tensor
    map: torch.Tensor
    tenants: torch.Tensor  # by device row: twice the position, plus 1 if it is marked as used
    usage: torch.Tensor

    def map_indices(self, request: int, positions: torch.Tensor) -> torch.Tensor:
        return self.map_pages[request, positions // MAP_PAGE] * MAP_PAGE + positions % MAP_PAGE


def swap_in(
    selection: Selection, buffers: Buffers, pools: Pools, outputs: Outputs, threads: int
) -> None:
    """For pools that are flat byte tensors. `threads` only orders slots of equal worth."""

    def update(request: int, wanted: set[int], _: int) -> _Placed:
        return _update(buffers, request, wanted, threads)

    _serve(selection, [buffers.slots] * len(buffers.rows), buffers.rows, update, pools, outputs)


def paged_swap_in(
    selection: Selection, layer: PagedLayer, pools: Pools, outputs: Outputs, threads: int
) -> None:
    def update(request: int, wanted: set[int], newest: int) -> _Placed:
        return _update_paged(layer, request, wanted, newest, threads)

    _serve(selection, layer.sizes.tolist(), layer.slot_rows, update, pools, outputs)


def _serve(
    selection: Selection,
    sizes: list[int],
    slot_rows: torch.Tensor,
    update: Callable[[int, set[int], int], _Placed],
    pools: Pools,
    outputs: Outputs,
) -> None:
    selected_rows, plan, counters = outputs.selected_rows, outputs.plan, outputs.counters
    batch = len(selection.positions)
    real_batch = batch if selection.real_batch is None else int(selection.real_batch)
    for index in range(batch):
        selected_rows[index, : selection.top_k], plan.counts[index] = -1, 0
        if index >= real_batch:
            continue
        request, length = int(selection.requests[index]), int(selection.lengths[index])
        wanted = selection.positions[index, : selection.top_k].tolist()
        wanted = [position if column < length else -1 for column, position in enumerate(wanted)]
        valid = [position for position in wanted if 0 <= position < length]
        fetches: list[tuple[int, int]] = []
        if length <= sizes[request]:
            slot_of = {position: position for position in valid}
        else:
            slot_of, fetches = update(request, set(valid) - {length - 1}, length - 1)
            slot_of[length - 1] = sizes[request]

        rows = slot_rows[request].tolist()
        answer = [rows[slot_of[position]] if position in slot_of else -1 for position in wanted]
        selected_rows[index, : selection.top_k] = torch.tensor(answer)
        plan.counts[index] = len(fetches)
        for entry, (host_row, slot) in enumerate(fetches):
            plan.host_rows[index, entry], plan.device_rows[index, entry] = host_row, rows[slot]
        bad = len(wanted) - len(valid) - wanted.count(-1) + sum(row < 0 for row, _ in fetches)
        if counters is not None:
            counters += torch.tensor([len(valid) - len(fetches), len(fetches), bad])
    replay(plan, pools)


def _evict(usage: list[_Usage], is_hit: list[bool], count: int, threads: int) -> list[int]:
    """The `count` idle places of least worth, in the order in which the misses take them."""
    idle = [place for place, hit in enumerate(is_hit) if not hit]
    idle.sort(key=lambda place: (place % threads, place))
    evicted = sorted(idle, key=lambda place: usage[place].worth())[:count]
    if evicted:  # they are handed out in order, those of the greatest worth last
        cutoff = usage[evicted[-1]].worth()
        evicted.sort(key=lambda place: (usage[place].worth() == cutoff, place % threads, place))
    return evicted


def _update(buffers: Buffers, request: int, wanted: set[int], threads: int) -> _Placed:
    """Make `wanted` resident."""
    held = buffers.positions[request, : buffers.slots].tolist()
    stored = buffers.usage[request, : buffers.slots].tolist()
    usage = [_Usage.decode(bits, slot) for slot, bits in enumerate(stored)]
    slot_of = {position: slot for slot, position in enumerate(held) if position in wanted}
    missing = sorted(wanted - slot_of.keys())
    evicted = _evict(usage, [position in wanted for position in held], len(missing), threads)

    fetches = []
    for position, slot in zip(missing, evicted, strict=True):
        host_row = int(buffers.host_rows[request, position])
        fetches.append((host_row, slot))
        buffers.positions[request, slot] = position if host_row >= 0 else -1
        if host_row >= 0:
            slot_of[position] = slot
    after = [before.after_step(held[slot] in wanted) for slot, before in enumerate(usage)]
    for slot in evicted:
        after[slot] = _Usage().after_step(used=True)
    buffers.usage[request, : buffers.slots] = torch.tensor(
        [u.encode(s) for s, u in enumerate(after)]
    )
    return slot_of, fetches


def _window(size: int, slots: int, newest: int) -> list[int]:
    """`slots` of a cache's `size`: runs at even distances, moving on by a run at each length."""
    return _runs(size, slots, newest * _RUN % size if size > slots else 0)


def _runs(size: int, slots: int, start: int) -> list[int]:
    skipped = (size - slots) // -(-slots // _RUN)
    return [(start + place + place // _RUN * skipped) % size for place in range(slots)]


def _update_paged(
    layer: PagedLayer, request: int, wanted: set[int], newest: int, threads: int
) -> _Placed:
    """Make `wanted` resident. It searches the whole cache, which checks the kernel's map."""
    size = int(layer.sizes[request])
    rows = layer.slot_rows[request, :size].long()
    held, marked = (layer.tenants[rows] >> 1).tolist(), (layer.tenants[rows] & 1).tolist()
    stored = layer.usage[rows].tolist()
    slot_of = {position: slot for slot, position in enumerate(held) if position in wanted}
    missing = sorted(wanted - slot_of.keys())

    window = _window(size, layer.window, newest)
    usage = [_Usage.decode(stored[slot]) for slot in window]
    is_hit = [held[slot] in wanted for slot in window]
    evicted = [window[place] for place in _evict(usage, is_hit, len(missing), threads)]
    for slot, before, hit in zip(window, usage, is_hit, strict=True):
        stored[slot] = before.after_step(hit or marked[slot]).encode()
        marked[slot] &= hit
    if size > layer.window:
        for slot in slot_of.values():
            marked[slot] = 1

    fetches = []
    for position, slot in zip(missing, evicted, strict=True):
        host_row = int(layer.host_rows[request, position])
        fetches.append((host_row, slot))
        held[slot], marked[slot] = position if host_row >= 0 else -1, 0
        stored[slot] = _Usage().after_step(used=True).encode()
        if host_row >= 0:
            slot_of[position] = slot
            layer.map[layer.map_indices(request, torch.tensor(position))] = slot
    layer.tenants[rows] = (2 * torch.tensor(held) + torch.tensor(marked)).int()
    layer.usage[rows] = torch.tensor(stored, dtype=torch.int16)
    return slot_of, fetches


def verify(
    selection: Selection, layer: PagedLayer, pools: Pools, outputs: Outputs, listed: list[list[int]]
) -> None:
    """For `DraftSwapIn`. A request's misses may be in any order, and `listed` has the kernel's."""
    batch, drafts, _ = selection.positions.shape
    real_batch = batch if selection.real_batch is None else int(selection.real_batch)
    answers, plan = outputs.selected_rows, outputs.plan
    answers[:batch], plan.counts[:batch] = -1, 0
    for index in range(real_batch):
        request, settled = (
            int(selection.requests[index]),
            int(selection.lengths[index * drafts]) - 1,
        )
        lengths = settled + 1 + torch.arange(drafts)[:, None]
        positions = selection.positions[index].long()
        is_asked = torch.arange(selection.top_k) < lengths
        is_valid = is_asked & (positions >= 0) & (positions < lengths)
        size, rows = int(layer.sizes[request]), layer.slot_rows[request].tolist()
        wanted = set(positions[is_valid].tolist())
        slot_of = {position: position for position in wanted}
        fetches: list[tuple[int, int]] = []
        if size <= settled:
            earlier = {position for position in wanted if position < settled}
            slot_of, fetches = _update_for_drafts(layer, request, earlier, settled, listed[index])
            slot_of |= {settled + draft: size + draft for draft in range(drafts)}
        answers[index][is_valid] = torch.tensor(
            [rows[slot_of[p]] if p in slot_of else -1 for p in positions[is_valid].tolist()],
            dtype=torch.int32,
        )
        plan.counts[index] = len(fetches)
        for entry, (host_row, slot) in enumerate(fetches):
            plan.host_rows[index, entry], plan.device_rows[index, entry] = host_row, rows[slot]
        if outputs.counters is not None:
            served = answers[index] >= 0
            bad = is_asked & ~served & (positions != -1)
            outputs.counters.add_(
                torch.tensor([served.sum() - len(fetches), len(fetches), bad.sum()])
            )
    replay(plan, pools)


def _update_for_drafts(
    layer: PagedLayer, request: int, wanted: set[int], settled: int, order: list[int]
) -> _Placed:
    """Make resident all of `wanted` that is on the host. It searches the whole cache."""
    size = int(layer.sizes[request])
    rows = layer.slot_rows[request, :size].long()
    held, marked = (layer.tenants[rows] >> 1).tolist(), (layer.tenants[rows] & 1).tolist()
    stored, host_rows = layer.usage[rows].tolist(), layer.host_rows[request].tolist()
    slot_of = {position: slot for slot, position in enumerate(held) if position in wanted}
    turn = {position: turn for turn, position in enumerate(order)}
    missing = [position for position in wanted - slot_of.keys() if host_rows[position] >= 0]
    missing.sort(key=lambda position: turn.get(position, -1))

    start = (settled * _GOLDEN_RATIO % 2**32 * size >> 32) // _RUN * _RUN
    window = _runs(size, layer.window, start)
    usage = [_Usage.decode(stored[slot]) for slot in window]
    is_hit = [held[slot] in wanted for slot in window]
    evicted = [window[place] for place in _evict(usage, is_hit, len(missing), threads=1)]
    for slot in slot_of.values():
        marked[slot] = 1
    for slot, before in zip(window, usage, strict=True):
        stored[slot], marked[slot] = before.after_step(marked[slot]).encode(), 0
    for position, slot in zip(missing, evicted, strict=True):
        held[slot], slot_of[position] = position, slot
        stored[slot] = _Usage().after_step(used=True).encode()
        layer.map[layer.map_indices(request, torch.tensor(position))] = slot
    layer.tenants[rows] = (2 * torch.tensor(held) + torch.tensor(marked)).int()
    layer.usage[rows] = torch.tensor(stored, dtype=torch.int16)
    return slot_of, [(host_rows[position], slot_of[position]) for position in missing]


def adopt(layer: PagedLayer, request: int, first: int, end: int, in_order: bool) -> None:
    slots = torch.arange(first, end, dtype=torch.int32)
    rows = layer.slot_rows[request, first:end]
    layer.tenants[rows], layer.usage[rows] = 2 * (slots if in_order else -1), 0
    if in_order:
        layer.map[layer.map_indices(request, slots)] = slots


def restore(layer: PagedLayer, pools: Pools, request: int, cached: int, entries: int) -> None:
    slots, rows = torch.arange(entries), layer.slot_rows[request, :entries]
    wrong = (slots >= cached) | (layer.tenants[rows] >> 1 != slots)
    sources = layer.host_rows[request, :entries]
    replay(Plan(sources[wrong][None], rows[wrong][None], wrong.sum()[None]), pools)


def replay(plan: Plan, pools: Pools, real_batch: torch.Tensor | None = None) -> None:
    for index, count in enumerate(plan.counts.tolist()):
        if real_batch is None or index < int(real_batch):
            sources, destinations = plan.host_rows[index, :count], plan.device_rows[index, :count]
            taken = pools.layout.byte_offsets(sources[sources >= 0].numpy())
            placed = pools.layout.byte_offsets(destinations[sources >= 0].numpy())
            pools.device.numpy()[placed] = pools.host.numpy()[taken]
