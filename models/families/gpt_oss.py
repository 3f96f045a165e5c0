"""gpt-oss: what sets it apart, from its transformers config."""

from typing import Any

from ..spec import ExpertLayout, ExpertSpec
from .config_keys import require
from .dense import attention_bias, windows

_LAYOUT = ExpertLayout(router="router.weight", router_bias="router.bias", matrices=("gate_up_proj", "down_proj"))


def gpt_oss(config: Any) -> dict[str, Any]:
    require(config, swiglu_alpha=1.702, experts_per_token=config.num_experts_per_tok)
    sizes = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    experts = ExpertSpec(*sizes, _LAYOUT, swiglu_limit=float(getattr(config, "swiglu_limit", 7.0)))
    own = {"has_sinks": True, "experts": experts, "expert_layers": range(config.num_hidden_layers)}
    return windows(config) | attention_bias(config) | own
