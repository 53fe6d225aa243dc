"""Sends indices to the device without waiting for it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

Indices = npt.NDArray[np.int64]


def upload(indices: Indices, device: torch.device) -> torch.Tensor:
    """Copy on the current stream. On the CPU the result shares memory with `indices`."""
    tensor = torch.from_numpy(indices)
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would block. Torch keeps the pinned block until the copy has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_together(parts: Sequence[Indices], device: torch.device) -> Sequence[torch.Tensor]:
    """One copy for all the parts."""
    return upload(np.concatenate(parts), device).split_with_sizes([len(part) for part in parts])
