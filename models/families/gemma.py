"""Gemma 3's language model: what sets it apart, from its transformers config."""

from typing import Any

from ..errors import StartupError
from ..spec import post_normed_layer
from .config_keys import require
from .dense import attention_bias, layer_windows
from .rope import describe_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_VISION = ("vision_tower.", "multi_modal_projector.")


def gemma3(config: Any) -> dict[str, Any]:
    require(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
    require(config, use_bidirectional_attention=None)
    given = {key for key, value in config.rope_parameters.items() if value not in (None, "default")}
    if stray := sorted(given - {_FULL, _SLIDING}):
        raise StartupError(f"rope_parameters has {stray[0]} at its top. Put it under {_FULL!r} or {_SLIDING!r}.")
    # A layer's window also decides its RoPE.
    if _SLIDING in config.layer_types and not config.sliding_window:
        raise StartupError(f"sliding_window must be set, since layer_types has {_SLIDING!r}. Correct it.")
    windows = enumerate(layer_windows(config))
    return attention_bias(config) | {
        "layers": tuple(post_normed_layer(f"model.layers.{i}", window, has_pre_norms=True) for i, window in windows),
        "rope": describe_rope(config, layer_type=_FULL),
        "sliding_rope": describe_rope(config, layer_type=_SLIDING),
        "qk_norm": True,
        "norm_offset": 1.0,
        "gate_activation": "gelu_tanh",
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
        "rounds_embedding_scale": True,
        "logits_soft_cap": config.final_logit_softcapping,
        "overflows_float16": True,
        "spare": (*_VISION, *(f"model.{prefix}" for prefix in _VISION)),
    }
