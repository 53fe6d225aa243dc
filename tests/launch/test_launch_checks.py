"""Hook 1, through SGLang's own parser, resolution and checks."""

import dataclasses
import json
import logging
import os
import pickle
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launching import call_in_scheduler, check_argv, resolved, row_width, write_model
from pinning import still_pinned
from sources import add_to_source, objects_with
from support import MODELS

from sglang_hisparse_rocm.compat import launch_args, mori, rocm_backends
from sglang_hisparse_rocm.compat.source import sglang_code
from sglang_hisparse_rocm.launch.config import parse_config
from sglang_hisparse_rocm.launch.rules import find_problems
from sglang_hisparse_rocm.patching.patch import stock
from sglang_hisparse_rocm.problems import Refusal

pytestmark = pytest.mark.usefixtures("sglang_loaded")
rocm = pytest.mark.skipif(torch.version.hip is None, reason="about ROCm's defaults")

# What the release has, told by other signs than those that the plugin goes by.


def has_field(fragment):
    places = ("srt/server_args.py", "srt/arg_groups/fields/*.py")
    return any(sglang_code(place).mentions(fragment) for place in places)


COORDINATOR = sglang_code("srt/managers/hisparse_coordinator.py")
DECODE_SERVER = sglang_code("srt/disaggregation/decode.py")
POLICY = sglang_code("srt/arg_groups/hisparse_hook.py")
HAS_ROCM_POLICY = POLICY.mentions("HISPARSE_ROCM_DSA_BACKENDS")
SPECULATES = COORDINATOR.mentions("prepare_spec_verify")
MOST_DRAFT_TOKENS = 8 if COORDINATOR.mentions("SPEC_SWAP_MAX_STEPS") else 4
RECEIVES_V4 = DECODE_SERVER.mentions("device_page_indices")
SWAPS_IN_LATER_STAGES = COORDINATOR.mentions("callers_pass_model_layer_ids")
NIXL_KNOWS_HOST_MEMORY = DECODE_SERVER.mentions("kv_data_mem_kinds")
TAKES_ANY_BACKEND = DECODE_SERVER.mentions("move_transferred")

speculating = pytest.mark.skipif(not SPECULATES, reason="this release has no speculative swap")

ON = ["--enable-hisparse", "--disable-radix-cache"]
DECODE = ["--disaggregation-mode", "decode", "--disaggregation-transfer-backend"]
OFFLOAD = ["--disaggregation-decode-enable-offload-kvcache", "--hicache-storage-backend", "file"]
PREFILL_GRAPH = (
    ["--cuda-graph-backend-prefill", "breakable"]
    if has_field("cuda_graph_backend_prefill")
    else ["--enforce-piecewise-cuda-graph"]
)
EAGLE = ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"]


def eagle(tokens=4):
    return [*EAGLE, "--speculative-num-steps", tokens - 1, "--speculative-num-draft-tokens", tokens]


def config(**keys):
    return ["--hisparse-config", json.dumps(keys)]


def launch(*flags, model="glm5", env=None, check=None):
    return check_argv(["--model-path", MODELS / model, *flags], env, check)


def refusal(*flags, **options):
    with pytest.raises(Refusal) as refused:
        launch(*flags, **options)
    return refused.value.problems


def stock_check(arguments):
    stock(type(arguments).check_server_args)(arguments)


@pytest.fixture
def page_64(monkeypatch):
    from sglang.srt.layers.attention.dsa import utils

    monkeypatch.setattr(utils, "aiter_can_use_preshuffle_paged_mqa", lambda: True)


def sglang_sees(arguments):
    from sglang.srt.mem_cache.sparsity import parse_hisparse_config

    seen = call_in_scheduler(parse_hisparse_config, pickle.loads(pickle.dumps(arguments)))
    return seen.top_k, seen.device_buffer_size, seen.host_to_device_ratio


@pytest.mark.parametrize("check", [None, lambda arguments: None], ids=["server", "benchmark"])
def test_a_spawned_process_sees_the_clean_value(check):
    typed = "\ufeff{\u201cDevice_Buffer_Size\u201d: '6144', 'host_to_device_ratio': 5.0,}\r\n"
    seen = sglang_sees(launch(*ON, "--hisparse-config", typed, check=check))
    assert repr(seen) == "(2048, 6144, 5)"


