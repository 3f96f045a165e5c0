"""Gemma 4's language model: what sets it apart, from its transformers config."""

from typing import Any

from ..errors import StartupError
from ..spec import ExpertLayout, ExpertSpec, KVShape, Layer, RopeSpec, Sublayer, post_normed_layer
from .config_keys import require
from .dense import layer_windows
from .gemma import FULL, SLIDING, gemma_fields
from .rope import describe_proportional_rope, describe_rope

_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_EXPERTS = ExpertLayout("router.proj.weight", scales="router.per_expert_scale")


def _configs_by_kind(config: Any) -> dict[str, Any]:
    """transformers turns `global_head_dim` and `num_global_key_value_heads` into a config for each layer."""
    varying = set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}
    by_kind: dict[str, Any] = {}
    for kind, own in zip(config.layer_types, config.per_layer_config, strict=True):
        varying |= {"skip"} if getattr(own, "skip", None) else set()
        if _shape(by_kind.setdefault(kind, own)) != _shape(own):
            raise StartupError(f"per_layer_config gives the {kind!r} layers several KV shapes, which is not supported.")
        if own.num_attention_heads % own.num_key_value_heads:
            raise StartupError(f"the KV heads of the {kind!r} layers do not divide num_attention_heads. Correct them.")
    if varying:
        raise StartupError(f"{min(varying)} in per_layer_config is not supported. Use a model without it.")
    return by_kind


def _shape(config: Any) -> KVShape:
    return KVShape(config.num_key_value_heads, config.head_dim)


def _rope(config: Any, kind: str) -> RopeSpec:
    if config.rope_parameters[kind].get("rope_type") == "proportional":
        return describe_proportional_rope(config, kind)
    return describe_rope(config, layer_type=kind)


def _layers(config: Any, has_experts: bool) -> tuple[Layer, ...]:
    layers, first_shared = [], config.num_hidden_layers - config.num_kv_shared_layers
    # An assistant's layers all read another model's KV.
    if first_shared and not (
        0 < first_shared <= config.num_hidden_layers and {*config.layer_types[:first_shared]} == {*config.layer_types}
    ):
        raise StartupError(
            f"num_kv_shared_layers is {config.num_kv_shared_layers}, which leaves a layer no earlier one of its type "
            "to share with. Correct it."
        )
    for index, window in enumerate(layer_windows(config)):
        attention, mlp = post_normed_layer(at := f"model.layers.{index}", window, has_pre_norms=True)
        if index >= first_shared:
            attention = attention._replace(shares_kv=True)
            mlp = mlp._replace(width=2 * config.intermediate_size) if config.use_double_wide_mlp else mlp
        experts = Sublayer("experts", at, f"{at}.pre_feedforward_layernorm_2")
        layers.append((attention, mlp, experts) if has_experts else (attention, mlp))
    return tuple(layers)


def unified(config: Any, has_experts: bool = False) -> dict[str, Any]:
    """`gemma4_unified` has the same language model, but never experts or per-layer embeddings."""
    # Only an image's tokens attend in both directions then.
    require(config, use_bidirectional_attention="vision")
    common, by_kind, layers = gemma_fields(config), _configs_by_kind(config), _layers(config, has_experts)
    full, usual = _shape(by_kind[FULL]), _shape(by_kind.get(SLIDING, by_kind[FULL]))
    # Some checkpoints keep the weights that a layer with shared KV does not use.
    unused = [f"{at.name}.{x}_" for at, *_ in layers if at.shares_kv for x in "kv"]
    return (
        common
        | usual._asdict()
        | {
            "layers": layers,
            "full_kv": None if full == usual else full,
            "rope": _rope(by_kind[FULL], FULL),
            "sliding_rope": _rope(by_kind[SLIDING], SLIDING) if SLIDING in by_kind else None,
            "norms_values": True,
            "full_keys_are_values": config.attention_k_eq_v,
            "attention_scale": 1.0,
            "has_layer_scalars": True,
            "spare": (*(f"{outer}{tower}." for tower in _TOWERS for outer in ("", "model.")), *unused),
        }
    )


def gemma4(config: Any) -> dict[str, Any]:
    own = unified(config, config.enable_moe_block) | {"per_layer_width": config.hidden_size_per_layer_input or 0}
    if own["per_layer_width"]:
        require(config, vocab_size_per_layer_input=config.vocab_size)
    if config.enable_moe_block:
        sizes = (config.num_experts, config.top_k_experts, config.moe_intermediate_size)
        if not all(sizes):
            raise StartupError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size. Set them.")
        own["experts"] = ExpertSpec(*sizes, _EXPERTS, uses_gelu=True)
    return own
