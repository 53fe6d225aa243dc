"""How KV rows lie in a pool. `kernels/rows.h` is the kernels' side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from sglang_hisparse_rocm.errors import HiSparseError

_PAGE_ROWS, _PAGE_BYTES, _VALUE_BYTES, _SCALE_BYTES = 64, 37440, 576, 8


@dataclass(frozen=True)
class RowLayout:
    row_bytes: int
    packed: bool = False  # DeepSeek-V4's pages: 64 values, then their scales

    def __post_init__(self) -> None:
        if not self.packed and (self.row_bytes <= 0 or self.row_bytes % 16):
            raise HiSparseError(
                f"KV rows are {self.row_bytes} bytes, but the kernels copy whole 16-byte pieces. "
                "Set HISPARSE_ROCM=off to run this model on SGLang's own kernel."
            )

    def defines(self) -> dict[str, int]:
        return {"HS_ROW_BYTES": self.row_bytes, "HS_PACKED": int(self.packed)}

    def pool_bytes(self, rows: int) -> int:
        return -(-rows // _PAGE_ROWS) * _PAGE_BYTES if self.packed else rows * self.row_bytes

    def byte_offsets(self, rows: npt.NDArray[np.integer]) -> npt.NDArray[np.int64]:
        """The offset of every byte of the rows, in a new last dimension."""
        column = rows.astype(np.int64)[..., None]
        if not self.packed:
            return column * self.row_bytes + np.arange(self.row_bytes)
        page, entry = column // _PAGE_ROWS * _PAGE_BYTES, column % _PAGE_ROWS
        value = page + entry * _VALUE_BYTES + np.arange(_VALUE_BYTES)
        scale = page + _PAGE_ROWS * _VALUE_BYTES + entry * _SCALE_BYTES + np.arange(_SCALE_BYTES)
        return np.concatenate([value, scale], axis=-1)


V4_PACKED = RowLayout(_VALUE_BYTES + _SCALE_BYTES, packed=True)
