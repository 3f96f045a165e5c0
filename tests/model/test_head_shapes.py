"""EAGLE3 heads that are narrower than their target, lack an `lm_head`, or have MLA."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm

from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.models.errors import StartupError
from tests.model.test_heads import DEPTH, IMPOSED, deep, drafted, generate_and_compare  # noqa: F401
from tests.support.checkpoints import LATENT, VOCAB_SIZE, build, fill_random, random_values
from tests.support.engines import make_llm, random_prompt
from tests.support.head_references import eagle3_reference, load_target
from tests.support.heads import edit_config, edit_weights, save_random_eagle3

NARROW = {"block": {"hidden_size": 32}, "target_hidden_size": 48}
WITHOUT = {
    "narrow": (NARROW, None),
    "narrow-fc-norm": (NARROW | {"fc_norm": True}, None),
    "narrow-norm-before-fc": (NARROW | {"norm_before_fc": True}, None),
    "no-lm-head": ({"is_reduced": False, "is_original": True}, "lm_head.weight"),
    "no-lm-head-reduced": ({}, "lm_head.weight"),
}


@pytest.fixture
def compare(deep, drafted):  # noqa: F811
    def with_reference(head, make_reference):
        llm = make_llm(deep, head, DEPTH, IMPOSED, enforce_eager=True)
        generate_and_compare(llm, make_reference(deep, head), drafted, [random_prompt(9)], max_compared=3)

    return with_reference


@pytest.fixture
def start(deep):  # noqa: F811
    def with_head(head, **options):
        speculation = {"model": head, "num_speculative_tokens": 2}
        return resolve(parse_options({"model": deep, "speculative_config": speculation, **options}))

    return with_head


def save_without(folder, settings, name):
    return edit_weights(save_random_eagle3(folder, **settings), lambda tensors: tensors.pop(name, None))


@pytest.mark.parametrize("name", WITHOUT)
def test_draft_logits_match_speculators(compare, tmp_path, name):
    compare(save_without(tmp_path, *WITHOUT[name]), eagle3_reference)


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight"])
def test_a_narrow_head_cannot_borrow_the_targets_matrices(start, tmp_path, name):
    head = save_without(tmp_path, NARROW, name)
    with pytest.raises(StartupError, match=f"lacks the weight {name}"):
        start(head)
    own = start(head, load_format="dummy").head.spec.eagle
    assert own.has_embedding and own.has_lm_head


@pytest.mark.parametrize(("declared", "width"), [(None, 32), (64, 64)])
def test_a_head_for_a_target_of_another_width_is_refused(start, tmp_path, declared, width):
    with pytest.raises(StartupError, match=f"takes states of width {width}"):
        start(edit_config(save_random_eagle3(tmp_path, is_original=True, **NARROW), target_hidden_size=declared))


@pytest.mark.parametrize("query_rank", [20, None])
def test_a_head_with_latent_attention_matches_transformers_layer(compare, tmp_path, query_rank):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    model = build("deepseek_v3", **LATENT | {"q_lora_rank": query_rank}, num_hidden_layers=1, rope_parameters=rope)
    block = model.model.layers[0]
    for name in ("q_a_proj" if query_rank else "q_proj", "kv_a_proj_with_mqa"):
        setattr(block.self_attn, name, torch.nn.Linear(96, getattr(block.self_attn, name).out_features, bias=False))
    shapes = {"fc": (48, 144), "norm": (48,), "midlayer.hidden_norm": (48,), "lm_head": (VOCAB_SIZE, 48)}
    own = dict(random_values(shapes, seed=5))
    tensors = {f"midlayer.{name}": each for name, each in fill_random(block).state_dict().items()}
    save_file(tensors | {f"{name}.weight": each for name, each in own.items()}, tmp_path / "model.safetensors")
    settings = model.config.to_dict() | {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    def make_reference(target_folder, _):
        target = load_target(target_folder)

        def normed(states, name):
            return rms_norm(states, (48,), own[name], model.config.rms_norm_eps)

        def logits_of(tokens, drafts):
            text = torch.tensor([tokens + drafts])
            inner = target.model(text[:, : len(tokens) - 1], output_hidden_states=True).hidden_states
            states = torch.cat([inner[2], inner[4], inner[5]], -1) @ own["fc"].T
            for end in range(len(tokens), text.shape[1] + 1):
                embedded = block.input_layernorm(target.model.embed_tokens(text[:, 1:end]))
                joined = torch.cat([embedded, normed(states, "midlayer.hidden_norm")], -1)
                angles = model.model.rotary_emb(states, torch.arange(end - 1)[None])
                total = states + block.self_attn(joined, position_embeddings=angles, attention_mask=None)[0]
                total = total + block.mlp(block.post_attention_layernorm(total))
                states = torch.cat([states, total[:, -1:]], 1)
            return normed(states[0, len(tokens) - 1 :], "norm") @ own["lm_head"].T

        return logits_of

    compare(str(tmp_path), make_reference)