def test_the_buffer_is_held_to_the_models_top_k_not_the_configs(caplog):
    with caplog.at_level(logging.WARNING):
        arguments = launch(*ON, *config(device_buffer_size=1024), model="dsv4")
        assert sglang_sees(arguments)[:2] == (512, 1024)
        assert "has no effect" not in caplog.text
        arguments = launch(*ON, *config(top_k=4096, device_buffer_size=2048, page_size=16))
    assert sglang_sees(arguments)[:2] == (2048, 2048)
    assert "top_k: 4096 has no effect" in caplog.text
    assert "page_size: has no effect" in caplog.text


@pytest.mark.parametrize("model", ["glm5", "dsv4"])
def test_a_host_pool_that_seems_too_large_only_warns(model, caplog, monkeypatch):
    monkeypatch.setattr(
        "sglang_hisparse_rocm.hooks.server_args.read_node_memory",
        lambda _: SimpleNamespace(ceiling=16 * 10**9),
    )
    flags = [*ON, *config(host_to_device_ratio=10)]
    with caplog.at_level(logging.WARNING):
        launch(*flags, model=model)
        fix = re.search(r"an estimated.*(--max-total-tokens) (\d+)", caplog.text, re.DOTALL)
        caplog.clear()
        launch(*flags, *fix.groups(), model=model)
    assert "an estimated" not in caplog.text


def test_a_mapping_in_the_yaml_config(tmp_path):
    path = tmp_path / "server.yaml"
    text = "enable-hisparse: true\ndisable-radix-cache: true\nhisparse-config:\n"
    text += "  Device_Buffer_Size: '6144'\n  host_to_device_ratio: 5.0\n"
    path.write_text(text)
    assert repr(sglang_sees(launch("--config", path))) == "(2048, 6144, 5)"
    path.write_text(text + "  host_to_device_ratio: 3\n")
    (problem,) = refusal("--config", path)
    assert "host_to_device_ratio: is given 2 times" in str(problem)


def test_a_server_without_hisparse_is_left_alone():
    arguments = launch("--hisparse-config", "{'typo': true}", "--enable-mixed-chunk")
    assert resolved(arguments).hisparse_config == "{'typo': true}"
    with pytest.raises(AssertionError, match="only supports"):
        launch("--kv-cache-dtype", "fp8_e5m2")


@rocm
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("backend", [None, "tilelang", "aiter", "triton"])
def test_rocm_backends_keep_the_raw_row_or_are_refused(backend, dtype):
    chosen = ["--dsa-prefill-backend", backend, "--dsa-decode-backend", backend] if backend else []
    flags = [*ON, "--kv-cache-dtype", dtype, *chosen]
    if backend == "triton" and not POLICY.has('"triton"'):
        with pytest.raises((Refusal, SystemExit)):  # SGLang's parser may not know the name
            launch(*flags)
    elif (backend, dtype) == ("aiter", "fp8_e4m3") and not HAS_ROCM_POLICY:
        assert row_width(launch(*flags, check=lambda arguments: None), torch.float8_e4m3fn) == 656
        prefill, decode = refusal(*flags)
        assert "cannot read FP8 KV" in prefill.cause
        assert decode.fix == "--dsa-decode-backend tilelang, or --kv-cache-dtype bfloat16"
    else:
        arguments = launch(*flags)
        view = resolved(arguments)
        assert {view.dsa_prefill_backend, view.dsa_decode_backend} == {backend or "tilelang"}
        element = torch.bfloat16 if dtype == "bfloat16" else torch.float8_e4m3fn
        assert row_width(arguments, element) == 576


@rocm
@pytest.mark.parametrize("backend", ["flashmla_sparse", "flashmla_kv", "fa3", "trtllm"])
def test_a_cuda_backend_is_refused_on_rocm(backend):
    (problem,) = refusal(*ON, "--dsa-prefill-backend", backend)
    assert problem.fix.startswith("--dsa-prefill-backend tilelang")


@rocm
@pytest.mark.skipif(HAS_ROCM_POLICY, reason="this release has ROCm's backend policy")
def test_stock_knows_only_cudas_backends_and_keeps_its_other_checks():
    from sglang.srt.arg_groups import hisparse_hook

    assert stock(hisparse_hook._hisparse_default_backend)("fp8_e4m3") == "flashmla_kv"
    arguments = launch(*ON)
    with pytest.raises(ValueError, match="but got tilelang"):
        stock(hisparse_hook.validate_hisparse)(arguments)
    arguments.disable_radix_cache = False
    with pytest.raises(AssertionError, match="--disable-radix-cache"):
        hisparse_hook.validate_hisparse(arguments)


