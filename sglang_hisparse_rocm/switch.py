"""The HISPARSE_ROCM environment variable."""

import os

from sglang_hisparse_rocm.errors import HiSparseError

VARIABLE = "HISPARSE_ROCM"
_MODES = ("auto", "on", "off")


def mode() -> str:
    """`auto` (act on ROCm only), `on` (also on CUDA) or `off`."""
    typed = os.environ.get(VARIABLE, "")
    value = typed.strip().lower() or "auto"
    if value not in _MODES:
        raise HiSparseError(
            f"{VARIABLE}={typed!r} is not a mode. "
            "Use auto (act on ROCm only), on (also on CUDA) or off."
        )
    return value


def is_wanted() -> bool:
    """Whether the plugin should act in this process."""
    if mode() != "auto":
        return mode() == "on"
    import torch

    return torch.version.hip is not None
