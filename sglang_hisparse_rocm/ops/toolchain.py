"""Finds the compilers, where tvm-ffi's builder will look for them."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from sglang_hisparse_rocm.errors import HiSparseError

# Platform: the compiler, the variables that name its home, the usual home, and what provides it.
_GPU_COMPILERS = {
    "hip": ("hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm", "ROCm's hipcc and hip-dev packages"),
    "cuda": ("nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda", "the CUDA toolkit"),
}


def find_compiler(platform: str) -> Path:
    """The compiler for "hip", "cuda" or "cpu", or an error that names what to install."""
    if platform == "cpu":
        name = os.environ.get("CXX", "c++")
        if found := shutil.which(name.split()[0] if name.strip() else name):
            return Path(found)
        raise HiSparseError(
            f"The kernels are compiled on first use, but the C++ compiler {name!r} was not found. "
            "Install g++ (apt-get install g++), or set CXX to a C++17 compiler."
        )
    name, variables, usual_home, provider = _GPU_COMPILERS[platform]
    home = next(filter(None, map(os.environ.get, variables)), None)
    compiler = Path(home or usual_home, "bin", name)
    if home is None and (on_path := shutil.which(name)):
        compiler = Path(on_path).resolve()
    if not os.access(compiler, os.X_OK):
        raise HiSparseError(
            f"The kernels are compiled on first use, but {compiler} was not found. "
            f"Install {provider}, or set {variables[0]} to the folder that holds bin/{name}."
        )
    return compiler
