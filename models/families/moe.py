"""The MoE families: what sets each apart, from its transformers config."""

from typing import Any

from ..spec import ExpertLayout, ExpertSpec, MtpLayer, usual_layer
from .config_keys import require


def granite(config: Any) -> dict[str, Any]:
    # In vLLM, layer_types turns attention sinks on.
    require(config, sliding_window=None, layer_types=None, attention_sinks=None, layer_rope_theta=None)
    return {
        **_in_every_layer(config, ExpertLayout("router.layer.weight")),
        "attention_scale": config.attention_multiplier or config.num_attention_heads / config.hidden_size,
        "embedding_scale": config.embedding_multiplier,
        "update_scale": config.residual_multiplier,
        "logits_scale": 1 / config.logits_scaling,
    }


def mixtral(config: Any) -> dict[str, Any]:
    return _in_every_layer(config, ExpertLayout(matrices=("w1", "w3", "w2")))


def _in_every_layer(config: Any, layout: ExpertLayout) -> dict[str, Any]:
    experts = ExpertSpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, layout)
    return {"experts": experts, "expert_layers": range(config.num_hidden_layers), "experts_name": "block_sparse_moe"}


def qwen3(config: Any) -> dict[str, Any]:
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return {
        "experts": ExpertSpec(*sizes, normalises=config.norm_topk_prob),
        "expert_layers": set(sparse) - set(config.mlp_only_layers),
        "qk_norm": True,
    }


def qwen3_moe(config: Any) -> dict[str, Any]:
    require(config, shared_expert_intermediate_size=None)
    return qwen3(config)


def ernie4_5(config: Any) -> dict[str, Any]:
    require(config, use_bias=None, use_moe=True, sliding_window=None)
    span = range(config.moe_layer_start_index, config.moe_layer_end_index + 1)
    sparse = [index for index in span if (index + 1) % config.moe_layer_interval == 0]
    experts = ExpertSpec(
        count=config.moe_num_experts,
        per_token=config.moe_k,
        width=config.moe_intermediate_size,
        layout=ExpertLayout(choice_bias="moe_statics.e_score_correction_bias", is_bias_a_row=True),
        shared_width=config.moe_intermediate_size * config.moe_num_shared_experts,
    )
    # The head's block is built like the target's first, and the target's final norm serves it too.
    parts = (f"model.mtp_{part}.0" for part in ("emb_norm", "hidden_norm", "linear_proj"))
    block = usual_layer("model.mtp_block.0", experts="mlp" if 0 in sparse else None)
    head = (MtpLayer._make(("model.mtp_", *parts, block, "model.norm", None)),) if mtp_count(config) else ()
    return {"experts": experts, "expert_layers": sparse, "rope_is_interleaved": True, "mtp_layers": head}


def glm4(config: Any) -> dict[str, Any]:
    require(config, sliding_window=None)
    attention = {"qkv_bias": config.attention_bias, "qk_norm": config.use_qk_norm, "rope_may_be_partial": True}
    return {**like_deepseek(config), **attention}


def grouped_experts(config: Any, shared_width: int) -> ExpertSpec:
    return ExpertSpec(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layout=ExpertLayout(choice_bias="gate.e_score_correction_bias"),
        shared_width=shared_width,
        uses_sigmoid=True,
        groups=(config.n_group, config.topk_group),
        normalises=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )


def like_deepseek(config: Any, has_indexer: bool = False) -> dict[str, Any]:
    """DeepSeek's MoE, and its MTP head, whose layer numbers continue from the target's."""
    head = []
    for at in (f"model.layers.{config.num_hidden_layers + index}" for index in range(mtp_count(config))):
        block = usual_layer(at, experts="mlp", has_indexer=has_indexer)
        head.append(MtpLayer(f"{at}.", f"{at}.enorm", f"{at}.hnorm", f"{at}.eh_proj", block, f"{at}.shared_head.norm"))
    return {
        "experts": grouped_experts(config, config.moe_intermediate_size * (config.n_shared_experts or 0)),
        "expert_layers": range(config.first_k_dense_replace, config.num_hidden_layers),
        "mtp_layers": tuple(head),
    }


def mtp_count(config: Any, default: int = 0) -> int:
    return getattr(config, "num_nextn_predict_layers", default) or 0