def test_the_backend_policy_changes_on_rocm_only(monkeypatch):
    arguments = SimpleNamespace(dsa_prefill_backend="aiter", dsa_decode_backend="aiter")
    for hip, default, judged in (("7.2.0", "tilelang", None), (None, "flashmla_kv", "aiter")):
        monkeypatch.setattr(torch.version, "hip", hip)
        assert rocm_backends.default_backend(lambda dtype: "flashmla_kv", "fp8_e4m3") == default
        rocm_backends.validate_all_but_backends(validate := mock.Mock(), arguments)
        assert set(vars(validate.call_args.args[0]).values()) == {judged}


@pytest.mark.skipif(not HAS_ROCM_POLICY, reason="on CUDA, this release's own check decides")
@pytest.mark.parametrize(
    ("dtype", "valid"), [("bfloat16", "flashmla_sparse"), ("fp8_e4m3", "flashmla_kv")]
)
def test_cuda_keeps_its_own_backends(dtype, valid, monkeypatch):
    from sglang.srt.arg_groups import hisparse_hook

    facts = launch_args.read_launch(launch(*ON, "--kv-cache-dtype", dtype))
    monkeypatch.setattr(torch.version, "hip", None)
    cuda = SimpleNamespace(is_hip=False, is_xpu=False)
    monkeypatch.setattr(hisparse_hook, "get_platform", lambda: cuda, raising=False)
    monkeypatch.setattr(hisparse_hook, "_is_hip", lambda: False, raising=False)
    on_cuda = dataclasses.replace(facts, rocm=False, stock=launch_args.read_stock(dtype))
    mixed = dataclasses.replace(on_cuda, prefill_backend=valid, decode_backend="aiter")
    (problem,) = find_problems(mixed, parse_config(None))
    assert problem.fix.startswith(f"--dsa-decode-backend {valid}")


@rocm
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e5m2"], ids=["checked", "fails to resolve"])
def test_every_mistake_is_reported_at_once(dtype):
    problems = refusal(
        *ON,
        "--enable-mixed-chunk",
        *("--dsa-decode-backend", "flashmla_kv", "--kv-cache-dtype", dtype),
        *config(device_buffer_size=1024, host_to_device_ratio=True),
    )
    assert {problem.subject for problem in problems} == {
        "--hisparse-config device_buffer_size",
        "--hisparse-config host_to_device_ratio",
        "--enable-mixed-chunk",
        "--dsa-decode-backend",
        *(["--kv-cache-dtype"] if dtype == "fp8_e5m2" else []),
    }
    assert all(problem.fix for problem in problems)


def test_sglangs_own_objection_joins_the_list():
    ours, theirs = refusal(*ON, *config(top_k=True), "--schedule-conservativeness", "-1")
    assert "top_k" in ours.subject
    assert theirs.subject == "SGLang"
    assert "conservativeness" in theirs.cause


@rocm
def test_unified_kv_is_refused_with_the_way_out():
    variable = "SGLANG_HACK_FLASHMLA_BACKEND"
    (problem,) = refusal(*ON, model="dsv4", env={variable: "unified_kv_triton"})
    assert f"{variable}=triton" in problem.fix
    launch(*ON, model="dsv4", env={variable: "triton"})


def test_a_model_without_sparse_attention(tmp_path):
    dense = write_model(tmp_path, "glm5", architectures=["LlamaForCausalLM"], model_type="llama")
    (problem,) = refusal(*ON, model=dense)
    assert "LlamaForCausalLM has no sparse attention" in problem.cause


