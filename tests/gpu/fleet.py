"""Runs several servers side by side on loopback, each with its own load, under one deadline."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

# In either order: without a warm-up request, SGLang says the first before its port is open.
READY = ("The server is fired up", "Uvicorn running on")
CRASHED = "hit an exception"
TAIL_CHARS = 2500


@dataclass
class Server:
    """One server to run. After `run_side_by_side`, it also holds what happened."""

    name: str
    command: list[str]
    env: dict[str, str]
    load: Callable[[str, dict], None]  # gets the URL, and fills `results` as it goes
    load_limit_s: float = float("inf")

    failure: str | None = None
    ready_s: float | None = None
    done_s: float | None = None
    results: dict = field(default_factory=dict)
    log: str = ""

    @property
    def tail(self):
        """The log's last lines, or those that lead up to the first error of a crash."""
        cause = re.search(
            rf"{CRASHED}.*?\n[\w.]*(Error|Exception)\b.{{0,400}}", self.log, re.DOTALL
        )
        return self.log[: cause.end() if cause else None][-TAIL_CHARS:]


def run_side_by_side(servers, deadline_s, scratch, results_dir):
    """Writes servers.log and servers.json as each server ends, so a killed run leaves both."""
    ports = _free_ports()
    running = []
    with ThreadPoolExecutor(len(servers)) as loads:
        try:
            for server in servers:
                running.append(_Process(server, next(ports), next(ports), scratch))
            deadline = time.monotonic() + deadline_s
            while running:
                time.sleep(0.1)
                for process in [p for p in running if p.advance(loads, deadline)]:
                    process.stop()
                    running.remove(process)
                    _announce(process.server)
                    _save(servers, results_dir)
        finally:
            for process in running:
                process.stop()
    _save(servers, results_dir)


class _Process:
    def __init__(self, server, port, nccl_port, scratch):
        self.server = server
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = scratch / f"{server.name}.log"
        self.started = time.monotonic()
        self.load = None
        address = ["--host", "127.0.0.1", "--port", str(port), "--nccl-port", str(nccl_port)]
        with self.log_path.open("w") as log:
            self.child = subprocess.Popen(
                server.command + address,
                env=os.environ | server.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def advance(self, loads, deadline):
        """Starts the load once the server is up. True when there is nothing more to wait for."""
        server, elapsed = self.server, time.monotonic() - self.started
        log = self.log_path.read_text(errors="replace")
        if CRASHED in log or self.child.poll() is not None:
            server.failure = "crashed"
        elif self.load is not None and self.load.done():
            error = self.load.exception()
            server.failure = None if error is None else f"its load failed: {error!r}"
            return True
        elif time.monotonic() > deadline:
            server.failure = "hit the deadline"
        elif self.load is not None and elapsed - server.ready_s > server.load_limit_s:
            server.failure = f"did not finish its load in {server.load_limit_s:.0f} s"
        elif self.load is None and all(line in log for line in READY):
            server.ready_s = round(elapsed, 1)
            self.load = loads.submit(server.load, self.url, server.results)
        return server.failure is not None

    def stop(self):
        # Killing the group also closes its sockets, which ends a load that is still waiting.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        self.server.done_s = round(time.monotonic() - self.started, 1)
        self.server.log = self.log_path.read_text(errors="replace")


def _free_ports():
    # Below the ephemeral range, which the servers' own connections draw on while they start.
    for port in range(21000, 22000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


def _announce(server):
    ready = "never ready" if server.ready_s is None else f"ready at {server.ready_s} s"
    print(f"\n{server.name}: {ready}, {server.failure or 'done'} at {server.done_s} s", flush=True)
    if server.failure:
        print(server.tail, flush=True)


def _save(servers, folder):
    ended = [server for server in servers if server.done_s is not None]
    fields = ("failure", "ready_s", "done_s", "results")
    summary = {server.name: {key: getattr(server, key) for key in fields} for server in ended}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "servers.json").write_text(json.dumps(summary))
    (folder / "servers.log").write_text("".join(f"===== {s.name}\n{s.log}\n" for s in ended))
