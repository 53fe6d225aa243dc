"""What happens between two decode forwards, at a cost that no request adds tensor work to."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from sglang_hisparse_rocm.hooks.ledger import Ledger
from sglang_hisparse_rocm.hooks.page_pool import slots_of
from sglang_hisparse_rocm.ops.upload import Indices, upload_together

_NOTHING = np.empty(0, np.int64)


class Backup(NamedTuple):
    host_slots: torch.Tensor
    device_slots: torch.Tensor


class DecodeStep:
    """Plans in numpy and uploads the plan once. A cell is an index into a flattened table."""

    def __init__(self, coordinator: Any, ledger: Ledger) -> None:
        allocator = coordinator.token_to_kv_pool_allocator
        self._ledger = ledger
        self._device_pool = allocator.hisparse_attn_allocator
        self._mapping = allocator.full_to_hisparse_device_index_mapping
        self._is_backed_up = coordinator._skip_first_backup
        self._newest_column = coordinator.device_buffer_size
        self._host_width = coordinator.req_to_host_pool.shape[1]
        self._host_table = coordinator.req_to_host_pool.view(-1)
        self._buffer_table = coordinator.req_to_device_buffer.view(-1)
        self._layer_tables = coordinator.req_device_buffer_token_locs.flatten(1)

    def run(self, rows: Indices, lengths: Indices, new_locs: torch.Tensor) -> Backup | None:
        """Grow buffers and host rows, and point each new entry at its buffer slot.

        Returns the entries that the previous forward wrote, which the host does not have yet.
        """
        ledger, ratio = self._ledger, self._ledger.compress_ratio
        entries, phase = np.divmod(lengths, ratio)
        growth = self._grow(rows, ledger.paged(entries))
        ledger.lengths[rows] = lengths

        (writing,) = (phase == 0).nonzero()
        (written,) = ((phase == 1 % ratio) & ~self._is_backed_up[rows]).nonzero()
        self._is_backed_up[rows] = False
        new_cells = self._buffer_cells(rows, entries - 1)[writing]
        old_rows, old_entries = rows[written], (lengths[written] - 1) // ratio - 1
        plan = (
            *growth,
            writing,
            new_cells,
            self._buffer_cells(old_rows, old_entries),
            old_rows * self._host_width + old_entries,
        )
        return self._apply(new_locs, *upload_together(plan, self._mapping.device))

    def _buffer_cells(self, rows: Indices, entries: Indices) -> Indices:
        return rows * self._ledger.whole_buffer + np.minimum(entries, self._newest_column)

    def _grow(self, rows: Indices, wanted: Indices) -> tuple[Indices, Indices, Indices, Indices]:
        """Take a page for each request that has outgrown its host row or its buffer."""
        ledger, page = self._ledger, self._ledger.page_size
        host_lack = wanted - ledger.host_sizes[rows]
        buffer_lack = np.minimum(wanted, ledger.whole_buffer) - ledger.buffer_sizes[rows]
        if (most := np.maximum(host_lack, buffer_lack).max(initial=0)) > page:
            raise RuntimeError("A request is decoding that HiSparse's coordinator never admitted.")
        if most == 0:
            return _NOTHING, _NOTHING, _NOTHING, _NOTHING

        for_host, for_buffer = rows[host_lack > 0], rows[buffer_lack > 0]
        host_need, buffer_need = len(for_host) * page, len(for_buffer) * page
        host_free, buffer_free = (
            ledger.host_pool.available_size(),
            self._device_pool.available_size(),
        )
        if host_need > host_free or buffer_need > buffer_free:
            raise RuntimeError(
                f"This decode step needs {buffer_need} device and {host_need} host slots, but "
                f"{buffer_free} and {host_free} are free. Ask check_decode_capacity first."
            )
        host_cells = host_slots = buffer_cells = buffer_slots = _NOTHING
        if host_need:
            host_cells = self._append_page(for_host, ledger.host_sizes, self._host_width)
            host_slots = ledger.host_pool.alloc(host_need).numpy()
        if buffer_need:
            buffer_cells = self._append_page(for_buffer, ledger.buffer_sizes, ledger.whole_buffer)
            buffer_slots = slots_of(self._device_pool.take(len(for_buffer)), page)
        return host_cells, host_slots, buffer_cells, buffer_slots

    def _append_page(self, rows: Indices, sizes: Indices, width: int) -> Indices:
        first_cells = rows * width + sizes[rows]
        sizes[rows] += self._ledger.page_size
        return (first_cells[:, None] + np.arange(self._ledger.page_size)).ravel()

    def _apply(self, new_locs: torch.Tensor, *plan: torch.Tensor) -> Backup | None:
        host_cells, host_slots, buffer_cells, buffer_slots, writing, new, old, old_host = plan
        if host_cells.numel():
            self._host_table.scatter_(0, host_cells, host_slots)
        if buffer_cells.numel():
            self._buffer_table.scatter_(0, buffer_cells, buffer_slots)
            every_layer = buffer_slots.int().expand(self._layer_tables.shape[0], -1)
            self._layer_tables.index_copy_(1, buffer_cells, every_layer)
        if writing.numel():
            if (ratio := self._ledger.compress_ratio) > 1:
                new_locs = new_locs.take(writing) // ratio
            self._mapping.scatter_(0, new_locs.long(), self._buffer_table.take(new))
        if not old.numel():
            return None
        return Backup(self._host_table.take(old_host), self._buffer_table.take(old))