# Model, flags, the flag at fault, and what cures it.
STOCK_ACCEPTS = {
    "small buffer": ("glm5", config(top_k=512, device_buffer_size=1024), "size", "4096"),
    "small default buffer": ("glm5", config(top_k=512), "size", "4096"),
    "buffer off the page": ("glm5", config(device_buffer_size=4100), "size", "4160"),
    "V4 buffer off the page": ("dsv4", config(device_buffer_size=2080), "size", "2112"),
    "sessions": ("glm5", ["--enable-streaming-session"], "streaming-session", "remove"),
    "V4 speculation": ("dsv4", eagle(), "algorithm", "remove"),
    "dense attention": ("glm5", ["--attention-backend", "triton"], "attention-backend", "remove"),
    "dense prefill": ("glm5", ["--decode-attention-backend", "dsa"], "attention-backend", "remove"),
    "offload": ("glm5", [*DECODE, "mooncake", *OFFLOAD], "offload-kvcache", "remove"),
    "prefill role": ("glm5", ["--disaggregation-mode", "prefill"], "hisparse", "on decode"),
}
# With fixed buffers, speculation stays on SGLang's kernel.
FIXED_EAGLE = [*eagle(), "--hisparse-config", '{"max_device_buffer_size": 4096}']
if SPECULATES:
    DRAFT = ["--speculative-draft-model-path", MODELS / "glm5"]
    STOCK_ACCEPTS |= {
        "draft tokens": ("glm5", eagle(9), "draft-tokens", f"tokens {MOST_DRAFT_TOKENS}"),
        "draft rows": ("glm5", [*FIXED_EAGLE, "--max-running-requests", 4096], "requests", "2048"),
        "DFLASH": ("glm5", ["--speculative-algorithm", "DFLASH", *DRAFT], "algorithm", "EAGLE"),
    }
    if not TAKES_ANY_BACKEND:
        STOCK_ACCEPTS["draft on NIXL"] = (
            "glm5",
            [*DECODE, "nixl", *eagle()],
            "backend",
            "mooncake",
        )
else:
    STOCK_ACCEPTS["speculation"] = ("glm5", eagle(), "algorithm", "remove")
if RECEIVES_V4 and not TAKES_ANY_BACKEND:
    STOCK_ACCEPTS["V4 on NIXL"] = ("dsv4", [*DECODE, "nixl"], "backend", "mooncake")
    STOCK_ACCEPTS["V4 on MoRI"] = ("dsv4", [*DECODE, "mori"], "backend", "mooncake")
if not RECEIVES_V4:
    STOCK_ACCEPTS["V4 decode"] = ("dsv4", [*DECODE, "mooncake"], "hisparse", "0.5.18")
if not NIXL_KNOWS_HOST_MEMORY:
    STOCK_ACCEPTS["NIXL"] = ("glm5", [*DECODE, "nixl"], "backend", "mooncake")
if not SWAPS_IN_LATER_STAGES:
    STOCK_ACCEPTS["pipeline"] = ("glm5", ["--pp-size", 2], "pp-size", "1.0.1")
if torch.version.hip:
    STOCK_ACCEPTS["V4 prefill graph"] = ("dsv4", PREFILL_GRAPH, "backend-prefill", "remove")
if not POLICY.mentions("mixed_chunk"):
    STOCK_ACCEPTS["mixed chunk"] = ("glm5", ["--enable-mixed-chunk"], "mixed-chunk", "remove")
if has_field("kv_checksum") and not POLICY.mentions("kv_checksum"):
    CHECKSUM = [*DECODE, "mooncake", "--disaggregation-enable-kv-checksum"]
    STOCK_ACCEPTS["checksum"] = ("glm5", CHECKSUM, "checksum", "remove")
if SPECULATES and not POLICY.mentions("VALIDATED_SPEC_ALGORITHMS"):
    NGRAM = [*DECODE, "mooncake", "--speculative-algorithm", "NGRAM"]
    NGRAM += ["--speculative-ngram-max-bfs-breadth", 1]
    STOCK_ACCEPTS["NGRAM"] = ("glm5", NGRAM, "algorithm", "EAGLE")


@pytest.mark.parametrize("case", STOCK_ACCEPTS)
def test_launches_that_stock_accepts_and_cannot_serve(case, page_64):
    model, flags, subject, cure = STOCK_ACCEPTS[case]
    launch(*ON, *flags, model=model, check=stock_check)
    (problem,) = refusal(*ON, *flags, model=model)
    assert problem.subject.endswith(subject)
    assert cure in problem.fix


def test_v4s_prefill_graph_is_refused_on_cuda_too(page_64):
    facts = launch_args.read_launch(launch(*ON, model="dsv4"))
    on_cuda = dataclasses.replace(facts, rocm=False, prefill_graph=True)
    (problem,) = find_problems(on_cuda, parse_config(None))
    assert problem.fix == "--cuda-graph-backend-prefill disabled"


