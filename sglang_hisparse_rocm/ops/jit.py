"""Builds a kernel source for a device with tvm-ffi, and calls its C entry points."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.ops.toolchain import find_compiler
from sglang_hisparse_rocm.resources import data_dir

_INDEX_BYTES = {torch.int32: 4, torch.int64: 8}


@dataclass(frozen=True)
class Target:
    """What a library is built for, and what its launch shapes come from."""

    platform: str = "cpu"  # "hip", "cuda" or "cpu"
    arch: str = ""  # "gfx942", or CUDA's "9.0"
    lanes: int = 64
    compute_units: int = field(default=4, compare=False)  # shapes launches, not builds
    flags: tuple[str, ...] = ()  # for the compiler and the linker
    kernels: Path = data_dir("kernels")  # noqa: RUF009


@functools.cache
def target_of(device: torch.device) -> Target:
    """The tensors choose the build: CPU tensors run the same source on CPU waves."""
    if device.type == "cpu":
        return Target()
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        platform, arch = "hip", card.gcnArchName.partition(":")[0]
    else:
        platform, arch = "cuda", f"{card.major}.{card.minor}"
    return Target(platform, arch, card.warp_size, card.multi_processor_count)


class Library:
    """A loaded build. `kernels/entry.h` is its other half."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.symbols = ctypes.PyDLL(path)  # keeps the GIL: CPU waves are not re-entrant
        self.symbols.status_text.restype = ctypes.c_char_p

    def entry(self, name: str) -> Callable[[bytes, int, int | None], int]:
        """An `HS_ENTRY`, which takes its params struct, the struct's size and a stream."""
        function = getattr(self.symbols, name)  # ctypes keeps it for the next call
        if function.argtypes is None:
            function.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p
        return function

    def launch(self, entry: str, device: torch.device, *fields: int) -> None:
        """Enqueue `entry` on the current stream. `fields` fill its params struct, in order."""
        params = struct.pack(f"{len(fields)}q", *fields)
        call = functools.partial(self.entry(entry), params, len(params))
        if device.type == "cpu":
            status = call(None)
        else:
            with torch.cuda.device(device):
                status = call(torch.cuda.current_stream().cuda_stream)
        if status:
            raise RuntimeError(f"The HiSparse kernel {entry} failed: {self.explain(status)}")

    def explain(self, status: int) -> str:
        return self.symbols.status_text(status).decode()


def indices_fields(vector: torch.Tensor) -> tuple[int, int, int]:
    """An int32 or int64 vector, as the kernels' `Indices`."""
    width, strides = _INDEX_BYTES.get(vector.dtype), vector.stride()
    if width is None or len(strides) != 1:
        raise TypeError(f"Expected an int32 or int64 vector, got {_describe(vector)}")
    return vector.data_ptr(), strides[0] * width, width == 8


def table_fields(table: torch.Tensor, dtype: torch.dtype, columns: int = 0) -> tuple[int, int]:
    """A matrix of at least `columns` contiguous columns, as the kernels' `Table`."""
    fits = table.dtype == dtype and table.ndim == 2 and table.shape[1] >= columns
    if not fits or (table.stride(1) != 1 and table.shape[1] > 1):
        raise TypeError(
            f"Expected a {dtype} matrix of {columns} or more contiguous columns, "
            f"got {_describe(table)}"
        )
    return table.data_ptr(), table.stride(0)


def refuse_under_capture(platform: str, action: str) -> None:
    if (
        platform != "cpu"
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise RuntimeError(
            f"HiSparse cannot {action} during graph capture. Run one step before it."
        )


@functools.cache
def load(source: str, target: Target, **defines: int) -> Library:
    """Build `kernels/<source>` unless it is cached. Ranks may call this at the same time."""
    refuse_under_capture(target.platform, "compile a kernel")
    find_compiler("cpu")  # it also links the GPU builds
    find_compiler(target.platform)
    try:
        return Library(_build(source, target, defines))
    except (RuntimeError, OSError) as error:
        raise HiSparseError(
            f"Building {source} for {target.platform} {target.arch} failed. Check that the "
            f"compiler works and that TVM_FFI_CACHE_DIR (default ~/.cache/tvm-ffi) is writable."
            f"\n{error}"
        ) from error


def _build(source: str, target: Target, defines: dict[str, int]) -> str:
    from tvm_ffi.cpp import build

    # tvm-ffi's cache key covers neither the architecture nor the headers' contents.
    name = f"hisparse_{Path(source).stem}_{target.platform}{target.arch}_{_digest(target.kernels)}"
    flags = [f"-D{key}={value}" for key, value in sorted(defines.items())] + list(target.flags)
    with _environment(_build_variables(target)):
        if target.platform == "cpu":
            return build(
                name,
                cpp_files=[str(target.kernels / "cpu" / "main.cpp")],
                extra_cflags=[
                    "-xc++",  # CXX may be hipcc, which would take the file for HIP
                    "-O1",
                    *flags,
                    f"-DHS_LANES={target.lanes}",
                    f"-DHS_SOURCE=../{source}",
                ],
                extra_ldflags=list(target.flags),
            )
        return build(
            name,
            cuda_files=[str(target.kernels / source)],
            extra_cuda_cflags=["-O3", *flags],
            # conda's and pip's CUDA toolkits have no lib64
            extra_ldflags=[f"-L{find_compiler(target.platform).parent.parent / 'lib'}"],
            backend=target.platform,
        )


def _build_variables(target: Target) -> dict[str, str]:
    variables = {"TVM_FFI_ROCM_ARCH_LIST": target.arch, "TVM_FFI_CUDA_ARCH_LIST": target.arch}
    if target.platform == "cuda":  # tvm-ffi would not follow a link to nvcc
        variables["CUDA_HOME"] = str(find_compiler("cuda").parent.parent)
    if shutil.which("ninja") is None:  # in a virtual environment that was not activated
        import ninja

        variables["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", os.defpath)])
    return variables


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(saved)


@functools.cache
def _digest(kernels: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(kernels.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
