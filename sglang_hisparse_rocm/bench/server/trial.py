"""One workload on one server: prefill once, then decode in turns."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from sglang_hisparse_rocm.bench.server import client, process
from sglang_hisparse_rocm.bench.server import model as models
from sglang_hisparse_rocm.bench.server.batch import Batch, Pace
from sglang_hisparse_rocm.bench.server.figures import Figures, spread
from sglang_hisparse_rocm.bench.server.regimes import Setup, Workload
from sglang_hisparse_rocm.errors import HiSparseError

_PATIENCE_S = 3600  # a large model's weights, and its kernels on a cold cache
_WARM_RANDOM_PATIENCE_S = 120  # the prefill of one batch, and a kernel for a new shape
_POLL_S = 0.005
_POLLS_A_CHECK = 100
_READS_OF_A_PAUSED_SERVER = 5
_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


class Server(process.ServerProcess):
    def __init__(self, model: models.Model, setup: Setup, logs: Path, scratch: Path) -> None:
        self.model, self.setup, self._patience_s = model, setup, _PATIENCE_S
        own = {
            "TMPDIR": str(scratch),  # a killed server does not clean up
            # Torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/{setup}.store",
        }
        command = [*models.LAUNCHER, *model.arguments(setup)]
        super().__init__(command, model.env(setup) | own, logs / f"{setup}.log")

    def wait_until(self, done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + self._patience_s
        while time.monotonic() < deadline:
            for _ in range(_POLLS_A_CHECK):
                if done():
                    return
                time.sleep(_POLL_S)
            if self.has_crashed():
                raise HiSparseError(f"crashed before {what}:\n{process.tail(self.log)}")
        raise HiSparseError(f"ran for {self._patience_s} s, and that was not enough for {what}")

    def ask_all(
        self, ask: Callable[[_Request], _Reply], requests: Iterable[_Request], at_a_time: int
    ) -> list[_Reply]:
        clients = ThreadPoolExecutor(at_a_time)
        try:
            replies = [clients.submit(ask, request) for request in requests]
            self.wait_until(lambda: all(reply.done() for reply in replies), "a round's end")
            return [reply.result() for reply in replies]
        finally:
            clients.shutdown(wait=False, cancel_futures=True)  # the rest end with the server

    def mark_warm(self) -> None:
        """From now on a hang is told from compiling, and need not hold up the other servers."""
        # SGLang asks itself for this too, but without a warm-up its port may not be open yet.
        client.call(f"{self.url}/freeze_gc", {})
        if self.model.is_random:
            self._patience_s = _WARM_RANDOM_PATIENCE_S

    def check_start(self) -> None:
        """SGLang only logs a plugin that fails, and quietly shrinks a pool that does not fit."""
        self.wait_until(self.is_ready, "its start")
        if (process.PLUGIN_SERVES in self.log) != self.setup.runs_plugin:
            did = "did not run" if self.setup.runs_plugin else "ran"
            raise HiSparseError(f"the plugin {did} in it. `hisparse-rocm doctor` says more.")
        tokens = min(
            map(int, re.findall(r"max_total_num_tokens=(\d+), chunked", self.log)), default=0
        )
        if tokens < (wanted := self.model.total_tokens(self.setup)):
            raise HiSparseError(
                f"has room for {tokens:,} of the {wanted:,} tokens that it needs. After `--`, "
                "raise --mem-fraction-static or --tp-size."
            )

    def rows_counted(self) -> tuple[float, float]:
        """(found on the GPU, fetched). Only the plugin counts them."""
        metrics = client.plugin_metrics(self.url) if self.setup.runs_plugin else {}
        hits, fetched = (metrics.get(f"{kind}_rows_total", {}) for kind in ("hit", "fetched"))
        return sum(hits.values()), sum(fetched.values())


class Trial:
    """Between its turns the server is paused, so that another can have the card."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self.server, self.workload, self.paces = server, workload, list[Pace]()
        self._gpu_step_ms = list[float]()
        self._before = server.rows_counted()
        self._send()

    def settle(self) -> None:
        batch = self._batch
        self._wait_until(lambda: batch.has_settled() or batch.has_shrunk(), "the first tokens")
        self._pause()
        self._settled = self._after = self.server.rows_counted()
        self._work = self._work_at_rest()

    def take_turn(self) -> None:
        """A turn counts only if the whole batch decoded to its end."""
        self._resume()
        batch, start = self._batch, time.perf_counter()
        self._wait_until(lambda: batch.has_had_a_turn(start) or batch.has_shrunk(), "a turn's end")
        self._pause()
        if not batch.has_shrunk():
            self.paces.append(batch.pace(start))
            self._after = self.server.rows_counted()
            before, self._work = self._work, self._work_at_rest()
            steps, seconds = (b - a for a, b in zip(before, self._work, strict=True))
            if steps and seconds:
                self._gpu_step_ms.append(1000 * seconds / steps)
        elif not self.paces:
            raise HiSparseError("ended a request before one turn had been timed")

    def finish(self) -> None:
        self._resume()
        client.call(f"{self.server.url}/abort_request", {"abort_all": True})
        self.server.wait_until(self._batch.has_ended, "the end of its requests")

    def renew(self) -> None:
        """Other requests take the place of these."""
        self.finish()
        self._send()
        self.settle()

    def figures(self) -> Figures:
        first_token_ms = self._batch.first_token_ms()
        running, counts = len(first_token_ms), self.server.setup.runs_plugin
        hits, fetched = (b - a for a, b in zip(self._settled, self._after, strict=True))
        miss_rate = fetched / (hits + fetched) if hits + fetched else None
        top_k = self.server.model.geometry.index_topk
        by_round = {
            "step_ms": [pace.step_ms for pace in self.paces],
            "gpu_step_ms": self._gpu_step_ms,
            "tokens_per_s": [pace.tokens_per_s for pace in self.paces],
        }
        overall = {
            "running": running,
            # Without those that are still queued, it would flatter the server.
            "ttft_ms": spread(first_token_ms) if running == self.workload.batch else None,
            "hit_rate": None if miss_rate is None else round(1 - miss_rate, 4),
            "rows_fetched": None if miss_rate is None else round(miss_rate * top_k, 1),
            "rows_fetched_total": int(self._after[1] - self._before[1]) if counts else None,
        }
        return Figures(by_round, overall)

    def summary(self) -> str:
        step_ms = statistics.median(pace.step_ms for pace in self.paces)
        return f"runs {len(self._batch.running)}, {step_ms:.2f} ms a step"

    def _send(self) -> None:
        server = self.server
        prompts = server.model.prompts(self.workload, variant=len(self.paces))
        # The number accepted is set, so drafts are verified in the cheapest way.
        temperature = 0 if server.setup.speculates else server.model.temperature
        self._batch = Batch(server.url, prompts, temperature, server.setup.tokens_a_step)

    def _work_at_rest(self) -> tuple[float, float]:
        """A pause is acknowledged before the scheduler has heard of it."""
        work = client.decode_work(self.server.url)
        for _ in range(_READS_OF_A_PAUSED_SERVER):
            before, work = work, client.decode_work(self.server.url)
            if work == before:
                break
        return work

    def _wait_until(self, done: Callable[[], bool], what: str) -> None:
        self.server.wait_until(lambda: done() or self._batch.error is not None, what)
        if self._batch.error:
            raise HiSparseError(f"failed a request before {what}: {self._batch.error}")

    def _pause(self) -> None:
        client.call(f"{self.server.url}/pause_generation", {"mode": "in_place"})

    def _resume(self) -> None:
        client.call(f"{self.server.url}/continue_generation", {"torch_empty_cache": False})
