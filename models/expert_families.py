"""What sets each mixture-of-experts family apart, from its transformers config."""

import math
from typing import Any

from .errors import StartupError
from .spec import ExpertLayout, ExpertSpec, LatentSpec, MtpLayer


def granite(config: Any) -> dict[str, Any]:
    layout = ExpertLayout("block_sparse_moe", "router.layer.weight", ("input_linear", "output_linear"), is_stacked=True)
    return {
        "experts": _in_every_layer(config, layout),
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "update_scale": config.residual_multiplier,
        "logits_scale": 1 / config.logits_scaling,
    }


def mixtral(config: Any) -> dict[str, Any]:
    return {"experts": _in_every_layer(config, ExpertLayout("block_sparse_moe", matrices=("w1", "w3", "w2")))}


def _in_every_layer(config: Any, layout: ExpertLayout) -> ExpertSpec:
    layers = tuple(range(config.num_hidden_layers))
    return ExpertSpec(layers, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, layout)


def qwen3(config: Any) -> dict[str, Any]:
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    layers = tuple(index for index in sparse if index not in config.mlp_only_layers)
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return {"experts": ExpertSpec(layers, *sizes, normalises=config.norm_topk_prob), "head_norm": True}


def ernie4_5(config: Any) -> dict[str, Any]:
    if config.use_bias:
        raise StartupError("ERNIE with use_bias is not supported. Use a checkpoint without it.")
    span = range(config.moe_layer_start_index, config.moe_layer_end_index + 1)
    experts = ExpertSpec(
        layers=tuple(index for index in span if (index + 1) % config.moe_layer_interval == 0),
        count=config.moe_num_experts,
        per_token=config.moe_k,
        width=config.moe_intermediate_size,
        layout=ExpertLayout(choice_bias="moe_statics.e_score_correction_bias", is_bias_a_row=True),
        shared_width=config.moe_intermediate_size * config.moe_num_shared_experts,
    )
    # The head's block is built like the target's first, and the target's final norm serves it too.
    parts = (f"model.mtp_{part}.0" for part in ("emb_norm", "hidden_norm", "linear_proj", "block"))
    head = MtpLayer._make(("model.mtp_", *parts, "model.norm", 0 in experts.layers))
    return {"experts": experts, "rope_is_interleaved": True, "mtp_layers": (head,) if _mtp_count(config) else ()}


def glm4(config: Any) -> dict[str, Any]:
    attention = {"qkv_bias": config.attention_bias, "head_norm": config.use_qk_norm, "rope_may_be_partial": True}
    return {**_with_grouped_routing(config), **attention}


def deepseek_v3(config: Any) -> dict[str, Any]:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope["factor"] > 1:
        scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
    return {
        **_with_grouped_routing(config),
        "latent": LatentSpec(config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim),
        "num_kv_heads": 1,
        "attention_scale": scale,
        "rope_is_interleaved": config.rope_interleave,
    }


def _with_grouped_routing(config: Any) -> dict[str, Any]:
    experts = ExpertSpec(
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layout=ExpertLayout(choice_bias="gate.e_score_correction_bias"),
        shared_width=config.moe_intermediate_size * (config.n_shared_experts or 0),
        uses_sigmoid=True,
        groups=(config.n_group, config.topk_group),
        normalises=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    # The head's layers are numbered on from the target's.
    blocks = (f"model.layers.{config.num_hidden_layers + index}" for index in range(_mtp_count(config)))
    head = [
        MtpLayer(f"{at}.", f"{at}.enorm", f"{at}.hnorm", f"{at}.eh_proj", at, f"{at}.shared_head.norm", True)
        for at in blocks
    ]
    return {"experts": experts, "mtp_layers": tuple(head)}


def _mtp_count(config: Any) -> int:
    return getattr(config, "num_nextn_predict_layers", 0) or 0
