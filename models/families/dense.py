"""Llama and the dense families that are close to it: what sets each apart, from its transformers config."""

from typing import Any

from ..errors import StartupError
from .config_keys import require


def attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def layer_windows(config: Any, is_on: bool = True) -> tuple[int | None, ...]:
    """Without `layer_types`, every layer has the window. One of 0 is none."""
    count, window = config.num_hidden_layers, getattr(config, "sliding_window", None) or None
    kinds = (getattr(config, "layer_types", None) or ["sliding_attention"] * count)[:count]
    if len(kinds) < count or set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError("layer_types must be 'full_attention' or 'sliding_attention' for each layer. Correct it.")
    return tuple(window if is_on and kind == "sliding_attention" else None for kind in kinds)


def windows(config: Any, is_on: bool = True) -> dict[str, Any]:
    return {"layer_windows": layer_windows(config, is_on)}


def logit_scale(config: Any) -> float:
    return getattr(config, "logit_scale", None) or 1.0


def llama(config: Any, uses_window: bool = True) -> dict[str, Any]:
    has_bias = any(getattr(config, key, False) for key in ("bias", "attention_bias"))
    return windows(config, uses_window) | {
        "qkv_bias": getattr(config, "qkv_bias", has_bias),
        "output_bias": has_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
        "logits_scale": logit_scale(config),
    }


def mistral(config: Any) -> dict[str, Any]:
    require(config, llama_4_scaling=None, ada_rms_norm_t_cond=None)
    return llama(config)


def qwen2(config: Any) -> dict[str, Any]:
    require(config, attn_logit_softcapping=None, final_logit_softcapping=None)
    return windows(config) | {"qkv_bias": True, "logits_scale": logit_scale(config)}


def qwen3(config: Any) -> dict[str, Any]:
    return windows(config) | attention_bias(config) | {"qk_norm": getattr(config, "qk_norm", True)}
