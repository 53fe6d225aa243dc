"""Keeps DeepSeek-V4's prefill moving when its sliding-window pool is smaller than the prompt.

SGLang admits a chunk by the window slots that are free, but frees those behind the window only
once it has admitted one. A prompt that has filled the pool therefore waits for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_hisparse_rocm.compat import release
from sglang_hisparse_rocm.compat.pools import has_window_ring
from sglang_hisparse_rocm.hooks.allocator import V4Allocator
from sglang_hisparse_rocm.patching.names import Need
from sglang_hisparse_rocm.patching.patch import Patch
from sglang_hisparse_rocm.planner.window_pool import check_size, is_short, largest_chunk


def refuse_too_small(allocator: Any) -> None:
    """SGLang starts with a pool of two pages, and then admits nothing."""
    if _has_window_pool(allocator) and not release.is_decode_server():
        check_size(allocator.size_swa, allocator.page_size)


def prefill_within_window_pool(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stock leaves a prompt that outgrows the pool, and all behind it, waiting for ever."""
    allocator, chunk = self.token_to_kv_pool_allocator, self.chunked_prefill_size
    if not _has_window_pool(allocator):
        return original(self, *args, **kwargs)
    page, unfinished = allocator.page_size, self.chunked_req
    if unfinished is not None and is_short(allocator.swa_available_size(), chunk, page):
        _free_behind_window(self, unfinished)

    largest = largest_chunk(allocator.size_swa, page)
    if (chunk is not None and chunk <= largest) or (
        unfinished is None and all(req.seqlen <= largest for req in self.waiting_queue)
    ):
        return original(self, *args, **kwargs)
    # Even an empty pool cannot take this prompt's chunk. With chunking off, that is all of it.
    self.chunked_prefill_size = max(page, largest_chunk(allocator.swa_available_size(), page))
    try:
        return original(self, *args, **kwargs)
    finally:
        self.chunked_prefill_size = chunk


def _has_window_pool(allocator: Any) -> bool:
    """False for the unified layout, where each request row has a ring of its own."""
    return isinstance(allocator, V4Allocator) and not has_window_ring(allocator)


def _free_behind_window(scheduler: Any, req: Any) -> None:
    # Freeing clears the slots' mapping, which the previous chunk's forward may still read.
    if (forward := scheduler.hisparse_coordinator.decode_producer_stream) is not None:
        torch.cuda.current_stream().wait_stream(forward)
    batch = ScheduleBatch(
        reqs=[req],
        req_to_token_pool=scheduler.req_to_token_pool,
        token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
        tree_cache=scheduler.tree_cache,
    )
    batch._evict_swa(req, release.length_of(req))


PATCHES = (
    Patch(
        "sglang.srt.managers.scheduler:Scheduler.get_new_batch_prefill",
        prefill_within_window_pool,
        needs=(Need("sglang.srt.managers.schedule_batch:ScheduleBatch._evict_swa"),),
    ),
)
