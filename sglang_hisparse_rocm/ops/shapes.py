"""Launch shapes, from the device's wave width and number of compute units."""

from __future__ import annotations

from typing import NamedTuple

from sglang_hisparse_rocm.ops.jit import Target

_MAX_THREADS = 1024  # in a workgroup, on every target


class FetchShape(NamedTuple):
    groups_per_request: int
    requests_at_once: int
    threads: int


def resolve_threads(target: Target, slots: int) -> int:
    """Eight slots a thread, in whole waves."""
    waves = -(-slots // (8 * target.lanes))
    return min(waves * target.lanes, _MAX_THREADS)


def foreground_fetch(target: Target, batch: int) -> FetchShape:
    """Attention waits for this copy, so even one request spreads over a quarter of the device."""
    spread = min(target.compute_units // 4, 2 * target.compute_units // batch)
    return FetchShape(max(spread, 1), batch, 4 * target.lanes)


def background_fetch(target: Target, batch: int) -> FetchShape:
    """A compute unit that copies cannot compute: take one in 32, and fill it."""
    groups = max(target.compute_units // 32, 1)
    at_once = min(batch, groups)
    return FetchShape(groups // at_once, at_once, _MAX_THREADS)
