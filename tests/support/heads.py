"""Tiny draft heads in their published layouts: random, scripted, and trained on a toy language."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, rms_norm

from tests.support.checkpoints import (
    ENDLESS,
    GROUPED,
    LATENT,
    SCRIPTED_WIDTH,
    SCRIPTS,
    VOCAB_SIZE,
    build,
    encode,
    fill_random,
    random_values,
    save,
    save_scripted,
    successors,
)

ERNIE = {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 24, "pad_token_id": None}
MTP_FAMILIES = {"deepseek_v3": LATENT, "glm4_moe": GROUPED | {"use_qk_norm": True}, "ernie4_5_moe": ERNIE}
DRAFT_IDS = torch.tensor([token for token in range(VOCAB_SIZE) if token % 9 != 4])
TAPS = "eagle_aux_hidden_state_layer_ids"


def edit_weights(folder, edit):
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return str(folder)


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


class MtpLayer(torch.nn.Module):
    """Its body is a one-layer model of the target's family, so that transformers writes the block's layout."""

    def __init__(self, family, **settings):
        super().__init__()
        is_ernie = family == "ernie4_5_moe"
        own = {"num_hidden_layers": 1} | ({} if is_ernie else {"first_k_dense_replace": 0})
        self.body = build(family, **MTP_FAMILIES[family] | settings | own)
        width = self.body.config.hidden_size
        self.enorm, self.hnorm = (torch.nn.RMSNorm(width, self.body.config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, embedded, states):
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], -1))
        return self.body.model(inputs_embeds=joined, use_cache=False).last_hidden_state

    def published(self, number, target):
        with tempfile.TemporaryDirectory() as folder:
            self.body.save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
        prefix = "model.layers.0."
        block = {name.removeprefix(prefix): each.clone() for name, each in saved.items() if name.startswith(prefix)}
        if self.body.config.model_type == "ernie4_5_moe":
            parts = {"emb_norm": self.enorm, "hidden_norm": self.hnorm, "linear_proj": self.eh_proj}
            own = {f"model.mtp_{name}.0.weight": part.weight for name, part in parts.items()}
            return own | {f"model.mtp_block.0.{name}": each for name, each in block.items()}
        block |= {f"{name}.weight": getattr(self, name).weight for name in ("enorm", "hnorm", "eh_proj")}
        block["shared_head.norm.weight"] = self.body.model.norm.weight
        block["shared_head.head.weight"] = target["lm_head.weight"].clone()
        block["embed_tokens.weight"] = target["model.embed_tokens.weight"].clone()
        return {f"model.layers.{number}.{name}": each for name, each in block.items()}


def add_mtp(folder, layers):
    first = json.loads((Path(folder) / "config.json").read_text())["num_hidden_layers"]
    for index, layer in enumerate(layers):
        edit_weights(folder, lambda tensors, n=first + index, each=layer: tensors.update(each.published(n, tensors)))
    path = Path(folder) / "config.json"
    settings = {key: value for key, value in json.loads(path.read_text()).items() if key != "num_mtp_layers"}
    path.write_text(json.dumps(settings | {"num_nextn_predict_layers": len(layers)}))
    return str(folder)


def save_random_mtp(folder, family="deepseek_v3", count=1, **changes):
    save(fill_random(build(family, **MTP_FAMILIES[family] | changes)), folder)
    return add_mtp(folder, [fill_random(MtpLayer(family), seed=2 + index) for index in range(count)])


@torch.no_grad()
def save_scripted_mtp(folder, scripts=SCRIPTS, is_wrong=False):
    """The scripted model as a GLM, whose head passes on the token's embedding, or if wrong that of ENDLESS."""
    save_scripted(folder, scripts, "glm4_moe", **GROUPED)
    layer = MtpLayer("glm4_moe", hidden_size=SCRIPTED_WIDTH, use_qk_norm=False)
    for name, weight in layer.named_parameters():
        if "norm" not in name:
            weight.zero_()
    layer.eh_proj.weight[encode(ENDLESS) if is_wrong else slice(None), :SCRIPTED_WIDTH] = (
        1 if is_wrong else torch.eye(SCRIPTED_WIDTH)
    )
    return add_mtp(folder, [layer])


