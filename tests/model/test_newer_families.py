"""Sparse attention, LongCat's shortcut and recurrent state, each with every feature of the engine."""

import json
import shutil
import time
from functools import cache
from itertools import cycle
from pathlib import Path

import pytest
import torch

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.transfer import TransferOptions
from outrider.engine.drafting.lookup import Proposal
from outrider.engine.drafting.ngram import NgramDrafter
from outrider.engine.startup.resolve import resolve
from outrider.engine.verification import masker
from tests.capture.test_rows import flush
from tests.model.test_families import assert_logits_match
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.captures import assert_captured, capturing
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import (
    GRAMMARS,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    random_prompt,
    tiny_options,
    tokens_of,
)
from tests.support.heads import edit_weights
from tests.support.newer_families import NEWER, save_with_head
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

ONE_OF_EACH = ("glm-5", "longcat", "qwen3-next", "nemotron")
each_kind = pytest.mark.parametrize("name", ONE_OF_EACH)
each_family = pytest.mark.parametrize("name", NEWER)
IMPOSED = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
TIGHT = {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 18, "max_num_batched_tokens": 23}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_with_head(name, tmp_path_factory.mktemp("newer")))


@pytest.fixture(scope="module")
def plain(saved):
    """A batch, and the tokens that each of its requests has without a drafter."""
    batch = [random_prompt(length, length) for length in (1, 22, 13, 18)], mixed_batch(4, max_tokens=22)[1]
    return cache(lambda name: (batch, tokens_of(make_llm(saved(name), enforce_eager=True).generate(*batch))))


@each_family
@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.slow_on_cpu(when=lambda name, depth: depth == 1 or name not in ONE_OF_EACH[::2])
def test_mtp_and_preemption_change_no_token(saved, plain, name, depth):
    batch, expected = plain(name)
    results, counts = generate_counted(make_llm(saved(name), "mtp", depth, **TIGHT), *batch)
    assert tokens_of(results) == expected and counts["num_preemptions"] > 0 and counts["draft_tokens"] > 0


@each_family
@pytest.mark.slow_on_cpu(when=lambda name: name not in ONE_OF_EACH)
def test_a_rejection_at_every_slot_changes_no_token(saved, plain, name, monkeypatch):
    (prompts, params), expected = plain(name)
    texts = {each.seed: prompt + tokens for prompt, each, tokens in zip(prompts, params, expected, strict=True)}
    request_indices = cycle(range(6))

    def right_up_to_a_slot(_, request, count):
        right, wrong_from = (
            texts[request.new_request.sampling.seed][len(request.token_ids) :][:count],
            next(request_indices),
        )
        return Proposal(
            [(token + (request_index >= wrong_from)) % VOCAB_SIZE for request_index, token in enumerate(right)]
        )

    monkeypatch.setattr(NgramDrafter, "propose", right_up_to_a_slot)
    results, counts = generate_counted(make_llm(saved(name), "ngram", 5), prompts, params)
    assert tokens_of(results) == expected
    reached = [counts["drafts"], *(counts[f"accepted_tokens_per_pos/{request_index}"] for request_index in range(5)), 0]
    assert reached == sorted(set(reached), reverse=True)


@each_family
@pytest.mark.parametrize("sizes", [layout(dp=2, ep=True), layout(tp=2), layout(2, 2, True)], ids=["dp-ep", "tp", "all"])
@pytest.mark.slow_on_cpu(
    when=lambda name, sizes: name not in ONE_OF_EACH or (sizes != layout(tp=2) and name != "longcat")
)
def test_several_ranks_equal_one(saved, name, sizes):
    sizes = sizes | {"enable_expert_parallel": False} if name == "qwen3.5" else sizes
    assert_equals_one_rank(sizes, saved(name), "mtp", 2, IMPOSED)


@each_kind
@pytest.mark.slow_on_cpu(when=lambda name: name != "qwen3-next")
def test_the_batch_the_chunks_and_the_depth_change_no_bit(saved, name):
    prompts, llm = PROMPTS[:4], make_llm(saved(name), **INVARIANT)
    expected = [llm.generate(*each)[0] for each in zip(prompts, asking(0), strict=False)]
    drafted = make_llm(saved(name), "mtp", 5, max_num_batched_tokens=37, **INVARIANT)
    assert drafted.generate(prompts, asking(5)[:4]) == expected


