"""Host memory as a kernel sees it."""

from __future__ import annotations

import ctypes

import torch

from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.ops import jit


def device_address(tensor: torch.Tensor, device: torch.device) -> int:
    """Where kernels on `device` find `tensor`.

    Without shared virtual memory, registered host memory has another address on the device, and
    neighbouring registrations are not neighbours there: translate each layer's tensor for itself.
    """
    if tensor.device.type == device.type:
        return tensor.data_ptr()
    library = jit.load("host_memory.cu", jit.target_of(device))
    address = ctypes.c_void_p()
    with torch.cuda.device(device):
        status = library.symbols.device_address(
            ctypes.c_void_p(tensor.data_ptr()), ctypes.byref(address)
        )
    if status or address.value is None:
        raise HiSparseError(
            f"{device} cannot reach the HiSparse host pool ({library.explain(status)}). "
            "The pool must be pinned or registered; `hisparse-rocm doctor` checks that this works."
        )
    return address.value
