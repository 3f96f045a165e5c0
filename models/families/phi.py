"""Phi-3, whose architecture Phi-3.5-mini and Phi-4 share: what sets it apart, from its transformers config."""

from typing import Any

from .config_keys import require
from .dense import llama
from .rope import describe_long_rope, describe_rope


def phi3(config: Any) -> dict[str, Any]:
    require(config, lm_head_bias=None)
    # The long-context models declare a window that no sequence can fill.
    uses_window = (config.sliding_window or 0) < config.max_position_embeddings
    if config.rope_parameters.get("rope_type") == "longrope":
        rope, long_rope = describe_long_rope(config)
    else:
        rope, long_rope = describe_rope(config, may_be_partial=True), None
    # vLLM runs it as a Llama, so it takes the same keys.
    return llama(config, uses_window) | {"has_fused_projections": True, "rope": rope, "long_rope": long_rope}
