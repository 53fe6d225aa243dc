"""The model that the servers run: how to launch it, and what to ask it."""

from __future__ import annotations

import functools
import json
import random
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sglang_hisparse_rocm import switch
from sglang_hisparse_rocm.bench.server import random_model, random_v4, regimes
from sglang_hisparse_rocm.bench.server.batch import STEPS_AN_EVENT
from sglang_hisparse_rocm.bench.server.regimes import Setup, Workload
from sglang_hisparse_rocm.errors import HiSparseError
from sglang_hisparse_rocm.layout.geometry import Geometry, load_geometry

LAUNCHER = (sys.executable, "-m", "sglang.launch_server")
# Sparse attention for short prompts too, as under HiSparse.
SPARSE_PREFILL = {"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0"}
# As on ROCm. In CUDA's sparse prefill, which chunks above 11,673 tokens take all the same, stock
# HiSparse reads wrong rows, or past its pool.
V4_PAGED_PREFILL = {"SGLANG_OPT_FLASHMLA_SPARSE_PREFILL": "0"}
# A server that takes token ids, starts quickly, and needs no optional kernel library.
BARE_SERVER: dict[str, Any] = {
    "--skip-tokenizer-init": None,
    "--skip-server-warmup": None,
    "--disable-radix-cache": None,
    "--disable-prefill-cuda-graph": None,
    "--enable-metrics": None,
    "--random-seed": 0,
    "--sampling-backend": "pytorch",
    "--grammar-backend": "none",
}

RADIX_CACHE = {"--disable-radix-cache": False}

EAGLE = {
    "--speculative-algorithm": "EAGLE",
    "--speculative-eagle-topk": 1,
    "--speculative-num-steps": regimes.DRAFT_TOKENS - 1,
    "--speculative-num-draft-tokens": regimes.DRAFT_TOKENS,
}

_RANDOM_LAYERS, _RANDOM_CONTEXT = 24, 32768
_WITH_DRAFT = "with-draft"  # a folder in the random model's
# So that all servers do the same work, whatever their drafts are worth.
_SET_ACCEPTANCE = {"SGLANG_SIMULATE_ACC_LEN": str(regimes.ACCEPTED)}
_SIDE_BY_SIDE = {
    "--mem-fraction-static": 0.9,  # SGLang charges what its neighbours allocate to its own budget
    "--chunked-prefill-size": 4096,  # each server keeps the memory of its largest prefill
}
_DEVICE_TIMER = {"SGLANG_ENABLE_METRICS_DEVICE_TIMER": "1"}
_MEASURED_BY = {"--max-running-requests": max(regimes.BATCHES), "--log-level": "info"}
_NOT_THE_OPERATORS = {
    *_MEASURED_BY,
    *("--model", "--model-path", "--max-total-tokens", "--enable-hisparse", "--hisparse-config"),
    *("--host", "--port", "--nccl-port", "--dist-init-addr", "--nnodes", "--disaggregation-mode"),
    *("--api-key", "--admin-api-key", "--stream-interval"),
}


def check_flags(flags: Sequence[str]) -> None:
    if taken := sorted({flag.partition("=")[0] for flag in flags} & _NOT_THE_OPERATORS):
        raise HiSparseError(
            f"The benchmark decides {', '.join(taken)} for each of its servers, which run "
            "colocated and on loopback. Leave that out of the flags after `--`."
        )


def words(flags: Mapping[str, Any]) -> list[str]:
    """A flag whose value is None stands alone, and one whose value is False is left out."""
    given = (pair for pair in flags.items() if pair[1] is not False)
    return [str(word) for pair in given for word in pair if word is not None]


def attention_flags(kv_dtype: str) -> dict[str, Any]:
    """The kernels that HiSparse chooses, so that a server without it runs the same."""
    on_cuda = "flashmla_sparse" if kv_dtype == "bfloat16" else "flashmla_kv"
    backend = "tilelang" if torch.version.hip else on_cuda
    return {
        "--kv-cache-dtype": kv_dtype,
        "--dsa-prefill-backend": backend,
        "--dsa-decode-backend": backend,
    }


def hisparse_flags(**config: Any) -> dict[str, Any]:
    return {"--enable-hisparse": None, "--hisparse-config": json.dumps(config)}


