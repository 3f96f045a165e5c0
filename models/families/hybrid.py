"""The hybrid families, which have recurrent layers: what sets each apart, from its transformers config."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..errors import StartupError
from ..spec import ExpertLayout, ExpertSpec, MtpLayer, RecurrentSpec, RopeSpec, Sublayer, usual_layer
from .config_keys import require
from .moe import grouped_experts, mtp_count, qwen3

_QWEN_EXPERTS = ExpertLayout(shared="shared_expert", shared_gate="shared_expert_gate")
_GATES = ("silu", "swish", "sigmoid")
# JSON has no infinity, so some configs give a large number. A time step is the softplus of an activation.
_ENDLESS_TIME_STEP = 1e6
_KINDS: dict[str, Any] = {
    "full_attention": "attention",
    "linear_attention": "recurrent",
    "moe": "experts",
    "mlp": "dense",
}


def _qwen(config: Any, layout: Any, sparse: Container[int], head_count: int) -> dict[str, Any]:
    require(config, layer_scale=None, linear_allow_neg_eigval=None)
    if (gate := getattr(config, "output_gate_type", "silu")) not in _GATES:
        raise StartupError(f"output_gate_type {gate!r} is not supported. Use a model with one of: {', '.join(_GATES)}.")
    if set(config.layer_types) - {"full_attention", "linear_attention"}:
        raise StartupError("layer_types must be 'full_attention' or 'linear_attention' for each layer. Correct it.")
    layers, has_experts = [], config.num_hidden_layers - 1 in sparse
    for index in range(config.num_hidden_layers):
        mixer, mlp = usual_layer(at := f"model.layers.{index}", experts="mlp" if index in sparse else None)
        if _KINDS[config.layer_types[index]] == "recurrent":
            mixer = mixer._replace(kind="recurrent", name=f"{at}.linear_attn")
        layers.append((mixer, mlp))
    # The head's layers share their norms and projection.
    joining = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
    head = [
        MtpLayer(f"{at}.", *joining, usual_layer(at, experts="mlp" if has_experts else None), "mtp.norm")
        for at in (f"mtp.layers.{index}" for index in range(head_count))
    ]
    heads = (config.linear_num_key_heads, config.linear_num_value_heads)
    dims = (config.linear_key_head_dim, config.linear_value_head_dim)
    return {
        "layers": tuple(layers),
        "recurrent": RecurrentSpec(
            layout, *heads, *dims, config.linear_conv_kernel_dim, gates_with_silu=gate != "sigmoid"
        ),
        "mtp_layers": tuple(head),
        "spare": ("mtp.", "model.visual."),
        "qk_norm": True,
        "gates_attention": bool(getattr(config, "attn_output_gate", True)),
        "norm_offset": 1.0,
        "qkv_bias": getattr(config, "qkv_bias", config.attention_bias),
        "output_bias": config.attention_bias,
        "rope_may_be_partial": True,
    }


def qwen3_next(config: Any) -> dict[str, Any]:
    own = qwen3(config)
    experts = replace(own["experts"], layout=_QWEN_EXPERTS, shared_width=config.shared_expert_intermediate_size)
    return _qwen(config, "qwen3_next", own["expert_layers"], mtp_count(config, 1)) | {"experts": experts}


def qwen3_5(config: Any, sparse: Container[int] = ()) -> dict[str, Any]:
    return _qwen(config, "qwen3_5", sparse, getattr(config, "mtp_num_hidden_layers", 1) or 0)


def qwen3_5_moe(config: Any) -> dict[str, Any]:
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    normalises = getattr(config, "norm_topk_prob", True)
    experts = ExpertSpec(*sizes, _QWEN_EXPERTS, config.shared_expert_intermediate_size, normalises=normalises)
    return qwen3_5(config, range(config.num_hidden_layers)) | {"experts": experts, "intermediate_size": experts.width}


def _nemotron_sublayers(prefix: str, kinds: list[str]) -> tuple[Sublayer, ...]:
    return tuple(Sublayer(_KINDS[kind], f"{prefix}.{i}.mixer", f"{prefix}.{i}.norm") for i, kind in enumerate(kinds))


def nemotron_h(config: Any) -> dict[str, Any]:
    require(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None, use_ordered_embeddings=None)
    shortest, longest = config.time_step_limit
    if not (shortest <= 0 and longest >= _ENDLESS_TIME_STEP):
        raise StartupError(f"time_step_limit {(shortest, longest)} is not supported. Use a model with (0, inf).")
    head_kinds, head = config.mtp_layers_block_type, []
    if mtp_count(config):
        joining = (f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj"))
        block, norm = _nemotron_sublayers("mtp.layers", head_kinds), f"mtp.layers.{len(head_kinds) - 1}.final_layernorm"
        head = [MtpLayer._make(("mtp.", *joining, block, norm, None))]
    experts = None
    if "moe" in config.layers_block_type or (head and "moe" in head_kinds):
        experts = grouped_experts(config, config.moe_shared_expert_intermediate_size * (config.n_shared_experts or 0))
        layout = replace(experts.layout, matrices=("up_proj", "down_proj"))
        experts = replace(experts, layout=layout, latent_width=config.moe_latent_size)
    sizes = (config.n_groups, config.mamba_num_heads, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel)
    return {
        "layers": tuple((each,) for each in _nemotron_sublayers("model.layers", config.layers_block_type)),
        "recurrent": RecurrentSpec("mamba", *sizes, config.use_conv_bias, config.use_bias),
        "experts": experts,
        "mtp_layers": tuple(head),
        "spare": ("mtp.",),
        "gates_mlp": False,
        "mlp_bias": config.mlp_bias,
        "norm_eps": config.layer_norm_epsilon,
        "rope": RopeSpec((), 1.0),
        "embedding": "model.embeddings",
        "final_norm": "model.norm_f",
    }
