"""Runs the stages, and keeps whatever has been measured if a server fails or the run is cut."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from sglang_hisparse_rocm.bench.server import process, regimes
from sglang_hisparse_rocm.bench.server.cores import SharedCore
from sglang_hisparse_rocm.bench.server.figures import Figures
from sglang_hisparse_rocm.bench.server.model import Model
from sglang_hisparse_rocm.bench.server.regimes import (
    Batches,
    RandomModel,
    Regime,
    Setup,
    Stage,
    Stream,
    Turns,
    Workload,
)
from sglang_hisparse_rocm.bench.server.stream import StreamTrial
from sglang_hisparse_rocm.bench.server.trial import Server, Trial
from sglang_hisparse_rocm.bench.server.turns import TurnsTrial
from sglang_hisparse_rocm.errors import HiSparseError

AnyTrial = Trial | StreamTrial | TurnsTrial
_Trial = TypeVar("_Trial", bound=AnyTrial)

ROUNDS, STREAM_ROUNDS, GROWING_ROUNDS = 11, 6, 2
_WARM_UP_BATCH = 2
# GiB of GPU and host memory that the random model takes: in its largest stage, and in two as one.
_ONE_STAGE, _TWO_STAGES = (72, 90), (130, 110)


def measure(
    served: Path | RandomModel,
    flags: Sequence[str],
    regime_names: Collection[str],
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """The `server` and `server_failures` of the JSON output."""
    with tempfile.TemporaryDirectory(prefix="hisparse-") as scratch, _signals_interrupt():
        folder = Path(scratch, "model")
        if isinstance(served, Path):
            model = Model(served, flags)
        elif served == "deepseek-v4":
            model = Model.write_random_v4(folder, flags)
        else:
            model = Model.write_random(folder, flags, with_draft="eagle" in regime_names)
        together = model.is_random and _has_room_for(_ONE_STAGE)
        roomy = together and _has_room_for(_TWO_STAGES)
        stages = regimes.stages(model.geometry, regime_names, roomy)
        if not stages:
            raise HiSparseError(
                "DeepSeek-V4 has no prefix cache or speculation. Choose another --regime."
            )
        run = _Run(model, stages, Path(scratch), progress)
        try:
            for stage in stages:
                setups = list(dict.fromkeys(setup for regime in stage for setup in regime.setups))
                for group in [setups] if together else [[setup] for setup in setups]:
                    run.compare(group, stage)
        except KeyboardInterrupt:
            run.failures.append("The run was interrupted.")
        return run.save()


class _Run:
    def __init__(
        self, model: Model, stages: Sequence[Stage], scratch: Path, progress: Callable[[str], None]
    ) -> None:
        self._model, self._stages, self._scratch = model, stages, scratch
        self._logs = Path(tempfile.mkdtemp(prefix="hisparse-bench-"))
        self._progress, self._began = progress, time.monotonic()
        self._figures: dict[tuple[Setup, Workload], Figures] = {}
        self._servers: list[Server] = []
        self._core = SharedCore()
        self.failures: list[str] = []
        self._say(f"the logs, and the figures so far, are kept in {self._logs}")

    def compare(self, setups: Sequence[Setup], stage: Stage) -> None:
        """Starts these servers side by side, and lets them take turns under each workload."""
        self._say(f"starting {', '.join(map(str, setups))}")
        try:
            for setup in setups:
                self._servers.append(Server(self._model, setup, self._logs, self._scratch))
            self._measure(stage)
        except OSError as error:
            self.failures.append(f"{', '.join(map(str, setups))}: {error}")
        finally:
            process.stop(self._servers)
            self._servers, self._core = [], SharedCore()

    def save(self) -> dict[str, Any]:
        rows = [row for stage in self._stages for regime in stage for row in self._rows(regime)]
        results = {"server": rows, "server_failures": self.failures}
        (self._logs / "server.json").write_text(json.dumps(results, indent=2))
        return results

    def _rows(self, regime: Regime) -> Iterator[dict[str, Any]]:
        off = regime.setups[0]
        for workload, setup in itertools.product(regime.workloads, regime.setups):
            if figures := self._figures.get((setup, workload)):
                yield (
                    {"regime": regime.name, "server": setup.kind, "pool_tokens": setup.pool}
                    | dataclasses.asdict(workload)
                    | figures.row(self._figures.get((off, workload)))
                )

    def _measure(self, stage: Stage) -> None:
        workloads = list(dict.fromkeys(load for regime in stage for load in regime.workloads))
        self._warm_up(Workload(_WARM_UP_BATCH, workloads[0].prompt_tokens))
        if len(self._servers) > 1:
            self._core = SharedCore(self._servers)
        for workload in workloads:
            named = {s for r in stage if workload in r.workloads for s in r.setups}
            self._take_turns([s for s in self._servers if s.setup in named], workload)

    def _warm_up(self, workload: Workload) -> None:
        """All at once, since most of it is compiling."""
        trials = []
        for server in list(self._servers):
            with self._dropped_if_it_fails(server):
                server.check_start()
                trials.append(Trial(server, workload))
        self._say("warming up")
        self._each(trials, lambda trial: trial.settle())
        self._each(trials, lambda trial: trial.finish())
        self._each(trials, lambda trial: trial.server.mark_warm())

    def _take_turns(self, servers: Sequence[Server], workload: Workload) -> None:
        trials = list[AnyTrial]()
        for server in servers:
            self._say(f"{workload}: {server.setup} prefills")
            self._core.give_to(server)
            with self._dropped_if_it_fails(server):
                if isinstance(workload, Stream):
                    trials.append(StreamTrial(server, workload))
                elif isinstance(workload, Turns):
                    trials.append(TurnsTrial(server, workload))
                else:
                    trials.append(Trial(server, workload))
                trials[-1].settle()
        for number in range(workload.batches if isinstance(workload, Batches) else 1):
            if number:
                self._each([trial for trial in trials if isinstance(trial, Trial)], Trial.renew)
            for _ in range(_rounds_of(workload)):
                self._each(trials, self._take_turn)
        self._each(trials, lambda t: self._say(f"{workload}: {t.server.setup} {t.summary()}"))
        self._each(trials, lambda trial: trial.finish())

    def _take_turn(self, trial: AnyTrial) -> None:
        trial.take_turn()
        self._figures[trial.server.setup, trial.workload] = trial.figures()
        self.save()

    def _each(self, trials: Sequence[_Trial], step: Callable[[_Trial], None]) -> None:
        for trial in trials:
            if trial.server in self._servers:
                self._core.give_to(trial.server)
                with self._dropped_if_it_fails(trial.server):
                    step(trial)

    @contextlib.contextmanager
    def _dropped_if_it_fails(self, server: Server) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever one server sends, the others' figures stand
            is_worded = isinstance(error, HiSparseError | OSError)
            self.failures.append(f"{server.setup}: {error if is_worded else repr(error)}")
            self._say(self.failures[-1])
            process.stop([server])
            self._servers.remove(server)

    def _say(self, text: str) -> None:
        self._progress(f"server, {time.monotonic() - self._began:.0f} s: {text}")


def _rounds_of(workload: Workload) -> int:
    if isinstance(workload, Turns) and workload.grows:
        return GROWING_ROUNDS  # without a cache, each prefills every history
    return STREAM_ROUNDS if isinstance(workload, Stream) else ROUNDS


def _has_room_for(gib: tuple[int, int]) -> bool:
    room = torch.cuda.get_device_properties(0).total_memory, psutil.virtual_memory().available
    return all(have >= need << 30 for have, need in zip(room, gib, strict=True))


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """SIGTERM ends the run as Ctrl-C does. Either counts once, so that the clean-up can finish."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def interrupt(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    previous = [signal.signal(number, interrupt) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, previous, strict=True):
            signal.signal(number, handler)
