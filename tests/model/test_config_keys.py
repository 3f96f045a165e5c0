"""Config keys that change the result in vLLM: each is honoured or refused by name, from the file or an override.

Where transformers ignores a key, the reference is a model that does the same by other means.
"""

import copy
import json
import math
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from outrider.engine import StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.sources import read_model
from outrider.models.heads.describe import describe_eagle, describe_eagle3
from tests.model.test_families import CHECKPOINTS, GEMMA, LONG_ROPE, assert_logits_match, scaled
from tests.support.checkpoints import save_random
from tests.support.engines import make_llm
from tests.support.heads import TAPS, block_config, edit_config, edit_weights

ALTERNATING = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
LLAMA_4 = {"original_max_position_embeddings": 16, "beta": 0.1}


def save_changed(folder, name, **changes):
    family, settings = CHECKPOINTS[name]
    return save_random(folder, family, **copy.deepcopy(settings | changes) | {"max_shard_size": "1GB"})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_changed(tmp_path_factory.mktemp("keys"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: str(shutil.copytree(saved(name), tmp_path / "copy"))


@pytest.fixture
def assert_as(monkeypatch):
    def compare(reference, folder, overrides=(), **options):
        llm = make_llm(folder, hf_overrides=dict(overrides), enforce_eager=True, **options)
        assert_logits_match(llm, reference, monkeypatch)

    return compare


def spec_of(folder, **overrides):
    return read_model(parse_options({"model": folder}), "tiny", Path(folder), overrides)[1]


def change_weights(folder, ending, change):
    def edit(tensors):
        names = [name for name in tensors if name.endswith(ending)]
        assert names
        tensors.update({name: change(tensors[name]) for name in names})

    return edit_weights(folder, edit)


@pytest.mark.parametrize("name", ["deepseek", "deepseek-v32", "glm-5", "longcat"])
def test_latent_norms_take_rms_norm_eps(tmp_path, assert_as, name):
    folder = save_changed(tmp_path, name, rms_norm_eps=1e-5)
    # The latents' mean square is then near the epsilon.
    change_weights(folder, ("q_a_proj.weight", "kv_a_proj_with_mqa.weight"), lambda weight: weight * 3e-3)
    assert_as(folder, folder)


@pytest.mark.parametrize(
    ("name", "gate"),
    [("qwen3-next", "sigmoid"), ("qwen3.5", "sigmoid"), ("qwen3.5-moe", "sigmoid"), ("qwen3.5", "swish")],
)
def test_output_gate_type(copied, assert_as, name, gate):
    folder = edit_config(copied(name), output_gate_type=gate)
    assert_as(folder, folder)


def test_attention_without_its_output_gate(saved, copied, tmp_path, assert_as):
    def by_head(weight):
        return weight.view(6, 2, 16, -1)

    # A gate of zeros halves the output.
    reference = shutil.copytree(saved("qwen3.5"), tmp_path / "reference")
    change_weights(
        reference, "q_proj.weight", lambda weight: by_head(weight).index_fill(1, torch.tensor(1), 0).flatten(0, 2)
    )
    folder = change_weights(copied("qwen3.5"), "q_proj.weight", lambda weight: by_head(weight)[:, 0].flatten(0, 1))
    change_weights(folder, "o_proj.weight", lambda weight: weight / 2)
    assert_as(reference, folder, {"attn_output_gate": False})


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2-yarn", "phi3-window"])
def test_logit_scale(saved, copied, assert_as, name):
    reference = change_weights(copied(name), "lm_head.weight", lambda weight: weight / 4)
    assert_as(reference, saved(name), {"logit_scale": 0.25})


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    "keys", [ALTERNATING, {"sliding_window": 7}, {"sliding_window": 0}], ids=["some", "all", "zero"]
)
def test_sliding_windows(copied, tmp_path, assert_as, name, keys):
    family = "ministral" if "layer_types" in keys else "mistral"
    reference = save_random(tmp_path / "reference", family, **keys | {"sliding_window": keys["sliding_window"] or None})
    assert_as(reference, edit_config(copied(name), **keys))


def test_qwen3_without_qk_norm(saved, copied, assert_as):
    assert_as(
        saved("llama"),
        edit_config(copied("llama"), architectures=["Qwen3ForCausalLM"], model_type="qwen3", qk_norm=False),
    )


def test_llama_with_qkv_bias_is_qwen2(saved, copied, assert_as):
    as_llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "qkv_bias": True}
    assert_as(saved("qwen2-yarn"), edit_config(copied("qwen2-yarn"), **as_llama))


