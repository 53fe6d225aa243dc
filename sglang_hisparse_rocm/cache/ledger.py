"""What each request holds and will need, kept on the host. The gates answer from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from sglang_hisparse_rocm.ops.upload import Indices

_Count = TypeVar("_Count", int, Indices)


@dataclass(frozen=True)
class Sizes:
    """In KV entries, one for every `compress_ratio` tokens."""

    page: int
    compress_ratio: int
    buffer: int  # device_buffer_size
    scratch: int = 0  # what speculative swap-in takes beside the buffer
    may_grow: bool = True  # otherwise a request has its whole buffer from the start
    drafts: int = 0  # the tokens that a step verifies, where that is done in elastic buffers

    @property
    def lead(self) -> int:
        """How far past a request's certain length this step's drafts and the last's can reach."""
        return 2 * self.drafts

    @cached_property
    def stride(self) -> int:
        """The most tokens that one step adds to a length in the ledger."""
        return self.lead or 1

    @cached_property
    def tail(self) -> int:
        """The slots after a cache, for the newest entry or the drafts.

        They cover the lead, so a request that outgrows a cache and its tail certainly fills it.
        """
        return self.paged(self.stride)

    @cached_property
    def whole_buffer(self) -> int:
        return self.buffer + self.tail

    def paged(self, entries: _Count) -> _Count:
        return (entries + (self.page - 1)) // self.page * self.page

    def buffer_for(self, entries: int) -> int:
        """A buffer grows with its request, so it is never larger than what the prefill held."""
        if self.scratch or not self.may_grow:  # verification writes to the last page at once
            return self.whole_buffer
        return min(self.paged(entries), self.whole_buffer)

    def buffers_for(self, entries: Indices) -> Indices:
        return np.clip(self.paged(entries), self.buffer_for(0), self.whole_buffer)


class Census(NamedTuple):
    """Of the decoding requests."""

    whole: int
    cached: int
    level: int  # the smallest cache, in slots; 0 while every request is whole
    shrinks: int  # these two only grow
    grows: int


class Ledger:
    """Arrays are by request row."""

    def __init__(self, sizes: Sizes, held: Indices, most_slots: int) -> None:
        """No request ever holds more than `most_slots`."""
        self.sizes = sizes
        self.held = held  # the device slots of a decoding request's buffer
        self.pages = np.zeros((len(held), sizes.paged(most_slots) // sizes.page), np.int32)
        self.cache_sizes = np.full_like(held, sizes.buffer)  # the slot after these has the newest
        self.surplus = np.zeros(1, np.int64)  # all that is held above the floors; C++ adds to it
        self.lengths = np.zeros_like(held)  # in tokens; 0 until the request decodes
        self.is_staging = np.zeros(len(held), bool)
        self.is_backed_up = np.zeros(len(held), bool)  # the last entry is on the host already
        self.scratch: dict[int, Indices] = {}  # each request's pages for speculative swap-in
        self.prefill_pages: dict[int, list[Indices]] = {}  # by chunk, where buffers are elastic
        self.saved = np.zeros_like(held)  # the prompt's entries on the host, or on their way
        self.shared = np.zeros_like(held)  # the tokens whose pages the prefix tree owns
        self.all_shared = 0
        self.shrinks = self.grows = 0
        # On a decode server: the tokens that a request arrived with, and the most it can reach.
        self.booked = np.zeros((len(held), 2), np.int64)
        self.promised = 0  # the device slots that accepted requests take when they start to decode
        self._promises: dict[int, int] = {}

    def pages_of(self, row: int) -> Indices:
        """The buffer's pages, in slot order."""
        return self.pages[row, : self.held[row] // self.sizes.page].astype(np.int64)

    def entries_of(self, row: int) -> int:
        return int(self.lengths[row]) // self.sizes.compress_ratio

    def cached_rows(self) -> Indices:
        """The requests that do not have all their entries on the device."""
        return (self.lengths // self.sizes.compress_ratio > self.cache_sizes).nonzero()[0]

    def census(self) -> Census:
        sizes = self.cache_sizes[self.cached_rows()]
        whole = int(np.count_nonzero(self.lengths)) - len(sizes)
        level = int(sizes.min()) if len(sizes) else 0
        return Census(whole, len(sizes), level, self.shrinks, self.grows)

    def has_cached(self) -> bool:
        return len(self.cached_rows()) > 0

    def has_unsaved_entry(self, row: int) -> bool:
        """Whether the request's last forward wrote an entry that is not on its way to the host."""
        return self.lengths[row] % self.sizes.compress_ratio == 0 and not self.is_backed_up[row]

    def hold_more(self, rows: Indices, slots: Indices) -> None:
        before, floor = self.held[rows], self.sizes.whole_buffer
        self.surplus[0] += (np.maximum(before + slots, floor) - np.maximum(before, floor)).sum()
        self.held[rows] += slots

    def hold(self, row: int, slots: int) -> None:
        floor = self.sizes.whole_buffer
        self.surplus[0] += max(slots, floor) - max(self.held[row], floor)
        self.held[row] = slots

    def share(self, row: int, tokens: int) -> None:
        self.all_shared += tokens - int(self.shared[row])
        self.shared[row] = tokens

    def promise(self, row: int, slots: int) -> None:
        """Replaces the row's earlier promise."""
        self.promised += slots - self._promises.pop(row, 0)
        if slots:
            self._promises[row] = slots

    def promise_rest_of_buffer(self, row: int, prefilled: int) -> None:
        """A prefill's pages become the buffer. Only a speculating request may need more."""
        self.promise(row, max(0, self.sizes.buffer_for(prefilled) - self.sizes.paged(prefilled)))

    def take_prefill_pages(self, row: int) -> Indices:
        return np.concatenate([np.empty(0, np.int64), *self.prefill_pages.pop(row, ())])

    def growth(self, rows: Indices) -> int:
        """The device slots that the next decode step of `rows` cannot do without."""
        entries = (self.lengths[rows] + self.sizes.stride) // self.sizes.compress_ratio
        wanted = np.minimum(self.sizes.paged(entries), self.sizes.whole_buffer)
        return int(np.maximum(wanted - self.held[rows], 0).sum())

    def forget(self, row: int) -> None:
        self.hold(row, 0)
        self.share(row, 0)
        self.lengths[row] = self.saved[row] = self.booked[row] = 0
        self.is_staging[row] = self.is_backed_up[row] = False
        self.scratch.pop(row, None)
        self.promise(row, 0)
