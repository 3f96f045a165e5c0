"""The config.json of a head that is trained here, in speculators' layout."""

from typing import Any

from ...errors import StartupError
from ...spec import ModelSpec
from ..block.describe import SPECULATORS_KEY
from ..spec import BlockHeadSpec, HeadSpec

Settings = dict[str, Any]

LAYERS_KEY = "transformer_layer_config"
# A new head attends to no more, so a long context costs it nothing, and holds no distance that it has not learnt.
WINDOW = 512
_ARCHITECTURES = {"dspark": "DSparkDraftModel", "eagle3": "Eagle3DraftModel"}
_MAX_MARKOV_RANK = 256
# The oldest that reads all of these keys.
_SPECULATORS_VERSION = "0.9.0"


def _power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)


def new_settings(method: str, target: ModelSpec, tp_size: int, max_len: int) -> Settings:
    """A small head, since it learns from little data in little time. It borrows the target's embedding and LM head."""
    width, num_layers, is_block = target.hidden_size, len(target.layers), method == "dspark"
    head_dim = 128 if width >= 4096 else 64 if width >= 256 else 16
    num_heads, own_layers = max(tp_size, _power_of_two(width // head_dim)), 2 if is_block else 1
    sizes = {
        "model_type": "qwen3" if is_block else "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": width,
        "intermediate_size": width if is_block else 2 * width,
        "num_hidden_layers": own_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(1, num_heads // 4) if num_heads == _power_of_two(num_heads) else num_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": max_len,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "layer_types": ["sliding_attention"] * own_layers,
        "sliding_window": WINDOW,
        "use_sliding_window": True,
        "tie_word_embeddings": False,
    }
    # From little data, a head learns more with late layers than with the usual early one.
    late = {3 * num_layers // 4, num_layers - 1} if num_layers > 6 else {num_layers}
    aux_layers = sorted({num_layers // 2, *late})
    common = {SPECULATORS_KEY: method, LAYERS_KEY: sizes, "draft_vocab_size": target.vocab_size}
    if not is_block:
        return common | {
            "eagle_aux_hidden_state_layer_ids": aux_layers,
            "norm_before_residual": True,
            "norm_output": True,
        }
    return common | {
        "aux_hidden_state_layer_ids": aux_layers,
        "mask_token_id": target.vocab_size - 1,
        "sample_from_anchor": True,
        "sliding_window_non_causal": False,
        "markov_rank": min(_MAX_MARKOV_RANK, max(16, _power_of_two(width // 4))),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


def check_trainable(spec: HeadSpec) -> None:
    blocks, is_block = spec.blocks, isinstance(spec, BlockHeadSpec)
    features = {
        "quantised weights": blocks.quantization,
        "MLA": blocks.latent,
        "attention sinks": blocks.has_sinks,
        "a partial RoPE": 2 * len(blocks.rope.inverse_frequencies) != blocks.head_dim,
        "a mask_embedding.pt": isinstance(spec, BlockHeadSpec) and spec.mask_embedding,
        "several EAGLE3 layers": not is_block and len(blocks.layers) > 1,
    }
    for name, is_present in features.items():
        if is_present:
            raise StartupError(f"online_training cannot train a head with {name}. Remove model, to start from none.")


def converted(method: str, settings: Settings, spec: HeadSpec) -> Settings:
    """For the head that `settings` describe in any layout, and that `spec` was made from."""
    if SPECULATORS_KEY in settings:
        # speculators' own copy of its config class is not saved again.
        return {key: each for key, each in settings.items() if key != "auto_map"}
    sizes = {key: each for key, each in settings.items() if key not in ("architectures", "auto_map")}
    sizes = {"model_type": "llama"} | sizes | {"head_dim": spec.blocks.head_dim}
    common = {SPECULATORS_KEY: method, LAYERS_KEY: sizes, "draft_vocab_size": spec.vocab_size}
    if own := spec.eagle:
        switches = {
            name: getattr(own, name) for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        }
        read = {"eagle_aux_hidden_state_layer_ids": list(spec.aux_layers), "target_hidden_size": own.target_width}
        return common | switches | read
    assert isinstance(spec, BlockHeadSpec)
    return common | {
        "aux_hidden_state_layer_ids": list(spec.aux_layers),
        "target_hidden_size": spec.target_width,
        "mask_token_id": spec.mask_token_id,
        "sample_from_anchor": spec.samples_from_anchor,
        "markov_rank": spec.markov.rank if spec.markov else 0,
        "markov_head_type": spec.markov.kind if spec.markov else "vanilla",
        "enable_confidence_head": spec.confidence_inputs is not None,
        "confidence_head_with_markov": spec.confidence_inputs == "states and markov",
    }


def for_saving(settings: Settings, depth: int, model: str, architectures: list[str]) -> Settings:
    """Adds what speculators and vLLM need to find the target. No weight depends on the depth."""
    method = settings[SPECULATORS_KEY]
    proposal = {"proposal_type": "greedy", "speculative_tokens": depth, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    own = {
        "algorithm": method,
        "default_proposal_method": "greedy",
        "proposal_methods": [proposal],
        "verifier": {"name_or_path": model, "architectures": architectures},
    }
    block = {"block_size": depth + (not settings.get("sample_from_anchor", True))} if method == "dspark" else {}
    names = {"architectures": [_ARCHITECTURES[method]], "speculators_version": _SPECULATORS_VERSION}
    return settings | block | names | {"speculators_config": own, "dtype": "bfloat16"}