@pytest.mark.parametrize("key", ["bias", "attention_bias"])
def test_mistral_with_biases(saved, copied, assert_as, key):
    as_mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "attention_bias": False}
    assert_as(saved("llama-biases-tied"), edit_config(copied("llama-biases-tied"), **as_mistral | {key: True}))


def test_a_stored_lm_head_wins_over_tie_word_embeddings(saved, copied, assert_as):
    assert_as(saved("llama"), folder := edit_config(copied("llama"), tie_word_embeddings=True))
    with pytest.raises(StartupError, match=r"lm_head\.weight .* has shape"):
        make_llm(change_weights(folder, "lm_head.weight", lambda weight: weight[1:]))


@pytest.mark.parametrize(
    ("given", "amplitude"),
    [({"mscale": 0.5}, 1 + 0.05 * math.log(4)), ({"mscale_all_dim": 1.0}, 1.0)],
    ids=["mscale", "mscale_all_dim"],
)
def test_latent_yarn_with_one_mscale(saved, copied, assert_as, given, amplitude):
    yarn = {"original_max_position_embeddings": 32, **given}
    reference = edit_config(copied("deepseek"), **scaled("yarn", attention_factor=amplitude, **yarn))
    assert_as(reference, saved("deepseek"), scaled("yarn", **yarn))


@pytest.mark.parametrize("name", ["deepseek-v32", "glm-5"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"index_topk_freq": 2}, "FFS"),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, "FSS"),
        ({"index_topk_pattern": "FSS"}, "FSS"),
    ],
)
def test_which_layers_share_an_indexer(tmp_path, name, keys, expected):
    spec = spec_of(save_changed(tmp_path, name, num_hidden_layers=3), **keys)
    assert "".join("F" if each.has_indexer else "S" for each in spec.sublayers("attention")) == expected


@pytest.mark.parametrize(
    ("name", "keys", "part", "expected"),
    [
        ("qwen3.5", {"output_gate_type": "sigmoid"}, lambda spec: spec.recurrent.gates_with_silu, False),
        ("qwen3-next", {"qkv_bias": True}, lambda spec: (spec.qkv_bias, spec.output_bias), (True, False)),
        ("qwen3.5-moe", {"norm_topk_prob": False}, lambda spec: spec.experts.normalises, False),
        ("nemotron", {"n_shared_experts": 2}, lambda spec: spec.experts.shared_width, 40),
        ("nemotron", {"n_shared_experts": 0}, lambda spec: spec.experts.shared_width, 0),
        ("nemotron", {"time_step_limit": [0.0, 1e308]}, lambda spec: len(spec.layers), 5),
        ("nemotron", {"hybrid_override_pattern": "M*"}, lambda spec: len(spec.layers), 2),
        ("granite", {"attention_multiplier": None}, lambda spec: spec.attention_scale, 1 / 8),
        ("longcat", {"mla_scale_q_lora": False}, lambda spec: spec.latent.query_scale, 1),
        ("glm-5", {"indexer_rope_interleave": False}, lambda spec: spec.indexer.is_interleaved, False),
        ("glm-5", {"first_k_dense_replace": 2}, lambda spec: len(spec.sublayers("dense")), 2),
        ("glm", {"partial_rotary_factor": 0.25}, lambda spec: len(spec.rope.inverse_frequencies), 2),
        ("llama", {"sliding_window": 7, "use_sliding_window": False}, lambda spec: spec.layers[0][0].window, None),
        ("qwen3-yarn", {"rope_scaling": None}, lambda spec: spec.rope.amplitude, 1),
    ],
)
def test_an_override_reaches_the_spec(saved, name, keys, part, expected):
    assert part(spec_of(saved(name), **keys)) == expected


