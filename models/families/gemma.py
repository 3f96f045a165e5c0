"""Gemma 3's language model: what sets it apart, from its transformers config."""

from typing import Any

from ..errors import StartupError
from ..spec import post_normed_layer
from .config_keys import require
from .dense import attention_bias, layer_windows
from .rope import describe_rope

FULL, SLIDING = "full_attention", "sliding_attention"
_VISION = ("vision_tower.", "multi_modal_projector.")


def gemma_fields(config: Any) -> dict[str, Any]:
    """What Gemma 3 and Gemma 4 have in common."""
    require(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
    given = {key for key, value in config.rope_parameters.items() if value not in (None, "default")}
    if stray := sorted(given - {FULL, SLIDING}):
        raise StartupError(f"rope_parameters has {stray[0]} at its top. Put it under {FULL!r} or {SLIDING!r}.")
    # A layer's window also decides its RoPE.
    if SLIDING in config.layer_types and not config.sliding_window:
        raise StartupError(f"sliding_window must be set, since layer_types has {SLIDING!r}. Correct it.")
    return attention_bias(config) | {
        "qk_norm": True,
        "gate_activation": "gelu_tanh",
        "embedding_scale": config.hidden_size**0.5,
        "rounds_embedding_scale": True,
        "logits_soft_cap": config.final_logit_softcapping,
    }


def gemma3(config: Any) -> dict[str, Any]:
    require(config, use_bidirectional_attention=None)
    common, windows = gemma_fields(config), enumerate(layer_windows(config))
    return common | {
        "layers": tuple(post_normed_layer(f"model.layers.{i}", window, has_pre_norms=True) for i, window in windows),
        "rope": describe_rope(config, layer_type=FULL),
        "sliding_rope": describe_rope(config, layer_type=SLIDING),
        "norm_offset": 1.0,
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "overflows_float16": True,
        "spare": (*_VISION, *(f"model.{prefix}" for prefix in _VISION)),
    }
