"""The launches that would die after the weights load, or serve wrong KV, and what to do instead.

A fix lists its alternatives with ", or", and each must give a launch that passes.
"""

from __future__ import annotations

from collections.abc import Iterator

from sglang_hisparse_rocm.launch.config import FLAG, ParsedConfig, subject_of
from sglang_hisparse_rocm.launch.facts import SKIP_COPIES, Launch
from sglang_hisparse_rocm.launch.rules import (
    backends,
    buffer_cap,
    disaggregation,
    minimax,
    prefix_cache,
    shapes,
    shared_pool,
    speculation,
    unified_kv,
)
from sglang_hisparse_rocm.launch.rules.buffer_cap import cap_problem
from sglang_hisparse_rocm.launch.rules.shapes import (
    DROP_HISPARSE,
    buffer_problem,
    context_problem,
    most_plugin_slots,
)
from sglang_hisparse_rocm.problems import Problem

__all__ = [
    "IDLE_CONFIG",
    "buffer_problem",
    "cap_problem",
    "context_problem",
    "find_problems",
    "find_warnings",
    "most_plugin_slots",
]

IDLE_CONFIG = Problem(
    FLAG, "has no effect without --enable-hisparse", f"add --enable-hisparse, or remove {FLAG}"
)


def find_problems(launch: Launch, parsed: ParsedConfig) -> list[Problem]:
    """Every reason to refuse the launch."""
    if launch.family == "dense":
        cause = (
            f"{launch.architecture} has no sparse attention that HiSparse can serve; "
            "--enable-hierarchical-cache, with the radix cache on, offloads the KV of such models"
        )
        return [*parsed.problems, Problem("--enable-hisparse", cause, DROP_HISPARSE)]
    return [
        *parsed.problems,
        *shapes.problems(launch, parsed),
        *buffer_cap.problems(launch, parsed),
        *minimax.problems(launch, parsed),
        *unified_kv.problems(launch, parsed),
        *prefix_cache.problems(launch, parsed),
        *shared_pool.problems(launch, parsed),
        *_scheduling(launch),
        *backends.problems(launch),
        *speculation.problems(launch, parsed),
        *disaggregation.problems(launch),
    ]


def find_warnings(launch: Launch, parsed: ParsedConfig) -> Iterator[Problem]:
    """Settings that start, but do not do what they seem to."""
    config = parsed.config
    for key in parsed.ignored:
        yield Problem(subject_of(key), "has no effect on HiSparse, and is ignored")
    if config.gave("swap_in_block_size") and launch.family != "minimax":
        yield Problem(subject_of("swap_in_block_size"), "has no effect on the plugin's kernel")
    if config.gave("top_k") and launch.index_topk not in (None, config.top_k):
        cause = f"{config.top_k} has no effect: the model selects {launch.index_topk} entries"
        yield Problem(subject_of("top_k"), cause)
    if launch.skips_copies:
        cause = "swap-in fetches no KV from the host, so answers are silently wrong"
        yield Problem(SKIP_COPIES, cause, "unset it; it is for timing the kernel")
    yield from disaggregation.warnings(launch)
    yield from buffer_cap.warnings(launch, parsed)
    yield from shared_pool.warnings(launch, parsed)


def _scheduling(launch: Launch) -> Iterator[Problem]:
    if launch.mixed_chunk:
        cause = "a prefill batch cannot carry HiSparse decode requests"
        yield Problem("--enable-mixed-chunk", cause, "remove --enable-mixed-chunk")
    if launch.streaming_sessions:
        cause = "HiSparse frees a request's KV when it ends, so a session's next turn would lack it"
        yield Problem("--enable-streaming-session", cause, "remove --enable-streaming-session")
    if launch.dcp_size > 1:
        cause = "each rank would hold a share of a request's KV, and HiSparse addresses it whole"
        yield Problem("--dcp-size", cause, f"remove --dcp-size, or {DROP_HISPARSE}")
    if launch.pp_size > 1 and launch.family == "dsa" and not launch.stock.swaps_in_later_stages:
        cause = "this SGLang's swap-in runs past the tables of every stage but the first"
        yield Problem("--pp-size", cause, "remove --pp-size, or install SGLang 1.0.1")
    if launch.role != "decode":
        yield from _prefilling(launch)


def _prefilling(launch: Launch) -> Iterator[Problem]:
    if launch.family == "v4" and launch.prefill_graph and launch.stock.rebinds_v4_selection:
        flag = "--cuda-graph-backend-prefill"
        cause = "in a prefill graph, HiSparse silently loses DeepSeek-V4's selection of KV"
        on_rocm = "remove what turns the prefill graph on; it is off by default on ROCm"
        yield Problem(flag, cause, on_rocm if launch.rocm else f"{flag} disabled")
    if setting := launch.pads_ranks_alike:
        cause = "while one rank prefills, the others would decode as prefills, without swap-in"
        fix = f"remove {setting}" if setting.startswith("--") else f"unset {setting}"
        yield Problem(setting, cause, f"{fix}, or {DROP_HISPARSE}")
