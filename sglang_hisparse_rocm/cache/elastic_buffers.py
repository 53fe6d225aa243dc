"""Buffers as large as the pool allows: carries out what `residency` decides.

The host has every entry, so a buffer's pages above its floor can be taken back without a copy.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from sglang_hisparse_rocm.cache.allocator import Allocator
from sglang_hisparse_rocm.cache.free_list import slots_of
from sglang_hisparse_rocm.cache.ledger import Ledger
from sglang_hisparse_rocm.cache.map_pages import LOOKAHEAD, MapPages, pages_needed
from sglang_hisparse_rocm.cache.page_pool import new_tokens
from sglang_hisparse_rocm.cache.residency import Residency, Resize
from sglang_hisparse_rocm.cache.streams import Streams
from sglang_hisparse_rocm.ops import decode
from sglang_hisparse_rocm.ops.paged import WHOLE, PagedTables
from sglang_hisparse_rocm.ops.upload import Indices, upload, upload_together

# Decode steps between a request's coming or going and a new level. The next prompt in the queue
# often wants the pages back.
PATIENCE = 8


class ElasticBuffers:
    def __init__(
        self,
        allocator: Allocator,
        ledger: Ledger,
        streams: Streams,
        host_rows: torch.Tensor,
        layers: decode.Layers,
        anchors: Sequence[int],
        top_k: int,
    ) -> None:
        """`anchors` names, for each layer, the layer whose selection it uses."""
        sizes, requests = ledger.sizes, len(ledger.held)
        map_pages = pages_needed(allocator.logical.capacity // sizes.compress_ratio, requests)
        self.paged = PagedTables(
            anchors=anchors,
            requests=requests,
            most_slots=ledger.pages.shape[1] * sizes.page,
            device_rows=allocator.device_pages.capacity + sizes.page,
            map_page_count=map_pages,
            host_rows=host_rows,
            layers=layers,
            floor=sizes.buffer,
            top_k=top_k,
        )
        self.tables = decode.Tables(host_rows, self.paged.slot_rows[None], self.paged.sizes)
        self._map_pages = MapPages(self.paged.map_pages, map_pages)
        self._allocator, self._free = allocator, allocator.device_pages
        self._ledger, self._sizes = ledger, sizes
        self._streams, self._residency = streams, Residency(ledger)
        self._back_up, self.load = decode.BackUp(self.tables, layers), decode.Load(layers)
        allocator.make_room, allocator.rows_own_pages = self.make_room, True
        self._steps, self._level_out_at = 0, -1
        self._steps_between_looks = LOOKAHEAD // sizes.stride

    def claim(self, row: int, entries: int, prefilled: Indices) -> None:
        """A prefill's pages become the buffer. A received prompt is loaded if there is room."""
        ledger, sizes, most = self._ledger, self._sizes, self._ledger.pages.shape[1]
        count = sizes.paged(entries) // sizes.page
        if len(prefilled):
            # It keeps a page even before its first entry: retracting it then always frees one.
            kept = min(max(count, 1), most)
            if count > most:
                self._streams.join([row])
            self._free.give_back(prefilled[kept:])
            self._append(row, prefilled[:kept])
            self._set_size(row, WHOLE)
            if count > most:
                self._place(row, entries, most * sizes.page - sizes.tail)
        else:
            floor = sizes.buffer_for(entries) // sizes.page
            self.make_room(floor)
            ledger.cache_sizes[row] = 0
            fits = count <= max(floor, min(self._free.count, most))
            self._place(row, entries, WHOLE if fits else sizes.buffer)
        self._level_out_soon()

    def clear(self, row: int) -> None:
        self._map_pages.release(row)
        self._level_out_soon()

    def make_room(self, pages: int) -> None:
        if pages > self._free.count:
            self._resize(self._residency.shrink(pages - self._free.count))

    def make_room_for_step(self, rows: Indices) -> None:
        self._resize(self._residency.shrink(-self._free.count, stepping=rows))

    def save_newest(self, rows: list[int]) -> None:
        """The newest entry would reach the host a step late. Later work finds them all there."""
        ledger, stream = self._ledger, self._streams.join(rows)
        if unsaved := [row for row in rows if ledger.has_unsaved_entry(row)]:
            entries = [number for row in unsaved for number in (row, ledger.entries_of(row) - 1)]
            self._back_up(stream, array("i", entries))
            ledger.is_backed_up[unsaved] = True

    def catch_up(self, rows: Indices) -> None:
        """Whole requests among `rows` take the pages for their lengths in the ledger, or shrink."""
        ledger, page, table = self._ledger, self._sizes.page, self.paged.slot_rows
        may_lack = np.count_nonzero(ledger.lengths[rows] > ledger.held[rows])  # the quick look
        if not may_lack or not (lacks := self._lacks(rows)).any():
            return
        outgrows_table = (ledger.held[rows] + lacks).max() > table.shape[1]
        if outgrows_table or lacks.sum() > self._free.available_size():
            self._resize(self._residency.shrink(-self._free.count, stepping=rows, by=0))
            lacks = self._lacks(rows)
        whose, slots = new_tokens(ledger.held[rows], ledger.held[rows] + lacks)
        pages = self._free.take(len(slots) // page)
        ledger.pages[rows[whose[::page]], slots[::page] // page] = pages
        ledger.hold_more(rows, lacks)
        where, device_rows = upload_together(
            (rows[whose] * table.shape[1] + slots, slots_of(pages, page)), table.device
        )
        table.view(-1).index_copy_(0, where, device_rows.int())

    def _lacks(self, rows: Indices) -> Indices:
        ledger = self._ledger
        slots = self._sizes.paged(ledger.lengths[rows]) - ledger.held[rows]
        return np.where(ledger.cache_sizes[rows] == WHOLE, np.maximum(slots, 0), 0)

    def before_step(self) -> None:
        """Goes by the count of steps, which is the same on every rank."""
        self._steps += 1
        if self._steps == self._level_out_at:
            self._level_out()
        if self._steps % self._steps_between_looks == 0:
            for row in self._ledger.cached_rows().tolist():
                self._map_pages.cover(row, self._ledger.entries_of(row))

    def _level_out_soon(self) -> None:
        if self._level_out_at <= self._steps:
            self._level_out_at = self._steps + PATIENCE

    def _level_out(self) -> None:
        spare = self._free.count - self._ledger.promised // self._sizes.page
        plan = self._residency.level_out(spare)
        restored = [resize for resize in plan if resize.size == WHOLE]
        if len(restored) > 1:  # each is a copy that the whole batch waits for
            self._level_out_at = self._steps + 1
        self._resize([resize for resize in plan if resize.size != WHOLE] + restored[:1])

    def _resize(self, plan: list[Resize]) -> None:
        if not plan:
            return
        ledger = self._ledger
        self.save_newest([row for row, _ in plan])  # their slots are about to move
        # Those that give pages go before those that take them.
        tail = self._sizes.tail
        for _, row, size in sorted(
            (size + tail > ledger.held[row], row, size) for row, size in plan
        ):
            grows = size > ledger.cache_sizes[row]
            ledger.grows += int(grows)
            ledger.shrinks += not grows
            self._place(row, ledger.entries_of(row), size)

    def _place(self, row: int, entries: int, size: int) -> None:
        """Needs all `entries` on the host, and no other stream at work on the request."""
        ledger, page = self._ledger, self._sizes.page
        before, pages = int(ledger.cache_sizes[row]), ledger.pages_of(row)
        count = (self._sizes.paged(entries) if size == WHOLE else size + self._sizes.tail) // page
        if count < len(pages):
            self._free.give_back(pages[count:])
            # Its decoded tokens point at those pages, which may be a prefill's when it is freed.
            # Those that drafts have yet to reach have no host row, and clear the padding page.
            self._allocator.unmap(self.tables.host_slots[row, :entries:page].clamp(min=0) // page)
            ledger.hold(row, count * page)
        else:
            self._append(row, self._free.take(count - len(pages)))
        self._set_size(row, size)

        if size == WHOLE:
            self.paged.restore(row, before, entries)
            self._map_pages.release(row)
            return
        self._map_pages.cover(row, entries)
        if before == WHOLE:
            self.paged.adopt(row, 0, size, in_order=True)
        elif size > before:
            self.paged.adopt(row, before, size, in_order=False)
        if self._sizes.compress_ratio > 1:  # the next step may write no entry of its own there
            newest = self.paged.slot_rows[row, size : size + 1]
            self.load(self.tables.host_slots[row, entries - 1 : entries], newest)

    def _append(self, row: int, pages: Indices) -> None:
        if len(pages):
            ledger, page, table = self._ledger, self._sizes.page, self.paged.slot_rows
            start, end = int(ledger.held[row]), int(ledger.held[row]) + len(pages) * page
            ledger.pages[row, start // page : end // page] = pages
            ledger.hold(row, end)
            table[row, start:end] = upload(slots_of(pages, page), table.device)

    def _set_size(self, row: int, size: int) -> None:
        self._ledger.cache_sizes[row] = size
        self.paged.sizes[row].fill_(size)
