"""The supported architectures: how each one's transformers config becomes a `ModelSpec`."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from ..errors import StartupError
from ..spec import Layer, ModelSpec, usual_layer
from ..weights.quantization_config import describe_quantization
from . import dense, gemma, gemma4, gpt_oss, hybrid, mla, moe, olmo, phi
from .config_keys import require
from .rope import describe_rope, head_dim_of, max_positions

# What sets each family apart from a plain decoder, as `ModelSpec` fields, and the keys that `describe` takes out.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "LlamaForCausalLM": lambda config: dense.llama(config, getattr(config, "use_sliding_window", True)),
    "MistralForCausalLM": dense.mistral,
    "Qwen2ForCausalLM": dense.qwen2,
    "Qwen3ForCausalLM": dense.qwen3,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3,
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": gemma4.gemma4,
    "Gemma4UnifiedForCausalLM": gemma4.unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4.unified,
    "Olmo2ForCausalLM": olmo.olmo2,
    "Phi3ForCausalLM": phi.phi3,
    "DeepseekV3ForCausalLM": mla.deepseek_v3,
    "DeepseekV32ForCausalLM": lambda config: mla.indexed(config, is_interleaved=False),
    "GlmMoeDsaForCausalLM": lambda config: mla.indexed(config, is_interleaved=True),
    "LongcatFlashForCausalLM": mla.longcat,
    "Ernie4_5_MoeForCausalLM": moe.ernie4_5,
    "Glm4MoeForCausalLM": moe.glm4,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
    "GraniteMoeForCausalLM": lambda config: {**dense.attention_bias(config), **moe.granite(config)},
    "MixtralForCausalLM": lambda config: {**dense.windows(config), **moe.mixtral(config)},
    "Qwen3MoeForCausalLM": lambda config: {
        **dense.windows(config),
        **dense.attention_bias(config),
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
    if own.get("gates_mlp", True) and "gate_activation" not in own and config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"activation {config.hidden_act!r} is not supported. Use a model with hidden_act 'silu'.")
    require(config, is_causal=True, head_dtype="model")
    windows = own.pop("layer_windows", (None,) * config.num_hidden_layers)
    own.setdefault("layers", _usual_layers(windows, own.pop("expert_layers", ()), own.pop("experts_name", "mlp")))
    if "rope" not in own:
        flags = (own.pop("rope_is_interleaved", False), own.pop("rope_may_be_partial", False))
        rope = describe_rope(config, *flags)
        own["rope"] = replace(rope, amplitude=own.pop("rope_amplitude", rope.amplitude))
    own |= {field: getattr(config, key) for field, key in _USUAL_KEYS.items() if field not in own}
    quantization = describe_quantization(getattr(config, "quantization_config", None))
    own["head_dim"] = own.get("head_dim") or head_dim_of(config)
    spec = ModelSpec(max_positions=max_positions(config), quantization=quantization, **own)
    if not spec.sublayers("attention"):
        raise StartupError(
            "it has no layer with attention. Correct num_hidden_layers or the layer types in config.json."
        )
    return spec
