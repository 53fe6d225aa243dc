"""`python -m sglang.launch_server`, with two things as they are on ROCm.

- The stream barrier that SGLang has only on CUDA is off, since it would hide races.
- `sglang` is a namespace package, because the working directory holds a folder of that name.

Where TileLang is missing, V4 gets SGLang's Triton version of the one kernel that insists on it.

Python runs a main script again in each process that it spawns, so the schedulers get both.
"""

import runpy
import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from sglang_hisparse_rocm.system.installed import package_dir

BARRIER_OFF = "The stream barrier is off in {caller}, and sglang is a {kind} package"


def answer_as_rocm():
    kind = "regular" if sys.modules["sglang"].__spec__.origin else "namespace"
    print(BARRIER_OFF.format(caller=sys._getframe(1).f_code.co_name, kind=kind), flush=True)
    return False


def lift_the_barrier(module):
    module.is_war_barrier_enabled = answer_as_rocm


def do_without_tilelang(module):
    if package_dir("tilelang") is None:
        module.hc_split_sinkhorn = module._hc_split_sinkhorn_triton


CHANGES = {
    "sglang.srt.managers.utils": lift_the_barrier,
    "sglang.kernels.ops.layernorm.mhc": do_without_tilelang,
}


class ChangingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        CHANGES[self.name](module)


class ImageFinder:
    """Finds what Python does in the image, however SGLang is installed here."""

    def __init__(self, installed):
        self.installed = installed

    def find_spec(self, name, path=None, target=None):
        if name == "sglang":
            return PathFinder.find_spec(name, [str(Path.cwd())])
        if name.rpartition(".")[0] == "sglang":
            return PathFinder.find_spec(name, [str(self.installed)])
        if name in CHANGES:
            spec = PathFinder.find_spec(name, path)
            spec.loader = ChangingLoader(name, spec.origin)
            return spec
        return None


def become_like_rocm():
    sys.path[0] = str(Path.cwd())
    sys.meta_path.insert(0, ImageFinder(package_dir("sglang")))


if __name__ == "__main__":
    become_like_rocm()
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__mp_main__":
    become_like_rocm()
    import_module("sglang.launch_server")
