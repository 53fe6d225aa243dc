"""The entry point that SGLang loads, and the table of what it changes."""

from __future__ import annotations

import logging

from sglang_hisparse_rocm import __version__, switch
from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.patching.feature import Feature, Fit
from sglang_hisparse_rocm.patching.installer import Installer
from sglang_hisparse_rocm.system.installed import sglang_source

logger = logging.getLogger(__name__)


def _backport(name: str) -> Feature:
    """A later release's fix to one of HiSparse's call sites."""
    return Feature("backports", f"{name.replace('_', ' ')} fix", module=f"compat.backports.{name}")


def _transfer(name: str, purpose: str) -> Feature:
    return Feature("transfer", purpose, module=f"hooks.transfer.{name}")


FEATURES = (
    Feature("allocator", "token allocator with truthful gates", core=True),
    Feature("coordinator", "decode remap without syncs", core=True),
    Feature("swap_in", "swap-in kernel and miss-plan replay", core=True),
    Feature("server_args", "backend policy, config and launch checks"),
    Feature("fused_topk", "fused-TopK remap on HIP"),
    Feature("decode_topk", "fused top-k in decode"),
    Feature("fused_indexer", "gfx950's fused indexer in decode"),
    Feature("whole_graphs", "no replays while every request is whole"),
    Feature("batch_size", "batch size written only when it changes"),
    Feature("new_slots", "new KV's slots translated once a step"),
    Feature("prefill_slots", "a prefill's selections translated in one pass"),
    Feature("early_decode", "decode while the prompt is copied to the host"),
    Feature("long_requests", "requests longer than the GPU pool"),
    Feature("prefix_cache", "prefix cache in host memory"),
    Feature("host_pool", "host pool checked before it is pinned"),
    Feature("shared_pool", "one host pool for the ranks of a group"),
    Feature("request_rows", "tables sized for the requests that fit"),
    Feature("logprobs", "requested token logprobs"),
    Feature("telemetry", "hit rates in the log and in Prometheus"),
    _backport("fused_kv_write"),
    _backport("v4_prefill"),
    _backport("v4_transfer"),
    _backport("v4_usage"),
    _backport("indexer_budget"),
    _backport("aborts"),
    _backport("pause"),
    _backport("retraction"),
    Feature("unified_kv", "opt-in for DeepSeek-V4's unified KV layout"),
    _transfer("destination", "KV transfer on any backend"),
    _transfer("handshake", "refusal of a mismatched prefill server"),
    _transfer("admission", "transfers admitted by their real need"),
    _transfer("late_writes", "pages held back from late writes"),
    _transfer("prefix_cache", "prefix cache on a decode server"),
    Feature("mori", "host pool registered with MoRI as host memory"),
)
_installer = Installer(FEATURES)


def register() -> None:
    """Install the plugin, or leave SGLang untouched and say why."""
    try:
        if not switch.is_wanted():
            return
    except HiSparseError as error:
        raise SystemExit(str(error)) from None  # SGLang would log any other exception and go on

    try:
        sglang_source("version.py")  # every feature is chosen by SGLang's source
    except HiSparseError as error:
        _decline(str(error))
        return
    _installer.install()
    if is_active():
        logger.info("sglang-hisparse-rocm %s is active", __version__)
    else:
        _decline(f"{_installer.refusal}.")


def is_active() -> bool:
    """Whether the core went in, in this process."""
    return _installer.is_active


def survey() -> list[Fit]:
    """Put in every feature that fits, whatever the switch, and say what became of each."""
    return _installer.survey()


def _decline(reason: str) -> None:
    cause = f"sglang-hisparse-rocm does not fit the installed SGLang: {reason}"
    advice = "`hisparse-rocm doctor` has the details."
    if switch.mode() == "on":
        raise SystemExit(f"{cause} Unset {switch.VARIABLE} to run stock HiSparse. {advice}")
    logger.warning("%s Nothing was patched: stock HiSparse will run. %s", cause, advice)
