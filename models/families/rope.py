"""How a transformers config's RoPE parameters become a `RopeSpec`."""

from types import SimpleNamespace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import StartupError
from ..spec import LongRope, RopeSpec
from .config_keys import require

# `dynamic` changes only beyond max_position_embeddings, where we stop.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rotated_dims(config: Any, parameters: dict[str, Any], may_be_partial: bool) -> int:
    require(config, rotary_pct=1, rotary_emb_fraction=1)
    rotated = int(head_dim_of(config) * parameters.get("partial_rotary_factor", 1.0))
    if rotated != head_dim_of(config) and not may_be_partial:
        raise StartupError("this architecture rotates whole heads. Remove partial_rotary_factor from its config.")
    require(SimpleNamespace(**parameters), use_fope=None, rope_dim=rotated)
    return rotated


def describe_rope(
    config: Any, is_interleaved: bool = False, may_be_partial: bool = False, layer_type: str | None = None
) -> RopeSpec:
    """`layer_type` is for a config that has parameters for each kind of layer."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise StartupError(f"rope_type {kind!r} is not supported. Use a model with one of: {', '.join(_ROPE_TYPES)}.")
    if kind == "dynamic":
        require(SimpleNamespace(**parameters), alpha=None, max_trained_positions=config.max_position_embeddings)
    rotated = _rotated_dims(config, parameters, may_be_partial)
    if kind == "default":
        frequencies, amplitude = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return RopeSpec(tuple(frequencies.tolist()), float(amplitude), is_interleaved)


def describe_proportional_rope(config: Any, layer_type: str) -> RopeSpec:
    """It pairs a whole head's dimensions, and the pairs that do not turn have a frequency of 0."""
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["proportional"](config, layer_type=layer_type)
    return RopeSpec(tuple(frequencies.tolist()), float(amplitude))


def describe_long_rope(config: Any) -> tuple[RopeSpec, LongRope]:
    """With LongRoPE's short factors, and with its long ones."""
    parameters = config.rope_parameters
    # vLLM takes these as the amplitudes, and transformers ignores them.
    require(SimpleNamespace(**parameters), short_mscale=None, long_mscale=None)
    _rotated_dims(config, parameters, may_be_partial=True)
    limit = parameters["original_max_position_embeddings"]
    results = (ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length) for length in (limit, limit + 1))
    short, long = (RopeSpec(tuple(frequencies.tolist()), float(amplitude)) for frequencies, amplitude in results)
    return short, LongRope(limit, long)


def max_positions(config: Any) -> int:
    parameters, declared = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if parameters.get("rope_type") not in ("linear", "yarn"):
        return declared
    unscaled = parameters.get("original_max_position_embeddings") or declared
    return max(declared, int(unscaled * (parameters.get("factor") or 1)))
