"""The servers that the GPU tests compare, for one Hopper card."""

import functools
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import plans

from sglang_hisparse_rocm.bench.server import model, process, random_v4
from sglang_hisparse_rocm.bench.server.model import attention_flags, hisparse_flags
from sglang_hisparse_rocm.bench.server.random_model import write_checkpoint
from sglang_hisparse_rocm.bench.server.regimes import fixed_buffers

from . import as_on_rocm, loads, pair_loads
from .fleet import Part, Server

POOL_TOKENS, SMALL_POOL_TOKENS, LAYERS = 65536, 16384, 4
MODELS = {
    "plain": {},
    "v4": {},
    "shared-index": {"indexer_types": ["full", "shared", "full", "shared"]},
    "with-draft": {"num_nextn_predict_layers": 1},
}
MODELS["with-good-draft"] = MODELS["with-draft"] | {"winners": None}
MODELS["with-poor-draft"] = MODELS["shared-index"] | MODELS["with-draft"] | {"winners": 32}

COMMON = model.BARE_SERVER | {
    "--cuda-graph-max-bs-decode": 8,
    # SGLang charges whatever its neighbours allocate while it starts to its own budget. So the
    # budget is most of the card, and --max-total-tokens is what sets the pool's size.
    "--mem-fraction-static": 0.8,
    # The default top-k returns its positions in an order that varies from run to run.
    "--dsa-topk-backend": "torch",
}
COMMON_ENV = model.SPARSE_PREFILL | {
    "SGLANG_DSA_FUSE_TOPK": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def _hisparse(**settings):
    return hisparse_flags(top_k=2048, device_buffer_size=loads.BUFFER, **settings)


# So that rows are fetched, though the pool could hold them all.
FIXED = _hisparse(**fixed_buffers(loads.BUFFER))
# One request a prefill batch, so that its rounding does not depend on when the others arrive.
ROOMY = {
    "--max-total-tokens": POOL_TOKENS,
    "--max-running-requests": 8,
    "--prefill-max-requests": 1,
}
BF16 = attention_flags("bfloat16") | ROOMY
FP8 = attention_flags("fp8_e4m3") | ROOMY
FOUR_DRAFTS = model.EAGLE | {"--speculative-dsa-topk-backend": "torch"}
# The churn's prompts suit the smallest cache of three drafts, as they do that of plain decode.
THREE_DRAFTS = FOUR_DRAFTS | {"--speculative-num-steps": 2, "--speculative-num-draft-tokens": 3}
EAGLE = BF16 | THREE_DRAFTS
# The longest prompt is cached, and the others are whole.
CAPPED = _hisparse(max_device_buffer_size=8192)
# Fewer than four hot buffers fit, and the server picks its own limit on running requests.
# It admits with little regard for the tokens to come, so that it has to retract.
CRAMPED = (
    attention_flags("bfloat16")
    | _hisparse(host_to_device_ratio=4)
    | {"--max-total-tokens": SMALL_POOL_TOKENS, "--schedule-conservativeness": 0.05}
)
PLUGIN, STOCK = {"HISPARSE_ROCM": "on"}, {"HISPARSE_ROCM": "off"}
FUSED, FUSED_ENV = {"--dsa-topk-backend": "sgl-kernel"}, {"SGLANG_DSA_FUSE_TOPK": "1"}
# Stock HiSparse answers a request for token ids with a logprob for every token of the prompt.
TOKENS_ONLY = functools.partial(loads.greedy, requested_ids=None)

# Which requests decode together differs from server to server. With one graph, all steps have
# the same shapes, and so the same rounding.
ONE_GRAPH = BF16 | {"--cuda-graph-bs-decode": 8, "--chunked-prefill-size": loads.BUFFER}
SPACIOUS = ONE_GRAPH | {"--max-total-tokens": 2 * POOL_TOKENS}
CHURNING = (
    ONE_GRAPH | _hisparse(host_to_device_ratio=4) | {"--max-total-tokens": loads.CHURN_POOL_TOKENS}
)
CHURN = functools.partial(loads.churn, waves=6)
DRAFTED_CHURN = functools.partial(loads.churn, waves=3, stretch=4)
# Two ranks on one card wait for each other's time slices.
BRIEF_CHURN = functools.partial(loads.churn, waves=1)
# A decode server's requests must last while the prefill server works on the next ones.
SLOW_CHURN = functools.partial(loads.churn, waves=2, stretch=6)
ONE_POOL = _hisparse(host_to_device_ratio=4, shared_host_pool=True)
ONE_POOL_LOGGED = "is shared by ranks [0, 1]"
FIXED_IN_ONE_POOL = _hisparse(shared_host_pool=True, **fixed_buffers(loads.BUFFER))
CACHING, CACHING_DENSE = CHURNING | model.RADIX_CACHE, SPACIOUS | model.RADIX_CACHE
ON_DECODE = {"--disaggregation-decode-enable-radix-cache": None}
# So that a dead prefill server is noticed, and its transfers are given up, within the test.
IMPATIENT = {
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "1",
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": str(pair_loads.HOLD_S),
}


@dataclass(frozen=True)
class Launch:
    model: str
    flags: dict
    env: dict
    load: object = loads.greedy
    load_limit_s: float = float("inf")

    def server(self, name, models):
        return Server(name, [self.part(models)], self.load, self.load_limit_s)

    def part(self, models, flags=None, env=None, **options):
        flags = {"--model-path": models / self.model} | COMMON | self.flags | (flags or {})
        command = [sys.executable, as_on_rocm.__file__, *model.words(flags)]
        return Part(command, COMMON_ENV | self.env | (env or {}), **options)


class TwoRanks(Launch):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts."""

    def server(self, name, models):
        flags = {
            "--tp-size": 2,
            "--nnodes": 2,
            "--dist-init-addr": f"{process.HOST}:{process.free_port()}",
            "--disable-custom-all-reduce": None,
        }
        sockets_only = {f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")}
        ranks = [
            self.part(
                models,
                flags | {"--node-rank": rank},
                sockets_only | {"NCCL_HOSTID": f"rank{rank}"},
                takes_requests=rank == 0,
            )
            for rank in range(2)
        ]
        return Server(name, ranks, self.load)


@dataclass(frozen=True)
class Pair(Launch):
    """This launch as a decode server, behind a prefill server without HiSparse."""

    prefill_flags: dict = field(default_factory=lambda: SPACIOUS)

    def server(self, name, models):
        port = process.free_port()
        parts = [self.side(role, models, port) for role in ("prefill", "decode")]
        return Server(name, parts, functools.partial(self.load, bootstrap_port=port))

    def side(self, role, models, port, **options):
        prefill = Launch(self.model, self.prefill_flags, self.env | STOCK)
        launch = self if role == "decode" else prefill
        flags = {
            "--disaggregation-mode": role,
            "--disaggregation-transfer-backend": "mooncake",
            "--disaggregation-bootstrap-port": port,
        }
        tcp = {"MC_FORCE_TCP": "1", "MOONCAKE_PROTOCOL": "tcp"}
        return launch.part(models, flags, tcp, **options)


class PairWithSpare(Pair):
    """The load kills the first of two prefill servers."""

    def server(self, name, models):
        doomed, spare = ports = process.free_port(), process.free_port()
        parts = [
            self.side("prefill", models, doomed, is_doomed=True),
            self.side("prefill", models, spare),
            self.side("decode", models, spare),
        ]
        return Server(name, parts, functools.partial(self.load, bootstrap_ports=ports))


class Planned(Launch):
    """Sized by the recipe that `plan --write` saves. Only its ROCm backends are replaced."""

    def server(self, name, models):
        recipe = Path(tempfile.mkdtemp(dir=models), "recipe.yaml")
        context = loads.PLANNED_PROMPT + loads.PLANNED_OUTPUT
        options = f"--gpu 80GB --tp-size 1 --context-length {context} --kv-memory 250MB"
        options += " --kv-cache-dtype bfloat16 --mem-fraction-static 0.8"
        chosen = plans.plan(models / self.model, *options.split(), "--write", recipe)
        part = self.part(models, model.RADIX_CACHE)
        part.command[2:2] = plans.launch_of(recipe)[1]
        load = functools.partial(self.load, requests=chosen["requests_with_hisparse"])
        return Server(name, [part], load)


# V4's buffer is 4,096 tokens too. Its pool is counted in host tokens, and attention has no choice
# of backend. The residual mixers do without TileLang.
V4 = ROOMY | {"--swa-full-tokens-ratio": 0.5}
V4_BUFFER = loads.BUFFER // random_v4.SPARSE
V4_ROOMY = V4 | hisparse_flags(top_k=512, device_buffer_size=V4_BUFFER)
V4_FIXED = V4 | hisparse_flags(top_k=512, device_buffer_size=V4_BUFFER, **fixed_buffers(V4_BUFFER))
V4_ENV = {f"SGLANG_OPT_USE_TILELANG_MHC_{half}": "0" for half in ("PRE", "POST")}
# Six prompts, of which three fit. They arrive and end together, so every step has the same batch.
V4_CROWD = functools.partial(loads.fill, requests=6)
V4_SPACIOUS = V4 | {
    "--max-total-tokens": 40 * loads.BUFFER,
    "--chunked-prefill-size": loads.BUFFER,
}
V4_CROWDED = V4_SPACIOUS | hisparse_flags(
    top_k=512, device_buffer_size=V4_BUFFER, host_to_device_ratio=4
)
V4_PAGED = V4_ENV | model.V4_PAGED_PREFILL

LAUNCHES = {
    "v4": Launch("v4", V4_FIXED, PLUGIN | V4_ENV, TOKENS_ONLY),
    "v4-roomy": Launch("v4", V4_ROOMY, PLUGIN | V4_ENV, TOKENS_ONLY),
    "v4-dense": Launch("v4", V4, STOCK | V4_ENV, TOKENS_ONLY),
    "v4-pair": Pair("v4", V4_FIXED, PLUGIN | V4_ENV, pair_loads.one_at_a_time, prefill_flags=V4),
    "v4-pair-dense": Pair("v4", V4, STOCK | V4_ENV, pair_loads.one_at_a_time, prefill_flags=V4),
    "v4-crowded": Launch("v4", V4_CROWDED, PLUGIN | V4_ENV, V4_CROWD),
    "v4-crowded-dense": Launch("v4", V4_SPACIOUS, STOCK | V4_ENV, V4_CROWD),
    "v4-paged": Launch("v4", V4_CROWDED, PLUGIN | V4_PAGED, V4_CROWD),
    "v4-paged-dense": Launch("v4", V4_SPACIOUS, STOCK | V4_PAGED, V4_CROWD),
    "planned": Planned("plain", attention_flags("bfloat16"), PLUGIN, loads.fill),
    "bf16": Launch("plain", BF16 | FIXED, PLUGIN),
    "bf16-dense": Launch("plain", BF16, STOCK),
    "bf16-no-copies": Launch(
        "plain", BF16 | FIXED, PLUGIN | {"SGLANG_DEBUG_HISPARSE_SKIP_IO": "1"}
    ),
    "roomy": Launch("plain", BF16 | _hisparse(), PLUGIN),
    "fused": Launch("plain", BF16 | _hisparse() | FUSED, PLUGIN | FUSED_ENV),
    "fused-as-on-rocm": Launch(
        "plain", BF16 | FIXED | FUSED, PLUGIN | FUSED_ENV | {"SGLANG_OPT_USE_TOPK_V2": "0"}
    ),
    "fp8": Launch("plain", FP8 | FIXED, PLUGIN),
    "fp8-dense": Launch("plain", FP8, STOCK),
    "shared": Launch("shared-index", BF16 | FIXED, PLUGIN),
    "shared-roomy": Launch("shared-index", BF16 | CAPPED, PLUGIN),
    "shared-dense": Launch("shared-index", BF16, STOCK),
    "overload": Launch("plain", CRAMPED, PLUGIN, loads.overload),
    "overload-stock": Launch("plain", CRAMPED, STOCK, loads.overload, load_limit_s=150),
    # With fixed buffers, the plugin leaves verification to SGLang's kernel.
    "eagle": Launch("with-draft", EAGLE | FIXED, PLUGIN, TOKENS_ONLY),
    "eagle-dense": Launch("with-draft", EAGLE, STOCK, TOKENS_ONLY),
    "eagle-stock": Launch("with-draft", EAGLE | _hisparse(), STOCK, TOKENS_ONLY),
    "churn-plain": Launch("plain", CHURNING, PLUGIN, CHURN),
    "churn-plain-dense": Launch("plain", SPACIOUS, STOCK, CHURN),
    "churn-shared": Launch("shared-index", CHURNING, PLUGIN, CHURN),
    "churn-shared-dense": Launch("shared-index", SPACIOUS, STOCK, CHURN),
    "churn-tp2": TwoRanks("plain", CHURNING, PLUGIN, BRIEF_CHURN),
    "churn-tp2-one-pool": TwoRanks("plain", CHURNING | ONE_POOL, PLUGIN, BRIEF_CHURN),
    "churn-tp2-dense": TwoRanks("plain", SPACIOUS, STOCK, BRIEF_CHURN),
    "churn-pair": Pair("plain", CHURNING, PLUGIN, SLOW_CHURN),
    "churn-pair-dense": Pair("plain", SPACIOUS, STOCK, SLOW_CHURN),
    "prefix-plain": Launch("plain", CACHING, PLUGIN, loads.converse),
    "prefix-plain-dense": Launch("plain", CACHING_DENSE, STOCK, loads.converse),
    "prefix-tp2": TwoRanks("plain", CACHING | ONE_POOL, PLUGIN, loads.converse),
    "prefix-tp2-dense": TwoRanks("plain", CACHING_DENSE, STOCK, loads.converse),
    "pace-tp2": TwoRanks("plain", BF16 | FIXED, PLUGIN),
    "pace-tp2-one-pool": TwoRanks("plain", BF16 | FIXED_IN_ONE_POOL, PLUGIN),
    "prefix-shared": Launch("shared-index", CACHING, PLUGIN, loads.converse),
    "prefix-shared-dense": Launch("shared-index", CACHING_DENSE, STOCK, loads.converse),
    "prefix-pair": Pair("plain", CACHING | ON_DECODE, PLUGIN, loads.converse),
    "prefix-pair-dense": Pair("plain", CACHING_DENSE | ON_DECODE, STOCK, loads.converse),
    "pair-eagle": Pair(
        "with-draft", EAGLE | _hisparse(), PLUGIN, pair_loads.one_at_a_time, prefill_flags=EAGLE
    ),
    "pair-eagle-dense": Pair(
        "with-draft", EAGLE, STOCK, pair_loads.one_at_a_time, prefill_flags=EAGLE
    ),
    "pair-killed": PairWithSpare(
        "plain", CHURNING, PLUGIN | IMPATIENT, pair_loads.lose_a_prefill_server
    ),
}
_DRAFTING_PAIR = functools.partial(Pair, prefill_flags=SPACIOUS | THREE_DRAFTS)
# As (the kind of launch, the model, the flags with HiSparse and without, the drafts, the load).
_SPECULATING = {
    "often": (Launch, "with-good-draft", BF16 | CAPPED, BF16, FOUR_DRAFTS, TOKENS_ONLY),
    "seldom": (Launch, "with-poor-draft", BF16 | CAPPED, BF16, FOUR_DRAFTS, TOKENS_ONLY),
    "churn": (Launch, "with-good-draft", CHURNING, SPACIOUS, THREE_DRAFTS, DRAFTED_CHURN),
    "prefix": (Launch, "with-poor-draft", CACHING, CACHING_DENSE, THREE_DRAFTS, loads.converse),
    "pair": (_DRAFTING_PAIR, "with-draft", CHURNING, SPACIOUS, THREE_DRAFTS, SLOW_CHURN),
}
for _name, (_kind, _model, _ours, _dense, _drafts, _load) in _SPECULATING.items():
    LAUNCHES[f"drafts-{_name}"] = _kind(_model, _ours | _drafts, PLUGIN, _load)
    LAUNCHES[f"drafts-{_name}-dense"] = _kind(_model, _dense | _drafts, STOCK, _load)


def prepare(name, scratch):
    """`scratch` is the server's working directory too, so it gets the image's clone of SGLang."""
    launch = LAUNCHES[name]
    (scratch / "sglang" / "python").mkdir(parents=True, exist_ok=True)
    if not (folder := scratch / launch.model).exists():
        write = random_v4.write_checkpoint if launch.model == "v4" else write_checkpoint
        write(folder, LAYERS, max_position_embeddings=loads.CONTEXT, **MODELS[launch.model])
    return launch.server(name, scratch)
