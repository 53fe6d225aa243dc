"""Two places where the scheduler itself must know about HiSparse's pools."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang_hisparse_rocm.hooks.patch import Patch

logger = logging.getLogger(__name__)


def requeue_last_request(
    original: Callable[..., Any], *, batch: Any, request_retirer: Any
) -> tuple[list[Any], float, list[Any]]:
    """Stock aborts a lone request that cannot grow, though a staging request has the memory."""
    ledger = getattr(batch.token_to_kv_pool_allocator, "ledger", None)
    others_hold_memory = ledger is not None and ledger.rows_in_use() > 1
    if not others_hold_memory or len(batch.reqs) != 1 or batch.check_decode_mem():
        return original(batch=batch, request_retirer=request_retirer)

    from sglang.srt.managers.schedule_batch import _retract_victim

    (req,) = batch.reqs
    can_resume = _retract_victim(req, request_retirer=request_retirer, evict_for_req_count=0)
    batch.filter_batch(keep_indices=[])
    new_token_ratio = 1.0  # the estimate fell short, so admit with care
    return ([req], new_token_ratio, []) if can_resume else ([], new_token_ratio, [req])


def check_pools_when_idle(original: Callable[[Any], None], self: Any) -> None:
    """Stock turns its leak check off under HiSparse."""
    allocator = self.token_to_kv_pool_allocator
    ledger = getattr(allocator, "ledger", None)
    if ledger and (leaks := allocator.verify_byte_accounting()) and self.is_fully_idle():
        from sglang.srt.environ import envs

        message = f"HiSparse pool memory leak detected! The server is idle, but {'; '.join(leaks)}."
        if rows := ledger.rows_in_use():  # a session may keep its row, so this is no proof
            _warn_once(f"{message} {rows} request rows are still held.")
        elif envs.SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE.get():
            raise RuntimeError(
                f"{message} Set SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE=0 to serve regardless."
            )
        else:
            _warn_once(message)
    original(self)


@functools.lru_cache(maxsize=1)
def _warn_once(message: str) -> None:
    logger.warning(message)


PATCHES = (
    Patch("sglang.srt.managers.schedule_batch:retract_decode", requeue_last_request, optional=True),
    Patch("sglang.srt.managers.scheduler:Scheduler.on_idle", check_pools_when_idle),
)
