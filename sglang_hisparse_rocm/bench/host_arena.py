"""Host memory like SGLang's pool, with contents that can be checked on the device."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator

import torch

from sglang_hisparse_rocm.errors import HiSparseError

_CHUNK_WORDS = 1 << 24


def word_at(index: torch.Tensor) -> torch.Tensor:
    """The arena's 8-byte word at each index. No two are alike."""
    return (index + 1) * 0x5851F42D4C957F2D


@contextlib.contextmanager
def host_arena(size: int, device: torch.device) -> Iterator[torch.Tensor]:
    """`size` bytes from mmap, filled with `word_at` and registered with the device."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    words = torch.frombuffer(memory, dtype=torch.int64)
    runtime = torch.cuda.cudart() if device.type == "cuda" else None
    if runtime and int(runtime.cudaHostRegister(words.data_ptr(), size, 0)):
        raise HiSparseError(
            f"Could not pin {size / 2**30:.1f} GiB of host memory. "
            "`hisparse-rocm doctor` checks the limits on pinned memory."
        )
    try:
        for start in range(0, len(words), _CHUNK_WORDS):
            chunk = words[start : start + _CHUNK_WORDS]
            chunk.copy_(word_at(torch.arange(start, start + len(chunk), device=device)))
        yield words.view(torch.uint8)
    finally:
        if runtime:
            torch.cuda.synchronize()
            runtime.cudaHostUnregister(words.data_ptr())
