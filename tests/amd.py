"""The AMD compiler, for tests that build real gfx942 and gfx950 code."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT, require

ROCM = Path(os.environ.get("ROCM_HOME") or ROOT / ".venv" / "rocm")


def require_compiler():
    require((ROCM / "bin" / "hipcc").exists(), "An AMD compiler (`make amd-compiler`)")


def _llvm(tool, *arguments):
    path = os.pathsep.join([str(ROCM / "llvm" / "bin"), os.environ["PATH"]])
    program = shutil.which(f"llvm-{tool}-22", path=path) or shutil.which(f"llvm-{tool}", path=path)
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout


def code_object(library, folder):
    """Cut the device code out of a built library."""
    binary = Path(library).read_bytes()
    path = folder / "device.co"
    path.write_bytes(binary[binary.index(b"\x7fELF", binary.index(b"__CLANG_OFFLOAD_BUNDLE__")) :])
    return path


def facts(code):
    """The metadata of the code object's one kernel."""
    return dict(re.findall(r"\.(\w+): +'?([^\s']+)", _llvm("readelf", "--notes", code)))


def instructions(code):
    listing = _llvm("objdump", "-d", code)
    return [line.split("//")[0].strip() for line in listing.splitlines() if line.startswith("\t")]
