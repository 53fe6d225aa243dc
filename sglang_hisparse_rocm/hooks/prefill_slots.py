"""Translates the slots that a prefill selects with one kernel.

Stock indexes its mapping with them in every layer. That widens each of a chunk's millions of slots
to 64 bits, looks it up, and narrows it again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sglang_hisparse_rocm.compat.newest import is_newest
from sglang_hisparse_rocm.ops.translate import Translate
from sglang_hisparse_rocm.patching.patch import Patch


def build_kernel(original: Callable[..., None], self: Any, mapping: torch.Tensor, /) -> None:
    original(self, mapping)
    self.translate_selections = Translate(mapping)


def translate_in_one_pass(
    original: Callable[..., torch.Tensor], self: Any, slots: torch.Tensor, /
) -> torch.Tensor:
    """Only selections come as an int32 matrix, and all who pass one want int32 back."""
    if slots.ndim == 2 and slots.dtype == torch.int32 and not torch.compiler.is_compiling():
        return self.translate_selections(slots)
    return original(self, slots)


_MIXIN = "sglang.srt.mem_cache.base_hisparse_memory_pool:HiSparseDevicePoolMappingMixin"
_PATCHES = (
    Patch(f"{_MIXIN}.register_mapping", build_kernel),
    Patch(f"{_MIXIN}.translate_loc_to_hisparse_device", translate_in_one_pass),
)
PATCHES = _PATCHES if is_newest() else ()
