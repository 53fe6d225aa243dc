"""Translates the slots of a forward's new KV once, where stock does it in every layer.

A translation lasts as long as the forward context in which it was made. SGLang opens one for each
run of the model, warm-ups and captures included, so every graph holds its own translation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from sglang_hisparse_rocm.compat.newest import is_newest
from sglang_hisparse_rocm.patching.names import Need
from sglang_hisparse_rocm.patching.patch import Patch

Translate = Callable[[Any, torch.Tensor], torch.Tensor]


class Forward:
    """One run of the model."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self._is_prefill = not (
            batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()
        )
        # The logical slots are kept too, so that no other tensor can come to have their id.
        self._known: dict[tuple[int, int, bool], tuple[torch.Tensor, torch.Tensor]] = {}

    def writes_to(self, slots: torch.Tensor) -> bool:
        halves = self.batch.tbo_children or ()
        return any(slots is batch.out_cache_loc for batch in (self.batch, *halves))

    def translated(self, translate: Translate, pool: Any, slots: torch.Tensor) -> torch.Tensor:
        is_captured = torch.cuda.is_current_stream_capturing()
        if is_captured and self._is_prefill:  # whose graph is in pieces, each with its own memory
            return translate(pool, slots)
        # A result from outside a capture would be a constant in the graph.
        key = id(pool), id(slots), is_captured
        if key not in self._known:
            self._known[key] = slots, translate(pool, slots)
        return self._known[key][1]


_forward: ContextVar[Forward | None] = ContextVar("forward", default=None)


def _current() -> Forward | None:
    """None for code that torch.compile traces, which outlives the forward."""
    return None if torch.compiler.is_compiling() else _forward.get()


def follow_forward(original: Callable[..., Any], ctx: Any, *, forward_batch: Any = None) -> Any:
    """A context without a batch continues the forward around it, as a half of that batch does."""
    context = original(ctx, forward_batch=forward_batch)
    if forward_batch is None or torch.compiler.is_compiling():
        return context
    return _as_one_forward(context, forward_batch)


@contextlib.contextmanager
def _as_one_forward(context: Any, batch: Any) -> Iterator[None]:
    outer = _forward.set(Forward(batch))
    try:
        with context:
            yield
    finally:
        _forward.reset(outer)


def translate_once(original: Translate, self: Any, slots: torch.Tensor, /) -> torch.Tensor:
    """gfx950's fused writes come here too."""
    if (forward := _current()) and forward.writes_to(slots):
        return forward.translated(original, self, slots)
    return original(self, slots)


def translate_v4_once(original: Translate, self: Any, slots: torch.Tensor, /) -> torch.Tensor:
    """V4 writes compressed entries, whose slots are in the attention backend's metadata."""
    if forward := _current():
        from sglang.srt.model_executor.forward_context import get_attn_backend

        metadata = getattr(get_attn_backend(), "forward_metadata", None)
        if slots is getattr(getattr(metadata, "core_metadata", None), "c4_out_loc", None):
            return forward.translated(original, self, slots)
    return original(self, slots)


_EXECUTOR, _CACHE = "sglang.srt.model_executor", "sglang.srt.mem_cache"
_PATCHES = (
    Patch(
        f"{_EXECUTOR}.forward_context:forward_context",
        follow_forward,
        needs=(Need(f"{_EXECUTOR}.forward_batch_info:ForwardBatch.tbo_children"),),
    ),
    Patch(
        f"{_CACHE}.hisparse_memory_pool:HiSparseDSATokenToKVPool.translate_loc_to_hisparse_device",
        translate_once,
    ),
    Patch(
        f"{_CACHE}.deepseek_v4_memory_pool:HiSparseC4DevicePool._translate_loc_to_hisparse_device",
        translate_v4_once,
    ),
)
PATCHES = _PATCHES if is_newest() else ()
