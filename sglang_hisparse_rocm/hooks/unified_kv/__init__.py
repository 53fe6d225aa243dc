"""HiSparse on DeepSeek-V4's unified KV layout, for launches that opt in.

Each layer keeps one tensor: the sliding-window ring, then its compressed rows. In a C4 layer those
rows become HiSparse's device slots. Attention adds the ring's size to a slot by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang_hisparse_rocm.config import parse_config
from sglang_hisparse_rocm.hooks.patch import Patch, stock
from sglang_hisparse_rocm.installed import sglang_source

# What the patches rely on and no signature shows.
_RELIED_ON = {
    "srt/mem_cache/allocator/hisparse.py": "def get_hisparse_kvcache",
    "srt/managers/hisparse_coordinator.py": "device_buffers=self.mem_pool_device.kv_buffer",
    "srt/layers/attention/dsv4/compressor_v2.py": "core_metadata.unified",
    "srt/layers/attention/dsv4/indexer.py": "c4_kv_pool.translate_loc_to_hisparse_device",
    "srt/layers/attention/deepseek_v4_backend_hip_radix.py": "self.unified.c4_out_loc = ",
}


def misfits() -> list[str]:
    """Why the opt-in cannot be served. Some of its patches without the rest would mix up rows."""
    if absent := _absent_from_source():
        return absent
    try:
        found = [misfit for patch in PATCHES for misfit in patch.misfits()]
        return found or [f"{p.dotted} was not patched" for p in PATCHES if not _is_applied(p)]
    except Exception as error:  # importing an unknown SGLang can fail in any way
        return [f"its modules cannot be loaded ({error!r})"]


def _absent_from_source() -> list[str]:
    lacking = (path for path, text in _RELIED_ON.items() if text not in sglang_source(path))
    return [f"{path} is not as the plugin expects" for path in lacking]


def _is_applied(patch: Patch) -> bool:
    target = patch.find()
    return stock(target) is not target


def lift_guard(original: Callable[[Any], None], server_args: Any) -> None:
    """SGLang's refusal of the layout is the last of its checks, so none is skipped."""
    try:
        original(server_args)
    except ValueError as error:
        opted_in = parse_config(server_args.hisparse_config).config.unified_kv
        if not (opted_in and "unified-KV path" in str(error)):
            raise


_PATCHES = (Patch("sglang.srt.arg_groups.hisparse_hook:validate_hisparse", lift_guard),)
PATCHES: tuple[Patch, ...] = () if _absent_from_source() else _PATCHES