@pytest.mark.parametrize("name", ["glm-5", "qwen3-next", "nemotron"])
@pytest.mark.slow_on_cpu
def test_a_long_prompt_in_16_bits_is_scored_as_in_32(saved, name):
    def scores(dtype):
        llm = make_llm(saved(name), dtype=dtype, enforce_eager=True, max_num_batched_tokens=70)
        [result] = llm.generate([random_prompt(120)], SamplingParams(max_tokens=1, prompt_logprobs=0))
        return torch.tensor([each.logprob for table in result.prompt_logprobs[1:] for each in table.values()])

    # The median, since a rounding can change an expert or a position that is chosen.
    assert (scores("half") - scores("float32")).abs().median() < 0.03


@each_kind
def test_prefixes_are_cached(saved, name):
    llm, params = make_llm(saved(name), "mtp"), SamplingParams(seed=1, max_tokens=6, ignore_eos=True)
    first, second = (llm.generate([random_prompt(40)], params)[0] for _ in range(2))
    assert first.outputs == second.outputs and second.num_cached_tokens == 32


@each_kind
@pytest.mark.slow_on_cpu(when=lambda name: name != "longcat")
def test_captured_states_in_padded_passes(saved, plain, name, tmp_path, monkeypatch):
    (prompts, params), expected = plain(name)
    replayed = imitate_graphs(monkeypatch)
    with threaded(saved(name), "mtp", 2, graph_sizes=(8, 32), **capturing(tmp_path, layers=[0])) as engine:
        assert ids_of(engine.generate(prompts[:2], params[:2])) == expected[:2]
        flush(engine, 2)
    assert "forward" in replayed
    assert_captured(tmp_path, saved(name), prompts[:2], expected[:2], layers=[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-next", "nemotron"])
def test_a_row_whose_mask_came_late_enters_the_state_once(saved, name, monkeypatch):
    asked = [[4, 5, 6, 7, 8, 9]], [SamplingParams(seed=4, max_tokens=6, **GRAMMARS[0])]
    expected, fill = (
        tokens_of(make_llm(saved(name)).generate(*asked)),
        masker.fill_next_token_bitmask_par_with_draft_tokens,
    )
    monkeypatch.setattr(masker, fill.__name__, lambda *args: time.sleep(0.5) or fill(*args))
    with threaded(saved(name), "mtp", **layout(1, 2, True)) as engine:
        assert ids_of(engine.generate(*asked)) == expected and len(engine.headers) > 7


@pytest.mark.parametrize("name", ["glm-5", pytest.param("longcat", marks=pytest.mark.slow)])
def test_a_transfer_moves_every_cache(saved, name):
    prompt, params = random_prompt(40), SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
    with pair(saved(name), "mtp", layout(tp=2), {"block_size": 4}) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, params, 0, source=lease(prefill, prompt))])
        assert decode.metrics()["kv_tokens_received"] == 39
    assert ids_of(outputs) == tokens_of(make_llm(saved(name)).generate(prompt, params))


def test_qwen3_5_as_published_with_its_vision_tower_and_stacked_experts(saved, tmp_path, monkeypatch):
    text = json.loads(Path(source := saved("qwen3.5-moe"), "config.json").read_text())
    edit_weights(folder := shutil.copytree(source, tmp_path / "whole"), as_published)
    outer = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text | {"max_position_embeddings": 8}}))
    overrides = {"text_config": {"max_position_embeddings": 128}}
    assert_logits_match(make_llm(str(folder), hf_overrides=overrides, enforce_eager=True), source, monkeypatch)
    # Its recording of logits cannot run inside a graph.
    monkeypatch.undo()
    assert make_llm(str(folder), "mtp", hf_overrides=overrides).generate([5])[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        ("longcat", ["model_type", "rope_parameters"], {"rope_theta": 1e7, "zero_expert_type": "identity"}),
        (
            "nemotron",
            ["layers_block_type", "mtp_layers_block_type", "time_step_limit"],
            {"hybrid_override_pattern": "ME*-M", "mtp_hybrid_override_pattern": "*E", "rope_theta": 10000},
        ),
        ("qwen3-next", ["num_nextn_predict_layers", "layer_types"], {"full_attention_interval": 2}),
    ],
)
def test_a_config_in_its_published_spelling(saved, name, dropped, added, tmp_path):
    settings = json.loads(Path(saved(name), "config.json").read_text()) | added
    settings["auto_map"] = {"AutoConfig": "absent.Config"}
    folder = shutil.copytree(saved(name), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings.keys() - dropped}))
    options = tiny_options("mtp", trust_remote_code=True)
    ours, usual = (resolve(parse_options({"model": str(each), **options})) for each in (folder, saved(name)))
    assert (ours.target.spec, ours.head.spec) == (usual.target.spec, usual.head.spec)


