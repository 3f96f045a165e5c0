"""A head's logits by other projects' code, from the whole text and with no cache.

Each reference takes the committed tokens and the drafts that were fed back, and gives one row for each draft.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, modeling_layers

from tests.support.checkpoints import VOCAB_SIZE, as_in_vllm
from tests.support.heads import TAPS

REFERENCES = Path(sys.prefix) / "references"


def load_target(folder):
    return as_in_vllm(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def load_mtp(folder):
    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("this transformers has no MTP model to compare with")
    target = load_target(folder)
    if target.config.model_type != "ernie4_5_moe":
        # Its loader looks for the layer numbers of the real checkpoints.
        target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{number}.*" for number in (2, 3, 4)]
    return target, modeling_layers.MtpModel.from_pretrained(target).eval()


def mtp_reference(folder):
    target, head = load_mtp(folder)

    def logits_of(tokens, drafts):
        count, text = len(head.layers), torch.tensor([tokens + drafts])
        # inputs[k] has a state for each of the layer's positions, which start at k + 1.
        inputs, rows = [target.model(text[:, : len(tokens) - 1]).last_hidden_state], []
        for depth in range(len(drafts) + 1):
            outputs, end = [], len(tokens) + depth
            for layer in range(count):
                states = outputs[-1][:, :-1] if layer else inputs[0]
                positions = torch.arange(layer + 1, end)[None]
                outputs.append(head.forward_layer(layer, states, positions, None, input_ids=text[:, layer + 1 : end]))
            inputs[0] = torch.cat([inputs[0], outputs[-1][:, -1:]], 1)
            rows.append(head.shared_head(outputs[depth % count][0, -1]))
        return torch.stack(rows)

    return logits_of


def import_reference(name):
    """speculators pins an older transformers, so `make install` keeps it apart."""
    with mock.patch.object(sys, "path", [*sys.path, str(REFERENCES)]):
        return pytest.importorskip(name) if torch.cuda.is_available() else import_module(name)


def _read_wider_states(head, width):
    """speculators builds a head only as wide as its target. These are the parts that vLLM sizes by the target."""
    count, eps = head.fc.in_features // head.hidden_size, head.norm.variance_epsilon
    head.fc = torch.nn.Linear(count * width, head.hidden_size, bias=False)
    if head.input_norm is not None:
        head.input_norm = torch.nn.RMSNorm(count * width, eps)
    if head.fc_norm is not None:
        head.fc_norm = torch.nn.ModuleList(torch.nn.RMSNorm(width, eps) for _ in range(count))


def eagle3_reference(target_folder, folder):
    speculators, target = import_reference("speculators"), load_target(target_folder)
    settings = json.loads(Path(folder, "config.json").read_text())
    block = settings.get("transformer_layer_config", settings)
    keys = ("draft_vocab_size", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", TAPS)
    own = {"norm_before_residual": block is not settings} | {key: settings[key] for key in keys if key in settings}
    config = speculators.Eagle3SpeculatorConfig(transformer_layer_config=AutoConfig.for_model(**block), **own)
    config.transformer_layer_config._attn_implementation = "eager"
    head = speculators.Eagle3DraftModel(config).eval()
    saved = load_file(f"{folder}/model.safetensors")
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in saved.items()}
    if read := settings.get("target_hidden_size"):
        _read_wider_states(head, read)
    ids = torch.arange(head.lm_head.out_features) + tensors.get("d2t", 0)
    borrowed = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight[ids]}
    report = head.load_state_dict(borrowed | tensors, strict=False)
    assert not report.unexpected_keys and all(name.startswith("verifier_") for name in report.missing_keys)
    num_layers = target.config.num_hidden_layers
    aux_layers = own.get(TAPS, (2, num_layers // 2, num_layers - 3))

    def logits_of(tokens, drafts):
        text, rows = torch.tensor([tokens + drafts]), []
        states = target.model(text[:, :-1], output_hidden_states=True).hidden_states
        hook = head.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits[0, len(tokens) - 2]))
        # Beside a GPU, speculators compiles its forward pass.
        with hook, torch.compiler.set_stance("force_eager"):
            joined = torch.cat([states[tap] for tap in aux_layers], -1)
            head(joined, text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=len(drafts) + 1)
        return torch.full((len(rows), VOCAB_SIZE), -torch.inf).index_copy_(1, ids, torch.stack(rows))

    return logits_of


def eagle_reference(target_folder, folder):
    """transformers' Llama, without the two norms that EAGLE lacks."""
    target, tensors = load_target(target_folder), load_file(f"{folder}/model.safetensors")
    body = AutoModel.from_config(AutoConfig.from_pretrained(folder))
    body.norm = body.layers[0].input_layernorm = torch.nn.Identity()
    projection = tensors.pop("fc.weight"), tensors.pop("fc.bias", None)
    body.load_state_dict({"embed_tokens.weight": target.model.embed_tokens.weight} | tensors)

    def logits_of(tokens, drafts):
        text = torch.tensor([tokens + drafts])
        states = target.model(text[:, : len(tokens) - 1]).last_hidden_state
        for end in range(len(tokens), len(tokens) + len(drafts) + 1):
            joined = torch.nn.functional.linear(torch.cat([body.embed_tokens(text[:, 1:end]), states], -1), *projection)
            states = torch.cat([states, body(inputs_embeds=joined).last_hidden_state[:, -1:]], 1)
        return target.lm_head(states[0, len(tokens) - 1 :])

    return logits_of