def block_config(**settings):
    sizes = {"hidden_size": 48, "intermediate_size": 56, "num_attention_heads": 4, "num_key_value_heads": 1}
    others = {"head_dim": 16, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 32, "rms_norm_eps": 1e-5}
    return {"model_type": "llama", "num_hidden_layers": 1, **sizes, **others, **settings}


def _block_shapes(prefix, config, input_width, norms):
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    shapes = {f"self_attn.{x}_proj": (size, input_width) for x, size in zip("qkv", (queries, keys, keys), strict=True)}
    shapes |= {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
    shapes |= dict.fromkeys((*norms, "post_attention_layernorm"), (width,))
    if config["model_type"] == "qwen3":
        shapes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (config["head_dim"],))
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _save_head(folder, settings, shapes, config):
    for index in range(1, config["num_hidden_layers"]):
        shapes |= _block_shapes(f"layers.{index}", config, config["hidden_size"], ["input_layernorm"])
    Path(folder).mkdir(exist_ok=True)
    (Path(folder) / "config.json").write_text(json.dumps(settings))
    save_file(dict(random_values(shapes, seed=3)), Path(folder) / "model.safetensors", {"format": "pt"})
    return str(folder)


def save_random_eagle(folder, has_bias=False, **settings):
    config = block_config(**settings)
    width = config["hidden_size"]
    shapes = {"fc.weight": (width, 2 * width), **_block_shapes("layers.0", config, width, [])}
    shapes |= {"fc.bias": (width,), "embed_tokens.weight": (VOCAB_SIZE, width)} if has_bias else {}
    return _save_head(folder, {"architectures": ["LlamaForCausalLM"], **config}, shapes, config)


def save_random_eagle3(folder, is_original=False, is_reduced=True, block=(), **own):
    config = block_config(**dict(block))
    width, num_taps = config["hidden_size"], len(own.get(TAPS, range(3)))
    own["draft_vocab_size"] = size = len(DRAFT_IDS) if is_reduced else VOCAB_SIZE
    read = own.get("target_hidden_size", width)
    shapes = {"fc.weight": (width, num_taps * read), "norm.weight": (width,), "lm_head.weight": (size, width)}
    first = "midlayer" if is_original else "layers.0"
    shapes |= _block_shapes(first, config, 2 * width, ["input_layernorm", "hidden_norm"])
    if own.get("norm_before_fc"):
        shapes["input_norm.weight"] = (num_taps * read,)
    if own.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (read,) for index in range(num_taps)}
    if is_original:
        settings = {"architectures": ["LlamaForCausalLM"], **config, **own}
    else:
        shapes["embed_tokens.weight"] = (VOCAB_SIZE, width)
        settings = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3", **own}
        settings["transformer_layer_config"] = config
    _save_head(folder, settings, shapes, config)
    maps = {"d2t": DRAFT_IDS - torch.arange(len(DRAFT_IDS)), "t2d": torch.isin(torch.arange(VOCAB_SIZE), DRAFT_IDS)}
    return edit_weights(folder, lambda tensors: tensors.update(maps if is_reduced else {}))


