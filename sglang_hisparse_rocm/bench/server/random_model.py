"""Checkpoints of a narrow GLM-5 with random weights, and KV rows of the real size.

The weights keep activations near unit variance and sharpen attention, so one wrong KV row
moves the logprobs. SGLang's `--load-format dummy` weights are too small to show that.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from sglang_hisparse_rocm.bench.server.random_weights import (
    HIDDEN,
    SHARED_CONFIG,
    Weights,
    ends,
    experts,
    mlp,
    norms,
    projection,
    save,
    seeded,
    under,
)

HEADS, LATENT, NOPE, ROPE, VALUE = 16, 512, 192, 64, 256
INDEX_HEADS, INDEX_DIM = 32, 128
_COMMON_VARIANCE = 0.85  # of an embedding; with it, about one selected row in eight is a miss
_BRANCH_GAIN, _LAST_TOKEN_GAIN = 0.02, 10

CONFIG: dict[str, Any] = SHARED_CONFIG | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    # Attention
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": LATENT,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "rope_theta": 10000,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "index_topk": 2048,
    # Feed-forward: dense everywhere but in the draft layer, which SGLang always makes MoE.
    "scoring_func": "sigmoid",
}


def write_checkpoint(
    folder: Path, layers: int, steady: bool = False, winners: int | None = 4, **settings: Any
) -> None:
    """`settings` go into config.json. A `steady` model's selections overlap from step to step.

    With a draft layer only `winners` tokens can win, which sets how often a random draft is right.
    With None any can, and the draft is mostly right.
    """
    config = CONFIG | {"num_hidden_layers": layers, "first_k_dense_replace": layers} | settings
    with seeded():
        weights = _weights(config, layers, winners)
        if steady:
            _steady_the_selections(weights)
    save(folder, config, weights)


def _weights(config: dict[str, Any], layers: int, winners: int | None) -> Weights:
    weights = ends()
    for layer, kind in enumerate(config.get("indexer_types", ["full"] * layers)):
        parts = _attention(indexed=kind == "full") | under("mlp", mlp(HIDDEN))
        weights |= under(f"model.layers.{layer}", parts)
    if config.get("num_nextn_predict_layers"):
        weights |= under(f"model.layers.{layers}", _draft_layer())
        if winners is None:
            _follow_the_last_token(weights, weights[f"model.layers.{layers}.eh_proj.weight"])
        else:
            directions = projection(HIDDEN, winners // 2)
            weights["lm_head.weight"].zero_()[2 : 2 + winners] = torch.cat(
                [directions, -directions]
            )
    return weights


def _follow_the_last_token(weights: Weights, draft_input: torch.Tensor) -> None:
    """Its embedding outweighs the layers in both models, so they agree but for close calls."""
    weights["model.embed_tokens.weight"] *= _LAST_TOKEN_GAIN
    draft_input[:, :HIDDEN] = _LAST_TOKEN_GAIN * torch.eye(HIDDEN)


def _steady_the_selections(weights: Weights) -> None:
    """A trained indexer asks for much the same rows in each step; a random one does not.

    So all tokens get a direction in common, which then makes up most of every indexer's query.
    """
    common = torch.randn(HIDDEN)
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[:] = _COMMON_VARIANCE**0.5 * common + (1 - _COMMON_VARIANCE) ** 0.5 * embeddings
    for name, weight in weights.items():
        match name.split(".")[-2]:
            case "o_proj" | "down_proj":  # the direction must reach the last layer
                weight *= _BRANCH_GAIN
            case "weights_proj":  # every head counts alike, for every token
                weight[:] = common / HIDDEN
            case "wq_b":  # the rotary part would turn with each new position
                weight.unflatten(0, (INDEX_HEADS, INDEX_DIM))[:, :ROPE] = 0


def _attention(indexed: bool) -> Weights:
    parts = {
        "q_a_proj.weight": projection(HIDDEN, LATENT),
        "q_a_layernorm.weight": torch.ones(LATENT),
        "q_b_proj.weight": 3 * projection(LATENT, HEADS * (NOPE + ROPE)),
        "kv_a_proj_with_mqa.weight": projection(HIDDEN, LATENT + ROPE),
        "kv_a_layernorm.weight": torch.ones(LATENT),
        "kv_b_proj.weight": projection(LATENT, HEADS * (NOPE + VALUE)),
        "o_proj.weight": projection(HEADS * VALUE, HIDDEN),
    }
    if indexed:
        parts |= {
            "indexer.wq_b.weight": projection(LATENT, INDEX_HEADS * INDEX_DIM),
            "indexer.wk.weight": projection(HIDDEN, INDEX_DIM),
            "indexer.k_norm.weight": torch.ones(INDEX_DIM),
            "indexer.k_norm.bias": torch.zeros(INDEX_DIM),
            "indexer.weights_proj.weight": projection(HIDDEN, INDEX_HEADS),
        }
    return under("self_attn", parts) | norms("input_layernorm", "post_attention_layernorm")


def _draft_layer() -> Weights:
    parts = _attention(indexed=True) | norms("enorm", "hnorm", "shared_head.norm")
    parts["eh_proj.weight"] = projection(2 * HIDDEN, HIDDEN)
    return parts | under("mlp", experts())
