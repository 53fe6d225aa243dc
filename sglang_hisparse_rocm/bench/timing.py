"""Times graph replays on the GPU, from a cold cache."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

_FLUSH_BYTES = 1 << 30  # four times MI300X's last-level cache


@dataclass(frozen=True)
class Spread:
    """Microseconds."""

    median: float
    q1: float
    q3: float

    @classmethod
    def of(cls, samples: list[float]) -> Spread:
        q1, median, q3 = (round(value, 2) for value in statistics.quantiles(samples))
        return cls(median, q1, q3)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._captured: list[Callable[[], None]] = []

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Run `work` once, so that it can compile, and return a replay of it."""
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        self._captured.append(work)  # a graph does not keep its tensors alive
        return graph.replay

    def microseconds(self, replay: Callable[[], None]) -> float:
        # Reading leaves the cache clean, and takes long enough to hide the replay's launch.
        self._flush.view(torch.int64).max()
        self._start.record()
        replay()
        self._end.record()
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1000


def side_by_side(foreground: Callable[[], None], background: Callable[[], None]) -> None:
    """Run `background` on a stream of its own while `foreground` runs on the current one."""
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):
        background()
    foreground()
    current.wait_stream(side)
