"""Looks up the device slots of many logical ones."""

from __future__ import annotations

import torch

from sglang_hisparse_rocm.ops import jit
from sglang_hisparse_rocm.ops.decode import current_stream
from sglang_hisparse_rocm.ops.structs import Address, Struct


class TranslateParams(Struct):
    mapping: Address
    mapping_size: int
    logical_slots: Address
    device_slots: Address
    count: int


class Translate:
    """Gives -1 for a slot outside the mapping, as padding is."""

    def __init__(self, mapping: torch.Tensor) -> None:
        if mapping.dtype != torch.int64 or mapping.stride() != (1,):
            raise TypeError(f"Expected a contiguous int64 vector, got {mapping.dtype}")
        library = jit.load("translate.cu", jit.target_of(mapping.device))
        self._entry, self._mapping = library.entry("translate", TranslateParams), mapping
        self._params = TranslateParams(mapping=mapping.data_ptr(), mapping_size=len(mapping))

    def __call__(self, logical_slots: torch.Tensor) -> torch.Tensor:
        """int32 to int32, in any shape, on the current stream."""
        device, params = self._mapping.device, self._params
        if logical_slots.dtype != torch.int32 or logical_slots.device != device:
            raise TypeError(f"Expected int32 slots on {device}, got {logical_slots.dtype}")
        logical_slots = logical_slots.contiguous()
        device_slots = torch.empty_like(logical_slots)
        if count := logical_slots.numel():
            params.logical_slots = logical_slots.data_ptr()
            params.device_slots, params.count = device_slots.data_ptr(), count
            stream = None if device.type == "cpu" else current_stream(device).cuda_stream
            self._entry.launch_on(params, stream)
        return device_slots
