"""Runs servers side by side on loopback, each with its own load and deadline."""

import json
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sglang_hisparse_rocm.bench.server import process


@dataclass
class Part:
    """One launch. A server can have several: its ranks, or its prefill and decode sides."""

    command: list[str]
    env: dict[str, str]
    takes_requests: bool = True
    is_doomed: bool = False  # the load then gets `kill`, which ends this part


@dataclass
class Server:
    """One server to run. After `run_side_by_side`, it also holds what happened."""

    name: str
    parts: list[Part]
    load: Callable[..., None]  # gets `results` to fill as it goes, then the parts' URLs
    load_limit_s: float = float("inf")

    failure: str | None = None
    ready_s: float | None = None
    done_s: float | None = None
    results: dict = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)

    @property
    def log(self):
        return "\n".join(self.logs)


def run_side_by_side(servers, deadline_s, scratch, results_stem, parts_at_once=float("inf")):
    """Writes STEM.log and STEM.json as each server ends, so a killed run leaves both."""
    waiting, running = deque(servers), []

    def has_room_for(server):
        parts = len(server.parts) + sum(len(each.processes) for each in running)
        return parts <= parts_at_once or not running

    with ThreadPoolExecutor(len(servers)) as loads:
        try:
            while waiting or running:
                while waiting and has_room_for(waiting[0]):
                    running.append(_Running(waiting.popleft(), scratch))
                time.sleep(0.1)
                for ended in [each for each in running if each.advance(loads, deadline_s)]:
                    ended.stop()
                    running.remove(ended)
                    _announce(ended.server)
                    _save(servers, results_stem)
        finally:
            for each in running:
                each.stop()
            _save(servers, results_stem)


class _Running:
    def __init__(self, server, scratch):
        self.server = server
        self.started = time.monotonic()
        self.load, self.killed = None, []
        self.processes = [
            process.ServerProcess(part.command, part.env, scratch / f"{server.name}-{n}", scratch)
            for n, part in enumerate(server.parts)
        ]
        parts = list(zip(self.processes, server.parts, strict=True))
        self.doomed = [each for each, part in parts if part.is_doomed]
        self.fronts = [each for each, part in parts if part.takes_requests]

    def advance(self, loads, deadline_s):
        """Starts the load once the server is up. True when there is nothing more to wait for."""
        server, elapsed = self.server, time.monotonic() - self.started
        if any(each.has_crashed() and each not in self.killed for each in self.processes):
            server.failure = "crashed"
        elif self.load is not None and self.load.done():
            error = self.load.exception()
            server.failure = None if error is None else f"its load failed: {error!r}"
            return True
        elif elapsed > deadline_s:
            server.failure = "hit the deadline"
        elif self.load is not None and elapsed - server.ready_s > server.load_limit_s:
            server.failure = f"did not finish its load in {server.load_limit_s:.0f} s"
        elif self.load is None and all(each.is_ready() for each in self.fronts):
            server.ready_s = round(elapsed, 1)
            urls, means = [f.url for f in self.fronts], {"kill": self._kill} if self.doomed else {}
            self.load = loads.submit(server.load, server.results, *urls, **means)
        return server.failure is not None

    def _kill(self):
        self.killed = self.doomed
        process.stop(self.doomed)

    def stop(self):
        process.stop(self.processes)  # which also ends a load that is waiting for them
        self.server.done_s = round(time.monotonic() - self.started, 1)
        self.server.logs = [each.log for each in self.processes]


def _announce(server):
    ready = "never ready" if server.ready_s is None else f"ready at {server.ready_s} s"
    print(f"\n{server.name}: {ready}, {server.failure or 'done'} at {server.done_s} s", flush=True)
    if server.failure:
        print(process.tail(server.log), flush=True)


def _save(servers, stem):
    ended = [server for server in servers if server.done_s is not None]
    fields = ("failure", "ready_s", "done_s", "results")
    summary = {server.name: {key: getattr(server, key) for key in fields} for server in ended}
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(summary))
    stem.with_suffix(".log").write_text("".join(f"===== {s.name}\n{s.log}\n" for s in ended))