PADDING = "SGLANG_DEEPEP_V2_FORCE_MAX_LEN"


@pytest.mark.parametrize(
    ("backend", "forced", "subject"),
    [("pplx", "0", "--moe-a2a-backend"), ("deepep_v2", "1", PADDING), ("deepep_v2", "0", None)],
)
def test_ranks_that_would_decode_as_prefills_are_refused(backend, forced, subject, page_64):
    if not sglang_code("srt/layers/dp_attention.py").mentions(f"is_{backend}"):
        pytest.skip("this release has no such backend")
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.moe import utils as moe

    env = {PADDING: forced, f"SGLANG_{backend.upper()}_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "65536"}
    dp = ["--dp-size", 2, "--enable-dp-attention"]
    if sglang_code("srt/arg_groups/fields/*.py").has("attn_dp_size: _ = _"):
        dp = ["--attn-dp-size", 2]
    flags = [
        *ON,
        "--tp-size",
        2,
        *dp,
        "--moe-a2a-backend",
        backend,
        "--moe-runner-backend",
        "deep_gemm",
    ]
    given = {"env": env, "model": "dsv4" if backend == "deepep_v2" else "glm5"}
    launch(*flags, **given, check=stock_check)
    launch(*flags, *DECODE, "mooncake", **given)
    if subject is None:
        launch(*flags, **given)
    else:
        assert [problem.subject for problem in refusal(*flags, **given)] == [subject]

    # Padded to the longest, a decode batch is relabelled when another rank prefills.
    widths = dict.fromkeys(("dp_gather_width", "get_attention_dp_size"), lambda: 2)
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.dict(vars(dp_attention), widths),
        mock.patch.object(moe, "get_moe_a2a_backend", lambda: moe.MoeA2ABackend(backend)),
    ):
        mode = dp_attention.DpPaddingMode.get_dp_padding_mode(True, [4, 900])
    assert mode.is_max_len() == (subject is not None)


def test_a_deferred_release_is_refused_where_it_does_not_hold_the_host_pages():
    variable, flags = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE", [*ON, *DECODE, "mooncake"]
    launch(*flags, env={variable: "0"})
    is_opt_in = sglang_code("srt/environ.py").has(f"{variable} = EnvBool(False)")
    if is_opt_in:
        launch(*flags, env={variable: "1"}, check=stock_check)
        (problem,) = refusal(*flags, env={variable: "1"})
        assert problem.subject == variable
    else:
        launch(*flags, env={variable: "1"})


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *[("glm5", eagle(MOST_DRAFT_TOKENS))] * SPECULATES,
        *[("glm5", [*DECODE, "mooncake", *eagle()])] * SPECULATES,
        *[("glm5", [*DECODE, "nixl"])] * NIXL_KNOWS_HOST_MEMORY,
        *[("dsv4", [*DECODE, "mooncake"])] * RECEIVES_V4,
        *[("dsv4", [*DECODE, name]) for name in ("mori", "nixl")] * TAKES_ANY_BACKEND,
        *[("glm5", [*DECODE, name, *eagle()]) for name in ("mori", "nixl")] * TAKES_ANY_BACKEND,
        ("glm5", [*DECODE, "mooncake"]),
        ("glm5", [*DECODE, "mori"]),
        *[("glm5", ["--pp-size", 2])] * SWAPS_IN_LATER_STAGES,
        ("glm5", ["--attention-backend", "dsa"]),
        ("glm5", PREFILL_GRAPH),
        ("dsv4", []),
        ("dsv32", config(device_buffer_size=16384)),
    ],
)
def test_their_sound_neighbours_start(model, flags, page_64):
    assert resolved(launch(*ON, *flags, model=model)).enable_hisparse


@pytest.mark.skipif(not has_field("dcp_size"), reason="this release has no such flag")
@pytest.mark.parametrize("model", ["glm5", "dsv4"])
def test_decode_context_parallelism(model, page_64):
    (problem,) = refusal(*ON, "--tp-size", 2, "--dcp-size", 2, model=model)
    assert problem.subject == "--dcp-size"


