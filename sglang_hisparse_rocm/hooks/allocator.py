from sglang_hisparse_rocm.hooks.patch import Patch

PATCHES: tuple[Patch, ...] = ()
