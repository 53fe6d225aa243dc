"""Gives a decoding request the logprobs of the token ids that it asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang_hisparse_rocm.hooks.patch import Patch


def ask_for_the_requested_ids(original: Callable[..., Any], self: Any, reqs: list[Any]) -> Any:
    """Stock asks for every id in the prompt: a wrong answer, and a prompt-sized gather a step."""
    batch = original(self, reqs)
    if batch.return_logprob:
        batch.token_ids_logprobs = [req.logprob.token_ids_logprob for req in batch.reqs]
    return batch


PATCHES = (
    Patch(
        "sglang.srt.managers.scheduler:Scheduler._build_hisparse_decode_batch",
        ask_for_the_requested_ids,
    ),
)
