"""Sends gfx950's fused RoPE and KV write to the HiSparse slot of each new token."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from sglang_hisparse_rocm.hooks.backports.backport import Backport, uses

_METHODS = "sglang.srt.models.deepseek_common.attention_forward_methods"
_KERNEL = "fused_qk_rope_cat_and_cache_mla"  # SGLang imports it only on gfx950 with AITER on
_SLOTS_AT = 5  # after q_nope, q_pe, k_nope, k_pe and kv_cache


def write_to_device_slots(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stock passes logical slots, so new KV lands in another request's row, or past the pool."""
    from sglang.srt.mem_cache.hisparse_memory_pool import HiSparseDSATokenToKVPool
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    pool = get_token_to_kv_pool()
    if not isinstance(pool, HiSparseDSATokenToKVPool):
        return original(*args, **kwargs)
    logical = args[_SLOTS_AT]
    slots = pool.translate_loc_to_hisparse_device(logical).to(logical.dtype)
    return original(*args[:_SLOTS_AT], slots, *args[_SLOTS_AT + 1 :], **kwargs)


def _passes_logical_slots(module: Any) -> bool:
    return not uses(module, "hisparse_device")


def _is_the_rocm_path(module: Any) -> bool:
    # A patch reaches every module's name for the kernel, so a second would translate twice.
    has_own_module = importlib.util.find_spec(f"{_METHODS}.forward_mla_rocm") is not None
    return not has_own_module and _passes_logical_slots(module)


PATCHES = (
    Backport(
        f"{_METHODS}.forward_mla_rocm:{_KERNEL}",
        write_to_device_slots,
        is_needed=_passes_logical_slots,
    ),
    Backport(
        f"{_METHODS}.forward_mla:{_KERNEL}", write_to_device_slots, is_needed=_is_the_rocm_path
    ),
)
