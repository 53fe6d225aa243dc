from typing import Any

import torch

from sglang_hisparse_rocm.hooks.patch import Patch


def prepare(coordinator: Any) -> torch.Tensor:
    layers = coordinator.lru_slots.shape[0]
    return torch.zeros(layers, 3, dtype=torch.int64, device=coordinator.device)


PATCHES: tuple[Patch, ...] = ()
