"""The supported architectures: how each one's transformers config becomes a `ModelSpec`."""

from collections.abc import Callable, Container
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import StartupError
from ..spec import Layer, ModelSpec, RopeSpec, usual_layer
from ..weights.quantization_config import describe_quantization
from . import hybrid, mla, moe
from .config_keys import require

# What sets each family apart from a plain decoder, as `ModelSpec` fields, and the keys that `describe` takes out.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "LlamaForCausalLM": lambda config: _llama(config, getattr(config, "use_sliding_window", True)),
    "MistralForCausalLM": lambda config: _mistral(config),
    "Qwen2ForCausalLM": lambda config: _qwen2(config),
    "Qwen3ForCausalLM": lambda config: _qwen3(config),
    "DeepseekV3ForCausalLM": mla.deepseek_v3,
    "DeepseekV32ForCausalLM": lambda config: mla.indexed(config, is_interleaved=False),
    "GlmMoeDsaForCausalLM": lambda config: mla.indexed(config, is_interleaved=True),
    "LongcatFlashForCausalLM": mla.longcat,
    "Ernie4_5_MoeForCausalLM": moe.ernie4_5,
    "Glm4MoeForCausalLM": moe.glm4,
    "GraniteMoeForCausalLM": lambda config: {**_attention_bias(config), **moe.granite(config)},
    "MixtralForCausalLM": lambda config: {**_windows(config), **moe.mixtral(config)},
    "Qwen3MoeForCausalLM": lambda config: {
        **_windows(config),
        **_attention_bias(config),
        **moe.qwen3_moe(config),
    },
    "Qwen3NextForCausalLM": hybrid.qwen3_next,
    "Qwen3_5ForCausalLM": hybrid.qwen3_5,
    "Qwen3_5ForConditionalGeneration": hybrid.qwen3_5,
    "Qwen3_5MoeForCausalLM": hybrid.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": hybrid.qwen3_5_moe,
    "NemotronHForCausalLM": hybrid.nemotron_h,
}

_USUAL_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}

# `longrope` is absent: its frequencies change with a sequence's length, which would outdate cached keys.
# `dynamic` changes only beyond max_position_embeddings, where we stop.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def _attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _windows(config: Any, is_on: bool = True) -> dict[str, Any]:
    """Without `layer_types`, every layer has the window. One of 0 is none."""
    count, window = config.num_hidden_layers, getattr(config, "sliding_window", None) or None
    kinds = (getattr(config, "layer_types", None) or ["sliding_attention"] * count)[:count]
    if len(kinds) < count or set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError("layer_types must be 'full_attention' or 'sliding_attention' for each layer. Correct it.")
    return {"layer_windows": tuple(window if is_on and kind == "sliding_attention" else None for kind in kinds)}


def logit_scale(config: Any) -> float:
    return getattr(config, "logit_scale", None) or 1.0


def _llama(config: Any, uses_window: bool = True) -> dict[str, Any]:
    has_bias = any(getattr(config, key, False) for key in ("bias", "attention_bias"))
    return _windows(config, uses_window) | {
        "qkv_bias": getattr(config, "qkv_bias", has_bias),
        "output_bias": has_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
        "logits_scale": logit_scale(config),
    }


def _mistral(config: Any) -> dict[str, Any]:
    require(config, llama_4_scaling=None, ada_rms_norm_t_cond=None)
    return _llama(config)


def _qwen2(config: Any) -> dict[str, Any]:
    require(config, attn_logit_softcapping=None, final_logit_softcapping=None)
    return _windows(config) | {"qkv_bias": True, "logits_scale": logit_scale(config)}


def _qwen3(config: Any) -> dict[str, Any]:
    return _windows(config) | _attention_bias(config) | {"qk_norm": getattr(config, "qk_norm", True)}


def _rope(config: Any, head_dim: int, is_interleaved: bool, may_be_partial: bool) -> RopeSpec:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise StartupError(f"rope_type {kind!r} is not supported. Use a model with one of: {', '.join(_ROPE_TYPES)}.")
    require(config, rotary_pct=1, rotary_emb_fraction=1)
    require(own := SimpleNamespace(**parameters), use_fope=None)
    if kind == "dynamic":
        require(own, alpha=None, max_trained_positions=config.max_position_embeddings)
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    if rotated != head_dim and not may_be_partial:
        raise StartupError("this architecture rotates whole heads. Remove partial_rotary_factor from its config.")
    require(own, rope_dim=rotated)
    if kind == "default":
        frequencies, amplitude = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return RopeSpec(tuple(frequencies.tolist()), float(amplitude), is_interleaved)


def _max_positions(config: Any) -> int:
    parameters, declared = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if parameters.get("rope_type") not in ("linear", "yarn"):
        return declared
    unscaled = parameters.get("original_max_position_embeddings") or declared
    return max(declared, int(unscaled * (parameters.get("factor") or 1)))


def find_family(architectures: list[str] | None) -> str:
    for name in architectures or ():
        if name in FAMILIES:
            return name
    found = f"architecture {', '.join(architectures)}" if architectures else "a config.json without `architectures`"
    raise StartupError(f"{found} is not supported. Use a model of one of: {', '.join(FAMILIES)}.")


def _usual_layers(windows: tuple[int | None, ...], sparse: Container[int], experts: str) -> tuple[Layer, ...]:
    return tuple(
        usual_layer(f"model.layers.{i}", each, experts if i in sparse else None) for i, each in enumerate(windows)
    )


def describe(config: Any) -> ModelSpec:
    own = FAMILIES[find_family(config.architectures)](config)
    if own.get("gates_mlp", True) and config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"activation {config.hidden_act!r} is not supported. Use a model with hidden_act 'silu'.")
    require(config, is_causal=True, head_dtype="model")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    windows = own.pop("layer_windows", (None,) * config.num_hidden_layers)
    own.setdefault("layers", _usual_layers(windows, own.pop("expert_layers", ()), own.pop("experts_name", "mlp")))
    if "rope" not in own:
        flags = (own.pop("rope_is_interleaved", False), own.pop("rope_may_be_partial", False))
        rope = _rope(config, head_dim, *flags)
        own["rope"] = replace(rope, amplitude=own.pop("rope_amplitude", rope.amplitude))
    own |= {field: getattr(config, key) for field, key in _USUAL_KEYS.items() if field not in own}
    quantization = describe_quantization(getattr(config, "quantization_config", None))
    spec = ModelSpec(head_dim=head_dim, max_positions=_max_positions(config), quantization=quantization, **own)
    if not spec.sublayers("attention"):
        raise StartupError(
            "it has no layer with attention. Correct num_hidden_layers or the layer types in config.json."
        )
    return spec
