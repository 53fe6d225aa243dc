"""Requests that decode together, timed by the arrival of their tokens."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sglang_hisparse_rocm.bench.server import client
from sglang_hisparse_rocm.bench.server.regimes import MOST_STEPS
from sglang_hisparse_rocm.errors import HiSparseError

# An event for every token would make the HTTP process the slowest part of a small model's server.
STEPS_AN_EVENT = 16
EVENTS_A_TURN = 3  # short turns, since a host's speed changes from second to second
_EVENTS_TO_SETTLE = 6


class Event(NamedTuple):
    time: float
    tokens: int


class Pace(NamedTuple):
    step_ms: float
    tokens_per_s: float


@dataclass
class _Stream:
    events: list[Event] = field(default_factory=list)
    received: float = math.inf  # by the server
    ended: bool = False
    error: str | None = None

    def since(self, start: float) -> list[Event]:
        return [event for event in self.events if event.time > start]


class Batch:
    """Sends its requests at once. The questions below never wait."""

    def __init__(
        self, url: str, prompts: Sequence[list[int]], temperature: float, tokens_a_step: int = 1
    ) -> None:
        wanted = MOST_STEPS * tokens_a_step
        sampling = {"temperature": temperature, "max_new_tokens": wanted, "ignore_eos": True}
        self._url, self._tokens_a_step, self._sent = url, tokens_a_step, time.perf_counter()
        self._streams = [_Stream() for _ in prompts]
        for stream, prompt in zip(self._streams, prompts, strict=True):
            body = {"input_ids": prompt, "sampling_params": sampling}
            threading.Thread(target=self._read, args=(stream, body), daemon=True).start()

    @property
    def running(self) -> list[_Stream]:
        return [stream for stream in self._streams if stream.events]

    @property
    def error(self) -> str | None:
        return next((stream.error for stream in self._streams if stream.error), None)

    def has_ended(self) -> bool:
        return all(stream.ended for stream in self._streams)

    def has_shrunk(self) -> bool:
        return any(stream.ended for stream in self._streams)

    def has_settled(self) -> bool:
        """SGLang prefills whenever it can. So after some steps without a newcomer, none fits."""
        all_received = max(stream.received for stream in self._streams)
        return bool(self.running) and self.has_had_a_turn(all_received, _EVENTS_TO_SETTLE)

    def has_had_a_turn(self, start: float, events: int = EVENTS_A_TURN) -> bool:
        return all(len(stream.since(start)) >= events for stream in self.running)

    def first_token_ms(self) -> list[float]:
        return [1000 * (stream.events[0].time - self._sent) for stream in self.running]

    def pace(self, start: float) -> Pace:
        """Of the turn that began at `start`. Its first event only starts the clock."""
        spans = [stream.since(start)[:EVENTS_A_TURN] for stream in self.running]
        rates = [(s[-1].tokens - s[0].tokens) / (s[-1].time - s[0].time) for s in spans]
        return Pace(1000 * self._tokens_a_step / statistics.median(rates), sum(rates))

    def _read(self, stream: _Stream, body: dict[str, Any]) -> None:
        try:
            events = client.generate_events(self._url, body)
            stream.received = time.perf_counter()
            for event in events:
                stream.events.append(Event(time.perf_counter(), client.tokens_so_far(event)))
        except (HiSparseError, OSError) as error:
            stream.error = str(error)
        finally:
            stream.ended = True