@each_kind
@pytest.mark.slow_on_cpu
def test_an_adaptive_depth_changes_no_token(saved, plain, name):
    batch, expected = plain(name)
    assert (
        tokens_of(make_llm(saved(name), "mtp", 3, {"enable_adaptive_verification": True}).generate(*batch)) == expected
    )


@each_kind
@pytest.mark.slow_on_cpu
def test_a_draft_model_changes_no_token(saved, plain, tiny, name):
    (batch, expected), drafts_itself = plain(name), name in ("glm-5", "longcat")
    results, counts = generate_counted(make_llm(saved(name), saved(name) if drafts_itself else tiny), *batch)
    assert tokens_of(results) == expected and counts["draft_tokens"] > 0
    assert (counts["accepted_tokens"] == counts["draft_tokens"]) == drafts_itself


def as_published(tensors):
    for key in [key for key in tensors if key.startswith("model.") and "language_model" not in key]:
        tensors[key.replace("model.", "model.language_model.", 1)] = tensors.pop(key)
    for at in (f"model.language_model.layers.{index}.mlp.experts" for index in range(3)):
        gate, up, down = (
            torch.stack([tensors.pop(f"{at}.{expert}.{name}_proj.weight") for expert in range(6)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": torch.cat([gate, up], 1), f"{at}.down_proj": down}
    tensors["model.visual.merger.norm.weight"] = torch.ones(3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nemotron", layout(tp=6), "does not divide the model's 2 groups of recurrent heads"),
        ("nemotron", {"hf_overrides": {"mlp_hidden_act": "gelu"}}, "mlp_hidden_act 'gelu' is not supported"),
        ("nemotron", {"hf_overrides": {"time_step_limit": [0.0, 1.0]}}, "time_step_limit"),
        ("nemotron", {"hf_overrides": {"layers_block_type": ["linear_attention"]}}, "no layer with attention"),
        ("qwen3.5", {"hf_overrides": {"linear_num_key_heads": 3}}, "4 recurrent heads do not make 3 equal groups"),
        ("glm-5", {"hf_overrides": {"indexer_types": ["shared"] * 3}}, "indexer_types must"),
        ("glm-5", {"hf_overrides": {"index_topk": 0}}, "index_topk must be positive"),
        ("glm-5", {"hf_overrides": {"architectures": ["DeepseekV4ForCausalLM"]}}, "DeepseekV4ForCausalLM is not"),
    ],
)
def test_what_cannot_work_is_named(saved, name, options, message, monkeypatch):
    monkeypatch.setattr(TransferOptions, "require_library", lambda _: None)
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": saved(name), **options}))


def test_drafters_with_recurrent_layers_are_named(saved, tiny):
    with pytest.raises(StartupError, match=r"draft model .* has recurrent layers"):
        make_llm(tiny, saved("qwen3.5"))
    with pytest.raises(StartupError, match=r"MTP head of \['recurrent', 'experts'\] is not supported"):
        make_llm(saved("nemotron"), "mtp", hf_overrides={"mtp_layers_block_type": ["linear_attention", "moe"]})


def test_state_that_does_not_fit_is_named(saved):
    with pytest.raises(StartupError, match=r"recurrent state of 16 requests needs .* Lower max_num_seqs"):
        make_llm(
            saved("nemotron"), load_format="dummy", hf_overrides={"ssm_state_size": 2**17, "mamba_head_dim": 2**14}
        )
