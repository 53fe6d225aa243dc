"""Has DeepSeek-V4's sparse prefill, which is CUDA's default, read its entries' device slots.

Stock gathers a prompt's entries from the GPU pool by their logical slots. Those agree only until
one pool hands out its pages in another order. Then it reads other requests' KV, or past the pool.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sglang_hisparse_rocm.compat.backports.backport import Backport, uses
from sglang_hisparse_rocm.compat.source import sglang_code

_SPARSE_RATIO = 4  # the only entries that HiSparse moves


def gather_device_slots(
    original: Callable[..., Any], self: Any, compress_ratio: int, *args: Any, **kwargs: Any
) -> Any:
    """A forward's first sparse layer lists the slots, and the others find that list."""
    is_new = compress_ratio not in self.compressed
    gather = original(self, compress_ratio, *args, **kwargs)
    if is_new and compress_ratio == _SPARSE_RATIO:
        gather.flat_token_ids = _on_device(gather.flat_token_ids)
    return gather


def gather_c4_device_slots(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    """The same, up to SGLang 0.5.20."""
    is_new = self.c4_flat_token_ids is None
    original(self, *args, **kwargs)
    if is_new:
        self.c4_flat_token_ids = _on_device(self.c4_flat_token_ids)


def _on_device(slots: torch.Tensor) -> torch.Tensor:
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import HiSparseC4DevicePool
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    pool = get_token_to_kv_pool().c4_kv_pool
    if not isinstance(pool, HiSparseC4DevicePool):
        return slots
    return pool.translate_loc_to_hisparse_device(slots)


def _gathers_logical_slots(module: Any) -> bool:
    """Stock could translate where it lists the slots, or where it reads them."""
    backend = sglang_code("srt/layers/attention/deepseek_v4_backend.py")
    reader = backend.definition("_forward_prefill_sparse")
    return not uses(module, "hisparse_device") and not reader.mentions("hisparse_device")


_CACHE = "sglang.srt.layers.attention.dsv4.sparse_prefill_utils:SparsePrefillChunkCache"
PATCHES = (
    Backport(f"{_CACHE}.ensure_compressed", gather_device_slots, is_needed=_gathers_logical_slots),
    Backport(f"{_CACHE}.ensure_c4", gather_c4_device_slots, is_needed=_gathers_logical_slots),
)