def test_a_rope_scaling_keeps_the_files_partial_rotary_factor(copied):
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
    path = Path(folder := edit_config(copied("qwen3.5"), rope_parameters=rope), "config.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in rope}))
    assert len(spec_of(folder, **scaled("linear")).rope.inverse_frequencies) == 6


def test_an_override_that_only_another_family_reads_is_refused(saved):
    with pytest.raises(StartupError, match="hf_overrides sets 'output_gate_type'"):
        spec_of(saved("llama"), output_gate_type="sigmoid")


REFUSED = {
    "llama": {
        "is_causal": False,
        "head_dtype": "float32",
        "rotary_pct": 0.5,
        "rotary_emb_fraction": 0.5,
        "hidden_act": "gelu",
        "layer_types": ["full_attention", "chunked_attention"],
    },
    "mistral": {"llama_4_scaling": LLAMA_4, "ada_rms_norm_t_cond": True},
    "qwen2-yarn": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {
        "attn_logit_softcapping": 50.0,
        "use_bidirectional_attention": True,
        "hidden_activation": "gelu",
        "sliding_window": None,
    },
    "olmo2": {"sliding_window": 7, "hidden_act": "gelu"},
    "phi3-window": {"lm_head_bias": True, "hidden_act": "gelu"},
    "qwen3-moe": {"shared_expert_intermediate_size": 8},
    "granite": ALTERNATING | {"attention_sinks": True, "layer_rope_theta": [0, 500.0]},
    "glm": {"sliding_window": 7},
    "ernie": {"sliding_window": 7, "use_moe": False, "use_bias": True},
    "deepseek": {"scoring_func": "softmax", "topk_method": "greedy", "moe_layer_freq": 2, "index_topk": 9},
    "deepseek-v32": {"llama_4_scaling": LLAMA_4, "index_topk_freq": 0},
    "glm-5": {"scoring_func": "softmax"},
    "longcat": {"zero_expert_type": "copy", "router_bias": True, "index_topk": 9},
    "qwen3-next": {"output_gate_type": "gelu", "layer_scale": True, "is_causal": False},
    "qwen3.5": {"linear_allow_neg_eigval": True, "layer_types": ["sliding_attention"] + ["full_attention"] * 2},
    "nemotron": {"use_ordered_embeddings": True},
}


@pytest.mark.parametrize(
    ("name", "key", "keys"),
    [
        *((name, key, {key: value}) for name, keys in REFUSED.items() for key, value in keys.items()),
        ("llama", "rope_type", scaled("ntk")),
        ("llama", "rope_dim", scaled("linear", rope_dim=8)),
        ("llama", "use_fope", scaled("default", use_fope=True)),
        ("llama", "alpha", scaled("dynamic", alpha=1000.0)),
        ("llama", "max_trained_positions", scaled("dynamic", max_trained_positions=32)),
        ("llama", "rope_type", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 32}}),
        ("phi4-mini", "long_mscale", {"rope_parameters": LONG_ROPE | {"long_mscale": 1.2}}),
        ("olmo2", "partial_rotary_factor", scaled("linear", partial_rotary_factor=0.5)),
        ("gemma3", "rope_parameters", {"rope_parameters": GEMMA["rope_parameters"] | {"factor": 2.0}}),
        ("deepseek", "attention_factor", scaled("yarn", attention_factor=1.0)),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(saved, copied, name, key, keys):
    for folder, overrides in ((edit_config(copied(name), **keys), {}), (saved(name), keys)):
        with pytest.raises(StartupError, match=rf"^tiny: (?!hf_overrides).*\b{key}\b"):
            spec_of(folder, **overrides)


@pytest.mark.parametrize(
    "keys",
    [
        {"target_layer_ids": [0, 1]},
        {"eagle_config": {"layer_ids": [1, 2]}},
        {TAPS: None, "eagle_config": {TAPS: [0, 1]}},
    ],
)
def test_each_spelling_of_eagle3s_layers(saved, keys):
    assert describe_eagle3(block_config(**keys), (), spec_of(saved("llama"))).aux_layers == (1, 2)


def test_eagle_config_wins_for_norm_before_fc(saved):
    settings = block_config(norm_before_fc=False, eagle_config={"norm_before_fc": True}, **{TAPS: [0, 1]})
    assert describe_eagle3(settings, (), spec_of(saved("llama"))).eagle.norm_before_fc


@pytest.mark.parametrize(("key", "value"), [("num_aux_hidden_states", 3), ("num_aux_layers", 3), ("is_causal", False)])
def test_a_heads_keys_are_refused_by_name(saved, key, value):
    with pytest.raises(StartupError, match=key):
        describe_eagle3(block_config(**{TAPS: [0, 1], key: value}), (), spec_of(saved("llama")))


def test_a_heads_bias_and_unused_window_leave_its_attention_plain(saved):
    plain, other = (
        describe_eagle(block_config(**keys), (), spec_of(saved("llama")))
        for keys in ({}, {"bias": True, "sliding_window": 7})
    )
    assert other == plain
