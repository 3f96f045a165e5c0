"""Tiny block drafters, as the dflash package and speculators write them: random, scripted and trained."""

import json
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, Qwen3Config

from tests.support.checkpoints import (
    SCRIPTED_WIDTH,
    SCRIPTS,
    VOCAB_SIZE,
    encode,
    fill_random,
    random_values,
    successors,
)
from tests.support.head_references import import_reference, load_target
from tests.support.heads import DRAFT_IDS, block_config, edit_weights, toy_text

MASK_TOKEN = VOCAB_SIZE - 1
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 20}


def _layers(**settings):
    return block_config(**{"model_type": "qwen3", "num_hidden_layers": 2, "num_key_value_heads": 2} | settings)


def sliding(window, *kinds):
    layer_types = [f"{kind}_attention" for kind in kinds]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": layer_types}


def save_zlab(folder, is_dflash2=False, layers=(), num_target_layers=8, **own):
    package = import_reference("dflash.model")
    own = {"mask_token_id": MASK_TOKEN, **(DFLASH2 if is_dflash2 else {}), **own}
    config = Qwen3Config(
        **_layers(**dict(layers)), dflash_config=own, block_size=6, num_target_layers=num_target_layers
    )
    fill_random((package.DFlash2DraftModel if is_dflash2 else package.DFlashDraftModel)(config)).save_pretrained(folder)

    def as_published(tensors):
        for name in [name for name in tensors if "codebook" in name]:
            tensors[name.removesuffix(".weight")] = tensors.pop(name)

    return edit_weights(folder, as_published)


def build_speculators(kind, layers=(), **own):
    models = import_reference("speculators.models")
    model_class = {"dflash": models.DFlashDraftModel, "dflash2": models.DFlash2DraftModel}.get(kind)
    model_class = model_class or models.DSparkDraftModel
    block = AutoConfig.for_model(**_layers(**dict(layers)))
    block._attn_implementation = "eager"
    defaults = {"draft_vocab_size": VOCAB_SIZE, "block_size": 6, "mask_token_id": MASK_TOKEN}
    defaults |= {"aux_hidden_state_layer_ids": [5, 0, 2]} | {"dflash2": DFLASH2, "dspark": {"markov_rank": 12}}.get(
        kind, {}
    )
    model = model_class(model_class.config_class(transformer_layer_config=block, **defaults | own))
    if model.draft_vocab_size < VOCAB_SIZE:
        is_drafted = torch.isin(torch.arange(VOCAB_SIZE), DRAFT_IDS)
        model.load_vocab_mappings(is_drafted, DRAFT_IDS - torch.arange(len(DRAFT_IDS)))
    return model


def save_speculators(folder, kind, layers=(), **own):
    fill_random(build_speculators(kind, layers, **own)).save_pretrained(folder)
    return str(folder)


def as_deepspec(source, folder):
    """A DSpark head of speculators in DeepSpec's layout, with an embedding and an LM head of its own."""
    settings = json.loads(Path(source, "config.json").read_text())
    keys = ("block_size", "mask_token_id", "markov_rank", "markov_head_type", "enable_confidence_head")
    own = {key: settings[key] for key in (*keys, "confidence_head_with_markov")} | settings["transformer_layer_config"]
    own["target_layer_ids"] = [layer - 1 for layer in settings["aux_hidden_state_layer_ids"]]
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(own | {"architectures": ["Qwen3DSparkModel"]}))
    Path(folder, "model.safetensors").write_bytes(Path(source, "model.safetensors").read_bytes())
    shapes = dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), (VOCAB_SIZE, own["hidden_size"]))
    return edit_weights(folder, lambda tensors: tensors.update(random_values(shapes, seed=5)))


def save_plain_dspark(folder, width=48, rank=12, block_size=8, **own):
    """A random head of one layer in DeepSpec's layout, written without any reference."""
    settings = _layers(hidden_size=width, num_hidden_layers=1) | {"architectures": ["Qwen3DSparkModel"]}
    settings |= {"block_size": block_size, "mask_token_id": MASK_TOKEN, "target_layer_ids": [-1], "markov_rank": rank}
    queries, keys, inner = 64, 32, settings["intermediate_size"]
    layer = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width), "o_proj": (width, queries)}
    layer = {f"self_attn.{name}": shape for name, shape in (layer | {"q_norm": (16,), "k_norm": (16,)}).items()}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (width, width * len(own.get("target_layer_ids", [0]))), "hidden_norm": (width,), "norm": (width,)}
    shapes |= {f"markov_head.markov_w{number}": (VOCAB_SIZE, rank) for number in (1, 2) if rank}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings | own))
    tensors = dict(random_values({f"{name}.weight": shape for name, shape in shapes.items()}, seed=3))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def save_scripted_dspark(folder, scripts=SCRIPTS):
    """Its Markov head is the scripted model's table, and the rest adds nothing. Without scripts, it always says `?`."""

    def script(tensors):
        tensors["norm.weight"].zero_()
        tensors["markov_head.markov_w1.weight"].copy_(torch.eye(VOCAB_SIZE))
        tensors["markov_head.markov_w2.weight"].zero_()[successors(scripts), torch.arange(VOCAB_SIZE)] = 36.0

    return edit_weights(save_plain_dspark(folder, SCRIPTED_WIDTH, VOCAB_SIZE), script)


def save_trained_dspark(folder, target_folder, scripts=None, num_steps=100):
    """By speculators' own model and loss, for the toy language's model or for the one with these `scripts`."""
    torch.manual_seed(0)
    target, aux_layers = load_target(target_folder).requires_grad_(False), [0] if scripts else [0, 1]
    if scripts:
        texts = torch.tensor([*islice(cycle(encode("".join(scripts))), num_steps * 2 * 34)]).view(-1, 34)
    else:
        texts = toy_text(num_steps * 2, 34, torch.Generator().manual_seed(1))
    layers = {"num_hidden_layers": 1, "hidden_size": target.config.hidden_size}
    head = build_speculators("dspark", layers, block_size=8, markov_rank=48, aux_hidden_state_layer_ids=aux_layers)
    borrowed = {"embed_tokens": target.model.embed_tokens, "lm_head": target.lm_head}
    head.load_state_dict({f"{name}.weight": each.weight for name, each in borrowed.items()}, strict=False)
    head.verifier_lm_head, head.verifier_norm = target.lm_head, torch.nn.Identity()
    torch.nn.init.normal_(head.markov_head.markov_w1.weight)
    loss_options, _ = head.get_trainer_kwargs(loss_fn="kl_div", loss_implementation="eager", max_anchors=40)
    optimiser = torch.optim.Adam([each for each in head.parameters() if each.requires_grad], lr=1e-2)
    for text in texts.split(2):
        passed = target.model(text, output_hidden_states=True, use_cache=False)
        states = torch.cat([passed.hidden_states[layer] for layer in aux_layers], -1)
        documents, positions = torch.meshgrid(torch.arange(2), torch.arange(34), indexing="ij")
        batch = (states, text, torch.ones_like(text), passed.last_hidden_state, documents, positions)
        _, loss, _ = head(*(each.flatten(0, 1)[None] for each in batch), **loss_options)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    del head.verifier_lm_head
    head.save_pretrained(folder)
    return str(folder)
