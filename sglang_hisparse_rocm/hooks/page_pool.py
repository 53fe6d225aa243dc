"""A paged allocator whose free list is on the host, so that no call waits for the device's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from sglang_hisparse_rocm.hooks.release import BaseAllocator
from sglang_hisparse_rocm.ops.upload import Indices, upload, upload_together

# A page's state. A MAPPED page goes back with the logical page that points to it.
FREE, HELD, MAPPED = 0, 1, 2


def pages_of(slots: torch.Tensor, page_size: int) -> Indices:
    """The distinct pages under `slots`, in ascending order. Waits for the device."""
    pages = slots.cpu().numpy().ravel() // page_size
    run_starts = np.diff(pages, prepend=pages[:1] - 1) != 0  # leaves far less to sort
    return np.unique(pages[run_starts]).astype(np.int64)


def slots_of(pages: Indices, page_size: int) -> Indices:
    if page_size == 1:
        return pages
    return (pages[:, None] * page_size + np.arange(page_size)).ravel()


def refuse_double_free(pool: str, already_free: Indices) -> None:
    if len(already_free):
        raise RuntimeError(
            f"Double free in HiSparse's {pool} pool: {len(already_free)} of the pages are not in "
            f"use, starting with {already_free[:8].tolist()}. Nothing was freed."
        )


class PagePool(BaseAllocator):
    """Pages 1 to `size // page_size`. Page 0 takes the writes of padded tokens."""

    def __init__(self, name: str, like: Any) -> None:
        """Takes the place, and the shape, of stock's allocator `like`."""
        super().__init__(
            like.size, like.page_size, like.dtype, like.device, like.get_kvcache(), like.need_sort
        )
        self.name = name
        self.num_pages = self.size // self.page_size
        self._torch_device = torch.device(self.device)
        self.clear()

    def clear(self) -> None:
        self._stack = np.arange(self.num_pages, 0, -1, dtype=np.int64)
        self._height = self.num_pages
        self.state = np.full(self.num_pages + 1, FREE, np.uint8)

    def available_size(self) -> int:
        return self._height * self.page_size

    def get_all_free_pages(self) -> torch.Tensor:
        return upload(self._stack[: self._height].copy(), self._torch_device)

    def take(self, count: int, state: int = HELD) -> Indices:
        if count > self._height:
            raise RuntimeError(
                f"HiSparse's {self.name} pool has {self._height} free pages, not {count}."
            )
        self._height -= count
        pages = self._stack[self._height : self._height + count][::-1].copy()
        self.state[pages] = state
        return pages

    def give_back(self, pages: Indices) -> None:
        """Free distinct pages. They are handed out next, in the same order."""
        refuse_double_free(self.name, pages[self.state[pages] == FREE])
        self.state[pages] = FREE
        self._stack[self._height : self._height + len(pages)] = pages[::-1]
        self._height += len(pages)

    def free(self, free_index: torch.Tensor) -> None:
        self.give_back(pages_of(free_index, self.page_size))

    def alloc(self, need_size: int) -> torch.Tensor | None:
        if need_size > self.available_size():
            return None
        pages = self.take(need_size // self.page_size)
        return upload(slots_of(pages, self.page_size), self._torch_device)

    def alloc_decode(
        self, seq_lens: torch.Tensor, seq_lens_cpu: torch.Tensor, last_loc: torch.Tensor
    ) -> torch.Tensor | None:
        (opening,) = ((seq_lens_cpu.numpy() - 1) % self.page_size == 0).nonzero()
        if len(opening) > self._height:
            return None
        slots = last_loc.long() + 1
        if len(opening):
            first_slots = self.take(len(opening)) * self.page_size
            slots.scatter_(0, *upload_together((opening, first_slots), self._torch_device))
        return slots

    def alloc_extend(
        self,
        prefix_lens: torch.Tensor,
        prefix_lens_cpu: torch.Tensor,
        seq_lens: torch.Tensor,
        seq_lens_cpu: torch.Tensor,
        last_loc: torch.Tensor,
        extend_num_tokens: int,
    ) -> torch.Tensor | None:
        starts = prefix_lens_cpu.numpy()
        request, position = new_tokens(starts, seq_lens_cpu.numpy())
        offset = position % self.page_size
        opened = np.cumsum(offset == 0)
        count = int(opened[-1]) if len(opened) else 0
        if count > self._height:
            return None
        slots = np.append(0, self.take(count))[opened] * self.page_size + offset

        # The tokens that fill a request's last page follow a slot that only the device knows.
        (filling,) = (position - offset < starts[request]).nonzero()
        if not len(filling):
            return upload(slots, self._torch_device)
        slots[filling] = (position - starts[request])[filling] + 1
        result, where, whose = upload_together(
            (slots, filling, request[filling]), self._torch_device
        )
        return result.scatter_add_(0, where, last_loc.long().take(whose))


def new_tokens(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """The request and the position of every token of an extend batch."""
    counts = ends - starts
    request = np.repeat(np.arange(len(counts)), counts)
    return request, np.arange(len(request)) + (ends - np.cumsum(counts))[request]
