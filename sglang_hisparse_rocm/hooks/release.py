"""What the allocator and the coordinator need from SGLang, and differs between its releases."""

from __future__ import annotations

from typing import Any

from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator as BaseAllocator
from sglang.srt.mem_cache.allocator.hisparse import (
    DeepSeekV4HiSparseTokenToKVPoolAllocator as StockV4Allocator,
)
from sglang.srt.mem_cache.allocator.hisparse import HiSparseTokenToKVPoolAllocator as StockAllocator
from sglang.srt.runtime_context import get_context, get_disagg

__all__ = ["BaseAllocator", "StockAllocator", "StockV4Allocator"]

ALLOCATOR_MODULE = "sglang.srt.mem_cache.allocator.hisparse"


def row_of(req: Any) -> int:
    """The request's row in every per-request table."""
    return req.kv.req_pool_idx


def length_of(req: Any) -> int:
    """How many of the request's tokens have a logical slot."""
    return req.kv.kv_allocated_len


def set_length(req: Any, length: int) -> None:
    req.kv.kv_allocated_len = req.kv.kv_committed_len = req.extend_end = length


def is_decode_server() -> bool:
    """Whether prompts are prefilled elsewhere, and arrive in the host pool."""
    published = get_context().is_config_namespace_published("disagg")
    return published and get_disagg().disaggregation_mode == "decode"


def coordinator_options(shared_index_layers: Any, draft_tokens: int) -> dict[str, Any]:
    """The constructor's late additions, left out where they are not used."""
    options = {"shared_index_layers": shared_index_layers, "num_draft_tokens": draft_tokens}
    return {name: value for name, value in options.items() if value}
