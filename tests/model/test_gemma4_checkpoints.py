"""Gemma 4's configs and checkpoints as they are published, and its cache's layout."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from outrider.engine import StartupError
from outrider.models.cache import cache_bytes, new_cache
from outrider.models.cache_layout import grouped_by_window
from outrider.models.parallel.sharding import Shard
from tests.model.test_config_keys import spec_of
from tests.model.test_families import assert_logits_match
from tests.model.test_four_bits import packed  # noqa: F401
from tests.model.test_fp8 import products, unrounded  # noqa: F401
from tests.model.test_fp8_cache import FP8, calibrated, logprobs, reference_logprobs
from tests.operations.test_check import check  # noqa: F401
from tests.support.checkpoints import save
from tests.support.engines import make_llm
from tests.support.four_bits import write_all
from tests.support.fp8 import FORMS, by_block, save_fp8
from tests.support.gemma4 import COMMON, S, save_gemma4
from tests.support.head_references import REFERENCES, load_target
from tests.support.heads import edit_config, edit_weights
from tests.support.published import PUBLISHED, needs_published

REAL = PUBLISHED / "google--gemma-4-26B-A4B"
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWERS = {
    "gemma4": {
        "vision_config": TOWER | {"intermediate_size": 8, "num_key_value_heads": 1, "position_embedding_size": 4},
        "audio_config": TOWER | {"output_proj_dims": 8},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {},
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_gemma4(tmp_path_factory.mktemp("gemma4"), name))


@pytest.mark.parametrize(("name", "kind"), [("experts", "gemma4"), ("shared", "gemma4"), ("unified", "gemma4_unified")])
def test_with_its_towers(saved, name, kind, tmp_path, monkeypatch):
    text = load_target(saved(name))
    config = AutoConfig.for_model(kind, text_config=text.config, tie_word_embeddings=name != "unified", **TOWERS[kind])
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    folder = save(model, tmp_path)
    assert all(any(part in each for each in load_file(tmp_path / "model.safetensors")) for part in ("vision", "audio"))
    assert_logits_match(make_llm(folder, enforce_eager=True), saved(name), monkeypatch)


def test_the_published_spelling_of_the_full_layers_shape(saved, tmp_path):
    settings = json.loads(Path(saved("experts"), "config.json").read_text())
    del settings["per_layer_config"]
    own = {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(json.dumps(settings | own))
    assert spec_of(str(tmp_path)) == spec_of(saved("experts"))


def test_the_unused_weights_of_a_layer_with_shared_kv_are_skipped(saved, tmp_path):
    def start(layer, name):
        extra = {f"model.layers.{layer}.self_attn.{name}.weight": torch.ones(2)}
        make_llm(edit_weights(shutil.copytree(saved("shared"), tmp_path / name), lambda each: each.update(extra)))

    start(5, "k_norm")
    with pytest.raises(StartupError, match=r"holds model\.layers\.3\.self_attn\.v_norm"):
        start(3, "v_norm")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all' is not supported"),
        ({"hidden_activation": "silu"}, "hidden_activation 'silu' is not supported"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input 300 is not supported"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers is 6, which leaves a layer no earlier one"),
        ({"num_kv_shared_layers": 7}, "num_kv_shared_layers leaves no layer with KV"),
        ({"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ({"num_key_value_heads": 3}, "do not divide num_attention_heads"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "gives the 'full_attention' layers several KV shapes"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size in per_layer_config is not"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer_config is not supported"),
        (
            {"rope_parameters": {**COMMON["rope_parameters"], S: {"rope_theta": 9.0, "partial_rotary_factor": 0.5}}},
            "whole heads",
        ),
    ],
)
def test_a_key_that_is_not_implemented_is_named(saved, tmp_path, changes, message):
    shutil.copy(Path(saved("shared"), "config.json"), tmp_path)
    with pytest.raises(StartupError, match=message):
        spec_of(edit_config(tmp_path, **changes))


def test_the_full_layers_kv_heads_must_suit_the_tp_size(tmp_path, check):  # noqa: F811
    folder = save_gemma4(tmp_path, "experts", num_attention_heads=12, num_global_key_value_heads=3)
    assert "multiple of the model's 3 KV heads" in check(folder, "-tp 2 --gpu-memory-gib 80")["problems"][0]


def test_an_fp8_cache_rounds_as_in_transformers_also_where_it_is_shared(saved, tmp_path):
    """The values have no scale of their own here, and the keys' would clamp them."""
    scales = [(0.002, 1.0), (0.7, 1.0), (0.004, 1.0), (0.001, 1.0)]
    folder = calibrated(saved("shared"), tmp_path, scales=scales)
    edit_weights(folder, lambda each: [each.pop(name) for name in list(each) if name.endswith("v_scale")])
    expected = reference_logprobs(saved("shared"), scales)
    error = (logprobs(make_llm(folder, max_num_batched_tokens=23, **FP8)) - expected).abs().median()
    assert error < 1e-4 and (logprobs(make_llm(folder)) - expected).abs().median() > 1e-3


