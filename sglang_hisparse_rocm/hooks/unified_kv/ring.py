"""Lets the scheduler see the sliding-window ring through HiSparse's allocator.

A ring costs one request row. Priced by the token instead, a long prompt waits for room that it
does not need, and the idle leak check counts a pool that is not there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def has_ring(original: Callable[[Any], bool], allocator: Any) -> bool:
    return original(getattr(allocator, "logical_attn_allocator", allocator))


def show_ring_cost(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.logical_attn_allocator.swa_req_ring:
        self.swa_ring_cost_tokens = self.logical_attn_allocator.swa_ring_cost_tokens
