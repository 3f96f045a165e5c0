"""Tiny Gemma 4 checkpoints that transformers writes, and its assistant's logits by transformers' code."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import EOS, VOCAB_SIZE, fill_random, save
from tests.support.head_references import load_target

S, F = "sliding_attention", "full_attention"
WINDOW = 7
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
    "rope_parameters": {
        F: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        S: {"rope_type": "default", "rope_theta": 100.0},
    },
}
NO_PER_LAYER = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
KV_KEYS = ("num_key_value_heads", "num_global_key_value_heads", "attention_k_eq_v")
VARIANTS = {
    # As 26B-A4B. A sliding layer's KV is twice a full one's on one rank, equal on two, and half on four.
    "experts": NO_PER_LAYER
    | {"layer_types": [S, F, S, S, F, F], "final_logit_softcapping": 4.0}
    | dict(zip(KV_KEYS, (4, 1, True), strict=True))
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    # As E2B and E4B.
    "shared": {"layer_types": [S, F, S, S, F, S, F], "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
    | {"num_key_value_heads": 2, "hidden_size_per_layer_input": 32}
    # A multiple of the assistant's clusters.
    | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB_SIZE + 5),
    # Neither KV shape is a multiple of the other.
    "unified": {"model_type": "gemma4_unified_text", "layer_types": [S, S, F], "global_head_dim": 24}
    | dict(zip(KV_KEYS, (2, 1, True), strict=True))
    | {"attention_bias": True, "tie_word_embeddings": False},
    "one shape": NO_PER_LAYER | {"layer_types": [S, F], "num_key_value_heads": 2, "global_head_dim": 16},
}


def text_config(settings):
    settings = copy.deepcopy({"model_type": "gemma4_text"} | COMMON | settings)
    return AutoConfig.for_model(**settings, num_hidden_layers=len(settings["layer_types"]))


@torch.no_grad()
def filled(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in fill_random(model, seed=seed).state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        # Attention has no scale, so trained norms are small.
        elif name.endswith("q_norm.weight"):
            tensor /= 3
        elif name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(len(tensor), generator=generator))
    return model


def save_gemma4(folder, variant, **changes):
    return save(filled(AutoModelForCausalLM.from_config(text_config(VARIANTS[variant] | changes))), folder)


def save_assistant(folder, variant, has_clusters=False, text=(), **changes):
    kept = {
        key: value for key, value in VARIANTS[variant].items() if key in (*KV_KEYS, "global_head_dim", "vocab_size")
    }
    own = {"hidden_size": 32, "layer_types": [S, S, F], "num_kv_shared_layers": 3, **NO_PER_LAYER, **kept}
    kind = "gemma4_unified" if variant == "unified" else "gemma4"
    config = AutoConfig.for_model(
        f"{kind}_assistant",
        text_config=text_config(own | {"model_type": f"{kind}_text"} | dict(text)),
        **{"backbone_hidden_size": COMMON["hidden_size"], "num_centroids": 28, "centroid_intermediate_top_k": 9}
        | changes,
        use_ordered_embeddings=has_clusters,
    )
    filled(AutoModelForCausalLM.from_config(config), seed=1).save_pretrained(folder)
    return str(folder)


def assistant_reference(target_folder, folder):
    """As those in `head_references`. Tokens outside the chosen clusters get -inf."""
    target, assistant = load_target(target_folder), load_target(folder)

    def logits_of(tokens, drafts):
        output = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, shared, rows = output.last_hidden_state[:, -1:], dict(output.shared_kv_states), []
        shared[S] = tuple(part[:, :, -WINDOW:] for part in shared[S])
        for token in (tokens[-1], *drafts):
            joined = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(tokens) - 1]])
            result = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            state, logits = result.last_hidden_state, result.logits[0, 0]
            rows.append(logits.where(logits > logits.min(), -torch.inf) if assistant.masked_embedding else logits)
        return torch.stack(rows)

    return logits_of