def save_scripted_eagle3(folder, scripts=SCRIPTS):
    """Attends to its own row alone, which copies the token's embedding. Without scripts, it always says `?`."""
    block = {"hidden_size": SCRIPTED_WIDTH, "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 112}
    block |= {"layer_types": ["sliding_attention"], "sliding_window": 1}
    save_random_eagle3(folder, is_reduced=False, block=block, **{TAPS: [0, 1]})

    def script(tensors):
        del tensors["embed_tokens.weight"]
        for name, tensor in tensors.items():
            tensor.fill_("norm" in name)
        tensors["layers.0.self_attn.v_proj.weight"].copy_(torch.eye(SCRIPTED_WIDTH, 2 * SCRIPTED_WIDTH))
        tensors["layers.0.self_attn.o_proj.weight"].copy_(100 * torch.eye(SCRIPTED_WIDTH))
        tensors["lm_head.weight"][successors(scripts), torch.arange(VOCAB_SIZE)] = 2.0

    return edit_weights(folder, script)


def toy_text(count, length, generator):
    """A token mostly follows from the one before it, and otherwise from the one before that, or from nothing."""
    tables = [torch.randperm(VOCAB_SIZE - 1, generator=torch.Generator().manual_seed(seed)) + 1 for seed in (1, 2)]
    text = torch.randint(1, VOCAB_SIZE, (count, length), generator=generator)
    for position, chance in enumerate(torch.rand(length - 2, count, generator=generator), 2):
        ruled = torch.where(chance < 0.6, tables[0][text[:, position - 1] - 1], tables[1][text[:, position - 2] - 1])
        text[:, position] = torch.where(chance < 0.95, ruled, text[:, position])
    return text


def _eagle3_step(weights, body, embedded, states):
    """`body` is a one-layer Llama that lends its attention, MLP and rotary embedding."""
    block = body.model.layers[0]

    def normed(x, name):
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    joined = torch.cat([normed(embedded, "midlayer.input_layernorm"), normed(states, "midlayer.hidden_norm")], -1)
    angles = body.model.rotary_emb(states, torch.arange(states.shape[1])[None])
    states = states + block.self_attn(joined, position_embeddings=angles, attention_mask=None)[0]
    states = states + block.mlp(normed(states, "midlayer.post_attention_layernorm"))
    return normed(states, "norm") @ weights["lm_head.weight"].T, states


def save_trained(folder, eagle3_folder, num_steps=120):
    """A DeepSeek-V3 with its MTP head, and an EAGLE3 head for it, trained together."""
    torch.manual_seed(0)
    few_experts = {"n_routed_experts": 4, "n_group": 2, "topk_group": 2, "num_experts_per_tok": 2}
    target, mtp = build("deepseek_v3", **LATENT | few_experts), MtpLayer("deepseek_v3", **few_experts)
    block = {"num_key_value_heads": 4}
    save_random_eagle3(eagle3_folder, is_original=True, block=block, **{TAPS: [0, 1]})
    saved = load_file(f"{eagle3_folder}/model.safetensors")
    # Its token reaches the state only through attention, so it starts out attending to its own row.
    saved["midlayer.self_attn.q_proj.weight"] = 4 * saved["midlayer.self_attn.k_proj.weight"]
    saved["lm_head.weight"] = saved["lm_head.weight"] / 10
    eagle3 = {name: torch.nn.Parameter(each.clone()) for name, each in saved.items() if each.is_floating_point()}
    body = build("llama", **{key: value for key, value in block_config(**block).items() if key != "model_type"})
    for name, weight in eagle3.items():
        if "_proj" in name:
            body.model.layers[0].get_submodule(name.split(".", 1)[1].removesuffix(".weight")).weight = weight
    columns = torch.full((VOCAB_SIZE,), -100).index_put_((DRAFT_IDS,), torch.arange(len(DRAFT_IDS)))

    optimiser = torch.optim.Adam([*target.parameters(), *mtp.parameters(), *eagle3.values()], lr=6e-3)
    for text in toy_text(num_steps * 8, 34, torch.Generator().manual_seed(0)).split(8):
        passed = target.model(text[:, :-3], output_hidden_states=True, use_cache=False)
        states = passed.last_hidden_state
        loss = cross_entropy(target.lm_head(states).mT, text[:, 1:-2])
        inner = torch.cat(passed.hidden_states[:2], -1).detach() @ eagle3["fc.weight"].T
        for depth in (1, 2):
            embedded, labels = target.model.embed_tokens(text[:, depth : depth + 31]), text[:, depth + 1 : depth + 32]
            states = mtp(embedded, states)
            logits, inner = _eagle3_step(eagle3, body, embedded.detach(), inner)
            loss += cross_entropy(target.lm_head(states).mT, labels) + cross_entropy(logits.mT, columns[labels])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return add_mtp(save(target, folder), [mtp]), edit_weights(eagle3_folder, lambda tensors: tensors.update(eagle3))
