"""The order between the scheduler's work, the forward, and the copies to the host."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable
from typing import cast

import torch

from sglang_hisparse_rocm.cache.protocols import Event, Runtime, Stream
from sglang_hisparse_rocm.ops.decode import current_stream


class Streams:
    """Waits and never polls, so that all ranks free the same pages at the same step."""

    def __init__(
        self,
        runtime: Runtime,
        device: torch.device,
        staging: Stream,
        backup: Stream,
        backed_up: Event,
    ) -> None:
        """The engine makes a forward wait for `backed_up`, if the decode step says so."""
        self.staging, self.backup, self.backed_up = staging, backup, backed_up
        self.forward: Stream | None = None  # while forwards run on the scheduler's own stream
        self._runtime, self._device = runtime, device
        # Kept, because `wait_stream` would create and destroy an event in every step.
        self._scheduled, self._forwarded = runtime.Event(), runtime.Event()
        self._staged: dict[int, Event] = {}  # by row: copies that nothing has waited for
        self._latest_from: list[tuple[int, Event]] = []  # the last copies, by rising first entry

    def schedule(self) -> Stream:
        if self._device.type == "cpu":
            return self._runtime.current_stream()
        return cast(Stream, current_stream(self._device))  # it waits only for torch's streams

    def back_up(self, schedule: Stream, copy: Callable[[Stream], None]) -> None:
        """Copy after the forward that wrote the rows. One that overwrites them has to wait."""
        if self.forward is not None:
            self._forwarded.record(self.forward)
            self._forwarded.wait(self.backup)
        self.back_up_behind(schedule, copy)

    def back_up_behind(self, stream: Stream, copy: Callable[[Stream], None]) -> None:
        """As `back_up`, where `stream` has all the work that the copy depends on."""
        self._scheduled.record(stream)
        self._scheduled.wait(self.backup)
        copy(self.backup)
        self.backed_up.record(self.backup)

    def stage(self, row: int, first: int, copy: Callable[[], None]) -> None:
        """Copy from entry `first` on, after the prefill in flight and beside all later work."""
        self.staging.wait_stream(self.schedule())
        if self.forward is not None:
            self.staging.wait_stream(self.forward)
        with self._runtime.stream(self.staging):
            copy()
        self._staged[row] = self._runtime.Event()
        self._staged[row].record(self.staging)
        while self._latest_from and self._latest_from[-1][0] >= first:
            self._latest_from.pop()
        self._latest_from.append((first, self._staged[row]))

    def follow_staging(self, below: int) -> None:
        """Hold the schedule stream behind every request's copies of entries before `below`.

        A hit on a system prompt thus does not wait for the copies of what others added to it.
        """
        if count := bisect.bisect_left(self._latest_from, below, key=lambda copy: copy[0]):
            self._latest_from[count - 1][1].wait(self.schedule())

    def join(self, rows: Iterable[int]) -> Stream:
        """The schedule stream, held behind all that may still use the slots of `rows`.

        All later work waits for this stream.
        """
        schedule = self.schedule()
        schedule.wait_stream(self.backup)
        if self.forward is not None:
            schedule.wait_stream(self.forward)
        for row in rows:
            if (staged := self._staged.pop(row, None)) is not None:
                staged.wait(schedule)
        return schedule

    def finish_copy(self, was_staging: bool) -> None:
        (self.staging if was_staging else self.backup).synchronize()
