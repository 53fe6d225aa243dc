"""The servers that the GPU tests compare, for one Hopper card."""

import functools
import json
import sys
from dataclasses import dataclass

from . import loads
from .fleet import Server
from .tiny_model import write_checkpoint

POOL_TOKENS, SMALL_POOL_TOKENS = 65536, 16384

COMMON = {
    "--skip-tokenizer-init": None,
    "--skip-server-warmup": None,
    "--disable-radix-cache": None,
    "--disable-prefill-cuda-graph": None,
    "--enable-metrics": None,
    "--random-seed": 0,
    "--sampling-backend": "pytorch",
    "--grammar-backend": "none",
    "--cuda-graph-max-bs-decode": 8,
    # SGLang charges whatever its neighbours allocate while it starts to its own budget. So the
    # budget is most of the card, and --max-total-tokens is what sets the pool's size.
    "--mem-fraction-static": 0.8,
    # The default top-k returns its positions in an order that varies from run to run.
    "--dsa-topk-backend": "torch",
}
COMMON_ENV = {
    "SGLANG_DSA_FUSE_TOPK": "0",
    # Sparse attention for short prompts too, as under HiSparse.
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


def _kv(dtype, backend):
    return {
        "--kv-cache-dtype": dtype,
        "--dsa-prefill-backend": backend,
        "--dsa-decode-backend": backend,
    }


def _hisparse(**settings):
    config = {"top_k": 2048, "device_buffer_size": loads.BUFFER, **settings}
    return {"--enable-hisparse": None, "--hisparse-config": json.dumps(config)}


# One request a prefill batch, so that its rounding does not depend on when the others arrive.
ROOMY = {
    "--max-total-tokens": POOL_TOKENS,
    "--max-running-requests": 8,
    "--prefill-max-requests": 1,
}
BF16 = _kv("bfloat16", "flashmla_sparse") | ROOMY
FP8 = _kv("fp8_e4m3", "flashmla_kv") | ROOMY
EAGLE = BF16 | {
    "--speculative-algorithm": "EAGLE",
    "--speculative-num-steps": 2,
    "--speculative-eagle-topk": 1,
    "--speculative-num-draft-tokens": 3,
    "--speculative-dsa-topk-backend": "torch",
}
# Fewer than four hot buffers fit, and the server picks its own limit on running requests.
# It admits with little regard for the tokens to come, so that it has to retract.
CRAMPED = (
    _kv("bfloat16", "flashmla_sparse")
    | _hisparse(host_to_device_ratio=4)
    | {"--max-total-tokens": SMALL_POOL_TOKENS, "--schedule-conservativeness": 0.05}
)
PLUGIN, STOCK = {"HISPARSE_ROCM": "on"}, {"HISPARSE_ROCM": "off"}
# Stock HiSparse answers a request for token ids with a logprob for every token of the prompt.
TOKENS_ONLY = functools.partial(loads.greedy, requested_ids=None)


@dataclass(frozen=True)
class Launch:
    model: str
    flags: dict
    env: dict
    load: object = loads.greedy
    load_limit_s: float = float("inf")

    def arguments(self, models):
        flags = {"--model-path": models / self.model} | COMMON | self.flags
        return [str(word) for pair in flags.items() for word in pair if word is not None]


LAUNCHES = {
    "bf16": Launch("plain", BF16 | _hisparse(), PLUGIN),
    "bf16-dense": Launch("plain", BF16, STOCK),
    "bf16-no-copies": Launch(
        "plain", BF16 | _hisparse(), PLUGIN | {"SGLANG_DEBUG_HISPARSE_SKIP_IO": "1"}
    ),
    "fp8": Launch("plain", FP8 | _hisparse(), PLUGIN),
    "fp8-dense": Launch("plain", FP8, STOCK),
    "shared": Launch("shared-index", BF16 | _hisparse(), PLUGIN),
    "shared-dense": Launch("shared-index", BF16, STOCK),
    "overload": Launch("plain", CRAMPED, PLUGIN, loads.overload),
    "overload-stock": Launch("plain", CRAMPED, STOCK, loads.overload, load_limit_s=150),
    "eagle": Launch("with-draft", EAGLE | _hisparse(), PLUGIN, TOKENS_ONLY),
    "eagle-dense": Launch("with-draft", EAGLE, STOCK, TOKENS_ONLY),
    "eagle-stock": Launch("with-draft", EAGLE | _hisparse(), STOCK, TOKENS_ONLY),
}


def prepare(name, models):
    launch = LAUNCHES[name]
    if not (models / launch.model).exists():
        write_checkpoint(launch.model, models / launch.model)
    command = [sys.executable, "-m", "sglang.launch_server", *launch.arguments(models)]
    return Server(name, command, COMMON_ENV | launch.env, launch.load, launch.load_limit_s)
