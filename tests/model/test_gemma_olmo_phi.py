"""Gemma 3, OLMo 2 and Phi-3, each with every feature of the engine."""

import copy
import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Gemma3Config

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.validation.problems import Problems
from outrider.engine.startup.memory_estimate import Hardware
from outrider.engine.startup.outline import outline
from outrider.engine.startup.resolve import resolve
from outrider.engine.transfer.profiles import make_profile
from outrider.kernels import dispatch
from outrider.models.decoder import Decoder, open_weights
from outrider.models.parallel.state import ParallelState
from tests.capture.test_rows import flush
from tests.model.test_config_keys import save_changed
from tests.model.test_families import GEMMA, LONG_ROPE, assert_logits_match
from tests.model.test_fp8 import products, unrounded  # noqa: F401
from tests.model.test_heads import DEPTH, IMPOSED, drafted, generate_and_compare  # noqa: F401
from tests.model.test_long_prefill import OPTIONS, take_shortcuts
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.captures import assert_captured, capturing
from tests.support.checkpoints import VOCAB_SIZE, save, tokenizer
from tests.support.engines import (
    assert_same_logprobs,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    random_prompt,
    tokens_of,
)
from tests.support.fp8 import FORMS, save_fp8
from tests.support.head_references import eagle3_reference, load_target
from tests.support.heads import TAPS, edit_config, save_random_eagle, save_random_eagle3
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

NAMES = ("gemma3", "olmo2", "phi3-window")
each_family = pytest.mark.parametrize("name", NAMES)
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_changed(tmp_path_factory.mktemp("family"), name))


def settings_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def spec_of(folder, **options):
    return resolve(parse_options({"model": str(folder), **options})).target.spec


@pytest.mark.parametrize("name", ["gemma3-capped", "olmo2", "phi3-window", "phi4-mini"])
def test_two_ranks_give_transformers_tokens(saved, name):
    prompt = torch.tensor([random_prompt(40)])
    options = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    expected = load_target(saved(name)).generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    with threaded(saved(name), **layout(tp=2), max_num_batched_tokens=16) as engine:
        assert ids_of(engine.generate(prompt.tolist(), [GREEDY])) == expected[:, 40:].tolist()


@pytest.mark.parametrize(("name", "size"), [*((name, 2) for name in NAMES), ("olmo2", 6), ("phi3-window", 6)])
@pytest.mark.slow_on_cpu(when=lambda name, size: size == 6 and name != "olmo2")
def test_several_ranks_give_one_ranks_logprobs(saved, name, size):
    """Six ranks hold each KV head three times."""
    assert_equals_one_rank(layout(tp=size), saved(name))


@each_family
@pytest.mark.parametrize("drafter", ["draft_model", "ngram", "suffix", "eagle"])
@pytest.mark.slow_on_cpu(when=lambda name, drafter: drafter != "draft_model")
def test_a_drafter_changes_no_token(saved, name, drafter, tmp_path):
    model, batch, own = saved(name), mixed_batch(7, max_tokens=20), {}
    draft = model if drafter == "draft_model" else drafter
    if drafter == "eagle":
        draft, own = save_random_eagle(tmp_path, hidden_size=settings_of(model)["hidden_size"]), {"method": "eagle"}
    results, counts = generate_counted(make_llm(model, draft, 3, own), *batch)
    assert tokens_of(results) == tokens_of(make_llm(model).generate(*batch)) and counts["draft_tokens"] > 0
    assert drafter != "draft_model" or counts["accepted_tokens"] == counts["draft_tokens"]


@each_family
def test_an_eagle3_head_reads_transformers_states(saved, name, tmp_path, drafted):  # noqa: F811
    block = {"hidden_size": settings_of(model := saved(name))["hidden_size"]}
    head = save_random_eagle3(tmp_path, is_original=True, block=block, **{TAPS: [0, 1]})
    llm = make_llm(model, head, DEPTH, IMPOSED, enforce_eager=True)
    generate_and_compare(llm, eagle3_reference(model, head), drafted, [random_prompt(20)], max_compared=3)


@each_family
def test_the_shortcuts_of_a_long_prefill_change_no_logprob(saved, name, monkeypatch):
    asked = [[*range(1, 60)], *mixed_batch(6)[0]], SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    expected, taken = make_llm(saved(name), **OPTIONS).generate(*asked), take_shortcuts(monkeypatch)
    for ours, theirs in zip(make_llm(saved(name), **OPTIONS).generate(*asked), expected, strict=True):
        assert_same_logprobs(ours.outputs[0], theirs.outputs[0])
    assert taken == {"dense", "some rows", "no rows"}