def with_a_matrix_for_each_expert(source, folder):
    """As quantised checkpoints have them."""

    def unstack(tensors):
        for name in [each for each in tensors if ".experts." in each]:
            prefix, _, kind = name.rpartition(".")
            kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for expert, matrix in enumerate(tensors.pop(name)):
                parts = zip(kinds, matrix.chunk(len(kinds)), strict=True)
                tensors.update({f"{prefix}.{expert}.{own}.weight": part.clone() for own, part in parts})

    return edit_weights(shutil.copytree(source, folder), unstack)


def assert_as_its_twin(model, twin, original):
    ours, expected, unquantised = (logprobs(make_llm(str(each), device="cpu")) for each in (model, twin, original))
    assert (ours - expected).abs().max() < 1e-3 < (ours - unquantised).abs().median() < 1


@pytest.mark.parametrize(("name", "form"), [("experts", by_block(128, 128)), ("shared", FORMS["channel"])])
def test_fp8_weights(name, form, tmp_path, unrounded):  # noqa: F811
    """As in 26B-A4B, the MLP and the experts end inside a block."""
    original = save_gemma4(tmp_path / "original", name, intermediate_size=192, moe_intermediate_size=192)
    source = with_a_matrix_for_each_expert(original, tmp_path / "source")
    assert_as_its_twin(*save_fp8(source, tmp_path, form), original)
    assert unrounded


@pytest.mark.slow
@pytest.mark.skipif(not REFERENCES.is_dir(), reason="needs tests/references.txt")
def test_four_bit_weights(tmp_path, packed):  # noqa: F811
    original, forms = save_gemma4(tmp_path / "original", "experts", moe_intermediate_size=64), ("awq", "nvfp4")
    source = with_a_matrix_for_each_expert(original, tmp_path / "source")
    write_all([(source, form, tmp_path / form) for form in forms])
    for form in forms:
        assert_as_its_twin(tmp_path / form / "quantised", tmp_path / form / "twin", original)
    assert {each.encoding for each in packed} == {"int4", "nvfp4"}


def test_a_stack_of_experts_in_fp8_is_refused(saved, tmp_path):
    name = "model.layers.0.experts.gate_up_proj"
    folder = edit_config(
        shutil.copytree(saved("experts"), tmp_path / "m"), quantization_config=FORMS["channel"].settings
    )
    edit_weights(folder, lambda each: each.update({name: each[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(StartupError, match=f"{name} stacks experts in FP8"):
        make_llm(folder)


@pytest.mark.parametrize(("name", "tp_size"), [("experts", 1), ("experts", 4), ("shared", 1), ("unified", 1)])
def test_a_block_id_covers_the_same_bytes_in_every_layer_and_no_two_layers_of_a_table_overlap(saved, name, tp_size):
    spec = Shard(tp_size=tp_size).local_spec(spec_of(saved(name)))
    layout, block, size = grouped_by_window(spec), 3, 4
    cache = new_cache(spec, 5, size, torch.int32, torch.device("cpu"), layout)
    for table in range(layout.num_tables):
        whole, num_written = cache.tensors[0].zero_(), 0
        for owner in set(spec.kv_owners()):
            if (view := layout.views[cache[owner].table]).table == table:
                num_written += cache[owner].keys[block * view.multiplier * size :][:size].add_(1).numel()
        assert whole.max() == 1 and whole[:, block * size : (block + 1) * size].sum() == whole.sum() == num_written


@needs_published
@pytest.mark.parametrize(("tp_size", "full_values", "waste"), [(1, 1024, 1.2), (2, 512, 1.2), (4, 512, 1), (8, 512, 1)])
def test_a_long_context_of_the_real_model_wastes_little(check, tp_size, full_values, waste):  # noqa: F811
    """Five layers keep all blocks. Where two share a plane, the third plane is half empty."""
    spec = Shard(tp_size=tp_size).local_spec(spec_of(str(REAL)))
    layout = grouped_by_window(spec)
    assert layout.groups[0].num_tables == 1 and layout.num_tables <= 10
    assert cache_bytes(spec, 1, torch.bfloat16, layout) == waste * 5 * 2 * 2 * full_values
    assert check(REAL, f"--gpu-memory-gib 80 -tp {tp_size}")["kv_cache_tokens"] > 262144
