"""One SGLang server on loopback, with all the processes that it starts."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

HOST = "127.0.0.1"
# In either order: without a warm-up request, SGLang says the first before its port is open.
READY = ("The server is fired up", "Uvicorn running on")
CRASHED = "hit an exception"
PLUGIN_SERVES = "serves HiSparse"
ADMIN_KEY = secrets.token_hex()  # SGLang lets nobody pause a server that was given none

_PRIVATE = {
    "SGLANG_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_ADMIN_API_KEY": ADMIN_KEY,
}
_SCHEDULER = "sglang::scheduler"
_TAIL_CHARS = 2500
_EXIT_WAIT_S = 60  # a process gives back its pinned memory before it is gone
# Runs its arguments, and kills their process group once standard input closes. We hold the other
# end, so the server ends with us even if we are killed.
_END_WITH_US = 'exec 3<&0; (read _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
# Below the ephemeral range, which the servers' own connections draw on while they start. SGLang
# derives ports from those that it is given, so each is followed by a gap.
_PORTS = range(22000, 32000, 20)
_ports = itertools.cycle(_PORTS)


def free_port() -> int:
    for port in itertools.islice(_ports, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            _claim(port)
            return port
    raise OSError(f"No port from {_PORTS.start} to {_PORTS.stop} is free on {HOST}.")


@functools.cache
def _claim(port: int) -> socket.socket:
    """Keeps runs on other cards away, since a server binds its port only a minute later."""
    with contextlib.ExitStack() as unless_bound:
        claim = unless_bound.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0hisparse-rocm-port-{port}")  # an abstract name, which ends with this process
        unless_bound.pop_all()
    return claim


class ServerProcess:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path | None = None
    ) -> None:
        port = free_port()
        self.url, self._log = f"http://{HOST}:{port}", log
        address = ["--host", HOST, "--port", str(port), "--nccl-port", str(free_port())]
        with log.open("w") as output:
            self._child = subprocess.Popen(
                ["sh", "-c", _END_WITH_US, "sh", *command, *address],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **env, **_PRIVATE},
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def is_ready(self) -> bool:
        log = self.log
        return all(line in log for line in READY)

    def has_crashed(self) -> bool:
        return self._child.poll() is not None or CRASHED in self.log

    def schedulers(self) -> list[int]:
        """The process of each rank."""
        titles = {each.pid: each.info["cmdline"] for each in self._group("cmdline")}
        return [pid for pid, words in titles.items() if words and words[0].startswith(_SCHEDULER)]

    def _group(self, *details: str) -> list[psutil.Process]:
        everyone = psutil.process_iter(details or None)
        return [each for each in everyone if _group_of(each) == self._child.pid]

    def _kill(self) -> list[psutil.Process]:
        """Returns the processes to wait for."""
        assert self._child.stdin is not None
        if self._child.stdin.closed:  # the group's number may be another's by now
            return []
        group = self._group()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.stdin.close()
        return group


def stop(servers: Iterable[ServerProcess]) -> None:
    """Returns once their memory is free for the next servers."""
    servers = list(servers)
    dying = [process for server in servers for process in server._kill()]
    deadline = time.monotonic() + _EXIT_WAIT_S
    while any(map(_is_alive, dying)) and time.monotonic() < deadline:
        time.sleep(0.02)
    for server in servers:
        server._child.poll()


def tail(log: str) -> str:
    """The last lines, or those that lead up to the first error of a crash."""
    cause = re.search(rf"{CRASHED}.*?\n[\w.]*(Error|Exception)\b.{{0,400}}", log, re.DOTALL)
    return log[: cause.end() if cause else None][-_TAIL_CHARS:]


def _group_of(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid)
    return None


def _is_alive(process: psutil.Process) -> bool:
    """In a container, often nobody collects an orphan that has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
