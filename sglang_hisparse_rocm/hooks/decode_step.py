"""What happens between two decode forwards: bookkeeping in numpy, and two launches."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from sglang_hisparse_rocm.hooks.ledger import Ledger
from sglang_hisparse_rocm.ops import decode
from sglang_hisparse_rocm.ops.rows import V4_PACKED, RowLayout
from sglang_hisparse_rocm.ops.upload import Indices


class DecodeStep:
    """`rows` and `lengths` are the batch's request rows, and its lengths with the new token."""

    def __init__(self, coordinator: Any, ledger: Ledger) -> None:
        allocator = coordinator.token_to_kv_pool_allocator
        self._ledger = ledger
        self._device_pages = allocator.hisparse_attn_allocator.pages
        self._is_backed_up = coordinator._skip_first_backup
        tables = decode.Tables(
            coordinator.req_to_host_pool,
            coordinator.req_to_device_buffer,
            coordinator.req_device_buffer_token_locs,
            coordinator.device_buffer_size,
        )
        mapping = allocator.full_to_hisparse_device_index_mapping
        row_bytes = coordinator.item_size_bytes
        layout = V4_PACKED if row_bytes == V4_PACKED.row_bytes else RowLayout(row_bytes)
        self.bind = decode.Bind(tables, mapping, ledger.page_size, ledger.compress_ratio)
        self.back_up = decode.BackUp(tables, _layers(coordinator), layout)

    def grow(self, rows: Indices, lengths: Indices) -> decode.PerRequest:
        """Take a page for each host row and each buffer that the new entry does not fit in."""
        ledger = self._ledger
        entries = lengths // ledger.compress_ratio
        host_lack = entries - ledger.host_sizes[rows]
        buffer_lack = np.minimum(entries, ledger.whole_buffer) - ledger.buffer_sizes[rows]
        (for_host,), (for_buffer,) = (host_lack > 0).nonzero(), (buffer_lack > 0).nonzero()
        if max(host_lack[for_host].tolist() + buffer_lack[for_buffer].tolist(), default=0) > 1:
            raise RuntimeError("A request is decoding that HiSparse's coordinator never admitted.")
        host, device = ledger.host_pages, self._device_pages
        if len(for_host) > host.count or len(for_buffer) > device.count:
            raise RuntimeError(
                f"This decode step needs {len(for_buffer)} device and {len(for_host)} host pages, "
                f"but {device.count} and {host.count} are free. Ask check_decode_capacity first."
            )
        new_pages = decode.no_pages(len(rows), 2)
        if len(for_host):
            new_pages[for_host, 0] = host.take(len(for_host))
            ledger.host_sizes[rows[for_host]] += ledger.page_size
        if len(for_buffer):
            new_pages[for_buffer, 1] = device.take(len(for_buffer))
            ledger.buffer_sizes[rows[for_buffer]] += ledger.page_size
        return new_pages

    def unsaved_entries(self, rows: Indices, lengths: Indices) -> decode.PerRequest:
        """The row and position of each entry that the previous forward completed."""
        ratio, unsaved = self._ledger.compress_ratio, ~self._is_backed_up[rows]
        self._is_backed_up[rows] = False
        if ratio > 1:
            unsaved &= lengths % ratio == 1
        rows = rows[unsaved]
        entries = np.empty((len(rows), 2), np.int32)
        if len(rows):
            entries[:, 0], entries[:, 1] = rows, (lengths[unsaved] - (1 + ratio)) // ratio
        return entries


def _layers(coordinator: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    def of(pool: Any) -> list[torch.Tensor]:
        has_values = getattr(coordinator, "is_m3_hisparse", False)
        return [*pool.k_buffer, *pool.v_buffer] if has_values else list(pool.kv_buffer)

    pairs = zip(of(coordinator.mem_pool_device), of(coordinator.mem_pool_host), strict=True)
    return [(on_device, on_host) for on_device, on_host in pairs if len(on_device)]