def test_ranks_share_the_key_norm_of_a_narrowed_last_layer(saved, monkeypatch):
    asked = [random_prompt(59)], [GREEDY]
    expected, taken = tokens_of(make_llm(saved("olmo2")).generate(*asked)), take_shortcuts(monkeypatch)
    with threaded(saved("olmo2"), **layout(tp=2), **OPTIONS) as engine:
        assert ids_of(engine.generate(*asked)) == expected
    assert {"some rows", "no rows"} <= taken


@each_family
def test_captured_states_in_padded_passes(saved, name, tmp_path, monkeypatch):
    (prompts, params), replayed = mixed_batch(3, max_tokens=12), imitate_graphs(monkeypatch)
    with threaded(saved(name), graph_sizes=(8, 32), **capturing(tmp_path, layers=[0])) as engine:
        outputs = ids_of(engine.generate(prompts, params))
        flush(engine, 3)
    assert "forward" in replayed
    assert_captured(tmp_path, saved(name), prompts, outputs, layers=[0])


@pytest.mark.parametrize("name", ["gemma3-capped", "olmo2", "phi4-mini"])
def test_the_batch_the_chunks_and_the_depth_change_no_bit(saved, name):
    prompts, llm = PROMPTS[:4], make_llm(saved(name), **INVARIANT)
    expected = [llm.generate(*each)[0] for each in zip(prompts, asking(0), strict=False)]
    with_drafts = make_llm(saved(name), saved(name), 5, max_num_batched_tokens=37, **INVARIANT)
    assert with_drafts.generate(prompts, asking(5)[:4]) == expected


@each_family
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow_on_cpu(when=lambda name, form: form != "block")
def test_an_fp8_checkpoint_gives_its_twins_logits(saved, name, form, tmp_path, monkeypatch):
    fp8, twin = save_fp8(saved(name), tmp_path, FORMS[form])
    assert_logits_match(make_llm(fp8, enforce_eager=True), twin, monkeypatch)


@each_family
def test_matrices_that_are_quantized_at_start_up_stay_in_fp8(saved, name, tmp_path, monkeypatch, unrounded):  # noqa: F811
    twin = save_fp8(saved(name), tmp_path, FORMS["channel"]._replace(scale_dtype=torch.float32))[1]
    assert_logits_match(make_llm(saved(name), quantization="fp8", device="cpu"), twin, monkeypatch, 2e-4)
    assert unrounded


def test_ranks_take_their_own_scales_of_a_fused_projection(saved, tmp_path):
    assert_equals_one_rank(layout(tp=2), save_fp8(saved("phi3-window"), tmp_path, FORMS["channel"])[0])


@each_family
@pytest.mark.slow
def test_a_transfer_changes_no_token(saved, name):
    prompt = random_prompt(40)
    with pair(saved(name), None, layout(tp=2), {"block_size": 4}) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, GREEDY, 0, source=lease(prefill, prompt))])
        assert decode.metrics()["kv_tokens_received"] > 0
    assert ids_of(outputs) == tokens_of(make_llm(saved(name)).generate(prompt, GREEDY))


@each_family
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow_on_cpu
def test_the_triton_kernels_give_transformers_logits(saved, name, monkeypatch):
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    assert_logits_match(make_llm(saved(name), enforce_eager=True), saved(name), monkeypatch)


@pytest.mark.parametrize(("max_len", "factors"), [(64, "short_factor"), (65, "long_factor")])
def test_max_model_len_fixes_longropes_factors_for_every_length(tmp_path, monkeypatch, max_len, factors):
    """The text has 52 tokens, for which transformers takes the short factors."""
    both_alike = LONG_ROPE | dict.fromkeys(("short_factor", "long_factor"), LONG_ROPE[factors])
    model, reference = (
        save_changed(tmp_path / name, "phi4-mini", original_max_position_embeddings=64, rope_parameters=dict(rope))
        for name, rope in (("model", LONG_ROPE), ("reference", both_alike))
    )
    assert_logits_match(make_llm(model, max_model_len=max_len, enforce_eager=True), reference, monkeypatch)


@pytest.mark.parametrize("name", ["gemma3", "olmo2"])
def test_attention_with_biases(tmp_path, monkeypatch, name):
    model = save_changed(tmp_path, name, attention_bias=True)
    assert_logits_match(make_llm(model, enforce_eager=True), model, monkeypatch)


def test_gemma_refuses_float16(saved):
    with pytest.raises(StartupError, match=r"overflow in float16\. Set dtype to 'bfloat16'"):
        make_llm(saved("gemma3"), dtype="half")


def test_gemmas_first_states_have_transformers_bits_in_bfloat16(saved):
    spec, tokens, states = spec_of(folder := saved("gemma3")), torch.arange(300), torch.empty(300, 48).bfloat16()
    decoder = Decoder(spec, open_weights(spec, Path(folder), torch.bfloat16, tokens.device, ParallelState()), 8)
    decoder._blocks = []
    decoder(tokens, {}, None, {0: states})
    assert torch.equal(states, load_target(folder).bfloat16().model.embed_tokens(tokens))