@dataclass(frozen=True)
class Model:
    folder: Path
    flags: Sequence[str] = ()  # the operator's, for every server
    is_random: bool = False

    @classmethod
    def write_random(cls, folder: Path, flags: Sequence[str], with_draft: bool = False) -> Model:
        write = functools.partial(
            random_model.write_checkpoint, steady=True, max_position_embeddings=_RANDOM_CONTEXT
        )
        write(folder, _RANDOM_LAYERS)
        if with_draft:
            write(folder / _WITH_DRAFT, _RANDOM_LAYERS, num_nextn_predict_layers=1)
        return cls(folder, flags, is_random=True)

    @classmethod
    def write_random_v4(cls, folder: Path, flags: Sequence[str]) -> Model:
        random_v4.write_checkpoint(folder, _RANDOM_LAYERS, _RANDOM_CONTEXT)
        return cls(folder, flags, is_random=True)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return load_geometry(str(self.folder.absolute()))

    @property
    def temperature(self) -> float:
        """Left to itself, the random model repeats a few tokens, and so its selections."""
        return 100 if self.is_random else 1

    def arguments(self, setup: Setup) -> list[str]:
        """The operator's flags override the defaults, and not what the measurement rests on."""
        defaults = BARE_SERVER | {"--cuda-graph-max-bs-decode": max(regimes.BATCHES)}
        if not self.geometry.is_v4:
            defaults |= attention_flags("bfloat16" if self.is_random else "fp8_e4m3")
        if setup.caches_prefixes:
            defaults |= RADIX_CACHE
        if self.is_random:
            defaults |= _SIDE_BY_SIDE
        own = {"--model-path": self.folder, "--max-total-tokens": self.total_tokens(setup)}
        if setup.speculates:
            own |= EAGLE | ({"--model-path": self.folder / _WITH_DRAFT} if self.is_random else {})
        own |= _MEASURED_BY | {"--stream-interval": STEPS_AN_EVENT * setup.tokens_a_step}
        return [*words(defaults), *self.flags, *words(own | self._hisparse(setup))]

    def env(self, setup: Setup) -> dict[str, str]:
        threads = {"OMP_NUM_THREADS": "1"} if self.is_random else {}
        plugin = {switch.VARIABLE: "on" if setup.runs_plugin else "off"}
        acceptance = _SET_ACCEPTANCE if setup.speculates else {}
        prefill = V4_PAGED_PREFILL if self.geometry.is_v4 else SPARSE_PREFILL
        return prefill | _DEVICE_TIMER | threads | plugin | acceptance

    def total_tokens(self, setup: Setup) -> int:
        """SGLang's figure is the GPU pool, except under DeepSeek-V4, where it is the host's."""
        counts_host = self.geometry.is_v4 and setup.has_hisparse
        return setup.pool * (setup.host_to_device_ratio if counts_host else 1)

    def prompts(self, workload: Workload, variant: int = 0) -> list[list[int]]:
        """The same for every server: text if the model has a tokenizer, or else random tokens.

        Each workload has its own, so that none finds another's in a prefix cache.
        """
        length = workload.prompt_tokens
        rng = random.Random(f"{workload.batch} {length} {variant}")
        if len(text := self._text) <= length:
            tokens = range(2, self.geometry.vocab_size)
            return [rng.choices(tokens, k=length) for _ in range(workload.batch)]
        starts = (rng.randrange(len(text) - length) for _ in range(workload.batch))
        return [text[start : start + length] for start in starts]

    @functools.cached_property
    def _text(self) -> list[int]:
        """Python's standard library, the one long text that every machine has."""
        if not (file := self.folder / "tokenizer.json").exists():
            return []
        from tokenizers import Tokenizer

        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [source.read_text(errors="replace") for source in sources]
        encoded = Tokenizer.from_file(str(file)).encode_batch(texts, add_special_tokens=False)
        return [token for each in encoded for token in each.ids]

    def _hisparse(self, setup: Setup) -> dict[str, Any]:
        if not setup.has_hisparse:
            return {}
        buffer = regimes.buffer_entries(self.geometry)
        return hisparse_flags(
            top_k=self.geometry.index_topk,
            device_buffer_size=buffer,
            host_to_device_ratio=setup.host_to_device_ratio,
            **(regimes.fixed_buffers(buffer) if setup.kind == regimes.FIXED else {}),
        )
