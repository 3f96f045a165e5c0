"""OLMo 2: what sets it apart, from its transformers config."""

from typing import Any

from ..spec import post_normed_layer
from .config_keys import require
from .dense import attention_bias


def olmo2(config: Any) -> dict[str, Any]:
    require(config, sliding_window=None)
    return attention_bias(config) | {
        "layers": tuple(post_normed_layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)),
        "qk_norm": True,
        "qk_norm_spans_heads": True,
    }