@rocm
@speculating
def test_speculation_at_page_size_1():
    assert resolved(launch(*ON, *eagle(), check=stock_check)).page_size == 1
    (problem,) = refusal(*ON, *FIXED_EAGLE)
    assert "SGLANG_USE_AITER=1" in problem.fix
    if COORDINATOR.mentions("move_ready_reqs"):
        assert resolved(launch(*ON, *eagle())).page_size == 1


def test_a_pooled_index(tmp_path, page_64):
    if not sglang_code("srt/layers/attention/dsa/*.py").mentions("index_kpool"):
        pytest.skip("this release has no pooled index")
    model = write_model(tmp_path, "glm5", index_kpool=4)
    launch(*ON, model=model, check=stock_check)
    (problem,) = refusal(*ON, model=model)
    assert "index_kpool" in problem.cause


def test_a_fault_that_sglang_has_fixed_is_not_refused(monkeypatch):
    monkeypatch.setattr(mori, "fits", lambda: False)
    (problem,) = refusal(*ON, *DECODE, "mori")
    assert "GPU memory" in problem.cause
    add_to_source(monkeypatch, "mori/*.py", "kinds = kv_args.kv_data_mem_kinds")
    assert resolved(launch(*ON, *DECODE, "mori")).disaggregation_transfer_backend == "mori"


@speculating
@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ({"kind": "v4", "draft_tokens": 4}, "DSA caches only"),
        ({"top_k": 2048, "buffer": 2048, "draft_tokens": 9}, r"2-\d draft tokens"),
        ({"top_k": 512, "buffer": 1024, "draft_tokens": 4}, "top_k >= 1024"),
        ({"top_k": 1024, "buffer": 1024, "draft_tokens": 2, "max_requests": 1024}, "capacity"),
        *[({"buffer": 100}, "multiples of page_size")]
        * objects_with("srt/managers/hisparse_coordinator.py", "multiples of"),
    ],
)
def test_stock_does_die_of_these_after_loading(shape, fault, device, pinning):
    from sglang_hisparse_rocm.harness.rig import Rig

    with pytest.raises(ValueError, match=fault) as _keeps_the_pool_mapped:
        Rig(device, stock=True, **shape)
    for address in still_pinned(pinning):  # stock dies with its host pool registered
        pinning.cudaHostUnregister(address)


@speculating
def test_stock_does_die_staging_these_algorithms():
    from sglang.srt.managers.overlap_utils import FutureMap
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    unstaged = launch_args.read_stock("bfloat16").unstaged_algorithms
    assert unstaged == {"UNO", "DFLASH"}
    for name in unstaged:
        relay = mock.Mock(spec_algo=SpeculativeAlgorithm[name])
        with pytest.raises(RuntimeError, match="HiSparse staging"):
            FutureMap.make_staged_spec_input(relay, torch.zeros(1))


def test_stocks_prefill_server_would_send_rows_outside_its_pool(device):
    from sglang_hisparse_rocm.compat.release import row_of
    from sglang_hisparse_rocm.harness.rig import Rig

    with Rig(device, stock=True, pool_size=1024) as rig:
        last = [rig.admit(640) for _ in range(2)][-1]
        logical = rig.request_pool.req_to_token[row_of(last), :640]
        sent = getattr(rig.allocator, "translate_kv_indices_for_transfer", torch.clone)(logical)
        assert sent.max() >= len(rig.coordinator.mem_pool_device.kv_buffer[0])


def test_an_uncaught_refusal_is_printed_without_a_traceback(capsys):
    def check_and_report(arguments):
        for fail in (arguments.check_server_args, lambda: 1 / 0):
            with pytest.raises((Refusal, ZeroDivisionError)) as caught:
                fail()
            sys.excepthook(caught.type, caught.value, caught.tb)

    launch(*ON, "--enable-streaming-session", *config(top_k=True), check=check_and_report)
    refused, crashed = capsys.readouterr().err.split("Traceback")
    assert re.search(r"1\. --hisparse-config top_k.*2\. --enable-streaming", refused, re.DOTALL)
    assert "ZeroDivisionError" in crashed


@pytest.mark.parametrize("prose", ["# hisparse", 'def send():\n    """Not for hisparse."""'])
def test_a_word_in_sglangs_prose_switches_no_refusal_off(prose, monkeypatch):
    add_to_source(monkeypatch, "disaggregation/prefill.py", prose)
    (problem,) = refusal(*ON, "--disaggregation-mode", "prefill")
    assert "on decode" in problem.fix
