"""The MLA families: what sets each apart, from its transformers config."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ..errors import StartupError
from ..spec import ExpertLayout, ExpertSpec, IndexerSpec, LatentSpec, Layer, MtpLayer, Sublayer, usual_layer
from .config_keys import require
from .moe import like_deepseek, mtp_count


def _mscale(rope: dict[str, Any], key: str, default: float) -> float:
    weight = default if rope.get(key) is None else rope[key]
    return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))


def yarn_amplitude(rope: dict[str, Any]) -> float:
    """As in vLLM. transformers leaves both keys out of the amplitude unless both are set."""
    return _mscale(rope, "mscale", 1) / _mscale(rope, "mscale_all_dim", 0)


def _attention(config: Any, is_interleaved: bool = True) -> dict[str, Any]:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    kind, own = rope.get("rope_type", "default"), {}
    if kind != "default":
        scale *= _mscale(rope, "mscale_all_dim", 0) ** 2
    if kind == "yarn":
        # vLLM and transformers give this key different meanings here.
        require(SimpleNamespace(**rope), attention_factor=None)
        own["rope_amplitude"] = yarn_amplitude(rope)
    return own | {
        "latent": LatentSpec(config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim),
        "num_kv_heads": 1,
        "attention_scale": scale,
        "rope_is_interleaved": is_interleaved,
        "qkv_bias": config.attention_bias,
        "output_bias": config.attention_bias,
    }


def _deepseek(config: Any, has_indexer: bool = False) -> dict[str, Any]:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, llama_4_scaling=None)
    return like_deepseek(config, has_indexer)


def deepseek_v3(config: Any) -> dict[str, Any]:
    require(config, index_topk=None)
    return _deepseek(config) | _attention(config, config.rope_interleave)


def _indexer_types(config: Any) -> list[str]:
    """From the config's list, or else its pattern, or else its frequency."""
    count, pattern = config.num_hidden_layers, getattr(config, "index_topk_pattern", None)
    period, offset = getattr(config, "index_topk_freq", 1), getattr(config, "index_skip_topk_offset", 2)
    if listed := getattr(config, "indexer_types", None):
        return listed[:count]
    if pattern is not None:
        return ["shared" if i < len(pattern) and pattern[i] == "S" else "full" for i in range(count)]
    if not isinstance(period, int) or period < 1:
        raise StartupError(f"index_topk_freq must be a positive integer, not {period!r}. Correct it.")
    return ["shared" if max(i - offset + 1, 0) % period else "full" for i in range(count)]


def indexed(config: Any, is_interleaved: bool) -> dict[str, Any]:
    """DeepSeek-V3.2 and GLM-5. Their DSA indexers pair the RoPE dimensions differently."""
    count, kinds = config.num_hidden_layers, _indexer_types(config)
    if kinds[:1] != ["full"] or len(kinds) < count or set(kinds) - {"full", "shared"}:
        raise StartupError("indexer_types must be 'full' or 'shared' for each layer, and start 'full'. Correct it.")
    if config.index_topk < 1 or config.index_head_dim < config.qk_rope_head_dim:
        raise StartupError("index_topk must be positive, and index_head_dim at least qk_rope_head_dim. Correct them.")
    is_interleaved = getattr(config, "indexer_rope_interleave", is_interleaved)
    layers = [
        usual_layer(f"model.layers.{i}", None, "mlp" if config.mlp_layer_types[i] == "sparse" else None, kind == "full")
        for i, kind in enumerate(kinds)
    ]
    return {
        **_deepseek(config, has_indexer=True),
        **_attention(config),
        "layers": tuple(layers),
        "indexer": IndexerSpec(config.index_n_heads, config.index_head_dim, config.index_topk, is_interleaved),
        # A layer that reuses another's top-k may still have its own indexer's weights.
        "spare": tuple(f"{attention.name}.indexer." for attention, _ in layers if not attention.has_indexer),
    }


def _longcat_layer(at: str) -> Layer:
    first, second = (
        (
            Sublayer("attention", f"{at}.self_attn.{half}", f"{at}.input_layernorm.{half}"),
            Sublayer("dense", f"{at}.mlps.{half}", f"{at}.post_attention_layernorm.{half}"),
        )
        for half in (0, 1)
    )
    return *first, Sublayer("shortcut", f"{at}.mlp", None), *second


def longcat(config: Any) -> dict[str, Any]:
    require(config, zero_expert_type="identity", router_bias=None, index_topk=None)
    own, at = _attention(config), "model.mtp.layers.0"
    query_scale, latent_scale = (
        (config.hidden_size / rank) ** 0.5 if getattr(config, key, True) else 1.0
        for key, rank in (("mla_scale_q_lora", config.q_lora_rank), ("mla_scale_kv_lora", config.kv_lora_rank))
    )
    experts = ExpertSpec(
        count=config.n_routed_experts,
        per_token=config.moe_topk,
        width=config.expert_ffn_hidden_size,
        layout=ExpertLayout("router.classifier.weight", choice_bias="router.e_score_correction_bias"),
        normalises=False,
        scale=config.routed_scaling_factor,
        num_identities=config.zero_expert_num or 0,
    )
    attention, mlp = usual_layer(at)
    block = (attention, mlp._replace(name=f"{at}.transformer_layer.mlp"))
    parts = (f"{at}.enorm.m", f"{at}.hnorm.m", f"{at}.eh_proj", block, "model.mtp.norm", "model.mtp.embed_tokens")
    # Some versions of transformers save unused matrices for the identity experts.
    identities = range(experts.count, experts.count + experts.num_identities)
    unused = (f"model.layers.{i}.mlp.experts.{each}." for i in range(config.num_layers) for each in identities)
    return own | {
        "latent": replace(own["latent"], query_scale=query_scale, latent_scale=latent_scale),
        "layers": tuple(_longcat_layer(f"model.layers.{index}") for index in range(config.num_layers)),
        "experts": experts,
        "mtp_layers": (MtpLayer("model.mtp.", *parts),) if mtp_count(config, 1) else (),
        "spare": ("model.mtp.", *unused),
    }
