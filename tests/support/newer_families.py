"""Tiny models with sparse attention, a shortcut or recurrent layers, with MTP heads in their published layouts."""

import tempfile

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import LATENT, SCRIPTED_WIDTH, SCRIPTS, VOCAB_SIZE, build, fill_random, save, successors
from tests.support.head_references import load_target
from tests.support.heads import edit_config, edit_weights

# With 12 heads, scores that tie at 0 are rare.
INDEXED = LATENT | {"index_topk": 9, "index_head_dim": 20, "index_n_heads": 12}
LONGCAT = {key: value for key, value in LATENT.items() if key.endswith(("_heads", "_rank", "_dim"))}
LONGCAT |= {"n_routed_experts": 6, "zero_expert_num": 3, "moe_topk": 3, "expert_ffn_hidden_size": 24}
LONGCAT |= {"num_hidden_layers": 4, "num_layers": 2, "qk_head_dim": 28}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 10}
DELTA |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 20}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 8}
MAMBA |= {"n_routed_experts": 6, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 20}
MAMBA |= {"pad_token_id": None, "routed_scaling_factor": 2.5}
NEWER = {
    "deepseek-v32": ("deepseek_v32", INDEXED),
    "glm-5": ("glm_moe_dsa", INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
    "longcat": ("longcat_flash", LONGCAT),
    "qwen3-next": ("qwen3_next", DELTA | QWEN_EXPERTS),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS),
    "nemotron": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "ME*-M"}),
    "nemotron-latent": (
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "M*E", "moe_latent_size": 16, "use_bias": True, "mlp_bias": True},
    ),
}


def _body(family, settings):
    """A model of the head's blocks alone, so that transformers runs them and writes their layout."""
    if family == "nemotron_h":
        return build(family, **settings | {"hybrid_override_pattern": "*E"})
    if family.startswith("qwen"):
        return build(family, **settings | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    if family == "longcat_flash":
        model = build(family, **settings | {"num_hidden_layers": 2, "num_layers": 1})
        # The head has half a layer, and no experts.
        layer = fill_random(model, seed=2).model.layers[0]
        for silent in (layer.self_attn[1].o_proj.weight, layer.mlps[1].down_proj.weight):
            silent.detach().zero_()
        layer.mlp.router.routed_scaling_factor = 0
        return model
    own = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    return build(family, **settings | own)


class Head(torch.nn.Module):
    def __init__(self, family, settings):
        super().__init__()
        self.family, body = family, _body(family, settings)
        width, eps = body.config.hidden_size, getattr(body.config, "rms_norm_eps", 1e-5)
        self.enorm, self.hnorm = (torch.nn.RMSNorm(width, eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        fill_random(self, seed=3)
        self.body = body if family == "longcat_flash" else fill_random(body, seed=2)

    def forward(self, embedded, states):
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], -1))
        return self.body.model(inputs_embeds=joined, use_cache=False).last_hidden_state

    def published(self, number):
        with tempfile.TemporaryDirectory() as folder:
            self.body.save_pretrained(folder)
            saved = {name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()}
        layers = {name.partition(".layers.")[2]: each for name, each in saved.items() if ".layers." in name}
        enorm, hnorm, joining = (part.weight for part in (self.enorm, self.hnorm, self.eh_proj))
        own = {"0.enorm.weight": enorm, "0.hnorm.weight": hnorm, "0.eh_proj.weight": joining}
        model = self.body.model
        if self.family == "nemotron_h":
            return _under("mtp.layers.", layers | own | {"1.final_layernorm.weight": model.norm_f.weight})
        if self.family.startswith("qwen"):
            own = {"pre_fc_norm_embedding": enorm - 1, "pre_fc_norm_hidden": hnorm - 1, "fc": joining}
            own["norm"] = model.norm.weight
            return _under("mtp.layers.", layers) | {f"mtp.{name}.weight": each for name, each in own.items()}
        if self.family == "longcat_flash":
            halves = {name: name.split(".", 3) for name in layers}
            block = {f"0.{at[1]}.{at[3]}": layers[name] for name, at in halves.items() if at[2] == "0"}
            block = {name.replace(".mlps.", ".transformer_layer.mlp."): each for name, each in block.items()}
            block |= {name.replace("norm.", "norm.m."): each for name, each in own.items()}
            outer = {"norm.weight": model.norm.weight, "embed_tokens.weight": model.embed_tokens.weight}
            return _under("model.mtp.", _under("layers.", block) | outer)
        block = layers | own | {"0.shared_head.norm.weight": model.norm.weight}
        return {f"model.layers.{number}{name[1:]}": each for name, each in block.items()}


def _under(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


def save_with_head(name, folder, **changes):
    family, settings = NEWER[name]
    return _save_both(fill_random(build(family, **settings | changes)), Head(family, settings | changes), folder)


def _save_both(target, head, folder):
    edit_weights(save(target, folder), lambda tensors: tensors.update(head.published(target.config.num_hidden_layers)))
    return edit_config(folder, num_nextn_predict_layers=1)


@torch.no_grad()
def save_scripted_with_head(name, folder, scripts=SCRIPTS, **changes):
    """A table from each token to the next, like `save_scripted`. Its head passes on the token's embedding."""
    family, settings = NEWER[name]
    settings = settings | {"hidden_size": SCRIPTED_WIDTH, "max_position_embeddings": 4096, **changes}
    target, head = build(family, **settings), Head(family, settings)
    for name, weight in [*target.named_parameters(), *head.named_parameters()]:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "lm_head.weight")):
            weight.zero_()
        elif "norm" in name:
            weight.fill_(1)
    target.get_input_embeddings().weight.copy_(torch.eye(VOCAB_SIZE, SCRIPTED_WIDTH))
    target.lm_head.weight[successors(scripts), torch.arange(VOCAB_SIZE)] = 2.0
    head.eh_proj.weight.copy_(torch.eye(SCRIPTED_WIDTH, 2 * SCRIPTED_WIDTH))
    return _save_both(target, head, folder)


def head_reference(name, folder, **changes):
    family, settings = NEWER[name]
    target, head = load_target(folder), Head(family, settings | changes).eval()
    embed = (head.body if name == "longcat" else target).get_input_embeddings()

    def logits_of(tokens, drafts):
        text = torch.tensor([tokens + drafts])
        states = target.model(text[:, : len(tokens) - 1], use_cache=False).last_hidden_state
        for end in range(len(tokens), len(tokens) + len(drafts) + 1):
            states = torch.cat([states, head(embed(text[:, 1:end]), states)[:, -1:]], 1)
        return target.lm_head(states[0, len(tokens) - 1 :])

    return logits_of
