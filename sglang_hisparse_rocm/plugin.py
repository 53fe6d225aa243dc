"""The entry point that SGLang loads, and the table of what it changes."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from dataclasses import dataclass

from sglang_hisparse_rocm import __version__, switch
from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.hooks.late_import import after_import
from sglang_hisparse_rocm.hooks.patch import Patch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feature:
    """A module under `hooks` that exports `PATCHES`."""

    name: str
    purpose: str
    core: bool = False  # the core features share state, so they go in together or not at all

    def patches(self) -> tuple[Patch, ...]:
        return importlib.import_module(f"{__package__}.hooks.{self.name}").PATCHES


FEATURES = (
    Feature("allocator", "token allocator with truthful gates", core=True),
    Feature("coordinator", "decode remap without syncs", core=True),
    Feature("swap_in", "swap-in kernel and miss-plan replay", core=True),
    Feature("server_args", "backend policy, config and launch checks"),
    Feature("fused_topk", "fused-TopK remap on HIP"),
    Feature("host_pool", "host pool checked before it is pinned"),
    Feature("request_rows", "tables sized for the requests that fit"),
    Feature("logprobs", "requested token logprobs"),
    Feature("telemetry", "hit rates in the log and in Prometheus"),
    Feature("backports", "later releases' fixes to HiSparse call sites"),
    Feature("unified_kv", "opt-in for DeepSeek-V4's unified KV layout"),
    Feature("mori", "host pool registered with MoRI as host memory"),
)


@dataclass(frozen=True)
class Fit:
    """How one feature suits the installed SGLang."""

    feature: Feature
    misfits: tuple[str, ...]
    has_target: bool  # False where this release has no place for the feature


def survey() -> list[Fit]:
    """Check every feature against the installed SGLang, changing nothing."""
    return [_fit(feature) for feature in FEATURES]


def is_active() -> bool:
    """Whether SGLang has applied every core patch in this process."""
    return all(
        patch.is_applied() for feature in FEATURES if feature.core for patch in feature.patches()
    )


def register() -> None:
    """Install the plugin, or leave SGLang untouched and say why."""
    try:
        if not switch.is_wanted():
            return
    except HiSparseError as error:
        raise SystemExit(str(error)) from None  # SGLang would log any other exception and go on

    core = [feature for feature in FEATURES if feature.core]
    if misfits := [misfit for feature in core for misfit in _fit(feature).misfits]:
        _decline(misfits)
        return
    for feature in core:
        for patch in feature.patches():
            patch.register()
    for feature in FEATURES:
        if not feature.core:
            _register_standalone(feature)
    logger.info("sglang-hisparse-rocm %s is active", __version__)


def _fit(feature: Feature) -> Fit:
    try:
        patches = feature.patches()
        misfits = [misfit for patch in patches for misfit in patch.misfits()]
        return Fit(feature, tuple(misfits), any(patch.find() is not None for patch in patches))
    except Exception as error:  # importing an unknown SGLang can fail in any way
        return Fit(feature, (f"{feature.name} cannot be loaded ({error!r})",), has_target=False)


def _decline(misfits: list[str]) -> None:
    cause = f"sglang-hisparse-rocm does not fit the installed SGLang: {'; '.join(misfits)}."
    advice = "`hisparse-rocm doctor` has the details."
    if switch.mode() == "on":
        raise SystemExit(f"{cause} Unset {switch.VARIABLE} to run stock HiSparse. {advice}")
    logger.warning("%s Nothing was patched: stock HiSparse will run. %s", cause, advice)


def _register_standalone(feature: Feature) -> None:
    for patch in feature.patches():
        if patch.module in sys.modules:
            _register_if_it_fits(feature, patch)
        else:
            after_import(patch.module, functools.partial(_apply_late, feature, patch))


def _register_if_it_fits(feature: Feature, patch: Patch) -> None:
    if misfits := patch.misfits():
        logger.warning("sglang-hisparse-rocm runs without its %s: %s", feature.purpose, misfits[0])
    else:
        patch.register()


def _apply_late(feature: Feature, patch: Patch) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry

    _register_if_it_fits(feature, patch)
    HookRegistry.apply_hooks()
