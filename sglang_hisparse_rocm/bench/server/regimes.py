"""What the benchmark covers: which servers run, with how large a pool, under which load."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from sglang_hisparse_rocm.layout.geometry import Geometry

RandomModel = Literal["glm-5", "deepseek-v4"]
OFF, STOCK, FIXED, PLUGIN = "off", "stock", "plugin-fixed", "plugin"
OFF_CACHED, CACHED = "off-cached", "plugin-cached"  # with the radix cache on
DRAFT_TOKENS, ACCEPTED = 4, 3  # in each step of a server that speculates
BATCHES = (1, 8, 32)
MOST_STEPS = 768  # more than a request gets to before it is aborted

_PROMPT_TOKENS, _AT_TOP_K = 16000, 2048
_STREAM_PROMPT_TOKENS = 5000  # longer ones would make the stream a measure of prefill alone
_STREAM_CLIENTS, _STREAM_REQUESTS = 8, 20
_PROMPTS_IN_POOL, _POOLS_OF_HISTORY = 4, 3
_UNSHARED_BATCHES = 6  # one round varies by more than the cache costs
_SMALL_BATCHES = 3  # their speculating steps follow the host, whose speed varies
_PAGE = 256  # every model's page size divides it
_SPARE_ENTRIES = 64  # the page beside a hot buffer


@dataclass(frozen=True)
class Workload:
    """Requests that arrive together."""

    batch: int
    prompt_tokens: int

    def __str__(self) -> str:
        return f"batch {self.batch}"


@dataclass(frozen=True)
class Batches(Workload):
    """One batch after another, for more rounds than a request lasts."""

    batches: int


@dataclass(frozen=True)
class Stream(Workload):
    """`batch` requests at a time: when one ends, the next is sent. No prompt is longer."""

    requests: int

    def __str__(self) -> str:
        return "stream"


@dataclass(frozen=True)
class Turns(Workload):
    """Conversations take turns, `batch` at a time. A turn's prompt ends in `added_tokens`."""

    conversations: int
    added_tokens: int
    new_tokens: int
    grows: bool  # or else every turn starts from the same history

    def __str__(self) -> str:
        return "turns" if self.grows else "hits"


@dataclass(frozen=True)
class Setup:
    """One server. Sizes are in tokens."""

    kind: str
    pool: int  # on the GPU
    all_kv: int
    speculates: bool = False

    def __str__(self) -> str:
        return f"{self.kind}{'-eagle' * self.speculates}-{self.pool}"

    @property
    def runs_plugin(self) -> bool:
        return self.kind in (FIXED, PLUGIN, CACHED)

    @property
    def has_hisparse(self) -> bool:
        return self.kind not in (OFF, OFF_CACHED)

    @property
    def caches_prefixes(self) -> bool:
        return self.kind in (OFF_CACHED, CACHED)

    @property
    def tokens_a_step(self) -> int:
        return ACCEPTED if self.speculates else 1

    @property
    def host_to_device_ratio(self) -> int:
        return math.ceil(self.all_kv / self.pool)


@dataclass(frozen=True)
class Regime:
    name: str
    setups: tuple[Setup, ...]  # ratios are taken to the first
    workloads: tuple[Workload, ...]


# The regimes whose servers fit an 80 GB card together, with the random model. A server that
# several of them name runs once.
Stage = tuple[Regime, ...]


def stages(model: Geometry, names: Collection[str] = (), roomy: bool = False) -> tuple[Stage, ...]:
    """Of the regimes in `names`, or else of all that need no draft layer.

    A `roomy` machine takes the first two stages as one.
    """
    # A prompt is about four buffers long, whatever the model selects.
    prompt = _PROMPT_TOKENS * model.index_topk * model.compress_ratio // _AT_TOP_K
    workloads, most = tuple(Workload(batch, prompt) for batch in BATCHES), max(BATCHES)
    floor = (buffer_entries(model) + _SPARE_ENTRIES) * model.compress_ratio
    all_kv = _paged(most * (prompt + MOST_STEPS + _PAGE), 2 * _PAGE)
    # Admission wants room for the next prompt, and for all that the running requests may decode.
    smallest = _paged(most * (floor + MOST_STEPS) + prompt, _PAGE)

    def setups(pool: int, *kinds: str) -> tuple[Setup, ...]:
        return tuple(Setup(kind, pool, all_kv) for kind in kinds)

    # Fixed buffers leave the rest of a pool idle, so these two serve both tight regimes, with the
    # larger pool of the two. Where it is running anyway, stock's server of `fits` does.
    rivals = *setups(all_kv if roomy else all_kv // 2, STOCK), *setups(all_kv // 2, FIXED)

    def tight(name: str, pool: int) -> Regime:
        return Regime(name, (*setups(pool, OFF), *rivals, *setups(pool, PLUGIN)), workloads[-1:])

    fits = Regime("fits", setups(all_kv, OFF, STOCK, PLUGIN), workloads)
    longest = prompt * _STREAM_PROMPT_TOKENS // _PROMPT_TOKENS
    stream = Regime("stream", fits.setups, (Stream(_STREAM_CLIENTS, longest, _STREAM_REQUESTS),))
    tights = tight("half", all_kv // 2), tight("smallest", smallest)
    every: list[Stage] = [(fits, stream, *tights)] if roomy else [(fits, stream), tights]
    every.append(() if model.is_v4 else _with_prefixes(prompt))
    if "eagle" in names and not model.is_v4:
        speculating = tuple(replace(setup, speculates=True) for setup in fits.setups)
        shorter = prompt - (ACCEPTED - 1) * MOST_STEPS  # so that longer outputs fit the same pool
        loads = tuple(Batches(n, shorter, 1 if n == most else _SMALL_BATCHES) for n in BATCHES)
        every.append((Regime("eagle", speculating, loads),))
    chosen = (tuple(r for r in stage if not names or r.name in names) for stage in every)
    return tuple(filter(None, chosen))


def _with_prefixes(prompt: int) -> Stage:
    pool = _paged(_PROMPTS_IN_POOL * (prompt + MOST_STEPS + _PAGE), _PAGE)
    off, stock, plugin, cached = (
        Setup(kind, pool, (_POOLS_OF_HISTORY + 1) * pool)
        for kind in (OFF_CACHED, STOCK, PLUGIN, CACHED)
    )
    hits = Turns(1, prompt, 3, added_tokens=prompt // 10, new_tokens=1, grows=False)
    histories = math.ceil(_POOLS_OF_HISTORY * pool / prompt)
    turns = Turns(2, prompt, histories, added_tokens=prompt // 64, new_tokens=16, grows=True)
    unshared = Batches(_PROMPTS_IN_POOL, prompt, _UNSHARED_BATCHES)
    return (
        Regime("hit", (off, stock, cached), (hits,)),
        Regime("turns", (off, stock, cached), (turns,)),
        Regime("unshared", (plugin, cached), (unshared,)),  # last, so that the cache is full
    )


def buffer_entries(model: Geometry) -> int:
    return 2 * model.index_topk


def fixed_buffers(entries: int) -> dict[str, Any]:
    """What to add to --hisparse-config, so that no request keeps more than its buffer."""
    return {"max_device_buffer_size": entries}


def _paged(tokens: int, page: int) -> int:
    return math.ceil(tokens / page) * page
