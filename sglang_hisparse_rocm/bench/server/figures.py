"""What one server showed under one workload, and its row in the JSON output."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

_COMPARED = ("step_ms", "gpu_step_ms", "stream_s", "second_token_ms", "turn_ms", "turns_per_s")


class Figures(NamedTuple):
    by_round: dict[str, list[float]]
    overall: dict[str, Any]

    def row(self, off: Figures | None) -> dict[str, Any]:
        """`off` lacks what is measured, HiSparse or its cache, and has the same load and pool."""
        spreads = {key: spread(samples) for key, samples in self.by_round.items()}
        rounds = max(map(len, self.by_round.values()))
        return {"rounds": rounds} | spreads | {"over_off": self._over(off)} | self.overall

    def _over(self, off: Figures | None) -> dict[str, Any] | None:
        """Round by round, so that a slow spell of the host falls on both sides of a ratio."""
        if off is None or off is self or off.overall.get("running") != self.overall.get("running"):
            return None
        return {
            key: spread([a / b for a, b in zip(samples, off.by_round[key], strict=False)])
            for key, samples in self.by_round.items()
            if key in _COMPARED
        }


def spread(samples: Sequence[float]) -> dict[str, float] | None:
    if not samples:
        return None
    # `quantiles` wants two samples.
    padded = [*samples] * (2 if len(samples) == 1 else 1)
    q1, median, q3 = statistics.quantiles(padded, method="inclusive")
    return {"median": round(median, 3), "q1": round(q1, 3), "q3": round(q3, 3)}