@pytest.mark.parametrize("name", ["gemma3", "phi4-mini"])
def test_a_config_in_its_published_spelling(saved, name, tmp_path):
    factors = {key: LONG_ROPE[key] for key in ("short_factor", "long_factor")}
    spellings = {
        "gemma3": {"sliding_window_pattern": 2, "rope_theta": 5000.0, "rope_local_base_freq": 100.0},
        "phi4-mini": {"rope_theta": 500.0, "partial_rotary_factor": 0.75, "sliding_window": 256},
    }
    scaling = {"rope_type": "linear", "factor": 8.0} if name == "gemma3" else {"type": "longrope", **factors}
    dropped = ("layer_types", "rope_parameters", "_sliding_window_pattern")
    kept = {key: value for key, value in settings_of(saved(name)).items() if key not in dropped}
    folder = shutil.copytree(saved(name), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(kept | spellings[name] | {"rope_scaling": scaling}))
    assert spec_of(folder) == spec_of(saved(name))


def save_with_vision(text_folder, folder, **options):
    """A `Gemma3ForConditionalGeneration` around that language model."""
    text = load_target(text_folder)
    sizes = {"mm_tokens_per_image": 4, "tie_word_embeddings": text.config.tie_word_embeddings}
    model = AutoModelForImageTextToText.from_config(
        Gemma3Config(text_config=text.config, vision_config=VISION, **sizes)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return save(model, folder, **options)


@pytest.mark.parametrize("name", ["gemma3", "gemma3-capped"])
@pytest.mark.parametrize("is_as_published", [True, False])
def test_gemma_with_its_vision_tower(saved, name, is_as_published, tmp_path, monkeypatch):
    folder = save_with_vision(saved(name), tmp_path, save_original_format=is_as_published)
    assert ("language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")) == is_as_published
    assert_logits_match(make_llm(folder, enforce_eager=True), saved(name), monkeypatch)


def test_gemmas_end_tokens_stand_outside_its_text_config(saved, tmp_path):
    edit_config(save_with_vision(saved("gemma3"), tmp_path), eos_token_id=[0, 106])
    (tmp_path / "generation_config.json").unlink()
    assert resolve(parse_options({"model": str(tmp_path)})).eos_token_ids == {0, 106}


def test_a_float16_gemma_runs_in_bfloat16_and_cannot_draft_in_float16(saved, tiny, tmp_path):
    folder = edit_config(shutil.copytree(saved("gemma3"), tmp_path / "half"), dtype="float16")
    assert (
        outline(parse_options({"model": folder}), Path(folder), Hardware.hopper(2**36), Problems()).dtype == "bfloat16"
    )
    with pytest.raises(StartupError, match="the draft model's activations overflow"):
        make_llm(tiny, folder, dtype="half")


@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {"factor": 2.0}, {}),
        ({"rope_scaling": None}, {"factor": 1.0}, {}),
        ({"rope_theta": 70.0}, {"rope_theta": 70.0}, {}),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 70.0}}}, {}, {"rope_theta": 70.0}),
    ],
)
def test_an_override_reaches_the_rope_of_its_kind_of_layer(saved, tmp_path, overrides, full, sliding):
    changes = {"full_attention": full, "sliding_attention": sliding}
    rope = {kind: own | changes[kind] for kind, own in GEMMA["rope_parameters"].items()}
    expected = spec_of(save_changed(tmp_path, "gemma3", rope_parameters=rope))
    assert spec_of(saved("gemma3"), hf_overrides=overrides) == expected


def test_longrope_is_short_by_default_and_a_transfer_needs_the_same_factors(saved):
    default, shorter, long = (
        resolve(parse_options({"model": saved("phi4-mini"), **asked}))
        for asked in ({}, {"max_model_len": 20}, {"max_model_len": 33})
    )
    assert default.max_model_len == 32
    assert profile_of(default) == profile_of(shorter) != profile_of(long)


def profile_of(config):
    transfer = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}
    return make_profile(replace(config, options=parse_options({"model": config.options.model, **transfer})))


def test_grammars_work_with_a_token_that_the_model_lacks(saved, tmp_path):
    folder, larger = shutil.copytree(saved("gemma3"), tmp_path / "model"), copy.deepcopy(tokenizer())
    larger.add_tokens([f"<spare{index}>" for index in range(len(larger), VOCAB_SIZE + 1)], special_tokens=True)
    larger.save_pretrained(folder)
    params = SamplingParams(seed=0, structured_outputs={"choice": ["seven", "eight"]})
    assert make_llm(str(folder)).generate("one", params)[0].outputs[0].text in ("seven", "eight")
