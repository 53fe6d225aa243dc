"""What the launch checks read from SGLang and write to it, and how its releases differ in that."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from sglang_hisparse_rocm.compat.abilities import read_abilities
from sglang_hisparse_rocm.compat.pinning_rules import read_pinning_rules
from sglang_hisparse_rocm.compat.source import sglang_code
from sglang_hisparse_rocm.launch.facts import (
    DEFERRED_RELEASE,
    EAGLE_FAMILY,
    SKIP_COPIES,
    Family,
    Launch,
    MiniMax,
    Stock,
)
from sglang_hisparse_rocm.layout.geometry import Geometry

ROCM_BACKENDS = ("tilelang", "aiter")  # the default first; SGLang may add more
_LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
_TIERS = ("enable_hierarchical_cache", "enable_lmcache", "enable_unified_cache_external_linker")
_EXPERTS_ELSEWHERE = ("enable_paged_experts", "kt_weight_path")
_OTHER_CACHES = (*_TIERS, "enable_flexkv", "radix_cache_backend")


def on_rocm() -> bool:
    return importlib.import_module("torch").version.hip is not None


def has_rocm_backend_policy() -> bool:
    return sglang_code("srt/arg_groups/hisparse_hook.py").has(repr(ROCM_BACKENDS[0]))


def resolving_method() -> str:
    """The method of `ServerArgs` that fills in the defaults."""
    is_separate = hasattr(_optional("server_args", "ServerArgs"), "resolve_once")
    return "resolve_once" if is_separate else "__post_init__"


def is_resolved(server_args: Any) -> bool:
    return getattr(server_args, "_resolution_finished", False)


def published_args() -> Any:
    """The arguments of the server that this process belongs to."""
    getter = _optional("runtime_context", "get_server_args")
    return (getter or _optional("server_args", "get_global_server_args"))()


def _unchecked() -> list[str]:
    return ["its patches have not been checked"]


def read_launch(
    server_args: Any,
    resolved: bool = True,
    unified_kv_misfits: Callable[[], list[str]] = _unchecked,
) -> Launch:
    """With `resolved` false, SGLang gave up half way, so defaults may be missing."""
    args = _resolved(server_args)
    model = _model_config(server_args)
    text_config, family = model.hf_text_config, _family(model.hf_config)
    algorithm = (args.speculative_algorithm or "NONE").upper().replace("NEXTN", "EAGLE")
    draft_ring = getattr(args, "speculative_dflash_draft_kv_ring", False)
    return Launch(
        rocm=on_rocm(),
        architecture=model.hf_config.architectures[0],
        family=family,
        minimax=_read_minimax(server_args) if family == "minimax" else None,
        index_topk=_selected_entries(model),
        index_kpool=getattr(text_config, "index_kpool", None) or 1,
        has_recurrent_state=_has_recurrent_state(model),
        context_length=model.context_len,
        page_size=args.page_size if resolved or server_args.page_size is None else None,
        kv_cache_dtype=args.kv_cache_dtype,
        has_scaled_rows=_has_scaled_rows(args.kv_cache_dtype, model.hf_config),
        attention_backends=(
            args.prefill_attention_backend or args.attention_backend,
            args.decode_attention_backend or args.attention_backend,
        ),
        prefill_backend=args.dsa_prefill_backend,
        decode_backend=args.dsa_decode_backend,
        unified_kv=_unified_kv(),
        unified_kv_fp8=bool(_setting("SGLANG_DSV4_UNIFIED_KV_FP8")),
        radix_cache=_asks_for_radix_cache(args),
        radix_users=_flags_given(args, _TIERS),
        other_caches=_flags_given(args, _OTHER_CACHES),
        mixed_chunk=args.enable_mixed_chunk,
        streaming_sessions=args.enable_streaming_session,
        prefill_graph=resolved and _has_prefill_graph(args),
        dcp_size=getattr(args, "dcp_size", 1),
        pp_size=args.pp_size,
        cp_size=args.attn_cp_size,
        attention_tp=max(1, args.tp_size // _dp(args)),
        pads_ranks_alike=_pads_ranks_alike(args),
        elastic_ep=args.elastic_ep_backend is not None,
        pins_in_gtt=on_rocm() and read_pinning_rules().uses_gtt(os.environ),
        skips_copies=bool(_setting(SKIP_COPIES)),
        role=args.disaggregation_mode,
        transfer_backend=args.disaggregation_transfer_backend,
        mooncake_uses_tcp=args.disaggregation_transfer_backend == "mooncake_tcp"
        or "MC_FORCE_TCP" in os.environ
        or os.environ.get("MOONCAKE_PROTOCOL") == "tcp",
        mooncake_avoids_hip="MC_DISABLE_HIP" in os.environ,
        kv_checksum=getattr(args, "disaggregation_enable_kv_checksum", False),
        offloads_decoded_kv=args.disaggregation_decode_enable_offload_kvcache,
        defers_kv_release=bool(_setting(DEFERRED_RELEASE)),
        speculative_algorithm=None if algorithm == "NONE" else algorithm,
        has_draft_kv=algorithm not in ("NONE", "NGRAM", "UNO") and not draft_ring,
        draft_tokens=args.speculative_num_draft_tokens,
        draft_branches=args.speculative_eagle_topk or 1,
        requests_per_rank=args.max_running_requests and args.max_running_requests // _dp(args),
        stock=read_stock(args.kv_cache_dtype, unified_kv_misfits),
    )


def read_deployment(server_args: Any) -> dict[str, Any] | None:
    """The arguments' part of a planner's `Deployment`; None for a layout that it does not cover."""
    args, model = _resolved(server_args), _model_config(server_args)
    if args.pp_size > 1 or _family(model.hf_config) not in ("dsa", "v4"):
        return None
    settings = model.hf_config.to_dict() | model.hf_text_config.to_dict()
    return {
        "model": Geometry.model_validate(settings),
        "gpu_bytes": int(_optional("utils", "get_device_memory_capacity")(args.device)) << 20,
        "context_length": model.context_len,
        "tp": args.tp_size,
        "dp": _dp(args),
        "kv_cache_dtype": args.kv_cache_dtype,
        "mem_fraction": args.mem_fraction_static,
        "max_total_tokens": args.max_total_tokens,
        "nodes": args.nnodes,
        "swa_ratio": args.swa_full_tokens_ratio,
        "unified_kv": _unified_kv() and _family(model.hf_config) == "v4",
    }


def loads_weights_as_stored(server_args: Any) -> bool:
    """False where a flag quantises some of them, or keeps some off the GPU."""
    args = _resolved(server_args)
    offloads = args.cpu_offload_gb > 0 or args.offload_group_size > 0
    stored = getattr(_model_config(server_args).hf_config, "quantization_config", None)
    quantises = server_args.quantization is not None and not stored
    return not (offloads or quantises or _flags_given(args, _EXPERTS_ELSEWHERE))


def typed_config(server_args: Any) -> Any:
    """--hisparse-config as the user gave it, even where `store_config` had to overwrite it."""
    typed, stored = getattr(server_args, "_hisparse_config_rewrite", (None, None))
    return typed if server_args.hisparse_config == stored else server_args.hisparse_config


def store_config(server_args: Any, text: str) -> None:
    """Record the decision on the arguments, which every spawned process gets a copy of."""
    if declare := _optional("arg_groups.overrides", "declare_resolution"):
        if _resolved(server_args).hisparse_config != text:
            declare(server_args, "hisparse_rocm", hisparse_config=text)
    else:
        server_args._hisparse_config_rewrite = typed_config(server_args), text
        object.__setattr__(server_args, "hisparse_config", text)  # past the read-only seal


def read_stock(
    kv_cache_dtype: str, unified_kv_misfits: Callable[[], list[str]] = _unchecked
) -> Stock:
    algorithms = _optional("arg_groups.hisparse_hook", "HISPARSE_VALIDATED_SPEC_ALGORITHMS")
    return Stock(
        backends=_backends(kv_cache_dtype),
        # Where SGLang keeps no list: only EAGLE's verify step binds HiSparse's slots.
        algorithms=algorithms or EAGLE_FAMILY,
        unified_kv_misfits=unified_kv_misfits,
        **read_abilities(),
    )


def _asks_for_radix_cache(args: Any) -> bool:
    if args.disaggregation_mode == "decode":  # which goes by a flag of its own
        return getattr(args, "disaggregation_decode_enable_radix_cache", False)
    return not args.disable_radix_cache


def _flags_given(args: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"--{name.replace('_', '-')}" for name in names if getattr(args, name, False))


def _has_recurrent_state(model: Any) -> bool:
    read = _optional("configs.hybrid_arch", "mambaish_config")
    return read is not None and read(model) is not None


def _selected_entries(model: Any) -> int | None:
    if _family(model.hf_config) != "minimax":
        return getattr(model.hf_text_config, "index_topk", None)
    read = _optional("configs.model_config", "get_minimax_sparse_attention_config")
    sparse = read(model.hf_config)
    return sparse["sparse_topk_blocks"] * sparse["sparse_block_size"]


def _read_minimax(server_args: Any) -> MiniMax:
    args = _resolved(server_args)
    card = importlib.import_module("torch").cuda.get_device_properties(0)
    has_older_dp_flags = getattr(server_args, "enable_dp_attention", False)
    return MiniMax(
        kv_heads=_model_config(server_args).get_total_num_kv_heads(),
        tp=args.tp_size,
        attention_tp=max(1, args.tp_size // _dp(args) // args.attn_cp_size),
        dp=_dp(args),
        dp_flag="--dp-size" if has_older_dp_flags else "--attn-dp-size",
        lanes=card.warp_size,
        shared_memory=_LDS_BYTES.get(card.gcnArchName.partition(":")[0])
        if on_rocm()
        else card.shared_memory_per_block_optin,
    )


def _backends(kv_cache_dtype: str) -> tuple[str, ...]:
    """Empty where SGLang keeps no list of its own, and its check is left to decide."""
    if on_rocm() and not has_rocm_backend_policy():
        return ROCM_BACKENDS
    default = _optional("arg_groups.hisparse_hook", "_hisparse_default_backend")(kv_cache_dtype)
    listed = _optional("arg_groups.hisparse_hook", "_hisparse_allowed_backends")
    allowed = listed(kv_cache_dtype) if listed else ()
    return tuple(sorted(allowed, key=lambda backend: (backend != default, backend)))


def _has_scaled_rows(kv_cache_dtype: str, hf_config: Any) -> bool:
    """Of HiSparse's backends, only ROCm's read plain FP8, and not for Kimi-K3.1."""
    is_kimi = _optional("configs.model_config", "is_kimi_k31")
    is_plain = on_rocm() and not (is_kimi and is_kimi(hf_config))
    return kv_cache_dtype.startswith("fp8") and not is_plain


def _has_prefill_graph(args: Any) -> bool:
    if hasattr(args, "cuda_graph_config"):
        return args.cuda_graph_config.prefill.backend != "disabled"
    return not args.disable_piecewise_cuda_graph


def _pads_ranks_alike(args: Any) -> str | None:
    forced = "SGLANG_DEEPEP_V2_FORCE_MAX_LEN"
    by_backend = {"pplx": "--moe-a2a-backend", "deepep_v2": forced if _setting(forced) else None}
    return by_backend.get(args.moe_a2a_backend) if _dp(args) > 1 else None


def _unified_kv() -> bool:
    return on_rocm() and os.environ.get("SGLANG_HACK_FLASHMLA_BACKEND") == "unified_kv_triton"


def _family(hf_config: Any) -> Family:
    tests: dict[Family, str] = {
        "v4": "is_deepseek_v4",
        "dsa": "is_deepseek_dsa",
        "minimax": "is_minimax_sparse",
    }
    for family, name in tests.items():
        if (test := _optional("configs.model_config", name)) and test(hf_config):
            return family
    return "dense"


def _resolved(server_args: Any) -> Any:
    view = _optional("arg_groups.overrides", "resolved_view")
    return view(server_args) if view else server_args


def _model_config(server_args: Any) -> Any:
    if hasattr(server_args, "get_model_config"):
        return server_args.get_model_config()
    return _optional("arg_groups.model_override_base", "model_config_of")(server_args)


def _dp(args: Any) -> int:
    """The attention ranks that share --max-running-requests."""
    if hasattr(args, "attn_dp_size"):
        return args.attn_dp_size or 1
    return args.dp_size if args.enable_dp_attention else 1


def _setting(name: str) -> Any:
    variable = getattr(_optional("environ", "envs"), name, None)
    return variable.get() if variable is not None else None


def _optional(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"sglang.srt.{module}"), name, None)
    except ModuleNotFoundError:
        return None
